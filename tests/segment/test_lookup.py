import numpy as np
import pytest
from numpy.testing import assert_array_equal


@pytest.mark.parametrize("spacing", [1, 2, 50, 2**50])
@pytest.mark.parametrize("sketches", [True, False])
def test_ids_are_found_in_any_order_and_with_any_gaps(build, rng, spacing, sketches):
    ids = 9 + rng.choice(2000 * spacing, 2000, replace=False)
    index = build(rng.normal(size=(2000, 2)), ids=ids, sketches=sketches, clustering="kmeans", block_size=512)
    segment = index.snapshot.parts[0].segment
    asked = rng.permutation(np.concatenate([ids, ids[:50], ids + 1, ids - 1, [-1, 0, 2**63 - 1]]))
    for wanted in (asked, np.sort(asked), np.sort(asked)[::-1], np.sort(asked)[::97]):
        positions = segment.positions_of(wanted)
        assert_array_equal(positions >= 0, np.isin(wanted, ids))
        assert_array_equal(segment.ids_at(positions[positions >= 0]), wanted[positions >= 0])
