"""Grains so quick that a lane runs them unwatched keep the rules of any other."""

import os

import pytest

import grainflow as gf

COUNT = 200_000


@pytest.mark.parametrize("reduces", [False, True])
def test_a_forked_child_runs_no_later_grain(client, reduces):
    is_child = False

    def grain(index):
        nonlocal is_child
        if is_child:
            os._exit(1)
        if index % (COUNT // 4) != COUNT // 8:
            return 0
        if child := os.fork():
            return os.waitpid(child, 0)[1]
        is_child = True
        return 0

    items = range(COUNT)
    assert (client.map_reduce(grain, items, gf.add) if reduces else sum(client.map(grain, items))) == 0
