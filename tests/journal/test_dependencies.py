"""What a checkpoint notices beyond the edits of `test_one_edit.py`, and the valid runs that it must not refuse."""

import argparse
import contextlib
import decimal
import sys
import textwrap
import warnings

import numpy as np
import pytest
from projects import Project

import grainflow as gf
from grainflow.journal import sources
from scripts import run_script
from shipping.test_script_classes import HEADER, SOURCES


@pytest.fixture
def project(tmp_path, monkeypatch):
    yield (project := Project(tmp_path, monkeypatch))
    project.forget_modules()


@pytest.fixture
def run(client, project):
    """Maps the script's `f` over its `items`, with a new client each time."""

    def run(script, files=(), upload=None, names=(), variables=None, **options):
        project.write(dict(files))
        found = project.load(script, **dict(names))
        with gf.Client(client.cluster, variables=variables) as own:
            if upload:
                own.upload(upload)
            return own.map(found["f"], found.get("items", [0]), checkpoint=project.journal, **options)

    return run


def refused(what):
    return pytest.raises(gf.CheckpointError, match=f"What differs: {what}")


def test_a_file_that_is_edited_and_not_reloaded_is_another_function(client, project):
    project.write({"helper.py": "def f(x): return 1 // x"})
    f = project.load("from helper import f")["f"]
    with gf.Client(client.cluster) as own:
        own.map(f, [0, 1], errors="return", checkpoint=project.journal)
        project.write({"helper.py": "def f(x): return -1"})
        with refused(r"helper\.f\."):
            own.map(f, [0, 1], checkpoint=project.journal)
        assert own.map(f, [0, 1], checkpoint=project.journal, mended=True) == [-1, 1]
        assert own.map(f, [0, 1], checkpoint=project.journal) == [-1, 1]


@pytest.mark.parametrize("route", ["a list", "an iterator", "a later round"])
def test_modules_that_only_items_or_arguments_mention_count(client, project, route):
    def run(source):
        project.write({"helper.py": source})
        g, path = project.load("from helper import g")["g"], project.journal
        with gf.Client(client.cluster) as own:
            if route != "a later round":
                items = [int] * 40 + [g]
                return own.map(lambda g: g(), items if route == "a list" else iter(items), checkpoint=path)[-1]
            with own.job(lambda _, g: g(), [0], checkpoint=path) as job:
                return [job.run(each).results[0] for each in (int, g)][-1]

    assert run("def g(): return 1") == run("def g(): return 1\ndef unused(): pass") == 1
    with refused(r"helper\.g\."):
        run("def g(): return 2")


def test_a_captured_value_counts_anew_in_each_round(client, project):
    def run(factors):
        names = project.load("def g(): return factor")
        with client.job(lambda _, g: g(), [0], checkpoint=project.journal) as job:
            return [names.update(factor=factor) or job.run(names["g"]).results[0] for factor in factors]

    assert run([1, 2]) == [1, 2]
    with pytest.raises(gf.CheckpointError, match="round 1 with other arguments"):
        run([1, 3])


@pytest.mark.parametrize(
    "script",
    [
        "import math, cmath\nf = [math.sqrt, cmath.sqrt][k]",
        "deep = [k]\nfor _ in range(400): deep = [deep]\ndef f(_): return len(deep)",
        "a = []; b = [a]; a.append([a, b][k])\ndef f(_): return b[0][0] is b",
        "exec(['def g(a, b): return a', 'def g(b, a): return b'][k])\ndef f(_): return g(a=1, b=2)",
        "import types\nm = types.ModuleType('made'); m.k = k\ndef f(_): return m.k",
    ],
)
def test_small_differences_in_values_are_seen(run, script):
    assert run(script, names={"k": 0}) == run(script, names={"k": 0})
    with refused(""):
        run(script, names={"k": 1})


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_what_the_standard_library_makes_in_a_script_resumes(run, project, caplog, name):
    script = HEADER + textwrap.dedent(SOURCES[name]) + "\ndef f(x): return x and probe()"
    assert run(script) == run(script) == [0] and not caplog.messages


def test_what_never_reaches_the_grain_does_not_count(run):
    script = "def f(_): return range(3).start + options.gain"
    for start in 1, 2:
        assert run(script, names={"start": start, "options": argparse.Namespace(gain=5, workers=start)}) == [5]
    with refused("'options', which the function uses"):
        run(script, names={"options": argparse.Namespace(gain=6)})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the function uses a random generator")
