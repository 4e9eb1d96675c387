"""What would hang, or quietly differ from a plain loop, is refused or warned of."""

import importlib
import io
import os
import sys
import textwrap

import pytest

import grainflow as gf


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes the user's module `knobs.config`, and imports it if it has not been."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "knobs").mkdir()

    def load(source):
        (tmp_path / "knobs" / "config.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return importlib.import_module("knobs.config")

    yield load
    del sys.modules["knobs"], sys.modules["knobs.config"]


@pytest.fixture
def fresh(client):
    with gf.Client(client.cluster) as fresh:
        yield fresh


def test_a_value_that_the_script_sets_on_its_module_is_warned_of_once(fresh, load, caplog):
    config = load("RATE = 1  # per second\nPATH: str | None = None\nSHAPE = (1, 2)\n")
    config.RATE = 5
    assert fresh.map(lambda _: config.RATE, [0]) == [1]
    (warning,) = caplog.messages
    assert "knobs.config.RATE is 5 here" in warning and "where it is 1" in warning
    config.PATH = ["data"]
    for _ in range(2):
        fresh.map(lambda _: config.RATE, [0])
    assert ["knobs.config.PATH is ['data'] here" in message for message in caplog.messages] == [False, True]


@pytest.mark.parametrize(
    "rest",
    [
        "RATE += 1",
        "if True: RATE = 2",
        "def load():\n global RATE\n RATE = 2\nload()",
        "globals().update(RATE=2)",
        "from os import sep as RATE",
        "def RATE(): pass",
        '"""\nRATE = 2\n"""',
    ],
)
def test_a_value_that_the_module_changes_itself_is_not_warned_of(fresh, load, caplog, rest):
    config = load(f"RATE = 1\n{rest}\n")
    fresh.map(lambda _: config.__name__, [0])
    assert not caplog.messages


def test_an_edit_is_not_taken_for_an_assignment(fresh, load, caplog):
    for rate in (1, 2):
        config = load(f"RATE = {rate}")
        assert fresh.map(lambda _, config=config: config.RATE, [0]) == [rate]
    (warning,) = caplog.messages
    assert "config.py has been edited since this script imported it" in warning


def test_a_grain_cannot_start_a_job(client):
    def nested(address):
        with gf.Client(address) as inner:
            return inner.map(abs, [1])

    with pytest.raises(gf.GrainflowError, match="cannot start a job"):
        client.map(nested, [client.address] * 2)


def test_a_job_can_be_cancelled_by_itself(client):
    with client.job(abs, [1]) as job:
        job.run()
        assert client.cancel(job).id == job.id
        with pytest.raises(gf.Cancelled):
            job.run()


@pytest.mark.parametrize("option", [{"checkpoint": os.devnull}, {"vectorize": 2}, {"speculate": True}])
def test_on_each_worker_refuses_options_that_need_items(client, option):
    with pytest.raises(TypeError, match=f"has no option {next(iter(option))!r}"):
        client.on_each_worker(os.getpid, **option)


def test_a_checkpoint_looks_inside_a_library_s_closure(client, tmp_path):
    def scaler(factor):
        def scale(item):
            return item * factor

        scale.__module__ = "textwrap"  # as if the standard library had made it
        return scale

    client.map(scaler(2), [1], checkpoint=tmp_path / "journal")
    assert client.map(scaler(2), [1], checkpoint=tmp_path / "journal") == [2]
    with pytest.raises(gf.CheckpointError, match="another function"):
        client.map(scaler(3), [1], checkpoint=tmp_path / "journal")


def test_a_job_that_replaces_standard_output_does_not_silence_the_next(client, capsys):
    client.on_each_worker(lambda: setattr(sys, "stdout", io.StringIO()))
    client.map(print, ["heard"])
    assert "heard" in capsys.readouterr().out
