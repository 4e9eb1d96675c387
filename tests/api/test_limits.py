"""Past a documented limit comes `LimitExceeded`, and up to it things work."""

import contextlib
import zlib

import numpy
import psutil
import pytest

import grainflow as gf
from grainflow_protocol.wire import limits


def past_the_limit():
    """An array that takes no memory unless someone copies it."""
    return numpy.broadcast_to(numpy.uint8(0), limits.PAYLOAD_BYTES + 1)


def test_a_client_s_open_jobs_are_limited_and_other_clients_are_not_affected(client):
    with gf.Client(client.address) as greedy, contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(greedy.job(abs, [-1])) for _ in range(limits.JOBS_PER_CLIENT)]
        assert [handle.result().results for handle in [job.start() for job in jobs]] == [[1]] * len(jobs)
        with pytest.raises(gf.LimitExceeded, match="at most 1024 open jobs"):
            greedy.map(abs, [-1])
        assert client.map(abs, [-1]) == [1]
        jobs[0].close()
        assert greedy.map(abs, [-1]) == [1]


def test_grains_and_lanes_are_limited(client):
    with pytest.raises(gf.LimitExceeded, match="grains"):
        client.imap(abs, range(limits.GRAINS + 1))
    with contextlib.closing(client.imap(abs, range(limits.GRAINS))) as stream:
        assert next(stream) == 0
    with pytest.raises(gf.LimitExceeded, match="lanes"):
        client.map(abs, [-1], lanes=limits.LANES + 1)


def test_an_oversize_item_argument_function_or_result_is_refused_before_it_is_copied(client):
    huge = past_the_limit()
    with pytest.raises(gf.LimitExceeded, match=r"item 1 .*the limit is 17,179,869,184"):
        client.map(len, ["small", huge])
    with client.job(lambda item, data: item, [0]) as job, pytest.raises(gf.LimitExceeded, match="argument 0"):
        job.run(huge)
    with pytest.raises(gf.LimitExceeded, match="huge"):
        client.map(lambda item: len(huge), [0])
    results = client.map(lambda item: past_the_limit() if item == 1 else item, range(3), errors="return")
    assert results[::2] == [0, 2]
    with pytest.raises(gf.LimitExceeded, match="the result of grain 1"):
        raise results[1]


def test_long_names_and_long_errors_do_not_break_a_frame(client):
    def grain(size):
        raise ValueError("x" * size)

    with pytest.raises(ValueError, match="xxx") as raised:
        client.map(grain, [2 * limits.FRAME_BYTES], name="\udc80" * 100_000)
    assert len(raised.value.args[0]) == 2 * limits.FRAME_BYTES


@pytest.mark.slow
def test_many_errors_and_many_arrays_fit(client):
    errors = client.map(lambda item: 1 // 0, range(1000), errors="return")
    assert [type(error) for error in errors] == [ZeroDivisionError] * 1000
    (arrays,) = client.map(lambda count: [numpy.full(limits.INLINE_PART_BYTES, 7, "u1") for _ in range(count)], [2000])
    assert sum(int(array[-1]) for array in arrays) == 7 * 2000


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", ["ipc", "tcp"])
def test_a_single_result_of_3_gib_arrives_whole(tcp, transport):
    def grain(size):
        array = numpy.arange(size // 8, dtype="u8")
        return array, zlib.crc32(array)

    if transport == "ipc":
        tcp.address = f"ipc://{tcp.folder}/s"
    tcp.start_broker()
    tcp.start_worker("w")
    ((array, checksum),) = tcp.client().map(grain, [3 << 30])
    assert array.nbytes == 3 << 30
    assert zlib.crc32(array) == checksum


@pytest.mark.slow
def test_jobs_and_rounds_leave_no_descriptor_or_thread_behind(tcp):
    broker, host, client = tcp.start_broker(), tcp.start_worker("w"), tcp.client()
    processes = [psutil.Process(pid) for pid in (broker.pid, host.pid, client.wait_for_workers(1)[0].pid)]

    def held_after(count):
        with client.job(pow, range(3)) as job:
            for number in range(count):
                assert job.run(2).results == client.map(lambda item: item * item, range(3)), number
        return [(process.num_fds(), process.num_threads()) for process in processes]

    assert held_after(5) == held_after(200)
