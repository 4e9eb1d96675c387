"""Run a command as if this machine had a GPU: PYTHONPATH=tests python -m standin_device pytest -m gpu"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .build import PACKAGE
from .cards import Card
from .host import environment, unavailable_reason


def main(command: list[str]) -> int | str:
    if not command or command[0].startswith("-"):
        return __doc__
    if reason := unavailable_reason():
        return reason
    # With tests/ on their path, workers could import what a client has to send them.
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(path for path in paths if Path(path).resolve() != PACKAGE.parent)
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | environment(folder, [Card(memory=2 << 30)]) | {"CUDA_VISIBLE_DEVICES": "0"}
        try:
            return subprocess.run(command, env=variables).returncode
        except OSError as error:
            return f"cannot run {command[0]}: {error.strerror}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
