import datetime
import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import engine
from engine.attributes import nested, ordering, table, writer
from engine.catalog import Store, merging
from engine.pager.counter import CACHE_MISSES, OTHER_PAGES

MOMENT = datetime.datetime(2020, 1, 2, 3, 4, 5, 6)
COLUMNS = {
    "flag": pa.array([True, None, False]),
    "small": pa.array([-128, None, 127], pa.int8()),
    "huge": pa.array([2**64 - 1, 0, None], pa.uint64()),
    "real": pa.array([float("inf"), None, 0.1], pa.float32()),
    "text": pa.array(["", None, "007 ü\0" * 200]),
    "blob": pa.array([b"\xff", b"", None]),
    "code": pa.array([b"abc", None, b"\0\0\0"], pa.binary(3)),
    "price": pa.array([Decimal("1.10"), None, Decimal("-2.25")]),
    "day": pa.array([MOMENT.date(), None, datetime.date(1, 1, 1)]),
    "moment": pa.array([MOMENT, MOMENT, None], pa.timestamp("us", "UTC")),
    "tags": pa.array([["a", "b"], None, []]),
    "place": pa.array([{"x": 1, "name": "a"}, None, {"x": None, "name": "b"}]),
    "nothing": pa.nulls(3),
    "no tags": pa.array([[], [None], None]),
    "no lists": pa.nulls(3, pa.list_(pa.struct({"x": pa.string()}))),
    "grid": pa.array([[[True], None, [], [None, False]], [], [[False] * 9]]),
    "visits": pa.array([[{"at": MOMENT, "by": ["", None]}, None], None, [{"at": None, "by": None}] * 2]),
    "counts": pa.array([{"a": 1, "b": None}, None, {}], pa.map_(pa.string(), pa.int8())),
    "no counts": pa.array([None, {"a": [None] * 3}, {"b": []}], pa.map_(pa.string(), pa.list_(pa.null()))),
    "uuid": pa.array([b"0123456789abcdef", None, bytes(16)], pa.uuid()),
    "documents": pa.ListArray.from_arrays([0, 2, 2, 3], pa.array(["{}", None, "1"], pa.json_())),
}


@pytest.mark.parametrize("ids", [[0, 1, 2], [5, 6, 7], [2**53 + 1, 0, 7]])
def test_every_type_comes_back_from_segments_and_pending_rows(tmp_path, ids):
    attributes = pa.concat_tables([pa.table(COLUMNS)] * 2).combine_chunks()
    engine.build(tmp_path, np.eye(3), ids=ids, keys=["", "é", "007"], attributes=attributes.slice(3))
    with engine.open(tmp_path, writable=True) as index:
        new = index.add(np.eye(3), keys=["a", "b", "c"], attributes=attributes.slice(3)).tolist()
    with engine.open(tmp_path, writable=True) as index:
        for _ in range(2):
            assert index.attributes(ids + new).equals(attributes)
            assert index.attributes(new[::-1] + ids[:1]).equals(attributes.take([5, 4, 3, 0]))
            assert index.attributes([]).schema == attributes.schema
            assert index.ids_of(["007", "", "c"]).tolist() == [ids[2], ids[0], new[2]]
            assert index.search([1, 0, 0], k=3, where="'a' in tags and place.x = 1").ids[0, 2] == -1
            index.compact()
    assert engine.verify(tmp_path).problems == []


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        ([1], [2.0], 2),
        ([1.5], [2], 2.0),
        (np.ones(1, np.float32), [0.5], 0.5),
        (["a"], pa.array(["b"]).dictionary_encode(), "b"),
        (["a"], [None], None),
        ([["a"]], [[]], []),
        ([[1]], [[2.0, None]], [2, None]),
        ([[1]], pa.array([[2]], pa.list_view(pa.int8())), [2]),
        ([["a"]], pl.Series([["b"]], dtype=pl.List(pl.Categorical)), ["b"]),
        ([{"a": 0.5, "b": "x"}], [{"b": None, "a": 2}], {"a": 2.0, "b": None}),
        ([{"a": 1, "b": "x"}], [{"b": "y"}], {"a": None, "b": "y"}),
        ([{"a": 1}], [{"a": 1, "b": 2}], ValueError),
        ([{"a": 1}], [{"a": "007"}], ValueError),
        ([[1]], [[2.5]], ValueError),
        (
            pa.array([{"a": [1]}], pa.map_(pa.string(), pa.list_(pa.int8()))),
            pa.array([{"b": [2], "c": [3]}], pa.map_(pa.large_string(), pa.list_view(pa.int64()))),
            [("b", [2]), ("c", [3])],
        ),
        ([1], [2.5], ValueError),
        ([1], ["007"], ValueError),
        (["a"], [7], ValueError),
        ([True], [2], ValueError),
        (np.ones(1, np.int8), [300], ValueError),
        (np.ones(1, np.float32), [0.1], ValueError),
        ([MOMENT.date()], [MOMENT], ValueError),
    ],
)
def test_new_values_take_the_columns_type_only_if_nothing_is_lost(tmp_path, stored, given, expected):
    engine.build(tmp_path, [[0.0]], attributes={"value": stored})
    with engine.open(tmp_path, writable=True) as index:
        if expected is ValueError:
            with pytest.raises(engine.InvalidInputError, match="'value' is stored as"):
                index.add([[1.0]], attributes={"value": given})
        else:
            index.add([[1.0]], attributes={"value": given})
            assert index.attributes([1])["value"].to_pylist() == [expected]


