"""Keeps an agent on each host, and a broker on one of them, for as long as this process runs."""

from __future__ import annotations

import time
from typing import Any, Protocol

from grainflow.ssh.channel import Backoff, Channel, Message, entrance, spawn
from grainflow.ssh.login import Agent, HostFailure, login, one_line
from grainflow_protocol import settings

_FAILURES_TO_GIVE_UP = 4  # of each host in a row, once the cluster has worked


class Listener(Protocol):
    def progress(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def on_broker(self, broker: Message | None, why_none: str = "") -> None:
        """The broker has started somewhere, or has gone."""

    def on_ready(self) -> None:
        """A host has joined."""

    def on_all_failed(self, cause: str) -> None:
        """No host works. They are still tried."""


def flags_for(name: str, flags: list[str]) -> list[str]:
    return [f"--name={settings.parse_ssh_host(name).name}", *flags]


def listed(causes: dict[str, str]) -> str:
    return " ".join(f"{name}: {cause.rstrip('.')}." for name, cause in causes.items())


class _Host:
    def __init__(self, name: str) -> None:
        self.name = name
        self.agent: Agent | None = None
        self.process: list[float] | None = None  # of its latest agent
        self.backoff = Backoff()
        self.cause = ""
        self.is_ready = False


class Fleet:
    """The first host that answers runs the broker, unless one is given. If that host is lost, another takes over."""

    def __init__(
        self, names: list[str], token: str, flags: list[str], grace_s: float, listener: Listener, **how: Any
    ) -> None:
        """`how` is for `login`."""
        self._hosts = [_Host(name) for name in names]
        self._token, self._flags, self._grace_s, self._listener = token, flags, grace_s, listener
        self._how = how
        self._head: _Host | None = None
        self._broker: Message | None = None
        self._has_worked = False
        self._began_s = time.monotonic()
        self.port = 0  # leads to the broker from this machine, wherever it is

    async def start(self, broker: Message | None = None) -> None:
        """`broker` is one that already runs on this machine."""
        self._broker = broker
        self.port = broker["port"] if broker else await entrance(self._channel_to_broker)
        for host in self._hosts:
            spawn(self._keep(host))

    def is_starting(self) -> bool:
        return any(not (host.is_ready or host.cause) for host in self._hosts)

    def _channel_to_broker(self) -> Channel | None:
        return self._head.agent.channel if self._head and self._head.agent and self._broker else None

    async def _keep(self, host: _Host) -> None:
        def on_install() -> None:
            if not host.cause:
                self._listener.progress(f"{host.name}: installing grainflow")

        while True:
            try:
                async with login(host.name, on_install=on_install, **self._how) as agent:
                    await self._serve(host, agent)
            except HostFailure as error:
                self._fail(host, str(error))
            await host.backoff.pause()

    async def _serve(self, host: _Host, agent: Agent) -> None:
        agent.channel.port = self.port
        agent.channel.send(do="begin", grace_s=self._grace_s, earlier=host.process)
        host.agent, host.process = agent, agent.hello["process"]
        try:
            if self._broker is not None:
                self._put_to_work(host)
            elif self._head is None:
                self._elect()
            while True:
                self._hear(host, await agent.channel.receive())
        finally:
            host.agent = None
            if host is self._head:
                self._head = self._broker = None
                self._listener.on_broker(None, f"{host.name}, which ran the broker, was lost")
                self._elect()

    def _elect(self) -> None:
        for host in self._hosts:
            if host.agent is not None:
                self._head = host
                host.agent.channel.send(do="lead", token=self._token)
                self._put_to_work(host)
                return

    def _put_to_work(self, host: _Host) -> None:
        if host.agent is not None:
            broker = None if host is self._head else self._broker
            host.agent.channel.send(
                do="work", token=self._token, broker=broker, flags=flags_for(host.name, self._flags)
            )

    def _hear(self, host: _Host, report: Message) -> None:
        if "broker" in report:
            self._broker = report["broker"]
            self._listener.on_broker(self._broker)
            for other in self._hosts:
                self._put_to_work(other)
        elif "ready" in report:
            self._join(host, is_direct=report["ready"])
        elif "failed" in report:
            self._fail(host, one_line(report["failed"]))
        else:
            raise HostFailure(one_line(report.get("broker_failed") or report["cause"]))

    def _join(self, host: _Host, *, is_direct: bool) -> None:
        if not host.is_ready:
            when = "back" if host.cause else f"ready after {time.monotonic() - self._began_s:.1f} s"
            how = "runs the broker" if host is self._head else "direct" if is_direct else "through ssh"
            self._listener.progress(f"{host.name}: {when} ({how})")
            host.backoff.works()
        host.is_ready = self._has_worked = True
        host.cause = ""
        self._listener.on_ready()

    def _fail(self, host: _Host, cause: str) -> None:
        is_news = not host.cause
        host.is_ready, host.cause = False, cause
        host.backoff.fails()
        least = _FAILURES_TO_GIVE_UP if self._has_worked else 1
        if all(each.cause and each.backoff.failures >= least for each in self._hosts):
            causes = listed({each.name: each.cause for each in self._hosts})
            self._listener.on_all_failed(f"no host could be {'kept' if self._has_worked else 'started'}. {causes}")
        elif is_news:
            self._listener.warn(f"{host.name} is left out, and will be tried again: {cause}")
