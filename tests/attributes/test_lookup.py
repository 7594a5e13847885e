import numpy as np
import pytest

from engine.attributes.lookup import Lookup, places_in, write_lookup
from engine.pager.blocks import BlockFile, BlockFileWriter
from engine.system.files import OutputFile


def pairs_of(values):
    return np.column_stack([values, np.arange(len(values))])


@pytest.mark.parametrize(("count", "height"), [(1, 1), (32, 1), (33, 2), (1024, 2), (1025, 3)])
def test_a_tree_finds_every_match_and_nothing_else(tmp_path, count, height):
    random = np.random.default_rng(count)
    values = np.sort(random.integers(-count, count, count))
    values[-1] = 2**63 - 1
    with OutputFile(tmp_path / "tree") as output:
        writer = BlockFileWriter(output, 512)
        writer.write(np.ones(700, np.uint8))
        shape = write_lookup(writer, np.array_split(pairs_of(values), 5))
        checksum = writer.finish({})
    lookup = Lookup(BlockFile(tmp_path / "tree", checksum).pages, shape)
    wanted = np.array([*range(-count - 1, count + 1), 2**63 - 1])
    assert shape.height == height
    assert lookup.records_of(wanted).tolist() == [
        values.tolist().index(v) if v in values else -1 for v in wanted
    ]
    rounds = (zip(lookup.records_of(wanted, skipped), wanted, strict=True) for skipped in range(12))
    found = [(record, value) for pairs in rounds for record, value in pairs if record >= 0]
    assert sorted(found) == list(enumerate(values))


@pytest.mark.parametrize("count", [0, 3, 50])
def test_places_in(count):
    held = np.array([9, 2, 30, 0])
    expected = [held.tolist().index(value) if value in held else -1 for value in range(count)]
    assert places_in(held, np.arange(count)).tolist() == expected
