"""The broker's `--http`: what it serves, and to whom. The page itself is tried in test_dashboard.py."""

import base64
import json
import re
import signal
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

import grainflow as gf
from clusters import TOKEN, TcpCluster
from grainflow.cli.main import main
from grainflow_broker.monitor import access
from web import fetch, http_port, samples

NAME = 'a"} 1 <b>\\n'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with TcpCluster(tmp_path_factory.mktemp("http")) as cluster:
        cluster.port = http_port(cluster.start_broker("--http", "0"))
        cluster.start_worker(NAME)
        cluster.user = cluster.client()
        cluster.user.wait_for_workers(1, timeout=60)
        yield cluster


def test_metrics_follow_the_work_and_keep_names_as_labels(cluster):
    port = cluster.port
    grains, ended = samples(port, "worker_grains_total", "worker")[NAME], samples(port, "jobs_ended_total", "state")
    with cluster.user.job(lambda x: 1 / x, range(50), name=NAME, errors="return") as job:
        job.run()
        job.run()
        assert samples(port, "job_done_grains", "job_name") == {NAME: 50}
        assert samples(port, "job_round", "job_id") == {job.id: 1}
    assert cluster.user.jobs() == []
    assert samples(port, "job_round", "job_id") == {}
    assert samples(port, "worker_grains_total", "worker") == {NAME: grains + 98}
    assert samples(port, "grain_errors_total", None) == {None: 2}
    assert samples(port, "jobs_ended_total", "state") == ended | {"done": ended["done"] + 1}
    assert samples(port, "workers", "state")["idle"] == 1
    assert samples(port, "gpu_power_watts", "worker") == {}


def test_the_page_gets_each_round_and_only_the_spells_that_it_lacks(cluster):
    def state(query=""):
        return json.loads(fetch(cluster.port, f"/state?{query}").text)

    with cluster.user.job(abs, range(7)) as older, cluster.user.job(abs, range(9)) as newer:
        older.run(), older.run(), newer.run()
        first = state()
        assert [round["grains"] for round in first["shares"]["rounds"]] == [{NAME: 9}]
        assert [round["grains"] for round in state(f"job={older.id}")["shares"]["rounds"]] == [{NAME: 7}] * 2
    assert first["timelines"][0]["ends"]
    assert state(f"since={first['now']}&run={first['run']}")["timelines"][0]["ends"] == []
    assert state(f"since={first['now']}&run=an-earlier-broker")["timelines"][0]["ends"]


def test_the_page_needs_nothing_from_elsewhere(cluster):
    assert "default-src 'none'" in fetch(cluster.port, "/").headers["Content-Security-Policy"]
    paths = [""]
    for path in paths:
        answer = fetch(cluster.port, f"/{path}")
        assert answer.status == 200 and not re.search(r"https?://(?!www.w3.org/2000/svg)", answer.text)
        paths += set(re.findall(r'(?:src=|href=|from )"(?:\./)?([^"]+)"', answer.text)) - set(paths)
    assert len(paths) == 6


def test_bad_requests_are_answered_and_neither_logged_nor_harmful(cluster):
    run = json.loads(fetch(cluster.port, "/state").text)["run"]
    assert [fetch(cluster.port, f"/state?run={run}&since={text}").status for text in ("nan", "x", "")] == [400] * 3
    assert [fetch(cluster.port, path).status for path in ("/../site.py", "/static/page.js")] == [404] * 2
    assert [fetch(cluster.port, "/state", method).status for method in ("POST", "PUT", "DELETE")] == [405] * 3
    for request in (b"\x16\x03\x01 not HTTP\r\n\r\n", b"GET /" + b"x" * 20_000 + b" HTTP/1.1\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", cluster.port)) as link:
            link.sendall(request)
            assert b" 400 " in link.recv(100)
    with socket.create_connection(("127.0.0.1", cluster.port)) as stalled:
        stalled.sendall(b"GET /metr")
        assert cluster.user.map(abs, [-1]) == [1] and fetch(cluster.port, "/healthz").text == "ok\n"
    assert "Traceback" not in cluster.broker.log.read_text()


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:7556", "LOCALHOST", "127.0.0.1:9", "[::1]:7556")),
        *((host, 403) for host in ("site.example", "localhost.example:7556", "127.0.0.1.example", "")),
    ],
)
def test_on_loopback_only_loopback_s_names_are_answered(cluster, host, status):
    assert [fetch(cluster.port, path, Host=host).status for path in ("/", "/state", "/metrics")] == [status] * 3


def test_off_loopback_it_asks_for_a_token_that_cannot_run_code(tcp):
    port = http_port(tcp.start_broker(GRAINFLOW_HTTP="0.0.0.0:0"))
    read_only = CliRunner().invoke(main, ["token", "--read-only"], env={"GRAINFLOW_TOKEN": TOKEN}).output.strip()

    def statuses(authorization):
        return {fetch(port, path, Authorization=authorization).status for path in ("/", "/state", "/metrics")}

    def basic(password):
        return "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()

    assert statuses(f"Bearer {read_only}") == statuses(basic(read_only)) == {200}
    others = access.read_only_token(TOKEN.upper())
    for wrong in ("", "Bearer", f"Bearer {TOKEN}", basic(TOKEN), basic(""), "Basic é!", read_only, f"Bearer {others}"):
        assert statuses(wrong) == {401}
    refusal = fetch(port, "/", Host="localhost")
    assert refusal.headers["WWW-Authenticate"].startswith("Basic") and "grainflow token --read-only" in refusal.text
    assert fetch(port, "/healthz").status == 200
    with pytest.raises(gf.AuthError):
        tcp.client(token=read_only)
    tcp.broker.send_signal(signal.SIGTERM)
    assert tcp.broker.wait(30) == 0 and read_only not in tcp.broker.log.read_text()


def test_a_port_in_use_is_named(cluster):
    second = cluster.run("broker", "--bind", "127.0.0.1:0", "--http", cluster.port)
    assert second.wait(30) == 1
    assert re.fullmatch(r"Error: --http cannot listen on .* is another broker running\?\n", second.log.read_text())


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("8080", ("127.0.0.1", 8080)),
        ("localhost", ("127.0.0.1", 7556)),
        (" 'HTTP://0.0.0.0:7555/'\r\n", ("0.0.0.0", 7555)),
        (":80", ("", 80)),
        ("::1", ("::1", 7556)),
        ("[::]:80", ("::", 80)),
    ],
)
def test_an_address_as_people_type_it(text, address):
    assert access.parse_address(text, "--http") == address


@pytest.mark.parametrize("text", ["true", "1", "https://localhost", "ipc:///tmp/x", "localhost:99999", "a b"])
def test_a_bad_address_names_its_setting(text):
    result = CliRunner().invoke(main, ["broker"], env={"GRAINFLOW_HTTP": text})
    assert result.exit_code == 2 and f"GRAINFLOW_HTTP {text!r} is not" in result.output


def test_without_the_flag_no_web_library_is_loaded():
    source = (
        "import sys, grainflow.cli.main, grainflow_broker.main, grainflow_broker.monitor.access\n"
        "print({'aiohttp', 'prometheus_client'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "set()\n"
