"""The embedded cluster, as scripts use it."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import grainflow as gf
from clusters import eventually
from scripts import run_script, script_environment, start_script


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def temporary_folder():
    """Short enough to hold a socket, which pytest's own may not be."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder


def test_a_script_needs_no_main_guard_and_may_use_the_modules_beside_it(tmp_path):
    (tmp_path / "client.py").write_text("def double(x):\n    return 2 * x\n")
    (tmp_path / "broker.py").write_text("OFFSET = 1\n")
    source = """
        import sys
        import grainflow as gf
        from client import double

        print("started")

        class Box:
            def __init__(self, value):
                self.value = value

        def work(box):
            import broker
            return Box(double(box.value) + broker.OFFSET)

        client = gf.Client()
        [box] = client.map(work, [Box(20)])
        print(type(box) is Box, box.value, {worker.kind for worker in client.workers()})
        print({"cupy", "rich", "click", "IPython", "numpy"} & set(sys.modules))
    """
    assert run_script(tmp_path, source).splitlines() == ["started", "True 41 {'cpu'}", "set()"]


def test_code_typed_at_the_prompt_works(tmp_path):
    typed = "import grainflow as gf\nclient = gf.Client()\ndef f(x):\n    return x + 1\n\nclient.map(f, [1, 2])\n"
    command = [sys.executable, "-i"]
    done = subprocess.run(command, input=typed, env=script_environment(), cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[2, 3]\n", done.stderr


def test_importing_loads_nothing_heavy_and_needs_nothing_of_linux(tmp_path, tcp):
    tcp.start_broker()
    tcp.start_worker("far")
    source = """
        import sys
        sys.modules.update(uvloop=None, fcntl=None, termios=None)
        import grainflow as gf
        print(sorted({"cupy", "numpy", "rich", "click", "IPython", "zmq", "pynvml"} & set(sys.modules)))
        assert all(getattr(gf, name) for name in gf.__all__)
        with gf.Client() as client:
            print(client.cluster, client.map(lambda _: gf.device().name, [0]))
    """
    output = run_script(
        tmp_path, source, GRAINFLOW_ADDRESS=tcp.address, GRAINFLOW_TOKEN=tcp.environment["GRAINFLOW_TOKEN"]
    )
    assert output.splitlines() == ["[]", "None ['far']"]


@pytest.mark.parametrize("ending", ["close", "exit", "drop", "SIGKILL", "SIGKILL while starting"])
def test_nothing_is_left_behind(tmp_path, temporary_folder, ending):
    source = f"""
        import os, subprocess, sys, time
        import grainflow as gf

        def stubborn(_):
            subprocess.Popen(["sleep", "600"])
            open({str(tmp_path / "running")!r}, "w").close()
            time.sleep(600)

        client = gf.Client()
        handle = client.job(stubborn, [0]).start()
        ending = input()
        if ending == "close":
            client.close()
        if ending == "drop":
            del client, handle
        if ending != "exit":
            input()
    """
    with start_script(tmp_path, source, TMPDIR=temporary_folder) as script:
        eventually(lambda: list(Path(temporary_folder).glob("grainflow-*")))
        if "starting" not in ending:
            eventually((tmp_path / "running").exists)
        started = psutil.Process(script.pid).children(recursive=True)
        if "SIGKILL" in ending:
            script.kill()
        else:
            print(ending, file=script.stdin, flush=True)
        eventually(lambda: not any(map(is_running, started)) and not os.listdir(temporary_folder))
        script.kill()
        assert started and script.communicate(timeout=30) == ("", "")  # which also waits for all that share the pipes


def test_scale_starts_and_drains_workers_under_a_running_job():
    def names():
        return sorted(worker.name for worker in client.workers())

    with gf.LocalCluster(1, device="cpu") as cluster, gf.Client(cluster.address) as client:
        assert Path(cluster.address.removeprefix("ipc://")).parent.stat().st_mode & 0o077 == 0
        results = client.imap(lambda x: time.sleep(0.001) or x, range(1000))
        cluster.scale(3)
        assert names() == ["local-0", "local-1", "local-2"]
        pids = {worker.pid for worker in client.workers()}
        cluster.scale(1)
        assert names() == ["local-0"]
        eventually(lambda: sum(map(psutil.pid_exists, pids)) == 1)
        assert list(results) == list(range(1000))
        with pytest.raises(ValueError, match="at least 0"):
            cluster.scale(-1)
    with pytest.raises(gf.GrainflowError, match="cluster is closed"):
        cluster.scale(1)
    with pytest.raises(gf.GrainflowError, match="cluster is closed"):
        gf.Client(cluster)


def test_workers_inherit_nothing_of_the_clients_state(client):
    def look(_):
        return "_pytest" in sys.modules, os.environ["OPENBLAS_NUM_THREADS"]

    assert client.map(look, [0]) == [(False, "1")]


def test_a_fork_neither_uses_nor_stops_the_cluster(tmp_path):
    source = """
        import os, sys
        import grainflow as gf

        with gf.LocalCluster(1) as cluster, gf.Client(cluster) as client:
            if not os.fork():
                try:
                    client.map(abs, [1])
                except gf.GrainflowError as error:
                    print("fork" in str(error))
                sys.exit()
            os.wait()
            print(client.map(abs, [-1]))
    """
    assert run_script(tmp_path, source, PYTHONWARNINGS="ignore").split() == ["True", "[1]"]


@pytest.mark.parametrize("device", ["tpu", "cuda"])
def test_a_device_that_is_not_there_is_named(monkeypatch, temporary_folder, device):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(tempfile, "tempdir", temporary_folder)
    with pytest.raises(gf.DeviceError, match=f"(?i){device}"):
        gf.LocalCluster(device=device)
    assert not os.listdir(temporary_folder)


def test_ctrl_c_cancels_the_job_and_keeps_the_client(tmp_path):
    source = f"""
        import time
        import grainflow as gf

        def slow(_):
            open({str(tmp_path / "running")!r}, "w").close()
            time.sleep(0.01)
            return 1

        many = range(10**6)
        with gf.LocalCluster(1) as cluster, gf.Client(cluster) as client, client.job(slow, many) as job:
            for call in (
                lambda: client.map(slow, many),
                lambda: list(client.imap(slow, iter(many))),
                lambda: client.map_reduce(slow, many, gf.add),
                job.run,
                lambda: job.start().result(),
                lambda: client.map(lambda x: slow(x) and time.sleep(600), [0]),
            ):
                try:
                    call()
                except KeyboardInterrupt:
                    print(client.map(abs, [-1]), [record for record in client.jobs() if record.state != "idle"])
                input()
    """
    with start_script(tmp_path, source) as script:
        for _ in range(6):
            eventually((tmp_path / "running").exists)
            os.killpg(script.pid, signal.SIGINT)
            assert script.stdout.readline() == "[1] []\n"
            (tmp_path / "running").unlink()
            print(file=script.stdin, flush=True)
        assert script.communicate(timeout=30) == ("", "") and script.returncode == 0
