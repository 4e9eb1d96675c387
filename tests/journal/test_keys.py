"""With `key=`, a checkpoint runs only the items that are new or have changed."""

import asyncio
import dataclasses
import functools
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import grainflow as gf
from file_clusters import ODD_NAMES, tree_of, write

KEYED = {"checkpoint": "run.db", "key": str}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    return folder


class Log:
    """Grains note here that they have run."""

    def __init__(self, folder):
        self.path = str(folder / "ran")

    def note(self, what):
        with open(self.path, "a") as file:
            file.write(f"{what!a}\n")

    def take(self):
        with open(self.path, "a+") as file:
            file.seek(0)
            ran = sorted(map(eval, file))
            file.truncate(0)
        return ran


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


def drawing(log):
    def draw(item, scale=1):
        log.note(item)
        return gf.rng().random(10_000 if item % 3 else 1, "float32") * scale  # the larger travel as parts of their own

    return draw


def shouting(log):
    def shout(note):
        log.note(note.name)
        gf.output(note.name).write_text(note.read_text().upper())
        return note.read_text()

    return shout


def run_rounds(client, grain, items, reduce=None, **options):
    with client.job(grain, items, reduce, **options) as job:
        rounds = [job.run(scale) for scale in (1, 2)]
    return [each.value for each in rounds] if reduce else rounds[0].results + rounds[1].results


def run_async(client, grain, items, **options):
    async def main():
        async with gf.AsyncClient(client.cluster) as other:
            return await other.map(grain, items, **options)

    return asyncio.run(main())


CALLS = {
    "map": gf.Client.map,
    "imap": lambda client, grain, items, **options: list(client.imap(grain, iter(items), **options)),
    "as_completed": lambda client, *given, **options: [
        result for _, result in sorted(client.as_completed(*given, **options), key=lambda pair: pair[0])
    ],
    "map_reduce": lambda client, *given, **options: [client.map_reduce(*given, np.add, np.float32(1), **options)],
    "flow": lambda client, grain, items, **options: [client.flow(items, **options).map(grain).map(np.sum).mean()],
    "rounds": run_rounds,
    "reducing rounds": functools.partial(run_rounds, reduce=np.add),
    "async": run_async,
}


@pytest.mark.parametrize("kind", CALLS)
def test_a_changed_list_runs_only_what_is_new_and_gives_an_unbroken_run_s_answer(client, log, kind):
    call, draw, items = CALLS[kind], drawing(log), [*range(34, 4, -1), 1]
    call(client, draw, range(30), seed=5, **KEYED)
    log.take()
    resumed = call(client, draw, items, **KEYED)
    assert log.take() == sorted([30, 31, 32, 33, 34] * (1 + ("rounds" in kind)))
    call(client, draw, range(35), **KEYED)
    assert log.take() == []
    unbroken = call(client, draw, items, seed=5, key=str)
    assert [each.tobytes() for each in resumed] == [each.tobytes() for each in unbroken]


def test_a_changed_item_and_a_failed_one_run_again(client, log):
    @dataclasses.dataclass
    class Trial:
        name: str
        rate: int

    def run(trial):
        log.note(trial.name)
        return trial, 6 // trial.rate

    options = {"checkpoint": "run.db", "key": lambda trial: trial.name, "errors": "return"}
    client.map(run, [Trial("a", 1), Trial("b", 2), Trial("c", 0)], **options)
    log.take()
    failed, *results = client.map(run, [Trial("c", 0), Trial("b", 3), Trial("a", 1)], **options)
    assert (type(failed), results) == (ZeroDivisionError, [(Trial("b", 3), 2), (Trial("a", 1), 6)])
    assert log.take() == ["b", "c"]
    assert gf.read_checkpoint("run.db") == {"a": results[1], "b": results[0]}


def test_another_call_is_refused(client):
    client.map(abs, [-1], seed=1, **KEYED)
    client.map(abs, [-1], checkpoint="plain.db")
    with client.job(pow, [2], checkpoint="job.db", key=str) as job:
        job.run(2)
    before = Path("run.db").read_bytes()
    with pytest.raises(gf.CheckpointError, match="is of a map with key=, and this is a map"):
        client.map(abs, [-1], checkpoint="run.db")
    with pytest.raises(gf.CheckpointError, match="is of a map, and this is a map with key="):
        client.map(abs, [-1], checkpoint="plain.db", key=str)
    with pytest.raises(gf.CheckpointError, match="another seed"):
        client.map(abs, [-1], seed=2, **KEYED)
    with pytest.raises(gf.CheckpointError, match="another function"):
        client.map(float, [-1], **KEYED)
    with (
        client.job(pow, [3], checkpoint="job.db", key=str) as job,
        pytest.raises(gf.CheckpointError, match="other arg"),
    ):
        job.run(3)
    assert Path("run.db").read_bytes() == before
    assert client.map(float, [-2, -1], mended=True, **KEYED) == [-2.0, 1]


@pytest.mark.parametrize("either", ["embedded", pytest.param("far", marks=pytest.mark.slow)], indirect=True)
def test_a_file_counts_by_its_name_and_content(either, log, folder, monkeypatch):
    monkeypatch.chdir(folder)
    write(dict.fromkeys(["same", "touched", "edited", "grown", "lost output", *ODD_NAMES], "one"), "in")

    def run():
        files = [gf.File(path) for path in Path("in").iterdir()]
        results = either.map(shouting(log), files, outputs="out", **KEYED)
        assert results == [file.read_text() for file in files]
        assert tree_of("out") == {name: text.upper() for name, text in tree_of("in").items()}
        return log.take()

    assert len(run()) == 5 + len(ODD_NAMES)
    earlier = os.stat("in/edited")
    write({"touched": "one", "edited": "two", "grown": "three", "new": "four"}, "in")
    os.utime("in/edited", ns=(earlier.st_atime_ns, earlier.st_mtime_ns))
    os.unlink("out/lost output")
    assert run() == ["edited", "grown", "lost output", "new"]
    monkeypatch.chdir(shutil.copytree(folder, folder.with_name("copied")))
    shutil.rmtree(folder)
    assert run() == []


