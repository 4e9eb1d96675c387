"""The client's link to the broker, and the ledgers of its open jobs."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

from msgspec.structs import replace

from grainflow.engine.outage import Outage
from grainflow.engine.route import Route
from grainflow.engine.signals import SignalGuard
from grainflow.engine.warnings import PendingWarnings
from grainflow.ledger.job import Ledger
from grainflow.shipping.assets import AssetStore
from grainflow.shipping.environment import VersionCheck
from grainflow.shipping.variables import Variables
from grainflow_protocol import settings
from grainflow_protocol.errors import (
    BuildError,
    Cancelled,
    ConnectError,
    GrainflowError,
    LimitExceeded,
    NoWorkers,
    ProtocolError,
    VersionMismatch,
)
from grainflow_protocol.transfer.client_end import ClientEnd
from grainflow_protocol.transfer.links import DirectLinks
from grainflow_protocol.wire import features, limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.dialer import PYTHON, Dialer, new_id, numpy_version
from grainflow_protocol.wire.keys import Keys
from grainflow_protocol.wire.link import Payload, Reference
from grainflow_protocol.wire.pump import Pump

if TYPE_CHECKING:
    from grainflow_protocol.environments.spec import EnvSpec

_SAY_WAITING_S = 2.0
_SAY_AGAIN_S = 60.0
_LONGEST_TICK_S = 0.3
_UNREAD_REPORTS_S = 0.03  # by then a caller that was waiting would have taken them
_HOSTS_RETURN_S = 10.0  # after a broker's restart, a host whose build failed may be the first to come back


class _Closable(Protocol):
    def close(self) -> None: ...


class Connection:
    """Use it as a context manager around every call and every use of a ledger: that takes the lock."""

    def __init__(
        self,
        address: str,
        keys: Keys | None,
        timeout_s: float,
        reconnect_s: float,
        variables: Variables,
        route: Route | None = None,
        env: EnvSpec | None = None,
    ) -> None:
        self.address = address
        self._route = route
        self._direct_mode = settings.direct_mode()
        self.is_closed = False
        self.has_blocking_callers = True  # they serve the link as they wait, which async callers do not
        self.why_no_workers: Callable[[], str] = lambda: ""  # says so if the cluster can never have any again
        self.expects_hosts: Callable[[], bool] = lambda: False  # true while some are still being started
        self.environment = "" if env is None else env.digest
        self._broker_features: tuple[str, ...] = ()
        self._hosts_return_by_s = 0.0
        self.statuses: dict[int, m.Status | GrainflowError | None] = {}
        self.host_answers: dict[int, Payload | None] = {}  # None: still awaited. Empty: lost on the way
        self._warnings = PendingWarnings()
        self._outage = Outage(address, timeout_s, reconnect_s, self.warn, route)
        self._ledgers: dict[int, Ledger] = {}
        self._wait_timers: dict[Ledger, _WaitTimer] = {}
        self._journals: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self._abandoned: deque[Ledger] = deque()
        self._ping_at_s = 0.0
        self._stopping_until_s = 0.0  # until then, cancelled grains may be running their `finally` blocks
        self._ticked_s = time.monotonic()
        self._pid = os.getpid()
        self._interrupt = SignalGuard()
        hello = m.Hello("client", new_id(), PYTHON, numpy_version())
        hello.environment, hello.env_spec = self.environment, b"" if env is None else env.encode()
        self._variables = variables
        self._versions = VersionCheck(self.warn)
        self.asset_store = AssetStore(hello.id, variables, is_local=address.startswith("ipc://"))
        self._dialer = Dialer(address if route is None else route.endpoint(), keys, hello, self)
        self._links = DirectLinks(self._dialer, self._direct_mode, is_client=True)
        self._transfers = ClientEnd(self._links, self._dialer.send, self.on_message, self._ledgers.get, new_id)
        self._links.listener = self._transfers
        self.pump = Pump(self._dialer, self._tick, self._on_fault)
        self._background_thread: int | None = None
        self._background_thread = self.pump.start()
        self._inside = {self._background_thread}  # these threads may not use the client, or they would deadlock

    def _check_thread(self) -> int:
        if os.getpid() != self._pid:
            raise GrainflowError("a client cannot be used after a fork: make a new one in this process")
        if (thread := threading.get_ident()) in self._inside:
            raise GrainflowError("a client cannot be used by code that it is running, such as its items' __getitem__")
        return thread

    def __enter__(self) -> Connection:
        thread = self._check_thread()
        self._interrupt.hold(self.pump.interrupt)
        self.pump.lock.acquire()
        self._inside.add(thread)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if not self._dialer.is_flushed:
                self.pump.serve(will_return=self.has_blocking_callers, skip_monitor=True)
            if self._ledgers or self.statuses:
                self.pump.wake_background()
        finally:
            self._inside.discard(threading.get_ident())
            self.pump.lock.release()
            self._interrupt.release()
        if self._warnings.pending:
            self._warnings.log_all()

    def wait(self, is_ready: Callable[[], bool], timeout_s: float) -> None:
        signals, warnings = self._interrupt.pending_here(), self._warnings.pending
        self.pump.wait_until(lambda: bool(signals or warnings) or is_ready(), timeout_s)

    def check_open(self) -> None:
        if self.is_closed:
            raise GrainflowError("this client is closed")

    def check_environments(self, option: str) -> None:
        if features.ENVIRONMENTS not in self._broker_features:
            raise VersionMismatch(f"the broker at {self.address} is too old for {option}: upgrade it")

    def broker_has(self, feature: str) -> bool:
        return feature in self._broker_features

    def may_gain_hosts(self) -> bool:
        """Whether a build that has failed on every host may yet succeed on another."""
        return time.monotonic() < self._hosts_return_by_s or self.expects_hosts()

    @contextlib.contextmanager
    def running_user_code(self) -> Iterator[None]:
        """Refuse the client to the calling thread meanwhile: a call from a job's items could wait for those items."""
        thread = self._check_thread()
        self._interrupt.hold(self.pump.interrupt)  # a signal's handler may use the client, so it runs afterwards
        self._inside.add(thread)
        try:
            yield
        finally:
            self._inside.discard(thread)
            self._interrupt.release()

    def start_thread(self, target: Callable[[], None], name: str) -> None:
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            threading.Thread(target=target, name=name, daemon=True).start()

    def warn(self, text: str, level: int = logging.WARNING) -> None:
        """Log it once the lock is free."""
        self._warnings.add(text, level)
        if threading.get_ident() == self._background_thread:
            self.start_thread(self._warnings.log_all, "grainflow-warnings")

    def open(self, ledger: Ledger, wait_s: float | None, journal: _Closable | None) -> None:
        self.check_open()
        if ledger.spec.isolate:
            self.check_environments("isolate=")
        if self._abandoned or len(self._ledgers) >= limits.JOBS_PER_CLIENT:
            self._sweep()  # a stream that was dropped ends before the next job begins
            if len(self._ledgers) >= limits.JOBS_PER_CLIENT:
                raise LimitExceeded(f"a client has at most {limits.JOBS_PER_CLIENT} open jobs: close some")
        if self._versions.unsaid:
            self._versions.warn_if_used(ledger.program)
        ledger.send, ledger.recovery.warn = self._transfers.send, self.warn
        if self._direct_mode != "off":
            ledger.spec = replace(ledger.spec, id=ledger.id)
        if journal is not None:
            self._journals.add(journal)
        self._ledgers[ledger.id] = ledger
        self._wait_timers[ledger] = _WaitTimer(wait_s)

    def close_job(self, ledger: Ledger, error: GrainflowError) -> None:
        ledger.close(error, time.monotonic())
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

    def ask_host(self, host: int, payload: Payload) -> int:
        """Returns the key under which `host_answers` gets the answer."""
        number = new_id()
        self.host_answers[number] = None if self._dialer.is_up else ()
        self._dialer.send(m.AskHost(number, host), payload)
        return number

    def _cancel_jobs(self) -> None:
        self._fail_all(Cancelled("the client was closed"))
        for ledger in list(self._ledgers.values()):
            self.close_job(ledger, Cancelled("the client was closed"))

    def cancel_jobs(self) -> float:
        """Returns the time until which their grains, or those of earlier ones, may still be stopping."""
        if os.getpid() != self._pid or self.is_closed:
            return 0.0
        with self:
            self._cancel_jobs()
        return self._stopping_until_s

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self:
            if self.is_closed:
                return
            self.is_closed = True
            journals = list(self._journals)
            self._cancel_jobs()
            self._links.close()
            self._transfers.sweep()
        self.pump.close()
        for journal in journals:
            journal.close()
        self.asset_store.close()
        self._inside.discard(self._background_thread)  # a new thread may get its id

    def _forget(self, ledger: Ledger) -> None:
        if self._ledgers.pop(ledger.id, None) is not None and ledger.cancelled_s is not None:
            self._stopping_until_s = max(self._stopping_until_s, ledger.cancelled_s + ledger.cancel_grace_s)
        self._wait_timers.pop(ledger, None)

    def _sweep(self) -> None:
        while self._abandoned:
            self.close_job(self._abandoned.popleft(), Cancelled("the job was dropped"))
        for ledger in [ledger for ledger in self._ledgers.values() if ledger.is_closed]:
            self._forget(ledger)

    def _on_fault(self, error: BaseException) -> None:
        """Such as no memory for a result. What was on its way is lost, so every call must hear of it."""
        self._dialer.reconnect()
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

    def _tick(self) -> bool:
        now_s = time.monotonic()
        # Time that this process spent frozen or asleep is not held against anyone.
        elapsed_s, self._ticked_s = min(now_s - self._ticked_s, _LONGEST_TICK_S), now_s
        self._sweep()
        if self._links.is_active:
            self._links.tick(elapsed_s)
        if not self._transfers.is_empty:
            self._transfers.sweep()
        if self._route is not None and not self._dialer.is_up and self._route.endpoint() != self._dialer.address:
            self._dialer.address = self._route.endpoint()
            self._dialer.reconnect()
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
            ledger.release_credit()
            if (unread := next(iter(ledger.reports.copy()), None)) and now_s - unread.arrived_s > _UNREAD_REPORTS_S:
                ledger.on_unread_reports()
            self._time_wait(ledger, elapsed_s, now_s)
        # While a caller watches the link, the background thread is needed only for the timers above.
        return is_expecting and (not self.pump.is_watched or any(ledger.waiting for ledger in active))

    def _time_wait(self, ledger: Ledger, elapsed_s: float, now_s: float) -> None:
        timer = self._wait_timers[ledger]
        if ledger.waiting is None or (round := ledger.awaited) is None:
            timer.reset()
            return
        reason, since_s = ledger.waiting
        timer.waited_s += min(elapsed_s, now_s - since_s)
        if ledger.wait_reason is m.WaitReason.BUILD and not self.may_gain_hosts():
            ledger.fail(round, BuildError(f"{ledger.spec.name} cannot run, as {reason}"), now_s)
            self.pump.announce()
            return
        which = " that does" if ledger.wait_reason is m.WaitReason.NEEDS else ""
        remedy = f"Start one{which} with `grainflow worker {self.address}`"
        if ledger.wait_reason is m.WaitReason.WORKERS and ledger.remedy:
            remedy = ledger.remedy
        elif ledger.wait_reason >= m.WaitReason.ROOM:
            remedy = f"`grainflow status {self.address}` lists the jobs"
        if self._route is not None and not self._route.can_be_joined:
            remedy = "This cluster has only the hosts that it was given"
        if ledger.wait_reason <= m.WaitReason.NEEDS and (cause := self.why_no_workers()):
            ledger.fail(round, GrainflowError(cause), now_s)
            self.pump.announce()
            return
        limit_s = None if ledger.wait_reason is m.WaitReason.TURN else timer.limit_s
        if limit_s is not None and timer.waited_s >= limit_s:
            error = NoWorkers(f"{ledger.spec.name} waited {limit_s:g} s, and {reason}. {remedy}")
            ledger.fail(round, error, now_s)
            timer.reset()
            self.pump.announce()
        elif timer.waited_s >= timer.say_at_s:
            timer.say_at_s += _SAY_AGAIN_S
            needs_no_remedy = ledger.wait_reason is m.WaitReason.TURN and (self.environment or ledger.spec.isolate)
            advice = "" if needs_no_remedy else f". {remedy}"
            self.warn(f"{ledger.spec.name} is waiting for a worker, as {reason}{advice}")

    def on_welcome(self, welcome: m.Welcome) -> None:
        if self._broker_features:
            self._hosts_return_by_s = time.monotonic() + _HOSTS_RETURN_S
        self._broker_features = welcome.features
        if missing := features.describe_missing(f"the broker at {self.address}", welcome):
            self.warn(missing)
        for ledger in list(self._ledgers.values()):
            ledger.resume(time.monotonic())
        for request, answer in self.statuses.items():
            if answer is None:
                self._dialer.send(m.StatusRequest(request))

    def on_message(self, message: m.Message, payload: Payload) -> None:
        if isinstance(message, m.JobMessage):
            if (ledger := self._ledgers.get(message.job)) is not None:
                if type(message) is m.Printed and message.variables:
                    client = ledger.spec.environment.client
                    for text in self._variables.differences(message.worker, message.variables, client):
                        self.warn(text)
                if type(message) is m.Printed and message.packages:
                    self._versions.compare(message.worker, message.packages)
                    self._versions.warn_if_used(ledger.program)
                if type(message) is m.Pull:
                    self._transfers.note_pull(message)
                elif payload and type(payload[0]) is Reference and type(message) is m.Results:
                    payload = self._transfers.resolve(message, payload[0])
                ledger.receive(message, payload, time.monotonic())
                if ledger.is_closed:
                    self._forget(ledger)
            elif message.job in self.host_answers:
                self.host_answers[message.job] = payload
        elif isinstance(message, m.Status):
            if message.request in self.statuses:
                self.statuses[message.request] = message
        elif isinstance(message, m.Introduce) and not self.is_closed:
            self._links.introduced(message)
        elif isinstance(message, m.Warn):
            self.warn(m.plain_text(message.text, 2000))

    def on_lost(self) -> None:
        is_awaited = any(ledger.awaited for ledger in self._ledgers.values())
        # A program that exits stops its embedded broker, perhaps with a round still running.
        level = logging.WARNING if is_awaited and threading.main_thread().is_alive() else logging.INFO
        self.warn(f"lost the broker at {self.address}; dialling again", level)
        self._links.drop()
        for ledger in self._ledgers.values():
            ledger.lose_link(time.monotonic())
        for number, answer in self.host_answers.items():
            self.host_answers[number] = answer or ()

    def on_refused(self, error: GrainflowError) -> None:
        self._fail_all(ConnectError(f"{self.address}: {error}") if isinstance(error, ProtocolError) else error)


class _WaitTimer:
    def __init__(self, limit_s: float | None) -> None:
        self.limit_s = limit_s
        self.reset()

    def reset(self) -> None:
        self.waited_s = 0.0
        self.say_at_s = _SAY_WAITING_S
