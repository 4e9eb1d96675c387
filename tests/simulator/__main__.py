"""Play seeds with faults, as in `python -m simulator 0 999`."""

import argparse
import logging
import sys
import traceback

from simulator.draws import run_with_faults

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("last", type=int)
parser.add_argument(
    "--digests", action="store_true", help="print a digest of the frames that the broker sends, to check a refactoring"
)
options = parser.parse_args()

logging.disable()
seeds = range(options.first, options.last + 1)
failed = []
for seed in seeds:
    try:
        world = run_with_faults(seed)
    except Exception:
        failed.append(seed)
        print(f"seed {seed}:", traceback.format_exc(-3))
    else:
        if options.digests:
            print(f"{seed} {world.sent_crc:08x}")
print(f"{len(seeds) - len(failed):,} of {len(seeds):,} seeds are clean", *failed)
sys.exit(bool(failed))
