"""Checks and measures all that needs a real GPU, offline, in under fifteen minutes.

It runs from a source tree with nothing installed or built. `docs/gpu.md` explains the report.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from benchmarks.gpu.plan import DRY_RUN, FULL, PART_NAMES, phases
from benchmarks.gpu.processes import run_phases
from benchmarks.gpu.summary import summarize


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes, on the CPU")
    parser.add_argument("--parts", nargs="+", choices=PART_NAMES, default=PART_NAMES)
    parser.add_argument("--seconds", type=float, help=f"time limit (default: {FULL.seconds})")
    arguments = parser.parse_args()
    scale = DRY_RUN if arguments.dry_run else FULL
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        outcomes = run_phases(
            phases(scale, arguments.parts), scale, Path(folder), arguments.seconds or scale.seconds
        )
    print(summarize(outcomes))
    return int(any(outcome.error for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
