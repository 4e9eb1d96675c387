"""Gives each environment that the broker asks for a worker beside each of the host's own."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from grainflow_gpuworker.environments import cards, store
from grainflow_gpuworker.environments.builder import Builder
from grainflow_gpuworker.host import nvml
from grainflow_gpuworker.host.slots import Slot
from grainflow_gpuworker.host.supervised import SupervisedSlot
from grainflow_protocol.environments.spec import EnvSpec
from grainflow_protocol.errors import BuildError
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import Message, Provide, Provided, plain_text

log = logging.getLogger("grainflow.worker")


def target_for(slot: Slot) -> cards.Target:
    return cards.CPU if slot.kind == "cpu" else cards.target_of(slot.compute_capability, _driver(slot.uuid))


@functools.cache
def _driver(card: str) -> cards.Version | None:
    """NVML is asked once for each card, and not at every step."""
    return nvml.driver_cuda_version()


class _Hosted:
    def __init__(self, order: Provide, suffix: str) -> None:
        self.order = order
        self.suffix = suffix  # of its workers' names
        self.ends_s = math.inf
        self.builds: dict[cards.Target, Builder | store.Ready | BuildError] = {}
        self.workers: dict[SupervisedSlot, SupervisedSlot] = {}  # by the host's own slot on the same device
        self.answer: Provided | None = None

    def stop_building(self) -> None:
        for target, build in list(self.builds.items()):
            if isinstance(build, Builder):
                build.kill()
                del self.builds[target]


class Hosting:
    def __init__(self, supervisor: int, slots: list[SupervisedSlot], send: Callable[[Message], None]) -> None:
        """It adds its workers to `slots`, from which the supervisor runs them."""
        self._supervisor = supervisor
        self._slots = slots
        self._send = send
        self._hosted: dict[str, _Hosted] = {}
        self._leaving: list[_Hosted] = []  # each holds its environment until its last worker has gone

    def provide(self, order: Provide) -> None:
        """What has failed before is tried again."""
        if (hosted := self._hosted.get(order.name)) is None:
            # Isolated jobs reuse names, under which the broker has learned the devices' speeds.
            names = (f"{order.name.partition('/')[0][:6]}.{n}".lstrip(".") for n in itertools.count(1))
            taken = {each.suffix for each in (*self._hosted.values(), *self._leaving)}
            suffixes = names if order.is_isolated else itertools.chain([order.name[:6]], names)
            hosted = self._hosted[order.name] = _Hosted(order, next(each for each in suffixes if each not in taken))
        hosted.ends_s, hosted.answer = math.inf, None
        hosted.builds = {target: each for target, each in hosted.builds.items() if not isinstance(each, BuildError)}
        hosted.workers = {own: worker for own, worker in hosted.workers.items() if not worker.start_error}

    def release(self, name: str) -> None:
        if (hosted := self._hosted.get(name)) is not None:
            if hosted.order.is_isolated:
                self._retire(hosted)
            hosted.ends_s = time.monotonic() + limits.IDLE_ENVIRONMENT_S

    def release_all(self) -> None:
        """The link has dropped. The broker asks again for whatever is still wanted."""
        for hosted in self._hosted.values():
            hosted.ends_s = min(hosted.ends_s, time.monotonic() + limits.IDLE_ENVIRONMENT_S)

    def builders(self) -> dict[int, int]:
        """Their ids, by pid."""
        builds = (build for hosted in self._hosted.values() for build in hosted.builds.values())
        return {build.pid: build.id for build in builds if isinstance(build, Builder)}

    def close(self) -> None:
        for hosted in self._hosted.values():
            hosted.stop_building()

    def step(self, now_s: float) -> None:
        self._leaving = [each for each in self._leaving if any(map(self._slots.__contains__, each.workers.values()))]
        for hosted in list(self._hosted.values()):
            if now_s >= hosted.ends_s:
                self._retire(hosted)
            elif (answer := self._advance(hosted)) != hosted.answer:
                for note in set(answer.notes) - set(hosted.answer.notes if hosted.answer else ()):
                    log.info("environment %s: this host %s", hosted.suffix, note)
                hosted.answer = answer
                self._send(answer)

    def _retire(self, hosted: _Hosted) -> None:
        hosted.stop_building()
        for worker in hosted.workers.values():
            worker.retire()
        self._leaving.append(self._hosted.pop(hosted.order.name))

    def _advance(self, hosted: _Hosted) -> Provided:
        """Start what can be started, and say how things stand."""
        for own, worker in list(hosted.workers.items()):
            if own.is_leaving and not worker.is_leaving:
                worker.retire()
        answer, notes = Provided(hosted.order.name), set()
        for own in [each for each in self._slots if not each.slot.env_name and not each.is_leaving]:
            where = f" on its {own.slot.model}" if own.slot.kind != "cpu" else ""
            try:
                ready = self._ready(hosted, own.slot)
            except BuildError as error:
                notes.add(f"cannot build the environment{where}: {error}")
                continue
            if ready is None:
                answer.is_pending = True
                continue
            notes |= {f"{note}{where and f' ({own.slot.model})'}" for note in ready.notes}
            if own not in hosted.workers:
                hosted.workers[own] = _beside(own, hosted, ready)
                self._slots.append(hosted.workers[own])
            if (worker := hosted.workers[own]).start_error:
                notes.add(f"cannot use the environment{where}: its worker {worker.start_error}")
            elif not worker.is_leaving:
                answer.has_workers |= worker.has_worked
                answer.is_pending |= not worker.has_worked
        # A host with no device left says nothing against the environment.
        answer.has_workers |= not (answer.is_pending or notes)
        return replace(answer, notes=sorted(plain_text(note, 2000) for note in notes))

    def _ready(self, hosted: _Hosted, slot: Slot) -> store.Ready | None:
        """`None` while it is being built."""
        if not hosted.order.spec:
            return store.Ready()
        target = target_for(slot)
        build = hosted.builds.get(target)
        try:
            if build is None:
                spec = EnvSpec.decode(hosted.order.spec)
                if (build := store.find(spec, target)) is None:
                    log.info("building environment %s for Python %s", hosted.suffix, spec.python)
                    build = Builder(spec, target, self._supervisor)
            elif isinstance(build, Builder) and (failure := build.outcome()) is not None:
                found = store.find(EnvSpec.decode(hosted.order.spec), target)
                build = found or BuildError(failure or "it was removed from the cache as soon as it was built")
        except (OSError, msgspec.DecodeError) as error:
            build = BuildError(str(error))
        hosted.builds[target] = build
        if isinstance(build, BuildError):
            raise build.with_traceback(None)
        return None if isinstance(build, Builder) else build


def _beside(own: SupervisedSlot, hosted: _Hosted, ready: store.Ready) -> SupervisedSlot:
    variables = own.slot.environment | ready.variables
    slot = replace(own.slot, env_name=hosted.order.name, python=ready.python, environment=variables)
    return SupervisedSlot(slot, f"{own.name[: limits.NAME_CHARACTERS - 24]}@{hosted.suffix}")
