"""Pickles grains' results and exceptions for the worker's reports."""

from __future__ import annotations

import errno
import pickle
from collections.abc import Callable
from typing import NoReturn

from grainflow_gpuworker.backends.base import Backend, Fault
from grainflow_gpuworker.memory import host
from grainflow_gpuworker.run import forks
from grainflow_gpuworker.run.interruptions import ClientStalled, HostTrouble
from grainflow_gpuworker.run.jobs import Failure, Rejected, Slice
from grainflow_gpuworker.run.stages import pack_snapshot
from grainflow_gpuworker.run.workspaces import Workspaces
from grainflow_protocol import current, failures, payloads
from grainflow_protocol.errors import LimitExceeded, PickleError, Stopped
from grainflow_protocol.files import keyed_results
from grainflow_protocol.wire.link import Buffer
from grainflow_protocol.wire.messages import Cause, plain_text

_FEW = 64
_TEXT_CHARACTERS = 300
_NUMBERS = frozenset({type(None), bool, int, float})
_SHARED = (
    "Round arguments, broadcast values, a job's items and arrays captured by its function are shared: change a copy. "
    "A memmap arrives as a read-only copy: return the values, or open its file in the grain."
)


class ResultPacker:
    """Any thread may use it. Device arrays are copied to the host on the calling thread's lane."""

    def __init__(self, backend: Backend, quit: Callable[[str], NoReturn], workspaces: Workspaces | None = None) -> None:
        self._backend = backend
        self._quit = quit
        self._workspaces = workspaces

    def pack_results(self, slice: Slice, count: int) -> None:
        """Pickle the first `count` results, except those already taken. A result that cannot be pickled fails alone."""
        with slice.packing:
            first, slice.sent = slice.sent, max(count, slice.sent)
        # A checkpoint keeps keyed results one by one.
        if first < count and (slice.keys or self._pack(slice, first, count) is not None):
            for at in range(first, count):
                if type(result := slice.results[at]) is Rejected:
                    slice.failures.append(self.pack_error(result.error, slice.start + at)._replace(is_disk_full=False))
                elif (error := self._pack(slice, at, at + 1)) is not None:
                    kind = LimitExceeded if isinstance(error, LimitExceeded) else PickleError
                    what = type(result).__qualname__
                    failure = kind(f"the result of grain {slice.start + at} (a {what}) cannot be sent: {error}")
                    slice.failures.append(self.pack_error(failure, slice.start + at))

    def _pack(self, slice: Slice, first: int, last: int) -> Exception | None:
        results = slice.results[first:last]
        try:
            if slice.batch.round.snapshot:
                parts: list[Buffer] = [pack_snapshot(results, self._backend)]
            elif slice.keys and type(results[0]) not in _NUMBERS:
                dump = payloads.Dump(results, device=self._backend)
                parts = keyed_results.marked(dump.parts, dump.has_device_arrays)
            elif slice.keys:
                parts = keyed_results.marked([pickle.dumps(results, 5)], False)
            elif len(results) <= _FEW and _NUMBERS.issuperset(map(type, results)):
                parts = [pickle.dumps(results, 5)]  # making a `Dump` would take ten times as long
            else:
                parts = payloads.Dump(results, device=self._backend).parts
        except Exception as error:
            return error
        slice.packed.append((slice.start + first, slice.start + last, parts))
        return None

    def pack_error(self, error: BaseException, grain: int = 0, note: str = "") -> Failure:
        """Classify and pickle an exception. A lack of memory also frees some, and a fatal fault ends the process."""
        forks.stop_child(error)
        if isinstance(error, ClientStalled):
            return Failure(grain, Cause.INTERRUPTED, [], "")
        if isinstance(error, HostTrouble):
            return self.pack_error(error.__cause__ or error, grain, str(error))._replace(
                cause=Cause.JOB, is_loading=True
            )
        fault = self._backend.diagnose(error)
        has_made_room = (fault is Fault.OUT_OF_MEMORY or host.is_shortage(error)) and self.make_room()
        if isinstance(error, ModuleNotFoundError) and error.name:
            package = error.name.partition(".")[0]
            failures.add_note(
                error,
                f"Worker {self._backend.name} needs {package}: only your own pure Python travels, so install it there.",
            )
        if fault is Fault.FATAL:
            self._quit(f"met a device fault that only a new process clears ({type(error).__name__}: {error})")
        if note:
            failures.add_note(error, note)
        if _is_refused_write(error):
            failures.add_note(error, _SHARED)
        cause = Cause.OUT_OF_MEMORY if fault is Fault.OUT_OF_MEMORY or has_made_room else Cause.RAISED
        text = plain_text(" ".join(failures.summary(error)[:_TEXT_CHARACTERS].split()), _TEXT_CHARACTERS)
        return Failure(
            grain,
            cause,
            failures.pack(error, self._backend),
            text,
            is_disk_full=isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT),
            is_stopped=isinstance(error, Stopped),
            has_made_room=has_made_room,
        )

    def make_room(self) -> bool:
        """Free what can be had again. Returns whether a kept value has given way, in which case there may be more."""
        if self._workspaces is None:
            return False
        self._workspaces.make_room()
        if self._backend.swapper is not None:
            self._backend.swapper.evict_all()
        return bool(current.kept_values and current.kept_values.make_room())


def _is_refused_write(error: BaseException) -> bool:
    return isinstance(error, ValueError | TypeError) and any("read-only" in a for a in error.args if type(a) is str)
