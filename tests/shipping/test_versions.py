"""A module is edited while its script runs: workers run the script's version, or the script is told."""

import importlib
import os
import sys
import threading
import time

import pytest

import grainflow as gf
from clusters import eventually

EDITS = {
    "a function": "def step():\n    return {!r}\n",
    "a method": "class A:\n    @staticmethod\n    def get():\n        return {!r}\ndef step():\n    return A.get()\n",
    "a constant": "WORD = {!r}\ndef step():\n    return WORD\n",
    "a computed value": "WORDS = dict(a={!r})\ndef step():\n    return WORDS['a']\n",
}


@pytest.fixture
def fresh(client):
    with gf.Client(client.cluster) as fresh:
        yield fresh


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    times = iter(range(int(time.time()) - 1000, 1 << 40, 2))

    def save(word, source=EDITS["a function"]):
        (tmp_path / "edited.py").write_text(source.format(word))
        os.utime(tmp_path / "edited.py", (next(times),) * 2)  # Python's bytecode cache goes by whole seconds
        importlib.invalidate_caches()

    yield save
    sys.modules.pop("edited", None)


def step(_=None):
    import edited

    return edited.step()


@pytest.mark.parametrize("was_sent", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", EDITS)
def test_a_job_warns_once_of_an_edit_that_the_script_has_not_loaded(fresh, save, caplog, kind, was_sent):
    save("old", EDITS[kind])
    module = importlib.import_module("edited")
    if was_sent:
        assert fresh.map(step, [0]) == ["old"] and not caplog.messages
    save("new", EDITS[kind])
    assert fresh.map(step, [0]) == fresh.map(step, [0]) == ["new"]
    (warning,) = caplog.messages
    assert "edited.py has been edited since" in warning and "importlib.reload(edited)" in warning
    save("newer", EDITS[kind])
    importlib.reload(module)
    assert fresh.map(step, [0]) == ["newer"] and len(caplog.messages) == 1


def test_an_edited_function_is_seen_without_bytecode_files(fresh, save, caplog, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    save("old")
    importlib.import_module("edited")
    save("new")
    fresh.map(step, [0])
    assert "has been edited since" in caplog.text


def test_comments_and_modules_that_the_script_never_loaded_are_not_warned_of(fresh, save, caplog):
    for word in "old", "new":
        save(word, EDITS["a method"])
        assert fresh.map(step, [0]) == [word]
    importlib.import_module("edited")
    save("new", "# A remark.\n\n" + EDITS["a method"])
    assert fresh.map(step, [0]) == ["new"]
    assert not caplog.messages


def reload(module, _):
    importlib.reload(module)


def import_afresh(*_):
    del sys.modules["edited"]
    importlib.import_module("edited")


def patch_in_place(module, source):
    """As IPython's autoreload does."""
    names = {}
    exec(compile(source, module.__file__, "exec"), names)
    module.step.__code__ = names["step"].__code__


@pytest.mark.parametrize("load", [reload, import_afresh, patch_in_place])
def test_an_executor_changes_version_only_when_the_script_reloads(fresh, save, caplog, load):
    save("old")
    module = importlib.import_module("edited")
    with fresh.executor() as executor:
        assert executor.submit(step).result() == "old"
        save("new")
        assert [executor.submit(step).result() for _ in range(3)] == ["old"] * 3
        load(module, EDITS["a function"].format("new"))
        assert executor.submit(step).result() == "new"
    assert not caplog.messages


def test_an_executor_keeps_its_version_from_job_to_job_and_beside_other_calls(fresh, save, monkeypatch):
    monkeypatch.setattr("grainflow.futures.call_queue._LINGER_S", 0)
    save("old")
    with fresh.executor() as executor:
        assert executor.submit(step).result() == "old"
        eventually(lambda: "grainflow-executor" not in [thread.name for thread in threading.enumerate()])
        save("new")
        assert fresh.map(step, range(9)) == ["new"] * 9
        assert executor.submit(step).result() == "old"
    with fresh.executor() as executor:
        assert executor.submit(step).result() == "new"


@pytest.mark.slow
def test_one_dask_computation_runs_one_version(fresh, save):
    import dask
    from dask.callbacks import Callback

    save("old")
    importlib.import_module("edited")
    chain = []
    for _ in range(4):
        chain = dask.delayed(lambda trail: [*trail, step()])(chain)
    with fresh.executor() as executor, Callback(posttask=lambda *_: save("new")):
        assert chain.compute(scheduler=executor) == ["old"] * 4
