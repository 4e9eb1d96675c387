"""A write that is meant for a memmap's file reaches it, or is refused."""

import joblib
import numpy as np
import pytest

import grainflow as gf
from grainflow_gpuworker.run.stages import pack_snapshot


@pytest.fixture
def out(tmp_path):
    return np.memmap(tmp_path / "out", "f8", "w+", shape=(2, 3))


def fill(array):
    array[...] = 1
    return array.sum()


WAYS = {
    "rows": lambda client, out: client.map(fill, out),
    "views in a list": lambda client, out: client.map(fill, [np.asarray(out)[:, 1:].T]),
    "an iterator": lambda client, out: client.map(fill, iter(out)),
    "captured": lambda client, out: client.map(lambda _: fill(out), [0]),
    "executor": lambda client, out: client.executor().submit(fill, out).result(),
    "captured by a call": lambda client, out: client.executor().submit(lambda: fill(out)).result(),
    "joblib": lambda client, out: joblib.Parallel(2, "grainflow", client=client)([joblib.delayed(fill)(out)]),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_write_is_refused_with_a_remedy(client, out, way):
    with pytest.raises(ValueError, match=r"(?s)read-only.*memmap.*open its file in the grain"):
        WAYS[way](client, out)


def test_the_remedy_works_and_a_returned_memmap_is_writable(client, out):
    def fill_row(index, path=out.filename):
        fill(row := np.memmap(path, "f8", "r+", shape=(2, 3))[index])
        return row

    rows = client.map(fill_row, range(2))
    assert out.sum() == 6 and rows[0].flags.writeable


def test_an_array_whose_writes_never_reach_a_file_stays_writable(client, out):
    private = np.memmap(out.filename, "f8", "c", shape=(2, 3))
    assert client.map(fill, [private, out.copy(), out + 1, out[[0, 1]]]) == [6] * 4


def test_state_that_holds_a_writable_memmap_is_not_copied(out):
    with pytest.raises(TypeError, match="later writes would miss its file"):
        pack_snapshot([{"out": out}], gf.device())
