"""Clusters over a real sshd. The laptop has no route but to the lab's hosts."""

import glob
import json
import os
import signal

import pytest
import tqdm

from clusters import eventually
from ssh_hosts import ONLY_SSH, HeldJob, Lab, kill, why_not

pytestmark = pytest.mark.slow

HOSTS = "open", "walled", "inner"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """`walled` passes only ssh, and has an old Python and a noisy shell. `inner` is behind a jump host."""
    if reason := why_not():
        pytest.skip(reason)
    older = sorted(glob.glob(os.path.expanduser("~/.pyenv/versions/3.[6-9].*/bin/python3")))
    with Lab(tmp_path_factory.mktemp("lab"), ["tqdm"]) as lab:
        lab.add_host("open")
        lab.add_host("walled", python3=[*older, "/usr/bin/python3"][0])
        lab.confine("walled", *ONLY_SSH)
        (lab.home("walled") / ".bashrc").write_text("printf 'Welcome'; read -t 0.05 eaten; echo 'Mind the gap' >&2\n")
        lab.add_host("jump")
        lab.add_host("inner", jump="jump")
        lab.confine("inner", f"to {lab.addresses['jump']}")
        yield lab


@pytest.fixture(autouse=True)
def nothing_is_left(lab):
    yield
    eventually(lambda: not running(lab), 15)


def running(lab, hosts=(*HOSTS, "laptop")):
    return [process for host in hosts for process in lab.processes(host)]


def test_bare_hosts_run_an_unchanged_script_with_its_packages_and_a_host_that_is_down_costs_one_warning(lab):
    source = """
        import json, socket
        import grainflow as gf

        def look():
            import tqdm
            return socket.gethostname(), tqdm.__version__

        with gf.Client() as client:
            client.wait_for_workers(3)
            print(json.dumps(sorted(client.on_each_worker(look).values())))
    """
    down = lab.addresses["index"]
    done = lab.run_script(source, GRAINFLOW_HOSTS=f"{down},open,root@walled,inner")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[host, tqdm.__version__] for host in sorted(HOSTS)]
    [warning] = [line for line in done.stderr.splitlines() if down in line]
    assert "will be tried again" in warning and "Connection refused" in warning
    for host in HOSTS:
        assert done.stderr.count(f"{host}: installing") == done.stderr.count(f"{host}: ready") == 1
    assert "installing" not in lab.run_script(source, GRAINFLOW_HOSTS=",".join(HOSTS)).stderr


def test_if_all_hosts_fail_the_error_has_each_cause_and_host_keys_are_checked(lab):
    stranger = lab.addresses["open"]  # the laptop knows its key only under its name
    done = lab.grainflow("demo", f"--hosts={stranger},{lab.addresses['index']}")
    assert done.returncode == 1
    error = done.stderr.partition("Error: no host could be started")[2]
    assert f"{stranger}: Host key verification failed. Run `ssh {stranger}` once" in error
    assert "Connection refused" in error


def test_killing_the_script_leaves_nothing_and_no_argument_has_the_token(lab):
    with HeldJob(lab, *HOSTS).script as script:
        [token] = {process.environ()["GRAINFLOW_TOKEN"] for process in lab.named("open", "worker")}
        assert not [process for process in running(lab) if token in " ".join(process.cmdline())]
        script.kill()
        eventually(lambda: not running(lab))
        assert token not in script.stderr.read()


def test_hosts_stop_while_the_laptop_is_frozen_and_the_job_ends_when_it_wakes(lab):
    job = HeldJob(lab, "open", "walled", cluster="gf.SSHCluster(['open', 'walled'], grace=3)")
    frozen = lab.processes("laptop")
    kill(frozen, signal.SIGSTOP)
    eventually(lambda: not running(lab, HOSTS))
    kill(frozen, signal.SIGCONT)
    assert job.finish()


def test_a_job_outlives_its_ssh_processes_and_the_host_of_its_broker(lab):
    job = HeldJob(lab, *HOSTS)
    before = running(lab, HOSTS)
    kill(lab.named("laptop", "ssh"))
    eventually(lambda: not set(before) & set(running(lab, HOSTS)))
    job.wait_for(*HOSTS)
    [head] = [host for host in HOSTS if lab.named(host, "broker")]
    lab.cut_power(head)
    job.wait_for(*set(HOSTS) - {head})
    lab.boot(head)
    job.wait_for(*HOSTS)
    assert job.finish()


def test_a_cluster_stays_by_any_way_between_its_hosts_until_it_is_brought_down(lab):
    (lab.home("laptop") / "detached").mkdir()
    source = "import sys, grainflow\nprint(grainflow.Client().map(int, sys.argv[1:]))"
    (lab.home("laptop") / "detached" / "script.py").write_text(source)
    lab.let_in("walled", "open")
    lab.let_in("open", "jump")
    up = lab.grainflow("up", *HOSTS)
    try:
        assert (up.returncode, up.stdout) == (0, "GRAINFLOW_ADDRESS=ssh://open\n"), up.stderr
        assert "walled: ready (through ssh to the broker's host)" in up.stderr
        assert "inner is left out: it cannot reach port" in up.stderr and "neither can log in" in up.stderr
        lab.let_in("open", "inner", "jump")
        assert "it is in the cluster ssh://open" in lab.grainflow("up", "walled").stderr
        again = lab.grainflow("up", "walled", "open", "inner", "jump").stderr
        assert "jump: ready (direct)" in again
        assert "walled: already up" in again and "inner: ready (through ssh from the broker's host)" in again
        assert lab.grainflow("down", "jump").returncode == 0
        eventually(lambda: not running(lab, ["laptop", "jump"]))

        job = HeldJob(lab, *HOSTS, cluster="'ssh://open'")
        kill(lab.named("open", "broker", "--bind"))
        kill(lab.named("laptop", "ssh"))
        assert job.finish()
        run = lab.grainflow("submit", "--address=ssh://open", "detached/script.py", "50").stdout.strip()
        assert lab.grainflow("logs", "-f", run, GRAINFLOW_ADDRESS="ssh://open").stdout.endswith("[50]\n")
        assert "works for ssh://open" in lab.grainflow("status", "ssh://walled").stderr
    finally:
        down = lab.grainflow("down", GRAINFLOW_ADDRESS="ssh://open")
    assert down.returncode == 0, down.stderr
    assert "no cluster is up there" in lab.grainflow("status", "ssh://open").stderr


def test_a_worker_and_a_client_tunnel_to_a_broker_whose_port_is_closed(lab):
    assert lab.grainflow("up", "walled").returncode == 0
    try:
        assert "start them for each client: walled" in lab.grainflow("status", "ssh://walled").stdout
        with lab.start("-m", "grainflow", "worker", "--procs=1", "--name=lent", "ssh://walled") as worker:
            eventually(lambda: "lent" in lab.grainflow("status", "ssh://walled").stdout)
            done = lab.grainflow("run", "--address=ssh://walled", "-k", "echo", "{}", ":::", "a", "b")
            assert done.stdout == "a\nb\n", done.stderr
            worker.terminate()
    finally:
        lab.grainflow("down", "walled")
