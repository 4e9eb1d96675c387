"""No workers, and peers of another protocol, Python or NumPy: each is named."""

import pytest

import grainflow as gf
from clusters import eventually, in_background

OTHER_PYTHON = "from grainflow_protocol.wire import dialer; dialer.PYTHON = '3.99'"
OTHER_NUMPY = "from grainflow_protocol.wire import dialer; dialer.numpy_version = lambda: '99.0.0'"
OTHER_PROTOCOL = "from grainflow_protocol.wire import messages; messages.PROTOCOL = 999"


@pytest.mark.slow
def test_a_call_says_that_it_waits_for_a_worker_and_raises_only_if_told_to(tcp, caplog):
    tcp.start_broker()
    client = tcp.client()
    patient = in_background(client.map, abs, [-1])
    with pytest.raises(gf.NoWorkers, match=f"no worker is connected.*grainflow worker {tcp.address}"):
        client.map(abs, [-1], wait=0.1)
    eventually(lambda: "abs is waiting for a worker" in caplog.text)
    tcp.start_worker("late")
    assert patient.result(60) == [1]


def test_a_worker_with_another_python_is_named_and_given_nothing(tcp):
    tcp.start_broker()
    tcp.start_worker("odd", **tcp.patched(OTHER_PYTHON))
    client = tcp.client()
    client.wait_for_workers(1)
    with pytest.raises(gf.NoWorkers, match=r"no worker has Python 3\.\d+, as this client does \(odd has 3\.99\)"):
        client.map(abs, [-1], wait=0.1)
    tcp.start_worker("plain")
    assert set(client.map(lambda _: gf.device().name, range(50))) == {"plain"}


def test_a_worker_with_another_numpy_is_named_once_and_all_carry_on(tcp, caplog):
    tcp.start_broker()
    tcp.start_worker("odd", **tcp.patched(OTHER_NUMPY))
    tcp.start_worker("plain")
    client = tcp.client()
    client.wait_for_workers(2)
    for _ in range(3):
        assert client.map(abs, range(50)) == list(range(50))
    (warning,) = caplog.messages
    assert "worker odd has NumPy 99.0.0" in warning


def test_another_protocol_is_named_at_the_client_and_the_worker(tcp):
    tcp.start_broker(**tcp.patched(OTHER_PROTOCOL))
    host = tcp.start_worker("w")
    with pytest.raises(gf.VersionMismatch, match=r"protocol 999 .*same version of grainflow"):
        tcp.client(connect_timeout=60)
    assert host.wait(60) == 1
    assert "protocol 999" in host.log.read_text()
    assert "Traceback" not in host.log.read_text()


def test_a_cpu_worker_runs_on_a_system_without_per_thread_cpu_clocks(tcp):
    tcp.start_broker()
    tcp.start_worker("w", **tcp.patched("import time; del time.pthread_getcpuclockid"))
    assert tcp.client().map(abs, [-1], wait=20) == [1]
