"""The parts of a cluster that stay on a host after ssh has gone: starting, finding and stopping them.

Each has a role, and three files named for that: its plan, its log, and a lock that it holds while it lives.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from grainflow.ssh import bootstrap, services
from grainflow.ssh.channel import LOOPBACK, Message
from grainflow_protocol import settings
from grainflow_protocol.errors import GrainflowError

BROKER = "broker"
READY, UNREACHABLE = "ready", "unreachable: "  # what a part prints, unless it is another cause
_STOP_S = 10.0


def file_of(role: str, suffix: str) -> Path:
    return Path(bootstrap.staying_folder(), f"{role}.{suffix}")


def _plan_of(role: str) -> Message:
    try:
        return dict(json.loads(file_of(role, "json").read_bytes()))
    except FileNotFoundError:
        return {}


def _save(role: str, plan: Message) -> None:
    draft = file_of(role, "part")
    draft.touch(0o600)
    draft.write_text(json.dumps(plan))
    draft.replace(file_of(role, "json"))


def _pid_of(role: str) -> int | None:
    """Life is told by the lock, since a stored pid may since have gone to another process."""
    with contextlib.suppress(FileNotFoundError), file_of(role, "lock").open("r+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read())
    return None


async def start(role: str, plan: Message) -> Message:
    """Start a part unless it already runs, and return its plan once it works, or else why it does not."""
    from grainflow_protocol.wire import keys  # it loads ZeroMQ, which would slow every login

    os.makedirs(bootstrap.staying_folder(), 0o700, exist_ok=True)
    earlier = _plan_of(role)
    if role == BROKER:  # after a reboot the same port and token let the other hosts back in
        fresh = {"port": services.free_port(), "token": keys.new_token(), "hosts": []}
        plan = fresh | earlier | plan | {"addresses": services.own_addresses()}
    for other in map(_plan_of, filter(_pid_of, _roles())):
        if other["cluster"] != plan["cluster"] and other["token"] != plan["token"]:
            raise GrainflowError(f"it is in the cluster {other['cluster']}. Run `grainflow down` on that, or on it")
    if _pid_of(role) is not None:
        if (earlier["token"], earlier.get("flags")) == (plan["token"], plan.get("flags")):
            return earlier | {"was_up": True, "running": [each for each in _roles() if _pid_of(each)]}
        await _stop(role)
    plan["python"] = sys.executable
    _save(role, plan)
    # A forwarded ssh agent ends with this login, so a link must work without it.
    environment = {name: text for name, text in os.environ.items() if name != "SSH_AUTH_SOCK"}
    with file_of(role, "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        base_lock = [int(text) for text in os.environ.get("GRAINFLOW_BASE_LOCK", "").split()]
        part = subprocess.Popen(
            [sys.executable, "-P", "-m", "grainflow.ssh.daemon", role],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=(lock.fileno(), *base_lock),
            env=environment,
            start_new_session=True,
        )
        lock.write(str(part.pid))
    assert part.stdout is not None
    with part.stdout:
        said = (await asyncio.to_thread(part.stdout.read)).decode(errors="replace")
    if said.endswith(READY):
        return plan
    await _stop(role)
    for suffix in ("json", "lock"):
        file_of(role, suffix).unlink()
    return {"cause": said.removeprefix(UNREACHABLE), "is_unreachable": said.startswith(UNREACHABLE)}


def enrol(hosts: list[str]) -> Message:
    """Note the hosts beside the broker, so that `grainflow down` finds them from any machine."""
    plan = _plan_of(BROKER)
    _save(BROKER, plan | {"hosts": list(dict.fromkeys(plan["hosts"] + hosts))})
    return {}


async def running_broker() -> Message:
    """The broker of `grainflow up`, or else one that was started by hand on the usual port."""
    if _pid_of(BROKER) is not None:
        return _plan_of(BROKER)
    if plan := _plan_of(BROKER):
        raise GrainflowError(f"its broker has stopped. Run `grainflow up {' '.join(plan['hosts'])}` again")
    for role in _roles():
        raise GrainflowError(f"it has no broker, and works for {_plan_of(role)['cluster']}: use that address")
    try:
        (await asyncio.open_connection(LOOPBACK, settings.DEFAULT_PORT))[1].close()
    except OSError:
        raise GrainflowError("no cluster is up there. Start one with `grainflow up`") from None
    from grainflow_protocol.wire import keys

    return {"port": settings.DEFAULT_PORT, "addresses": services.own_addresses(), "token": keys.find_token()}


def _roles() -> list[str]:
    return [path.stem for path in Path(bootstrap.staying_folder()).glob("*.json")]


async def stop_all() -> Message:
    hosts, roles = _plan_of(BROKER).get("hosts", []), _roles()
    await asyncio.gather(*map(_stop, roles))
    shutil.rmtree(bootstrap.staying_folder(), ignore_errors=True)
    return {"hosts": hosts, "was_up": bool(roles)}


async def _stop(role: str) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(TimeoutError, ProcessLookupError):
            if (pid := _pid_of(role)) is not None:
                os.kill(pid, number)
            async with asyncio.timeout(_STOP_S):
                while _pid_of(role) is not None:
                    await asyncio.sleep(0.02)
