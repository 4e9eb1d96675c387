"""Kills, freezes, broker restarts and partitions at random, under clients that check every answer.

    sudo .venv/bin/python benchmarks/soak.py [--seconds 600] [--seed 1]

The clients' jobs also meet workers that fail every grain, or cannot prepare, and calls that fail now and then.
Each host is a network namespace that this script makes and removes. At the end every fault is healed, and every
call must then finish. The exit status is 0 only if each did, with the right answer.
"""

import argparse
import contextlib
import heapq
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from common import Network

from grainflow_protocol.wire.keys import new_token

SILENCE_S = 2  # faults last up to twice this, so some are ridden out and some break links
MEAN_GAP_S = 1.5
CALM_S = 90
CLIENTS = 4
# Each host's processes and settings: shared memory, a direct link that it dials, and one that it accepts.
HOSTS = (1, {}), (1, {"GRAINFLOW_DIRECT": "tcp", "GRAINFLOW_GANG_LISTEN": "off"}), (2, {"GRAINFLOW_DIRECT": "tcp"})
FAULTS = {
    "broker": ["kill", "kill", "freeze", "partition"],
    "host": [
        *("kill", "drain", "freeze", "partition", "partition", "firewall", "firewall"),
        *("kill a worker", "kill a worker", "terminate a worker", "freeze a worker"),
    ],
    "client": ["kill", "freeze", "freeze", "partition", "partition", "firewall"],
}


class Node:
    """A namespace and the program that runs in it. Each fault's method returns the function that heals it."""

    def __init__(self, network, role, name, folder):
        self.role, self.name = role, name
        self.address = network.add_host(name)
        self.log = folder / f"{name}.log"
        self.process = None
        self._network = network

    def begin(self, command, environment):
        """`command` is called for each start."""
        self._command, self._environment = command, environment
        self._start()

    def _start(self):
        self.stop()
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._network.command_on(self.name, [sys.executable, *map(str, self._command())]),
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self):
        if self.process is not None and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def kill(self, draw):
        self.stop()
        return self._start

    def drain(self, draw):
        self.process.terminate()
        return self._start

    def freeze(self, draw):
        os.killpg(self.process.pid, signal.SIGSTOP)
        return lambda: os.killpg(self.process.pid, signal.SIGCONT)

    def partition(self, draw):
        self._network.unplug(self.name)
        return lambda: self._network.plug(self.name)

    def firewall(self, draw):
        """It can reach only the broker, so its direct links go silent."""
        self._network.confine(self.name, f"to {self.broker_address}")
        return lambda: self._network.release(self.name)

    def segments(self):
        """How many of shared memory its processes have."""
        maps = [Path(f"/proc/{pid}/maps").read_text() for pid in self._network.pids(self.name)]
        return sum(text.count("memfd:grainflow-link") for text in maps)

    def kill_a_worker(self, draw):
        _signal(self._some_worker(draw), signal.SIGKILL)
        return lambda: None  # its supervisor restarts it

    def terminate_a_worker(self, draw):
        _signal(self._some_worker(draw), signal.SIGTERM)
        return lambda: None

    def freeze_a_worker(self, draw):
        _signal(worker := self._some_worker(draw), signal.SIGSTOP)
        return lambda: _signal(worker, signal.SIGCONT)

    def _some_worker(self, draw):
        chance = draw.random()  # drawn even when there is none, so that the seed alone sets the faults
        workers = psutil.Process(self.process.pid).children()
        return workers[int(chance * len(workers))] if workers else None


def _signal(worker, number):
    with contextlib.suppress(psutil.NoSuchProcess):
        if worker is not None:
            worker.send_signal(number)


def start_nodes(network, folder, draw, stack):
    def start(node, command, settings=None):
        stack.callback(node.stop)
        node.broker_address = broker.address
        node.begin(command, environment | (settings or {}))
        return node

    broker = Node(network, "broker", "broker0", folder)
    address = f"tcp://{broker.address}:7555"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GRAINFLOW_")}
    environment |= {"GRAINFLOW_ADDRESS": address, "GRAINFLOW_TOKEN": new_token()}
    environment |= {"GRAINFLOW_COPY_FILES": "1", "GRAINFLOW_CACHE": "200MB", "TMPDIR": str(folder)}
    nodes = [start(broker, lambda: ["-m", "grainflow", "broker", "--bind", address, "--silence", SILENCE_S])]
    for number, (count, settings) in enumerate(HOSTS):
        command = ["-m", "grainflow", "worker", "--device", "cpu", "--procs", count, "--name", f"host{number}"]
        nodes.append(start(Node(network, "host", f"host{number}", folder), command.copy, settings))
    script = Path(__file__).with_name("soak_client.py")
    for number in range(CLIENTS):
        nodes.append(start(Node(network, "client", f"client{number}", folder), lambda: [script, draw.getrandbits(32)]))
    return nodes


