"""`gf.command`. Checkpoints hold the name of `Command`, so it may not move."""

from __future__ import annotations

import contextlib
import errno
import itertools
import logging
import ntpath
import os
import posixpath
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from grainflow_protocol import current, payloads
from grainflow_protocol.commands import devices, placeholders, processes, quoting, scripts
from grainflow_protocol.commands.folders import CommonInputs, Folder
from grainflow_protocol.commands.placeholders import BRACES, Values
from grainflow_protocol.files import inputs as files
from grainflow_protocol.files.inputs import File, StrPath
from grainflow_protocol.files.outputs import checked_name
from grainflow_protocol.wire.messages import plain_text

log = logging.getLogger("grainflow")

FRESH_FOLDER = "A command runs in a fresh folder, which holds only the inputs that are declared for it."
BROKEN_PIPE = "A pipe's reader stopped early. If that is meant, begin the command with `set +o pipefail;`."
_SAYS_MISSING = re.compile(r"No such file|No module named")
_NOTED_LINES = 10


class Definition(NamedTuple):
    template: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    text: bool
    oversubscribe: bool
    folder: str  # the client's current one


class Plan(NamedTuple):
    """What a command will do with one item."""

    script: scripts.Script
    inputs: dict[str, File]  # by name in its folder
    outputs: list[str]


class Command(payloads.Referenced):
    """What `gf.command` gives."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        # The job is shown under its program's name, and its speeds are remembered under the whole template.
        words = [word for word in definition.template.split() if "=" not in word]
        self.__name__ = posixpath.basename(words[0]) if words else "command"
        self.__qualname__ = f"Command {definition.template}"
        self._offer = files.offer(files.ANY_PATH) if definition.inputs and not current.is_worker() else None
        self._paths = ntpath if ntpath.splitdrive(definition.folder)[0] else posixpath
        self._template = definition.template
        for pattern in definition.inputs:
            self._template = self._with_local_names(self._template, pattern)
        fixed = [each for each in definition.inputs if not BRACES.search(each)]
        self._common_names = set(map(self._local_name, fixed if current.is_worker() else ()))
        self._common = CommonInputs()
        self._calls = itertools.count()
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, tuple(self.definition)

    def __repr__(self) -> str:
        return f"gf.command({self.definition.template!r})"

    def _with_local_names(self, template: str, pattern: str) -> str:
        """An input from outside the folder is elsewhere on a worker, so the template must say so too."""
        outside = re.match(rf"{re.escape(self.definition.folder)}/+(?=.)|(\.{{0,2}}/)*(\.\./|^/)/*(?=.)", pattern)
        if outside is None:
            return template
        mention = re.escape(pattern.rstrip("/"))
        return re.sub(rf"(?<![\w./}}-]){mention}(?![\w.-])", lambda match: match[0][outside.end() :], template)

    def _local_name(self, path: str) -> str:
        """Where an input is in the command's folder. As in an archive, a leading `/` or `..` is dropped."""
        paths = self._paths
        parts = paths.normpath(path).removeprefix(paths.join(self.definition.folder, ""))
        parts = "" if parts == self.definition.folder else paths.splitdrive(parts)[1]
        return "/".join(part for part in parts.split(paths.sep) if part not in ("", "..")) or "."

    def plan(self, item: Any, index: int, *more: Any, **named: Any) -> Plan:
        """Raises `ValueError` if the item does not suit the template."""
        given, found = _values_of(item, more, named)
        given = given._replace(number=given.number or index + 1, slot=devices.slot())
        wanted, positions = list(found.values()), set(found)
        for pattern in self.definition.inputs:
            positions.update(placeholders.leading(pattern, given.names))
            for path in placeholders.fill(pattern, given):
                if not path:
                    raise ValueError(f"the input {pattern!r} is empty for this item")
                if all(path != file.source for file in found.values()):
                    wanted.append(files.load(path, self._paths.join(self.definition.folder, path)))
        inputs: dict[str, File] = {}
        for file in wanted:
            other = inputs.setdefault(name := self._local_name(file.source), file)
            if self._paths.normpath(other.origin) != self._paths.normpath(file.origin):
                raise ValueError(f"the inputs {other.source!r} and {file.source!r} would both be {name!r} on a worker")
        texts = tuple(self._local_name(text) if at in positions else text for at, text in enumerate(given.texts))
        values = given._replace(texts=texts, files=frozenset(positions))
        outputs = [name for pattern in self.definition.outputs for name in placeholders.fill(pattern, values)]
        for name in outputs:
            checked_name(name)
        return Plan(scripts.fill(scripts.completed(self._template, values.names), values), inputs, outputs)

    def input_files(self, item: Any, index: int) -> list[File]:
        """For the client, so that workers fetch them early and a checkpoint notices their changes."""
        return list(self.plan(item, index).inputs.values()) if self.definition.inputs else []

    def adjust_options(self, options: Any) -> None:
        """For the client, when this is a job's function."""
        if options.get("vectorize"):
            raise ValueError("vectorize cannot be used with a command: to give it several values, make items of lists")
        options["lanes"] = 1  # other lanes would only hold grains back while they wait for their turn

    def __call__(self, item: Any = (), /, *more: Any, **named: Any) -> subprocess.CompletedProcess[Any]:
        slice = getattr(current.runner(), "slice", None)
        plan = self.plan(item, next(self._calls) if slice is None else slice.index, *more, **named)
        with contextlib.closing(Folder()) as folder, devices.turn(oversubscribe=self.definition.oversubscribe):
            for name, file in plan.inputs.items():
                folder.add_input(name, file, self._common if name in self._common_names else None)
            for name in plan.outputs:
                folder.make_room_for(name)
            status, *printed = processes.run(plan.script, folder.path, devices.environment())
            stdout, stderr = (
                [each.decode(errors="surrogateescape") for each in printed] if self.definition.text else printed
            )
            if status:
                raise _explained(subprocess.CalledProcessError(status, plan.script.to_show, stdout, stderr), printed[1])
            for name in itertools.filterfalse(folder.has, plan.outputs):
                error = FileNotFoundError(errno.ENOENT, "The command ended without writing its output", name)
                vars(error).update(cmd=plan.script.to_show, stdout=stdout, stderr=stderr)
                raise _explained(error, printed[1])
            folder.move_out(plan.outputs)
            if not (plan.outputs or self._has_warned) and (lost := folder.written_files()):
                self._has_warned = True
                log.warning("grainflow: a command wrote %r, which is lost, since it is no declared output", lost[0])
        return subprocess.CompletedProcess(plan.script.to_show, status, stdout, stderr)