def test_libraries_values_with_addresses_or_a_global_generator_resume(run):
    script = """
    import random, numpy
    from random import shuffle
    from scipy.spatial import KDTree
    from scipy.stats import norm

    random.seed(), numpy.random.seed()
    trees.append(tree := KDTree([[k + at] for at in range(99)]))
    def f(_): return shuffle([]), norm.cdf(0), tree.query([0])[0]
    """
    names = {"k": 1, "trees": []}  # the first tree is kept, so that the second has other addresses
    assert run(script, names=names) == run(script, names=names) == [(None, 0.5, 1)]
    with refused("'tree'"):
        run(script, names=names | {"k": 2})


def test_a_package_s_data_counts_and_its_other_modules_are_warned_of(run, caplog):
    source = "import pathlib\ndef f(_): return pathlib.Path(__file__).with_name('rate').read_text()"
    script = "from shop.prices import f"
    assert run(script, {"shop/prices.py": source, "shop/rate": "1", "shop/plots.py": ""}) == ["1"]
    for _ in range(2):
        assert run(script, {"shop/plots.py": "DPI = 1"}) == ["1"]
    (warning,) = caplog.messages
    assert "differ from its last run: the file shop/plots.py." in warning
    with refused("the file shop/rate"):
        run(script, {"shop/rate": "2"})


def test_all_of_a_large_package_counts_with_what_it_imports(run, monkeypatch):
    monkeypatch.setattr(sources, "_PARSED_BYTES", 10)
    files = {"big/a.py": "import small\ndef f(_): return small.K", "small.py": "K = 1"}
    assert run("from big.a import f", files) == run("from big.a import f") == [1]
    with refused(r"small\.K"):
        run("from big.a import f", {"small.py": "K = 2"})
    with refused(".*the file big/a.py"):
        run("from big.a import f", files | {"big/a.py": "def f(_): return 2"})


def test_the_client_s_copy_of_a_compiled_package_counts(run):
    script = "def f(x):\n if x: import native"
    run(script, {"native/__init__.py": "", "native/core.so": "1"})
    with refused("the file native/core.so"):
        run(script, {"native/core.so": "2"})


def test_uploads_count_but_for_output_and_journals(run, project, caplog):
    script = "def f(_): return open('data/kernel.cu').read()"
    project.write({"data/kernel.cu": "old"})
    project.journal = project.folder / "data" / "run.db"
    assert run(script, upload="data") == run(script, upload="data") == ["old"] and not caplog.messages
    for line in "12":
        with open("data/run.log", "a") as log:
            print(line, file=log, flush=True)
            assert run(script, {f"data/plot{line}.svg": ""}, upload="data") == ["old"]
        assert f"the upload data/run.log; the upload data/plot{line}.svg" in caplog.messages[-1]
    with refused("the upload data/kernel.cu"):
        run(script, {"data/kernel.cu": "new"}, upload="data")


def test_a_module_in_an_uploaded_project_counts_only_as_far_as_it_is_used(run, caplog):
    for dpi in 1, 2:
        assert run("from model import f", {"model.py": f"def f(_): return 1\nDPI = {dpi}"}, upload=".") == [1]
    assert not caplog.messages


def test_a_new_upload_counts_for_code_that_lists_files(run):
    script = "import os\ndef f(_): return os.listdir('data')"
    assert run(script, {"data/a": ""}, upload="data") == [["a"]]
    with refused("the list of uploaded files"):
        run(script, {"data/b": ""}, upload="data")


def test_what_cannot_be_fingerprinted_is_said(run, caplog):
    script = """
    class Fussy:
        def __reduce__(self):
            if sys._getframe(1).f_globals["__name__"].endswith("fingerprint"):
                raise RuntimeError("only for a pickler")
            return int, ()

    fussy = Fussy()
    def f(_): return fussy
    """
    assert run(script, names={"sys": sys}) == [0]
    (warning,) = caplog.messages
    assert "will not notice a change to a Fussy (only for a pickler)" in warning


def test_a_variable_that_the_code_reads_is_warned_of(run, monkeypatch, caplog):
    for value in "12":
        monkeypatch.setenv("GAIN", value)
        run("import os\ndef f(x): return x and os.environ['GAIN']")
    (warning,) = caplog.messages
    assert "differ from its last run: the variable GAIN." in warning