def inflict(nodes, draw, seconds, journal):
    """Returns the count of each fault, and the programs that ended by themselves. All is healed by then."""
    counts, began_s = Counter(), time.monotonic()
    healing = []  # a heap of (when, name, how)
    at_s = 5.0  # of the schedule, which does not depend on how long anything took
    while at_s < seconds or healing:
        if healing and (at_s >= seconds or healing[0][0] < at_s):
            due_s, name, heal = heapq.heappop(healing)
            time.sleep(max(began_s + due_s - time.monotonic(), 0))
            print(time.strftime("%X"), "heal", name, file=journal, flush=True)
            heal()
            continue
        time.sleep(max(began_s + at_s - time.monotonic(), 0))
        healthy = [node for node in nodes if all(name != node.name for _, name, _ in healing)]
        if ended := [node.name for node in healthy if node.process.poll() is not None]:
            for _, _, heal in healing:
                heal()
            return counts, ended
        if healthy:
            node = draw.choices(healthy, [1 if node.role == "client" else 3 for node in healthy])[0]
            fault = draw.choice(FAULTS[node.role])
            print(time.strftime("%X"), fault, node.name, file=journal, flush=True)
            heal = getattr(node, fault.replace(" ", "_"))(draw)
            heapq.heappush(healing, (at_s + draw.uniform(0.1, 2 * SILENCE_S), node.name, heal))
            counts[f"{node.role}: {fault}"] += 1
        at_s += draw.expovariate(1 / MEAN_GAP_S)
    return counts, []


def answers_of(client):
    """(kind, verdict, seconds) for each."""
    return [line.split()[1:] for line in client.log.read_text().splitlines() if line.startswith("answer ")]


def finish(clients):
    """Each must give one more answer, and then leave. Returns what went wrong."""
    deadline_s = time.monotonic() + CALM_S
    before = {client: len(answers_of(client)) for client in clients}
    while (
        running := [client for client in clients if client.process.poll() is None]
    ) and time.monotonic() < deadline_s:
        for client in running:
            if client in before and len(answers_of(client)) > before[client]:
                del before[client]
                client.process.terminate()
        time.sleep(0.1)
    return [
        f"{client.name} hangs" if client in running else f"{client.name} exited with {client.process.returncode}"
        for client in clients
        if client.process.returncode != 0
    ]


def leaks(hosts):
    """Once the clients have left, no host may keep shared memory."""
    deadline_s = time.monotonic() + CALM_S
    while hosts and time.monotonic() < deadline_s:
        time.sleep(0.1)
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a worker has just been replaced
            hosts = [host for host in hosts if host.segments()]
    return [f"{host.name} still has shared memory" for host in hosts]


def print_counts(title, counts):
    print(f"{counts.total():6,} {title}")
    for name, count in sorted(counts.items()):
        print(f"{count:10,} {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if os.geteuid() or not shutil.which("ip"):
        parser.error("network namespaces need root, and `ip` from iproute2")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it tidies up
    folder = Path(tempfile.mkdtemp(prefix="grainflow-soak-"))
    print(f"seed {arguments.seed}, {arguments.seconds:g} s; the logs are in {folder} until it passes", flush=True)
    with Network() as network, contextlib.ExitStack() as stack, (folder / "faults.log").open("w") as journal:
        nodes = start_nodes(network, folder, random.Random(f"clients {arguments.seed}"), stack)
        clients = [node for node in nodes if node.role == "client"]
        faults, ended = inflict(nodes, random.Random(arguments.seed), arguments.seconds, journal)
        problems = [f"{name} ended by itself" for name in ended] + finish(clients)
        problems += leaks([node for node in nodes if node.role == "host"])

    answers = [answer for client in clients for answer in answers_of(client)]
    problems += [f"a wrong answer from {kind}" for kind, verdict, _ in answers if verdict != "right"]
    problems += [f"a traceback in {node.log.name}" for node in nodes if "Traceback" in node.log.read_text()]
    print_counts("faults", faults)
    print_counts("right answers", Counter(kind for kind, verdict, _ in answers if verdict == "right"))
    print(f"the longest call took {max((float(seconds) for _, _, seconds in answers), default=0):.1f} s")
    if problems:
        sys.exit("\n".join(["FAILED", *problems]))
    shutil.rmtree(folder)
    print("passed: every answer was right, and nothing hung")


if __name__ == "__main__":
    main()
