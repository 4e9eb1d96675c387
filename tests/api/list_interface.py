"""Lists grainflow's public interface, using only public names and a real cluster.

To write released_interface.json, run it in an environment that has grainflow 0.1.0, never the code under test:

    PYTHONPATH=tests/support RELEASE/.venv/bin/python tests/api/list_interface.py

A listing maps each subject to its facts. An addition only adds subjects and facts, so one listing can be checked
against another. The exception is a fact that starts with "requires", which an addition must not bring.
"""

import contextlib
import dataclasses
import importlib.metadata
import inspect
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import click
import joblib
from prometheus_client.parser import text_string_to_metric_families

import grainflow as gf
from clusters import COMMAND, TOKEN, TcpCluster
from web import fetch, http_port

RELEASED = Path(__file__).with_name("released_interface.json")
REQUIRES = "requires "

# Users get instances of the other classes from calls, so those constructors are not public.
CONSTRUCTED_BY_USERS = {"AsyncClient", "Client", "Grain", "JsonFormatter", "LocalCluster", "Needs"}
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__await__", "__aiter__", "__anext__"}


def python_names():
    for name in gf.__all__:
        value, subject = getattr(gf, name), f"gf.{name}"
        if isinstance(value, type) and hasattr(value, "__required_keys__"):
            keys = [f"key {key}" for key in value.__annotations__]
            yield subject, keys + [REQUIRES + key for key in value.__required_keys__]
        elif isinstance(value, type):
            yield from _class(subject, value)
        elif callable(value):
            yield subject, _function(value)
        else:
            yield subject, [type(value).__name__]


def _class(subject, cls):
    facts = ["class", *(f"is a {name}" for name in map(_public_name, cls.__mro__[1:]) if name)]
    facts += [f"field {at} is {name}" for at, name in enumerate(getattr(cls, "_fields", ()))]
    facts += [f"has {name}" for name in PROTOCOLS if hasattr(cls, name)]
    facts += ["is a dataclass"] * dataclasses.is_dataclass(cls)
    yield subject, facts
    if cls.__name__ in CONSTRUCTED_BY_USERS:
        yield f"{subject}()", _function(cls)
    for name in _members(cls):
        member = inspect.getattr_static(cls, name, None)
        if isinstance(member, staticmethod | classmethod):
            yield f"{subject}.{name}", ["needs no instance", *_function(getattr(cls, name))]
        elif inspect.isfunction(member):
            yield f"{subject}.{name}", _function(member, is_method=True)
        else:
            yield f"{subject}.{name}", ["attribute"]


def _public_name(base):
    if base.__name__ in gf.__all__ and getattr(gf, base.__name__) is base:
        return f"gf.{base.__name__}"
    module = base.__module__.partition("._")[0]
    if module.startswith("grainflow") or module == "abc" or base is object or base.__name__.startswith("_"):
        return None
    return f"{module}.{base.__name__}".removeprefix("builtins.")


def _members(cls):
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith(("grainflow", "concurrent")):
            names.update(vars(base), inspect.get_annotations(base))
            # An attribute that only `__init__` sets shows nowhere on the class.
            with contextlib.suppress(OSError, TypeError):
                names.update(re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(base.__init__)))
    return {name for name in names if not name.startswith("_")}


def _function(function, is_method=False):
    facts = ["awaited" if inspect.iscoroutinefunction(function) else "called"]
    for at, each in enumerate(list(inspect.signature(function).parameters.values())[is_method:]):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts.append("*args" if each.kind is each.VAR_POSITIONAL else "**kwargs")
            continue
        if each.kind is not each.KEYWORD_ONLY:
            facts.append(f"{each.name} at {at}")
        if each.kind is not each.POSITIONAL_ONLY:
            facts.append(f"{each.name} by name")
        if each.default is each.empty:
            facts.append(REQUIRES + each.name)
    return facts


def commands():
    for script in importlib.metadata.distribution("grainflow").entry_points.select(group="console_scripts"):
        yield from _command(script.name, script.load(), None)


def _command(subject, command, parent):
    context = click.Context(command, parent, **command.context_settings)
    parameters = command.get_params(context)
    arguments = [each for each in parameters if isinstance(each, click.Argument)]
    yield subject, ["command", *(REQUIRES + _spellings(each)[0] for each in parameters if each.required)]
    for each in parameters:
        if each in arguments:
            facts = [f"argument at {arguments.index(each)}"]
        else:
            facts = ["switch" if each.is_flag else "takes a value", *["may be repeated"] * each.multiple]
        facts += [f"may be {choice}" for choice in getattr(each.type, "choices", ())]
        variables = [each.envvar] if isinstance(each.envvar, str) else each.envvar or []
        facts += [f"set by {variable}" for variable in variables]
        for spelling in _spellings(each):
            yield f"{subject} {spelling}", facts
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{subject} {name}", inner, context)


def _spellings(parameter):
    return [parameter.name.upper()] if isinstance(parameter, click.Argument) else parameter.opts


def packaging():
    yield "extras", importlib.metadata.metadata("grainflow").get_all("Provides-Extra")
    with contextlib.suppress(ValueError), joblib.parallel_config(backend="grainflow"):
        yield "joblib", ["has the back end grainflow"]


