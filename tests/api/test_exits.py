"""`sys.exit()` in a grain never passes for the script's own success."""

import subprocess
import sys

import pytest

from scripts import script_environment, write_script

CALLS = {
    "map": lambda client, leave: client.map(lambda _: leave(), [0]),
    "setup": lambda client, leave: client.map(abs, [0], setup=lambda device: leave()),
    "executor": lambda client, leave: client.executor().submit(leave).result(),
    "each worker": lambda client, leave: client.on_each_worker(leave),
    "gang": lambda client, leave: client.gang(lambda comm: leave(), 1),
}


@pytest.mark.parametrize(("call", "arguments"), [*((call, ()) for call in CALLS), ("map", (0,)), ("map", (256,))])
def test_a_status_of_success_becomes_a_message(client, call, arguments):
    with pytest.raises(SystemExit) as stop:
        CALLS[call](client, lambda: sys.exit(*arguments))
    assert stop.value.args == arguments and "on worker local-" in stop.value.code


@pytest.mark.slow
def test_the_script_fails_and_says_which_grain_left(client, tmp_path):
    command = write_script(tmp_path, "import sys, grainflow as gf; gf.Client().map(sys.exit, [0])")
    environment = script_environment(GRAINFLOW_ADDRESS=client.address)
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "grain 0 of exit" in done.stderr and "sys.exit(0) was called" in done.stderr
