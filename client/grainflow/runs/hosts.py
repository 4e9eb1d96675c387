"""Asks the cluster's hosts about their runs. Only they know, so each question goes to them through the broker."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from grainflow.calls.status import StatusCall
from grainflow.engine.connection import Connection
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import runs
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import Host, Status, plain_text

_LIST_S = 5.0
_REJOIN_S = 1.0  # after a broker has started, every host that waited for it has dialled within this time
_COME_BACK_S = 30.0
_SLOW_S = 30.0
_LONGEST_REQUEST_S = 600.0
_POLL_S = 0.1
_SHORTEST_ID = 4


class Listing(NamedTuple):
    answers: dict[Host, runs.Answer]
    problems: list[str]  # of the hosts that gave no list

    def every(self) -> list[tuple[runs.RunRecord, Host]]:
        """Those that are running first, and then the latest. Hosts that share a home folder list the same ones."""
        found = [(run, host) for host, answer in self.answers.items() for run in answer.runs]
        found.sort(key=lambda each: each[0].host == each[1].name)
        once = {run.id: (run, host) for run, host in found}
        return sorted(once.values(), key=lambda each: (each[0].ended_seconds_ago or 0, each[0].seconds))

    def matching(self, wanted: str) -> list[tuple[runs.RunRecord, Host]]:
        id, found = wanted.strip().lower(), self.every()
        by_id = [each for each in found if len(id) >= _SHORTEST_ID and each[0].id.startswith(id)]
        named = [each for each in found if each[0].name == plain_text(wanted)]
        return by_id or [each for each in named if each[0].state == runs.RUNNING] or named[:1]


def say(text: str) -> None:
    print(plain_text(text, 4000), file=sys.stderr, flush=True)


class Hosts:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._successors: dict[Host, Host] = {}  # a supervisor that has restarted has another id

    def status(self) -> Status:
        call = StatusCall(self._connection)
        call.drive()
        return call.status

    def settled(self) -> list[Host]:
        """The hosts that take runs. Just after a broker has restarted, this waits for the rest of them."""
        until_s = time.monotonic() + 2 * _REJOIN_S
        while (hosts := self.status().hosts) is not None:
            if any(host.connected_s >= _REJOIN_S for host in hosts) or time.monotonic() >= until_s:
                return hosts
            time.sleep(_POLL_S)
        raise GrainflowError(f"the broker at {self._connection.address} is too old for detached runs: upgrade it")

    def list_runs(self, hosts: Sequence[Host], marks: Sequence[str] = ()) -> Listing:
        listing = Listing({}, [])
        for host, payload in zip(hosts, self._exchange(hosts, runs.List([*marks]), (), _LIST_S), strict=True):
            if payload and not (answer := msgspec.msgpack.decode(payload[0], type=runs.Answer)).refusal:
                listing.answers[host] = answer
            else:
                listing.problems.append(
                    f"{host.name} did not list its runs" + (f": {answer.refusal}" if payload else "")
                )
        return listing

    def find(self, wanted: str) -> tuple[runs.RunRecord, Host]:
        """By its id, the start of its id, or its script's name."""
        found = self.list_runs(self.status().hosts or []).matching(wanted)
        if not found and not (found := (listing := self.list_runs(self.settled())).matching(wanted)):
            known = ", ".join(f"{run.id} ({run.name})" for run, _ in listing.every()[:10]) or "none"
            cause = "; ".join(listing.problems) or "It may have expired, or its host may not be connected"
            raise GrainflowError(f"no connected host has the run {wanted!r}. {cause}. Runs: {known}")
        if len(found) > 1:
            ids = ", ".join(run.id for run, _ in found)
            raise GrainflowError(f"{len(found)} runs match {wanted!r}, so give an id: {ids}")
        return found[0]

    def ask(self, host: Host, request: runs.Request, data: Payload = (), run: str = "") -> tuple[runs.Answer, Payload]:
        """If the request is lost, it is sent again: to the same supervisor, or to one that has the `run`."""
        lost_s = None
        while not (payload := self._exchange([self._successors.get(host, host)], request, data, _LONGEST_REQUEST_S)[0]):
            if lost_s is None:
                lost_s = time.monotonic()
                say(f"grainflow: lost {host.name}; waiting for it")
            elif time.monotonic() - lost_s > _COME_BACK_S:
                raise GrainflowError(f"{host.name} has left the cluster: try again once it is back")
            time.sleep(_POLL_S)
            self._successors[host] = self._locate(host, run)
        answer = msgspec.msgpack.decode(payload[0], type=runs.Answer)
        if answer.refusal:
            raise GrainflowError(f"{plain_text(host.name)}: {answer.refusal}")
        return answer, payload[1:]

    def _locate(self, host: Host, run: str) -> Host:
        hosts = self.status().hosts or []
        if not run or any(each.id == host.id for each in hosts):
            return host
        return next((other for _, other in self.list_runs(hosts).matching(run)), host)

    def _exchange(self, hosts: Sequence[Host], request: runs.Request, data: Payload, limit_s: float) -> list[Payload]:
        """Each host's answer, which is empty if it was lost or late."""
        payload, began_s = [msgspec.msgpack.encode(request), *data], time.monotonic()
        with self._connection as connection:
            answers, numbers = connection.host_answers, [connection.ask_host(host.id, payload) for host in hosts]

        def has_all() -> bool:
            return all(answers[number] is not None for number in numbers)

        say_at_s = _SLOW_S
        while True:
            with connection:
                connection.wait(has_all, _POLL_S)
                if has_all() or (waited_s := time.monotonic() - began_s) > limit_s:
                    return [answers.pop(number) or () for number in numbers]
            if waited_s > say_at_s:
                say_at_s += 60
                say(f"grainflow: waiting for an answer from {hosts[0].name}")