def test_nested_values_have_the_documented_bytes():
    encoded = nested.encode(pa.array([[7, None], None, []], pa.list_(pa.int16())))
    assert [value.hex(" ", -4) for value in encoded.to_pylist()] == ["02000000 01000700", "", "00000000"]


def test_a_part_of_a_type_that_held_only_nulls_takes_its_type_later(tmp_path):
    rows = [{"tags": [], "place": {"x": x, "name": None}} for x in (1, 2)]
    rows.append({"tags": ["a"], "place": {"x": 3, "name": "east"}})
    engine.build(tmp_path, [[0.0]], attributes=pa.Table.from_pylist(rows[:1]))
    with engine.open(tmp_path, writable=True) as index:
        for row in rows[1:]:
            index.add([[1.0]], attributes=pa.Table.from_pylist([row]))
        for _ in range(2):
            assert index.attributes([0, 1, 2]).to_pylist() == rows
            assert index.search([0], k=3, where="place.x < 3 and len(tags) = 0").ids.tolist() == [[0, 1, -1]]
            index.compact()
    assert engine.verify(tmp_path).problems == []


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(pd.period_range("2020-01", periods=1, freq="M")),
        pd.cut(pd.Series([1]), [0, 5]),
        pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])]),
        pa.array([[(1, 2, 3)]], pa.list_(pa.month_day_nano_interval())),
        [{}],
    ],
)
def test_types_that_another_process_could_not_read_or_export_are_refused(tmp_path, values):
    with pytest.raises(engine.InvalidInputError, match=r"'value' is .* cannot be stored"):
        engine.build(tmp_path, [[0.0]], attributes={"value": values})


@pytest.mark.parametrize("attributes", [{"key": [1]}, {"Year": [1], "year": [2]}])
def test_names_that_would_be_ambiguous_are_refused(tmp_path, attributes):
    with pytest.raises(engine.InvalidInputError, match="Rename"):
        engine.build(tmp_path, [[0.0]], keys=["a"], attributes=attributes)


def test_keys_whose_hashes_collide_are_told_apart(tmp_path, monkeypatch):
    for module in (table, writer):
        monkeypatch.setattr(
            module, "hash_keys", lambda keys: np.array([len(k) for k in keys.to_pylist()], np.int64)
        )
    keys = [str(number) for number in range(45)]
    with engine.build(tmp_path, np.zeros((45, 1)), keys=keys, block_size=512) as index:
        assert index.ids_of(keys).tolist() == list(range(45))
        with pytest.raises(engine.InvalidInputError, match="'77'"):
            index.ids_of(["77"])
    with pytest.raises(engine.InvalidInputError, match="'12'"):
        engine.build(tmp_path, np.zeros((46, 1)), keys=[*keys, "12"], overwrite=True)


def test_details_counts_the_blocks_that_it_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "MAX_PENDING_ROWS", 10)
    ids = np.random.default_rng(0).permutation(3000) * 2

    def labels(ids):
        return {
            "ids": ids,
            "keys": [f"key {i}" for i in ids],
            "attributes": {"note": ["x" * (i % 700) for i in ids]},
        }

    engine.build(tmp_path, np.zeros((2700, 1)), block_size=512, **labels(ids[:2700]))
    with engine.open(tmp_path, writable=True) as index:
        index.add(np.zeros((295, 1)), **labels(ids[2700:2995]))
        index.add(np.zeros((5, 1)), **labels(ids[2995:]))
    snapshot = Store(tmp_path).snapshot

    def touched():
        """The blocks whose checksums were tested since the last call, which no reader can skip."""
        files = [*snapshot.column_pages, *(part.segment.pages for part in snapshot.stored)]
        count = sum(int(np.bitwise_count(pages._checked.view(np.uint64)).sum()) for pages in files)
        for pages in files:
            pages.forget()
        return count

    queries = [ids[:10], ids[:0], ids[2690:2710], ids[-3:], ids[5:6]]
    alone = []
    touched()
    for query in queries:
        places = snapshot.places_of(query)
        touched()
        alone.append(snapshot.details(query, np.array([0, len(query)]), places).counters[0, OTHER_PAGES])
        assert touched() == alone[-1] <= snapshot.details_pages(len(query)) <= 12 * len(query)
    flat = np.concatenate(queries)
    places = snapshot.places_of(flat)
    touched()
    details = snapshot.details(flat, np.cumsum([0, *map(len, queries)]), places)
    assert details.counters[:, OTHER_PAGES].tolist() == alone
    assert details.counters[:, CACHE_MISSES].sum() == touched()
    assert details().to_pydict() == {"key": labels(flat)["keys"], **labels(flat)["attributes"]}
    assert touched() == 0
    for selection in ({"where": "note = ''"}, {"where": "note <> ''"}, {"allow": ids[:2995:7]}):
        reads = snapshot.select(**selection).take_reads()
        assert reads.pages >= reads.misses == touched() > 0


