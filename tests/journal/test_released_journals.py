"""Journals that 0.1.0 wrote resume with the same answers, and run no finished grain again.

A failure means that users' journals would break. Restore the stored name or phrase, and do not rewrite the journals.
"""

import contextlib
import json
import pickle
import pickletools
import pkgutil
import sqlite3
import sys

import msgspec
import pytest
from released_cases import CASES, FOLDER, Runner, journal_bytes

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
# Fingerprints hold bytecode, which differs between minor versions of Python.
OPTIONS = {} if sys.version_info[:2] == (3, 11) else {"mended": True}
PICKLE_START = pickle.PROTO + b"\x05"


@pytest.fixture(scope="module")
def cpu(tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("cpu"), "cpu") as runner:
        yield runner


@pytest.fixture
def cuda(tmp_path):
    with Runner(tmp_path, "cuda") as runner:
        yield runner


@pytest.fixture
def journal(name, tmp_path):
    (path := tmp_path / "journal.db").write_bytes(journal_bytes(name))
    return path


@pytest.mark.parametrize("name", CASES)
def test_a_released_journal_resumes_and_runs_only_what_it_lacks(name, journal, request):
    case = CASES[name]
    if case.job == "tensors":
        pytest.importorskip("torch")
    runner = request.getfixturevalue(case.device)
    # No seed is given, so the journal's own must be used.
    answer, ran = runner.run(case, checkpoint=journal, **OPTIONS)
    assert ran == EXPECTED[name]["unfinished"]
    assert answer == EXPECTED[name]["answer"]
    # The journal now holds the release's records and this version's together.
    assert runner.run(case, checkpoint=journal, **OPTIONS) == (answer, [])


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("tensors", {"grainflow_protocol.payloads:_load_tensor", "grainflow_protocol.tensors:_set_state"}),
        ("cuda_snapshot", {"grainflow_gpuworker.backends:load_generator"}),
    ],
)
def test_a_journal_that_may_be_skipped_names_only_what_still_exists(journal, wanted):
    names = {name for part in stored_parts(journal) for name in names_in(part) if name.startswith("grainflow")}
    assert wanted <= names
    for name in names:
        assert callable(pkgutil.resolve_name(name)), name


def stored_parts(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT header, data FROM records JOIN pieces ON record = id").fetchall()
    for header, data in rows:
        _, _, sizes, _ = msgspec.msgpack.decode(header)
        for size in sizes:
            yield data[:size]
            data = data[size:]


def names_in(part):
    """The `module:name` of each global that a pickle loads. A snapshot is a pickle that holds others."""
    if not part.startswith(PICKLE_START):
        return
    arguments, memo = [], []
    for opcode, argument, _ in pickletools.genops(part):
        if opcode.name == "MEMOIZE":
            memo.append(arguments[-1])
        elif opcode.name != "FRAME":
            if opcode.name == "STACK_GLOBAL":
                yield ":".join(arguments[-2:])
            elif isinstance(argument, bytes | bytearray):
                yield from names_in(bytes(argument))
            arguments.append(memo[argument] if opcode.name.endswith("BINGET") else argument)
