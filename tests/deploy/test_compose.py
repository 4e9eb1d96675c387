"""The image and the compose files on the real Docker Engine, used as docs/deployment.md says."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import yaml

import containers
import grainflow as gf
from clusters import eventually
from containers import docker, inspect, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PI = [sys.executable, str(containers.ROOT / "examples/pi.py"), "--grains", "400"]
HEAT = [sys.executable, str(containers.ROOT / "examples/heat.py"), "--ranks", "3", "--size", "128", "--steps", "50"]
HEALTH_CHECK = ["python", "/opt/grainflow/healthcheck.py"]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    if reason := containers.unavailable_reason():
        pytest.skip(reason)
    checkout = containers.Checkout(tmp_path_factory.mktemp("compose"))
    checkout.token_file = checkout.compose / "secrets/token"
    run(checkout.compose / "new-token")
    containers.write_wheel(checkout.compose / "wheels", "house_rules", "ANSWER = 42")
    with (checkout.compose / "requirements.txt").open("a") as requirements:
        requirements.write("house_rules\n")
    try:
        checkout.build()
        yield checkout
    finally:
        checkout.remove_images()


def free_address(host):
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"


def connect(checkout, address):
    return gf.Client(address, token=checkout.token_file.read_text(), connect_timeout=60)


def health(container):
    done = subprocess.run(["docker", "exec", container, *HEALTH_CHECK], capture_output=True, text=True)
    return done.returncode, (done.stdout + done.stderr).strip()


def soon(condition):
    """Asks less often than `eventually`, as the containers need the cores."""
    return eventually(lambda: condition() or time.sleep(0.1), 90)


@pytest.fixture(scope="class")
def host(checkout):
    address = free_address("127.0.0.1")
    with checkout.project("one", "compose.yaml", GRAINFLOW_PUBLISH=address) as host:
        host("up", "-d")
        with connect(checkout, address) as host.client:
            host.client.wait_for_workers(1, 60)
            yield host


class TestOneHost:
    def test_grains_run_without_root_and_with_the_user_s_packages(self, host):
        def look(_):
            import house_rules

            return os.getuid(), os.getgid(), os.access(".", os.W_OK), house_rules.ANSWER

        assert host.client.map(look, [0]) == [(10001, 10001, True, 42)]

    def test_grains_have_more_shared_memory_than_docker_s_default(self, host):
        assert host.client.map(lambda _: shutil.disk_usage("/dev/shm").total, [0]) == [8 << 30]

    def test_the_token_is_in_no_image_setting_or_log(self, checkout, host):
        token = checkout.token_file.read_text().strip()
        assert token not in json.dumps([*map(inspect, host.containers())]) + host("logs")
        search = "import pathlib; print([*pathlib.Path('/opt').rglob('token'), *pathlib.Path('/run').rglob('*token')])"
        assert docker("run", "--rm", "--entrypoint=python", f"{checkout.name}:cpu", "-c", search) == "[]"

    def test_the_metrics_are_published_behind_the_read_only_token(self, host):
        url = f"http://{host('port', 'broker', '7556')}/metrics"
        fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        with pytest.raises(urllib.error.HTTPError, match="401"):
            fetch(url)
        password = host("exec", "-T", "broker", "grainflow", "token", "--read-only")
        with fetch(urllib.request.Request(url, headers={"Authorization": f"Bearer {password}"})) as page:
            assert b"grainflow_" in page.read()

    def test_doctor_runs_in_a_worker_s_place(self, host):
        assert "the broker accepts the token" in host("run", "--rm", "-T", "worker", "doctor")

    def test_scale_adds_workers_and_the_gpu_profile_stays_off(self, host):
        host("up", "-d", "--scale", "worker=3")
        assert len({worker.host for worker in host.client.wait_for_workers(3, 60)}) == 3
        assert host.containers("gpu-worker") == []

    def test_the_ranks_of_a_gang_reach_each_other_directly(self, host):
        assert host.client.gang(lambda comm: (comm.route, comm.allreduce(comm.rank)), 3) == [("staged", 3)] * 3

    def test_docker_finds_all_healthy(self, host):
        soon(lambda: {inspect(name)["State"]["Health"]["Status"] for name in host.containers()} == {"healthy"})
        assert health(*host.containers("broker"))[1].startswith("the broker answers")
        assert health(host.containers("worker")[0]) == (0, "joined tcp://broker:7555; workers: 1")

    def test_a_stop_lets_the_running_grain_finish_and_exits_with_zero(self, host):
        def outlast_the_signal(_):
            import signal

            signalled = []
            drain = signal.getsignal(signal.SIGTERM)
            signal.signal(signal.SIGTERM, lambda *_: (signalled.append(True), drain()))
            print("the grain has begun", flush=True)
            while not signalled:
                time.sleep(0.01)
            time.sleep(1)
            return "finished"

        with host.client.job(outlast_the_signal, [0]) as job:
            handle = job.start()
            soon(lambda: "the grain has begun" in host("logs", "worker"))
            host("stop", "worker")
            assert handle.result(10).results == ["finished"]
        host("stop", "broker")
        assert {inspect(name)["State"]["ExitCode"] for name in host.containers()} == {0}


def test_a_broker_that_is_given_no_token_stops(checkout):
    done = subprocess.run(
        ["docker", "run", "--rm", f"{checkout.name}:broker", "broker"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "cannot read GRAINFLOW_TOKEN_FILE (/run/secrets/grainflow_token)" in done.stderr


def test_a_token_file_that_the_container_may_not_read_is_explained(checkout, tmp_path):
    (tmp_path / "token").touch(0o600)
    mount = f"--volume={tmp_path}/token:/run/secrets/grainflow_token:ro"
    with pytest.raises(AssertionError, match=r"permission denied.* mode 644"):
        docker("run", "--rm", mount, f"{checkout.name}:broker", "broker")


def test_gpu_workers_reserve_nvidia_devices_and_a_node_needs_an_address(checkout):
    for file in ("compose.yaml", "node.yaml"):
        with checkout.project("gpu", file, GRAINFLOW_ADDRESS="broker") as project:
            service = yaml.safe_load(project("--profile", "gpu", "config"))["services"]["gpu-worker"]
        [wanted] = service["deploy"]["resources"]["reservations"]["devices"]
        assert (wanted["driver"], wanted["capabilities"], service["build"]["target"]) == ("nvidia", ["gpu"], "cuda")
    with checkout.project("bare", "node.yaml") as project, pytest.raises(AssertionError, match="GRAINFLOW_ADDRESS"):
        project("config")


class Site:
    """The broker's project and a project per node. They share no network, and meet only at a published port."""

    def __init__(self, checkout, stack):
        self._checkout, self._stack = checkout, stack
        # The port is published on a bridge of the test's own, so no real network sees it.
        docker("network", "create", bridge := f"{checkout.name}-outside")
        stack.callback(docker, "network", "rm", bridge)
        self.address = free_address(inspect(bridge)["IPAM"]["Config"][0]["Gateway"])
        self.broker = stack.enter_context(checkout.project("broker", "broker.yaml", GRAINFLOW_PUBLISH=self.address))
        self.broker("up", "-d")
        self.client = stack.enter_context(connect(checkout, self.address))
        settings = {"GRAINFLOW_ADDRESS": self.address, "GRAINFLOW_TOKEN_FILE": str(checkout.token_file)}
        self.environment = os.environ | settings
        self.nodes = {}

    def add_node(self, name):
        node = self._checkout.project(name, "node.yaml", GRAINFLOW_ADDRESS=self.address, GRAINFLOW_NAME=name)
        node = self.nodes[name] = self._stack.enter_context(node)
        node("up", "-d", "cpu-worker")
        [node.container] = node.containers()
        return node

    def hosts(self, state=None):
        return {worker.host for worker in self.client.workers() if state in (None, worker.state)}

    def grains_run_by(self, host):
        return sum(worker.grains for worker in self.client.workers() if worker.host == host)

    def _allow_cpu(self, names, quota):
        docker("update", f"--cpu-quota={quota}", *(self.nodes[name].container for name in names))

    @contextlib.contextmanager
    def mid_job(self, answer):
        """Runs the pi example from outside. The nodes crawl meanwhile, so that it cannot end before the fault."""
        soon(lambda: self.hosts() == set(self.nodes) and not self.client.jobs())
        names = list(self.nodes)
        self._allow_cpu(names, 8000)
        with subprocess.Popen(PI, env=self.environment, stdout=subprocess.PIPE, text=True) as pi:
            try:
                soon(lambda: self.hosts("busy") == set(names) and any(job.done for job in self.client.jobs()))
                yield pi
                self._allow_cpu([name for name in names if name in self.nodes], -1)
                assert pi.communicate(timeout=90)[0].strip() == answer
            finally:
                pi.kill()


