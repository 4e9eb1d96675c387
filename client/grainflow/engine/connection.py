"""The client's shell: its link to the broker, and the ledgers of its open jobs."""

from __future__ import annotations

import copy
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from grainflow.engine.outage import Outage
from grainflow.engine.signals import SignalGuard
from grainflow.ledger.job import Ledger
from grainflow.shipping.assets import AssetStore
from grainflow_protocol.errors import (
    Cancelled,
    ConnectError,
    GrainflowError,
    LimitExceeded,
    NoWorkers,
    ProtocolError,
)
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.dialer import PYTHON, Dialer, new_id, numpy_version
from grainflow_protocol.wire.keys import Keys
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.pump import Pump

log = logging.getLogger("grainflow")

_SAY_WAITING_S = 2.0
_SAY_AGAIN_S = 60.0
_LONGEST_TICK_S = 0.3


class Connection:
    """Use it as a context manager around every call and every use of a ledger: that takes the lock."""

    def __init__(self, address: str, keys: Keys | None, timeout_s: float, reconnect_s: float) -> None:
        self.address = address
        self.is_closed = False
        self.has_blocking_callers = True  # they serve the link as they wait; async ones leave it to the keeper
        self.statuses: dict[int, m.Status | GrainflowError | None] = {}
        self._outage = Outage(address, timeout_s, reconnect_s)
        self._ledgers: dict[int, Ledger] = {}
        self._patience: dict[Ledger, _Patience] = {}
        self._abandoned: deque[Ledger] = deque()
        self._ping_at_s = 0.0
        self._ticked_s = time.monotonic()
        self._pid = os.getpid()
        self._interrupt = SignalGuard()
        hello = m.Hello("client", new_id(), PYTHON, numpy_version())
        self.asset_store = AssetStore(hello.id, is_local=address.startswith("ipc://"))
        self._dialer = Dialer(address, keys, hello, self)
        self.pump = Pump(self._dialer, self._keep, self._on_fault)
        self._keeper = self.pump.start()
        self._inside = {self._keeper}  # the threads that would wait for themselves

    def __enter__(self) -> Connection:
        if os.getpid() != self._pid:
            raise GrainflowError("a client cannot be used after a fork: make a new one in this process")
        if (thread := threading.get_ident()) in self._inside:
            raise GrainflowError("a client cannot be used by code that it is running, such as its items' __getitem__")
        self._interrupt.hold(self.pump.interrupt)
        self.pump.lock.acquire()
        self._inside.add(thread)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if not self._dialer.is_flushed:
                self.pump.serve(will_return=self.has_blocking_callers, in_haste=True)
            if self._ledgers or self.statuses:
                self.pump.rouse_keeper()
        finally:
            self._inside.discard(threading.get_ident())
            self.pump.lock.release()
            self._interrupt.release()

    def wait(self, is_ready: Callable[[], bool], timeout_s: float) -> None:
        signals = self._interrupt.pending_here()
        self.pump.wait_until(lambda: bool(signals) or is_ready(), timeout_s)

    def check_open(self) -> None:
        if self.is_closed:
            raise GrainflowError("this client is closed")

    def furnish(self, ledger: Ledger) -> None:
        """Call before `open`, and without the lock: it reads the user's files."""
        ledger.assets = assets = self.asset_store.for_job()
        ledger.spec = replace(ledger.spec, environment=assets.environment)

    def open(self, ledger: Ledger, wait_s: float | None) -> None:
        self.check_open()
        if self._abandoned or len(self._ledgers) >= limits.JOBS_PER_CLIENT:
            self._sweep()  # a stream that was dropped ends before the next job begins
            if len(self._ledgers) >= limits.JOBS_PER_CLIENT:
                raise LimitExceeded(f"a client has at most {limits.JOBS_PER_CLIENT} open jobs: close some")
        ledger.send = self._dialer.send
        self._ledgers[ledger.id] = ledger
        self._patience[ledger] = _Patience(wait_s)

    def close_job(self, ledger: Ledger, reason: str) -> None:
        ledger.close(Cancelled(reason), time.monotonic())
        self._forget(ledger)
        self.pump.announce()

    def abandon(self, ledger: Ledger) -> None:
        """Close a job soon. It needs no lock, since the garbage collector may call it at any point."""
        self._abandoned.append(ledger)

    def ask_status(self) -> int:
        self.check_open()
        self._sweep()  # so that a stream that was just dropped is not listed
        request = new_id()
        self.statuses[request] = None
        self._dialer.send(m.StatusRequest(request))
        return request

    def tell(self, message: m.Message) -> None:
        """It is lost if the link is down."""
        self._dialer.send(message)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self:
            if self.is_closed:
                return
            self.is_closed = True
            self._fail_all(Cancelled("the client was closed"))
            for ledger in list(self._ledgers.values()):
                self.close_job(ledger, "the client was closed")
        self.pump.close()
        self._inside.discard(self._keeper)  # a new thread may get its id

    def _forget(self, ledger: Ledger) -> None:
        self._ledgers.pop(ledger.id, None)
        self._patience.pop(ledger, None)

    def _sweep(self) -> None:
        while self._abandoned:
            self.close_job(self._abandoned.popleft(), "the job was dropped")
        for ledger in [ledger for ledger in self._ledgers.values() if ledger.is_closed]:
            self._forget(ledger)

    def _on_fault(self, error: BaseException) -> None:
        """Such as no memory for a result. What was on its way is lost, so every call must hear of it."""
        self._dialer.start_afresh()
        failure = GrainflowError(f"the client failed while serving its link to the broker: {error!r}")
        self._fail_all(failure, error)

    def _fail_all(self, error: GrainflowError, cause: BaseException | None = None) -> None:
        def copied() -> GrainflowError:
            own = copy.copy(error)  # each call raises its own, with its own traceback
            own.__cause__ = cause
            return own

        now_s = time.monotonic()
        for ledger in self._ledgers.values():
            for round in reversed(ledger.rounds.copy()):
                ledger.fail(round, copied(), now_s)
        for request, answer in self.statuses.items():
            self.statuses[request] = answer or copied()
        self.pump.announce()

    def _keep(self) -> bool:
        now_s = time.monotonic()
        # Time that this process spent frozen or asleep is not held against anyone.
        elapsed_s, self._ticked_s = min(now_s - self._ticked_s, _LONGEST_TICK_S), now_s
        self._sweep()
        active = [ledger for ledger in self._ledgers.values() if ledger.awaited]
        is_expecting = bool(active) or None in self.statuses.values()
        if (
            error := self._outage.verdict(elapsed_s, is_expecting and not self._dialer.is_up, bool(active))
        ) is not None:
            self._fail_all(error)
        if now_s >= self._ping_at_s and any(ledger.spec.state for ledger in self._ledgers.values()):
            self._ping_at_s = now_s + self._dialer.silence_s / 10
            self._dialer.send(m.Ping())  # so that the broker can tell a client that sleeps from one that has died
        for ledger in active:
            self._mind_waiting(ledger, elapsed_s, now_s)
        # While a caller watches the link, the keeper is needed only for the timers above.
        return is_expecting and (not self.pump.is_watched or any(ledger.waiting for ledger in active))

    def _mind_waiting(self, ledger: Ledger, elapsed_s: float, now_s: float) -> None:
        patience = self._patience[ledger]
        if ledger.waiting is None or (round := ledger.awaited) is None:
            patience.reset()
            return
        reason, since_s = ledger.waiting
        patience.waited_s += min(elapsed_s, now_s - since_s)
        which = " that does" if ledger.wait_reason is m.WaitReason.NEEDS else ""
        remedy = f"Start one{which} with `grainflow worker {self.address}`"
        if ledger.wait_reason is m.WaitReason.WORKERS and ledger.remedy:
            remedy = ledger.remedy
        elif ledger.wait_reason >= m.WaitReason.ROOM:
            remedy = f"`grainflow status {self.address}` lists the jobs"
        limit_s = None if ledger.wait_reason is m.WaitReason.TURN else patience.limit_s
        if limit_s is not None and patience.waited_s >= limit_s:
            error = NoWorkers(f"{ledger.spec.name} waited {limit_s:g} s, and {reason}. {remedy}")
            ledger.fail(round, error, now_s)
            patience.reset()
            self.pump.announce()
        elif patience.waited_s >= patience.say_at_s:
            patience.say_at_s += _SAY_AGAIN_S
            log.warning("grainflow: %s is waiting for a worker, as %s. %s", ledger.spec.name, reason, remedy)

    def on_welcome(self, welcome: m.Welcome) -> None:
        for ledger in list(self._ledgers.values()):
            ledger.resume(time.monotonic())
        for request, answer in self.statuses.items():
            if answer is None:
                self._dialer.send(m.StatusRequest(request))

    def on_message(self, message: m.Message, payload: Payload) -> None:
        if isinstance(message, m.JobMessage):
            if (ledger := self._ledgers.get(message.job)) is not None:
                ledger.receive(message, payload, time.monotonic())
                if ledger.is_closed:
                    self._forget(ledger)
        elif isinstance(message, m.Status):
            if message.request in self.statuses:
                self.statuses[message.request] = message
        elif isinstance(message, m.Warn):
            log.warning("grainflow: %s", m.plain_text(message.text, 2000))

    def on_lost(self) -> None:
        is_awaited = any(ledger.awaited for ledger in self._ledgers.values())
        # A program that exits stops its embedded broker, perhaps with a round still running.
        level = logging.WARNING if is_awaited and threading.main_thread().is_alive() else logging.INFO
        log.log(level, "grainflow: lost the broker at %s; dialling again", self.address)
        for ledger in self._ledgers.values():
            ledger.lose_link(time.monotonic())

    def on_refused(self, error: GrainflowError) -> None:
        self._fail_all(ConnectError(f"{self.address}: {error}") if isinstance(error, ProtocolError) else error)


class _Patience:
    def __init__(self, limit_s: float | None) -> None:
        self.limit_s = limit_s
        self.reset()

    def reset(self) -> None:
        self.waited_s = 0.0
        self.say_at_s = _SAY_WAITING_S
