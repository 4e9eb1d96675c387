"""Large items, results and files pass the broker by where they can, and no fault of a route loses or leaks any."""

import contextlib
import operator
import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

import grainflow as gf
from clusters import TOKEN, eventually, pids
from file_clusters import FAR
from grainflow_protocol.wire import limits

MIB = 1 << 20
OLDER = """
from grainflow_protocol.wire import features, link
features.ALL = tuple(name for name in features.ALL if name != features.DIRECT)
link._decode = link.msgspec.msgpack.Decoder(list[tuple[link.ANY_MESSAGE, list[bytes | int]]]).decode
from grainflow_protocol.transfer.worker_end import WorkerEnd
WorkerEnd.send = lambda self, *sent: self._to_broker(*sent)
WorkerEnd.receive = lambda self, *received: self._to_worker(*received)
"""
# As behind a firewall that drops packets: nothing fails, and nothing arrives.
WALLED = """
from grainflow_protocol.transfer.gate import Gate
Gate.dial = lambda *_: "tcp://127.0.0.1:1"
"""
STREAMING = """
import numpy as np, grainflow as gf
with gf.Client() as client:
    for index, result in enumerate(client.imap(np.negative, (np.full(1 << 18, at) for at in range(200)))):
        assert (result == -index).all()
        print(index, flush=True)
        if index == 20:
            import os, signal
            os.kill(os.getpid(), signal.SIGSTOP)
"""
SHORT_OF_DESCRIPTORS = """
import contextlib, os, resource
import numpy as np, grainflow as gf
with gf.Client() as client:
    client.map(len, [bytes(100_000)])
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    files = []
    with contextlib.suppress(OSError):
        while True:
            files.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(4):
        os.close(files.pop())
    assert all((result == -1).all() for result in client.map(np.negative, [np.ones(1 << 18)] * 4))
    files += [os.open(os.devnull, os.O_RDONLY) for _ in range(4)]
    for file in files:
        os.close(file)
"""


def arrays(count, size=MIB):
    return [np.random.default_rng(seed).integers(256, size=size + seed, dtype="u1") for seed in range(count)]


def check(results, items):
    assert [np.array_equal(result, ~item) for result, item in zip(results, items, strict=True)] == [True] * len(items)


def segments(pid):
    return {
        line.split(":")[-1] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "grainflow-link" in line
    }


def ports(pid):
    return [each.laddr for each in psutil.Process(pid).net_connections() if each.status == psutil.CONN_LISTEN]


@contextlib.contextmanager
def watched_client(tcp, **options):
    """A client, and a function that gives the bytes that an action sends to the broker or gets from it."""
    relay = tcp.relay()

    def relayed_bytes(action):
        before = len(relay.recorded)
        action()
        return len(relay.recorded) - before

    with gf.Client(relay.address, **{"token": TOKEN} | options) as client:
        yield client, relayed_bytes


def await_direct(client, relayed_bytes):
    """Until a map passes the broker by. The first may not, since it waits only a moment for its link."""
    items = arrays(6)
    eventually(lambda: relayed_bytes(lambda: check(client.map(np.invert, items), items)) < MIB)


@pytest.mark.filterwarnings("ignore:insecure")
@pytest.mark.parametrize(
    ("mode", "listen", "flags"),
    [("auto", "auto", ()), ("tcp", "auto", ()), ("tcp", "off", ()), ("auto", "off", ("--insecure",))],
)
def test_whichever_end_can_be_reached_arrays_pass_the_broker_by(tcp, mode, listen, flags):
    tcp.start_broker(*flags)
    tcp.start_worker("w", "--gang-listen", listen, *flags, GRAINFLOW_DIRECT=mode)
    with watched_client(tcp, **({"token": None, "insecure": True} if flags else {})) as (client, relayed_bytes):
        await_direct(client, relayed_bytes)
        worker = pids(client)["w"]
        assert len(ours := segments(worker)) == (mode == "auto") and ours <= segments(os.getpid())
        assert len(ports(worker)) == (listen == "auto")
    assert not ours & segments(os.getpid())
    eventually(lambda: not segments(worker) and not ports(worker))


def test_results_are_the_users_to_keep_and_change(client):
    items = [*arrays(24), *arrays(2, 3 * limits.LINK_WINDOW_BYTES)]
    kept = client.map(np.invert, items)
    for result in kept[::2]:
        result[:] = 0
    check(client.map(lambda item: np.invert(item, out=item), items), items)
    check(kept[1::2], items[1::2])
    assert not any(result.any() for result in kept[::2])
    assert segments(os.getpid())


def test_state_and_reductions_take_the_same_routes(client):
    class Accumulator(gf.Grain):
        def init(self):
            self.total = self.item.copy()

        def input(self, step):
            self.total += step

        def result(self):
            return self.total

    items = [item[:MIB] for item in arrays(6)]
    assert np.array_equal(client.map_reduce(np.invert, items, operator.xor), np.bitwise_xor.reduce([~a for a in items]))
    with client.job(Accumulator, items) as job:
        for total in (1, 2, 3):
            assert all(map(np.array_equal, job.run(1).results, [item + total for item in items]))
        assert all(np.array_equal(grain.total, items[grain.index] + 3) for grain in job.grains())


