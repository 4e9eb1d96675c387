"""What `Comm` promises, with threads as ranks. `test_comm_devices.py` has device arrays, in real gangs."""

import itertools
import operator
import pickle
import random
import socket
import threading

import msgspec
import numpy as np
import pytest
import zmq
import zmq.utils.monitor
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import grainflow as gf
from clusters import TOKEN
from grainflow_gpuworker.gang import exchange, links, rendezvous
from grainflow_gpuworker.gang.matching import Matcher
from grainflow_protocol.comm import ANY_SOURCE, ANY_TAG, PROC_NULL, CommError, Request
from grainflow_protocol.transfer import addresses, gate
from grainflow_protocol.wire.keys import derive_keys
from relay import Relay
from thread_gangs import LOOPBACK, ThreadGang, run

KIB, MIB = 1 << 10, 1 << 20
WINDOW = 4 * MIB
ROUTES = {
    "ipc": {},
    "tcp": {"broker": LOOPBACK},
    "encrypted": {"broker": LOOPBACK, "keys": derive_keys(TOKEN)},
    "relay": {"route": "relay"},
}
every_route = pytest.mark.parametrize("options", ROUTES.values(), ids=ROUTES)
both_ways = pytest.mark.parametrize("route", ["staged", "relay"])


@pytest.fixture(autouse=True)
def small_window_and_quick_probes(monkeypatch):
    monkeypatch.setattr(exchange, "MOST_WINDOW_BYTES", WINDOW)
    # So that every test that waits at all also shows that waiting is not taken for a deadlock.
    monkeypatch.setattr(links, "TICK_S", 0.005)
    monkeypatch.setattr(exchange, "FIRST_PROBE_S", 0.005)


def noise(shape, dtype="float64", seed=0):
    dtype = np.dtype(dtype)
    return np.frombuffer(random.Random(seed).randbytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)


