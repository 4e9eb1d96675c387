"""Whatever was public in 0.1.0 is still there, and nothing has become required. Additions are free."""

import json

import pytest
from list_interface import RELEASED, REQUIRES, listing, python_names

import grainflow as gf


def breaks(released, current):
    found = []
    for subject, facts in released.items():
        if subject not in current:
            found.append(f"{subject} is gone")
            continue
        lost = [fact for fact in facts if fact not in current[subject] and not fact.startswith(REQUIRES)]
        demanded = [fact for fact in current[subject] if fact not in facts and fact.startswith(REQUIRES)]
        found += [f"{subject} has lost: {fact}" for fact in lost] + [f"{subject} now {fact}" for fact in demanded]
    return found


def test_the_released_interface_is_still_there(tmp_path):
    assert breaks(json.loads(RELEASED.read_text()), listing(tmp_path)) == []


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=0, new=0, *, c=0, newer=0: 0, []),
        (lambda a=0, b=0, c=0: 0, []),
        (lambda a, b=0: 0, ["gf.add has lost: c by name"]),
        (lambda a, b, *, c=0: 0, ["gf.add now requires b"]),
        (lambda a, b=0, *, c=0, new: 0, ["gf.add now requires new"]),
        (lambda a, new=0, b=0, *, c=0: 0, ["gf.add has lost: b at 1"]),
        (lambda a, /, b=0, *, c=0: 0, ["gf.add has lost: a by name"]),
        (None, ["gf.add is gone"]),
    ],
)
def test_a_changed_signature_is_a_break_only_if_a_call_could_fail(monkeypatch, changed, expected):
    monkeypatch.setattr(gf, "__all__", ["add"])
    monkeypatch.setattr(gf, "add", lambda a, b=0, *, c=0: 0)
    before = dict(python_names())
    monkeypatch.setattr(gf, "__all__", ["add", "rng"] if changed else ["rng"])
    monkeypatch.setattr(gf, "add", changed)
    assert breaks(before, dict(python_names())) == expected