def test_workers_that_cannot_link_share_a_job_with_one_that_can(tcp):
    tcp.start_broker()
    tcp.start_worker("open")
    tcp.start_worker("off", GRAINFLOW_DIRECT="off")
    tcp.start_worker("older", **tcp.patched(OLDER))
    tcp.start_worker("walled", "--gang-listen", "off", **tcp.patched(WALLED))
    client, items, helpers = tcp.client(), arrays(24), set()
    processes = {worker.name: worker.pid for worker in client.wait_for_workers(4)}

    def invert(item):
        return gf.device().name, ~item

    def all_have_helped():
        names, results = zip(*client.map(invert, items), *client.imap(invert, iter(items)), strict=True)
        check(results, items + items)
        helpers.update(names)
        return helpers == set(processes)

    eventually(all_have_helped)
    assert pids(client) == processes and not segments(processes["off"])


@pytest.mark.parametrize("mode", ["auto", pytest.param("tcp", marks=pytest.mark.slow)])
def test_each_result_arrives_though_a_link_a_worker_and_the_broker_die(tcp, mode):
    tcp.start_broker()
    tcp.start_worker("w", procs=2, GRAINFLOW_DIRECT=mode)
    client, items, results = tcp.client(), arrays(12) * 12, []
    connection, before = client._connection, segments(os.getpid())
    victim = client.wait_for_workers(2)[0].pid
    for result in client.imap(np.invert, items):
        results.append(result)
        if len(results) in (10, 20, 30):
            with connection:
                connection._links.drop()
        elif len(results) == 60:
            os.kill(victim, signal.SIGKILL)
        elif len(results) == 90:
            tcp.signal_host(tcp.broker, signal.SIGKILL)
            tcp.start_broker()
    check(results, items)
    eventually(lambda: connection._transfers.is_empty and len(segments(os.getpid()) - before) <= 2)


@pytest.mark.parametrize("ending", [signal.SIGKILL, pytest.param(signal.SIGCONT, marks=pytest.mark.slow)])
def test_a_client_that_freezes_in_a_transfer_holds_nobody_up(tcp, ending):
    tcp.start_broker()
    tcp.start_worker("w")
    script, other, items = tcp.run_script(STREAMING), tcp.client(), arrays(4)
    eventually(lambda: psutil.Process(script.pid).status() == psutil.STATUS_STOPPED)
    theirs, worker = segments(script.pid), pids(other)["w"]
    check(other.map(np.invert, items), items)
    if ending == signal.SIGKILL:
        script.kill()
    eventually(lambda: not theirs & segments(worker))
    script.send_signal(ending)
    assert theirs and script.wait(60) == (0 if ending == signal.SIGCONT else -ending), script.log.read_text()


def test_an_idle_link_gives_its_memory_back_and_is_made_again(tcp, monkeypatch):
    tcp.start_broker()
    tcp.start_worker("w")
    with watched_client(tcp) as (client, relayed_bytes):
        await_direct(client, relayed_bytes)
        ours = segments(worker := pids(client)["w"])
        with monkeypatch.context() as patch:
            patch.setattr(limits, "DIRECT_IDLE_S", 0.0)
            eventually(lambda: not segments(worker) and not ours & segments(os.getpid()))
        await_direct(client, relayed_bytes)


def test_files_go_straight_and_survive_the_loss_of_their_link(tcp, tmp_path, monkeypatch):
    from grainflow.shipping import inputs, outputs

    def reverse(file):
        Path(gf.output("reversed")).write_bytes(Path(file).read_bytes()[::-1])

    def copy():
        Path("input").write_bytes(data := os.urandom(28 * MIB))
        client.map(reverse, [gf.File("input")])
        assert Path("reversed").read_bytes() == data[::-1]

    def dropping(function):
        calls = []

        def call(*arguments):
            calls.append(None)
            if len(calls) == 6:
                with client._connection.pump.lock:
                    client._connection._links.drop()
            return function(*arguments)

        return call

    monkeypatch.chdir(tmp_path)
    tcp.start_broker("--insecure")
    tcp.start_worker("w", "--insecure", TMPDIR=str(tmp_path), GRAINFLOW_DIRECT="tcp", **FAR)
    with pytest.warns(match="insecure"), watched_client(tcp, token=None, insecure=True) as (client, relayed_bytes):
        eventually(lambda: relayed_bytes(copy) < MIB)
        monkeypatch.setattr(inputs, "read", dropping(inputs.read))
        monkeypatch.setattr(outputs.OutputFolder, "deliver", dropping(outputs.OutputFolder.deliver))
        copy()


def test_a_client_that_is_short_of_descriptors_keeps_them_and_uses_the_relay(tcp):
    tcp.start_broker()
    tcp.start_worker("w")
    script = tcp.run_script(SHORT_OF_DESCRIPTORS)
    assert script.wait(60) == 0, script.log.read_text()


def test_a_bad_setting_is_named(tcp, monkeypatch):
    worker = tcp.start_worker("w", address="tcp://127.0.0.1:1", GRAINFLOW_DIRECT="yes")
    monkeypatch.setenv("GRAINFLOW_DIRECT", "yes")
    with pytest.raises(ValueError, match=(text := "GRAINFLOW_DIRECT must be auto, tcp or off, not 'yes'")):
        gf.Client()
    assert worker.wait(60) and text in worker.log.read_text()