def arrays():
    for count in (6, 300_006):
        for dtype in ("f8", ">i2", "c16", "M8[s]", "U2", [("a", "u1"), ("b", "f4", 2)]):
            yield noise(count, dtype)
        grid = noise((count // 3, 3), "i8")
        yield from (grid.T, grid[::-1], grid[:, 1], np.broadcast_to(grid[0], grid.shape))
    yield from (np.zeros((0, 3)), np.array(2.5), np.array([True, False]), np.ones(20_000, np.longdouble))


def assert_same(got, sent):
    assert (type(got), got.dtype, got.shape) == (np.ndarray, sent.dtype, sent.shape)
    assert got.tobytes() == sent.tobytes()


@every_route
def test_arrays_of_any_dtype_and_strides_arrive(options):
    samples = list(arrays())

    def rank(comm):
        for array in samples:
            if comm.rank == 0:
                for _ in range(3):
                    comm.send(array, 1)
                continue
            got = comm.recv()
            assert_same(got, array)
            assert got.flags.writeable and got.flags.aligned
            for out in (np.zeros(array.shape, array.dtype), np.zeros((*array.shape, 2), array.dtype)[..., 1]):
                assert comm.recv(0, out=out) is out
                assert_same(out, array)
        return comm.route

    assert run(2, rank, **options) == [options.get("route", "staged")] * 2


@both_ways
def test_objects_arrive_with_the_arrays_in_them(route):
    large = np.arange(200_000)
    plain = [None, 1 << 80, "é", b"x" * 2 * MIB, (1, 2.5), {"a": [1, {2}]}, np.float32(3), list(range(50_000))]

    def rank(comm):
        def echo(value, **options):
            return comm.sendrecv(value, 1 - comm.rank, source=1 - comm.rank, **options)

        for value in plain:
            assert (got := echo(value)) == value and type(got) is type(value)
        got = echo({"odd": b"123", "large": large, "small": large[:3], "strided": large[::2], "f": lambda: 7})
        assert_array_equal(got["strided"], large[::2])
        assert got["large"].flags.aligned and got["large"].flags.writeable and got["f"]() == 7
        assert echo(np.ma.array([1, 2], mask=[0, 1])).tolist() == [1, None]
        assert echo(np.array([None, "a"]), out=np.empty(2, object)).tolist() == [None, "a"]
        with pytest.raises(gf.PickleError, match="a list cannot be sent"):
            comm.send([threading.Lock()], 0)
        with pytest.raises(TypeError, match="belongs to its rank"):
            pickle.dumps(comm)

    run(2, rank, route)


@every_route
def test_a_buffer_may_be_changed_once_the_call_returns(options):
    sizes = 8, 100 * KIB, 3 * MIB, WINDOW + 1

    def rank(comm):
        if comm.rank == 1:
            return [np.unique(comm.recv()).tolist() for _ in range(2 * len(sizes))]
        for size, send in itertools.product(sizes, (comm.send, comm.isend)):
            buffer = np.ones(size, "u1")
            send(buffer, 1)
            buffer[:] = 2
        return None

    assert run(2, rank, **options)[1] == [[1]] * 2 * len(sizes)


def test_tags_choose_and_order_holds_whatever_the_sizes():
    def rank(comm):
        if comm.rank:
            for number, (tag, size) in enumerate([(5, WINDOW + 1), (6, 1), (5, 1), (7, MIB), (6, 1), (5, 1)]):
                comm.isend(np.full(size, 10 * comm.rank + number, "u1"), 0, tag)
            return comm.barrier()
        comm.barrier()
        patterns = (2, 7), (1, 6), (1, ANY_TAG), (1, 5), (2, ANY_TAG), (ANY_SOURCE, 7), (2, 5), (2, 5)
        first = [comm.recv(source, tag)[0] for source, tag in patterns]
        rest = [comm.irecv() for _ in range(4)]
        values = Request.waitall(rest)
        return first, sorted((each.source, each.tag, value[0]) for each, value in zip(rest, values, strict=True))

    assert run(3, rank)[0] == ([23, 11, 10, 12, 20, 13, 22, 25], [(1, 5, 15), (1, 6, 14), (2, 6, 21), (2, 6, 24)])


@settings(deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.booleans(), st.sampled_from([gf.ANY_SOURCE, 0, 1]), st.integers(-1, 1)), max_size=30))
def test_matching_is_that_of_two_plain_lists(events):
    matcher, messages, receives = Matcher(), [], []

    def fits(message, receive):
        return all(wanted == given or wanted < 0 for given, wanted in zip(message[1:], receive[1:], strict=True))

    for number, (is_message, source, tag) in enumerate(events):
        if is_message:
            event = number, max(source, 0), max(tag, 0)
            expected = next((receive for receive in receives if fits(event, receive)), None)
            assert matcher.arrive(event, *event[1:]) == expected
        else:
            event = number, source, tag
            expected = next((message for message in messages if fits(message, event)), None)
            assert matcher.post(event, source, tag) == expected
        own, others = (messages, receives) if is_message else (receives, messages)
        own.append(event) if expected is None else others.remove(expected)


@both_ways
def test_the_usual_exchanges_do_not_deadlock(route):
    def rank(comm):
        right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        for _ in range(4):  # credit must come back for the later ones
            comm.send(np.full(3 * MIB, comm.rank, "u1"), right)
            assert comm.recv(left)[-1] == left
        large = np.full(WINDOW + MIB, comm.rank, "u1")
        assert comm.sendrecv(large, right, source=left, out=large) is large and (large == left).all()
        receive = comm.irecv(right)
        comm.send(large, left)
        assert (receive.wait() == comm.rank).all()
        sends = [comm.isend(number, right, tag=number) for number in range(4200)]  # more than the window takes
        assert [comm.recv(left, number) for number in reversed(range(4200))] == list(reversed(range(4200)))
        assert Request.waitall(sends) == [None] * 4200

    run(3, rank, route)


def test_a_sender_waits_once_the_window_is_full():
    sent = []

    def rank(comm):
        while comm.rank == 0:
            comm.send(np.zeros(MIB, "u1"), 1)
            sent.append(1)
        comm.recv(0, tag=9)

    with pytest.raises(CommError, match=r"rank 0 waits to send 1,048,576 bytes to rank 1 .*; rank 1 waits to receive"):
        run(2, rank)
    assert len(sent) == 3


