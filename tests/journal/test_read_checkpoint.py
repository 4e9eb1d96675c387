"""`gf.read_checkpoint` gives a journal's results, and leaves it as it is."""

import contextlib
import os
import shutil
import sqlite3
import sys

import numpy as np
import pytest
from released_cases import journal_bytes

import grainflow as gf
from clusters import eventually, in_background
from logbook import Logbook


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.db"


def test_a_map_with_no_key_is_read_by_index(client, path):
    client.map(lambda item: np.full(5000, 6 // item), [1, 0, 2], errors="return", checkpoint=path)
    assert {index: array.tolist() for index, array in gf.read_checkpoint(path).items()} == {
        0: [6] * 5000,
        2: [3] * 5000,
    }


def test_a_released_journal_is_read(path):
    path.write_bytes(released := journal_bytes("arrays"))
    assert [each["scalar"] for each in gf.read_checkpoint(path).values()] == [15, 21, 27]
    assert (path.read_bytes(), os.listdir(path.parent)) == (released, [path.name])


def test_a_running_job_is_read_and_goes_on(client, path, tmp_path):
    book = Logbook(tmp_path)
    running = in_background(client.map, book.square, [2, 9], checkpoint=path, key=str)
    try:
        assert eventually(lambda: path.exists() and gf.read_checkpoint(path)) == {"2": 4}
        with pytest.raises(gf.CheckpointError, match="in use"):
            client.map(abs, [1], checkpoint=path)
    finally:
        book.release()
    assert running.result(30) == [4, 81]
    assert gf.read_checkpoint(path) == {"2": 4, "9": 81}


def test_a_half_done_write_is_not_read_and_is_left_as_it_is(client, path, tmp_path):
    client.map(abs, [-1], checkpoint=path, key=str)
    (left := tmp_path / "left").mkdir()
    with contextlib.closing(sqlite3.connect(path)) as sql:
        sql.execute("PRAGMA cache_size = 1")  # so that the file changes before the commit
        sql.execute("UPDATE pieces SET data = zeroblob(1000000)")
        for suffix in "", "-journal":
            shutil.copy(f"{path}{suffix}", left)
    (link := tmp_path / "link").symlink_to(left / path.name)
    before = {each: each.read_bytes() for each in left.iterdir()}
    assert gf.read_checkpoint(left / path.name) == gf.read_checkpoint(link) == {"-1": 1}
    assert {each: each.read_bytes() for each in left.iterdir()} == before


def test_what_cannot_be_read_is_named(client, path, tmp_path, monkeypatch):
    with pytest.raises(gf.CheckpointError, match=r"run\.db' does not exist"):
        gf.read_checkpoint(path)
    assert not path.exists()
    with pytest.raises(gf.CheckpointError, match="is not a file"):
        gf.read_checkpoint(tmp_path)
    whole = journal_bytes("arrays")
    for content, message in [
        (b"some text" * 100, "is not a grainflow journal"),
        (whole[: len(whole) // 2], "is cut short or damaged"),
        (journal_bytes("added"), "is of a reduction"),
        (journal_bytes("rounds"), "is of rounds"),
    ]:
        path.write_bytes(content)
        with pytest.raises(gf.CheckpointError, match=rf"run\.db' {message}"):
            gf.read_checkpoint(path)
    path.unlink()
    client.map(np.float32, ["1"], checkpoint=path, key=str)
    with monkeypatch.context() as patch, pytest.raises(gf.PickleError, match=r"the result for '1' .* cannot be loaded"):
        patch.setitem(sys.modules, "numpy", None)
        gf.read_checkpoint(path)
