"""Passes over the systems. The first sweeps each peer's chunk sizes, and the later ones repeat the best."""

import datetime
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import sealed

from .cases import CASES
from .figures import Figures
from .systems import SYSTEMS, family
from .visit import DONE, FIGURES

ROOT = Path(__file__).resolve().parents[2]
RAW = Path(__file__).with_name("figures.json")
VISIT_LIMIT_S = 300
PACKAGES = {
    "ray": ["ray"],
    "dask": ["distributed"],
    "parsl": ["parsl"],
    "mpi": ["mpi4py", "mpich"],
    "hyperqueue": ["hyperqueue"],
}


class VisitFailed(Exception):
    pass


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores ({model[1] if model else platform.machine()}), Python {platform.python_version()}"


def versions(system):
    try:
        return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES.get(system, ()))
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f"{error.name} is not installed: use `uv run --group peers`, or leave it out with --systems")


def chunks_to_try(case, system, number, so_far, is_quick=False):
    """In pass `number`, counted from 0. None is the default, which can take a hundred times as long as the best."""
    if family(system) == "grainflow" or not case.chunks:
        return [None]
    own_chunks = SYSTEMS[system].starts_a_process_per_task and case.process_chunks
    if is_quick:
        return [own_chunks[1] if own_chunks else case.chunks[len(case.chunks) // 2]]
    chunks_by_itself = SYSTEMS[system].chunks_by_itself  # otherwise its default is a chunk of 1
    if not (ranked := so_far.ranked(case.figure, system, case.more_is_better)):
        return (
            list(own_chunks)
            if own_chunks
            else [*(chunk for chunk in case.chunks if chunk != 1 or chunks_by_itself), None]
        )
    chunks = [leader.chunk for leader in ranked[: 2 if number == 1 else 1]]
    return [*chunks, None] if chunks_by_itself and None not in chunks else chunks


def visits(cases, families, number):
    """Each is a system, its number of workers and its cases. The order of the systems turns from pass to pass."""
    clusters = {}
    for name, case in CASES.items():
        if name in cases and number < case.most_passes:
            cases_by_system = clusters.setdefault((case.workers, case.is_alone and name), {})
            for system in case.systems:
                if family(system) in families:
                    cases_by_system.setdefault(system, []).append(name)
    for (workers, _), cases_by_system in clusters.items():
        systems = [system for system in SYSTEMS if system in cases_by_system]
        for place in range(len(systems)):
            system = systems[(place + number) % len(systems)]
            yield system, workers, cases_by_system[system]


def visit(system, workers, plan):
    """Each trial's chunk size and figures."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / part) for part in ("benchmarks", "examples"))}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an ordinary installation has its bytecode
    command = sealed.wrap([sys.executable, "-m", "comparison.visit", json.dumps([system, workers, plan])])
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=VISIT_LIMIT_S
        )
    except subprocess.TimeoutExpired:
        raise VisitFailed(f"it took more than {VISIT_LIMIT_S} s") from None
    if DONE not in done.stdout:
        raise VisitFailed(done.stderr[-3000:])
    return [json.loads(line.removeprefix(FIGURES)) for line in done.stdout.splitlines() if line.startswith(FIGURES)]


def measure(cases, families, passes, is_quick):
    """The figures, and how many visits failed. A failure leaves its cells to the other passes."""
    figures, failures = Figures(machine(), {name: versions(name) for name in families}), 0
    for number in range(passes):
        for system, workers, names in visits(cases, families, number):
            plan = {name: chunks_to_try(CASES[name], system, number, figures, is_quick) for name in names}
            print(f"pass {number + 1} of {passes}, {system}: {' '.join(names)}", end="", file=sys.stderr, flush=True)
            began_s = time.monotonic()
            try:
                if "start" in plan and number == 0:
                    visit(system, workers, {})  # writes the bytecode, and fills the page cache
                for chunk, values in visit(system, workers, plan):
                    figures.add(system, chunk, values)
            except VisitFailed as error:
                failures += 1
                print(f" FAILED\n{error}", file=sys.stderr)
            else:
                figures.dates[family(system)] = str(datetime.date.today())
                print(f" ({time.monotonic() - began_s:.0f} s)", file=sys.stderr)
    return figures, failures
