"""Real brokers and workers on loopback, started with the `grainflow` command."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from unittest import mock

import psutil

import grainflow as gf
from relay import Relay

TOKEN = "a token for tests, long enough to be accepted"
COMMAND = [sys.executable, "-m", "grainflow"]
ANY_PORT = "tcp://127.0.0.1:0"


def eventually(condition, timeout_s=30):
    """The first true value of `condition()`, for changes that no call announces."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.01)
    return value


def in_background(function, *args, **kwargs):
    """A future for a blocking call. Its thread is a daemon, so a call that hangs fails only its own test."""
    future = Future()

    def call():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def pids(client):
    return {worker.name: worker.pid for worker in client.workers()}


def worker_processes(supervisor):
    """As it starts, a supervisor briefly has another child."""
    workers = []
    for child in psutil.Process(supervisor.pid).children():
        with contextlib.suppress(psutil.Error):
            workers += [child] if "grainflow_gpuworker.run.main" in child.cmdline() else []
    return workers


def settle(client, workers):
    """Wait until a shared cluster has no job and is idle. A client that has closed may not have been missed yet."""

    def is_settled():
        for job in (jobs := client.jobs()):
            with contextlib.suppress(gf.GrainflowError):  # it has ended meanwhile
                client.cancel(job)
        states = [worker.state for worker in client.workers()]
        return not jobs and len(states) == workers and set(states) <= {"idle", "set aside"}  # that is for one function

    eventually(is_settled)


class TcpCluster:
    """Each process leads its own group and logs to `process.log`. All are killed on exit."""

    def __init__(self, folder, **environment):
        self.folder = folder
        self.environment = os.environ | {"GRAINFLOW_TOKEN": TOKEN} | environment
        self.address = ANY_PORT
        self.broker = None
        self._processes = []
        self._clients = []
        self._relays = []
        self._reserved = []

    def run(self, *arguments, **environment):
        return self._start(arguments[0], [*COMMAND, *map(str, arguments)], environment)

    def run_script(self, source, *arguments, **environment):
        """A user's program, in which `gf.Client()` reaches this cluster."""
        command = [sys.executable, "-c", source, *map(str, arguments)]
        return self._start("script", command, {"GRAINFLOW_ADDRESS": self.address} | environment)

    def _start(self, kind, command, environment):
        log = self.folder / f"{kind}-{len(self._processes)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                command,
                env=self.environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        process.log = log
        self._processes.append(process)
        return process

    def reserve_port(self):
        """A port that a server can listen on again and again, and that Linux gives nobody else in between."""
        self._reserved.append(holder := socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def start_broker(self, *flags, **environment):
        """On a free port the first time, and on the same one after that."""
        if self.address == ANY_PORT:
            self.address = f"tcp://127.0.0.1:{self.reserve_port()}"
        self.broker = broker = self.run("broker", "--bind", self.address, *flags, **environment)

        def listening():
            assert broker.poll() is None, broker.log.read_text()
            return re.search(r"listening on (\S+)\n", broker.log.read_text())

        self.address = eventually(listening)[1]
        return broker

    def start_worker(self, name, *flags, procs=1, device="cpu", address=None, **environment):
        arguments = address or self.address, "--device", device, "--procs", procs, "--name", name, *flags
        return self.run("worker", *arguments, **self._confined_to(address) | environment)

    def _confined_to(self, address):
        """A relay stands for a peer's whole network, so no direct link may pass it by."""
        return {"GRAINFLOW_DIRECT": "off"} if any(relay.address == address for relay in self._relays) else {}

    def client(self, address=None, **options):
        with mock.patch.dict(os.environ, self._confined_to(address)):
            self._clients.append(gf.Client(address or self.address, **{"token": TOKEN} | options))
        return self._clients[-1]

    def relay(self, bytes_per_s=None):
        self._relays.append(Relay(self.address, bytes_per_s))
        return self._relays[-1]

    def patched(self, source):
        """The environment for processes that run `source` as they start, to pass for another installation."""
        folder = self.folder / f"patch-{len(self._processes)}"
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(source)
        return {"PYTHONPATH": str(folder)}

    def signal_host(self, process, number):
        """Signal a supervisor and its workers at once, as if their host had died or frozen."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        if number == signal.SIGKILL:
            process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        for process in self._processes:
            if process.poll() is None:
                self.signal_host(process, signal.SIGKILL)
        for each in (*self._relays, *self._reserved):
            each.close()
