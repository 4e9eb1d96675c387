"""Without the token nobody submits, joins, reads or poses as the broker. With it, clients stay apart."""

import os
import random
import socket
import stat
import traceback

import msgspec
import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

import grainflow as gf
from clusters import TOKEN, TcpCluster, eventually, in_background, pids
from grainflow_protocol.settings import host_and_port
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.dialer import PYTHON
from grainflow_protocol.wire.keys import derive_keys
from grainflow_protocol.wire.link import GREETING, Link
from logbook import Logbook, squares
from peers import dealer, raw_client

OTHER_TOKEN = "another token, which is just as long as the first"
ZMTP_3 = b"\xff" + bytes(8) + b"\x7f\x03\x01"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with TcpCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_broker()
        cluster.host = cluster.start_worker("w")
        cluster.user = cluster.client()
        cluster.user.wait_for_workers(1)
        yield cluster


def assert_unharmed(cluster):
    assert list(pids(cluster.user)) == ["w"]
    assert cluster.user.map(abs, [-1, -2]) == [1, 2]
    assert "Traceback" not in cluster.broker.log.read_text()


def joining_frames():
    link = Link()
    link.send(m.Hello("worker", 1, PYTHON, name="stranger", hardware=m.Hardware("cpu", "", "", 1, 1)))
    return link.take_frames()


def test_a_wrong_or_missing_token_is_named_with_its_remedy(cluster):
    host = cluster.start_worker("stranger", GRAINFLOW_TOKEN=OTHER_TOKEN)
    with pytest.raises(gf.AuthError, match=r"another token.*grainflow token"):
        cluster.client(token=OTHER_TOKEN, connect_timeout=60)
    with pytest.raises(gf.AuthError, match=r"no token was found.*grainflow token"):
        cluster.client(token=None)
    with pytest.warns(RuntimeWarning, match="insecure"), pytest.raises(gf.AuthError, match="requires its token"):
        cluster.client(insecure=True, connect_timeout=60)
    assert host.wait(60) == 1
    assert "another token" in host.log.read_text()
    assert "stranger" not in cluster.broker.log.read_text()


def test_the_broker_s_public_key_admits_nobody(cluster):
    keys = msgspec.structs.replace(derive_keys(OTHER_TOKEN), broker_public=derive_keys(TOKEN).broker_public)
    events = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED
    with dealer(cluster.address, keys) as (peer, connect), peer.get_monitor_socket(events) as monitor:
        connect()
        assert recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH
        peer.disable_monitor()
    eventually(lambda: "wrong token" in cluster.broker.log.read_text())
    assert_unharmed(cluster)


def exchange(address, data):
    """Send raw bytes, and return all that comes back before the broker hangs up."""
    with socket.create_connection(host_and_port(address), timeout=30) as connection:
        answer = b""
        try:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            while more := connection.recv(65536):
                answer += more
        except TimeoutError:
            raise
        except OSError:
            pass
        return answer


def test_older_zeromq_dialects_which_have_no_security_are_refused(cluster):
    frames = joining_frames()
    first = b"\x01\x00" + b"".join(bytes([len(frame) + 1, 0]) + frame for frame in frames)
    second = b"\xff" + bytes(8) + b"\x7f\x01\x05\0\0" + b"".join(bytes([0, len(frame)]) + frame for frame in frames)
    for data in (first, second):
        assert GREETING not in exchange(cluster.address, data)
    assert "stranger" not in cluster.broker.log.read_text()
    assert_unharmed(cluster)


def test_noise_from_a_peer_without_the_token_never_stops_the_broker(cluster):
    draw = random.Random(1)
    curve = ZMTP_3 + b"CURVE".ljust(52, b"\0")
    openings = [b"", b"GET / HTTP/1.1\r\n\r\n", ZMTP_3, ZMTP_3 + b"NULL".ljust(52, b"\0"), curve]
    openings += [curve + b"\x04\xc8\x05HELLO\x01\x00", curve + b"\x06" + (1 << 62).to_bytes(8), curve + b"\x04\x00"]
    for _ in range(200):
        noise = draw.randbytes(draw.choice([0, 1, 7, 192, 5000]))
        assert GREETING not in exchange(cluster.address, draw.choice(openings) + noise)
    assert_unharmed(cluster)


@pytest.mark.parametrize(
    "frames",
    [[b""], [b"\xc1"], [b"\x91" * 100_000], [b"\xdd\xff\xff\xff\xff"], [GREETING], [b"\x90", b"\x90", b"\x00"]],
    ids=["empty", "not msgpack", "nested", "endless list", "second greeting", "several parts"],
)
def test_a_malformed_frame_from_a_peer_with_the_token_drops_only_that_peer(cluster, frames):
    with raw_client(cluster.address) as peer:
        peer.send(m.Open(1, m.JobSpec(rounds=True)))
        peer.socket.send_multipart(frames)
        assert "malformed frame" in peer.expect(m.Goodbye).reason
        assert cluster.user.jobs() == []
    assert_unharmed(cluster)


