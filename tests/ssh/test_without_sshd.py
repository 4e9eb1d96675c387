"""What needs no sshd: this machine as a host, and stand-ins for ssh that reach nothing."""

import fcntl
import os

import psutil
import pytest

import grainflow as gf
from grainflow.ssh import bootstrap


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAINFLOW_HOME", str(tmp_path))
    return tmp_path


def test_localhost_needs_no_ssh_and_its_processes_go_with_the_cluster(monkeypatch):
    monkeypatch.setenv("GRAINFLOW_SSH", "false")
    with gf.SSHCluster("localhost", device="cpu", procs=1) as cluster, gf.Client(cluster) as client:
        [worker] = map(psutil.Process, client.map(lambda _: os.getpid(), [0]))
    assert not worker.is_running()
    with pytest.raises(gf.GrainflowError, match="this cluster is closed"):
        gf.Client(cluster)


def test_what_ssh_says_is_the_cause_as_plain_text(monkeypatch):
    monkeypatch.setenv("GRAINFLOW_SSH", r"""sh -c 'printf "\033[2Jme: Permission denied (publickey).\n" >&2' --""")
    with pytest.raises(gf.ConnectError, match=r"box1: \\x1b\[2Jme: Permission denied \(publickey\)\. `ssh box1` must"):
        gf.Client(hosts=["box1"])


def test_old_bases_are_removed_unless_in_use(home):
    for age, name in enumerate(["newest", "newer", "old", "in use", "unfinished"]):
        (home / "base" / name).mkdir(parents=True)
        if name != "unfinished":
            (home / "base" / name / "done").touch()
            os.utime(home / "base" / name / "done", (100 - age, 100 - age))
    with open(home / "base" / "in use" / "done") as held:
        fcntl.flock(held, fcntl.LOCK_SH)
        bootstrap.remove_old_bases()
    assert sorted(os.listdir(home / "base")) == ["in use", "newer", "newest"]
