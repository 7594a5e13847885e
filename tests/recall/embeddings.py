"""Small data on which a stated recall pays, and its true neighbours by a brute force."""

import numpy as np

DIMENSIONS, TOPICS, ROWS = 96, 150, 24_000


def embeddings(count, seed, spread=1.0):
    """Rows around overlapping topics, and each one's topic. With more spread, they lie between the topics."""
    centres, random = (
        np.random.default_rng(0).standard_normal((TOPICS, DIMENSIONS)),
        np.random.default_rng(seed),
    )
    topics = random.integers(TOPICS, size=count)
    rows = 0.75 * centres[topics] / spread + random.standard_normal((count, DIMENSIONS))
    return (rows / np.arange(4, DIMENSIONS + 4) ** 0.4).astype(np.float32), topics


def squared_distances(queries, rows):
    queries, rows = queries.astype(float), rows.astype(float)
    return (queries**2).sum(axis=1)[:, None] - 2 * queries @ rows.T + (rows**2).sum(axis=1)


def true_ids(queries, rows, k, ids=None):
    """Nearest first."""
    found = []
    for some in np.array_split(queries, len(queries) // 200 + 1):
        squares = squared_distances(some, rows)
        nearest = squares.argpartition(k)[:, :k]
        found.append(np.take_along_axis(nearest, np.take_along_axis(squares, nearest, 1).argsort(), 1))
    return np.vstack(found) if ids is None else ids[np.vstack(found)]


def recalls(found, true):
    """For each query that has true hits, the share that was found."""
    is_hit = true >= 0
    shared = ((true[:, :, None] == found[:, None, :]).any(axis=2) & is_hit).sum(axis=1)
    return shared[is_hit.any(axis=1)] / is_hit.sum(axis=1)[is_hit.any(axis=1)]


class Stream:
    """The results of many calls as one."""

    def __init__(self, search, queries, size=1, **options):
        results = [search(queries[at : at + size], **options) for at in range(0, len(queries), size)]
        self.ids, self.exact = (
            np.concatenate([getattr(each, name) for each in results]) for name in ("ids", "exact")
        )
        self.last = results[-1]
