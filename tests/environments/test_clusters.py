"""Clients with environments, on real clusters."""

import asyncio
import glob
import os
import signal
import subprocess
import sys

import psutil
import pytest
import uv
from msgspec.structs import replace

import grainflow as gf
from clusters import TcpCluster, eventually, in_background
from cuda_clusters import standin_environment
from grainflow_gpuworker.environments import store
from grainflow_protocol.environments.reading import read_env

SHORT_IDLE = "from grainflow_protocol.wire import limits\nlimits.IDLE_ENVIRONMENT_S = 0.2\n"


@pytest.fixture
def hosts(tmp_path, offline):
    with TcpCluster(tmp_path) as cluster:
        cluster.start_broker()
        yield cluster


def version(_=None):
    import sample

    return sample.VERSION


def gated_uv(folder):
    """The variables for a host whose builds wait until something is written to the returned pipe."""
    os.mkfifo(gate := folder / "gate")
    (script := folder / "slow-uv").write_text(
        f'#!/bin/sh\n[ "$3" = pip ] && cat {gate} >/dev/null\nexec {uv.find_uv_bin()} "$@"\n'
    )
    script.chmod(0o755)
    return gate, {"GRAINFLOW_UV": str(script)}


def test_clients_with_different_packages_share_a_host(offline):
    with (
        gf.LocalCluster(1, device="cpu") as cluster,
        gf.Client(cluster, env=["sample==1.0"]) as client,
        gf.Client(cluster) as plain,
    ):
        assert client.map(version, range(2)) == ["1.0", "1.0"]
        assert [worker.name for worker in plain.workers()] == ["local-0"]
        with pytest.raises(ModuleNotFoundError):
            plain.map(version, [0])


@pytest.mark.slow
def test_environments_take_turns_in_gangs_and_survive_restarts(hosts, tmp_path):
    hosts.start_worker("box", procs=2)
    old, new = hosts.client(env=["sample==1.0"]), hosts.client(env=["sample==2.0"])
    gangs = [in_background(each.gang, lambda comm: comm.allgather(version()), 2) for each in (old, new)]
    assert [gang.result(60) for gang in gangs] == [[["1.0"] * 2] * 2, [["2.0"] * 2] * 2]
    before, others = old.on_each_worker(os.getpid), new.on_each_worker(os.getpid)
    assert {worker.name for worker in old.restart_workers()} == before.keys() and len(before) == 2
    assert new.on_each_worker(os.getpid) == others
    assert old.map(version, range(3), checkpoint=tmp_path / "journal") == ["1.0"] * 3

    after = old.on_each_worker(os.getpid)
    hosts.signal_host(hosts.broker, signal.SIGKILL)
    hosts.start_broker()
    old.wait_for_workers(2, 60)
    assert old.on_each_worker(os.getpid) == after


@pytest.mark.slow
def test_a_failed_build_costs_only_its_host(hosts, tmp_path, caplog):
    (tmp_path / "empty").mkdir()
    hosts.start_worker(
        "bad", "--envs-only", UV_FIND_LINKS=str(tmp_path / "empty"), GRAINFLOW_ENV_DIR=str(tmp_path / "b")
    )
    client = hosts.client(env=["sample"])
    for call in lambda: client.map(version, [0]), lambda: client.wait_for_workers(1), lambda: client.on_each_worker(id):
        with pytest.raises(gf.BuildError, match=r"bad: cannot build the environment: No solution found"):
            call()
    hosts.start_worker("good", "--envs-only")
    eventually(client.workers)
    assert client.map(version, range(3)) == ["2.0"] * 3
    assert caplog.text.count("bad cannot build") == 1
    with pytest.raises(gf.NoWorkers, match='env="mine"'):
        hosts.client().map(abs, [0], wait=0)


