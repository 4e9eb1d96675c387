"""The link's framing, chunks and credit, and what its decoder makes of bad frames."""

import contextlib
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grainflow_protocol.errors import LimitExceeded, ProtocolError, VersionMismatch
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import GREETING, MAGIC, Link, check_payload
from wild_peers import damaged, wild_message

LARGE = bytes(3 * limits.LINK_WINDOW_BYTES)


def greeted():
    link = Link()
    link.receive(GREETING)
    return link


def carry(sender, receiver):
    """Pass frames both ways until there are none, and return what the receiver got."""
    got = []
    while True:
        for frame in receiver.take_frames():
            sender.receive(frame)
        if not (frames := sender.take_frames()):
            return got
        assert all(len(frame) <= limits.FRAME_BYTES for frame in frames)
        got += [message for frame in frames for message in receiver.receive(frame)]


def started(sender, receiver):
    for frame in sender.take_frames():
        assert receiver.receive(frame) == []


def frame_of(*envelopes):
    return msgspec.msgpack.encode(envelopes)


@pytest.mark.parametrize("seed", range(10))
def test_each_job_s_messages_arrive_whole_and_in_order_through_a_broker(seed):
    draw = random.Random(seed)
    sizes = [0, 1, limits.INLINE_PART_BYTES - 1, limits.INLINE_PART_BYTES, limits.CHUNK_BYTES, limits.CHUNK_BYTES + 1]
    sent = [
        (
            m.Blob(draw.randrange(3), m.BlobKind.ITEMS, number),
            [(draw.randbytes(251) * (size // 251 + 1))[:size] for size in draw.choices(sizes, k=draw.randrange(4))],
        )
        for number in range(30)
    ]
    client, broker = Link(), Link()
    for message in sent:
        client.send(*message)
    for message in carry(client, Link(join_parts=False)):
        broker.send(*message)
    got = carry(broker, Link())
    assert sorted(got, key=lambda pair: pair[0].job) == sorted(sent, key=lambda pair: pair[0].job)


def test_a_transfer_waits_for_credit_and_other_jobs_pass_it():
    sender, receiver = Link(), Link()
    sender.send(m.Blob(1, m.BlobKind.PROGRAM), [LARGE])
    sender.send(m.Flush(1))
    frames = sender.take_frames()
    assert sum(map(len, frames)) < limits.LINK_WINDOW_BYTES + limits.KIB
    assert sender.take_frames() == []
    assert not sender.is_flushed
    assert [message for frame in frames for message in receiver.receive(frame)] == []
    sender.send(m.Flush(2))
    assert [message for message, _ in carry(sender, receiver)] == [
        m.Flush(2),
        m.Blob(1, m.BlobKind.PROGRAM),
        m.Flush(1),
    ]
    assert sender.is_flushed


def test_close_ends_a_job_s_transfer_and_drops_what_waits_behind_it():
    sender, receiver = Link(), Link()
    sender.send(m.Blob(1, m.BlobKind.PROGRAM), [LARGE])
    sender.send(m.Flush(1))
    started(sender, receiver)
    sender.send(m.Close(1))
    sender.send(m.Blob(1, m.BlobKind.PROGRAM), [LARGE[: limits.MIB]])
    assert carry(sender, receiver) == [(m.Close(1), []), (m.Blob(1, m.BlobKind.PROGRAM), [LARGE[: limits.MIB]])]


@pytest.mark.parametrize(
    ("blob", "behind", "is_ended"),
    [
        (m.Blob(1, m.BlobKind.ARGUMENTS, 5), m.Recall(1), True),
        (m.Blob(1, m.BlobKind.HISTORY, 5), m.Recall(1), True),
        (m.Blob(1, m.BlobKind.ARGUMENTS, 6), m.Recall(1), False),
        (m.Blob(1, m.BlobKind.ITEMS, 5, 6), m.Recall(1), False),
        (m.Blob(1, m.BlobKind.ARGUMENTS, 5), m.Submit(1, m.RoundSpec(5), [], 0), False),
    ],
)
def test_stop_ends_only_the_transfer_of_a_begun_round_s_own_arguments(blob, behind, is_ended):
    sender, receiver = Link(), Link()
    sender.send(blob, [LARGE])
    sender.send(behind)
    started(sender, receiver)
    sender.send(stop := m.Stop(1, 5))
    assert [message for message, _ in carry(sender, receiver)] == ([stop, behind] if is_ended else [blob, behind, stop])


def test_no_number_of_small_parts_or_messages_overflows_a_frame():
    sender = Link()
    parts = [bytes(limits.INLINE_PART_BYTES - 1)] * 400
    sender.send(m.Blob(1, m.BlobKind.PROGRAM), parts)
    for _ in range(5000):
        sender.send(m.Blob(2, m.BlobKind.PROGRAM), [bytes(2000)])
    got = carry(sender, Link())
    assert len(got) == 5001
    assert [payload for message, payload in got if message.job == 1] == [parts]


def test_a_payload_of_too_many_parts_is_past_a_limit():
    check_payload([b""] * limits.PAYLOAD_PARTS)
    with pytest.raises(LimitExceeded, match="500,000"):
        check_payload([b""] * (limits.PAYLOAD_PARTS + 1))


def test_the_greeting_names_another_version():
    with pytest.raises(VersionMismatch, match=f"protocol 258 and this one {m.PROTOCOL}"):
        Link().receive(MAGIC + b"\1\2")
    for frame in (b"", MAGIC, GREETING + b"!", frame_of((m.Ping(), []))):
        with pytest.raises(ProtocolError, match="greeting"):
            Link().receive(frame)


BLOB = m.Blob(1, m.BlobKind.PROGRAM)
CHUNK = frame_of((m.Chunk(1), []))


@pytest.mark.parametrize(
    ("frames", "fault"),
    [
        ([frame_of((["Unknown"], []))], "malformed"),
        ([frame_of((["Close", -1], []))], "malformed"),
        ([frame_of((m.Welcome("", float("nan")), []))], "malformed"),
        ([b"\x91\x92\x92\xa4Ping" + b"\x91" * 200_000 + b"\xc0\x90"], "malformed"),
        ([b"\xdd\xff\xff\xff\xff"], "malformed"),
        ([frame_of((m.Ping(), [5]))], "out of turn"),
        ([frame_of((BLOB, [5]), (BLOB, [5]))], "out of turn"),
        ([frame_of((BLOB, [0]))], "out of bounds"),
        ([frame_of((BLOB, [1 << 60]))], "out of bounds"),
        ([frame_of(*[(m.Flush(job), [1]) for job in range(limits.TRANSFERS_PER_LINK + 1)])], "too many"),
        ([CHUNK, b"data"], "no payload"),
        ([frame_of((m.Chunk(1), []), (m.Ping(), []))], "not the last"),
        ([frame_of((BLOB, [3])), CHUNK, b"four"], "does not fit"),
        ([frame_of((BLOB, [3])), CHUNK, b""], "does not fit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_is_a_protocol_error(frames, fault):
    link = greeted()
    for frame in frames[:-1]:
        link.receive(frame)
    with pytest.raises(ProtocolError, match=fault):
        link.receive(frames[-1])


def assert_refused_or_well_formed(frame):
    with contextlib.suppress(ProtocolError):
        for message, payload in greeted().receive(frame):
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=m.ANY_MESSAGE) == message
            assert all(type(part) is bytes for part in payload)


_ATOMS = st.none() | st.booleans() | st.integers(-(1 << 63), (1 << 64) - 1) | st.floats() | st.text() | st.binary()
_VALUES = st.recursive(_ATOMS, lambda inner: st.lists(inner, max_size=4), max_leaves=8)
_TAGS = st.sampled_from([kind.__name__ for kind in m.ANY_MESSAGE.__args__])


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(
    st.binary()
    | st.builds(lambda tag, fields, parts: frame_of(([tag, *fields], parts)), _TAGS, st.lists(_VALUES), _VALUES)
)
@pytest.mark.slow
def test_any_frame_is_refused_or_gives_well_formed_messages(frame):
    assert_refused_or_well_formed(frame)


def test_a_damaged_frame_is_refused_or_gives_well_formed_messages():
    draw = random.Random(0)
    for _ in range(5000):
        frame = frame_of((wild_message(draw, draw.choice(m.ANY_MESSAGE.__args__)), [b"part"]))
        assert_refused_or_well_formed(damaged(draw, frame))