def test_isend_refuses_to_hold_ever_more(monkeypatch):
    monkeypatch.setattr(exchange, "HELD_BYTES", 2 * WINDOW)

    def rank(comm):
        comm.isend(np.zeros(WINDOW, "u1"), 0)
        comm.isend(np.ones(WINDOW, "u1"), 0)
        with pytest.raises(gf.LimitExceeded, match="holds 2 messages"):
            comm.isend(np.zeros(WINDOW, "u1"), 0)
        return [comm.recv(0)[0], comm.recv(0)[0], comm.sendrecv("on", 0, source=0)]

    assert run(1, rank) == [[0, 1, "on"]]


def test_requests_can_be_tested_and_nobody_is_a_neighbour():
    def rank(comm):
        out = np.ones(2)
        assert comm.sendrecv(1, PROC_NULL, source=PROC_NULL, out=out) is out and comm.recv(PROC_NULL) is None
        assert comm.isend(1, PROC_NULL).test() == (True, None) and comm.irecv(PROC_NULL, out=out).wait() is out
        receive = comm.irecv(tag=3)
        assert receive.test() == (False, None) and receive.source is None
        comm.barrier()
        comm.send(comm.rank, np.int64(1 - comm.rank), 3)
        while not receive.test()[0]:
            pass
        return receive.test(), receive.wait(), receive.source

    assert run(2, rank) == [((True, 1), 1, 1), ((True, 0), 0, 0)]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7])
def test_collectives(size):
    def rank(comm):
        wildcard = comm.irecv()
        for root in range(size):
            assert comm.bcast({"from": comm.rank}, root) == {"from": root}
            assert comm.scatter(f"{root}>{rank}" for rank in range(size)) == f"{root}>{comm.rank}"
            assert comm.gather(comm.rank, root) == (list(range(size)) if comm.rank == root else None)
        own = np.full(100_000, comm.rank)
        assert (comm.bcast(own, size - 1) == size - 1).all()
        assert comm.scatter(np.eye(size) if comm.rank == size - 1 else None, size - 1).argmax() == comm.rank
        everyones = comm.allgather(own)
        own[:] = -1
        assert [array[-1] for array in everyones] == list(range(size))
        assert comm.allreduce([comm.rank], operator.iadd) == list(range(size))
        assert comm.allreduce(({"n": 1}, np.ones(1))) == ({"n": size}, size)
        assert comm.allreduce((-comm.rank, comm.rank), "min") == (1 - size, size - 1)
        assert comm.allreduce(comm.rank + 1, "prod") == np.prod(range(1, size + 1))
        assert np.isnan(comm.allreduce(np.nan if comm.rank == size - 1 else 1.0, "max"))
        assert comm.allreduce(np.array([True, False])).tolist() == [size, 0]
        pair = np.array([comm.rank, -comm.rank])
        assert [each.tolist() for each in comm.allreduce((pair, -pair), "max")] == [[size - 1, 0], [0, size - 1]]
        assert comm.allreduce({"a": pair, comm.rank: 1}, "min")["a"].tolist() == [0, 1 - size]
        assert comm.allreduce((2, {"a": 1}), "prod") == (2**size, {"a": 1})
        assert comm.bcast(noise(3)).flags.writeable
        assert not wildcard.test()[0]

    run(size, rank)


def test_allreduce_does_not_join_lists_of_arrays_unasked():
    with pytest.raises(TypeError, match="as a tuple or a dict"):
        run(2, lambda comm: comm.allreduce({"gradients": [np.ones(2), np.ones(3)]}))
    assert run(2, lambda comm: len(comm.allreduce([np.ones(2)], operator.add))) == [2, 2]


def test_nobody_leaves_a_barrier_early():
    come = []

    def rank(comm):
        for _ in range(20):
            come.append(comm.rank)
            comm.barrier()
            assert all(come.count(rank) >= come.count(comm.rank) for rank in range(5))

    run(5, rank)


@pytest.mark.parametrize("size", [2, 3, 6])
def test_allreduce_folds_one_tree_whatever_the_size_of_the_array(size):
    terms = [np.random.default_rng(rank).normal(size=(401, 333)).astype("f4") for rank in range(size)]
    trees = {2: lambda a, b: a + b, 3: lambda a, b, c: a + b + c, 6: lambda a, b, c, d, e, f: a + b + (c + d) + (e + f)}
    total = trees[size](*terms)

    def rank(comm):
        own = terms[comm.rank].copy()
        for part in (np.s_[:], np.s_[:2], np.s_[::-1], np.s_[:, 5]):
            assert_same(comm.allreduce(own[part]), total[part])
        assert comm.allreduce(own[0, 0]) == total[0, 0]
        assert_same(comm.allreduce(own.T, "min"), np.min(terms, axis=0).T)
        assert_same(comm.allreduce(own[0], "max"), np.max(terms, axis=0)[0])
        assert_same(own, terms[comm.rank])
        return comm.allreduce(0.0, lambda left, right: random.random())

    assert len(set(run(size, rank))) == 1


