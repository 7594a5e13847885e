"""Damage is an error or the right answer, verify reports it, and salvage saves the rest."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import engine
from engine.catalog import Store, commits
from engine.catalog.database import Database
from engine.catalog.manifest import Batch
from engine.catalog.snapshot import Snapshot
from tests.systems import posix_only
from tools.index_model import rows_in
from tools.mutate_index import make_sample
from tools.mutate_index import run as mutate


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_sample(tmp_path_factory.mktemp("damage") / "index", 3, "ctree")


@pytest.fixture
def model(original, path):
    shutil.copytree(original.path, path)
    return original.model


def flip(file, place):
    data = bytearray(file.read_bytes())
    data[place] ^= 0x10
    with file.open("r+b") as stream:  # Windows cannot truncate a file that is mapped
        stream.write(data)


def salvage(path):
    losses = []
    chunks = list(Store(path, on_damage=losses.append).snapshot.chunks(losses.append))
    keys = {id_: key for c in chunks for id_, key in zip(c.ids.tolist(), c.keys.to_pylist(), strict=True)}
    return keys, " ".join(losses)


@posix_only
def test_seeded_mutations(tmp_path):
    outcomes, failures = mutate(tmp_path, 0, 60)
    assert failures == []
    assert outcomes["CorruptIndexError"] > 20


@pytest.mark.parametrize("pattern", ["catalog.mdb", "*.segment", "*.table", "*.patch", "*.deleted"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_cut_file_is_named(path, model, pattern, share):
    file = min(path.glob(pattern))
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size) // 2])
    with pytest.raises(engine.CorruptIndexError, match=file.name):
        engine.open(path)
    assert file.name in engine.verify(path).problems[0]


def test_an_older_commit_never_passes_for_the_latest(path, model):
    earlier = (path / "catalog.mdb").read_bytes()
    with engine.open(path, writable=True) as index:
        index.delete([min(model.rows)])
    (path / "catalog.mdb").write_bytes(earlier)
    with pytest.raises(engine.CorruptIndexError, match="was made"):
        engine.open(path)


def test_a_lost_note_is_reported_and_repaired(path, model):
    (path / "catalog.generation").write_bytes(b"rubbish")
    assert "catalog.generation" in engine.verify(path).problems[0]
    assert model.describes(path)
    with engine.open(path, writable=True) as index:
        index.delete([min(model.rows)])
    assert engine.verify(path).ok


def test_salvage_keeps_rows_whose_keys_are_unreadable(path, model):
    flip(min(path.glob("*.table")), 600)
    with pytest.raises(engine.CorruptIndexError, match="table"):
        list(Store(path).snapshot.chunks())
    keys, losses = salvage(path)
    lost = sum(key is None for key in keys.values())
    assert keys.keys() == model.rows.keys()
    assert 0 < lost < 30
    assert f"of {lost} rows" in losses
    assert all(key in (None, model.rows[id_].key) for id_, key in keys.items())


@pytest.mark.parametrize("is_missing", [False, True])
def test_salvage_never_revives_a_value_that_a_damaged_patch_replaced(path, model, is_missing):
    file, losses = min(path.glob("*.patch")), []
    file.unlink() if is_missing else flip(file, 3)
    saved = rows_in(Store(path, on_damage=losses.append).snapshot.chunks(losses.append))
    assert file.name in losses[0] and saved.keys() == model.rows.keys() and saved != model.rows
    assert all(row.key == model.rows[id_].key for id_, row in saved.items())
    assert all(
        got in (None, value)
        for id_, row in saved.items()
        for got, value in zip(row, model.rows[id_], strict=True)
    )


def test_salvage_goes_on_without_a_segment(path, model):
    file = max(path.glob("*.segment"))
    file.unlink()
    keys, losses = salvage(path)
    assert len(model.rows) - 200 <= len(keys) < len(model.rows)
    assert file.name in losses


@pytest.mark.parametrize("is_damaged", [True, False])
def test_a_handle_for_salvage_answers_no_query(path, model, is_damaged):
    if is_damaged:
        max(path.glob("*.segment")).unlink()
    row, id_ = [0.0, 0.0, 0.0], min(model.rows)
    with engine.open(path, on_damage=lambda loss: None) as index:
        for query in (
            lambda: index.search(row),
            lambda: index.search_radius(row, 1),
            lambda: index.count_radius(row, 1),
            lambda: index.nearest(row),
            lambda: index.explain(row),
            lambda: index.knn_graph(1),
            lambda: index.knn_graph_chunks(1),
            lambda: index.join(1),
            lambda: engine.build(path.with_name("sound"), [row]).join(1, index),
            lambda: index.get([id_]),
            lambda: index.attributes([id_]),
            lambda: index.keys_of([id_]),
            lambda: index.ids_of([model.rows[id_].key]),
        ):
            with pytest.raises(engine.InvalidInputError, match="answers no query"):
                query()
        assert (sum(len(chunk.ids) for chunk in index.chunks()) < len(model.rows)) == is_damaged


def test_salvage_never_revives_rows_from_a_damaged_file_of_deletions(path, model):
    flip(min(path.glob("*.deleted")), 3)
    keys, losses = salvage(path)
    assert keys.keys() < model.rows.keys()
    assert "may have been deleted" in losses


def test_salvage_falls_back_on_the_spare_catalog(path, model):
    (path / "catalog.mdb").write_bytes(bytes(8192))
    keys, losses = salvage(path)
    assert len(keys) == 1600
    assert "spare copy" in losses


def test_a_damaged_index_can_be_overwritten(path, model):
    (path / "catalog.mdb").write_bytes(b"")
    with pytest.raises(FileExistsError):
        engine.build(path, np.eye(3))
    assert len(engine.build(path, np.eye(3), overwrite=True)) == 3
    assert engine.verify(path).ok
    assert len(list(path.glob("0*"))) == 1


def forge(path, change):
    """Commit a state with good checksums that no sound writer would make."""
    commit = commits.read_commit(path)
    old = commit.snapshot
    fields = {
        "definition": old.definition,
        "stored": old.stored,
        "pending": old.pending,
        "next_id": old.next_id,
    }
    forged = Snapshot(path, generation=old.generation + 1, **fields | change(old))
    commits.rewrite_catalog(Database.of(path), forged, commit.manifest.next_file)


def with_entry(snapshot, **fields):
    first, *rest = snapshot.stored
    return {"stored": (replace(first, entry=first.entry._replace(**fields)), *rest)}


def with_pending_copy(snapshot, id_, like):
    columns = snapshot.columns(np.array([like])).serialize().to_pybytes()
    return {"pending": snapshot.pending.extended(Batch(np.array([id_]), snapshot.get([like]), columns))}


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda s, live: {"next_id": 5}, "give out again"),
        (lambda s, live: with_entry(s, rows=1499), "the catalog says"),
        (lambda s, live: with_entry(s, deleted=1), "the catalog says"),
        (lambda s, live: with_entry(s, table=s.stored[1].entry.table), "same rows"),
        (lambda s, live: with_entry(s, patches=s.stored[1].entry.patches), "do not fit"),
        (lambda s, live: with_entry(s, table=None), "has no keys"),
        (lambda s, live: with_pending_copy(s, live, live), "also live"),
        (lambda s, live: with_pending_copy(s, 1, live), "occurs twice"),
    ],
)
def test_verify_compares_the_catalog_with_the_files(path, model, change, problem):
    stored = Store(path).snapshot.stored[0]
    live = next(id_ for id_ in model.rows if stored.holds(np.array([id_]))[0])
    forge(path, lambda snapshot: change(snapshot, live))
    assert problem in " ".join(engine.verify(path).problems)
