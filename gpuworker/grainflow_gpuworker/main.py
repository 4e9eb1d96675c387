"""Runs a supervisor. As a script, it is the embedded cluster's."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import socket
import sys

from msgspec.structs import replace

from grainflow_gpuworker.host import echo
from grainflow_gpuworker.host.discovery import find_slots
from grainflow_gpuworker.host.slots import Slot
from grainflow_gpuworker.host.supervised import SupervisedSlot
from grainflow_gpuworker.host.supervisor import Supervisor
from grainflow_protocol import logs
from grainflow_protocol.errors import DeviceError, GrainflowError
from grainflow_protocol.settings import direct_mode
from grainflow_protocol.transfer import addresses
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.keys import Keys
from grainflow_protocol.wire.messages import plain_text


def run(
    address: str,
    keys: Keys | None,
    device: str,
    procs: int | None,
    lanes: int | None,
    name: str | None,
    lifetime_s: float | None = None,
    memory: int | None = None,
    cache_bytes: int = limits.HOST_CACHE_BYTES,
    labels: dict[str, str] | None = None,
    gang_listen: str = addresses.AUTO,
    gang_advertise: str | None = None,
    envs_only: bool = False,
) -> None:
    slots = find_slots(device, procs, memory, needs_cupy=not envs_only)
    _check_link_settings(gang_listen, gang_advertise, len(slots))
    slots = [replace(slot, gang_listen=gang_listen, gang_advertise=gang_advertise) for slot in slots]
    name = plain_text(name or socket.gethostname())
    with echo.through_pipes():
        supervisor = Supervisor(address, keys, lanes, lifetime_s, cache_bytes, labels, name=name, envs_only=envs_only)
        for number, slot in enumerate(slots):
            supervisor.add(slot, name if len(slots) == 1 else f"{name}-{number}")
        supervisor.run()


def _check_link_settings(listen: str, advertise: str | None, workers: int) -> None:
    try:
        addresses.check(listen, advertise)
        direct_mode()
    except ValueError as error:
        raise GrainflowError(str(error)) from None
    ports = 0 if listen in (addresses.AUTO, addresses.OFF) else len(addresses.listening_place(listen).ports)
    if 0 < ports < workers:
        raise GrainflowError(
            f"--gang-listen {listen} has {ports} of the {workers} ports that this host's workers need: "
            "give a range, as in HOST:7600-7631"
        )


class _Embedded:
    """The embedded cluster's supervisor. It reads a worker count per line, and answers `ready` or an error."""

    def __init__(self, address: str, device: str, control: int, parent: int) -> None:
        self._supervisor = Supervisor(address, None)
        self._device = device
        self._control = socket.socket(fileno=control)
        self._control.setblocking(False)
        self._control.set_inheritable(False)
        self._parent = parent
        self._owes_answer = False

    def run(self) -> None:
        self._supervisor.run(self._tick, (self._control.fileno(),))

    def _tick(self) -> bool:
        supervisor = self._supervisor
        try:
            with contextlib.suppress(BlockingIOError):
                if not (line := self._control.recv(64)):
                    return False
                self._owes_answer = True
                self._scale(int(line) if line.strip().isdigit() else None)
            settled = all(supervised.has_worked and not supervised.is_leaving for supervised in self._own())
            if self._owes_answer and supervisor.start_errors:
                raise DeviceError(supervisor.start_errors.pop())
            if self._owes_answer and settled:
                self._answer("ready")
        except GrainflowError as error:
            self._answer(plain_text(str(error), 4000))
        except ConnectionError:
            return False
        return os.getppid() == self._parent

    def _own(self) -> list[SupervisedSlot]:
        return [supervised for supervised in self._supervisor.slots if not supervised.slot.env_name]

    def _answer(self, text: str) -> None:
        self._owes_answer = False
        self._control.sendall(text.encode() + b"\n")

    def _scale(self, count: int | None) -> None:
        supervisor = self._supervisor
        supervisor.start_errors.clear()
        slots = self._slots(count)
        staying = {supervised.name: supervised for supervised in self._own() if not supervised.is_leaving}
        for number, slot in enumerate(slots):
            if staying.pop(f"local-{number}", None) is None:
                supervisor.add(slot, f"local-{number}")
        for supervised in staying.values():
            supervised.retire()
        os.kill(os.getpid(), signal.SIGCHLD)  # wakes the supervisor, so that it starts the workers at once

    def _slots(self, count: int | None) -> list[Slot]:
        """Return `count` slots, spread over the GPUs in turn. `None` gives the default slots."""
        slots = find_slots(self._device)
        if not count:
            return slots if count is None else []
        if slots[0].kind == "cpu":
            return find_slots("cpu", count)
        each = -(-count // len(slots))
        return list(itertools.islice(itertools.cycle(find_slots(self._device, each)[::each]), count))


if __name__ == "__main__":
    logs.configure(*logs.chosen_by_variables("warning"), "grainflow: worker %(message)s")
    try:
        _Embedded(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])).run()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    # This process leads its own group, so this also ends whatever the grains have started.
    os.killpg(os.getpid(), signal.SIGKILL)
