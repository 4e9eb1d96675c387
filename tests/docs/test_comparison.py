"""The logic of benchmarks/compare.py: verdicts, sweeps, the page and the seal. No peer is started, or needed."""

import json
import math
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))

import sealed  # noqa: E402
from comparison import measuring, page  # noqa: E402
from comparison.cases import CASES, checked_seconds, crossing  # noqa: E402
from comparison.figures import Figures  # noqa: E402
from comparison.rows import COLUMNS, ROWS, verdict  # noqa: E402
from comparison.visit import sweep  # noqa: E402


def row_of(figure):
    return next(row for row in ROWS if row.figure == figure)


def figures_of(figure, *values):
    """The values are in the order of the columns."""
    figures, systems = Figures(), row_of(figure).columns
    for name, value in zip(COLUMNS, values, strict=False):
        figures.add(systems[name], None, {figure: value})
    return figures


@pytest.mark.parametrize(
    ("figure", "values", "expected"),
    [
        ("coarse first", (1.02, 1.1, 1.2, 1.3, 1.1, 1.02), "met"),
        ("coarse first", (1.06, 1.1, 1.2, 1.3, 1.1, 1.07), "**missed**: needs 1.050"),
        ("coarse first", (1.06, 1.1, 1.2, 1.3, 1.1, 1.03), "**missed**: needs 1.030; Pool wins"),
        ("no-ops", (8e6, 6e6, 4e6, 1e6, 3e6, 11e6), "met; Pool wins"),
        ("no-ops", (5e6, 6e6, 4e6, 1e6, 3e6, 10e6), "**missed**: needs 7.00 M; Ray and Pool win"),
        ("coarse", (1.02, 1.1), "**missed**: needs 1.010"),
        ("arrays", (4000, 2000, 800, 100, 850, 500, 200), "met"),
        ("arrays", (900, 2000, 800, 100, 850, 500, 950), "**missed**: needs 4,000; Ray and HyperQueue win"),
        ("round", (0.5, 3), "not known without MPI"),
        ("round on 6", (1.5, 3, 9, 3, 1), "**missed**: needs 1; MPI wins"),
        ("small grains", (math.inf,), "**missed**: needs 5"),
        ("memory", (), "not measured"),
    ],
)
def test_a_verdict_follows_from_the_figures(figure, values, expected):
    assert verdict(row_of(figure), figures_of(figure, *values)) == expected


def test_a_peer_is_shown_twice_and_judged_at_its_best():
    figures = figures_of("coarse first", 1.06, 2.5)
    for chunk, ratio in ((8, 1.01), (16, 1.2), (4, 1.05), (8, 1.3), (16, 1.0)):  # 4 was tried only once
        figures.add("ray", chunk, {"coarse first": ratio})
    line = page.table(figures, [row_of("coarse first")]).splitlines()[-1]
    assert "| 1.060 | 2.500<br>1.100 (16) | ? |" in line
    assert line.endswith("| **missed**: needs 1.050 |")


def test_the_first_pass_sweeps_and_later_ones_repeat_the_leaders():
    case, figures, tried = CASES["ep"], Figures(), []
    for number in range(3):
        tried.append(measuring.chunks_to_try(case, "ray", number, figures))
        for chunk in tried[-1]:
            figures.add("ray", chunk, {"ep": {64: 2, 8: 1, None: 3}[chunk]})
    assert tried == [[64, 8, None], [8, 64], [8]]
    assert measuring.chunks_to_try(case, "grainflow", 0, figures) == [None]


def test_a_system_that_starts_a_process_for_each_task_gets_larger_chunks():
    case = CASES["fine"]
    assert measuring.chunks_to_try(case, "hyperqueue", 0, Figures()) == list(case.process_chunks)
    assert max(case.process_chunks) > max(case.chunks) and None not in case.process_chunks


def test_a_stored_task_leaves_its_result_beside_it(tmp_path):
    (tmp_path / "0").write_bytes(pickle.dumps((divmod, 7, 2)))
    subprocess.run([sys.executable, "-m", "comparison.task", tmp_path / "0"], cwd=ROOT / "benchmarks", check=True)
    assert pickle.loads((tmp_path / "0.result").read_bytes()) == (3, 1)