@pytest.mark.parametrize("sketches", [True, False])
@pytest.mark.parametrize("most_bytes", [1 << 28, 3000])
def test_a_table_lies_in_tree_order_whatever_the_memory(tmp_path, monkeypatch, sketches, most_bytes):
    monkeypatch.setattr(ordering, "_MOST_SHARE_BYTES", most_bytes)
    random = np.random.default_rng(0)
    ids = random.choice(2**62, 1500, replace=False)
    labels = {"ids": ids, "keys": list(map(str, ids)), "attributes": {"tags": [[i] * (i % 40) for i in ids]}}
    index = engine.build(tmp_path, random.normal(size=(1500, 3)), sketches=sketches, block_size=512, **labels)
    (part,) = index.snapshot.parts
    positions = np.arange(part.positions)
    stored = part.columns.tables[0].fetch(positions, ["key", "tags"]).batch(slice(None)).to_pylist()
    padding = {"key": None, "tags": None}
    in_tree = part.ids_at(positions).tolist()
    assert stored == [{"key": str(i), "tags": [i] * (i % 40)} if i >= 0 else padding for i in in_tree]
    assert sketches or -1 in in_tree
    assert sum(index.snapshot.select("tags is null or len(tags) = 0").counts) == (ids % 40 == 0).sum()


def test_columns_outlive_the_index_and_pickle_without_other_rows(tmp_path):
    path = tmp_path / "index"
    engine.build(
        path, np.arange(300.0)[:, None], attributes={"note": [f"note {n}" for n in range(300)]}
    ).close()
    with engine.open(path, writable=True) as index:
        index.add([[0.4], [1000.0]], attributes={"note": ["near", "not a hit"]})
        results = [index.search([[0.0], [299.0]], k=3, max_distance=1.0) for _ in range(2)]
    for file in path.iterdir():
        with open(file, "r+b") as content:
            content.write(bytes(file.stat().st_size))
    pickled = pickle.dumps(results[1])
    results[0].ids[:] = -1
    assert b"not a hit" not in pickled
    for result in (results[0], pickle.loads(pickled)):
        assert result.columns["note"].to_pylist() == ["note 0", "near", "note 1", "note 299", "note 298"]


def test_long_values_are_exported_in_bounded_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "SCAN_BYTES", 4000)
    notes = [f"{number:1000}" for number in range(60)]
    engine.build(tmp_path, np.arange(60.0)[:, None], attributes={"note": notes})
    with engine.open(tmp_path, writable=True) as index:
        assert index.delete(where="trim(note)::int >= 40") == 20
    chunks = list(Store(tmp_path).snapshot.chunks())
    assert max(len(chunk.ids) for chunk in chunks) <= 5
    rows = [
        row for c in chunks for row in zip(c.vectors[:, 0], c.attributes["note"].to_pylist(), strict=True)
    ]
    assert sorted(rows) == list(enumerate(notes[:40]))


def test_padding_takes_no_room_for_attributes(build):
    rows = np.arange(20.0)[:, None]
    index = build(rows, attributes={f"c{number}": np.arange(20) + number for number in range(200)})
    index.search(rows[:1])
    tracemalloc.start()
    try:
        result = index.search(rows[:2], k=100_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20e6
    assert result.to_arrow()["c7"].to_pylist() == (result.ids[:, :20].ravel() + 7).tolist()


@pytest.mark.parametrize("shape", ["keys", "text", "lists"])
def test_long_values_are_written_within_the_memory_budget(tmp_path, shape):
    def chunks():
        for first in range(0, 4000, 100):
            texts = [f"{number:20000}" for number in range(first, first + 100)]
            yield pa.table({"x": np.arange(100.0), "t": [[t] for t in texts] if shape == "lists" else texts})
            in_arrow.append(pa.total_allocated_bytes())

    labels, in_arrow = {"keys": "t"} if shape == "keys" else {"attributes": ["t"]}, []
    engine.build(tmp_path / "warm", next(chunks()), **labels)
    tracemalloc.start()
    try:
        assert len(engine.build(tmp_path / "index", chunks(), memory="32MB", **labels)) == 4000
        assert tracemalloc.get_traced_memory()[1] + max(in_arrow) - in_arrow[0] < 32e6
        with engine.open(tmp_path / "index", writable=True, memory="32MB") as index:
            index.delete([7])
            tracemalloc.reset_peak()
            index.compact()
        assert tracemalloc.get_traced_memory()[1] < 16e6  # Arrow, which is not traced, needs the other half.
    finally:
        tracemalloc.stop()
