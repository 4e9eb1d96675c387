"""A new entry costs a host's cache the same work, however many it has."""

import os
from pathlib import Path

import pytest

from grainflow_gpuworker.host.cache import Cache

ENTRY_BYTES = 4096 + 1000  # as the cache counts it


@pytest.mark.parametrize(("room", "are_in_use"), [(1000, False), (200, False), (50, False), (50, True)])
def test_a_new_entry_visits_few_others(room, are_in_use, tmp_path, monkeypatch):
    cache, locks, visits = Cache(str(tmp_path / "cache"), room * ENTRY_BYTES), [], []
    monkeypatch.setattr(os, "walk", lambda path, walk=os.walk: visits.append(path) or walk(path))
    for number in range(400):
        locks.append(cache.get(f"{number:064x}", lambda folder: Path(folder, "parts").write_bytes(bytes(1000))))
        if not are_in_use:
            locks.pop().close()
    assert len(visits) < 12 * 400

    locks.clear()
    cache.note_added(0)
    assert 0.8 * min(room, 400) <= len(list((tmp_path / "cache").glob("0*"))) <= room