def test_a_sweep_stops_when_it_is_hopeless_but_still_tries_the_default():
    rates = {64: 5, 32: 9, 16: 4, 8: 1, None: 0.1}
    trials = sweep(lambda chunk: {"no-ops": rates[chunk]}, CASES["no-ops"], rates)
    assert [chunk for chunk, _ in trials] == [64, 32, 16, None]


def test_the_order_of_the_systems_turns_from_pass_to_pass():
    orders = [[each[0] for each in measuring.visits(["round"], ["grainflow", "ray", "pool"], n)] for n in (0, 1)]
    assert orders == [["grainflow", "ray", "pool"], ["ray", "pool", "grainflow"]]


@pytest.mark.parametrize("first", [1, 100])
def test_the_smallest_grain_is_found_from_either_side(first):
    assert crossing(lambda size: size / (size + 1), first, (0.1, 1000)) == pytest.approx(9, rel=0.1)
    assert crossing(lambda size: 0.5, first, (0.1, 1000)) == math.inf


def test_a_wrong_result_gives_no_figure():
    with pytest.raises(AssertionError, match=r"wrong results: \[1\]"):
        checked_seconds(lambda: [1], [2].__eq__)


def test_a_partial_run_replaces_only_its_cells_and_only_from_the_same_machine(tmp_path):
    figures_of("round", 1, 3).save(tmp_path / "figures.json")
    kept, newer = Figures.load(tmp_path / "figures.json"), figures_of("round", 2)
    assert kept.updated(newer).values == figures_of("round", 2, 3).values
    newer.machine = "another"
    assert kept.updated(newer).values == figures_of("round", 2).values


def test_the_page_shows_the_kept_figures():
    text, figures = (ROOT / "docs/performance.md").read_text(), Figures.load(measuring.RAW)
    assert page.rewritten(text, figures) == text, "run benchmarks/compare.py --render"
    readme = (ROOT / "README.md").read_text()
    assert page.rewritten(readme, figures, page.headlines) == readme, "run benchmarks/compare.py --render"
    assert page.rewritten(f"a{page.BEGIN}old{page.END}b", figures).startswith(f"a{page.BEGIN}\n\n| Case |")
    with pytest.raises(ValueError, match="the page needs"):
        page.rewritten("no markers", figures)


def test_the_readmes_table_marks_the_winner_whoever_it_is():
    assert "| 2 | **1** | 3 | ? | ? |" in page.headlines(figures_of("round", 2, 1, 3))


def test_the_guard_names_each_leak(tmp_path, monkeypatch):
    def refusal():
        with pytest.raises(sealed.NotSealed) as stop:
            sealed.require()
        return str(stop.value)

    interfaces = [(1, "lo"), (2, "eth0")]
    monkeypatch.setattr(socket, "if_nameindex", lambda: interfaces)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    assert "can see eth0" in refusal()
    interfaces.pop()
    assert "HOME lacks the ray_bootstrap_config.yaml" in refusal()
    (tmp_path / sealed.RAY_FILE).write_text(sealed.RAY_BOOTSTRAP)
    assert "RAY_USAGE_STATS_ENABLED" in refusal()
    os.environ.update(sealed.REPORTS_OFF)
    sealed.require()


@pytest.mark.parametrize(("unshare", "reason"), [("no-such-command", "not installed"), ("false", "cannot be made")])
def test_nothing_is_measured_where_no_seal_can_be_made(unshare, reason, monkeypatch):
    monkeypatch.setattr(sealed, "UNSHARE", [unshare])
    with pytest.raises(sealed.NotSealed, match=reason):
        measuring.measure(["round"], ["pool"], 1, is_quick=True)


def test_a_seal_has_only_loopback_and_a_scratch_home():
    probe = "import json, os, socket; print(json.dumps([socket.if_nameindex(), os.listdir(os.environ['HOME'])]))"
    try:
        command = sealed.wrap([sys.executable, "-c", f"{probe}; assert 'RAY_ADDRESS' not in os.environ"])
    except sealed.NotSealed as refusal:
        pytest.skip(str(refusal))
    output = subprocess.check_output(command, env=os.environ | {"RAY_ADDRESS": "auto"})
    assert json.loads(output) == [[[1, "lo"]], [sealed.RAY_FILE]]
