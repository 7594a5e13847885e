"""Damage an index's files in seeded ways, and check for the right answer or CorruptIndexError.

    python -m tools.mutate_index --count 10000

Each trial copies a small index that has every kind of file, damages one, and then verifies, queries,
salvages, backs up and changes it. Trials run in a forked child, so
that a crash or a hang is seen and survived.
"""

import argparse
import os
import shutil
import signal
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import engine
from engine.catalog import Store, merging
from engine.catalog.folder import CATALOG
from tools.index_model import Model, WrongAnswerError, back_up, backup_of, committed, rows_in

HANG_SECONDS = 60
PAGE = 4096


class Sample(NamedTuple):
    """A sound index, and what it holds."""

    path: Path
    model: Model
    checks: list[Callable[[Any], None]]


def make_sample(path: Path, dimensions: int, tree: str) -> Sample:
    """Two segments, changes and deletions of every kind, pending rows, and older commits to fall back to."""
    random, model = np.random.default_rng(dimensions), Model(dimensions)
    model.build(random, 1500, tree=tree, block_size=512)(path)
    with patch.multiple(merging, MAX_PENDING_ROWS=100, MAX_RECENT_DELETIONS=50):
        committed(model.add(random, 200), model.delete(random, 100))(path)
    with patch.multiple(merging, MAX_EDIT_BYTES=500):
        committed(*(model.update(random, count) for count in (900, 900, 100, 100)))(path)
    for _ in range(3):
        changes = (
            model.add(random, 12),
            model.upsert(random, 3),
            model.delete(random, 4),
            model.update(random, 9),
        )
        committed(*changes)(path)
    return Sample(path, model, list(model.checks()))


def damage(path: Path, random: np.random.Generator) -> str:
    """Harm one file of an index, and say how."""
    victims = sorted(path.iterdir())
    # The catalog is the one file whose format is not ours, so it gets a third of the trials.
    victim = path / CATALOG if random.random() < 0.3 else victims[random.integers(len(victims))]
    data = bytearray(victim.read_bytes())
    place = int(random.integers(len(data)))
    where = random.random()
    if where < 0.4:
        # Headers are few bytes of a page, and matter most. The first two pages of the catalog are its roots.
        page = place // PAGE if where < 0.25 else int(random.integers(2))
        place = min(page * PAGE + int(random.integers(160)), len(data) - 1)
    elif where < 0.5:
        place = max(0, len(data) - 1 - int(random.integers(200)))
    first = place // PAGE * PAGE
    page_length = len(data[first : first + PAGE])
    kinds = ["bit", "bit", "byte", "byte", "run", "zero page", "moved page", "cut", "cut", "whole file"]
    match kind := kinds[random.integers(len(kinds))]:
        case "bit":
            data[place] ^= 1 << int(random.integers(8))
        case "byte":
            data[place] ^= int(random.integers(1, 256))
        case "run":
            data[place : place + 64] = random.bytes(len(data[place : place + 64]))
        case "zero page":
            data[first : first + PAGE] = bytes(page_length)
        case "moved page":
            other = int(random.integers(len(data))) // PAGE * PAGE
            moved = b"" if other == first else data[other : other + PAGE]
            data[first : first + PAGE] = moved.ljust(PAGE, b"\xff")[:page_length]
        case "cut":
            del data[first if random.random() < 0.3 else place :]
        case _:
            replacements = [
                None,
                b"",
                data + random.bytes(100),
                victims[victims.index(victim) - 1].read_bytes(),
            ]
            if (replacement := replacements[random.integers(4)]) is None:
                victim.unlink()
                return f"{victim.name} removed"
            data = bytearray(replacement)
    victim.write_bytes(data)
    return f"{victim.name}: {kind} at {place}"


