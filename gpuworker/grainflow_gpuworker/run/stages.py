"""Staged grains: building them, running their stages, and moving them."""

from __future__ import annotations

import pickle
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from grainflow_gpuworker.run.jobs import Arguments, LoadedJob, Slice
from grainflow_protocol import failures, payloads, tensors, values
from grainflow_protocol.current import INIT_ROUND
from grainflow_protocol.errors import WorkerLost
from grainflow_protocol.grain import Buffer as Swappable
from grainflow_protocol.grain import Device, Grain, run_stages
from grainflow_protocol.reducers import released
from grainflow_protocol.wire.link import Buffer, Payload

History = list[tuple[int, Arguments]]  # each round's arguments, with how many rounds in a row had them


def check_loaded(item: Any) -> None:
    """Raise what loading the item raised, if anything."""
    if type(item) is payloads.Unloadable:
        failures.add_note(item.error, "It was raised while loading the grain's item.")
        raise item.error


class Stager:
    """Runs the grains of one slice."""

    def __init__(
        self,
        slice: Slice,
        device: Device,
        history: Callable[[], History],
        restart_timeout: Callable[[], None],
    ) -> None:
        self._slice = slice
        self._job = slice.batch.job
        self._round = slice.batch.round
        self._device = device
        self._history = history
        self._restart_timeout = restart_timeout

    def __call__(self, item: Any, /, *args: Any, **kwargs: Any) -> Any:
        job, index = self._job, self._slice.index
        if (grain := job.grains.get(index)) is None:
            grain = self._blank(item, index)
        if index in job.unbuilt:
            self._build(grain, index)
            grain = job.grains[index]
        return grain if self._round.collect else self._step(grain, self._round.number, (args, kwargs))

    def _blank(self, item: Any, index: int) -> Any:
        job = self._job
        assert job.program is not None
        grain = job.grains[index] = job.program.function.__new__(job.program.function)
        grain.item, grain.index = item, index
        job.unbuilt.add(index)
        return grain

    def _build(self, grain: Any, index: int) -> None:
        """Run `init` or restore the grain from the snapshot, and then replay the rounds that have run since."""
        began_s, item, base = time.perf_counter(), grain.item, self._round.base
        try:
            self._slice.round, self._slice.is_building = INIT_ROUND, True
            if base:
                grain = self._job.grains[index] = take_from_snapshot(self._slice, index, self._device)
            else:
                self._initialise(grain, item, index)
            if self._round.number > base and not grain.rebuildable:
                rounds = (arguments for repeats, arguments in self._history() for _ in range(repeats))
                for number, arguments in enumerate(rounds, base):
                    self._restart_timeout()
                    self._step(grain, number, arguments)
            self._job.unbuilt.discard(index)
            self._restart_timeout()
        except BaseException:
            self._blank(item, index)  # half-built state would hold memory, and show in the next try
            raise
        finally:
            self._slice.init_s += time.perf_counter() - began_s
            self._slice.is_building = False

    def _initialise(self, grain: Any, item: Any, index: int) -> None:
        check_loaded(item)
        if type(grain).__init__ is not Grain.__init__:
            grain.__init__()
            grain.item, grain.index = item, index
        grain.round = self._round.number if grain.rebuildable else 0
        grain.init()
        self._device.synchronize()

    def _step(self, grain: Grain, number: int, arguments: Arguments) -> Any:
        # Keep its device arrays alive during the step. If it dropped one, the lane that allocated it could reuse it.
        held = _find(_state_of(grain), _is_on_device) if self._device.kind != "cpu" else None
        self._slice.round = number
        try:
            return run_stages(grain, number, *arguments, self._device)
        finally:
            if held:
                self._device.synchronize()  # a stage may have failed, or `result` may have enqueued more work


def _is_on_device(value: Any) -> bool:
    return values.is_device_array(value) or tensors.is_device_tensor(value)


def _state_of(holder: Any) -> dict[str, Any]:
    """An object's attributes, those in slots included."""
    if type(holder).__module__ == "builtins":
        return {}
    try:
        state = object.__getstate__(holder)
    except TypeError:
        return {}
    attributes: Any = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state
    return attributes or {}


def _find(value: Any, is_wanted: Callable[[Any], bool], depth: int = 4) -> list[Any]:
    if is_wanted(value):
        return [value]
    if not depth or values.is_atom(value) or isinstance(value, Swappable):
        return []
    if not isinstance(value, dict | list | tuple | deque):
        value = _state_of(value)
    inside = list(value.values()) if isinstance(value, dict) else value
    if len(inside) > 64 and values.is_atom(inside[0]):
        return []
    return [found for inner in inside for found in _find(inner, is_wanted, depth - 1)]


def _is_from_numpy(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "numpy" and not values.is_atom(value)


def _check_landing(grains: list[Any], origin: str, device: Device) -> None:
    if origin == "cpu" != device.kind and any(
        _find(_state_of(grain) | {"item": None}, _is_from_numpy) for grain in grains
    ):
        raise WorkerLost(
            "state that was saved on a CPU does not say which of its arrays belong on a GPU: use CPU workers"
        )


def pack_snapshot(grains: list[Any], device: Device) -> bytes:
    """Pickle consecutive grains as a single part, so that the client can keep it without unpickling."""
    parts = payloads.Dump((device.kind, grains), payloads.Access.AS_THEY_ARE, device=device).parts
    device.synchronize()
    return pickle.dumps([pickle.PickleBuffer(part) for part in parts], 5)


def unpack_snapshot(part: Buffer, device: Device) -> tuple[str, list[Any]]:
    """Return the kind of device that the grains were on, and the grains. They share no memory with `part`."""
    try:
        kind, grains = payloads.load(pickle.loads(part), device)
    except AttributeError as error:
        if error.name != "__dict__":
            raise
        kind, grains = released.load(pickle.loads(part), device)
    device.synchronize()
    return kind, grains


def take_from_snapshot(slice: Slice, index: int, device: Device) -> Any:
    if slice.block is None or slice.batch.history is None:
        raise WorkerLost(f"the state of grain {index} was lost, and rebuilding it failed in an earlier round")
    first, _, block = slice.block
    # A grain is popped from the loaded snapshot, so that a second rebuild loads a fresh copy of it.
    saved: dict[int, Any] = block.value or {}
    if (grain := saved.pop(index, None)) is None:
        origin, grains = unpack_snapshot(block.payload[0], device)
        _check_landing(grains, origin, device)
        saved = dict(enumerate(grains, first))
        grain, block.value = saved.pop(index), saved
    return grain


def export(job: LoadedJob, start: int, stop: int, device: Device) -> list[Buffer]:
    """Pickle grains for a move, and drop them here. If they cannot be pickled this raises, and they stay."""
    grains = [(index, job.grains[index], index in job.unbuilt) for index in range(start, stop)]
    parts = payloads.Dump((device.kind, grains), payloads.Access.AS_THEY_ARE, device=device, snapshot=True).parts
    device.synchronize()
    drop(job, start, stop)
    return parts


def adopt(job: LoadedJob, payload: Payload, device: Device) -> None:
    """Load grains that another worker has exported. If this raises, they are rebuilt instead."""
    kind, grains = payloads.load(payload, device)
    device.synchronize()
    _check_landing([grain for _, grain, _ in grains], kind, device)
    for index, grain, is_unbuilt in grains:
        job.grains[index] = grain
        if is_unbuilt:
            job.unbuilt.add(index)


def drop(job: LoadedJob, start: int, stop: int) -> None:
    for index in range(start, stop):
        job.grains.pop(index, None)
        job.unbuilt.discard(index)