def options(cluster, client):
    """Each call is made with each option, since a call may refuse one that its type lists."""

    def run_job(**given):
        with client.job(list.copy, [[1]], **given) as job:
            job.run()

    def submit(**given):
        with client.executor(**given) as executor:
            executor.submit(abs, 1).result()

    # `copy` serves both for an item and, under `vectorize`, for a list of them.
    calls = {
        "map": lambda **given: client.map(list.copy, [[1]], **given),
        "imap": lambda **given: list(client.imap(list.copy, [[1]], **given)),
        "as_completed": lambda **given: list(client.as_completed(list.copy, [[1]], **given)),
        "map_reduce": lambda **given: client.map_reduce(list.copy, [[1]], gf.add, **given),
        "job": run_job,
        "flow": lambda **given: client.flow([1], **given).to_list(),
        "executor": submit,
        "on_each_worker": lambda **given: client.on_each_worker(int, **given),
        "gang": lambda **given: client.gang(repr, 1, **given),
    }
    for name, call in calls.items():
        accepted = []
        for fact, given in _option_samples(cluster.folder / name).items():
            with contextlib.suppress(TypeError, ValueError):
                call(**given)
                accepted.append(fact)
        yield f"options of client.{name}", accepted


def _option_samples(path):
    values = {
        "name": "sample",
        "seed": 1,
        "setup": repr,
        "lanes": 1,
        "reproducible": False,
        "progress": False,
        "retries": 1,
        "timeout": 60,
        "wait": 60,
        "speculate": True,
        "checkpoint": path.with_suffix(".db"),
        "vectorize": 2,
        "needs": gf.Needs(),
        "weight": 2,
        "limit": 1,
        "exclusive": True,
        "oversubscribe": True,
    }
    choices = {"errors": ("raise", "return"), "route": ("staged", "relay")}
    return {
        **{name: {name: value} for name, value in values.items()},
        **{f"{name}={value}": {name: value} for name in choices for value in choices[name]},
        "max_errors": {"errors": "return", "max_errors": 1},
        "mended": {"checkpoint": path.with_suffix(".mended"), "mended": True},
    }


def variables(cluster, client):
    """A variable that has no flag is read if a bad value for it brings an error that names it, or that value."""
    bad = "not a value!"
    readers = {
        "GRAINFLOW_ADDRESS": gf.Client,
        "GRAINFLOW_INSECURE": lambda: gf.Client(cluster.address, token=TOKEN),
        "GRAINFLOW_TOKEN": lambda: gf.Client(cluster.address, connect_timeout=1),
        "GRAINFLOW_TOKEN_FILE": lambda: gf.Client(cluster.address, connect_timeout=1),
        "GRAINFLOW_DEVICE": lambda: gf.LocalCluster(1),
        "GRAINFLOW_LOG_LEVEL": lambda: gf.LocalCluster(1, device="cpu"),
        "GRAINFLOW_LOG_FORMAT": lambda: gf.LocalCluster(1, device="cpu"),
        "GRAINFLOW_SWAP": _use_a_buffer,
    }
    read = []
    for name, reader in readers.items():
        try:
            with mock.patch.dict(os.environ, {name: bad}), reader():
                pass
        except (gf.GrainflowError, ValueError) as error:
            read += [name] * (name in str(error) or bad in str(error))
    yield "variables that the library reads", read


@contextlib.contextmanager
def _use_a_buffer():
    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster) as client:
        yield client.on_each_worker(lambda: gf.device().buffer(gf.device().xp.zeros(1)).nbytes)


def monitoring(cluster, client):
    port = http_port(cluster.broker)
    with client.job(abs, [1]) as job:
        job.run()
        command = [*COMMAND, "status", "--json", cluster.address]
        status = json.loads(subprocess.check_output(command, env=cluster.environment))
        metrics = fetch(port, "/metrics").text
    for name, records in status.items():
        yield f"status --json: {name}", list(records[0]) if isinstance(records, list) and records else []
    for family in text_string_to_metric_families(metrics):
        samples = [f"sample {sample.name}" for sample in family.samples]
        labels = [f"label {label}" for sample in family.samples for label in sample.labels]
        yield f"metric {family.name}", [family.type, *samples, *labels]
    paths = ["/", "/healthz", "/metrics", "/state"]
    for path in paths:
        answer = fetch(port, path)
        yield f"GET {path}", [f"status {answer.status}", answer.headers.get_content_type()]
        linked = re.findall(r'(?:src=|href=|from )"(?:\./)?([\w.]+)"', answer.text)
        paths += {f"/{name}" for name in linked} - set(paths)


def listing(folder):
    pairs = [*python_names(), *commands(), *packaging()]
    with TcpCluster(folder) as cluster:
        cluster.start_broker("--http", "0")
        cluster.start_worker("worker", "--gang-listen", "off")
        client = cluster.client()
        client.wait_for_workers(1, timeout=60)
        for part in (options, variables, monitoring):
            pairs += part(cluster, client)
    return {subject: sorted(set(facts)) for subject, facts in sorted(pairs)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lines = [f" {json.dumps(subject)}: {json.dumps(facts)}" for subject, facts in listing(Path(folder)).items()]
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
