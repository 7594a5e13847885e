"""Every operation, in any order, agrees with a dictionary and a brute force."""

import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import engine
from engine.catalog import commits
from tools.index_model import Model, Row, backup_of, litter

seeds = st.integers(0, 1 << 16).map(np.random.default_rng)
counts = st.sampled_from([1, 2, 5, 12, 40])


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.path = Path(tempfile.mkdtemp()) / "index"
        self.model = Model(3)
        self.model.build(np.random.default_rng(0), 60, block_size=512)(self.path)
        self.index = engine.open(self.path, writable=True)
        self.reader, self.seen = engine.open(self.path), self.model.copy()
        self.transactions = []

    def teardown(self):
        while self.transactions:
            self.commit()
        assert engine.verify(self.path).problems == []
        self.reader.close()
        if sys.platform == "win32":
            # What the reader held goes with the next change.
            self.index.delete([])
        assert litter(self.path) == []
        assert self.model.describes(self.path)
        self.index.close()
        shutil.rmtree(self.path.parent)

    @rule(random=seeds, count=counts)
    def add(self, random, count):
        first = self.model.next_id
        assert self.model.add(random, count)(self.index).tolist() == list(range(first, first + count))

    @rule(random=seeds, count=counts)
    def upsert_by_key(self, random, count):
        self.model.upsert(random, count)(self.index)

    @rule(id_=st.integers(0, 200), year=st.integers(2000, 2030))
    def upsert_by_id(self, id_, year):
        row = Row((year - 2000.0, 0.0, 1.0), f"named-{id_}", year)
        self.index.upsert([row.vector], ids=[id_], keys=[row.key], attributes={"year": [year]})
        self.model.rows[id_] = row._replace(note=self.model.rows.get(id_, row).note)
        self.model.next_id = max(self.model.next_id, id_ + 1)

    @rule(random=seeds, count=counts)
    def update(self, random, count):
        assert self.model.update(random, count)(self.index) == min(count, len(self.model.rows))

    @rule(random=seeds)
    def update_where(self, random):
        self.model.update_where(random)(self.index)

    @rule(count=counts)
    def update_to_a_wrong_type(self, count):
        ids = list(self.model.rows)[:count]
        with pytest.raises(engine.InvalidInputError, match="is stored as"):
            self.index.update(ids, attributes=[{"fresh": 1}] * (len(ids) - 1) + [{"year": 0.5}])

    @rule(by_reader=st.booleans())
    def back_up(self, by_reader):
        (self.reader if by_reader else self.index).backup(backup_of(self.path))
        committed = self.transactions[0][1] if self.transactions else self.model
        assert (self.seen if by_reader else committed).describes(backup_of(self.path))

    @rule(random=seeds, count=counts)
    def delete_by_id(self, random, count):
        before = len(self.model.rows)
        assert self.model.delete(random, count)(self.index) == before - len(self.model.rows)

    @rule(year=st.integers(2000, 2030), by_key=st.booleans(), span=st.sampled_from([1, 10]))
    def delete_years(self, year, by_key, span):
        doomed = {id_: row.key for id_, row in self.model.rows.items() if year <= row.year < year + span}
        if len(doomed) < len(self.model.rows):
            where = f"year >= {year} and year < {year + span}"
            how = {"keys": [*doomed.values(), "unknown"]} if by_key else {"where": where}
            assert self.index.delete(**how) == len(doomed)
            self.model.rows = {id_: row for id_, row in self.model.rows.items() if id_ not in doomed}

    @rule(count=counts)
    def add_a_taken_key(self, count):
        keys = [*(f"fresh-{number}" for number in range(count)), next(iter(self.model.rows.values())).key]
        with pytest.raises(engine.InvalidInputError, match="belongs to"):
            self.index.add(np.zeros((len(keys), 3)), keys=keys)

    @rule()
    def compact(self):
        self.index.compact()
        if not self.transactions and sys.platform != "win32":
            assert self.model.remains(self.path) == set()

    @rule()
    def begin(self):
        stack = ExitStack()
        stack.enter_context(self.index.transaction())
        self.transactions.append((stack, self.model.copy()))

    @precondition(lambda self: self.transactions)
    @rule()
    def commit(self):
        self.transactions.pop()[0].close()

    @precondition(lambda self: self.transactions)
    @rule()
    def roll_back(self):
        stack, self.model = self.transactions.pop()
        with pytest.raises(KeyboardInterrupt), stack:
            raise KeyboardInterrupt

    @precondition(lambda self: not self.transactions)
    @rule()
    def reopen(self):
        self.index.close()
        self.index = engine.open(self.path, writable=True)

    @precondition(lambda self: not self.transactions)
    @rule(random=seeds, count=counts, overwrite=st.booleans())
    def write_elsewhere(self, random, count, overwrite):
        if overwrite:
            self.model.build(random, count)(self.path)
        else:
            with engine.open(self.path, writable=True) as other:
                self.model.add(random, count)(other)
                self.model.update(random, count)(other)
        self.add(random, 1)

    @rule()
    def refresh_reader(self):
        self.seen.check(self.reader)
        self.reader.refresh()
        self.seen = (self.transactions[0][1] if self.transactions else self.model).copy()
        self.seen.check(self.reader)

    @invariant()
    def agrees(self):
        self.model.check(self.index)


def test_any_series_of_operations(tiny_limits, monkeypatch):
    monkeypatch.setattr(commits, "MAX_CHANGES", 6)
    run_state_machine_as_test(
        Machine,
        settings=settings(
            max_examples=15,
            stateful_step_count=30,
            derandomize=True,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
