"""The broker and the supervisor of a host, as children that are started again when they end."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import ctypes
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable

import psutil

from grainflow.ssh.channel import Backoff, Message
from grainflow_protocol import settings

log = logging.getLogger("grainflow.ssh")

_SET_PARENT_DEATH_SIGNAL = 1
_STOP_S = 3.0
_NOT_BETWEEN_HOSTS = "lo", "docker", "virbr", "br-", "veth"

# It is given "" each time that the service is ready, and the cause each time that it has ended.
Report = Callable[[str], None]


def own_addresses() -> list[str]:
    """This host's IPv4 addresses. The one that ssh came in by is first."""
    found = [
        each.address
        for interface, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and not interface.startswith(_NOT_BETWEEN_HOSTS)
    ]
    entered = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    return sorted(found, key=lambda address: address not in entered)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


async def run_broker(broker: Message, report: Report) -> None:
    arguments = ["broker", "--bind", f"0.0.0.0:{broker['port']}"]
    await _keep_running(arguments, {"GRAINFLOW_TOKEN": broker["token"]}, "listening on", report)


async def run_worker(address: str, token: str, flags: list[str], report: Report) -> None:
    # By itself a rank listens on the interface that faces the broker, which for a tunnel is loopback.
    variables = {"GRAINFLOW_TOKEN": token}
    if settings.is_loopback(address) and "GRAINFLOW_GANG_LISTEN" not in os.environ and (own := own_addresses()):
        variables["GRAINFLOW_GANG_LISTEN"] = own[0]
    await _keep_running(["worker", "--envs-only", *flags, address], variables, "connected to the broker", report)


async def _keep_running(arguments: list[str], variables: dict[str, str], sign_of_life: str, report: Report) -> None:
    prctl, backoff = ctypes.CDLL(None).prctl, Backoff()
    environment = os.environ | variables | {"GRAINFLOW_INSECURE": "0"}
    for name in ("GRAINFLOW_HOSTS", "GRAINFLOW_HOSTS_FILE", "GRAINFLOW_BASE_LOCK"):
        environment.pop(name, None)
    while True:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "grainflow", *arguments, "--log-level=info", "--log-format=json"),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
            env=environment,
            start_new_session=True,
            preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),
        )
        assert process.stderr is not None
        last_words: collections.deque[str] = collections.deque(maxlen=1)
        try:
            while line := await _next_line(process.stderr):
                log.info("%s", text := _message(line))
                last_words.append(text)
                if text.startswith(sign_of_life):
                    backoff.works()
                    report("")
            status = await process.wait()
        finally:
            await _stop(process)
        how = f"was killed by signal {-status}" if status < 0 else f"stopped: {''.join(last_words)}"
        backoff.fails()
        report(f"its {arguments[0]} {how}")
        await backoff.pause()


async def _next_line(stream: asyncio.StreamReader) -> bytes:
    while True:
        with contextlib.suppress(ValueError):  # the line was too long, and has been dropped
            return await stream.readline()


def _message(line: bytes) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(line)["message"])
    return line.decode(errors="replace").strip()


async def _stop(process: asyncio.subprocess.Process) -> None:
    """A second signal tells a supervisor not to wait for its grains."""
    with contextlib.suppress(ProcessLookupError, TimeoutError):
        if process.returncode is None:
            os.kill(process.pid, signal.SIGTERM)
            os.kill(process.pid, signal.SIGINT)
            await asyncio.wait_for(process.wait(), _STOP_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