def test_bad_arguments_are_named_and_do_no_harm():
    def rank(comm):
        for call, error, text in [
            (lambda: comm.send(0, 1), ValueError, "dest must be a rank from 0 to 0, or gf.PROC_NULL for nobody, not 1"),
            (lambda: comm.isend(0, -1), ValueError, "dest must be a rank"),
            (lambda: comm.send(0, 0.0), TypeError, "dest must be a whole number, not 0.0"),
            (lambda: comm.send(0, 0, -1), ValueError, "a tag must be from 0 to 2147483647, not -1"),
            (lambda: comm.recv(0, 1 << 31), ValueError, "a tag must be from"),
            (lambda: comm.irecv(0, "a"), TypeError, "a tag must be a whole number"),
            (lambda: comm.recv(-1), ValueError, "source must be a rank"),
            (lambda: comm.recv(None, 0), TypeError, "not None. It comes first: a buffer is given as `out=`"),
            (lambda: comm.recv(np.zeros(3)), TypeError, "source must be a whole number"),
            (lambda: comm.recv(out=[0]), TypeError, "`out` must be a NumPy or CuPy array, not a list"),
            (lambda: comm.recv(out=noise(1)), ValueError, "`out` is read-only"),
            (lambda: comm.bcast(0, 3), ValueError, "root must be a rank"),
            (lambda: comm.scatter(itertools.count()), ValueError, "each of the 1 ranks, and got more"),
            (lambda: comm.scatter(), TypeError, "one value for each rank"),
            (lambda: comm.allreduce(0, "mean"), ValueError, "op must be"),
            (lambda: comm.sendrecv(np.ones(2), 0, out=np.ones(3)), ValueError, r"shape \(2,\) .* shape \(3,\)"),
            (lambda: comm.sendrecv(np.ones(2), 0, out=np.ones(2, "f4")), ValueError, "float64.*float32"),
            (lambda: comm.sendrecv(np.ones(MIB), 0, out=np.ones(3)), ValueError, "but `out` has shape"),
            (lambda: comm.sendrecv("a", 0, out=np.ones(3)), TypeError, "the message is a str"),
            (lambda: comm.recv(), CommError, "there is no other rank"),
        ]:
            with pytest.raises(error, match=text):
                call()
        return comm.sendrecv("fine", 0)

    assert run(1, rank) == ["fine"]


@both_ways
def test_a_rank_that_has_returned_is_an_error_after_its_messages(route):
    def rank(comm):
        if comm.rank:
            comm.send("first", 0)
            comm.isend(np.ones(WINDOW + 1, "u1"), 0)
            return
        with pytest.raises(CommError, match="rank 0 waits to receive from rank 1 with tag 4, but rank 1 has returned"):
            comm.recv(1, 4)
        assert comm.recv(1) == "first" and comm.recv(1).all()
        assert comm.recv() == "first" and comm.recv().all()
        with pytest.raises(CommError, match="every other rank has returned"):
            comm.recv()
        with pytest.raises(CommError, match="rank 2 has returned"):
            comm.irecv(2).test()
        comm.send("never read", 1)

    run(3, rank, route)
    with pytest.raises(CommError, match=r"waits to send .* but rank 1 has returned"):
        run(2, lambda comm: comm.rank or comm.send(np.ones(WINDOW), 1), route)


