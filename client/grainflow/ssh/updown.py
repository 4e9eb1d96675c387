"""`grainflow up` and `grainflow down`."""

from __future__ import annotations

import asyncio
import contextlib
import urllib.parse
from collections.abc import Iterator

from grainflow.ssh.channel import Message
from grainflow.ssh.cluster import say
from grainflow.ssh.fleet import flags_for, listed
from grainflow.ssh.login import Agent, HostFailure, Unreachable, login
from grainflow_protocol import settings
from grainflow_protocol.errors import GrainflowError


class _Head:
    """The host that runs the broker."""

    def __init__(self, name: str, agent: Agent, broker: Message) -> None:
        self.name, self.agent, self.broker = name, agent, broker
        self.turn = asyncio.Lock()  # its agent answers one question at a time


def up(hosts: list[str], flags: list[str]) -> str:
    """Returns the cluster's address. Hosts install side by side, and the first in the list that works is the head."""
    return asyncio.run(_up(hosts, flags))


def down(hosts: list[str]) -> None:
    """Stop what `up` started on these hosts, and on all the hosts of a broker among them."""
    asyncio.run(_down(hosts))


async def _up(hosts: list[str], flags: list[str]) -> str:
    async with contextlib.AsyncExitStack() as stack:

        async def enter(name: str) -> Agent:
            return await stack.enter_async_context(login(name, on_install=lambda: say(f"{name}: installing grainflow")))

        logins = {name: asyncio.create_task(enter(name)) for name in hosts}
        causes: dict[str, str] = {}
        for name in hosts:
            try:
                agent = await logins[name]
                head = _Head(name, agent, await agent.ask("stay", role="broker", cluster=f"ssh://{name}"))
                break
            except HostFailure as error:
                causes[name] = str(error)
        else:
            raise _none_started(causes)

        async def add(name: str) -> None:
            try:
                say(f"{name}: {await _add(name, await logins[name], head, flags)}")
            except HostFailure as error:
                causes[name] = str(error)

        causes.clear()  # a host that cannot run a broker may already work for this one
        await asyncio.gather(*map(add, hosts))
        if len(causes) == len(hosts):
            if not head.broker.get("was_up"):
                await head.agent.ask("down")
            raise _none_started(causes)
        await head.agent.ask("enrol", hosts=[name for name in hosts if name == head.name or name not in causes])
    for name, cause in causes.items():
        say(f"{name} is left out: {cause}")
    if causes:
        say(f"to try again: grainflow up {' '.join(dict.fromkeys([head.name, *causes]))}")
    return f"ssh://{head.name}"


def _none_started(causes: dict[str, str]) -> GrainflowError:
    return GrainflowError(f"no host could be started. {listed(causes)}")


async def _add(name: str, agent: Agent, head: _Head, flags: list[str]) -> str:
    """Join a host by the first way that needs nothing of this machine, and say which."""
    plan = {"cluster": f"ssh://{head.name}", "token": head.broker["token"], "broker": head.broker}
    quoted = urllib.parse.quote(name, safe="@")
    own = plan | {"role": f"worker-{quoted}", "flags": flags_for(name, flags)}
    if name == head.name:
        async with head.turn:
            return _described(await agent.ask("stay", way="here", **own))
    is_linked, causes = f"link-{quoted}" in head.broker.get("running", ()), ["", ""]
    if not is_linked:
        with contextlib.suppress(Unreachable):
            return _described(await agent.ask("stay", way="direct", **own))
    for other in () if is_linked else _names_for(head.name, head.agent):
        try:
            machine = head.agent.hello["machine"]
            return _described(await agent.ask("stay", way="to the broker", name=other, machine=machine, **own))
        except Unreachable as error:
            causes[0] = causes[0] or str(error)
    own |= {"role": f"link-{quoted}", "way": "from the broker", "machine": agent.hello["machine"]}
    for other in _names_for(name, agent):
        try:
            async with head.turn:
                return _described(await head.agent.ask("stay", name=other, **own))
        except Unreachable as error:
            causes[1] = causes[1] or str(error)
    raise HostFailure(
        f"it cannot reach port {head.broker['port']} of {head.name}, and neither can log in to the other, so it could "
        f"not work once this machine has gone. Open that port, or let one ssh to the other; GRAINFLOW_HOSTS needs "
        f"neither. From {name}: {causes[0].rstrip('.')}. From {head.name}: {causes[1]}"
    )


def _names_for(name: str, agent: Agent) -> Iterator[str]:
    """What another host may call this one, since the name that was typed may be known only on this machine."""
    if not settings.parse_ssh_host(name).is_here:
        yield name
    for address in agent.hello["addresses"][:1] or [agent.hello["machine"]]:
        yield f"{agent.hello['user']}@{address}:{agent.hello['ssh_port']}"


def _described(plan: Message) -> str:
    how = {"here": "runs the broker", "direct": "direct"}.get(plan["way"], f"through ssh {plan['way']}'s host")
    return f"{'already up' if plan.get('was_up') else 'ready'} ({how})"


async def _down(hosts: list[str]) -> None:
    seen, causes = set(hosts), {}

    async def stop(name: str, *, is_named: bool) -> None:
        try:
            async with login(name, is_visit=True) as agent:
                answer = await agent.ask("down")
        except HostFailure as error:
            if not str(error).startswith("no cluster is up"):
                causes[name] = str(error)
                return
            answer = {"hosts": [], "was_up": False}
        say(f"{name}: {'stopped' if answer['was_up'] or not is_named else 'nothing was up'}")
        others = [other for other in answer["hosts"] if other not in seen]
        seen.update(others)
        await asyncio.gather(*(stop(other, is_named=False) for other in others))

    await asyncio.gather(*(stop(name, is_named=True) for name in hosts))
    if causes:
        raise GrainflowError(f"{listed(causes)} What runs there may go on until `grainflow down {' '.join(causes)}`")
