"""Asks supervisors for workers in the environments that are wanted, and tells clients what they answer."""

from __future__ import annotations

from grainflow_broker.core.control.assigning import Assigner
from grainflow_broker.core.state.model import Cluster, Supervisor
from grainflow_protocol.wire import features
from grainflow_protocol.wire.messages import Provide, Provided, Release, plain_text


class Provisioner:
    def __init__(self, cluster: Cluster, assigner: Assigner) -> None:
        self._cluster = cluster
        self._assigner = assigner

    def tell_supervisors(self, now_s: float) -> None:
        environments = self._cluster.environments
        for name in environments.take_changed():
            environment = environments.wanted.get(name)
            for id, supervisor in self._cluster.supervisors.items():
                if features.ENVIRONMENTS not in supervisor.hello.features:
                    continue
                if environment is None:
                    supervisor.send(Release(name))
                elif id not in environment.hosts and _could_provide(supervisor, environment.order):
                    supervisor.send(environment.order)
                    environments.note_answer(id, Provided(name, is_pending=True))
            self._review(name, now_s)

    def provided(self, supervisor: Supervisor, answer: Provided, now_s: float) -> None:
        if answer.name not in self._cluster.environments.wanted:
            return
        self._cluster.environments.note_answer(supervisor.hello.id, answer)
        host = supervisor.hello.name or supervisor.hello.host
        for client in self._cluster.clients.values():
            if answer.name in (client.hello.environment, *(job.environment for job in client.jobs.values())):
                for note in answer.notes:
                    client.warn_once(host, note, plain_text(f"{host} {note}", 2000))
        self._review(answer.name, now_s)

    def _review(self, name: str, now_s: float) -> None:
        for job in [job for job in self._cluster.running if job.environment == name and job.waiting_for]:
            self._assigner.review(job, now_s)


def _could_provide(supervisor: Supervisor, order: Provide) -> bool:
    return bool(order.spec) or not supervisor.hello.envs_only
