"""Fuzzes the broker's decoder and scheduler with raw frames. It needs atheris, which the project does not install.

PYTHONPATH=tests/support python tests/protocol/fuzz_frames.py -max_total_time=120
"""

import logging
import random
import sys
import tempfile
import zlib
from pathlib import Path

import atheris
import msgspec

with atheris.instrument_imports(include=["grainflow_broker", "grainflow_protocol"]):
    from grainflow_protocol.errors import ProtocolError
    from grainflow_protocol.wire import messages as m
    from grainflow_protocol.wire.link import GREETING, Link
    from wild_peers import Arena, wild_message

SEPARATOR = b"\xc1\xc1"  # which msgpack never uses


def busy_arena():
    """A client, two workers and a supervisor, with batches of a staged job and of a reducing stream in flight."""
    arena = Arena()
    client, *_ = map(arena.join, ("client", "worker", "worker", "supervisor"))
    client.start_job(1, m.JobSpec(rounds=True, state=m.State.CARRIED, retries=1), 6)
    client.start_job(2, m.JobSpec(in_order=True, reduces=True, speculate=True), 6)
    for peer in arena.peers[1:]:
        arena.send(peer, peer.due.pop(0))
    while client.due:
        arena.send(client, client.due.pop(0))
        arena.pass_time(0.001)
    return arena


def is_well_formed(frame):
    link = Link()
    link.receive(GREETING)
    try:
        link.receive(frame)
    except ProtocolError:
        return False
    return True


def feed(data):
    """Each piece is a byte that picks the peer and the time, and then a frame."""
    pieces = list(filter(None, data.split(SEPARATOR)))
    verdicts = [is_well_formed(piece[1:]) for piece in pieces]
    # Most mutations only break the msgpack, and an arena is dear, so few of those go on to one.
    if not all(verdicts) and zlib.crc32(data) % 64:
        return
    arena = busy_arena()
    for piece in pieces:
        arena.scheduler.receive(arena.peers[piece[0] % 4], piece[1:], arena.now_s)
        arena.pass_time(piece[0] // 4 % 4 * 0.3)
    arena.assert_recovers()


def write_corpus(folder):
    """msgspec decodes in C, where the fuzzer cannot see, so it starts from messages that are well formed."""
    draw = random.Random(0)
    for number, peer in enumerate(busy_arena().peers):
        for kind in m.ANY_MESSAGE.__args__:
            messages = [*peer.due[: draw.randrange(4)], wild_message(draw, kind)]
            pieces = [bytes([number]) + msgspec.msgpack.encode([(message, [b"part"])]) for message in messages]
            (folder / f"{number}-{kind.__name__}").write_bytes(SEPARATOR.join(pieces))


if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as corpus:
        write_corpus(Path(corpus))
        atheris.Setup([*sys.argv, corpus], feed)
        atheris.Fuzz()
