"""Starts a process per device, and acts when one cannot: it reports deaths, enforces timeouts and restarts."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import zmq
from msgspec.structs import replace

from grainflow_gpuworker.detached.service import RunService
from grainflow_gpuworker.host import cache, children
from grainflow_gpuworker.host.launch import WorkerSettings
from grainflow_gpuworker.host.process import WorkerProcess
from grainflow_gpuworker.host.readings import Gauges
from grainflow_gpuworker.host.slots import Slot
from grainflow_gpuworker.host.supervised import SupervisedSlot
from grainflow_protocol.errors import DeviceError, GrainflowError
from grainflow_protocol.wire import limits, sockets
from grainflow_protocol.wire.dialer import PYTHON, Dialer, new_id
from grainflow_protocol.wire.keys import Keys
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import AskHost, Died, Hello, Kill, Message, Provide, Release, Welcome, plain_text

if TYPE_CHECKING:
    from grainflow_gpuworker.environments.hosting import Hosting

log = logging.getLogger("grainflow.worker")

_TICK_S = 0.2
_HEALTHY_S = 10.0
_KILLS_WHILE_STARTING = 3
_LONGEST_BACKOFF_S = 30.0
_LOG_WAITING_S = 3.0
_FROZEN_S = 0.5  # waking this late means that the whole host was frozen, so timeouts are extended
_HANDOVER_S = 30.0  # up to this much of the end of a lifetime is reserved for moving state away
_ORPHAN_S = 1.5  # a worker that can still run Python stops its own grain this soon after losing the broker


class Supervisor:
    def __init__(
        self,
        address: str,
        keys: Keys | None,
        lanes: int | None = None,
        lifetime_s: float | None = None,
        cache_bytes: int = limits.HOST_CACHE_BYTES,
        labels: dict[str, str] | None = None,
        *,
        name: str = "",
        envs_only: bool = False,
    ) -> None:
        self._end_s = math.inf if lifetime_s is None else time.monotonic() + lifetime_s
        self._leave_by_s = None if lifetime_s is None else self._end_s - min(lifetime_s / 10, _HANDOVER_S)
        self.slots: list[SupervisedSlot] = []
        self.start_errors: list[str] = []  # of devices that never worked
        self._address = address
        self._id = new_id()
        self._settings = WorkerSettings(
            address, keys, lanes, self._id, cache.new_path(), cache_bytes, self._leave_by_s, labels or {}
        )
        cache.remove_abandoned()
        self._gauges = Gauges()
        self._signals = 0
        self._was_up = False
        self._due_s = math.inf
        self._orphans: dict[WorkerProcess, tuple[int, float]] = {}  # each one's heartbeat, and when the link went
        self._refusal: GrainflowError | None = None
        self._log_waiting_at_s: float | None = time.monotonic() + _LOG_WAITING_S
        hello = Hello("supervisor", self._id, PYTHON, host=plain_text(socket.gethostname()), pid=os.getpid())
        hello.name, hello.envs_only = name, envs_only
        self._envs_only = envs_only
        self._hosting: Hosting | None = None  # until a client asks for an environment
        self._dialer = Dialer(address, keys, hello, self)
        self._runs = RunService(self._settings, self._dialer)

    def add(self, slot: Slot, name: str) -> None:
        # For `gf.command`: a number that no other worker here has, and a file by which a GPU's workers take turns.
        taken = {each.slot.environment["GRAINFLOW_SLOT"] for each in self.slots}
        ours = {"GRAINFLOW_SLOT": next(text for text in map(str, itertools.count(1)) if text not in taken)}
        ours["GRAINFLOW_GPU_LOCK"] = slot.uuid and os.path.join(self._settings.cache, f"{slot.uuid}.lock")
        self.slots.append(SupervisedSlot(replace(slot, environment=slot.environment | ours), name))
        if self._envs_only:
            self.slots[-1].start_at_s = math.inf  # it only marks the place for the workers of environments
        if slot.uuid:
            self._gauges.watch(slot.uuid)

    def run(self, on_tick: Callable[[], bool] | None = None, watch: tuple[int, ...] = ()) -> None:
        """Run until every worker has left or, if there is an `on_tick`, until that returns false.

        The first SIGTERM or SIGINT drains the workers, and the second kills them.
        """
        wakeup, alarm = socket.socketpair()
        wakeup.setblocking(False)
        alarm.setblocking(False)
        signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._count_signal)
        with contextlib.ExitStack() as stack:
            stack.callback(self._dialer.close)
            stack.callback(cache.remove, self._settings.cache)
            stack.enter_context(children.adopting_orphans(self._id))
            stack.callback(self._runs.close)
            stack.callback(self._kill_workers)
            stack.callback(signal.set_wakeup_fd, -1)
            while self._step() and (on_tick() if on_tick else self.slots):
                statuses = [process.status for process in self._processes()]
                descriptors = [wakeup.fileno(), *self._dialer.descriptors, *watch, *filter(None, statuses)]
                sleep_s = self._sleep_s()
                self._due_s = time.monotonic() + sleep_s
                zmq.zmq_poll([(fd, sockets.READABLE) for fd in descriptors], int(sleep_s * 1000) + 1)
                with contextlib.suppress(BlockingIOError):
                    wakeup.recv(4096)
            if self.start_errors and not self._signals and on_tick is None:
                raise DeviceError(self.start_errors[0])

    def _kill_workers(self) -> None:
        if self._hosting is not None:
            self._hosting.close()
        for process in self._processes():
            process.kill()
        for process in self._processes():
            process.wait()

    def _processes(self) -> list[WorkerProcess]:
        return [supervised.process for supervised in self.slots if supervised.process is not None]

    def _living(self) -> dict[int, int]:
        """The children that were started on purpose: the id in each one's mark, by its pid."""
        builders = self._hosting.builders() if self._hosting else {}
        return {each.pid: each.id for each in self._processes()} | self._runs.living() | builders

    def _count_signal(self, *_: object) -> None:
        self._signals += 1

    def _step(self) -> bool:
        if (late_s := time.monotonic() - self._due_s) > _FROZEN_S:
            for process in self._processes():
                process.extend_deadlines(late_s + _TICK_S)
        self._dialer.serve()
        if self._refusal is not None:
            raise self._refusal
        if self._signals and not all(supervised.is_leaving for supervised in self.slots):
            log.info("finishing the grains that have started; signal again to stop at once")
            for supervised in self.slots:
                supervised.retire()
        now_s = time.monotonic()
        if self._leave_by_s is not None and now_s >= self._leave_by_s:
            self._end_lifetime(now_s)
        if self._log_waiting_at_s is not None and now_s > self._log_waiting_at_s:
            log.warning("waiting for a broker at %s", self._address)
            self._log_waiting_at_s = None
        for supervised in self.slots.copy():
            self._supervise(supervised, now_s)
        if self._runs.step(self.slots, now_s):
            children.end_orphans(self._id, self._living())
        if self._hosting is not None:
            self._hosting.step(now_s)
        children.reap(self._living())
        if self._dialer.is_up and (readings := self._gauges.take()) is not None:
            self._dialer.send(readings)
        self._dialer.serve()
        return self._signals < 2 and bool(self.slots or not self._signals)

    def _end_lifetime(self, now_s: float) -> None:
        for supervised in self.slots:
            if not supervised.is_leaving:
                log.info("%s is leaving, since its lifetime is nearly over", supervised.name)
                supervised.retire()
            if now_s >= self._end_s - _TICK_S and supervised.process is not None:
                supervised.process.was_cancelled = True  # its grain is then not blamed for the death
                supervised.process.kill("was stopped at the end of its lifetime")

    def _supervise(self, supervised: SupervisedSlot, now_s: float) -> None:
        if (process := supervised.process) is not None:
            if process.has_ended():
                self._report_end(supervised, process, now_s)
                self._dialer.serve()  # the broker waits only a moment for the report
                children.end_orphans(self._id, self._living())
            else:
                if process.has_joined and not supervised.has_worked:
                    log.info("%s is ready (%s)", supervised.name, supervised.slot.model)
                supervised.has_worked |= process.has_joined
                self._stop_if_stuck(process, now_s)
        if supervised.process is None:
            if supervised.is_leaving:
                self.slots.remove(supervised)
            elif now_s >= supervised.start_at_s:
                self._start(supervised, now_s)

    def _start(self, supervised: SupervisedSlot, now_s: float) -> None:
        try:
            supervised.process = WorkerProcess(self._settings, supervised.slot, supervised.name)
        except OSError as error:  # for example, the host is short of memory for the moment
            self._plan_restart(supervised, f"could not start: {error}", _LONGEST_BACKOFF_S, logging.WARNING, now_s)

    def _stop_if_stuck(self, process: WorkerProcess, now_s: float) -> None:
        if process.deadline_s() < now_s:
            # Every lane is a suspect: the one that is late may only be waiting for another's GIL or kernel.
            process.timed_out = process.suspects()
            process.kill("was stopped, because a grain ran past its timeout")
        if process in self._orphans and now_s - self._orphans[process][1] > _ORPHAN_S:
            heartbeat, _ = self._orphans.pop(process)
            if process.page.heartbeat == heartbeat and process.suspects():
                process.was_cancelled = True
                process.kill("was stopped, since the broker of its grain had gone")

    def _report_end(self, supervised: SupervisedSlot, process: WorkerProcess, now_s: float) -> None:
        supervised.process = None
        supervised.has_started |= process.has_started
        supervised.has_worked |= process.has_joined
        self._orphans.pop(process, None)
        if process.is_out_of_time:
            log.info("%s has left, since another grain would outlast its lifetime", supervised.name)
            supervised.is_leaving = True
        if supervised.is_leaving and (process.was_dismissed or not process.has_joined):
            return
        if process.was_dismissed:  # only this process got the signal, so its device is still wanted
            self._plan_restart(supervised, "was stopped by SIGTERM", 0.1, logging.WARNING, now_s)
            return
        how = plain_text(process.how_it_ended(), 2000)
        suspects = [] if process.was_cancelled else process.timed_out or process.suspects()
        self._dialer.send(Died(process.id, how, suspects, bool(process.timed_out), process.was_cancelled))
        if supervised.has_started and now_s - process.started_s > _HEALTHY_S:
            supervised.deaths = 0
        # If a grain or a cancellation caused the death, the device is probably fine, so it restarts quickly.
        longest_s = 0.1 if suspects or process.was_cancelled else _LONGEST_BACKOFF_S
        level = logging.INFO if process.was_cancelled or process.timed_out else logging.WARNING
        # A signal from outside says nothing about the host's set-up, unless it keeps coming.
        may_be_chance = process.was_signalled and supervised.deaths < _KILLS_WHILE_STARTING
        self._plan_restart(supervised, how, longest_s, level, now_s, may_be_chance=may_be_chance)

    def _plan_restart(
        self,
        supervised: SupervisedSlot,
        how: str,
        longest_s: float,
        level: int,
        now_s: float,
        *,
        may_be_chance: bool = False,
    ) -> None:
        if not supervised.has_started and not may_be_chance:
            # The worker never opened its device, so the cause is in this host's set-up and a restart would fail too.
            supervised.is_leaving, supervised.start_error = True, how
            if supervised.slot.env_name:  # its client is told, and the host is not at fault
                return
            self.start_errors.append(f"{supervised.name} {how}")
            if len(self.slots) > 1:
                log.error("%s %s", supervised.name, how)
            return
        delay_s = min(0.05 * (2 ** min(supervised.deaths, 20) - 1), longest_s)
        supervised.start_at_s = now_s + delay_s
        supervised.deaths += delay_s < longest_s
        log.log(
            level,
            "%s %s%s",
            supervised.name,
            how,
            "" if supervised.is_leaving else f"; restarting it in {delay_s:.2f} s",
        )

    def _sleep_s(self) -> float:
        now_s = time.monotonic()
        times = [
            supervised.start_at_s if supervised.process is None else supervised.process.deadline_s()
            for supervised in self.slots
        ]
        return max(min([now_s + (_TICK_S if self._dialer.is_up else _TICK_S / 4), *times]) - now_s, 0.0)

    def on_welcome(self, welcome: Welcome) -> None:
        log.info("connected to the broker at %s", self._address)
        self._was_up = True
        self._log_waiting_at_s = None

    def on_message(self, message: Message, payload: Payload) -> None:
        if isinstance(message, AskHost):
            self._runs.receive(message, payload)
        if isinstance(message, Provide):
            from grainflow_gpuworker.environments.hosting import Hosting

            self._hosting = self._hosting or Hosting(self._id, self.slots, self._dialer.send)
            self._hosting.provide(message)
            os.kill(os.getpid(), signal.SIGCHLD)  # ends the supervisor's sleep
        elif isinstance(message, Release) and self._hosting is not None:
            self._hosting.release(message.name)
        if not isinstance(message, Kill):
            return
        for process in self._processes():
            is_due = message.reason or any(suspect.job == message.handle for suspect in process.suspects())
            if process.id == message.worker and is_due:
                process.was_cancelled = True
                process.kill(plain_text(message.reason) or "was stopped, since its grain had been cancelled")

    def on_lost(self) -> None:
        now_s = time.monotonic()
        self._log_waiting_at_s = now_s + _LOG_WAITING_S
        if self._hosting is not None:
            self._hosting.release_all()
        # The workers have most likely lost their links too, but one whose grain holds the GIL cannot notice that.
        for process in self._processes():
            self._orphans.setdefault(process, (process.page.heartbeat, now_s))

    def on_refused(self, error: GrainflowError) -> None:
        # A host that has connected before keeps trying, since the broker may only have been restarted wrongly.
        if self._was_up:
            log.error("%s", error)
        else:
            self._refusal = error
