"""Rerun both papers' experiments, and write their tables and plots into docs/papers.md."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from threadpoolctl import threadpool_limits

from tools.papers.experiments import EXPERIMENTS, SIDES, Cache
from tools.papers.report import publish
from tools.papers.vpti_experiments import Case as TimedCase


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.papers", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(EXPERIMENTS)}; default: all")
    parser.add_argument("--side", choices=SIDES, help="measure only this side")
    parser.add_argument("--fresh", action="store_true", help="first forget what these experiments measured")
    parser.add_argument("--retime", action="store_true", help="time SC-VPTI's again, keeping the tuning")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/nearpage-papers")
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[2] / "docs/papers.md")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(EXPERIMENTS):
        parser.error(f"no experiment is named {min(unknown)}: choose from {', '.join(EXPERIMENTS)}")

    cache, sides = Cache(options.cache), [options.side] if options.side else SIDES
    parts = {
        name: [(side, case) for sweep in EXPERIMENTS[name] for case in sweep.cases for side in sides]
        for name in options.names or EXPERIMENTS
    }
    if options.fresh:
        for path in {cache.path(*part) for experiment in parts.values() for part in experiment}:
            path.unlink(missing_ok=True)
    for name, experiment in parts.items():
        for side, case in experiment:
            if not cache.path(side, case).exists() or (options.retime and isinstance(case, TimedCase)):
                start = time.perf_counter()
                with threadpool_limits(1):
                    cache.measure(side, case)
                print(f"{case.name}, {side}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
        publish(name, [(sweep, cache.records(sweep)) for sweep in EXPERIMENTS[name]], options.page)


if __name__ == "__main__":
    try:
        main()
    except FileNotFoundError as error:
        sys.exit(str(error))
