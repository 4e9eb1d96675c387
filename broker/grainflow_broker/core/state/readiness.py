"""Whether a worker has loaded a job and run its `setup`. It is sent no grains until it has."""

from __future__ import annotations

import enum
from typing import NamedTuple

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import Cause, JobEnvironment, JobSpec

_FIRST_RETRY_S = 10.0
_MOST_ABSENT = 64


class Stage(enum.Enum):
    UNASKED = enum.auto()
    WANTED = enum.auto()  # it is to be asked, once the broker has the program
    PREPARING = enum.auto()
    READY = enum.auto()


class Programs:
    """What one worker process has loaded, or is loading."""

    def __init__(self) -> None:
        self.preparing = 0  # jobs
        self._loaded: dict[tuple[int, str], JobEnvironment] = {}  # by client and function, oldest first

    def has(self, spec: JobSpec) -> bool:
        """Whether it has loaded this very code before, so that loading it again will take no time."""
        return not spec.has_setup and self._loaded.get((spec.environment.client, spec.function)) == spec.environment

    def note_loaded(self, spec: JobSpec) -> None:
        self._loaded[spec.environment.client, spec.function] = spec.environment
        if len(self._loaded) > limits.REMEMBERED_FUNCTIONS:
            del self._loaded[next(iter(self._loaded))]

    def forget(self, spec: JobSpec) -> None:
        self._loaded.pop((spec.environment.client, spec.function), None)


class Readiness:
    """How far one worker is with one job."""

    def __init__(self, programs: Programs, *, is_assumed: bool) -> None:
        self.stage = Stage.READY if is_assumed else Stage.UNASKED
        self.is_ready, self.is_preparing = is_assumed, False
        self.asked_s = 0.0
        self.is_slow = False  # the worker has said that it is still loading
        self.is_given_up = False  # its supervisor has been told to restart it
        self._programs = programs

    def move_to(self, stage: Stage) -> None:
        self._programs.preparing += (stage is Stage.PREPARING) - self.is_preparing
        self.stage, self.is_ready, self.is_slow = stage, stage is Stage.READY, False
        self.is_preparing, self.is_given_up = stage is Stage.PREPARING, False

    def give_up(self) -> None:
        self.is_given_up = True

    def want(self) -> None:
        if self.stage is Stage.UNASKED:
            self.move_to(Stage.WANTED)

    def ask(self, now_s: float) -> None:
        self.move_to(Stage.PREPARING)
        self.asked_s = now_s

    def note_slow(self, now_s: float) -> None:
        if not self.is_preparing:
            self.ask(now_s)
        self.is_slow = True


class LoadFailure(NamedTuple):
    cause: Cause
    text: str  # the exception, or how the process ended
    payload: Payload
    failed_s: float
    retry_s: float


class Preparation:
    """What one job has seen of its loading. It goes by the workers' names, to outlast their restarts."""

    def __init__(self) -> None:
        self.quickest_s = 0.0  # of the workers that were asked to load it
        self.failures: dict[str, LoadFailure] = {}
        self.absent: dict[str, float] = {}  # workers that could run it and have left, with how long they are expected
        self._tries: dict[str, int] = {}
        self._losses: dict[str, float] = {}

    def succeeded(self, name: str, took_s: float) -> None:
        self.quickest_s = min(self.quickest_s or took_s, took_s)
        self._losses.pop(name, None)
        self.failures.pop(name, None)

    def failed(self, name: str, cause: Cause, text: str, payload: Payload, now_s: float) -> None:
        self.failures[name] = LoadFailure(cause, text, payload, now_s, now_s + self.patience_s(name))
        self._tries[name] = self._tries.get(name, 0) + 1

    def patience_s(self, name: str) -> float:
        """It grows with each of the worker's failures."""
        return _FIRST_RETRY_S * 4.0 ** min(self._tries.get(name, 0), 4)

    def lost(self, name: str, weight: float, workers: int) -> bool:
        """A worker has ended while it loaded. Returns whether that has happened too often to be chance."""
        self._losses[name] = self._losses.get(name, 0.0) + weight
        # The sum bounds the tries where each restart of a host brings a new name.
        return self._losses[name] > 0.999 or sum(self._losses.values()) > 1.999 * workers

    @property
    def has_losses(self) -> bool:
        return bool(self._losses)

    def forgive(self, name: str) -> None:
        del self.failures[name]

    def start_afresh(self) -> None:
        self.failures, self._tries, self._losses = {}, {}, {}

    def expect(self, name: str, until_s: float) -> None:
        self.absent[name] = until_s
        if len(self.absent) > _MOST_ABSENT:
            del self.absent[next(iter(self.absent))]

    def returned(self, name: str) -> None:
        self.absent.pop(name, None)

    def expects_a_worker(self, now_s: float) -> bool:
        return any(now_s < until_s for until_s in self.absent.values())
