"""Users' scripts, each in a process of its own, on the cpu back end."""

import contextlib
import os
import subprocess
import sys
import textwrap


def write_script(folder, source):
    (folder / "script.py").write_text(textwrap.dedent(source))
    return [sys.executable, "-u", str(folder / "script.py")]


def script_environment(**variables):
    return os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables


@contextlib.contextmanager
def start_script(folder, source, **variables):
    """It leads its own process group, as a shell's foreground job does, and is killed on exit."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = script_environment(**variables)
    with subprocess.Popen(
        write_script(folder, source), env=environment, text=True, process_group=0, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run_script(folder, source, **variables):
    """What it prints. It must succeed, and say nothing on standard error."""
    with start_script(folder, source, **variables) as process:
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (0, "")
    return output
