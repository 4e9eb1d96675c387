"""Shared memory and the switchboard, within one process."""

import contextlib
import itertools
import os
import random
import types
from collections import deque

import msgspec
import pytest
import zmq

from clusters import TOKEN, eventually
from grainflow_protocol.transfer import segment, switchboard
from grainflow_protocol.transfer.switchboard import Offer, Switchboard
from grainflow_protocol.transfer.worker_end import WorkerEnd
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.keys import derive_keys
from grainflow_protocol.wire.link import ChunkHeader, Link, Reference
from wild_peers import damaged, wild_message

WORKER, CLIENT = 1, 2


@pytest.mark.parametrize("seed", range(20))
def test_credit_keeps_a_writer_off_what_is_unread(seed, monkeypatch):
    monkeypatch.setattr(segment, "RING_BYTES", segment.RING_BYTES >> 14)
    for name in ("LINK_WINDOW_BYTES", "CHUNK_BYTES", "INLINE_PART_BYTES"):
        monkeypatch.setattr(limits, name, getattr(limits, name) >> 14)
    draw, sender, receiver, under_way, received = random.Random(seed), Link(), Link(), deque(), {}
    sent = {job: draw.randbytes(draw.choice([2, 63, 64, 65, draw.randrange(2, 2000)])) for job in range(200)}
    for job, data in sent.items():
        sender.send(m.Fetched(job, 0), [data])
    with contextlib.closing(segment.create()) as writer, contextlib.closing(segment.attach(writer.handle)) as reader:
        while len(received) < len(sent):
            frames = sender.take_frames()
            for before, frame in zip([None, *frames], frames, strict=False):
                under_way.append(writer.write(frame) if type(before) is ChunkHeader else frame)
            for _ in range(min(draw.randrange(6), len(under_way))):
                frame = under_way.popleft() if receiver.chunk_channel is None else reader.read(under_way.popleft())
                received |= {message.job: bytes(parts[0]) for message, parts in receiver.receive(frame)}
            for frame in receiver.take_frames():
                sender.receive(frame)
    assert received == sent


def test_a_handle_from_another_host_opens_nothing_here(tmp_path):
    before = os.listdir("/proc/self/fd")
    with contextlib.closing(segment.create()) as real, open(tmp_path / "other", "wb") as other:
        pid, descriptor, name = msgspec.structs.astuple(real.handle)
        for wrong in [(pid, descriptor, "grainflow-other"), (pid, other.fileno(), name), (0, descriptor, name)]:
            assert segment.attach(segment.Handle(*wrong)) is None
        with pytest.raises(PermissionError):
            os.ftruncate(descriptor, 0)
    assert len(os.listdir("/proc/self/fd")) <= len(before)


def test_a_failed_link_gives_the_worker_one_message_at_a_time():
    """A recall makes the worker report. If the next came inside that, it would report the same grains twice."""
    links = types.SimpleNamespace(is_up=lambda client: False, connect=lambda client: True)
    spec, events = m.JobSpec("f", id=5), []

    def to_worker(message, payload):
        if type(message) is m.Recall:
            events.append("begun")
            end.send(m.Report(1, 1, [(0, 1, 0.0)], [], [(0, 1)], m.Times()), [bytes(limits.MIB)])
            events.append("ended")

    end = WorkerEnd(links, lambda *sent: None, to_worker, lambda handle: spec, itertools.count(1).__next__)
    for start in (1, 2):
        end.receive(m.Blob(1, m.BlobKind.ITEMS, start, start + 1), [Reference(limits.MIB, 100 + start)])
        end.receive(m.Recall(1), ())
    end.on_unlinked(spec.environment.client)
    assert events == ["begun", "ended"] * 2 and not end.transfers


class End:
    """A switchboard, with stand-ins for its dialer and its listener."""

    address, silence_s = "tcp://127.0.0.1:1", 10.0

    def __init__(self, token, *, is_client, shares):
        self.keys, self.sent, self.received = derive_keys(token), [], []
        self.board = Switchboard(self, self, "off" if is_client else "auto", is_client=is_client, shares=shares)

    def send(self, message):
        self.sent.append(message)

    def on_linked(self, peer):
        pass

    def on_unlinked(self, peer):
        pass

    def on_direct(self, peer, message, payload):
        self.received.append((message, list(map(bytes, payload))))

    def close(self):
        self.board.drop_all()
        self.board.close()


@contextlib.contextmanager
def pair(*, shares, clients_token=TOKEN):
    with (
        contextlib.closing(End(TOKEN, is_client=False, shares=shares)) as worker,
        contextlib.closing(End(clients_token, is_client=True, shares=shares)) as client,
    ):
        yield worker, client


def serve_until(condition, *ends):
    eventually(lambda: [end.board.serve() for end in ends * 3] and condition())


def link(worker, client):
    worker.board.drop_all()
    worker.board.connect(CLIENT)
    client.board.introduced(m.Introduce(WORKER, worker.sent[-1].offer))
    serve_until(lambda: client.board.is_up(WORKER), worker, client)


def test_a_silent_client_keeps_its_link_until_it_is_waited_for():
    with pair(shares=True) as (worker, client):
        link(worker, client)
        silent = []
        worker.board.tick(2 * limits.DIRECT_SILENCE_S, (), silent.append)
        worker.board.tick(limits.DIRECT_SILENCE_S / 2, [CLIENT], silent.append)
        assert not silent
        worker.board.tick(limits.DIRECT_SILENCE_S, [CLIENT], silent.append)
        assert silent == [CLIENT]


def test_a_card_is_no_use_without_the_token():
    with pair(shares=False, clients_token=TOKEN + "?") as (worker, client):
        monitor = worker.board._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
        worker.board.connect(CLIENT)
        client.board.introduced(m.Introduce(WORKER, worker.sent[-1].offer))
        serve_until(lambda: monitor.poll(0), worker, client)
        assert not worker.board.is_up(CLIENT) and not client.board.is_up(WORKER)
        worker.board._socket.disable_monitor()


@pytest.mark.parametrize("shares", [True, False])
def test_damaged_frames_and_offers_cost_at_most_their_link(shares):
    draw = random.Random(shares)
    with pair(shares=shares) as (worker, client):
        for _ in range(15):
            link(worker, client)
            peer = client.board._peers[WORKER]
            for _ in range(40):
                other = Link()
                other.take_frames()
                other.send(wild_message(draw, draw.choice([m.Push, m.Fetched])), [bytes(draw.choice([1, 40_000]))])
                head = switchboard.HEAD.pack(peer.number, draw.choice([switchboard.DATA] * 9 + [0, 1, 3, 200]))
                frames = [damaged(draw, each) if draw.random() < 0.1 else each for each in (head, *other.take_frames())]
                client.board._receive(peer.identity, frames)
                # The card has no address, so that no damage can make it name another host.
                card = msgspec.structs.replace(worker.board._gate.card, address="")
                offer = damaged(draw, msgspec.msgpack.encode(Offer(7, card, segment.Handle(0, 0, ""))))
                client.board.introduced(m.Introduce(WORKER + 9, offer))
        link(worker, client)
        worker.board.send(CLIENT, push := m.Push(1, 2, 3, 4, 5), [data := os.urandom(3 * limits.MIB)])
        serve_until(lambda: client.received[-1:] == [(push, [data])], worker, client)