@pytest.fixture(scope="class")
def answer():
    return run(*PI, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


@pytest.fixture(scope="class")
def site(checkout):
    with contextlib.ExitStack() as stack:
        site = Site(checkout, stack)
        site.add_node("first")
        site.add_node("second")
        yield site


class TestSeveralHosts:
    def test_each_host_has_a_network_of_its_own(self, site):
        projects = [site.broker, *site.nodes.values()]
        networks = [[*inspect(*project.containers())["NetworkSettings"]["Networks"]] for project in projects]
        assert networks == [[project.network] for project in projects]

    def test_a_node_joins(self, site, answer):
        with site.mid_job(answer):
            site.add_node("third")
            soon(lambda: site.grains_run_by("third") > 0)

    def test_the_heat_example_runs_across_the_hosts_through_the_relay(self, site):
        assert site.client.gang(lambda comm: comm.route, 3) == ["relay"] * 3
        assert "equal to the one-process result" in run(*HEAT, env=site.environment)

    def test_a_node_is_killed(self, site, answer):
        with site.mid_job(answer) as pi:
            docker("kill", site.nodes.popitem()[1].container)
            assert pi.poll() is None
        assert site.hosts() == set(site.nodes)

    def test_a_node_is_cut_off_and_comes_back(self, site, answer):
        node = site.nodes["second"]
        with site.mid_job(answer) as pi:
            docker("network", "disconnect", node.network, node.container)
            assert pi.poll() is None
        assert "second" not in site.hosts()
        status, text = health(node.container)
        assert status == 1 and "no broker answered" in text
        docker("network", "connect", node.network, node.container)
        soon(lambda: "second" in site.hosts())

    def test_the_broker_restarts(self, site, answer):
        with site.mid_job(answer) as pi:
            site.broker("restart")
            assert pi.poll() is None
        assert sum(map(site.grains_run_by, site.nodes)) > 0  # under the new broker, which counts afresh
