"""Dialling a broker by a name with IPv4 addresses, IPv6 addresses or both. The names lead only to loopback."""

import os
import socket
import subprocess
import sys

import pytest

from clusters import TOKEN, TcpCluster

HOSTS = "127.0.0.1 four both\n::1 six both\n"
# libzmq looks names up in C, so the child gets a hosts file of its own, and no DNS.
OWN_NAMES = 'mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf && exec "$@"'
CONNECT = """
import sys, grainflow as gf
for address in sys.argv[1:]:
    with gf.Client(address) as client:
        print(client.workers())
"""
# The name becomes known only once both families have failed.
CONNECT_TO_A_LATE_NAME = """
from grainflow_protocol.wire import sockets
open_socket, families = sockets.open_socket, []

def open_and_add_name(context, kind, address, silence_s, ipv6):
    if families == [False, True]:
        with open("hosts", "a") as hosts:
            hosts.write("::1 late\\n")
    families.append(ipv6)
    return open_socket(context, kind, address, silence_s, ipv6)

sockets.open_socket = open_and_add_name
"""


@pytest.fixture
def run_with_names(tmp_path):
    (tmp_path / "hosts").write_text(HOSTS)
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")

    def run(*command, token=TOKEN):
        inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", OWN_NAMES, "sh", *command]
        environment = os.environ | {"GRAINFLOW_TOKEN": token}
        return subprocess.run(inside, cwd=tmp_path, env=environment, capture_output=True, text=True)

    if sys.platform != "linux" or run("true").returncode:
        pytest.skip("a hosts file of the test's own needs Linux, and the right to make namespaces")
    return run


def broker_on(host, folder):
    with TcpCluster(folder) as cluster:
        cluster.address = f"{host}:0"
        cluster.start_broker()
        yield cluster.address.rpartition(":")[2]


@pytest.fixture
def ipv4_port(tmp_path):
    yield from broker_on("127.0.0.1", tmp_path)


@pytest.fixture(scope="module")
def ipv6_port(tmp_path_factory):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    yield from broker_on("[::1]", tmp_path_factory.mktemp("ipv6"))


def test_a_broker_on_ipv4_is_reached_by_a_name_with_ipv4_or_both(run_with_names, ipv4_port):
    done = run_with_names(sys.executable, "-c", CONNECT, f"four:{ipv4_port}", f"both:{ipv4_port}")
    assert done.stdout == "[]\n[]\n", done.stderr


def test_a_broker_on_ipv6_is_reached_by_a_name_with_ipv6_or_both(run_with_names, ipv6_port):
    done = run_with_names(sys.executable, "-c", CONNECT, f"six:{ipv6_port}", f"both:{ipv6_port}")
    assert done.stdout == "[]\n[]\n", done.stderr


def test_a_name_that_appears_after_the_first_attempts_is_reached(run_with_names, ipv6_port):
    done = run_with_names(sys.executable, "-c", CONNECT_TO_A_LATE_NAME + CONNECT, f"late:{ipv6_port}")
    assert done.stdout == "[]\n", done.stderr


def test_a_wrong_token_is_named_over_ipv6_too(run_with_names, ipv6_port):
    done = run_with_names(sys.executable, "-c", CONNECT, f"six:{ipv6_port}", token="w" * 32)
    assert "has another token" in done.stderr
