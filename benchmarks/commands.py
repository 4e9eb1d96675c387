"""1,000 trivial commands on 2 workers: `grainflow run` beside GNU parallel, start-up included.

The two take turns, and each run's output is checked. It needs `parallel`, and runs in the seal.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import common
import sealed

COUNT, WORKERS, TURNS = 1000, 2, 5
ITEMS = [str(number) for number in range(COUNT)]
PROGRAMS = {
    "grainflow": [sys.executable, "-m", "grainflow", "run", "--device", "cpu", "--jobs", str(WORKERS)],
    "GNU parallel": ["parallel", "--will-cite", "--jobs", str(WORKERS)],
}


def seconds(command, items, folder):
    began_s = time.perf_counter()
    done = subprocess.run(command, input="\n".join(items), cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    took_s = time.perf_counter() - began_s
    assert sorted(done.stdout.split()) == sorted(items)
    return took_s


def compare(case, template):
    taken = {name: [] for name in PROGRAMS}
    with tempfile.TemporaryDirectory() as folder:
        for program in PROGRAMS.values():
            seconds([*program, template], ITEMS[:1], folder)  # compiles bytecode, and fills parallel's caches
        for _ in range(TURNS):
            for name, program in PROGRAMS.items():
                taken[name].append(seconds([*program, template], ITEMS, folder))
    ratios = sorted(theirs / ours for ours, theirs in zip(*taken.values(), strict=True))
    times = ", ".join(f"{name} {statistics.median(each):.2f} s" for name, each in taken.items())
    figure = f"{statistics.median(ratios):.1f} times as fast ({ratios[0]:.1f} to {ratios[-1]:.1f}): {times}"
    common.report(f"{COUNT:,} of {case}", figure, "2 times", statistics.median(ratios) >= 2)


def plain():
    compare("`echo {}`", "echo {}")


def shell():
    compare("`true && echo {}`, which needs a shell", "true && echo {}")


if __name__ == "__main__":
    if shutil.which("parallel") is None:
        sys.exit("GNU parallel is not installed.")
    sealed.enter()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    common.main(__doc__, plain, shell)
