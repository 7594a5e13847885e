"""A cold sweep that is long enough to go on in huge pages."""

import numpy as np

import engine


def test_a_long_cold_sweep_gives_the_warm_answer_and_counts(tmp_path):
    random = np.random.default_rng(0)
    rows, query = random.normal(size=(120_000, 128)).astype(np.float16), random.normal(size=128)
    with engine.build(tmp_path / "index", rows) as index:
        warm = index.search(query)
        assert warm.io.sketch_pages[0] * index.info.block_size > 8 << 20
        index.evict()
        cold = index.search(query)
    assert (cold.ids[0] == np.linalg.norm(rows - query, axis=1).argsort()[:10]).all()
    assert cold.io.pages == warm.io.pages == cold.io.cache_misses
