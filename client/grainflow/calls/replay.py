"""`gf.failure` and `gf.replay`: which grain an error came from, and running that grain again in this process."""

from __future__ import annotations

import functools
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from grainflow.engine import partial
from grainflow.engine.loader import Loader
from grainflow.ledger.replay import Recipe
from grainflow.ledger.round import Arrival, RoundLedger
from grainflow.options import Options
from grainflow_protocol import current, payloads, values
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.files import outputs
from grainflow_protocol.grain import Device, Grain, run_stages
from grainflow_protocol.program import Program
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import Failed, JobSpec, State

_KEY = "_grainflow_failure"


@dataclass(frozen=True, eq=False, kw_only=True)
class Failure:
    """The grain that an error came from, as `gf.failure` gives it."""

    index: int
    """For an executor it counts the calls of `submit` from 0, and in a gang it is the rank."""
    item: Any = field(repr=False)
    """For an executor, the call's `(fn, args, kwargs)`."""
    seed: int
    """The job's. As `seed=`, it gives every grain the same random streams again, except in an executor."""
    round: int
    """Counted from 0."""
    worker: str
    """The name of the one that made the last try."""


@dataclass(frozen=True)
class Origin:
    """All that it takes to run a failed grain again."""

    spec: JobSpec
    options: Options
    program: Payload  # as it was sent
    worker: str
    round: int
    index: int
    stream: int  # in place of the index in its random streams, which `key=` changes
    get_item: Callable[[], Any]
    arguments: payloads.Frozen | None
    recipe: Recipe | None  # for the state that it had
    function: Any = None  # in place of the program's


def attach(error: BaseException, arrival: Arrival, loader: Loader, round: RoundLedger) -> None:
    failed, items = arrival.message, loader.items
    assert isinstance(failed, Failed)
    index, keys = failed.index, items.notes.keys
    origin = Origin(
        loader.ledger.spec,
        loader.options,
        loader.ledger.program,
        failed.worker,
        round.spec.number,
        index,
        keys[index] if keys else index,
        items.getter(index, arrival.block),
        round.failed_arguments,
        round.recipe,
    )
    set_origin(error, origin)


def set_origin(error: BaseException, origin: Origin) -> None:
    partial.tag(error, _KEY, origin)


def origin_of(error: BaseException, caller: str = "") -> Origin | None:
    if not isinstance(error, BaseException):
        raise TypeError(f"gf.{caller} takes the exception that a grain raised, not a {type(error).__name__}")
    origin: Origin | None = partial.tagged(error, _KEY)
    return origin


def failure(error: BaseException) -> Failure | None:
    """The grain that raised `error`, timed out or ended its worker. `None` if it is no one grain's error."""
    if (origin := origin_of(error, "failure")) is None:
        return None
    seed = origin.options.get("seed")
    return Failure(
        index=origin.index,
        item=origin.get_item(),
        seed=int.from_bytes(origin.spec.seed, "little") if seed is None else seed,
        round=origin.round,
        worker=origin.worker,
    )


def replay(error: BaseException) -> Any:
    """Run the grain that `error` came from in this process, so that a debugger sees its locals.

    It runs the code as it was sent, with the job's `setup`, its item, its round's arguments and its random streams. A
    `Grain` first gets its state again. It raises what the grain raises, or else returns its result. Files that it
    writes to `gf.output` are thrown away.
    """
    if (origin := origin_of(error, "replay")) is None:
        raise GrainflowError(f"this {type(error).__name__} did not come from one grain, so there is none to replay")
    if origin.spec.gang is not None:
        raise GrainflowError("a rank cannot be replayed, since it needs the other ranks' messages")
    device = current.device()
    state = device.state
    try:
        with tempfile.TemporaryDirectory(prefix="grainflow-replay-") as folder, outputs.going_to(folder):
            return _run(origin, payloads.load(origin.program, device), device)
    finally:
        device.state = state


def _run(origin: Origin, program: Program, device: Device) -> Any:
    seed, function = int.from_bytes(origin.spec.seed, "little"), origin.function or program.function
    if program.setup is not None:
        with current.acting_as((seed, current.SETUP_ROUND, 0)):
            device.state = made if (made := program.setup(device)) is not None else device.state
    item = _copy(origin.get_item(), origin.spec, device)
    acting = functools.partial(_acting, seed, origin.stream)
    if origin.spec.state is not State.NONE:
        return _step(_rebuild(function, origin, item, acting), origin.round, origin.arguments, acting)
    args, kwargs = _load_arguments(origin.arguments)
    with acting(origin.round):
        if origin.spec.group:
            return next(iter(function([item], *args, **kwargs)))
        return function(item, *args, **kwargs)


def _acting(seed: int, stream: int, round: int) -> Any:
    return current.acting_as((seed, round, stream))


def _copy(item: Any, spec: JobSpec, device: Device) -> Any:
    """As a worker gets it, so that one replay does not spoil the next."""
    access = payloads.Access.READ_ONLY if spec.rounds else payloads.Access.WRITABLE
    return payloads.load(payloads.dump(item, access, snapshot=True), device)


def _load_arguments(frozen: payloads.Frozen | None) -> tuple[Any, Any]:
    args, kwargs = ((), {}) if frozen is None else payloads.load(frozen.parts, current.device())
    return values.read_only(args), values.read_only(kwargs)


def _rebuild(kind: Any, origin: Origin, item: Any, acting: Callable[[int], Any]) -> Grain:
    """The grain as it was before the round."""
    recipe, device = origin.recipe, current.device()
    if recipe is not None and recipe.why_not:
        raise GrainflowError(f"the state of grain {origin.index} cannot be rebuilt, since {recipe.why_not}")
    if recipe is not None and (block := recipe.snapshot.find(origin.index)) is not None:
        grain: Grain = payloads.load(pickle.loads(block[2][0]), device)[1][origin.index - block[0]]
    else:
        grain = kind.__new__(kind)
        grain.item, grain.index = item, origin.index
        with acting(current.INIT_ROUND):
            if kind.__init__ is not Grain.__init__:
                kind.__init__(grain)
                grain.item, grain.index = item, origin.index
            grain.round = origin.round if kind.rebuildable else 0
            grain.init()
    if recipe is not None:
        earlier = (arguments for repeats, arguments in recipe.rounds for _ in range(repeats))
        for number, arguments in enumerate(earlier, recipe.base):
            _step(grain, number, arguments, acting)
    return grain


def _step(grain: Grain, number: int, arguments: payloads.Frozen | None, acting: Callable[[int], Any]) -> Any:
    with acting(number):
        return run_stages(grain, number, *_load_arguments(arguments), current.device())
