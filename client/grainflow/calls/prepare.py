"""From a call's arguments to a submission: checks the options, wraps the items and opens any checkpoint."""

from __future__ import annotations

import hashlib
import inspect
import operator
import os
from typing import TYPE_CHECKING, Any, Literal

from grainflow import options as checks
from grainflow.engine.loader import Submission
from grainflow.ledger.requests import Block
from grainflow.options import Options
from grainflow.shipping import items as sources
from grainflow.shipping import keys, pickling, script_settings
from grainflow_protocol import current, payloads
from grainflow_protocol.classes import Definitions
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.grain import Grain
from grainflow_protocol.needs import Needs
from grainflow_protocol.payloads import Access, Frozen
from grainflow_protocol.program import Program
from grainflow_protocol.wire import limits
from grainflow_protocol.wire.messages import JobSpec, Requirements, State, plain_text

if TYPE_CHECKING:
    from grainflow.journal.checkpoint import Checkpoint

Kind = Literal["whole", "stream", "rounds"]
_PLACING = frozenset({"needs", "weight", "limit", "exclusive"})


def prepare(
    kind: Kind, function: Any, items: Any, reduce: Any, given: Options, /, *, is_async: bool = False, **fields: Any
) -> Submission:
    """`fields` are those of the job's spec that no option sets. A checkpoint is untouched unless the call is sound."""
    call = _Call(kind, function, reduce, given, is_async, fields)
    if (key := call.options.get("key")) is not None:
        items, call.keys = keys.read(items, key)
    if (path := call.options.get("checkpoint")) is None:
        return call.submission(call.wrap(items), call.seed or os.urandom(8))

    from grainflow.journal.checkpoint import Checkpoint
    from grainflow.journal.keyed import KeyedCheckpoint

    sources.check_iterable(items)
    if isinstance(items, set | frozenset):
        raise TypeError("a set has another order in each run, so it cannot be checkpointed: pass sorted(items)")
    checkpoint = (Checkpoint if key is None else KeyedCheckpoint)(os.fspath(path))
    try:
        return call.resumed_from(checkpoint, items)
    except BaseException:
        checkpoint.close()
        raise