def test_sent_variables_count_but_credentials_may_change_and_are_not_stored(run, project, caplog):
    def variables(gain, secret):
        return {"GAIN": gain, "API_TOKEN": secret, "DB_PASSWORD": secret, "DB": f"postgres://me:{secret}@db/runs"}

    script = "import os\ndef f(_): return int(os.environ['GAIN'])"
    assert run(script, variables=variables("2", "hunter2")) == run(script, variables=variables("2", "hunter3")) == [2]
    (warning,) = caplog.messages
    assert "differ from its last run: the variable API_TOKEN." in warning
    stored = project.journal.read_bytes()
    assert b"hunter" not in stored and b"PASSWORD" not in stored
    for changed in variables("3", "hunter3"), variables(None, "hunter3"):
        with refused(r"the variable GAIN\."):
            run(script, variables=changed)


PARSER = """
import argparse, sys
parser = argparse.ArgumentParser()
parser.add_argument("--gain", type=int)
parser.add_argument("--workers")
"""


@pytest.mark.parametrize(
    ("rest", "after_workers", "after_gain"),
    [
        ("def f(_): return 1\ndef main(): print(parser.parse_args())", None, None),
        ("ARGS = parser.parse_args()\ndef f(_): return ARGS.gain", None, r"options\.ARGS\.gain\."),
        (
            "ARGS = parser.parse_args()\ndef f(_): return vars(ARGS)['gain']",
            "options.ARGS.workers",
            "options.ARGS.gain",
        ),
        ("def f(_): return parser.parse_args().gain", "sys.argv", "sys.argv"),
        ("def f(_): return int(sys.argv[2])", "sys.argv", "sys.argv"),
    ],
)
def test_the_command_line_counts_as_far_as_grains_read_it(run, monkeypatch, rest, after_workers, after_gain):
    for gain, workers, difference in ("1", "1", None), ("1", "8", after_workers), ("2", "1", after_gain):
        monkeypatch.setattr(sys, "argv", ["script.py", "--gain", gain, "--workers", workers])
        with refused(difference) if difference else contextlib.nullcontext():
            assert run("from options import f", {"options.py": PARSER + rest}) == [1]


def test_the_script_s_settings_count(run, caplog):
    script = "import decimal\ndef f(_): return str(1 / decimal.Decimal(3))"
    with decimal.localcontext(prec=2):
        assert run(script) == ["0.33"]
        with np.errstate(all="raise"), warnings.catch_warnings(action="ignore"):
            assert run(script) == ["0.33"]
    (warning,) = caplog.messages
    assert "differ from its last run: numpy.seterr." in warning
    with refused("decimal.setcontext"):
        run(script)


@pytest.mark.slow
def test_a_script_resumes_with_its_classes_sets_and_broadcast_values(tmp_path):
    source = """
    import dataclasses, os, time, grainflow as gf
    from grainflow.ledger.replay import ReplayLog

    ReplayLog.wants_snapshot = lambda _: True
    start = time.time()

    @dataclasses.dataclass
    class Settings:
        words: set
        convert: object = len

    class Node:
        def __init__(self, name):
            self.name, self.start = name, 0

        def __hash__(self):
            return hash(vars(self).get("name"))

    def kind(size):
        return dataclasses.make_dataclass("Shape", [("size", int, size)])

    Small, Large = kind(1), kind(2)
    nodes = [Node(name) for name in "abcdef"]
    for at, node in enumerate(nodes):
        node.near = {nodes[at - 1], nodes[at - 2], nodes[at - 4]}

    class Cell(gf.Grain):
        def init(self):
            self.kept, self.count = shared, nodes[0].start

        def result(self):
            self.count += 1
            return self.count, type(self.kept.value) is type(shared.value) is Settings, Small(), Large()

    with gf.LocalCluster(1) as cluster, gf.Client(cluster) as client:
        shared = client.broadcast(Settings({"its", "pickle", "differs", "in", "each", "process"}))
        with client.job(Cell, range(2), checkpoint=os.environ["JOURNAL"]) as job:
            for number in range(1, int(os.environ["PYTHONHASHSEED"]) + 1):
                done = job.run()
                assert done.results == [(number, True, Small(), Large())] * 2, done.results
                print(done.restored, end="")
            assert all(cell.kept is shared for cell in job.grains())
    """
    runs = [run_script(tmp_path, source, JOURNAL=str(tmp_path / "db"), PYTHONHASHSEED=seed) for seed in "235"]
    assert runs == ["00", "220", "22200"]
