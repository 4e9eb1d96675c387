"""Runs one rank of a gang as a grain. The broker introduces the ranks, and relays for those that cannot connect."""

from __future__ import annotations

import threading
import time
from typing import Any

from grainflow_gpuworker.backends.base import Backend
from grainflow_gpuworker.gang import torch_group
from grainflow_gpuworker.gang.endpoint import Endpoint
from grainflow_gpuworker.host.launch import Launch
from grainflow_gpuworker.host.progress import DEADLINE_NS
from grainflow_gpuworker.run import forks
from grainflow_gpuworker.run.jobs import LoadedJob
from grainflow_protocol.errors import Cancelled
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.dialer import Dialer
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload
from grainflow_protocol.wire.pump import Pump

_CONNECT_S = 60.0  # allowed for connecting, on top of `timeout`, which covers only the function
_CLOSER = "grainflow-gang-closer"


class Rank:
    """A callable that replaces a gang job's function. Only `receive` and `end` are called with the worker's lock."""

    def __init__(
        self,
        job: LoadedJob,
        settings: Launch,
        backend: Backend,
        pump: Pump,
        dialer: Dialer,
        progress: Any,
    ) -> None:
        assert job.program is not None and job.spec.gang is not None
        self.handle = job.handle
        self._function = job.program.function
        self._gang = job.spec.gang
        self._timeout_s = job.spec.timeout_s
        self._settings = settings
        self._backend = backend
        self._pump = pump
        self._send = dialer.send
        self._silence_s = dialer.silence_s
        self._progress = progress
        self._endpoint: Endpoint | None = None
        self._roster: m.Roster | None = None
        self._is_running = self._has_ended = False
        self._credit = limits.RELAY_WINDOW_BYTES
        self._has_credit = threading.Condition(pump.lock)
        self._read_bytes = [0] * self._gang.size  # by sender, the relayed bytes not yet credited back

    def __call__(self, rank: int, *args: Any) -> Any:
        settings, slot = self._settings, self._settings.slot
        self._progress[DEADLINE_NS] = 0  # waiting for another rank's `setup` does not count against `timeout`
        for thread in threading.enumerate():
            if thread.name == _CLOSER:
                thread.join()  # the previous gang may still hold the port
        listen, advertise = slot.gang_listen, slot.gang_advertise
        # That of a failed gang is ended only now, or the other ranks' errors might have been reported before the cause.
        torch_group.destroy()
        with torch_group.reserve_port() as holder:
            place = listen, advertise, self._silence_s, holder.getsockname()[1]
            return self._run(Endpoint(settings.address, settings.keys, self._relay, *place), rank, args)

    def _run(self, endpoint: Endpoint, rank: int, args: tuple[Any, ...]) -> Any:
        try:
            roster = self._await_roster(endpoint)
            self._set_deadline(_CONNECT_S)
            comm = endpoint.connect(rank, roster.cards, roster.weights, self._backend, self._gang.route)
            self._set_deadline(0.0)
            with torch_group.variables_for(rank, endpoint.cards, self._settings.address):
                result = self._function(comm, *args)
            forks.stop_child()
            endpoint.finish()
            torch_group.destroy()
            return result
        finally:
            if not forks.is_child:
                with self._pump.lock:
                    self._is_running = False
                    if self._has_ended:
                        _close_soon(endpoint)

    def _set_deadline(self, extra_s: float) -> None:
        if self._timeout_s:
            self._progress[DEADLINE_NS] = time.monotonic_ns() + int((self._timeout_s + extra_s) * 1e9)

    def _await_roster(self, endpoint: Endpoint) -> m.Roster:
        with self._pump.lock:
            self._endpoint, self._is_running = endpoint, True
            self._raise_if_ended()
            self._send(m.Card(self.handle, endpoint.card), NO_PAYLOAD)
            while self._roster is None:
                self._pump.wait()
                self._raise_if_ended()
            self._pump.hand_over()
            return self._roster

    def _raise_if_ended(self) -> None:
        if self._has_ended:
            raise _ended()

    def _relay(self, dest: int, frame: bytes) -> None:
        with self._has_credit:
            while self._credit <= 0 and not self._has_ended:
                self._has_credit.wait()
            self._raise_if_ended()
            self._credit -= len(frame) + limits.RELAY_FRAME_BYTES
            self._send(m.Relayed(self.handle, dest), [frame])
            self._pump.serve(will_return=False, skip_monitor=True)

    def receive(self, message: m.JobMessage, payload: Payload) -> None:
        if isinstance(message, m.Relayed) and self._endpoint is not None:
            source, frame = message.rank, payload[0]
            self._endpoint.deliver(source, frame)
            self._read_bytes[source] += len(frame) + limits.RELAY_FRAME_BYTES
            # Credit goes back in steps so small that all receivers together hold at most half a sender's window.
            if 2 * self._gang.size * self._read_bytes[source] >= limits.RELAY_WINDOW_BYTES:
                self._send(m.RelayRead(self.handle, source, self._read_bytes[source]), NO_PAYLOAD)
                self._read_bytes[source] = 0
        elif isinstance(message, m.RelayRead):
            self._credit += message.size
            self._has_credit.notify_all()
        elif isinstance(message, m.Roster):
            self._roster = message

    def end(self) -> None:
        """End the gang, finished or not. The endpoint stayed open until now, as others may have needed its messages."""
        self._has_ended = True
        self._has_credit.notify_all()
        if self._endpoint is not None:
            self._endpoint.abort(_ended())
            if not self._is_running:
                _close_soon(self._endpoint)


def _close_soon(endpoint: Endpoint) -> None:
    """Close on a new thread: `close` waits for the endpoint's user, which may be waiting for the worker's lock."""
    threading.Thread(target=endpoint.close, name=_CLOSER, daemon=True).start()


def _ended() -> Cancelled:
    return Cancelled("the gang has ended: another rank failed, or it was cancelled")
