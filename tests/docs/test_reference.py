"""The manual names all of the public interface, nothing else, and with the real signatures and defaults."""

import ast
import functools
import inspect
import re

import pytest

import grainflow as gf
from grainflow.calls.prepare import prepare
from grainflow.cli.main import main
from manual import PAGES, ROOT, code_spans, prose, section

API = ROOT / "docs" / "api.md"
ELSEWHERE = dict.fromkeys(["comm", "request"], ROOT / "docs" / "comm.md")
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
FOR_GRAINFLOW_ITSELF = {"device.generator", "shared.digest", "shared.nbytes", "shared.payload"}
MENTION = re.compile(rf"(?<![\w./-])({'|'.join(OWNERS)})\.(?!(?:py|md|yaml)\b)(\w+)")
VARIABLE = re.compile(r"GRAINFLOW_[A-Z_]+")


@functools.cache
def public_names(owner):
    if owner is gf:
        return set(gf.__all__)
    assigned = re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(owner))
    names = {*dir(owner), *getattr(owner, "__annotations__", ()), *assigned}
    return {name for name in names if not name.startswith("_")}


def parameters(function):
    """As the manual writes them: with no `self` and no annotations."""
    listed = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([each for each in listed if each.name != "self"]))
    return text.replace("Ellipsis", "...").replace("'", '"')


def defined(text):
    """The code spans in the first cell of each table row."""
    return code_spans(" ".join(re.findall(r"^\| ([^|]*)\|", text, re.MULTILINE)))


@pytest.mark.parametrize("variable", OWNERS)
def test_the_reference_has_every_public_name_with_its_signature(variable):
    text = prose(ELSEWHERE.get(variable, API)).replace("gf.Request.", "request.")
    text = text.replace("=ANY_SOURCE", f"={gf.ANY_SOURCE}").replace("=ANY_TAG", f"={gf.ANY_TAG}")
    owner, spans, missing = OWNERS[variable], code_spans(text), []
    for name in public_names(owner):
        member, full = getattr(owner, name, None), f"{variable}.{name}"
        if inspect.isfunction(member) or member in (gf.Client, gf.LocalCluster, gf.Needs):
            entry = full + parameters(member)
        else:
            entry = full
        if entry not in spans and full not in FOR_GRAINFLOW_ITSELF:
            missing.append(entry)
    assert missing == []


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
        return {name: parameters(function) for name, function in inspect.getmembers(owner, inspect.isfunction)}

    wanted = {name: text for name, text in methods(blocking).items() if name == "__init__" or name[0] != "_"}
    assert wanted.items() <= methods(awaited).items()


def test_the_reference_has_every_option_with_its_default():
    table = section(API, "Options")
    assert sorted(defined(table)) == sorted(gf.Options.__annotations__)

    def effect(**options):
        return prepare("whole", abs, [1], None, {"seed": 1, "needs": gf.Needs(), **options}).spec

    literals = dict(re.findall(r"^\| `(\w+)` \| `([^`]*)` \|", table, re.MULTILINE))
    assert "retries" in literals and effect(retries=1) != effect()
    for name, default in literals.items():
        assert effect(**{name: ast.literal_eval(default)}) == effect(), name


def test_the_page_on_gangs_has_their_options():
    assert sorted(defined(section(ROOT / "docs" / "gangs.md", "Options"))) == sorted(gf.GangOptions.__annotations__)


@pytest.mark.parametrize("record", [gf.WorkerRecord, gf.JobRecord])
def test_every_field_of_a_record_is_explained(record):
    spans = code_spans(section(ROOT / "docs" / "monitoring.md", "Status and top"))
    assert set(record.__struct_fields__) - set(spans) == set()


def flags(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}


@pytest.mark.parametrize("name", main.commands)
def test_every_command_is_listed_with_its_flags(name):
    text = section(ROOT / "docs" / "commands.md", f"`grainflow {name}")
    real = flags(main.commands[name])
    assert real - {"--insecure"} <= set(re.findall(r"--[\w-]+", text))
    assert {span.split()[0] for span in defined(text)} <= real


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_name_command_and_flag_in_the_prose_exists(page):
    for span in code_spans(prose(page)):
        for variable, name in MENTION.findall(span):
            assert name in public_names(OWNERS[variable]), span
        if command := re.search(r"(?<![\w/-])grainflow ([a-z]+)(.*)", span.replace("import grainflow", "")):
            assert set(re.findall(r"--[\w-]+", command[2])) <= flags(main.commands[command[1]]), span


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