def examine(path: Path, sample: Sample) -> str:
    """Use a damaged index in every way, and name the outcome. Raises on anything but CorruptIndexError."""
    report = engine.verify(path)
    refusals = len(sample.checks)
    with suppress(engine.CorruptIndexError), engine.open(path) as index:
        for check in sample.checks:
            with suppress(engine.CorruptIndexError):
                check(index)
                refusals -= 1
    if refusals and report.ok:
        raise WrongAnswerError("a query met damage that verify did not report")
    _salvage(path, sample.model)
    with suppress(engine.CorruptIndexError):
        shutil.rmtree(backup_of(path), ignore_errors=True)
        back_up(path)
        with engine.open(backup_of(path), on_damage=_refuse) as copy:
            if rows_in(copy.chunks()) != sample.model.rows:
                _refuse("it holds other rows")
    with suppress(engine.CorruptIndexError):
        victim = min(sample.model.rows)
        committed(lambda index: index.delete([victim]))(path)
        with engine.open(path) as index:
            if len(index) != len(sample.model.rows) - 1:
                raise WrongAnswerError("a later change gave the wrong number of rows")
    if refusals:
        return "CorruptIndexError"
    return "right answers, harmless" if report.ok else "right answers, reported by verify"


def _refuse(fault: str) -> None:
    raise WrongAnswerError(f"a backup succeeded, but {fault}")


def _salvage(path: Path, model: Model) -> None:
    """Rows may be missing only if a loss is reported, and out of date only if the report says so."""
    losses: list[str] = []
    snapshot = Store(path, on_damage=losses.append).snapshot
    saved = rows_in(snapshot.chunks(losses.append))
    if any("spare copy" in loss for loss in losses):
        return
    for id_, row in saved.items():
        true = model.rows.get(id_)
        if true is None or any(
            got != value and not (losses and got is None) for got, value in zip(row, true, strict=True)
        ):
            raise WrongAnswerError(f"salvage gave a wrong row for id {id_}")
    if len(saved) != len(model.rows) and not losses:
        raise WrongAnswerError("salvage lost rows and did not say so")


def run(folder: Path, start: int, count: int) -> tuple[Counter[str], list[str]]:
    """How the trials with these seeds ended, and a line for each that failed."""
    samples = [make_sample(folder / "low", 3, "ctree"), make_sample(folder / "high", 48, "ctree")]
    samples.append(make_sample(folder / "vantage", 24, "vptree"))
    for sample in samples:
        if examine(Path(shutil.copytree(sample.path, folder / "trial")), sample) != "right answers, harmless":
            raise RuntimeError("The index is wrong before any damage was done.")
        shutil.rmtree(folder / "trial")
    results: list[str] = []
    while len(results) < count:
        lines, status = _run_in_child(folder / "trial", samples, range(start + len(results), start + count))
        results += lines
        if status:
            results.append(
                f"seed {start + len(results)}: "
                + ("hang" if status == -signal.SIGALRM else f"crash ({status})")
            )
    failures = [line for line in results if line.startswith("seed")]
    return Counter(line for line in results if not line.startswith("seed")), failures


def _run_in_child(path: Path, samples: list[Sample], seeds: range) -> tuple[list[str], int]:
    """A line for each trial that the child completed, and its exit status."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            for seed in seeds:
                signal.alarm(HANG_SECONDS)
                os.write(writing, f"{_trial(path, samples[seed % len(samples)], seed)}\n".encode())
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading) as pipe:
        lines = pipe.read().splitlines()
    return lines, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _trial(path: Path, sample: Sample, seed: int) -> str:
    shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(sample.path, path)
    harm = damage(path, np.random.default_rng(seed))
    try:
        return examine(path, sample)
    except Exception as error:
        return f"seed {seed}: {harm}: {error!r}"


def main() -> int:
    """Run the trials that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="how many mutations to try")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcomes, failures = run(Path(folder), arguments.start, arguments.count)
    print(*failures, f"{arguments.count} mutations, {len(failures)} failures: {dict(outcomes)}", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
