"""Turns a fork of a keeper into the run's script. Whatever fails on the way is in the run's log."""

from __future__ import annotations

import os
import sys
import traceback
from typing import TYPE_CHECKING, NoReturn

from grainflow_gpuworker.detached import work
from grainflow_gpuworker.detached.folder import RunFolder
from grainflow_gpuworker.detached.process import Orders
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import keys

if TYPE_CHECKING:
    from grainflow_gpuworker.environments.store import Ready


def become(orders: Orders, folder: RunFolder, output: int) -> NoReturn:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for name in work.unpack(folder):
            _say(f"{name} stays as the run left it, and the submitted one is not used")
        ready = _environment(orders, folder)
        variables = _variables(orders, folder, ready.variables if ready else {})
        os.chdir(folder.work)
        script, *arguments = map(os.fsdecode, orders.start.command)
        script = f"./{script}" if script.startswith("-") else script
        python = ready.python if ready else sys.executable
        os.execve(python, [python, script, *arguments], variables)
    except (OSError, GrainflowError) as error:
        _say(f"the script could not start: {error}")
    except BaseException:
        _say(traceback.format_exc())
    finally:
        os._exit(1)


def _say(text: str) -> None:
    print(f"grainflow: {text}", file=sys.stderr, flush=True)


def _environment(orders: Orders, folder: RunFolder) -> Ready | None:
    if not orders.start.environment:
        return None
    from grainflow_gpuworker.environments import cards, store
    from grainflow_gpuworker.host import nvml
    from grainflow_protocol.environments.spec import EnvSpec

    spec, target = EnvSpec.decode(orders.start.environment), cards.CPU
    if orders.slot is not None and orders.slot.kind != "cpu":
        target = cards.target_of(orders.slot.compute_capability, nvml.driver_cuda_version())
    if (ready := store.find(spec, target)) is None:
        _say(f"building the environment, for Python {spec.python}")
        ready = store.provide(spec, target)
    for note in ready.notes:
        _say(f"{orders.start.host} {note}")
    ready.hold_across_exec()
    folder.environment.write_bytes(orders.start.environment)
    return ready


def _variables(orders: Orders, folder: RunFolder, of_environment: dict[str, str]) -> dict[str, str]:
    address = orders.address
    if address.startswith("ipc://"):
        address = f"ipc://{os.path.abspath(address.removeprefix('ipc://'))}"
    ours = {
        "GRAINFLOW_ADDRESS": address,
        "GRAINFLOW_TOKEN": keys.find_token() if orders.has_token else None,
        "GRAINFLOW_INSECURE": None if orders.has_token or address.startswith("ipc://") else "1",
        "GRAINFLOW_ENV": str(folder.environment) if orders.start.environment else None,
        "GRAINFLOW_RUN": orders.start.id,
        "CUDA_VISIBLE_DEVICES": "",  # the cards' memory is the workers'
        "PYTHONUNBUFFERED": "1",
        "PWD": str(folder.work),
    }
    named = {name: None if value is None else os.fsdecode(value) for name, value in orders.start.variables.items()}
    every = dict(os.environ) | of_environment | ours | named
    return {name: value for name, value in every.items() if value is not None}
