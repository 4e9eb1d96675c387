"""`job.trace` and `print(round)`."""

import asyncio
import itertools
import json
import re
import signal
import threading
import time

import pytest

import grainflow as gf
from clusters import eventually
from cuda_clusters import standin_cluster
from grainflow_protocol.wire import limits
from standin_device import Card


def tracks(path):
    """(process, thread) to its spans. Those of one track must not overlap, or Perfetto drops them."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(e["name"], e["tid"] or e["pid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    found = {}
    for span in (event for event in events if event["ph"] == "X"):
        found.setdefault((names["process_name", span["pid"]], names["thread_name", span["tid"]]), []).append(span)
    for spans in found.values():
        assert all(0 <= a["ts"] < a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(spans))
    return found


def grains_of(spans, round):
    details = [span["args"] for span in spans if span["args"].get("grains") and span["args"]["round"] == round]
    return sorted(each["first_grain"] + at for each in details for at in range(each["grains"]))


@pytest.mark.parametrize("reduce", [None, gf.add])
def test_a_trace_has_a_track_per_lane_and_every_grain_once(tmp_path, reduce):
    def meet(item):
        gf.device().state.wait(30)
        return item

    name = '"<b>'
    with (
        gf.LocalCluster(1, device="cpu") as cluster,
        gf.Client(cluster) as client,
        client.job(meet, range(3), reduce, name=name, lanes=3, setup=lambda device: threading.Barrier(3)) as job,
    ):
        job.run(), job.run()
    job.trace(tmp_path / "trace.json")  # with the cluster gone
    found = tracks(tmp_path / "trace.json")
    assert [span["name"] for span in found.pop((name, "rounds"))] == ["round 0", "round 1"]
    assert list(found) == [("local-0", f"lane {lane}") for lane in range(3)]
    assert found["local-0", "lane 0"][0]["name"] == "load and setup"
    assert [grains_of(itertools.chain(*found.values()), round) for round in (0, 1)] == [[0, 1, 2]] * 2


@pytest.mark.slow
def test_a_trace_joins_clocks_that_differ_and_outlasts_workers_and_brokers(tcp, tmp_path):
    skew = "import time\nclock = time.{0}\ntime.{0} = lambda: clock() + 5000"
    tcp.start_broker()
    worker = tcp.start_worker("gone", **tcp.patched(skew.format("perf_counter")))
    with tcp.client().job(time.sleep, [0.05] * 2, name="job") as job:
        job.run()
        tcp.signal_host(worker, signal.SIGKILL)
        tcp.signal_host(tcp.broker, signal.SIGKILL)
        tcp.start_broker(**tcp.patched(skew.format("monotonic")))
        tcp.start_worker("new")
        job.run()
        job.trace(tmp_path / "trace.json")
    found = tracks(tmp_path / "trace.json")
    rounds = found["job", "rounds"]
    assert rounds[1]["ts"] < 100e6
    for round, name in zip(rounds, ("gone", "new"), strict=True):
        for span in found[name, "lane 0"][1:]:
            assert span["dur"] >= 50_000 and round["ts"] < span["ts"] + span["dur"] / 2 < round["ts"] + round["dur"]


def test_a_trace_shows_a_round_that_is_running_and_keeps_only_the_latest(client, tmp_path, monkeypatch):
    path = tmp_path / "trace.json"
    with client.job(time.sleep, [0.01] * 100_000) as job:
        job.start()
        eventually(lambda: job.trace(path) or len(tracks(path)) > 1)
    monkeypatch.setattr(limits, "TRACE_BYTES", 20_000)

    async def many_rounds():
        async with gf.AsyncClient(client.address) as other, other.job(abs, [1]) as job:
            for _ in range(100):
                await job.run()
            await job.trace(str(path))

    asyncio.run(many_rounds())
    rounds = tracks(path)["abs", "rounds"]
    assert 5 < len(rounds) < 50 and rounds[-1]["name"] == "round 99"
    assert json.loads(path.read_text())["otherData"]["is_whole"] is False


@pytest.mark.parametrize("raises", [False, True])
def test_a_round_says_who_computed_and_who_waited(client, raises):
    def nap(seconds):
        time.sleep(seconds)
        assert not raises

    with client.job(nap, [0.2], setup=lambda device: None if raises else time.sleep(0.05), errors="return") as job:
        round = job.run()
    idle, busy = sorted(round.times.values())
    assert busy.compute > 0.19 and busy.setup >= (0 if raises else 0.045) and sum(busy) == pytest.approx(round.seconds)
    assert idle == (0, 0, 0, round.seconds)
    title, headings, *rows = str(round).splitlines()
    assert re.fullmatch(r"Round 0: 1 grain in [\d.]+ m?s, 0 moved", title)
    assert headings.split()[:6] == ["worker", "grains", "compute", "transfer", "setup", "waiting"]
    assert [row.split()[0] for row in rows] == ["local-0", "local-1", "mean"]


def test_a_round_of_no_grains_prints(client):
    with client.job(abs, []) as job:
        assert str(job.run()).startswith("Round 0: 0 grains in ")


def test_a_slow_network_shows_as_transfer(tcp):
    tcp.start_broker()
    tcp.start_worker("far", address=tcp.relay(bytes_per_s=4e6).address)
    with tcp.client().job(bytes, [1_000_000]) as job:
        times = job.run().times["far"]
    assert times.transfer > 0.15


def test_copies_to_a_device_show_as_transfer(tmp_path):
    def copy(_):
        import numpy

        gf.device().upload(numpy.zeros(1000, "uint8"))

    with standin_cluster(tmp_path, cards=[Card(copy_bytes_per_s=5000)]) as cluster, gf.Client(cluster) as client:
        round = client.job(copy, [0]).run()
    times = round.times["local-0"]
    assert round.transfer_seconds == pytest.approx(0.2, rel=0.1) and times.transfer > 0.1
