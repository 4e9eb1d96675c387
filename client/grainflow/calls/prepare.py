"""From a call's arguments to a job's ledger."""

from __future__ import annotations

import hashlib
import inspect
import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from grainflow import options as checks
from grainflow.ledger.job import Ledger
from grainflow.options import Options
from grainflow.shipping import items as sources
from grainflow.shipping import pickling
from grainflow_protocol import current
from grainflow_protocol.classes import Definitions
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.grain import Grain
from grainflow_protocol.needs import Needs
from grainflow_protocol.payloads import Access, Frozen
from grainflow_protocol.program import Program
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.dialer import new_id
from grainflow_protocol.wire.messages import JobSpec, Requirements, State, plain_text

Kind = Literal["whole", "stream", "rounds"]
_PLACING = frozenset({"needs", "weight", "limit", "exclusive"})


class Submission(NamedTuple):
    ledger: Ledger
    options: Options
    reduce: Callable[[Any, Any], Any] | None


def prepare(
    kind: Kind, function: Any, items: Any, reduce: Any, given: Options, *, is_async: bool = False
) -> Submission:
    if current.is_worker():
        raise GrainflowError(
            "a grain, or a module as a worker imports it, cannot start a job: that could wait for ever for "
            "the worker that it is holding. Return the work to the client, and start it there"
        )
    options = checks.checked(given)
    state = _state_of(function, kind, options)
    checks.function("fn", function)
    if reduce is not None:
        checks.reducer(reduce)
    returns_errors = options.get("errors") == "return"
    if returns_errors and reduce is not None:
        raise ValueError("errors='return' needs a list to put exceptions in, so it cannot be used with reduce")
    if "max_errors" in options and not returns_errors:
        raise ValueError("max_errors limits errors='return'; without that, the first error is raised")
    if options.get("mended") and "checkpoint" not in options:
        raise ValueError("mended lets a changed function go on from its checkpoint, and none is given")
    request = Request(kind, function, reduce, options, state, _seed_bytes(options.get("seed")), is_async)
    if (path := options.get("checkpoint")) is None:
        return request.submission(request.source(items), request.seed or os.urandom(8))

    from grainflow.journal import opening

    return opening.resume(request, items, path)


class Request(NamedTuple):
    """A call's arguments, checked, but for its items."""

    kind: Kind
    function: Any
    reduce: Any
    options: Options
    state: State
    seed: bytes | None
    is_async: bool

    def source(self, items: Any) -> sources.Items:
        group = self.options.get("vectorize") or 1
        if self.kind == "rounds":
            return sources.for_rounds(items, group)
        return sources.for_one_pass(items, group, outlives_call=self.kind == "stream" or self.is_async)

    def submission(self, source: sources.Items, seed: bytes) -> Submission:
        kind, function, reduce, options = self.kind, self.function, self.reduce, self.options
        returns_errors = options.get("errors") == "return"
        setup = options.get("setup")
        most_errors = options.get("max_errors", limits.GRAINS) if returns_errors else 0
        spec = JobSpec(
            name=plain_text(options.get("name") or pickling.name_of(function)),
            function=pickling.digest(function),
            seed=seed,
            in_order=kind == "stream" or source.total is None,
            paced=kind == "stream" or (kind == "whole" and reduce is not None),
            rounds=kind == "rounds",
            state=self.state,
            reduces=reduce is not None,
            reproducible=options.get("reproducible", True),
            lanes=lanes_of(options),
            indexed=source.indices is not None,
            retries=options.get("retries", 0),
            timeout_s=options.get("timeout") or 0.0,
            speculate=options.get("speculate", False),
            group=options.get("vectorize") or 0,
            max_errors=most_errors or 0,
            requirements=None if _PLACING.isdisjoint(options) else _requirements(options),
        )
        # A stream raises an error when its reader gets there, as a loop would.
        tolerated = options.get("max_errors") if returns_errors else None if kind == "stream" else 0
        program = pickling.dump_program(Program(function, setup, reduce, source.indices, Definitions()))
        return Submission(Ledger(new_id(), spec, program, source, tolerated), options, reduce)


def lanes_of(options: Options) -> int:
    """0 means the worker's own number. Grains share what `setup` returns, so they then run one at a time."""
    return options.get("lanes") or int("setup" in options)


def _requirements(options: Options) -> Requirements:
    needs = options.get("needs") or Needs()
    return Requirements(
        gpu=needs.gpu,
        memory=needs.memory,
        compute_capability=needs.compute_capability,
        profile=needs.profile or "",
        labels=dict(needs.labels),
        weight=options.get("weight") or 1.0,
        limit=options.get("limit") or 1.0,
        exclusive=options.get("exclusive", False),
    )


def _state_of(function: Any, kind: Kind, options: Options) -> State:
    if isinstance(function, Grain):
        raise TypeError(f"pass the class {type(function).__name__} itself, not an instance of it")
    if not (isinstance(function, type) and issubclass(function, Grain)):
        return State.NONE
    if kind != "rounds":
        raise TypeError(f"{function.__name__} is a Grain class, so run it with client.job(...).run()")
    if options.get("vectorize"):
        raise ValueError("vectorize gives a function a list of items, so it cannot be used with a Grain class")
    if options.get("speculate"):
        raise ValueError("speculate runs a grain on two workers, so it cannot be used with a Grain class")
    try:
        inspect.signature(function).bind()
    except TypeError:
        raise TypeError(f"{function.__name__}.__init__ takes arguments: use init(self) and self.item instead") from None
    for stage in ("init", "compute", "output", "result"):
        try:
            inspect.signature(getattr(function, stage)).bind(None)
        except TypeError:
            raise TypeError(f"{function.__name__}.{stage} takes only self: a round's arguments go to input()") from None
    return State.REBUILT if function.rebuildable else State.CARRIED


def _seed_bytes(seed: int | None) -> bytes | None:
    if seed is None:
        return None
    if 0 <= seed < 1 << 64:
        return seed.to_bytes(8, "little")
    return hashlib.blake2b(hex(seed).encode(), digest_size=8).digest()


def freeze_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frozen | None:
    if not args and not kwargs:
        return None
    try:
        return Frozen((args, kwargs), Access.READ_ONLY)
    except Exception as error:
        named = [
            (f"argument {name!r} (a {type(value).__qualname__})", value)
            for name, value in (*enumerate(args), *kwargs.items())
        ]
        raise pickling.first_culprit(named, "the round's arguments", error) from error
