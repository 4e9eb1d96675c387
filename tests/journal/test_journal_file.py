"""A journal is safe from its own script, and damage to it is called damage."""

import asyncio
import contextlib
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import threading

import pytest
from released_cases import journal_bytes

import grainflow as gf
from grainflow.journal.database import SNAPSHOT_STEP, Database, explain
from grainflow.shipping.assets import AssetStore
from scripts import start_script


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a run?%.db"


def read_elsewhere(path):
    """What another process's SQLite says, as that of an earlier grainflow would."""
    source = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('SELECT * FROM facts')"
    return subprocess.run([sys.executable, "-Ic", source, path], capture_output=True, text=True, check=False).stderr


def test_the_lock_outlasts_whatever_the_script_does_with_the_file(client, path, tmp_path):
    with gf.Client(client.cluster) as own, own.job(abs, [-1], checkpoint=path) as job:
        job.run()
        path.read_bytes()
        shutil.copy(path, tmp_path / "backup")
        own.upload(tmp_path, name="project")
        with contextlib.closing(sqlite3.connect(path, timeout=0)) as sql, pytest.raises(sqlite3.Error, match="locked"):
            sql.execute("SELECT * FROM facts")
        (tmp_path / "symbolic").symlink_to(path)
        (tmp_path / "hard").hardlink_to(path)
        for name in path, tmp_path / "symbolic", tmp_path / "hard":
            with pytest.raises(gf.CheckpointError, match="in use"):
                client.map(abs, [1], checkpoint=name)
        assert "locked" in read_elsewhere(path)
    assert read_elsewhere(path) == ""


def test_a_write_that_a_kill_left_half_done_is_undone(client, path, tmp_path):
    client.map(abs, [-1], checkpoint=path)
    whole, left = path.read_bytes(), tmp_path / "left"
    with contextlib.closing(sqlite3.connect(path)) as sql:
        sql.execute("PRAGMA cache_size = 1")  # so that the file changes before the commit
        sql.execute("UPDATE pieces SET data = zeroblob(1000000)")
        for suffix in "", "-journal":
            shutil.copy(f"{path}{suffix}", f"{left}{suffix}")
    assert left.read_bytes() != whole
    assert client.map(abs, [-1], checkpoint=left) == [1]
    assert left.read_bytes() == whole


def test_a_journal_that_another_program_is_writing_is_in_use(client, path):
    client.map(abs, [1], checkpoint=path)
    with contextlib.closing(sqlite3.connect(path)) as sql:
        sql.execute("BEGIN EXCLUSIVE")
        with pytest.raises(gf.CheckpointError, match="in use"):
            client.map(abs, [1], checkpoint=path)


@pytest.mark.slow
def test_forked_children_neither_spoil_a_journal_nor_keep_it_in_use(client, path, tmp_path):
    source = """
    import os, sys, grainflow as gf

    job = gf.Client(os.environ["ADDRESS"]).job(abs, [-1], checkpoint=os.environ["JOURNAL"])
    for _ in range(20):
        job.run()
        if not os.fork():
            sys.exit()
        os.wait()
    job.close()
    job = gf.Client(os.environ["ADDRESS"]).job(abs, [-1], checkpoint=os.environ["JOURNAL"])
    if not os.fork():
        print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
    """
    with start_script(tmp_path, source, ADDRESS=client.cluster.address, JOURNAL=str(path)) as script:
        assert script.stdout.readline() == "forked\n"
        script.kill()
        script.wait()
        with client.job(abs, [-1], checkpoint=path) as job:
            assert [job.run().restored for _ in range(21)] == [1] * 20 + [0]


@pytest.mark.parametrize("call", ["map", "job"])
@pytest.mark.parametrize(
    ("owner", "step"),
    [(threading.Thread, "start"), (AssetStore, "for_job"), (AssetStore, "uploads"), ("Loader", "open")],
)
def test_ctrl_c_while_a_journal_opens_leaves_it_free(client, path, monkeypatch, owner, step, call):
    owner = gf.job.Loader if owner == "Loader" else owner
    real, caller = getattr(owner, step), threading.current_thread()

    def interrupted(*args):
        result = real(*args)
        if threading.current_thread() is caller:
            raise KeyboardInterrupt
        return result

    with gf.Client(client.cluster) as own:
        with monkeypatch.context() as patch:
            patch.setattr(owner, step, interrupted)
            with pytest.raises(KeyboardInterrupt) as caught:  # its traceback keeps the frames, as a notebook does
                getattr(own, call)(abs, [-1], checkpoint=path)
        assert own.map(abs, [-1], checkpoint=path) == [1] and caught


def test_an_async_call_that_is_cancelled_while_it_connects_leaves_its_journal_free(client, path, monkeypatch):
    async def cancelled(_):
        raise asyncio.CancelledError

    monkeypatch.setattr(gf.AsyncClient, "_connection", cancelled)
    with pytest.raises(asyncio.CancelledError) as caught:
        gf.AsyncClient(client.cluster).map(abs, [-1], checkpoint=path).send(None)
    assert client.map(abs, [-1], checkpoint=path) == [1] and caught


def contents(path):
    with contextlib.closing(Database(str(path))) as database:
        steps = range(SNAPSHOT_STEP, 8)
        records = [database.read(database.headers(step)) for step in steps]
        arguments = [database.arguments(step) for step in steps if database.headers(step)]
        return database.format, database.facts(), records, arguments


def flip_bits(path, count):
    """Flips one bit at a time, where the file has data. Yields what the journal then holds, unless it is refused."""
    whole, draw = path.read_bytes(), random.Random(0)
    places = sorted({near for at, byte in enumerate(whole) if byte for near in (at - 1, at) if near >= 0})
    for at, bit in draw.sample([(at, bit) for at in places for bit in range(8)], min(count, 8 * len(places))):
        spoiled = bytearray(whole)
        spoiled[at] ^= 1 << bit
        path.write_bytes(spoiled)
        try:
            yield at, contents(path)
        except Exception as error:
            assert "damaged" in str(explain(str(path), error)), (at, error)
            assert path.read_bytes() == spoiled


@pytest.mark.parametrize("count", [100, pytest.param(2_000, marks=pytest.mark.slow)])
def test_a_flipped_bit_anywhere_is_damage_or_changes_nothing(client, path, count):
    with client.job(pow, range(3), seed=1, checkpoint=path) as job:
        assert [job.run(power).results for power in (1, 2)] == [[0, 1, 2], [0, 1, 4]]
    whole = contents(path)
    assert [at for at, found in flip_bits(path, count) if found != whole] == []


def test_damage_to_the_facts_of_a_released_journal_is_named(client, path):
    path.write_bytes(journal_bytes("interrupted_numbers"))
    with contextlib.closing(sqlite3.connect(path)) as sql, sql:
        sql.execute("""UPDATE facts SET value = '"0q"' WHERE name = 'seed'""")
    with pytest.raises(gf.CheckpointError, match="damaged"):
        client.map(abs, [1], checkpoint=path)


def test_a_released_journal_with_no_results_is_taken_over_in_today_s_format(client, path):
    path.write_bytes(journal_bytes("iterator"))
    with contextlib.closing(sqlite3.connect(path)) as sql, sql:
        sql.execute("DELETE FROM records")
    for _ in range(2):
        assert client.map(abs, iter([-1]), checkpoint=path) == [1]
    assert contents(path)[0] == 2 and os.listdir(path.parent) == [path.name]
