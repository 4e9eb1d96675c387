"""What a journal knows of its job, and the checks that a call is that job. `docs/architecture.md` lists the facts."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from grainflow.journal import fingerprint_v1, pickled_names
from grainflow.journal.contents import Contents
from grainflow.journal.dependencies import Dependencies, Survey, differences
from grainflow.journal.fingerprint import Fingerprinter, digest_of
from grainflow.journal.uses import Uses
from grainflow.shipping.assets import JobAssets
from grainflow_protocol.errors import CheckpointError
from grainflow_protocol.files.inputs import File
from grainflow_protocol.wire.dialer import PYTHON

log = logging.getLogger("grainflow")

_MOST_NAMED = 8
_BY_KEY = "A checkpoint that is begun with key= lets items and their files change. "


class Description(NamedTuple):
    """A call, as far as it decides the answer."""

    kind: str
    code: dict[str, Any]  # by role
    items: Any  # `None` for an iterator, and for items that go by key
    seed: bytes | None
    vectorize: int | str | None
    is_mended: bool


def refusal(path: str, what: str, remedy: str = "") -> CheckpointError:
    return CheckpointError(f"the checkpoint {path!r} {what}. {remedy}To start afresh, delete it or choose another path")


def _listed(names: list[str]) -> str:
    more = [f"and {len(names) - _MOST_NAMED:,} more"] * (len(names) > _MOST_NAMED)
    return "; ".join(names[:_MOST_NAMED] + more)


class Identity:
    """A journal of format 1 is checked as it was when it was written: by its values, and by nothing else."""

    def __init__(self, path: str, format: int, facts: dict[str, Any], contents: Contents) -> None:
        self.facts = dict(facts)
        self.save: Callable[[dict[str, Any]], None] | None = None  # for facts that are learned once the job is open
        self._path, self._earlier = path, facts
        self._fingerprints = fingerprint_v1.Fingerprinter() if format == 1 else Fingerprinter(contents)
        self._input_files: Callable[[Any, int], list[File]] | None = None  # of a command
        self._is_mended = self._has_rounds = False
        self._named: set[str] = set()
        self._said: set[str] = set()
        self._uses = msgspec.convert(facts.get("uses", {}), Uses)
        self._survey: Survey | None = None
        self._lock = threading.RLock()  # workers' requests for modules are served on another thread

    def check_call(self, call: Description) -> bytes:
        """Refuse another call's journal. Returns the seed to use."""
        fingerprints, self._is_mended = self._fingerprints, call.is_mended
        code = {name: each for role in call.code for name, each in fingerprints.parts_of(role, call.code[role]).items()}
        if call.vectorize and isinstance(fingerprints, Fingerprinter):
            code["vectorize"] = fingerprints.of(call.vectorize).hex()
        seed = call.seed or bytes.fromhex(self._earlier.get("seed", "")) or os.urandom(8)
        self._has_rounds = call.kind.startswith("rounds")
        if hasattr(type(function := call.code["the function"]), "input_files"):
            self._input_files = function.input_files
        items = None if call.items is None else [len(call.items), self._digest_items(call.items).hex()]
        self.facts |= {"kind": call.kind, "code": code, "python": PYTHON, "items": items, "seed": seed.hex()}
        self.facts.setdefault("classes", {})
        if self._earlier:
            self._compare(self.facts, self._earlier)
        self._name_classes()
        return seed

    def _digest_items(self, items: Any) -> bytes:
        if self._input_files is not None:
            items = [(item, self._files_for(item, index)) for index, item in enumerate(items)]
        return self._fingerprints.of(items)

    def _files_for(self, item: Any, index: int) -> list[File]:
        try:
            return self._input_files(item, index) if self._input_files else []
        except Exception:  # the grain meets the same error and fails alone, unless a round's arguments were lacking
            if self._has_rounds and isinstance(self._fingerprints, Fingerprinter):
                self._fingerprints.unknown.add("the inputs of a command that needs a round's arguments")
            return []

    def _compare(self, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
        if ours["kind"] != theirs["kind"]:
            raise refusal(self._path, f"is of {theirs['kind']}, and this is {ours['kind']}")
        if ours["items"] != theirs["items"]:
            was, now = (f"{facts['items'][0]:,}" if facts["items"] else "an iterator" for facts in (theirs, ours))
            how = f"as many ({now}), but not the same" if was == now else f"it had {was}, and this call has {now}"
            raise refusal(self._path, f"is of other items: {how}", _BY_KEY)
        if ours["seed"] != theirs["seed"]:
            raise refusal(self._path, "is of another seed", "Leave seed out to use the journal's. ")
        self._refuse_changes(differences(ours["code"], theirs["code"]))

    def _refuse_changes(self, changed: list[str]) -> None:
        if changed and not self._is_mended:
            if self._earlier["python"] != PYTHON:
                changed = [f"Python, which was {self._earlier['python']}"]
            remedy = "If the results so far still hold, pass mended=True. "
            raise refusal(self._path, f"is of another function. What differs: {_listed(changed)}", remedy)

    def check_assets(self, assets: JobAssets) -> None:
        """Refuse a journal whose results came from other modules or files than this job's workers will get."""
        if not isinstance(self._fingerprints, Fingerprinter):
            return
        others = set(assets.environment.versions)
        self._survey = survey = Survey(assets, self._path, bytes.fromhex(self.facts["seed"]))
        if self._earlier:
            # From what the earlier run had used, which its later items and rounds may have added to.
            earlier = msgspec.convert(self._earlier["dependencies"], Dependencies)
            refusing, unclear = survey.dependencies(self._uses).differences(earlier)
            self._refuse_changes(refusing)
            if unclear and not self._is_mended:
                log.warning(
                    "grainflow: the checkpoint %r is resumed, though these differ from its last run: %s. "
                    "If the job's results depend on them, delete it",
                    *(self._path, _listed(unclear)),
                )
        self._uses.other_packages |= others
        self._fingerprints.has_new_uses = True
        self._learn()
        assets.announce_modules()
        assets.on_import = self._note_import

    def digest_arguments(self, arguments: Any) -> str:
        with self._lock:
            digest = self._fingerprints.of(arguments).hex()
            self._learn()
            return digest

    def digest_item(self, item: Any, index: int) -> bytes:
        with self._lock:
            digest = self._fingerprints.of_item((item, self._files_for(item, index)) if self._input_files else item)
            if self._fingerprints.has_news:
                self._learn()
            return digest

    def digest_keyed_item(self, item: Any, index: int) -> tuple[bytes, list[File]]:
        """A digest that leaves out the content of the item's files, and those files."""
        assert isinstance(self._fingerprints, Fingerprinter)
        files: dict[File, int] = {}
        digest = self._fingerprints.of_item((item, self._files_for(item, index)) if self._input_files else item, files)
        if self._fingerprints.classes or self._fingerprints.broadcasts:
            self._learn()
        return digest_of(digest), list(files)

    def _note_import(self, name: str) -> None:
        """A worker imports a module. If no statement accounts for that, any part of the package may be used."""
        with self._lock:
            if self._survey is not None and name not in self._survey.reached:
                self._uses.whole_packages.add(name)
                self._survey_again(self._survey)

    def _learn(self) -> None:
        """Record what the fingerprinter has met, before any result that comes of it."""
        self._name_classes()
        fingerprints = self._fingerprints
        if not isinstance(fingerprints, Fingerprinter):
            return
        while fingerprints.broadcasts:
            fingerprint, handle = fingerprints.broadcasts.popitem()
            name = f"broadcast {fingerprint}"
            self._set({name: pickled_names.name_broadcast(handle, self.facts.get(name, []))})
        if self._survey is not None:
            if fingerprints.has_new_uses:
                fingerprints.has_new_uses = False
                self._uses.add(fingerprints.uses)
                self._survey_again(self._survey)
            self._say_unknown(fingerprints.unknown)

    def _survey_again(self, survey: Survey) -> None:
        found = survey.dependencies(self._uses)
        stored = msgspec.json.encode({"uses": self._uses, "dependencies": found}, order="deterministic")
        self._set(msgspec.json.decode(stored))
        self._say_unknown(survey.unknown)

    def _say_unknown(self, unknown: set[str]) -> None:
        for what in sorted(unknown - self._said):
            log.warning("grainflow: the checkpoint %r will not notice a change to %s", self._path, what)
        self._said |= unknown
        unknown.clear()

    def _name_classes(self) -> None:
        ids = dict(self.facts["classes"])
        met, self._fingerprints.classes = self._fingerprints.classes, {}
        for name in met.keys() - self._named:
            ids[name] = pickled_names.name_class(met[name], ids.get(name))
            self._named.add(name)
        self._set({"classes": ids})

    def _set(self, facts: dict[str, Any]) -> None:
        if changed := {name: value for name, value in facts.items() if self.facts.get(name) != value}:
            self.facts |= changed
            if self.save is not None:
                self.save(changed)
