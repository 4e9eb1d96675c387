"""The reference is that of today's docstrings, and the manual names nothing that does not exist."""

import functools
import inspect
import re
import sys

import click
import pytest

import grainflow as gf
from grainflow.cli.main import main
from manual import PAGES, ROOT, code_spans, prose, section

sys.path.append(str(ROOT / "docs"))

import reference

# The variables by which the manual calls an instance of each class.
OWNERS = {
    "gf": gf,
    "client": gf.Client,
    "cluster": gf.LocalCluster,
    "job": gf.Job,
    "handle": gf.RoundHandle,
    "round": gf.Round,
    "grain": gf.Grain,
    "device": gf.Device,
    "buffer": gf.Buffer,
    "shared": gf.Broadcast,
    "file": gf.File,
    "flow": gf.Flow,
    "executor": gf.Executor,
    "comm": gf.Comm,
    "request": gf.Request,
}
# Plain data that their names explain, and a gang's options that `Options` explains. The reference only lists these.
NEED_NO_DOCSTRING = {
    "gf": "ANY_SOURCE ANY_TAG PROC_NULL __version__",
    "Buffer": "shape dtype nbytes",
    "Comm": "rank size",
    "GangOptions": " ".join(gf.Options.__annotations__),
    "Grain": "item index",
    "JobRecord": "id name round",
    "LocalCluster": "address",
    "Needs": "gpu",
    "SSHCluster": "hosts",
    "WorkerRecord": "name host pid uuid memory python numpy busy_seconds compute_capability labels memory_used "
    "memory_total power_limit",
}
MENTION = re.compile(rf"(?<![\w./-])({'|'.join(OWNERS)})\.(?!(?:py|md|yaml)\b)(\w+)")
VARIABLE = re.compile(r"GRAINFLOW_[A-Z_]+")


@functools.cache
def public_names(owner):
    if owner is gf:
        return set(gf.__all__)
    assigned = re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(owner))
    names = {*dir(owner), *getattr(owner, "__annotations__", ()), *assigned}
    return {name for name in names if not name.startswith("_")}


def test_the_reference_is_not_stale():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run: uv run python docs/reference.py"


def test_every_public_name_has_a_docstring():
    missing = {f"gf.{name}" for name in gf.__all__ if not reference.exported(name).doc}
    missing |= {member.name for name in gf.__all__ for member in reference.members(name) if not member.doc}
    assert (
        missing - {f"{owner}.{name}" for owner, names in NEED_NO_DOCSTRING.items() for name in names.split()} == set()
    )


@pytest.mark.parametrize("variable", OWNERS)
def test_the_reference_leaves_no_public_name_out(variable):
    listed = {name for owner, name in MENTION.findall(" ".join(code_spans(reference.page()))) if owner == variable}
    listed |= {name.partition(".")[2] for name in reference.FOR_GRAINFLOW_ITSELF} | {"map"}  # `Executor` inherits `map`
    assert public_names(OWNERS[variable]) - listed == set()


def test_a_new_name_reaches_the_reference(monkeypatch):
    def novelty(size, *, unit="s"):
        """Does something new."""

    monkeypatch.setattr(gf, "novelty", novelty, raising=False)
    monkeypatch.setattr(gf, "__all__", [*gf.__all__, "novelty"])
    assert '- `gf.novelty(size, *, unit="s")`: Does something new.' in reference.page()


@pytest.mark.parametrize(
    ("blocking", "awaited"),
    [
        (gf.Client, gf.AsyncClient),
        (gf.Job, gf.AsyncJob),
        (gf.RoundHandle, gf.AsyncRoundHandle),
        (gf.Flow, gf.AsyncFlow),
    ],
)
def test_the_async_classes_have_the_same_methods(blocking, awaited):
    def methods(owner):
        return {name: reference.parameters(each) for name, each in inspect.getmembers(owner, inspect.isfunction)}

    wanted = {name: text for name, text in methods(blocking).items() if name == "__init__" or name[0] != "_"}
    assert wanted.items() <= methods(awaited).items()


def flags(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}


@pytest.mark.parametrize("name", main.commands)
def test_every_command_is_in_the_manual_and_its_help_explains_each_flag(name):
    assert any(f"grainflow {name}" in page.read_text() for page in PAGES)
    assert [each.name for each in main.commands[name].params if isinstance(each, click.Option) and not each.help] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_name_command_and_flag_in_the_prose_exists(page):
    for span in code_spans(prose(page)):
        for variable, name in MENTION.findall(span):
            assert name in public_names(OWNERS[variable]), span
        if command := re.search(r"(?<![\w/-])grainflow ([a-z]+)(.*)", span.replace("import grainflow", "")):
            assert set(re.findall(r"--[\w-]+", command[2])) <= {"--help", *flags(main.commands[command[1]])}, span


def test_every_variable_is_read_by_something():
    known = {parameter.envvar for command in main.commands.values() for parameter in command.params}
    sources = [
        path for folder in ("client", "broker", "gpuworker", "protocol") for path in (ROOT / folder).rglob("*.py")
    ]
    for path in [*sources, *(ROOT / "compose").glob("*.*")]:
        known.update(VARIABLE.findall(path.read_text()))
    assert {name for page in PAGES for name in VARIABLE.findall(page.read_text())} - known == set()


def test_the_guide_lists_every_example():
    listed = re.findall(r"\(\.\./examples/(\S+)\)", section(ROOT / "docs" / "guide.md", "Examples"))
    assert sorted(listed) == sorted(path.name for path in (ROOT / "examples").glob("*.py"))
