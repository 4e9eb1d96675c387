"""Keeps a tunnel to the broker that runs on a host, for the address `ssh://host`."""

from __future__ import annotations

from typing import Any

from grainflow.ssh.channel import Backoff, Channel, entrance, spawn
from grainflow.ssh.fleet import Listener
from grainflow.ssh.login import HostFailure, login


class Visit:
    def __init__(self, name: str, listener: Listener, **how: Any) -> None:
        """`how` is for `login`."""
        self._name, self._listener, self._how = name, listener, how
        self._channel: Channel | None = None
        self.port = 0  # leads to the broker from this machine

    async def start(self) -> None:
        self.port = await entrance(lambda: self._channel)
        spawn(self._keep())

    async def _keep(self) -> None:
        backoff, has_worked = Backoff(longest_s=4), False
        while True:
            try:
                async with login(self._name, is_visit=True, **self._how) as agent:
                    broker = await agent.ask("visit")
                    self._channel, has_worked = agent.channel, True
                    backoff.works()
                    self._listener.on_broker(broker)
                    self._listener.on_ready()
                    await agent.channel.receive()
            except HostFailure as error:
                self._channel = None
                self._listener.on_broker(None, str(error))
                if not has_worked:
                    self._listener.on_all_failed(f"ssh://{self._name}: {error}")
            backoff.fails()
            await backoff.pause()
