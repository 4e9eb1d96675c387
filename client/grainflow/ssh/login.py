"""One ssh command, from its start to a channel with the agent on its host."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import json
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from grainflow.ssh import bundle
from grainflow.ssh.channel import Channel, Message, spawn
from grainflow_protocol import settings
from grainflow_protocol.errors import ConnectError
from grainflow_protocol.wire.messages import plain_text

_CONNECT_S = 20
_SILENCE_S = 10.0
_LOGIN_S = 60.0
_INSTALL_S = 900.0
_LOGINS_AT_ONCE = 8  # sshd, as on a jump host that all share, starts to drop logins when ten are pending
_TURN_S = 3.0  # after this long a login is probably to a host that is down, and no longer holds up the others
# Where both are given ssh takes the first, so GRAINFLOW_SSH can overrule these.
_OPTIONS = (
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "ServerAliveCountMax=4",
    "ServerAliveInterval=5",
)
# Start-up files may print, and may read standard input. So nothing is sent until this has printed its marker.
_LOADER = "import sys;print(sys.argv[1],flush=True);exec(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))"
_PATH = "PATH=$PATH:/usr/local/bin:$HOME/.local/bin:$HOME/miniconda3/bin:$HOME/miniforge3/bin:/opt/conda/bin"
_REMEDIES = {
    "Host key verification failed": "Run `ssh {}` once, to see its key",
    "Permission denied (": "`ssh {}` must work with no password: add a key with ssh-copy-id or ssh-add",
    "python3: not found": "It needs some python3",
}

_turns = asyncio.Semaphore(_LOGINS_AT_ONCE)


class HostFailure(ConnectError):
    """Its text is the cause, without the host's name."""


class Unreachable(HostFailure):
    """One host has no way to another."""


def ssh_program() -> list[str]:
    text = settings.variable("GRAINFLOW_SSH") or "ssh"
    try:
        return [settings.unquoted(word) for word in shlex.split(text, posix=os.name != "nt")]
    except ValueError as error:
        raise HostFailure(f"GRAINFLOW_SSH={text!r} is not a command: {error}") from None


def _command(host: settings.SshHost, marker: str, connect_s: int) -> list[str]:
    if host.is_here:
        return [sys.executable, "-P", "-c", _LOADER, marker]
    options = [word for option in (*_OPTIONS, f"ConnectTimeout={connect_s}") for word in ("-o", option)]
    port = ["-p", str(host.port)] if host.port else []
    # The login shell may be fish or csh, which agree with sh on little more than single quotes.
    remote = f"sh -c '{_PATH}; exec python3 -I -c \"{_LOADER}\" {marker}'"
    return [*ssh_program(), "-T", *options, *port, "--", host.destination, remote]


class Agent:
    """The agent on a host, as this end sees it."""

    def __init__(self, channel: Channel, hello: Message) -> None:
        self.channel = channel
        self.hello = hello

    async def ask(self, do: str, **details: Any) -> Message:
        self.channel.send(do=do, **details)
        if "cause" in (answer := await self.channel.receive()):
            raise (Unreachable if answer.get("is_unreachable") else HostFailure)(one_line(answer["cause"]))
        return answer


@contextlib.asynccontextmanager
async def login(
    name: str,
    *,
    is_visit: bool = False,
    machine: str = "",
    connect_s: int = _CONNECT_S,
    on_install: Callable[[], None] = lambda: None,
) -> AsyncIterator[Agent]:
    """Raises `HostFailure`, also if the connection ends inside the block.

    A visit is to a cluster that is already there. With `machine`, the host must have that name for itself.
    """
    host, marker, pipe = settings.parse_ssh_host(name), os.urandom(8).hex(), asyncio.subprocess.PIPE
    command = _command(host, marker, connect_s)
    async with _turns:
        try:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, stderr=pipe, limit=1 << 20
            )
        except OSError as error:
            raise HostFailure(
                f"cannot run {command[0]}: {error.strerror}. Install OpenSSH, or set GRAINFLOW_SSH"
            ) from None
        assert process.stdin is not None and process.stdout is not None and process.stderr is not None
        greeting = spawn(_reaches(process.stdout, marker))
        bundle.digest()  # while ssh logs in
        await asyncio.wait([greeting], timeout=_TURN_S)
    last_words: collections.deque[str] = collections.deque(maxlen=6)
    listening = spawn(_keep_lines(process.stderr, last_words))
    channel, timed_out = None, f"it did not answer for {_LOGIN_S:g} s"
    try:
        if not await asyncio.wait_for(greeting, _LOGIN_S):
            raise ConnectionError
        last_words.clear()  # the banner, and whatever the start-up files said
        timed_out = f"it had not installed grainflow after {_INSTALL_S:g} s"
        async with asyncio.timeout(_INSTALL_S):
            request = {"is_visit": is_visit, "machine": machine, "python": sys.executable if host.is_here else ""}
            await _bootstrap(process.stdout, process.stdin, request, on_install)
        channel = Channel(process.stdout, process.stdin, _LOGIN_S)
        agent = Agent(channel, await channel.receive())
        channel.silence_s = _SILENCE_S
        yield agent
    except TimeoutError:
        raise HostFailure(timed_out) from None
    except ConnectionError as error:
        await asyncio.wait([listening], timeout=1)
        raise HostFailure(_cause(host, list(last_words)) or str(error) or "ssh ended without a word") from None
    finally:
        if channel is not None:
            channel.close()
        process.stdin.close()
        await _end(process)


async def _end(process: asyncio.subprocess.Process) -> None:
    """The agent stops its processes at the end of its input, and ssh then exits."""
    try:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), 2)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()


async def _reaches(output: asyncio.StreamReader, marker: str) -> bool:
    with contextlib.suppress(ValueError):  # a line without end
        async for line in output:
            if marker.encode() in line:
                return True
    return False


async def _keep_lines(errors: asyncio.StreamReader, lines: collections.deque[str]) -> None:
    with contextlib.suppress(ValueError):
        async for line in errors:
            if text := line.decode(errors="replace").strip():
                lines.append(text)


async def _bootstrap(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: Message, on_install: Callable[[], None]
) -> None:
    def send(data: bytes) -> None:
        writer.write(b"%d\n" % len(data) + data)

    minor = f"{sys.version_info.major}.{sys.version_info.minor}"
    request = request | {"digest": bundle.digest(), "requirements": bundle.requirements(), "minor": minor}
    send(Path(__file__).with_name("bootstrap.py").read_bytes() + f"\nmain({request!a})".encode())
    async for line in reader:
        if (at := line.find(b'{"step"')) < 0:  # a start-up file may have left something that prints
            continue
        report = json.loads(line[at:])
        if report["step"] == "agent":
            return
        if report["step"] == "failed":
            raise HostFailure(one_line(report["cause"]))
        on_install()
        send(bundle.zipped())
    raise ConnectionError


def one_line(text: str) -> str:
    """What a program printed, fit for a warning. A URL's password is left out."""
    return plain_text(re.sub(r"(?<=://)[^/\s]*@", "", " ".join(text.split())), 2000)


def _cause(host: settings.SshHost, lines: list[str]) -> str:
    text = one_line(" ".join(lines))
    remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in text), None)
    return f"{text.rstrip('.')}. {remedy.format(f'ssh://{host}' if host.port else host)}" if remedy else text