def test_an_oversize_frame_drops_only_its_sender(cluster):
    with raw_client(cluster.address) as peer:
        peer.send(m.Open(1, m.JobSpec(rounds=True)))
        eventually(cluster.user.jobs)
        peer.socket.send(bytes(limits.FRAME_BYTES + 1))
        eventually(lambda: not cluster.user.jobs())
    assert_unharmed(cluster)


def test_a_client_can_neither_read_nor_cancel_another_s_job(cluster, tmp_path):
    book = Logbook(tmp_path)
    answer = in_background(cluster.user.map, book.square, range(20))
    eventually(book.holders)
    (job,) = [int(job.id, 16) for job in cluster.user.jobs()]
    with raw_client(cluster.address) as peer:
        for message in (
            m.Stop(job, 1),
            m.Credit(job, 1 << 40, 0),
            m.Close(job),
            m.Open(job, m.JobSpec()),
            m.Close(job),
        ):
            peer.send(message)
        peer.send(m.StatusRequest(1))
        assert len(peer.expect(m.Status).jobs) == 1
        book.release()
        assert answer.result(60) == squares(20)
        peer.send(m.StatusRequest(2))
        assert isinstance(peer.expect(m.Status | m.Results), m.Status)
    assert book.counts() == dict.fromkeys(range(20), 1)


def test_the_wire_shows_neither_data_nor_token(cluster):
    relay = cluster.relay()
    secret = b"a secret item " * 10
    assert cluster.client(relay.address).map(bytes.upper, [secret], name="a secret name") == [secret.upper()]
    assert len(relay.recorded) > 2 * len(secret)
    for text in (b"secret", b"SECRET", GREETING, TOKEN.encode()):
        assert text not in relay.recorded


def test_a_broker_without_the_token_is_told_nothing(tcp):
    for flags in ([], ["--insecure"]):
        tcp.address = "tcp://127.0.0.1:0"
        tcp.start_broker(*flags, GRAINFLOW_TOKEN=OTHER_TOKEN)
        relay = tcp.relay()
        with pytest.raises(gf.AuthError, match="runs with --insecure" if flags else "another token"):
            tcp.client(relay.address, connect_timeout=60)
        assert relay.recorded
        assert GREETING not in relay.recorded


def test_insecure_must_be_asked_for_at_every_end_and_each_warns(tcp):
    broker = tcp.start_broker("--insecure", GRAINFLOW_TOKEN="")
    host = tcp.start_worker("w", "--insecure", GRAINFLOW_TOKEN="")
    relay = tcp.relay()
    with pytest.warns(RuntimeWarning, match="anyone who can reach the broker"):
        client = tcp.client(relay.address, token=None, insecure=True)
    assert client.map(bytes.upper, [b"a secret"]) == [b"A SECRET"]
    assert b"A SECRET" in relay.recorded
    assert all("WARNING insecure" in process.log.read_text() for process in (broker, host))


def test_the_token_is_in_no_log_status_traceback_or_argument(cluster):
    status = cluster.run("status", cluster.address, "--json")
    shown = [repr(cluster.user), repr(cluster.user.workers())]
    for fail in (
        lambda: cluster.user.map(int, ["x"]),
        lambda: cluster.client(token=TOKEN + "\nand a second line"),
        lambda: cluster.client(token=TOKEN + "!", connect_timeout=60),
    ):
        with pytest.raises((ValueError, gf.AuthError)) as raised:
            fail()
        shown += traceback.format_exception(raised.value)
    assert status.wait(60) == 0
    shown += [log.read_text() for log in cluster.folder.glob("*.log")]
    for pid in (cluster.broker.pid, cluster.host.pid, pids(cluster.user)["w"]):
        shown += psutil.Process(pid).cmdline()
    keys = derive_keys(TOKEN)
    for secret in (TOKEN, keys.broker_secret.decode(), keys.peer_secret.decode()):
        assert secret not in "\n".join(shown)


def test_an_embedded_cluster_is_open_to_its_owner_alone(client):
    path = client.address.removeprefix("ipc://")
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
    assert stat.S_IMODE(os.stat(os.path.dirname(path)).st_mode) == 0o700


def test_only_the_broker_listens(cluster):
    def ports(process):
        return [each.laddr.port for each in process.net_connections("inet") if each.status == psutil.CONN_LISTEN]

    supervisor = psutil.Process(cluster.host.pid)
    script = cluster.run_script(
        "import time, grainflow as gf; c = gf.Client(); print('up', flush=True); time.sleep(60)"
    )
    eventually(lambda: "up" in script.log.read_text())
    (worker,) = supervisor.children()
    assert ports(psutil.Process(cluster.broker.pid)) == [host_and_port(cluster.address)[1]]
    assert [ports(process) for process in (supervisor, worker, psutil.Process(script.pid))] == [[], [], []]
