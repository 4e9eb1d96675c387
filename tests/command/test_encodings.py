"""The commands' output in a pipe whose encoding lacks some characters."""

import subprocess

import pytest

from clusters import COMMAND
from scripts import script_environment


@pytest.mark.parametrize(("command", "encoding"), [(["status"], "cp1252"), (["cancel", "数据"], "ascii")])
def test_a_name_that_the_encoding_lacks_is_escaped(client, command, encoding):
    environment = script_environment(GRAINFLOW_ADDRESS=client.address, PYTHONIOENCODING=encoding)
    with client.job(abs, range(2), name="数据") as job:
        job.run()
        done = subprocess.run([*COMMAND, *command], env=environment, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"") and rb"\u6570\u636e" in done.stdout