def _load(*definition: Any) -> Command:
    return Command(Definition(*definition))


def _explained(error: Exception, stderr: bytes) -> Exception:
    text = stderr[-4000:].decode(errors="replace").rstrip()
    if lines := [plain_text(line.expandtabs(), 400) for line in text.splitlines()[-_NOTED_LINES:]]:
        error.add_note("\n    ".join(["The end of its standard error:", *lines]))
    if _SAYS_MISSING.search(text):
        error.add_note(FRESH_FOLDER)
    if isinstance(error, subprocess.CalledProcessError) and error.returncode == 141:
        error.add_note(BROKEN_PIPE)
    return error


def _values_of(item: Any, more: tuple[Any, ...], named: dict[str, Any]) -> tuple[Values, dict[int, File]]:
    """Also gives the files among them, by position."""
    if type(item) is Values:
        values, found = item, {}
    else:
        if hasattr(item, "_asdict") or isinstance(item, Mapping) or hasattr(item, "to_dict"):
            pairs = list((item._asdict() if hasattr(item, "_asdict") else item).items())
        else:
            is_listed = isinstance(item, tuple | list) or getattr(item, "ndim", 0) > 0
            pairs = [("", value) for value in (item if is_listed else [item])]
        pairs += [*(("", value) for value in more), *named.items()]
        found = {at: value for at, (_, value) in enumerate(pairs) if isinstance(value, File)}
        values = Values(tuple(_text_of(value) for _, value in pairs), tuple(str(name) for name, _ in pairs))
    for text in values.texts:
        if "\0" in text:
            raise ValueError(f"{text!r} has a null character, which no command can be given")
    return values, found


def _text_of(value: Any) -> str:
    if isinstance(value, File):
        return value.source
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def _patterns(role: str, given: Any) -> tuple[str, ...]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if not all(isinstance(each, str | bytes | os.PathLike) and _text_of(each) for each in listed):
        raise TypeError(f"{role} must be a list of paths, such as ['{{}}', 'model.bin'], not {given!r}")
    return tuple(map(_text_of, listed))


def command(
    template: str | Sequence[StrPath],
    *,
    inputs: Iterable[StrPath] = (),
    outputs: Iterable[StrPath] = (),
    text: bool = True,
    oversubscribe: bool = False,
) -> Command:
    """A function that runs a shell command, or a list of arguments, with an item in the place of `{}`.

    It runs in a fresh folder that holds copies of `inputs` and of any `gf.File` in the item, and `outputs` come back
    from there. Those may have placeholders too. It returns a `subprocess.CompletedProcess`, whose output is bytes if
    `text` is false, or raises `subprocess.CalledProcessError`. A GPU runs one at a time, or with `oversubscribe` one
    for each of its workers.
    """
    if isinstance(template, list | tuple):
        words = map(_text_of, template)
        template = " ".join(word if re.fullmatch(r"\{/{0,2}\.?\}", word) else shlex.quote(word) for word in words)
    if not isinstance(template, str):
        raise TypeError(f"a command is text or a list of arguments, not {template!r}")
    if not template.strip() or "\0" in template:
        raise ValueError(f"{template!r} is no command")
    return defined(template, inputs, outputs, text=bool(text), oversubscribe=bool(oversubscribe))


def defined(template: str, inputs: Any, outputs: Any, *, text: bool, oversubscribe: bool) -> Command:
    quoting.holes_in(template, ("",) * 1000)  # so that an open quote is one error, and not one for each item
    sources = _patterns("inputs", inputs)
    for pattern in sources:
        if pattern.startswith("~/"):
            template = template.replace(pattern, os.path.expanduser(pattern))
    sources = tuple(map(os.path.expanduser, sources))
    for pattern in sources:
        if not BRACES.search(pattern) and not os.path.exists(pattern):
            raise FileNotFoundError(errno.ENOENT, "No such file or folder (an input of the command)", pattern)
    for pattern in (targets := _patterns("outputs", outputs)):
        checked_name(BRACES.sub("x", pattern))
    return Command(Definition(template, sources, targets, text, oversubscribe, os.getcwd()))
