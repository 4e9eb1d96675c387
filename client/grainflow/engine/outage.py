"""How long calls wait while the link is down. A dead broker is soon an error; a dead network may come back."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable

from grainflow.engine.route import Route
from grainflow_protocol import settings
from grainflow_protocol.errors import ConnectError

_PROBE_S = 2.0
_REDIAL_S = 4.0
_SAY_AGAIN_S = 60.0


class Outage:
    def __init__(
        self,
        address: str,
        timeout_s: float,
        reconnect_s: float,
        warn: Callable[[str], None],
        route: Route | None = None,
    ) -> None:
        self._route = route
        self._warn = warn
        self._address = address
        self._timeout_s = timeout_s
        self._reconnect_s = reconnect_s
        self._reset()

    def _reset(self) -> None:
        self._down_s = 0.0  # the clock that the next three are on
        self._give_up_at_s = self._timeout_s
        self._probe_at_s = self._timeout_s / 2  # never later than giving up
        self._say_at_s = 0.0
        self._is_out_of_reach = False
        self._probe: _Probe | None = None

    def verdict(self, elapsed_s: float, is_down: bool, has_work: bool) -> ConnectError | None:
        """Call at every tick. Only a job that is under way is worth the longer wait."""
        if not is_down:
            if self._down_s:
                self._reset()
            return None
        self._down_s += elapsed_s
        is_patient = has_work and self._down_s < self._reconnect_s
        why = "" if self._route is None else self._route.why_unreachable()
        if is_patient and why and self._down_s > self._probe_at_s:
            self._note_out_of_reach(why)
        elif is_patient and self._address.startswith("tcp://") and self._down_s > self._probe_at_s:
            probe = self._probe = self._probe or _Probe(self._address)
            if probe.is_alive():
                return None
            self._probe = None
            if probe.why_unreachable:
                self._note_out_of_reach(probe.why_unreachable)
            else:
                self._note_in_reach()
        if self._down_s <= self._give_up_at_s:
            return None
        waited_s = self._timeout_s if self._give_up_at_s == self._timeout_s else round(self._down_s)
        self._reset()
        if self._route is not None:
            return ConnectError(f"no broker answered at {self._address} for {waited_s:g} s: {why or 'it has stopped'}")
        return ConnectError(
            f"no broker answered at {self._address} for {waited_s:g} s. Check that `grainflow broker` "
            "runs there, that its --bind lets other hosts in, and that no firewall is in the way"
        )

    def _note_out_of_reach(self, reason: str) -> None:
        self._is_out_of_reach = True
        self._probe_at_s = self._down_s + self._timeout_s / 2
        self._give_up_at_s = self._down_s + self._timeout_s
        if self._down_s >= self._say_at_s:
            self._say_at_s = self._down_s + _SAY_AGAIN_S
            left_s = self._reconnect_s - self._down_s
            self._warn(f"{self._address} is out of reach ({reason}); trying for {left_s:.0f} s more")

    def _note_in_reach(self) -> None:
        if self._is_out_of_reach:  # the network has only just come back, perhaps before the link's next try
            self._give_up_at_s = max(self._give_up_at_s, self._down_s + _REDIAL_S)
        self._is_out_of_reach = False
        self._probe_at_s = self._give_up_at_s


class _Probe(threading.Thread):
    """A thread, since looking a name up can block for long. A host that accepts or refuses is within reach."""

    def __init__(self, address: str) -> None:
        super().__init__(name="grainflow-probe", daemon=True)
        self.why_unreachable = ""
        self._address = address
        self.start()

    def run(self) -> None:
        try:
            socket.create_connection(settings.host_and_port(self._address), _PROBE_S).close()
        except ConnectionError:
            pass
        except OSError as error:
            self.why_unreachable = error.strerror or str(error)
