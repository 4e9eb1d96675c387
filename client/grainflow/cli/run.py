"""`grainflow run`: a command for each item, as GNU parallel would run it."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from grainflow.cli import lists
from grainflow.cli.run_report import Report
from grainflow.client import Client
from grainflow.cluster import LocalCluster
from grainflow.ssh.cluster import SSHCluster
from grainflow_protocol.commands import placeholders, scripts
from grainflow_protocol.commands.command import Command, defined
from grainflow_protocol.commands.placeholders import BRACES, Values
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.needs import Needs
from grainflow_protocol.wire.messages import plain_text

OWN_ERROR = 255
_MOST_COUNTED = 101


class Flags(NamedTuple):
    """Those that are not options of the job."""

    words: Sequence[str]
    csv: str | None
    null: bool
    inputs: Sequence[str]
    returned: Sequence[str]
    env: str | None
    variables: Sequence[str]
    dry_run: bool
    keep_order: bool
    tag: bool
    max_errors: int | None
    jobs: int | None
    oversubscribe: bool
    address: str | None
    hosts: list[str] | None
    device: str
    insecure: bool


def run(**options: Any) -> int:
    """Returns the exit status."""
    flags = Flags(*map(options.pop, Flags._fields))
    needs = {name: options.pop(name) for name in ("gpu", "memory", "compute_capability", "profile", "labels")}
    try:
        options["needs"] = Needs(**needs) if any(needs.values()) else None
        command, items = _read(flags)
        items = _checked(command, items)
        status = _show(command, items) if flags.dry_run else _run(command, items, flags, options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 141
    except (GrainflowError, OSError, ValueError, TypeError) as error:
        print(f"Error: {plain_text(str(error), 4000)}", file=sys.stderr)
        return OWN_ERROR
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits, and complain
    return status


def _read(flags: Flags) -> tuple[Command, list[Values]]:
    length = next((at for at, word in enumerate(flags.words) if word in lists.SEPARATORS), len(flags.words))
    template = " ".join(flags.words[:length]).strip()
    braced = set(BRACES.findall(" ".join([template, *flags.inputs, *flags.returned])))
    wanted = (braced | {body.rstrip("/.") for body in braced}) - {""}
    table = None if flags.csv is None else lists.table(flags.csv, {each for each in wanted if not each.isdecimal()})
    names, rows = lists.combined(flags.words[length:], table, is_null_separated=flags.null)
    inputs = list(dict.fromkeys([*flags.inputs, *_files_named(template, flags.returned)]))
    is_shared = flags.oversubscribe or flags.jobs is not None
    command = defined(template, inputs, flags.returned, text=False, oversubscribe=is_shared)
    # A checkpoint reruns an item that has changed, so an item has its number only if the command uses that.
    return command, [Values(row, names, number * ("#" in braced)) for number, row in enumerate(rows, 1)]


def _files_named(template: str, outputs: Sequence[str]) -> list[str]:
    """The files of this folder that the template itself names, as `python train.py` does."""
    lexer = shlex.shlex(template, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words = [""]
    with contextlib.suppress(ValueError):  # `shlex` knows only part of the shell's syntax
        for word in lexer:
            words.append(word)
    paths = [re.sub(r"^[\w-]+=", "", word) for before, word in itertools.pairwise(words) if ">" not in before]
    written = tuple(os.path.normpath(name) + os.sep for name in outputs)
    return [
        path
        for path in paths
        if os.path.isfile(path)
        and not (os.path.isabs(path) or BRACES.search(path) or (os.path.normpath(path) + os.sep).startswith(written))
    ]


def _show(command: Command, items: list[Values]) -> int:
    for index, item in enumerate(items):
        line = command.plan(item, index).script.to_show
        if sys.stdout.isatty():
            print("\n".join(plain_text(part, 10 * len(part)) for part in line.split("\n")))
        else:
            sys.stdout.buffer.write(os.fsencode(line) + b"\n")
    return 0


def _checked(command: Command, items: list[Values]) -> list[Values]:
    """Refuse a slip in the template, and outputs that clash. Of equal commands with outputs, only the first is kept."""
    definition, kept = command.definition, []
    for item in items[:1]:
        scripts.completed(definition.template, item.names)
        for pattern in *definition.inputs, *definition.outputs:
            placeholders.fill(pattern, item)
    if not definition.outputs:
        return items
    owners: dict[str, int] = {}
    for index, item in enumerate(items):
        try:
            names = command.plan(item, index).outputs
        except ValueError:  # that command fails alone
            names = []
        rivals = {owners.setdefault(os.path.normpath(name), index): name for name in names}
        for owner, name in rivals.items():
            if items[owner] != item:
                raise GrainflowError(f"commands {owner + 1} and {index + 1} would both write {name!r}")
        kept += [item] if rivals.keys() <= {index} else []
    return kept


def _key(command: Command, items: list[Values], variables: Sequence[str]) -> Callable[[Values], str]:
    """An item's key names the command and its values, and counts the items before it that have the same."""
    # A variable that is only named may be a password, whose change is no reason to run again.
    settings = command.definition[:3], sorted(each for each in variables if "=" in each)
    digest = hashlib.blake2b(ascii(settings).encode(), digest_size=6).hexdigest()
    seen: collections.Counter[tuple[str, ...]] = collections.Counter()
    keys: dict[int, str] = {}
    for item in items:
        seen[item.texts] += 1
        keys[id(item)] = f"{digest} {seen[item.texts]} {shlex.join(item.texts)}"
    return lambda item: keys[id(item)]


@contextlib.contextmanager
def _connected(flags: Flags) -> Iterator[Client]:
    if (flags.address or flags.hosts) and flags.jobs is not None:
        raise ValueError("--jobs is for a run with no cluster. A cluster runs a command on each of its devices")
    variables: dict[str, Any] = {}
    for name, has_value, value in (each.partition("=") for each in flags.variables):
        if not has_value and name not in os.environ:
            raise ValueError(f"--variable names {name}, which is not set")
        variables[name] = value if has_value else os.environ[name]
    with contextlib.ExitStack() as stack:
        cluster: str | LocalCluster | SSHCluster
        if flags.hosts:
            cluster = stack.enter_context(SSHCluster(flags.hosts, device=flags.device))
        else:
            cluster = flags.address or stack.enter_context(LocalCluster(flags.jobs, device=flags.device))
        yield stack.enter_context(Client(cluster, insecure=flags.insecure, variables=variables, env=flags.env))


def _run(command: Command, items: list[Values], flags: Flags, options: dict[str, Any]) -> int:
    if not items:
        print("grainflow: there are no items, so nothing was run", file=sys.stderr)
        return 0
    if options["checkpoint"] is not None:
        options |= {"key": _key(command, items, flags.variables), "mended": True}  # the keys tell commands apart
    report = Report(command, items, is_tagged=flags.tag)
    with contextlib.closing(report), _connected(flags) as client:
        call: Any = client.imap if flags.keep_order else client.as_completed
        with contextlib.closing(call(command, items, errors="return", **options)) as stream:
            outcomes: Iterable[tuple[int, Any]] = enumerate(stream) if flags.keep_order else stream
            for index, outcome in outcomes:
                report.add(index, outcome)
                if flags.max_errors is not None and report.failure_count > flags.max_errors:
                    break
    return min(report.failure_count, _MOST_COUNTED)