@pytest.mark.parametrize(
    ("rank", "text"),
    [
        (lambda c: c.recv((c.rank + 1) % 3), "deadlock: rank 0 waits to receive from rank 1; rank 1 .*; rank 2 waits"),
        (lambda c: c.rank == 2 or c.recv(), "deadlock: rank 0 waits to receive from any rank; rank 1 [^;]*$"),
        (lambda c: c.rank or c.recv(0), "deadlock: rank 0 waits to receive from rank 0"),
        (lambda c: c.barrier() if c.rank else c.recv(1), r"deadlock: .* rank 1 waits in barrier\(\) for rank 0"),
        (lambda c: c.rank and c.barrier(), r"waits in barrier\(\) for rank 0, but rank 0 has returned"),
        (lambda c: c.allgather(0) if c.rank else c.allreduce(0), r"called all\w+\(.*\), but rank . called all"),
        (lambda c: c.allreduce(0, "min" if c.rank else "max"), r"op='max'\), but rank 1 called allreduce\(op='min'"),
        (lambda c: c.allreduce(np.ones(1 + c.rank)), r"differ in shape or dtype: \(1,\) float64 and \(2,\)"),
        (lambda c: c.allreduce({"w": np.ones(1 if c.rank else 3)}), "differ in shape or dtype"),
        (lambda c: c.allreduce((1,) * (1 + c.rank)), "tuples of 1 and 2 values"),
        (lambda c: c.allreduce(np.ones(MIB // 8 + c.rank)), "differ in type, shape or dtype"),
        (lambda c: c.bcast(0, c.rank), "made different collective calls"),
        (lambda c: c.rank or c.bcast(0), "made . collective calls, but rank . made ."),
    ],
)
def test_ranks_that_can_never_go_on_are_told_why(rank, text):
    with pytest.raises(CommError, match=text):
        run(3, rank)


@both_ways
def test_abort_releases_every_kind_of_wait(route):
    all_in = threading.Barrier(4)
    waits = [lambda comm: comm.recv(3), lambda comm: comm.send(np.ones(WINDOW), 3), lambda comm: comm.barrier()]
    released = threading.Barrier(4)

    def rank(comm):
        all_in.wait()
        if comm.rank == 3:
            gang.abort(gf.Cancelled("stop"))
        for wait in [*waits[comm.rank : comm.rank + 1], lambda comm: comm.send(0, 0)]:
            with pytest.raises(gf.Cancelled, match="stop"):
                wait(comm)
        released.wait(60)

    with ThreadGang(4) as gang, pytest.raises(gf.Cancelled, match="stop"):
        gang.run(rank, route)
    assert not released.broken


def test_a_comm_refuses_a_second_caller_and_outliving_its_gang():
    with pytest.raises(CommError, match="two threads at once, or from inside"):
        run(2, lambda comm: comm.allreduce(0, lambda *_: comm.recv()))
    with ThreadGang(2) as gang:
        comm, _ = gang.run(lambda comm: comm, weights=[3, 1])
    assert (comm.weights, repr(comm)) == ((0.75, 0.25), "<Comm rank 0 of 2 (staged)>")
    with pytest.raises(CommError, match="this gang has ended"):
        comm.send(0, 1)


def routes_after_talking(comm):
    assert [array[0] for array in comm.allgather(np.full(50_000, comm.rank))] == list(range(comm.size))
    return comm.route


def card_of(gang, rank):
    return msgspec.msgpack.decode(gang.cards[rank], type=gate.Card)


def redirect(gang, rank, address):
    gang.cards[rank] = msgspec.msgpack.encode(msgspec.structs.replace(card_of(gang, rank), address=address))


OFF = {"listen": "off"}


@pytest.mark.parametrize(
    ("settings", "routes"),
    [({0: OFF}, "sss"), ({2: OFF}, "sss"), ({0: OFF, 2: OFF}, "rsr"), ({0: OFF, 1: OFF, 2: OFF}, "rrr")],
)
def test_one_listener_is_enough_for_a_pair(settings, routes):
    assert (
        "".join(route[0] for route in run(3, routes_after_talking, settings=settings, **ROUTES["encrypted"])) == routes
    )


@pytest.mark.parametrize("obstacle", ["refuses", "drops", "is silent"])
def test_a_pair_that_cannot_connect_is_relayed(obstacle, monkeypatch):
    monkeypatch.setattr(gate, "CONNECT_S", 0.2)
    monkeypatch.setattr(rendezvous, "ANSWER_S", 0.2 if obstacle == "is silent" else 600)
    with socket.socket() as wall, socket.socket() as filler, ThreadGang(2, LOOPBACK) as gang:
        wall.bind(("127.0.0.1", 0))
        if obstacle != "refuses":
            wall.listen(0 if obstacle == "drops" else 8)
            filler.connect(wall.getsockname())  # with its queue full, the kernel ignores the next
        for rank in (0, 1):
            redirect(gang, rank, addresses.tcp(*wall.getsockname()))
        assert gang.run(routes_after_talking) == ["relay"] * 2


@pytest.mark.parametrize("name", ["tcp", "encrypted"])
@pytest.mark.parametrize("has_card", [False, True])
def test_another_gang_or_token_is_refused(name, has_card):
    """The stranger dials rank 1's port as rank 0: with the token and an old card, or with the card and no token."""
    options = ROUTES[name]
    with ThreadGang(2, settings={0: OFF}, **options) as gang, zmq.Context() as context:
        card, stranger = card_of(gang, 1), context.socket(zmq.DEALER)
        stranger.linger = 0
        if "keys" in options:
            old_card = msgspec.structs.replace(card, secret=b"old")
            server_secret = gate.server_secret(options["keys"], card if has_card else old_card)
            keys = derive_keys("another " + TOKEN) if has_card else options["keys"]
            stranger.curve_serverkey = zmq.curve_public(server_secret)
            stranger.curve_publickey, stranger.curve_secretkey = keys.peer_public, keys.peer_secret
        elif not has_card:
            stranger.plain_username, stranger.plain_password = b"rank", b"old"
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with stranger, stranger.get_monitor_socket(events) as monitor:
            stranger.connect(card.address)
            assert gang.run(routes_after_talking) == ["staged"] * 2
            assert zmq.utils.monitor.recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
            stranger.disable_monitor()


@pytest.mark.parametrize("name", ["tcp", "encrypted"])
def test_the_token_encrypts_a_direct_link(name):
    with ThreadGang(2, settings={0: OFF}, **ROUTES[name]) as gang:
        tap = Relay(card_of(gang, 1).address)
        redirect(gang, 1, tap.address)
        assert gang.run(lambda comm: comm.allgather("a plain secret")) == [["a plain secret"] * 2] * 2
        tap.close()
    assert tap.recorded and (b"a plain secret" in tap.recorded) == (name == "tcp")


@pytest.mark.parametrize(
    ("fault", "rest"),
    [
        ("hang_up", lambda comm: comm.recv(1 - comm.rank)),
        ("hang_up", lambda comm: comm.rank or comm.send("lost", 1)),
        ("hang_up", lambda comm: comm.rank or comm.send(np.zeros(WINDOW - MIB, "u1"), 1)),
        ("cut", lambda comm: comm.rank or comm.send(np.zeros(WINDOW - MIB, "u1"), 1)),
    ],
)
def test_a_link_that_breaks_is_an_error(fault, rest, monkeypatch):
    monkeypatch.setattr(exchange, "LAST_PROBE_S", 0.02)
    monkeypatch.setattr(links.Links, "suspect", links.Links.abort)  # no broker here could name a better cause
    with ThreadGang(2, LOOPBACK, settings={0: OFF}, silence_s=2 if fault == "cut" else 60) as gang:
        tap = Relay(card_of(gang, 1).address)
        redirect(gang, 1, tap.address)
        met = threading.Barrier(2, getattr(tap, fault))

        def rank(comm):
            met.wait(60)
            rest(comm)

        with pytest.raises(CommError, match=r"the direct link from rank . to rank . broke"):
            gang.run(rank)
        tap.close()


def test_listening_settings():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(gf.ConnectError, match=f"cannot listen on 127.0.0.1:{port} .*in use"):
            ThreadGang(1, LOOPBACK, listen=f"127.0.0.1:{port}")
        with ThreadGang(2, LOOPBACK, listen=f"localhost:{port}-{min(port + 99, 65535)}", advertise="localhost") as gang:
            assert all(card_of(gang, rank).address.startswith("tcp://localhost:") for rank in (0, 1))
            assert gang.run(routes_after_talking) == ["staged"] * 2
    addresses.check("[::]:7600", "example.test:7601")
    for bad in [("", None), ("h:0", None), ("h:9-8", None), ("off", "h"), ("auto", "h:1"), ("h", "0.0.0.0")]:
        with pytest.raises(ValueError, match="--gang-"):
            addresses.check(*bad)
