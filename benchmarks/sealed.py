"""Runs a command where it can reach nothing but itself: python benchmarks/sealed.py COMMAND...

Some peers report their use, and Ray asks cloud metadata addresses even when told not to report. So they run in a
network namespace that has only loopback, with a scratch HOME. Their processes and scratch files go with the command.
It needs Linux, `unshare`, and root or user namespaces.
"""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

UNSHARE = ["unshare", "--map-root-user", "--net", "--uts", "--ipc", "--pid", "--mount-proc", "--kill-child"]
SCRATCH = Path("/dev/shm")  # the seal mounts one of its own there
RAY_FILE, RAY_BOOTSTRAP = "ray_bootstrap_config.yaml", "provider: {type: local}\n"  # spares the search for a cloud
REPORTS_OFF = {"RAY_USAGE_STATS_ENABLED": "0", "DO_NOT_TRACK": "1"}
# Such settings could point a peer at a real cluster, or change what is measured.
DROPPED_PREFIXES = ("RAY_", "DASK_", "PARSL_", "HQ_", "GRAINFLOW_", "XDG_", "SLURM_", "PMI")
INSIDE = "--inside"


class NotSealed(SystemExit):
    def __init__(self, reason):
        super().__init__(f"Peers run only in a network namespace with nothing but loopback, and {reason}.")


def leak():
    """Why this process may not start a peer, or None."""
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        return f"this process can see {', '.join(others)}"
    bootstrap = Path.home() / RAY_FILE
    if not (bootstrap.is_file() and bootstrap.read_text() == RAY_BOOTSTRAP):
        return f"HOME lacks the {RAY_FILE} that keeps Ray from looking for a cloud"
    if unset := [name for name, value in REPORTS_OFF.items() if os.environ.get(name) != value]:
        return f"usage reports are not turned off by {', '.join(unset)}"
    return None


def require():
    """Call this before a peer is imported."""
    if reason := leak():
        raise NotSealed(reason)


def wrap(command):
    """The command line that runs `command` inside a new seal."""
    try:
        trial = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True)
    except FileNotFoundError:
        raise NotSealed("`unshare` is not installed") from None
    if trial.returncode:
        raise NotSealed(f"one cannot be made here ({trial.stderr.strip()})")
    return [*UNSHARE, sys.executable, __file__, INSIDE, *map(str, command)]


def enter():
    """Starts this script again inside a seal. It returns only there."""
    if leak():
        _become(wrap([sys.executable, *sys.orig_argv[1:]]))


def _become(command):
    sys.stdout.flush()
    os.execvp(command[0], command)


def _furnish():
    if os.getpid() != 1:
        raise NotSealed(f"{INSIDE} is only for the first process of a new one")
    set_flags, is_up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", is_up))
    socket.sethostname("localhost")  # so that looking it up needs no name server
    subprocess.run(["mount", "-t", "tmpfs", "scratch", SCRATCH], check=True)
    for name in list(os.environ):
        if name.startswith(DROPPED_PREFIXES) or name.lower().endswith("_proxy"):
            del os.environ[name]
    for variable, folder in (("HOME", SCRATCH / "home"), ("TMPDIR", SCRATCH / "tmp")):
        folder.mkdir()
        os.environ[variable] = str(folder)
    (Path.home() / RAY_FILE).write_text(RAY_BOOTSTRAP)
    os.environ.update(REPORTS_OFF, PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def _run_inside(command):
    """As process 1 this inherits every orphan, and its end is the end of them all."""
    _furnish()
    require()
    child = subprocess.Popen(command)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the child too
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    while True:
        pid, status = os.wait()
        if pid == child.pid:
            code = os.waitstatus_to_exitcode(status)
            sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if sys.argv[1] == INSIDE:
        _run_inside(sys.argv[2:])
    _become(wrap(sys.argv[1:]))