class _Call:
    """A call's arguments, checked, but for its items."""

    def __init__(
        self, kind: Kind, function: Any, reduce: Any, given: Options, is_async: bool, fields: dict[str, Any]
    ) -> None:
        if current.is_worker():
            raise GrainflowError(
                "a grain, or a module as a worker imports it, cannot start a job: that could wait for ever for "
                "the worker that it is holding. Return the work to the client, and start it there"
            )
        self.options = options = checks.checked(given)
        if type(function).__module__ == "grainflow_protocol.commands.command":  # importing it would slow every job
            function.adjust_options(options)
        self.state = _state_of(function, kind, options)
        checks.function("fn", function)
        if reduce is not None:
            checks.reducer(reduce)
        self.returns_errors = options.get("errors") == "return"
        if self.returns_errors and reduce is not None:
            raise ValueError("errors='return' needs a list to put exceptions in, so it cannot be used with reduce")
        if "max_errors" in options and not self.returns_errors:
            raise ValueError("max_errors limits errors='return'; without that, the first error is raised")
        if options.get("mended") and "checkpoint" not in options:
            raise ValueError("mended lets a changed function go on from its checkpoint, and none is given")
        self.kind, self.function, self.reduce, self.is_async, self.fields = kind, function, reduce, is_async, fields
        self.keys: list[str] | None = None
        # A checkpoint keeps keyed results one by one, so the client must be the one to join them.
        self.workers_reduce = None if "key" in options and "checkpoint" in options else reduce
        self.seed = _seed_bytes(options.get("seed"))

    def wrap(self, items: Any) -> sources.Items:
        group = _group(self.options) or 1
        notes = sources.NO_NOTES
        if self.keys is not None or hasattr(type(self.function), "input_files"):
            notes = sources.Annotator(keys.numbers(self.keys or []), getattr(self.function, "input_files", None))
            items = list(items) if self.keys is not None and type(items) is range else items
        if self.kind == "rounds":
            source = sources.for_rounds(items, group, notes)
        else:
            source = sources.for_one_pass(items, group, outlives_call=self.kind == "stream" or self.is_async)
        source.notes = notes
        return source

    def submission(self, items: sources.Items, seed: bytes) -> Submission:
        kind, function, reduce, options = self.kind, self.function, self.reduce, self.options
        most_errors = options.get("max_errors", limits.GRAINS) if self.returns_errors else 0
        program = pickling.dump_program(
            Program(function, options.get("setup"), self.workers_reduce, items.indices, Definitions())
        )
        spec = JobSpec(
            name=plain_text(options.get("name") or pickling.name_of(function)),
            function=self.fields.pop("function", None) or pickling.digest(function),
            seed=seed,
            in_order=kind == "stream" or items.total is None,
            paced=kind == "stream" or (kind == "whole" and reduce is not None),
            rounds=kind == "rounds",
            state=self.state,
            reduces=self.workers_reduce is not None,
            reproducible=options.get("reproducible", True),
            lanes=lanes_of(options),
            indexed=items.indices is not None,
            retries=options.get("retries", 0),
            timeout_s=options.get("timeout") or 0.0,
            speculate=options.get("speculate", False),
            group=_group(options),
            tunes_group=options.get("vectorize") == "auto",
            has_listener="on_report" in options,
            cancel_grace_s=options.get("cancel_grace"),
            keeps=_kept_names([*payloads.referenced_by(program), *self.fields.pop("referenced", ())]),
            max_errors=most_errors or 0,
            requirements=None if _PLACING.isdisjoint(options) else _requirements(options),
            has_setup=options.get("setup") is not None,
            settings=self.fields.pop("settings", None) or script_settings.pack(),
            isolate=options.get("isolate", False),
            **self.fields,
        )
        # A stream raises an error when its reader gets there, as a loop would.
        tolerated = options.get("max_errors") if self.returns_errors else None if kind == "stream" else 0
        return Submission(spec, program, items, tolerated, options, reduce)

    def resumed_from(self, checkpoint: Checkpoint, items: Any) -> Submission:
        """Raises `CheckpointError` if the journal is another call's."""
        from grainflow.journal.identity import Description
        from grainflow.journal.keyed import KeyedCheckpoint

        if self.kind == "rounds" and not sources.is_sequence(items):
            items = sources.listed(items)
        known = items if sources.is_sequence(items) else None
        # Journals store these three names and the phrases of `_describe`, so they must not change.
        code = {"the function": self.function, "setup": self.options.get("setup"), "reduce": self.workers_reduce}
        vectorize, is_mended = self.options.get("vectorize"), self.options.get("mended", False)
        seed = checkpoint.identity.check_call(
            Description(self._describe(), code, known if self.keys is None else None, self.seed, vectorize, is_mended)
        )
        if isinstance(checkpoint, KeyedCheckpoint):
            checkpoint.note_items(items, self.keys or [], is_vectorized=bool(vectorize))
        source = self.wrap(checkpoint.watched(items) if known is None else items)
        unfinished: list[Block] = []
        if isinstance(source, sources.IteratorItems):
            source.expected = operator.length_hint(items) or None
            unfinished = checkpoint.fast_forward(source)
        return self.submission(source, seed)._replace(checkpoint=checkpoint, unfinished_blocks=tuple(unfinished))

    def _describe(self) -> str:
        """Calls that this describes alike can share a journal."""
        what = "a map with key=" if self.keys is not None else "a map" if self.reduce is None else "a reduction"
        if self.workers_reduce is not None and not self.options.get("reproducible", True):
            what += " with reproducible=False"
        of = {State.NONE: "a function", State.REBUILT: "a rebuildable Grain", State.CARRIED: "a Grain"}[self.state]
        return f"rounds of {what} by {of}" if self.kind == "rounds" else what


def _group(options: Options) -> int:
    return 1 if (size := options.get("vectorize")) == "auto" else int(size or 0)


def _kept_names(referenced: list[Any]) -> tuple[str, ...]:
    """Of the functions under `gf.keep` among what a payload mentions. Importing their class would slow every job."""
    names = [each.name for each in referenced if type(each).__module__ == "grainflow.keeping"]
    return tuple(dict.fromkeys(names))[: limits.KEPT_LISTED]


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
    if options.get("key"):
        raise ValueError("key names the items of a function, so it cannot be used with a Grain class")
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
