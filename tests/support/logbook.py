"""Lets a test see which grains ran where, and hold them at a known point, through files."""

import ctypes
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import cloudpickle

import grainflow as gf

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Logbook:
    def __init__(self, folder):
        self._folder = Path(tempfile.mkdtemp(dir=folder))

    def note(self, item, page="ran"):
        with open(self._folder / page, "a") as file:
            file.write(f"{item} {gf.device().name} {os.getpid()}\n")

    def entries(self, page="ran"):
        """(item, worker, process id) for each note."""
        path = self._folder / page
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(int(item), worker, int(pid)) for item, worker, pid in map(str.split, lines)]

    def counts(self, page="ran"):
        return Counter(item for item, _, _ in self.entries(page))

    def hold(self, item):
        """Wait for `release`."""
        if not (self._folder / "released").exists():
            self.note(item, "held")
        while not (self._folder / "released").exists():
            time.sleep(0.005)

    def holders(self):
        """Worker name to the id of the process that it last held a grain in."""
        return {worker: pid for _, worker, pid in self.entries("held")}

    def release(self):
        (self._folder / "released").touch()

    def square(self, item):
        """A grain, of which every tenth is held."""
        self.note(item)
        if item % 10 == 9:
            self.hold(item)
        return item * item

    def seize(self, item, seconds=3600):
        """Stay in native code, with the GIL."""
        self.note(item, "held")
        ctypes.PyDLL(None).sleep(seconds)


def squares(count):
    return [item * item for item in range(count)]


class Tally(gf.Grain):
    """Its state shows every round that it has been through, in order."""

    def init(self):
        self.seen = [self.item]

    def input(self, step, book=None):
        if book is not None:
            book.square(self.item)
        self.seen.append(step)

    def result(self):
        return self.seen
