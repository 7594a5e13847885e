"""Run nearpage beside its peers, and rewrite the tables and plots of docs/benchmarks.md."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import engine
from tools import datasets
from tools.benchmark import machine, report
from tools.benchmark.results import Results
from tools.benchmark.run import Run
from tools.benchmark.sections import LARGE, SECTIONS

PAGE = Path(__file__).parents[2] / "docs/benchmarks.md"


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}")
    names = [*datasets.MAKERS, "noise", "generated", "mixture"]
    parser.add_argument("--only", nargs="+", default=[], choices=names, help="only cases on these data sets")
    parser.add_argument("--without", nargs="+", default=[], choices=names, help="no cases on these data sets")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], help="default: 1 2")
    parser.add_argument("--small", action="store_true", help=f"leave out {', '.join(LARGE)}")
    parser.add_argument("--quick", action="store_true", help="small subsets, and a scratch copy of the page")
    parser.add_argument("--report", action="store_true", help="only rewrite the page from the kept results")
    arguments = parser.parse_args(words)
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    return arguments


def _measure(run: Run, sections: list[str]) -> None:
    engine.warmup()
    description = machine.description()
    print(description, flush=True)
    for name in sections:
        print(f"\n== {name}", flush=True)
        start = time.perf_counter()
        if name in LARGE:
            run.forget()
        with run.results.section(name, description, whole=not run.only), run.case(name):
            SECTIONS[name](run)
        print(f"== {name} took {time.perf_counter() - start:.0f} s", flush=True)


def main(words: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a case failed or gave a wrong answer. A missed target is only reported."""
    arguments = _arguments(words)
    cache = datasets.folder() / ("benchmark-quick" if arguments.quick else "benchmark")
    results = Results(cache / "results")
    page = cache / PAGE.name if arguments.quick else PAGE
    sections = [name for name in arguments.sections or SECTIONS if not (arguments.small and name in LARGE)]
    try:
        if not arguments.report:
            # Beside the cache, because the system's temporary folder may be memory rather than a disk.
            with tempfile.TemporaryDirectory(prefix="scratch-", dir=cache) as scratch:
                only, threads = tuple(arguments.only), tuple(sorted(arguments.threads))
                run = Run(
                    cache, Path(scratch), results, arguments.quick, only, threads, tuple(arguments.without)
                )
                _measure(run, sections)
                run.forget()
    finally:
        print("\n" + report.publish(results, PAGE.read_text(encoding="utf-8"), page))
        print(f"\nWrote {page}")
    return 1 if results.failures else 0
