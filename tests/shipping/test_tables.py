"""Arrow tables and polars frames, whole and in slices."""

import pickle

import pytest

from grainflow_protocol import broadcast, payloads
from grainflow_protocol.wire.link import payload_bytes

ROWS = 20_000
TEXTS = [f"a text that is too long to be inlined {number}" for number in range(ROWS)]


@pytest.fixture
def pa():
    return pytest.importorskip("pyarrow")


@pytest.fixture
def pl():
    return pytest.importorskip("polars")


COLUMNS = {
    "numbers": lambda pa: pa.array([None, 1] * (ROWS // 2)),
    "text": lambda pa: pa.array(TEXTS),
    "views": lambda pa: pa.array(TEXTS, pa.string_view()),
    "lists": lambda pa: pa.array([[text] for text in TEXTS]),
    "list views": lambda pa: pa.array([[1, 2]] * ROWS, pa.list_view(pa.int64())),
    "nested views": lambda pa: pa.array(
        [[{"a": text}] for text in TEXTS], pa.list_(pa.struct({"a": pa.string_view()}))
    ),
    "categories": lambda pa: pa.array(["a", "b"] * (ROWS // 2)).dictionary_encode(),
    "union": lambda pa: pa.UnionArray.from_dense(
        pa.array([0] * ROWS, pa.int8()), pa.array(range(ROWS), pa.int32()), [pa.array(TEXTS)]
    ),
}


@pytest.mark.parametrize("column", COLUMNS)
def test_an_arrow_slice_travels_at_its_own_size(pa, column):
    table = pa.table({"v": COLUMNS[column](pa)}, metadata={"unit": "m"})
    piece = table.slice(501, 50)
    for value in piece, piece.to_batches()[0], piece["v"], piece["v"].chunk(0):
        parts = payloads.dump(value)
        assert payload_bytes(parts) < 5000 and payloads.load(parts).equals(value)
    assert payloads.load(payloads.dump(table)).equals(table, check_metadata=True)


def test_a_broadcast_slice_is_small_and_is_found_by_the_digest_that_0_1_0_gave_it(pa):
    piece, buffers = pa.array(range(ROWS)).slice(5, 50), []
    handle = broadcast.make(piece)
    stream = pickle.dumps(piece, 5, buffer_callback=buffers.append)
    assert handle.nbytes < 1000
    assert broadcast.finder(broadcast.digest_of([stream, *(each.raw() for each in buffers)])) is handle


@pytest.mark.slow
def test_a_polars_slice_travels_at_its_own_size(pl):
    frame = pl.DataFrame({"text": TEXTS, "list": [[text] for text in TEXTS], "n": range(ROWS)})
    piece = frame.with_columns(struct=pl.struct("text", pl.lit("a").cast(pl.Enum(["a"]))))[501:551]
    for value in piece, piece["list"], piece["n"]:
        parts = payloads.dump(value)
        assert payload_bytes(parts) < 20_000 and payloads.load(parts).equals(value)
    assert payloads.load(payloads.dump(piece)).schema == piece.schema


@pytest.mark.slow
def test_a_table_as_items_is_refused_with_the_ways_to_cut_it(client, pa, pl):
    table, frame = pa.table({"a": [1, 2], "b": [3, 4]}), pl.DataFrame({"a": [1, 2], "b": [3, 4]})
    for items, words in (
        (table, "to_batches"),
        (table.to_batches()[0], "to_pylist"),
        (frame, "iter_slices"),
        (frame.lazy(), "collect"),
    ):
        for call in client.map, client.job:
            with pytest.raises(TypeError, match=words):
                call(len, items)


@pytest.mark.slow
def test_pieces_of_tables_serve_as_items_and_results(client, pa, pl):
    table, frame = pa.table({"v": range(ROWS)}), pl.DataFrame({"v": range(ROWS)})
    sizes = client.map(lambda piece: piece.get_total_buffer_size(), table.to_batches(1000))
    assert sum(sizes) == table.nbytes
    (head,) = client.map(lambda whole: whole.slice(5, 2), [table])
    assert head["v"].to_pylist() == [5, 6] and head.get_total_buffer_size() == 16
    assert pl.concat(client.map(lambda piece: piece * 2, frame.iter_slices(1000))).equals(frame * 2)
    assert client.map(lambda value: value.as_py(), table["v"][:3]) == client.map(int, frame["v"][:3]) == [0, 1, 2]
    assert client.map(lambda _: pl.thread_pool_size(), [0]) == [1]
