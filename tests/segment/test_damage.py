"""Segments that are wrong although every checksum agrees, as a faulty writer would leave them."""

import numpy as np
import pytest

import engine
from engine.pager.writing import BlockWriter
from engine.segment import assembly
from engine.segment.layout import regions_of
from engine.trees.dispatch import node_shape
from engine.trees.nodes import END, FIRST_RUN, IDENTICAL, LINK, START, entries_of
from tests.samples import level_rows


@pytest.fixture
def build_wrong(build, monkeypatch):
    """Build with one region passed through `spoil(bytes, header)` before its checksums are taken."""

    def build_wrong(rows, region, spoil, **options):
        finish, write, held = assembly.Assembly.finish, BlockWriter.write, []

        def hold(writer, first_page, blocks):
            held.append((first_page, blocks.copy()))

        def finish_wrong(self, positions_by_id):
            write_table = self._writer.write_table

            def spoil_and_write(pages):
                content = np.zeros((pages, self._header.block_size), np.uint8)
                for first_page, blocks in held:
                    content[first_page : first_page + len(blocks)] = blocks
                spoil(content[getattr(regions_of(self._header), region) :].reshape(-1), self._header)
                write(self._writer, 1, content[1:])
                return write_table(pages)

            self._writer.write_table = spoil_and_write
            return finish(self, positions_by_id)

        monkeypatch.setattr(BlockWriter, "write", hold)
        monkeypatch.setattr(assembly.Assembly, "finish", finish_wrong)
        return build(rows, **options)

    return build_wrong


def entries_in(content, header):
    words = node_shape(header.tree, header.shape).words
    return entries_of(content.view(np.float32)[: header.nodes * words].reshape(-1, words))


def only_problem(index):
    (problem,) = engine.verify(index.path).problems
    assert index.snapshot.parts[0].segment.path.name in problem
    return problem


def test_the_same_build_unspoiled_is_sound(build_wrong, rng):
    assert engine.verify(build_wrong(rng.normal(size=(500, 3)), "leaves", lambda *_: None).path).ok


def test_a_row_outside_its_bounds(build_wrong, level, tree):
    def move_first_row(content, header):
        first = content[: header.shape.row_bytes].view(rows.dtype)
        first[:] = first + 50 if rows.dtype.kind == "f" else ~first

    rows, options = level_rows(level)
    index = build_wrong(rows[:2000], "leaves", move_first_row, tree=tree, **options)
    assert "1 rows lie outside their bounds" in only_problem(index)


def test_a_stored_value_that_is_not_a_number(build_wrong, rng):
    index = build_wrong(rng.normal(size=(500, 3)), "leaves", lambda content, _: content[:8].fill(255))
    assert "not a finite number" in only_problem(index)


def test_copies_out_of_order(build_wrong):
    def swap_ids(content, header):
        ids = content.view(np.int64)
        ids[[0, 1]] = ids[[1, 0]]
        positions = content[(regions_of(header).lookup - regions_of(header).ids) * header.block_size :]
        positions.view(np.uint32)[[0, 1]] = 1, 0

    index = build_wrong(np.ones((300, 2)), "ids", swap_ids)
    assert entries_of(index.snapshot.parts[0].segment.nodes())[0, 0, LINK] == IDENTICAL
    assert "not in order of id" in only_problem(index)


@pytest.mark.parametrize("position", [0, 2**31])
def test_a_wrong_look_up(build_wrong, rng, position):
    index = build_wrong(
        rng.normal(size=(500, 3)), "lookup", lambda content, _: content[:8].view("u4").fill(position)
    )
    assert "page" in only_problem(index)


@pytest.mark.parametrize("columns", [3, 40])
@pytest.mark.parametrize(
    ("word", "value"),
    [(LINK, "root"), (LINK, 10**6), (LINK, -9), (FIRST_RUN, 10**6), (START, -5), (END, 10**9)],
)
def test_an_entry_that_points_astray(build_wrong, rng, tree, columns, word, value):
    def redirect(content, header):
        entries_in(content, header)[header.root, 0, word] = header.root if value == "root" else value

    rows = rng.normal(size=(2000, columns))
    index = build_wrong(rows, "nodes", redirect, tree=tree)
    for strategy in ("auto", "best-first", "ods"):
        with pytest.raises(engine.CorruptIndexError, match="page"):
            index.search_radius(rows[:2], np.inf, strategy=strategy)
    assert "page" in only_problem(index)
