"""Turns a fork of a keeper into the run's script. Whatever fails on the way is in the run's log."""

from __future__ import annotations

import os
import sys
import traceback
from typing import NoReturn

from grainflow_gpuworker.detached import work
from grainflow_gpuworker.detached.folder import RunFolder
from grainflow_gpuworker.detached.process import Orders
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import keys


def become(orders: Orders, folder: RunFolder, output: int) -> NoReturn:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for name in work.unpack(folder):
            _say(f"{name} stays as the run left it, and the submitted one is not used")
        variables = _variables(orders, folder)
        os.chdir(folder.work)
        script, *arguments = map(os.fsdecode, orders.start.command)
        script = f"./{script}" if script.startswith("-") else script
        os.execve(sys.executable, [sys.executable, script, *arguments], variables)
    except (OSError, GrainflowError) as error:
        _say(f"the script could not start: {error}")
    except BaseException:
        _say(traceback.format_exc())
    finally:
        os._exit(1)


def _say(text: str) -> None:
    print(f"grainflow: {text}", file=sys.stderr, flush=True)


def _variables(orders: Orders, folder: RunFolder) -> dict[str, str]:
    address = orders.address
    if address.startswith("ipc://"):
        address = f"ipc://{os.path.abspath(address.removeprefix('ipc://'))}"
    ours = {
        "GRAINFLOW_ADDRESS": address,
        "GRAINFLOW_HOSTS": None,
        "GRAINFLOW_TOKEN": keys.find_token() if orders.has_token else None,
        "GRAINFLOW_INSECURE": None if orders.has_token or address.startswith("ipc://") else "1",
        "GRAINFLOW_RUN": orders.start.id,
        "CUDA_VISIBLE_DEVICES": "",  # the cards' memory is the workers'
        "PYTHONUNBUFFERED": "1",
        "PWD": str(folder.work),
    }
    named = {name: None if value is None else os.fsdecode(value) for name, value in orders.start.variables.items()}
    return {name: value for name, value in (dict(os.environ) | ours | named).items() if value is not None}
