"""The client's side of the relay: `SSHCluster`, and the route to an `ssh://` address."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
import weakref
from typing import Any, Self

from grainflow import options
from grainflow.ssh import names
from grainflow_protocol import settings
from grainflow_protocol.errors import ConnectError, GrainflowError
from grainflow_protocol.wire import keys

log = logging.getLogger("grainflow")

GRACE_S = 60
_LEAST_GRACE_S = 3
_RELAY_STOPPED = "the process that runs ssh has stopped; its message, if any, is on standard error"


class _News:
    """What the relay has said. Its reader holds this and not the route, which can thus be collected."""

    def __init__(self) -> None:
        self.endpoint = self.token = self.why_unreachable = ""
        self.is_starting = False
        self.failure: str | None = None  # empty once some host works
        self.is_decided = threading.Event()

    def read(self, relay: subprocess.Popen[bytes]) -> None:
        assert relay.stdout is not None
        with relay.stdout:
            for line in relay.stdout:
                event = json.loads(line)
                if "warning" in event:
                    log.warning("grainflow: %s", event["warning"])
                elif "progress" in event:
                    say(event["progress"])
                else:
                    vars(self).update(event)
                if self.failure or (self.failure == "" and self.token):
                    self.is_decided.set()
        self.failure, self.why_unreachable = _RELAY_STOPPED, ""
        self.is_decided.set()


def say(text: str) -> None:
    """Show a line of progress."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # standard error may be closed, or be None
        sys.stderr.write(f"grainflow: {text}\n")


class Route:
    """The way to a broker, which may move. It blocks until there is one."""

    def __init__(self, address: str, *, is_detached: bool = False, **plan: Any) -> None:
        """A detached relay is no child of this process, and gives one endpoint that never changes."""
        self.address = address
        self.can_be_joined = "visit" in plan
        relay = subprocess.Popen(
            [sys.executable, "-P", "-m", "grainflow.ssh.relay"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.close = weakref.finalize(self, _stop, relay, os.getpid())
        self._news = _News()
        try:
            assert relay.stdin is not None
            relay.stdin.write(json.dumps(plan | {"is_detached": is_detached, "parent": os.getpid()}).encode() + b"\n")
            relay.stdin.flush()
            threading.Thread(target=self._news.read, args=(relay,), name="grainflow-ssh", daemon=True).start()
            while not self._news.is_decided.wait(0.2):  # Windows notices Ctrl-C only between waits
                pass
            if self._news.failure:
                raise ConnectError(self._news.failure)
        except BaseException:
            self.close()
            raise
        self.token = self._news.token

    def endpoint(self) -> str:
        return self._news.endpoint

    def why_unreachable(self) -> str:
        return self._news.why_unreachable

    def is_starting(self) -> bool:
        """Whether some host is still on its first try."""
        return self._news.is_starting

    def failure(self) -> str:
        return self._news.failure or ""


def _stop(relay: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() != owner:
        return
    assert relay.stdin is not None
    with contextlib.suppress(OSError), relay.stdin as pipe:
        pipe.write(b"\n")  # a fork may hold the pipe open, so closing it is not enough
    try:
        relay.wait(5)
    except subprocess.TimeoutExpired:
        relay.kill()
        relay.wait()


def visit(address: str, *, is_detached: bool = False) -> Route:
    return Route(address, is_detached=is_detached, visit=address.removeprefix("ssh://"))


def worker_flags(device: str, procs: int | None) -> list[str]:
    """What is not given is left to each host's own variables."""
    return [f"--device={device}"] * (device != "auto") + [f"--procs={procs}"] * (procs is not None)


class SSHCluster:
    """A cluster on the `hosts` that ssh reaches, which need only sshd, some `python3` and a package index.

    `hosts` is a list of `[user@]name[:port]`, the same as one text with commas, or the `Path` of a file. This returns
    once the first has joined. `device` and `procs` are as for `grainflow worker`. Its processes go when it is closed
    or this process ends, and after `grace` seconds in which a host has not heard from this machine.
    """

    def __init__(
        self, hosts: names.Hosts, *, device: str = "auto", procs: int | None = None, grace: float = GRACE_S
    ) -> None:
        self.hosts = names.parse(hosts)
        if not isinstance(device, str):
            raise TypeError(f"device must be text such as 'cpu' or 'cuda:0', not {device!r}")
        if device == "auto":
            device = settings.variable("GRAINFLOW_DEVICE") or device
        if procs is not None and options.whole("procs", procs) < 1:
            raise ValueError(f"procs must be at least 1, not {procs}")
        if (grace_s := options.seconds("grace", grace)) < _LEAST_GRACE_S:
            raise ValueError(f"grace must be at least {_LEAST_GRACE_S} s, not {grace!r}")
        plan = {
            "hosts": self.hosts,
            "token": keys.new_token(),
            "flags": worker_flags(device, procs),
            "grace_s": grace_s,
        }
        self._route = Route(f"ssh://{','.join(self.hosts)}", is_detached=False, **plan)

    def _check_open(self) -> None:
        if not self._route.close.alive:
            raise GrainflowError("this cluster is closed")

    def close(self) -> None:
        """Stop everything that it started on the hosts."""
        self._route.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<grainflow.SSHCluster {','.join(self.hosts)}{'' if self._route.close.alive else ' (closed)'}>"


def route_for(address: object, hosts: names.Hosts | None) -> tuple[Route | None, bool]:
    """The route that a client's arguments mean, and whether it was made for that client alone."""
    if isinstance(address, SSHCluster):
        address._check_open()
        return address._route, False
    if isinstance(address, str):
        return visit(settings.parse_address(address)), True
    if address is not None:
        return None, False
    return SSHCluster(names.from_environment() if hosts is None else hosts)._route, True