@pytest.mark.slow
def test_a_build_holds_up_no_other_job_and_ends_with_its_host(hosts, tmp_path):
    gate, variables = gated_uv(tmp_path)
    host = hosts.start_worker("box", **variables)
    plain, client = hosts.client(), hosts.client(env=["sample"])
    waiting = in_background(client.map, version, [0])
    with gate.open("w"):
        assert plain.map(abs, [-1]) == [1]
        eventually(lambda: [job.note for job in plain.jobs()] == ["its environment is being set up on box"])
        with pytest.raises(gf.WorkerLost):  # the supervisor then ends stray processes, and must spare the build
            plain.map(os._exit, [1])
    assert waiting.result(60) == ["2.0"]

    hosts.client(env=["sample==1.0"])
    with gate.open("w"):
        started = psutil.Process(host.pid).children(recursive=True)
        host.kill()
        eventually(lambda: not any(map(is_alive, started)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_workers_leave_after_their_last_client(hosts):
    hosts.start_worker("box", "--envs-only", **hosts.patched(SHORT_IDLE))

    async def use():
        async with gf.AsyncClient(hosts.address, token=hosts.environment["GRAINFLOW_TOKEN"], env=["sample"]) as client:
            await client.wait_for_workers(1)
            return await client.on_each_worker(os.getpid)

    (pid,) = asyncio.run(use()).values()
    eventually(lambda: not psutil.pid_exists(pid))


@pytest.mark.slow
def test_an_isolated_job_gets_fresh_processes_that_end_with_it(hosts):
    def mark(_):
        was_marked, sys.marked = hasattr(sys, "marked"), True
        return was_marked, os.getpid()

    hosts.start_worker("box")
    client = hosts.client()
    runs = [client.map(mark, [0], isolate=isolate)[0] for isolate in (True, False, True, False)]
    assert [was_marked for was_marked, _ in runs] == [False, False, False, True]
    eventually(lambda: not any(psutil.pid_exists(pid) for _, pid in runs[::2]))
    assert hosts.client(env=["sample"]).gang(version, 1, isolate=True) == ["2.0"]


@pytest.mark.slow
def test_an_environment_follows_the_embedded_cluster_as_it_scales(offline):
    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster, env=["sample"]) as client:
        for count in 2, 1:
            cluster.scale(count)
            eventually(lambda count=count: len(client.workers()) == count)
            assert list(client.on_each_worker(version).values()) == ["2.0"] * count


@pytest.mark.slow
def test_a_gang_keeps_other_environments_off_its_device(hosts, tmp_path):
    hosts.start_worker("box")
    plain, client = hosts.client(), hosts.client(env=["sample"])
    client.wait_for_workers(1)
    os.mkfifo(gate := tmp_path / "gate")
    gang = in_background(plain.gang, lambda comm: gate.read_text(), 1)
    with gate.open("w"), pytest.raises(gf.NoWorkers, match="has the device"):
        client.map(version, [0], wait=0)
    assert (gang.result(60), client.map(version, [0])) == ([""], ["2.0"])


@pytest.mark.slow
def test_an_environment_that_cannot_run_a_worker_costs_its_host_nothing(hosts, wheels):
    wheels.add("broken", "1.0", files={"zmq.py": "raise ImportError('damaged')"})
    hosts.start_worker("box")
    with pytest.raises(gf.BuildError, match=r"box: cannot build the environment: .*ImportError: damaged"):
        hosts.client(env=["broken"]).map(abs, [0])
    assert hosts.client().map(abs, [-1]) == [1]


@pytest.mark.slow
def test_peers_without_the_feature_are_named_and_never_asked(hosts, tmp_path):
    old = hosts.patched("from grainflow_protocol.wire import features\nfeatures.ALL = ()\n")
    hosts.start_worker("box", **old)
    hosts.client().wait_for_workers(1)
    eventually(lambda: "connected to the broker" in (tmp_path / "worker-1.log").read_text())
    with pytest.raises(gf.NoWorkers, match="no host is new enough"):
        hosts.client(env=[]).map(abs, [0], wait=0.2)
    hosts.signal_host(hosts.broker, signal.SIGKILL)
    hosts.start_broker(**old)
    with pytest.raises(gf.VersionMismatch, match="too old for env="):
        hosts.client(env=[])
    with pytest.raises(gf.VersionMismatch, match="too old for isolate="):
        hosts.client().map(abs, [0], isolate=True)


@pytest.mark.slow
def test_a_gpu_host_runs_a_copy_on_its_card(hosts, tmp_path):
    hosts.start_worker("box", "--envs-only", device="cuda", **standin_environment(tmp_path))
    assert hosts.client(env="mine").map(lambda n: int(gf.device().xp.ones(n).sum()), [3], needs=gf.Needs(gpu=True)) == [
        3
    ]


@pytest.mark.slow
def test_a_package_that_differs_is_named_once(hosts, wheels, tmp_path):
    for place, release in ("client", "1.0"), ("host", "2.0"):
        for name, module in ("used-package", "used"), ("unused", "unused"):
            wheels.install(tmp_path / place / "site-packages", name, release, files={f"{module}.py": ""})
    hosts.start_worker("box", procs=2, PYTHONPATH=str(tmp_path / "host" / "site-packages"))
    hosts.client().wait_for_workers(2)
    hosts.client().on_each_worker(lambda: __import__("unused").__name__)
    source = "import grainflow as gf\ndef job():\n import used\nc = gf.Client()\nfor _ in 1, 2: c.on_each_worker(job)"
    script = hosts.run_script(source, PYTHONPATH=str(tmp_path / "client" / "site-packages"))
    assert script.wait(60) == 0
    (line,) = script.log.read_text().splitlines()
    assert "has used 2.0 and this client 1.0" in line


@pytest.mark.slow
def test_a_client_with_another_python_shares_the_cluster(tmp_path):
    """This one needs a package index."""
    other = "3.13" if sys.version_info[:2] == (3, 12) else "3.12"
    if not glob.glob(os.path.expanduser(f"~/.pyenv/versions/{other}*")):
        pytest.skip(f"pyenv has no Python {other}")
    variables = {"GRAINFLOW_ENV_DIR": str(tmp_path / "envs"), "UV_PYTHON_DOWNLOADS": "never"}
    with pytest.MonkeyPatch.context() as patch, TcpCluster(tmp_path, **variables) as hosts:
        for name, value in variables.items():
            patch.setenv(name, value)
        laptop = store.provide(replace(read_env([]), python=other))
        hosts.start_broker()
        hosts.start_worker("box")
        client = f"gf.Client({hosts.address!r}, env='mine')"
        source = f"import grainflow as gf, sys; print(*{client}.map(lambda _: sys.version, [0]))"
        theirs = in_background(subprocess.check_output, [laptop.python, "-c", source], env=hosts.environment, text=True)
        assert hosts.client().map(lambda _: sys.version, [0]) == [sys.version]
        assert theirs.result(100).startswith(other)
