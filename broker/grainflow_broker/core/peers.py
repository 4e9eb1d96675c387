"""Who is connected."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from grainflow_broker.core.activity import Activity
from grainflow_protocol.wire.link import NO_PAYLOAD, Link, Payload
from grainflow_protocol.wire.messages import Close, Hardware, Hello, Message, Reading

if TYPE_CHECKING:
    from grainflow_broker.core.gathering import Gang
    from grainflow_broker.core.jobs import Job, Seat

_LONG_SILENCE_S = 0.02


class Connection:
    """One link. What is sent on it waits there until the shell takes the core's output."""

    def __init__(self, address: Hashable, unsent: dict[Connection, None]) -> None:
        self.address = address
        self.link = Link(join_parts=False)
        self.peer: Peer | None = None
        self.is_open = True
        self.heard_s = 0.0
        self._unsent = unsent

    def send(self, message: Message, payload: Payload = NO_PAYLOAD) -> None:
        if self.is_open:
            self.link.send(message, payload)
            self._unsent[self] = None

    def send_later(self, message: Message, payload: Payload) -> None:
        """With the next message, or at `flush`."""
        if self.is_open:
            self.link.send(message, payload)

    def flush(self) -> None:
        if not self.link.is_flushed:
            self._unsent[self] = None


class Peer:
    def __init__(self, connection: Connection, hello: Hello) -> None:
        self.connection = connection
        self.hello = hello
        self.send = connection.send


class Supervisor(Peer):
    def __init__(self, connection: Connection, hello: Hello) -> None:
        super().__init__(connection, hello)
        self.readings: dict[str, Reading] = {}
        self.read_s = 0.0


class Fetcher(Peer):
    """A worker's second link."""


class Client(Peer):
    def __init__(self, connection: Connection, hello: Hello) -> None:
        super().__init__(connection, hello)
        self.jobs: dict[int, Job] = {}
        self.has_had_jobs = False
        self.warned_about: set[str] = set()


class Worker(Peer):
    def __init__(self, connection: Connection, hello: Hello, hardware: Hardware, name: str) -> None:
        super().__init__(connection, hello)
        self.hardware = hardware
        self.name = name
        self.free_bytes = hardware.memory  # less what other programs hold
        self.seats: dict[int, Seat] = {}  # by the job's handle
        self.is_draining = False
        self.round_trip_s = 0.0005
        self.flight_count = 0
        self.heard_s = 0.0  # its last report, or when it last went from idle to busy
        self.cancelled: dict[int, float] = {}  # handle to when: jobs whose grains may still be running
        self.to_close: list[int] = []  # handles of finished jobs, sent along with the next message
        self.grains = 0
        self.busy_s = 0.0
        self.joined_s = 0.0
        self.activity = Activity()
        self.gang: Gang | None = None
        self.rank = 0
        self.last_gang: int | None = None  # its handle

    @property
    def device(self) -> object:
        """The same for the `--procs` of one card."""
        return self.hardware.uuid or self

    @property
    def takes_work(self) -> bool:
        return self.connection.is_open and not self.is_draining

    def close_finished_jobs(self) -> None:
        while self.to_close:
            handle = self.to_close.pop()
            self.send(Close(handle, wants_answer=handle in self.cancelled))

    def silent_s(self, now_s: float) -> float:
        """How long it has been busy without a word, which is also the best guess at how much longer it will be."""
        if not (self.flight_count or self.cancelled):
            return 0.0
        silent_s = now_s - self.heard_s
        if silent_s > _LONG_SILENCE_S and not self.cancelled:  # a job with a limit rests for most of that time
            claims = [seat.job.spec.requirements for seat in self.seats.values() if seat.flights]
            silent_s *= max(
                (1.0 if requirements is None else requirements.limit for requirements in claims), default=1.0
            )
        return silent_s
