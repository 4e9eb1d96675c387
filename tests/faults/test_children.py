"""The processes that a grain starts end with it, however it ends."""

import contextlib
import subprocess

import psutil
import pytest

import grainflow as gf
from clusters import eventually, pids

pytestmark = pytest.mark.slow


def start_children(path):
    """One as usual, and one that has its own session and environment, and whose parent has gone."""
    near = subprocess.Popen(["sleep", "100"])
    script = "sleep 100 >/dev/null & echo $!"
    far = subprocess.check_output(["/bin/sh", "-c", script], start_new_session=True, text=True)
    bare = subprocess.Popen(["/bin/sleep", "100"], env={}, start_new_session=True)
    path.with_suffix(".new").write_text(f"{near.pid} {far} {bare.pid}")
    path.with_suffix(".new").rename(path)
    near.wait()


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("end", ["timeout", "cancel", "kill the worker", "kill the supervisor", "stop the host"])
def test_they_end_with_their_grain(tcp, tmp_path, end):
    tcp.start_broker()
    host, client, path = tcp.start_worker("w"), tcp.client(), tmp_path / "children"
    handle = client.job(start_children, [path], timeout=3 if end == "timeout" else None).start()
    eventually(path.exists)
    children = [psutil.Process(int(pid)) for pid in path.read_text().split()]
    try:
        if end == "timeout":
            with pytest.raises(gf.GrainTimeout):
                handle.result(60)
        elif end == "cancel":
            handle.cancel()
        elif end == "kill the worker":
            psutil.Process(pids(client)["w"]).kill()
        elif end == "kill the supervisor":
            host.kill()
            children[2].kill()  # nothing is left by which to know it
        else:
            host.terminate()
            eventually(lambda: "signal again" in host.log.read_text())
            host.terminate()
        eventually(lambda: not any(map(is_running, children)))
    finally:
        handle.cancel()
        for child in filter(is_running, children):
            child.kill()


def test_another_workers_children_are_left_alone(tcp):
    def start_server():
        script = "sleep 100 >/dev/null & echo $!"
        return int(subprocess.check_output(["/bin/sh", "-c", script], start_new_session=True))

    tcp.start_broker()
    host, client = tcp.start_worker("w", procs=2), tcp.client()
    client.wait_for_workers(2)
    servers = {name: psutil.Process(pid) for name, pid in client.on_each_worker(start_server).items()}
    client.restart_workers("w-0")
    eventually(lambda: not is_running(servers["w-0"]))
    assert is_running(servers["w-1"])
    host.terminate()
    eventually(lambda: not is_running(servers["w-1"]))
