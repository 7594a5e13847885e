"""Kill a writer at random moments, and check that no acknowledged commit is lost.

    python -m tools.kill_writer --count 1000

Each trial copies a small index and forks a writer that makes a seeded series of commits, reporting
each through a pipe once it has returned. After SIGKILL the index must verify, must hold the last
acknowledged commit or the one after, and must have no litter after the next write, nor any deleted
value after `compact`. Any backup must hold a commit, and a reader must keep the one that it opened.

With --upgrade, the writer instead brings an index of format 1 up to the current format.
"""

import argparse
import os
import shutil
import signal
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np

import engine
from engine.catalog import merging
from engine.settings import FORMAT_VERSION
from tools.freeze_format import RELEASED
from tools.index_model import Change, Model, back_up, backup_of, committed, litter

COMMITS = 5


# Lowered, so that a few thousand rows reach patches too.
@patch.object(merging, "MAX_EDIT_BYTES", 4000)
def run(folder: Path, start: int, count: int) -> tuple[Counter[str], list[str]]:
    """How the trials with these seeds ended, and a line for each that failed."""
    random, model, original = np.random.default_rng(0), Model(8), folder / "original"
    model.build(random, 1000)(original)
    # So many pending rows that a few small commits turn them into a segment.
    committed(model.add(random, 2030), model.delete(random, 10))(original)
    pace = _warm_up(folder, original, model)
    outcomes: Counter[str] = Counter()
    failures = []
    for seed in range(start, start + count):
        path = Path(shutil.copytree(original, folder / "trial"))
        try:
            outcomes.update(_trial(path, model, seed, pace))
        except Exception as error:
            failures.append(f"seed {seed}: {error!r}")
        shutil.rmtree(path)
        shutil.rmtree(backup_of(path), ignore_errors=True)
    return outcomes, failures


def _warm_up(folder: Path, original: Path, model: Model) -> float:
    """Compile and import what writers need, and return the seconds that a slow commit takes."""
    random, seconds = np.random.default_rng(0), 0.0
    for _ in range(2):
        path, state = Path(shutil.copytree(original, folder / "warm")), model.copy()
        change = committed(state.upsert(random, 30), state.add(random, 30), state.update(random, 500))
        began = time.perf_counter()
        change(path)
        seconds = time.perf_counter() - began
        if not state.describes(path):
            raise RuntimeError("The index is wrong before any writer was killed.")
        shutil.rmtree(path)
    return seconds


def _trial(path: Path, model: Model, seed: int, pace: float) -> list[str]:
    random, states, changes = np.random.default_rng(seed), [model], []
    for _ in range(COMMITS):
        states.append(states[-1].copy())
        changes.append(states[-1].random_change(random))
    # Commits take from under a millisecond to a merge's time, so the delay is drawn on a log scale.
    delay = pace * 10 ** random.uniform(-1.7, 0)
    if random.integers(2):
        back_up(path)
    with engine.open(path) as reader:
        acknowledged = _write_and_kill(path, changes, int(random.integers(COMMITS - 1)), delay)
        model.check(reader)

    _verify(path)
    if backup_of(path).exists():
        _verify(backup_of(path))
        if not any(state.describes(backup_of(path)) for state in states[: acknowledged + 1]):
            raise RuntimeError("the backup holds no commit")
    candidates = range(acknowledged, min(acknowledged + 1, COMMITS) + 1)
    reached = next((number for number in candidates if states[number].describes(path)), None)
    if reached is None:
        raise RuntimeError(f"the index holds neither commit {acknowledged} nor the next")
    outcomes = [
        "finished first"
        if acknowledged == COMMITS
        else "old state"
        if reached == acknowledged
        else "new state"
    ]
    if litter(path):
        outcomes.append("(left litter for the next write)")
    state = states[reached].copy()
    committed(state.delete(random, 1))(path)
    with engine.open(path) as index:
        if litter(path) or len(index) != len(state.rows):
            raise RuntimeError(f"the next write was lost, or left {litter(path)}")
    committed(lambda index: index.compact())(path)
    back_up(path)
    if remains := state.remains(path) | state.remains(backup_of(path)):
        raise RuntimeError(f"{min(remains)} was deleted or replaced, and is still in a file")
    return outcomes


def _verify(path: Path) -> None:
    if not (report := engine.verify(path)).ok:
        raise RuntimeError(report.problems[0])


def run_upgrades(folder: Path, start: int, count: int) -> tuple[Counter[str], list[str]]:
    """As `run`, for writers that compact an index with every kind of file that format 1 has."""
    original, compact = RELEASED / "format1" / "grid-changed", committed(lambda index: index.compact())
    expected, seconds = contents(original), 0.0
    for attempt in range(2):
        path, began = Path(shutil.copytree(original, folder / f"warm{attempt}")), time.perf_counter()
        # The second is timed in a child, as the trials will run.
        _write_and_kill(path, [compact], 1, 0) if attempt else compact(path)
        seconds = time.perf_counter() - began
    outcomes: Counter[str] = Counter()
    failures = []
    for seed in range(start, start + count):
        path = Path(shutil.copytree(original, folder / "trial"))
        try:
            is_done = _write_and_kill(
                path, [compact], 0, seconds * np.random.default_rng(seed).uniform(0, 1.2)
            )
            _verify(path)
            rows, formats = contents(path)
            if rows != expected[0] or formats not in [{FORMAT_VERSION}, *[expected[1]] * (not is_done)]:
                raise RuntimeError(f"the index has other rows, or the formats {formats}")
            outcomes[
                "finished first" if is_done else "old state" if formats == expected[1] else "new state"
            ] += 1
            compact(path)
            if litter(path) or contents(path) != (expected[0], {FORMAT_VERSION}):
                raise RuntimeError("the next compact did not finish the upgrade")
        except Exception as error:
            failures.append(f"seed {seed}: {error!r}")
        shutil.rmtree(path)
    return outcomes, failures


def contents(path: Path) -> tuple[list[object], set[int]]:
    """All that an index with keys holds, and the formats of its catalog and segments."""
    with engine.open(path) as index:
        ids = np.sort(np.concatenate([np.asarray(chunk.ids) for chunk in index.chunks()]))
        rows = [ids.tolist(), index.get(ids).tobytes(), index.keys_of(ids).tolist(), index.attributes(ids)]
        return rows, {index.info.format_version, *(part.entry.format for part in index.snapshot.stored)}


def _write_and_kill(path: Path, changes: list[Change], after: int, delay: float) -> int:
    """Kill a writer `delay` seconds after it acknowledged `after` commits, and count its acknowledgements."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.write(writing, b".")
            for change in changes:
                change(path)
                os.write(writing, b".")
            signal.pause()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        try:
            marks = pipe.read(after + 1)
            time.sleep(delay)
        finally:
            os.kill(child, signal.SIGKILL)
            _, status = os.waitpid(child, 0)
        marks += pipe.read()
    if os.waitstatus_to_exitcode(status) != -signal.SIGKILL:
        raise RuntimeError("the writer failed before it was killed")
    return len(marks) - 1


def main() -> int:
    """Run the trials that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many writers to kill")
    parser.add_argument("--upgrade", action="store_true", help="kill them while they upgrade format 1")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcomes, failures = (run_upgrades if arguments.upgrade else run)(
            Path(folder), arguments.start, arguments.count
        )
    print(*failures, f"{arguments.count} kills, {len(failures)} failures: {dict(outcomes)}", sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
