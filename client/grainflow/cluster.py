"""The embedded cluster: a broker and a supervisor in processes of their own, on a private socket."""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from typing import IO, Self

from grainflow import options
from grainflow_protocol import logs
from grainflow_protocol.errors import DeviceError, GrainflowError
from grainflow_protocol.settings import IPC_PATH_BYTES, direct_mode, variable

_SUPERVISOR_STOPPED = "the embedded supervisor has stopped; its message, if any, is on standard error"


class LocalCluster:
    """A cluster on this machine: `workers` processes, by default one per GPU or else per usable core.

    `device` is "auto", "cpu", "cuda" or a list such as "cuda:0,cuda:1". Its processes and its socket go
    when it is closed, and also if this process is killed.
    """

    def __init__(self, workers: int | None = None, *, device: str = "auto") -> None:
        if sys.platform == "win32":
            raise GrainflowError("brokers and workers need Linux: give the address of a cluster, or use WSL")
        if workers is not None:
            workers = options.whole("workers", workers)
        if not isinstance(device, str):
            raise TypeError(f"device must be text such as 'cpu' or 'cuda:0', not {device!r}")
        if device == "auto":
            device = variable("GRAINFLOW_DEVICE") or device
        logs.chosen_by_variables("warning")  # so that a bad value is an error here, and not in its processes
        direct_mode()
        path = _socket_path()
        self.address = f"ipc://{path}"
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair()
        self._answers = self._control.makefile("r", encoding="utf-8")
        self._unanswered = 0
        processes: list[subprocess.Popen[bytes]] = []
        self._stop = weakref.finalize(self, _stop, processes, self._control, self._answers, path, os.getpid())
        try:
            with theirs:
                parent = str(os.getpid())
                processes.append(_start("grainflow_broker.main", path, parent))
                arguments = self.address, device, str(theirs.fileno()), parent
                processes.append(_start("grainflow_gpuworker.main", *arguments, keep=(theirs.fileno(),)))
            self._broker = processes[0]
            self._why_no_workers = functools.partial(_say_if_stopped, processes[1])
            self._ask("auto" if workers is None else str(workers))
        except BaseException:
            self.close()
            raise

    def scale(self, n: int) -> None:
        """Start or drain workers until there are `n`. Running jobs go on."""
        self._check_open()
        self._ask(str(options.whole("n", n)))

    def _check_open(self) -> None:
        if not self._stop.alive:
            raise GrainflowError("this cluster is closed")

    def _ask(self, count: str) -> None:
        with self._lock:
            while self._unanswered:  # an earlier call was interrupted
                self._read_answer()
            self._unanswered += 1
            with contextlib.suppress(ConnectionError):
                self._control.sendall(f"{count}\n".encode())
            if (answer := self._read_answer()) != "ready":
                raise DeviceError(answer)

    def _read_answer(self) -> str:
        watcher = select.poll()  # `select.select` fails in a process with over 1024 open files
        watcher.register(self._control, select.POLLIN)
        while not watcher.poll(200):
            if self._broker.poll() is not None:
                raise GrainflowError("the embedded broker has stopped; its message, if any, is on standard error")
        answer = ""
        with contextlib.suppress(ConnectionError):
            answer = self._answers.readline().strip()
        self._unanswered -= 1
        if not answer:
            raise GrainflowError(_SUPERVISOR_STOPPED)
        return answer

    def close(self) -> None:
        """Stop the broker and the workers, and remove the socket."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<grainflow.LocalCluster {self.address}{'' if self._stop.alive else ' (closed)'}>"


def _say_if_stopped(supervisor: subprocess.Popen[bytes]) -> str:
    return "" if supervisor.poll() is None else _SUPERVISOR_STOPPED


def _socket_path() -> str:
    name = os.path.join(f"grainflow-{os.urandom(8).hex()}", "broker")
    path = os.path.join(tempfile.gettempdir(), name)
    return path if len(os.fsencode(path)) <= IPC_PATH_BYTES else os.path.join("/tmp", name)


def _start(module: str, *arguments: str, keep: tuple[int, ...] = ()) -> subprocess.Popen[bytes]:
    # Workers must find the modules that this process can, such as those beside its script.
    own = tuple(os.path.join(prefix, "lib") + os.sep for prefix in (sys.prefix, sys.base_prefix))
    paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str) and not path.startswith(own)]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.DEVNULL,
        pass_fds=keep,
        env=os.environ | {"GRAINFLOW_IMPORT_PATH": os.pathsep.join(paths)},
        start_new_session=True,  # Ctrl-C is for the client, which cancels its job and keeps the cluster
    )


def _stop(
    processes: list[subprocess.Popen[bytes]], control: socket.socket, answers: IO[str], path: str, owner: int
) -> None:
    if os.getpid() != owner:
        return
    with contextlib.suppress(OSError):
        control.shutdown(socket.SHUT_RDWR)  # tells the supervisor to kill its workers, even if a fork holds a copy
    answers.close()
    control.close()
    for process in processes[:1]:
        process.kill()
    for process in processes:
        try:
            process.wait(2)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    with contextlib.suppress(FileNotFoundError):
        os.rmdir(os.path.dirname(path))
