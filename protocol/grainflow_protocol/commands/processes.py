"""Runs one script in a shell, keeps what it prints, and ends whatever it leaves running."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import select
import shutil
import signal
import subprocess
import time
from typing import Any

from grainflow_protocol.commands.scripts import Script
from grainflow_protocol.errors import GrainflowError, LimitExceeded
from grainflow_protocol.wire.limits import MIB

MOST_STDOUT_BYTES = 64 * MIB
MOST_STDERR_BYTES = MIB  # its end is kept
_MARK = "GRAINFLOW_COMMAND_MARK"
_LOOK_MS = 50
_GRACE_S = 0.2  # for children that are only finishing, as in `> >(tee log)`
_MOST_PASSES = 100  # a process may start another while it is being killed
# Under pipefail, a reader that stops early would fail the pipe whenever its writer had more to say.
_STOPS_READING = re.compile(r"\|\s*(head\b|grep\s[^|;&]*(?<!\S)-[a-zA-Z]*[qm])")
# It leaves out the cases where a program differs from the shell's own command of the same name.
_PLAIN_WORDS = re.compile(r"(?!(time|kill|printf|test|pwd)\b|.*--(help|version))[\w./-]+( [\w@%+=:,./ -]*)?", re.ASCII)


@functools.cache
def _bash() -> str | None:
    return shutil.which("bash")


def _shell(script: str) -> list[str]:
    if (bash := _bash()) is None:
        return ["/bin/sh", "-c", script, "sh"]
    return [bash, "--norc", "+o" if _STOPS_READING.search(script) else "-o", "pipefail", "-c", script, "bash"]


def _start(script: Script, **details: Any) -> subprocess.Popen[bytes]:
    """Plain words are run with no shell, whose start costs more than most small programs do."""
    if _PLAIN_WORDS.fullmatch(script.to_show):
        words, environment = script.to_show.split(), details["env"]
        if b"BASH_ENV" not in environment and f"BASH_FUNC_{words[0]}%%".encode() not in environment:
            with contextlib.suppress(OSError):  # the shell may know it, and otherwise says what is wrong
                return subprocess.Popen(words, **details)
    return subprocess.Popen(_shell(script.to_run), **details)


def run(script: Script, folder: str, environment: dict[bytes, bytes]) -> tuple[int, bytes, bytes]:
    """The exit status, the standard output and the end of the standard error."""
    if os.name != "posix":
        raise GrainflowError("a command needs a POSIX shell: give it to a client, so that it runs on a worker")
    mark = os.urandom(8).hex()
    with contextlib.ExitStack() as stack:
        # The third pipe is only inherited, so that its end shows that no descendant is left, with no search for them.
        readers, writers = list[int](), list[int]()
        try:
            for _ in range(3):
                reader, writer = os.pipe()
                stack.callback(os.close, reader)
                readers.append(reader)
                writers.append(writer)
            process = _start(
                script,
                stdin=subprocess.DEVNULL,
                stdout=writers[0],
                stderr=writers[1],
                pass_fds=writers[2:],
                cwd=folder,
                env=environment | {_MARK.encode(): mark.encode(), b"PWD": os.fsencode(folder)},
                start_new_session=True,
            )
        finally:
            for writer in writers:
                os.close(writer)
        printed, has_strays = {reader: bytearray() for reader in readers}, True
        try:
            has_strays = not _read(process, printed)
            process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            if has_strays:
                _end_marked(mark)
    return process.returncode, bytes(printed[readers[0]]), bytes(printed[readers[1]][-MOST_STDERR_BYTES:])


def _read(process: subprocess.Popen[bytes], printed: dict[int, bytearray]) -> bool:
    """Returns whether every pipe came to its end."""
    watcher, stdout, left, until_s = select.poll(), next(iter(printed)), len(printed), None
    for reader in printed:
        watcher.register(reader, select.POLLIN)
    while left:
        is_late = until_s is not None and time.monotonic() > until_s  # read once more, in case this process stalled
        for reader, _ in watcher.poll(_LOOK_MS):
            printed[reader] += (data := os.read(reader, 1 << 16))
            if not data:
                watcher.unregister(reader)
                left -= 1
            elif reader != stdout and len(printed[reader]) > 2 * MOST_STDERR_BYTES:
                del printed[reader][:-MOST_STDERR_BYTES]
        if len(printed[stdout]) > MOST_STDOUT_BYTES:
            raise LimitExceeded(
                f"the command printed over {MOST_STDOUT_BYTES // MIB} MiB: write that to a file, and declare the output"
            )
        if is_late:
            break
        if until_s is None and process.poll() is not None:
            until_s = time.monotonic() + _GRACE_S
    return not left


def _end_marked(mark: str) -> None:
    """Kill the descendants that have left the process group, as those under `timeout` or `setsid` do."""
    import psutil

    seen: set[psutil.Process] = set()
    for _ in range(_MOST_PASSES):
        before = len(seen)
        for process in set(psutil.process_iter()) - seen:
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == mark:
                    seen.add(process)
                    process.kill()
        if len(seen) == before:
            return
