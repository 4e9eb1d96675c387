"""The `grainflow` command."""

import json
import math
import re
import signal
import socket
import subprocess

import psutil
import pytest
from click.testing import CliRunner

import grainflow as gf
from clusters import COMMAND, TOKEN, TcpCluster, eventually
from grainflow.cli.main import main
from scripts import script_environment


def grainflow(*arguments, **variables):
    environment = script_environment(**{"GRAINFLOW_TOKEN": TOKEN} | variables)
    return subprocess.run([*COMMAND, *arguments], env=environment, capture_output=True, text=True, timeout=60)


def refusal(*arguments, **variables):
    done = grainflow(*arguments, **variables)
    assert done.returncode and not done.stdout and "Traceback" not in done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Started as a newcomer would: no token is given, and the broker makes one."""
    folder = tmp_path_factory.mktemp("command")
    with TcpCluster(folder, GRAINFLOW_TOKEN="", XDG_CONFIG_HOME=str(folder)) as cluster:
        cluster.start_broker()
        cluster.token = grainflow("token", GRAINFLOW_TOKEN="", XDG_CONFIG_HOME=str(folder)).stdout.strip()
        cluster.start_worker("[red]pair", procs=2)
        variables = {
            "ADDRESS": cluster.address.removeprefix("tcp://"),
            "DEVICE": "cpu",
            "PROCS": "1",
            "LANES": "2",
            "NAME": "one",
        }
        cluster.run("worker", **{f"GRAINFLOW_{name}": value for name, value in variables.items()})
        cluster.client(token=cluster.token).wait_for_workers(3, timeout=60)
        yield cluster


def test_the_broker_makes_a_private_token_and_never_logs_it(cluster):
    path = cluster.folder / "grainflow" / "token"
    assert path.read_text().strip() == cluster.token and len(cluster.token) >= 32
    assert path.stat().st_mode & 0o077 == 0
    assert not any(cluster.token in log.read_text() for log in cluster.folder.glob("*.log"))


def test_flags_and_variables_name_and_shape_the_workers(cluster):
    workers = cluster.client(token=cluster.token).workers()
    assert {worker.name: worker.lanes for worker in workers} == {"[red]pair-0": 1, "[red]pair-1": 1, "one": 2}


@pytest.mark.parametrize("form", ["127.0.0.1:{}", "localhost:{}", " TCP://LocalHost:{}/\r\n", "{}"])
def test_a_client_takes_an_address_as_people_type_it(cluster, form):
    address = form.format(cluster.address.rpartition(":")[2])
    assert cluster.client(address, token=cluster.token).map(abs, [-1]) == [1]


def test_status_shows_workers_and_jobs(cluster):
    with cluster.client(token=cluster.token).job(abs, range(1234), name="[/b] :smile:") as job:
        job.run()
        text = grainflow("status", cluster.address, GRAINFLOW_TOKEN=cluster.token).stdout
        report = json.loads(grainflow("status", cluster.address, "--json", GRAINFLOW_TOKEN=cluster.token).stdout)
    assert all(name in text for name in ("[red]pair-0", "one", "[/b] :smile:", "1,234/1,234")) and "\x1b" not in text
    assert len(report["workers"]) == 3 and sum(worker["grains"] for worker in report["workers"]) >= 1234
    assert [(job["name"], job["state"], job["total"]) for job in report["jobs"][:1]] == [("[/b] :smile:", "idle", 1234)]


def test_a_missing_or_wrong_token_names_the_remedy(cluster, tmp_path):
    assert "grainflow token" in refusal("status", cluster.address, GRAINFLOW_TOKEN="", XDG_CONFIG_HOME=str(tmp_path))
    assert "has another token" in refusal("status", cluster.address)


def test_a_port_in_use_is_named(cluster):
    assert "is another broker running?" in refusal("broker", "--bind", cluster.address)


@pytest.mark.slow
def test_a_worker_may_start_before_the_broker_and_both_stop_cleanly(tcp):
    tcp.start_broker()
    tcp.broker.send_signal(signal.SIGTERM)
    assert tcp.broker.wait(30) == 0
    workers = [tcp.start_worker("twin") for _ in range(2)]
    eventually(lambda: all("twin" in str(children(worker)) for worker in workers))
    tcp.start_broker()
    assert sorted(worker.name for worker in tcp.client().wait_for_workers(2, timeout=60)) == ["twin", "twin~2"]
    for process in (*workers, tcp.broker):
        tcp.signal_host(process, signal.SIGINT)
        assert process.wait(30) == 0 and "Traceback" not in process.log.read_text()


def children(process):
    return [child.cmdline() for child in psutil.Process(process.pid).children()]


def test_ipv6(tcp):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    tcp.address = "[::1]:0"
    tcp.start_broker()
    tcp.start_worker("six", address=tcp.address.removeprefix("tcp://"))
    assert tcp.client().map(lambda _: gf.device().name, [0]) == ["six"]


def test_demo_estimates_pi_and_shows_shares_settling():
    done = grainflow("demo")
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"pi is about ([\d.]+),", done.stdout)[1]) == pytest.approx(math.pi, abs=1e-3)
    assert sum(map(int, re.findall(r"(?m)^local-\d+ .* (\d+) +[\d.]+%", done.stdout))) == 1000
    shares = [float(share) for share in re.findall(r"(?m)^ *\d+ +([\d.]+)%", done.stdout)]
    workers = len(re.findall(r"(?m)^local-\d+ .*CPU", done.stdout))
    assert len(shares) == 5 and min(shares[1:]) < 90 / max(workers, 2)
    assert f"should settle at {1 / (3 * max(workers, 2) - 2):.1%}" in done.stdout
    assert not done.stderr  # piped, all is on one stream, and so in order


def test_no_summary_is_cut_short_in_the_list_of_commands():
    listed = CliRunner().invoke(main, ["--help"], terminal_width=78).output.partition("Commands:")[2]
    assert listed.count("\n") == len(main.commands) + 1 and "..." not in listed


def test_every_flag_has_a_variable_and_help():
    assert gf.__version__ in CliRunner().invoke(main, ["--version"]).output
    for name, command in main.commands.items():
        text = CliRunner().invoke(main, [name, "-h"]).output
        settings = [each for each in command.params if each.param_type_name == "option" or each.name == "address"]
        if name in ("up", "down"):  # which hosts to start or stop is always typed
            settings = [each for each in settings if each.name != "hosts_file"]
        assert all(parameter.envvar.startswith("GRAINFLOW_") and parameter.envvar in text for parameter in settings)


@pytest.mark.parametrize(
    ("arguments", "variables", "text"),
    [
        (["status", "http://host"], {}, "ADDRESS 'http://host' is not"),
        (["status"], {"GRAINFLOW_ADDRESS": "host:99999"}, "GRAINFLOW_ADDRESS 'host:99999' has a port outside"),
        (["broker", "--bind", "a b"], {}, "--bind 'a b' is not"),
        (["broker", "--bind", "127.0.0.1:0", "--silence", "nan"], {}, "--silence"),
        (["worker", "--procs", "0"], {}, "--procs"),
        (["worker"], {"GRAINFLOW_LANES": "many"}, "GRAINFLOW_LANES"),
        (["token"], {"GRAINFLOW_TOKEN": "short"}, "GRAINFLOW_TOKEN has 5 characters"),
    ],
)
def test_a_bad_setting_is_named(arguments, variables, text):
    assert text in refusal(*arguments, **variables)


def test_a_device_that_is_not_there_is_named(cluster):
    assert "tpu" in refusal("worker", cluster.address, "--device", "tpu")
