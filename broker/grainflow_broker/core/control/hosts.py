"""Relays a client's requests about detached runs to a supervisor, and its answers back. Nothing of a run is kept."""

from __future__ import annotations

from grainflow_broker.core.state.model import Client, Cluster, Supervisor
from grainflow_protocol.wire import features, limits
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import AskHost, Host, HostAnswer


def listed(cluster: Cluster, now_s: float) -> list[Host]:
    return [
        Host(id, each.hello.name or each.hello.host, each.hello.host, now_s - each.joined_s)
        for id, each in cluster.supervisors.items()
        if features.RUNS in each.hello.features
    ]


def ask(cluster: Cluster, client: Client, request: AskHost, payload: Payload) -> None:
    host = cluster.supervisors.get(request.host)
    if host is None or features.RUNS not in host.hello.features or len(host.requesters) >= limits.HOST_REQUESTS:
        client.send(HostAnswer(request.job))
    else:
        host.note_request(request.job, client)
        host.send(request, payload)


def answer(host: Supervisor, message: HostAnswer, payload: Payload) -> None:
    if (client := host.take_asker(message.job)) is not None:
        client.send(message, payload)


def release_askers(host: Supervisor) -> None:
    for number in list(host.requesters):
        answer(host, HostAnswer(number), ())
