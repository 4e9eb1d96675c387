"""Keeps a group of settings apart for each client, and gives them the values that the running job's script has."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from grainflow_protocol.script.settings import ARGV, AS_FOUND, WARNING_FILTERS, Setting

log = logging.getLogger("grainflow")

Values = Mapping[str, Any]  # by the setting's name


class Kept:
    """One client's values of one keeper's settings."""

    def __init__(self) -> None:
        self.saved: Values = {}  # as they were when another client took over
        self.wanted: Values = {}  # by its latest job's script
        self.applied: dict[str, Any] = {}  # the wanted ones whose libraries have been imported
        self.covered: dict[str, Any] = {}  # what those would be, had the script not set them


class Keeper:
    """Use one for the settings of the process, and one on each thread for those of that thread."""

    def __init__(self, settings: Sequence[Setting], libraries: set[str]) -> None:
        """`libraries` are those whose import has ended. The caller adds to it, and then calls `note_import`."""
        self.kept = Kept()
        self._settings = {each.name: each for each in settings}
        self._libraries = libraries
        self._initial = {each.name: each.default for each in settings}  # what a new client starts with
        self._is_importing = False
        for library in list(libraries):
            self.note_import(library)

    def _is_imported(self, setting: Setting) -> bool:
        return setting.module in sys.modules and setting.library in self._libraries

    def _imported(self) -> Iterator[Setting]:
        return filter(self._is_imported, self._settings.values())

    def switch(self, kept: Kept) -> None:
        """Save the values for the client that had them, and bring back those of another."""
        if kept is not self.kept:
            self.kept.saved = now = {each.name: each.read() for each in self._imported()}
            self.kept = kept
            for name, value in now.items():
                if (theirs := kept.saved.get(name, self._initial[name])) != value:
                    self._write(name, theirs)

    def changed(self) -> Values:
        """The settings that differ from what a new client starts with."""
        return {each.name: value for each in self._imported() if (value := each.read()) != self._initial[each.name]}

    def apply(self, wanted: Values) -> None:
        """Set what differs from the script's previous job. So what a grain has set stays, as it would in a loop."""
        if wanted is not self.kept.wanted:
            self.kept.wanted = wanted
            self._catch_up()

    def note_import(self, library: str) -> None:
        """Call it once a library has been imported, before anyone has used it."""
        for each in self._imported():
            if each.library == library and each.default is AS_FOUND:
                self._initial[each.name] = each.read()
        self._catch_up()

    def _catch_up(self) -> None:
        kept = self.kept
        if self._is_importing:
            return
        for name in kept.applied.keys() - kept.wanted.keys():
            del kept.applied[name], kept.covered[name]
            self._write(name, self._initial[name])
        for name, value in kept.wanted.items():
            if (setting := self._settings.get(name)) is None or not self._is_imported(setting):
                continue
            if name not in kept.applied:
                kept.covered[name] = setting.read()
            elif kept.applied[name] == value:
                continue
            kept.applied[name] = value
            self._write(name, value)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Take the script's settings away meanwhile, since a script makes them after its imports."""
        if self._is_importing:
            yield
            return
        kept, self._is_importing = self.kept, True
        before = {name: self._settings[name].read() for name in kept.applied if name != ARGV.name}
        for name in before:
            self._write(name, kept.covered[name])
        try:
            yield
        finally:
            for name, value in before.items():
                earlier, kept.covered[name] = kept.covered[name], self._settings[name].read()
                if name == WARNING_FILTERS.name:  # new filters stay, behind the script's
                    value += tuple(each for each in kept.covered[name] if each not in earlier and each not in value)
                self._write(name, value)
            self._is_importing = False
            self._catch_up()

    def _write(self, name: str, value: Any) -> None:
        try:
            self._settings[name].write(value)
        except Exception as error:  # such as a locale that this host lacks
            log.warning("grainflow: %s cannot be set on this worker: %s", name, error)
