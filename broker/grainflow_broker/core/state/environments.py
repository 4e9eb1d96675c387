"""The environments that clients and jobs want, and how far each host has got with them."""

from __future__ import annotations

from grainflow_protocol.wire.messages import Provide, Provided


class Environment:
    def __init__(self, order: Provide) -> None:
        self.order = order
        self.users = 0
        self.hosts: dict[int, Provided] = {}  # by the id of each supervisor that has been asked
        self.has_worked = False

    @property
    def is_pending(self) -> bool:
        return any(answer.is_pending for answer in self.hosts.values())

    @property
    def has_failed(self) -> bool:
        """On every host. One where it has worked may only have dropped out for a moment."""
        return bool(self.hosts) and not (self.is_pending or self.has_worked)


class Environments:
    def __init__(self) -> None:
        self.wanted: dict[str, Environment] = {}
        self.changed: dict[str, None] = {}  # supervisors have yet to hear of these

    def use(self, order: Provide, *, tries_again: bool = False) -> None:
        if (environment := self.wanted.get(order.name)) is None:
            environment = self.wanted[order.name] = Environment(order)
            self.changed[order.name] = None
        environment.users += 1
        if tries_again:
            environment.hosts = {}
            self.changed[order.name] = None

    def release(self, name: str) -> None:
        environment = self.wanted[name]
        environment.users -= 1
        if not environment.users:
            del self.wanted[name]
            self.changed[name] = None

    def note_answer(self, supervisor: int, answer: Provided) -> None:
        self.wanted[answer.name].hosts[supervisor] = answer
        self.wanted[answer.name].has_worked |= answer.has_workers

    def forget_host(self, supervisor: int) -> None:
        """It has come or gone, and is asked for everything if it is there."""
        for name, environment in self.wanted.items():
            environment.hosts.pop(supervisor, None)
            self.changed[name] = None

    def take_changed(self) -> list[str]:
        names, self.changed = list(self.changed), {}
        return names
