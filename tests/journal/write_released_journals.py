"""Writes the journals in released/, and what each must give when it is resumed.

Run it with Python 3.11 in an environment that has grainflow 0.1.0, never the code under test:

    PYTHONPATH=tests RELEASE/.venv/bin/python tests/journal/write_released_journals.py [CASE...]

The case `tensors` needs PyTorch, and `cuda_snapshot` needs the stand-in device.
"""

import contextlib
import json
import lzma
import sys
import tempfile
from pathlib import Path
from unittest import mock

from released_cases import CASES, FOLDER, Runner

SEED = 7
EXPECTED = FOLDER / "expected.json"


def write(name, folder):
    case, path = CASES[name], folder / "journal.db"
    with Runner(folder, case.device) as runner:
        answer, every_grain = runner.run(case, seed=SEED)

        if case.is_interrupted:
            runner.broken.touch()
        # The release takes a snapshot only after a second of work, which these jobs never reach.
        always_snapshot = mock.patch("grainflow.engine.history.History.wants_snapshot", return_value=True)
        with always_snapshot, contextlib.suppress(InterruptedError):
            _, finished = runner.run(case, case.rounds, seed=SEED, checkpoint=path)
        runner.broken.unlink(missing_ok=True)
        journal = path.read_bytes()

        resumed, unfinished = runner.run(case, checkpoint=path)

    assert resumed == answer
    if case.is_interrupted:
        assert set() < set(unfinished) < set(every_grain), unfinished
    else:
        assert finished and sorted(finished + unfinished) == every_grain, unfinished
    for local in (folder, FOLDER.parent, sys.prefix, sys.base_prefix):
        assert str(local).encode() not in journal, f"the journal names {local}"
    (FOLDER / f"{name}.db.xz").write_bytes(lzma.compress(journal))
    return {"answer": answer, "unfinished": unfinished}


def main():
    expected = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            expected[name] = write(name, Path(folder))
        EXPECTED.write_text(json.dumps(expected, indent=1, sort_keys=True) + "\n")
        print("wrote", name)


if __name__ == "__main__":
    main()