def test_files_count_inside_an_item_and_inside_a_folder(client, log):
    write({"a/x": "1", "b/x": "2", "c/x": "3"})

    def read(item):
        log.note(item["name"])
        return tree_of(item["data"][0]), item["data"][0]

    def run():
        items = [{"name": name, "data": [gf.File(name)]} for name in "abc"]
        results = client.map(read, items, checkpoint="run.db", key=lambda item: item["name"])
        assert results == [(tree_of(name), gf.File(name)) for name in "abc"]
        return log.take()

    run()
    write({"a/x": "4", "b/y": ""})
    assert run() == ["a", "b"]


def test_a_resumed_run_reads_no_file_whose_stamp_is_the_same(client, log, monkeypatch):
    write({"a": "1", "b": "2"}, "in")
    client.map(shouting(log), gf.files("in"), outputs="out", **KEYED)
    write({"a": "1"}, "in")
    client.map(shouting(log), gf.files("in"), outputs="out", **KEYED)
    monkeypatch.setattr("grainflow.shipping.inputs.list_content", read := [].append)
    assert client.map(shouting(log), gf.files("in"), outputs="out", **KEYED) == ["1", "2"]
    assert (read.__self__, log.take()) == ([], ["a", "b"])


@pytest.mark.slow
def test_a_huge_file_holds_up_neither_results_nor_the_end(client, log, monkeypatch):
    monkeypatch.setattr("grainflow.journal.checkpoint._LAST_DIGESTS_S", 0.1)
    write({"huge": ""}, "in")
    os.truncate("in/huge", 1 << 40)  # it is sparse, and hashing it would outlast the test's time limit

    def measure(file):
        log.note(file.name)
        return os.path.getsize(file)

    for _ in range(2):
        assert client.map(measure, gf.files("in"), **KEYED) == [1 << 40]
    assert log.take() == ["huge"]


def test_a_file_that_changed_while_its_grain_ran_runs_again(client):
    write({"a": "old"}, "in")

    def read_and_change(file):
        text = file.read_text()
        Path(file.origin).write_text("new")
        return text

    assert client.map(read_and_change, gf.files("in"), **KEYED) == ["old"]
    assert client.map(read_and_change, gf.files("in"), **KEYED) == ["new"]


def test_a_resumed_grain_keeps_its_outputs_until_it_leaves_the_list(client, log):
    write({"a/x": "first", "b/x": "second"})
    run = functools.partial(client.map, shouting(log), outputs="out", **KEYED)
    first, second = gf.File("a/x"), gf.File("b/x")
    run([first])
    with pytest.raises(FileExistsError, match="grains 1 and 0 both claim the output 'x'"):
        run([second, first])
    assert tree_of("out") == {"x": "FIRST"}
    run([second])
    assert gf.read_checkpoint("run.db") == {"b/x": "second"}
    run([first])
    assert tree_of("out") == {"x": "FIRST"}


def test_a_round_that_runs_again_is_followed_by_those_that_wrote_over_its_output(client):
    def save(name, scale):
        gf.output(name).write_text(str(scale))

    run_rounds(client, save, ["a", "b"], outputs="out", **KEYED)
    os.unlink("out/a")
    run_rounds(client, save, ["a", "b"], outputs="out", **KEYED)
    assert tree_of("out") == {"a": "2", "b": "2"}


def test_vectorize_keeps_results_by_key_and_refuses_outputs(client):
    def double(items):
        return [2 * item for item in items]

    client.map(double, range(6), vectorize=4, **KEYED)
    assert client.map(double, [9, 3, 2, 8, 0], vectorize=4, **KEYED) == [18, 6, 4, 16, 0]
    assert len(gf.read_checkpoint("run.db")) == 8
    with pytest.raises(gf.CheckpointError, match="belong to no one key"):
        client.map(lambda items: [gf.output("x").touch()], [1], vectorize=2, checkpoint="other.db", key=str)


@pytest.mark.parametrize(
    "change", ["keys SET key = CAST('2' AS BLOB)", "keys SET basis = 'x'", "contents SET stamp = 1"]
)
def test_damage_is_noticed(client, change):
    write({"a": "1"})
    client.map(os.path.getsize, [gf.File("a")], **KEYED)
    with closing(sqlite3.connect("run.db")) as sql, sql:
        sql.execute(f"UPDATE {change}")
    with pytest.raises(gf.CheckpointError, match="damaged"):
        client.map(os.path.getsize, [gf.File("a")], **KEYED)


def test_each_round_looks_at_the_files_anew(client):
    for text in "old", "new":
        with client.job(gf.File.read_text, [gf.File("a")], **KEYED) as job:
            write({"a": text})
            assert job.run().results == [text]


def test_a_grain_that_wrote_over_its_input_does_not_run_again(client):
    write({"a": "1"}, "in")
    for _ in range(2):
        client.map(
            lambda file: gf.output(file.name).write_text(file.read_text() * 2), gf.files("in"), outputs="in", **KEYED
        )
    assert tree_of("in") == {"a": "11"}
