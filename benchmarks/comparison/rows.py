"""The rows of the comparison, with their targets and verdicts."""

import math
from collections.abc import Callable
from typing import NamedTuple

from .cases import CASES
from .systems import family

COLUMNS = {
    "grainflow": "grainflow",
    "ray": "Ray",
    "dask": "Dask",
    "parsl": "Parsl",
    "mpi": "MPI",
    "pool": "Pool",
    "hyperqueue": "HyperQueue",
}
PEERS = tuple(COLUMNS)[1:]
CLUSTERS = "ray", "dask", "parsl"
NOISE = 1.1  # what "does not grow" allows


class Bound(NamedTuple):
    """grainflow's figure must be as good as `limit(theirs)` for each rival, or as `limit()` if there is none."""

    limit: Callable
    rivals: tuple = ()


class Target(NamedTuple):
    text: str
    bounds: tuple


class Row(NamedTuple):
    case: str
    figure: str
    title: str
    target: Target | None = None
    systems: tuple = ()  # if not all of the case's
    decimals: int | None = None

    @property
    def more_is_better(self):
        return CASES[self.case].more_is_better

    @property
    def columns(self):
        """Column to system."""
        return {family(system): system for system in self.systems or CASES[self.case].systems}

    def best(self, figures):
        """Column to its best figure, for those that have one."""
        found = {name: figures.best(self.figure, system, self.more_is_better) for name, system in self.columns.items()}
        return {name: choice for name, choice in found.items() if choice}

    def is_better(self, value, other):
        return value > other if self.more_is_better else value < other

    def show(self, value):
        if math.isinf(value):
            return "never"
        if self.decimals is not None:
            return f"{value:.{self.decimals}f}"
        if value >= 1e5:
            return f"{value / 1e6:.2f} M"
        return f"{float(f'{value:.3g}'):,g}"


def verdict(row, figures):
    """Whether the target is met, and which peers are ahead. It claims nothing that was not measured."""
    values = {name: choice.value for name, choice in row.best(figures).items()}
    if "grainflow" not in values:
        return "not measured" if "grainflow" in row.columns else ""
    ours, parts = values["grainflow"], []
    if row.target:
        limits = [bound.limit() for bound in row.target.bounds if not bound.rivals]
        rivals = [(name, bound) for bound in row.target.bounds for name in bound.rivals]
        limits += [bound.limit(values[name]) for name, bound in rivals if name in values]
        if missed := [limit for limit in limits if row.is_better(limit, ours)]:
            parts.append(f"**missed**: needs {row.show((max if row.more_is_better else min)(missed))}")
        elif absent := [COLUMNS[name] for name, _ in rivals if name not in values]:
            parts.append(f"not known without {_listed(absent)}")
        else:
            parts.append("met")
    if ahead := [COLUMNS[name] for name, value in values.items() if row.is_better(value, ours)]:
        parts.append(f"{_listed(ahead)} {'wins' if len(ahead) == 1 else 'win'}")
    return "; ".join(parts)


def _listed(names):
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _times(factor, *rivals):
    return Bound(lambda theirs: factor * theirs, rivals)


def _at_most(limit, text=None):
    return Target(text or str(limit), (Bound(lambda: limit),))


BALANCED = Target(
    "half the excess of Ray, Dask and Parsl; no worse than MPI and Pool",
    (Bound(lambda theirs: 1 + (theirs - 1) / 2, CLUSTERS), _times(1, "mpi", "pool")),
)
MANY = Target("ahead of Ray, Dask, Parsl and MPI; 0.7 of Pool", (_times(1, *CLUSTERS, "mpi"), _times(0.7, "pool")))
PROMPT = Target("ahead of MPI", (_times(1, "mpi"),))
WIDE = Target("twice the best peer", (_times(2, *PEERS),))
LIGHT = Target("a third of Ray; under Dask", (_times(1 / 3, "ray"), _times(1, "dask")))
FLAT = _at_most(NOISE, f"no growth: {NOISE}, for noise")
SHARED = _at_most(1.2)
OURS = ("grainflow",)

ROWS = [
    Row("coarse", "coarse first", "Unequal workers, 2 to 7 ms: time over the ideal, round 1", BALANCED, decimals=3),
    Row("coarse", "coarse", "the same, later rounds", _at_most(1.01, "1.010"), decimals=3),
    Row("coarse", "coarse seconds", "the same, in seconds", decimals=3),
    Row("fine", "fine first", "Unequal workers, 0.2 to 0.7 ms: time over the ideal, round 1", BALANCED, decimals=3),
    Row("fine", "fine", "the same, later rounds", _at_most(1.02, "1.020"), decimals=3),
    Row("fine", "fine seconds", "the same, in seconds", decimals=3),
    Row("no-ops", "no-ops", "No-ops a second", MANY),
    Row("small-grains", "small grains", "Smallest grain for 90% efficiency, µs", _at_most(5)),
    Row("commands", "commands", "Commands (`echo`) a second"),
    Row("round-on-6", "round on 6", "A round of one no-op on each of 6 workers, ms", PROMPT),
    Row("round", "round", "the same on 2 workers", PROMPT),
    Row("round", "round by map", "the same, grainflow opening a new job each time"),
    Row("round", "round by actors", "the same, calling actors directly", systems=("ray", "dask")),
    Row(
        "arrays",
        "arrays",
        "4 MiB arrays out and back on one host, MB/s",
        WIDE,
        ("grainflow", *CLUSTERS, "mpi/arrays", "pool", "hyperqueue"),
    ),
    Row("arrays", "arrays", "the same, with `--insecure`", systems=("grainflow/unencrypted",)),
    Row("start", "start", "Start to first result, s", LIGHT),
    Row("start", "memory", "Idle memory, MB", LIGHT),
    Row("ep", "ep", "NAS EP class W, s"),
    Row("ep", "ep by hand", "the same, over `multiprocessing` split by hand", _at_most(1.03), OURS, 3),
    Row("scale", "64 workers", "CPU time per grain with 64 workers, over that with 6", FLAT, decimals=2),
    Row("scale", "more grains", "with 10 times the grains", FLAT, decimals=2),
    Row("scale", "more jobs", "with 10 jobs at once", SHARED, decimals=2),
    Row("scale", "more clients", "with 10 clients at once", SHARED, decimals=2),
    Row("scale", "more jobs than two", "with 20 jobs at once, over that with 2", FLAT, decimals=2),
]
