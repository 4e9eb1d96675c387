"""Streams as a graph of operations that run as late as is legal.

An operation's times are modelled when it is queued. Its effect on memory comes only when the host
waits for it or for something after it, and never before its modelled end.
"""

import itertools
import random
import sys
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .locking import locked
from .status import LAUNCH_FAILURE, CudaError

TIMELINE_LENGTH = 100_000
ENGINE_OF_KIND = {"h2d": "in", "d2h": "out", "d2d": "compute", "memset": "compute", "kernel": "compute"}

_serials = itertools.count()


@dataclass(frozen=True)
class Record:
    kind: str  # h2d, d2h, d2d, memset or kernel
    name: str  # the kernel's; otherwise the kind again
    device: int
    stream: int  # equals `Stream.ptr`
    bytes: int
    pinned: bool | None  # None where there is no host side
    start_s: float  # on the clock of time.monotonic
    end_s: float

    def overlaps(self, other: "Record") -> bool:
        return max(self.start_s, other.start_s) < min(self.end_s, other.end_s)


@dataclass(eq=False)
class Operation:
    after: list["Operation"]
    end_s: float
    effect: Callable[[], object] | None = None
    host_finished: threading.Event | None = None  # for host functions, which run on their own thread
    queries_left: int | None = None
    done: bool = False
    serial: int = field(default_factory=_serials.__next__)


@dataclass(eq=False)
class Stream:
    handle: int  # 0 for a device's null stream
    device: int
    blocking: bool
    priority: int = 0
    last: Operation | None = None


class Engine:
    """Does one thing at a time, taking whatever is ready first."""

    def __init__(self) -> None:
        self._busy: list[tuple[float, float]] = []

    def reserve(self, ready_s: float, seconds: float) -> float:
        now_s = time.monotonic()
        self._busy = sorted(span for span in self._busy if span[1] > now_s)
        start_s = ready_s
        for busy_from_s, busy_until_s in self._busy:
            if start_s + seconds <= busy_from_s:
                break
            start_s = max(start_s, busy_until_s)
        if seconds:
            self._busy.append((start_s, start_s + seconds))
        return start_s


class Scheduler:
    def __init__(self, seed: int) -> None:
        self.fault = 0
        self.timeline: deque[Record] = deque(maxlen=TIMELINE_LENGTH)
        self._random = random.Random(seed)
        self._engines: dict[tuple[int, str], Engine] = defaultdict(Engine)
        self._active: list[Stream] = []  # destroyed streams too: their work goes on
        self._thread = threading.local()

    @property
    def in_host_function(self) -> bool:
        return getattr(self._thread, "in_host_function", False)

    def submit(self, stream, kind, effect, *, seconds=0.0, name="", size=0, pinned=None) -> Operation:
        """Queue work that takes an engine and shows in the timeline."""
        with locked():
            operation = self.mark(stream, effect)
            start_s = self._engines[stream.device, ENGINE_OF_KIND[kind]].reserve(operation.end_s, seconds)
            end_s = operation.end_s = start_s + seconds
            self.timeline.append(Record(kind, name or kind, stream.device, stream.handle, size, pinned, start_s, end_s))
            return operation

    def mark(self, stream: Stream, effect=None, also_after: Operation | None = None) -> Operation:
        """Queue a point in the stream that takes no time."""
        with locked():
            stream.last = _joined([*self._ordered_before(stream), also_after])
            stream.last.effect = effect
            if stream not in self._active:
                self._active.append(stream)
            return stream.last

    def call_on_host(self, stream: Stream, function: Callable[[], object]) -> None:
        """Unlike other work this needs nobody to wait for it, as it may be somebody's wake-up."""
        with locked():
            turn = self.mark(stream)
            call = self.mark(stream)
            call.host_finished = threading.Event()

        def run() -> None:
            self._thread.in_host_function = True
            try:
                self.wait(turn)
                function()
            finally:
                call.host_finished.set()

        threading.Thread(target=run, name="standin-host-function", daemon=True).start()

    def end_of_stream(self, stream: Stream) -> Operation:
        with locked():
            return _joined(self._ordered_before(stream) if stream.handle == 0 else [stream.last])

    def end_of_device(self, device: int | None) -> Operation:
        """With None, the end of every device."""
        with locked():
            return _joined(stream.last for stream in self._active if device in (None, stream.device))

    def wait(self, operation: Operation) -> None:
        if (remaining_s := operation.end_s - time.monotonic()) > 0:
            time.sleep(remaining_s)
        while host_finished := self._run_through(operation):
            host_finished.wait()

    def query(self, operation: Operation) -> bool:
        with locked():
            if operation.done or time.monotonic() < operation.end_s:
                return operation.done
            if operation.queries_left is None:
                operation.queries_left = self._random.randint(1, 3)
            if operation.queries_left:
                operation.queries_left -= 1
            else:
                self._run_through(operation)
            return operation.done

    def _ordered_before(self, stream: Stream) -> list[Operation | None]:
        """The null stream and the blocking streams of its device wait for each other."""
        self._active = [other for other in self._active if not other.last.done]
        return [stream.last] + [
            other.last
            for other in self._active
            if other is not stream
            and other.device == stream.device
            and other.blocking
            and stream.blocking
            and 0 in (other.handle, stream.handle)
        ]

    def _run_through(self, goal: Operation) -> threading.Event | None:
        """Run `goal` and what it needs, or stop at an unfinished host function and return its event."""
        with locked():
            path = [goal]
            while path:
                operation = path[-1]
                if pending := [earlier for earlier in operation.after if not earlier.done]:
                    # Newest first, so that streams which nothing orders run against the order of issue.
                    path.append(max(pending, key=lambda earlier: earlier.serial))
                elif operation.host_finished and not operation.host_finished.is_set():
                    return operation.host_finished
                else:
                    self._complete(path.pop())
        return None

    def _complete(self, operation: Operation) -> None:
        effect = operation.effect
        operation.effect, operation.after, operation.done = None, [], True
        if effect is None or self.fault:
            return
        try:
            effect()
        except CudaError as error:
            self.fault = error.status
        except Exception:
            # An effect that fails is a kernel that crashed. The waiter may be on another lane, so say why.
            traceback.print_exc(file=sys.stderr)
            self.fault = LAUNCH_FAILURE


def _joined(operations: Iterable[Operation | None]) -> Operation:
    pending = [operation for operation in operations if operation and not operation.done]
    return Operation(pending, max([time.monotonic(), *(operation.end_s for operation in pending)]))
