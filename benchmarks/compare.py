"""Measures grainflow beside Ray, Dask, Parsl, MPI, multiprocessing and HyperQueue, and writes docs/performance.md.

uv run --group peers python benchmarks/compare.py                                # everything
uv run --group peers python benchmarks/compare.py round --systems grainflow     # one cell; the others are kept

Every system runs in a network namespace that has only loopback (sealed.py), and not at all where none can be made.
That needs Linux, `unshare`, and root or user namespaces. The README's table is written too.
"""

import argparse
import sys

from comparison import page
from comparison.cases import CASES
from comparison.figures import Figures
from comparison.measuring import RAW, ROOT, measure
from comparison.rows import COLUMNS, ROWS

PAGE = ROOT / "docs" / "performance.md"
README = ROOT / "README.md"
PASSES = 3


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of: {', '.join(CASES)} (default: all)")
    parser.add_argument("--systems", nargs="+", choices=COLUMNS, default=list(COLUMNS), help="(default: all)")
    parser.add_argument("--passes", type=int, default=PASSES, help="each starts fresh clusters (default: %(default)s)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--no-write", action="store_true", help="print the rows, and change no file")
    mode.add_argument("--quick", action="store_true", help="the same in one pass, with one chunk size and no defaults")
    mode.add_argument("--render", action="store_true", help="measure nothing: write the page from the kept figures")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    if options.passes < 1:
        parser.error("--passes must be at least 1")
    options.cases = options.cases or list(CASES)
    return options


def write(figures):
    figures.save(RAW)
    PAGE.write_text(page.rewritten(PAGE.read_text(), figures))
    README.write_text(page.rewritten(README.read_text(), figures, page.headlines))
    try:
        from comparison import plots
    except ModuleNotFoundError as error:
        sys.exit(f"The plots need {error.name}: run this again with `uv run --group plots` and --render.")
    plots.comparison(figures, PAGE.parent / "images" / "comparison.png")
    plots.chunk_sizes(figures, PAGE.parent / "images" / "chunk-sizes.png")


def main():
    options, figures, failures = parse(), Figures.load(RAW), 0
    if not options.render:
        fresh, failures = measure(options.cases, options.systems, 1 if options.quick else options.passes, options.quick)
        if not fresh.values:
            sys.exit("Nothing was measured.")
        figures = figures.updated(fresh)
    print(page.table(figures, [row for row in ROWS if row.case in options.cases]))
    if not (options.no_write or options.quick):
        write(figures)
    if failures:
        sys.exit(f"{failures} of the visits failed; their output is above.")


if __name__ == "__main__":
    main()
