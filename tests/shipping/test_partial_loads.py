"""An item or a result that cannot be unpickled fails alone."""

import os
import pickle

import hypothesis.strategies as st
import pytest
from hypothesis import given, settings

import grainflow as gf
from grainflow_protocol import partial_loads, payloads


def refuse(reason):
    raise OSError(reason)


def load_only_in(pid, value):
    return value if os.getpid() == pid else refuse("not here")


class Unloadable:
    def __reduce__(self):
        return refuse, ("not here",)


class Homebound:
    def __reduce__(self):
        return load_only_in, (os.getpid(), 1)


sound = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)
wrappers = st.sampled_from([lambda bad: bad, lambda bad: [1, bad], lambda bad: {"k": (bad,)}, lambda bad: {bad}])


@settings(max_examples=40)
@given(st.lists(st.tuples(sound, st.none() | wrappers), min_size=1, max_size=8), st.sampled_from([list, tuple]))
def test_exactly_the_bad_members_are_marked(plan, kind):
    members = kind(value if wrap is None else wrap(Unloadable()) for value, wrap in plan)
    loaded = partial_loads.load_next(iter([pickle.dumps(members, 5)]), None)
    assert [type(each) is payloads.Unloadable for each in loaded] == [wrap is not None for _, wrap in plan]
    assert all(each == value for each, (value, wrap) in zip(loaded, plan, strict=True) if wrap is None)


@pytest.mark.parametrize("call", [gf.Client.map, gf.Client.imap])
@pytest.mark.parametrize("what", ["item", "result"])
def test_it_fails_alone_with_its_index(client, call, what):
    def grain(item):
        return Homebound() if what == "result" and item == 700 else item

    items = [Homebound() if what == "item" and item == 700 else item for item in range(2000)]
    results = list(call(client, grain, items, errors="return"))
    error = results.pop(700)
    text = "".join([str(error), *getattr(error, "__notes__", [])])
    assert "not here" in text and "700" in text
    assert results == [item for item in range(2000) if item != 700]
