import numpy as np
import pytest

import engine
from tests.recall.embeddings import ROWS, embeddings, recalls, squared_distances, true_ids

RADIUS = 3.05


def pairs(chunks):
    left, right, distances = map(np.concatenate, zip(*chunks, strict=True))
    return left * ROWS + right, distances


def test_a_graph_keeps_its_recall_and_teaches_the_handle_nothing(data, index):
    graph, some = index.knn_graph(8, recall=0.9), np.arange(0, ROWS, 12)
    assert graph.query_ids.tolist() == list(range(ROWS)) and not graph.exact.any()
    assert (graph.ids >= 0).all() and (graph.ids != graph.query_ids[:, None]).all()
    assert recalls(graph.ids[some], true_ids(data.rows[some], data.rows, 9)[:, 1:]).mean() >= 0.9
    assert 0.9 <= graph.recall < 1
    assert all(index.search(query, 8, recall=0.9).exact for query in data.queries[:60])
    piece = next(index.knn_graph_chunks(8, recall=0.9, threads=3))
    np.testing.assert_array_equal(piece.ids, graph.ids[piece.query_ids])


@pytest.mark.parametrize("where", [None, "topic < 100"])
def test_a_join_finds_its_share_of_the_pairs(data, index, where):
    (true, distances), (found, lengths) = (
        pairs(index.join(RADIUS, where=where, recall=each)) for each in (None, 0.8)
    )
    assert 0.8 <= len(np.unique(found)) / len(true) < 1 and len(np.unique(found)) == len(found)
    order = true.argsort()
    np.testing.assert_array_equal(lengths, distances[order[true.searchsorted(found, sorter=order)]])


def test_a_join_of_two_indexes(data, index, build):
    rows = embeddings(6000, 4)[0]
    found = pairs(build(rows).join(RADIUS, index, recall=0.8))[0]
    true = np.flatnonzero(squared_distances(rows[:1500], data.rows) <= RADIUS**2 * (1 + 1e-9))
    assert np.isin(found[found < 1500 * ROWS], true).all()
    assert 0.8 <= np.isin(true, found).mean() < 1


def test_a_join_with_too_few_pairs_to_judge_by_is_exact(data, build):
    index = build(np.vstack([data.rows[:8000], data.rows[:5] + 0.01]))
    assert sorted(pairs(index.join(0.5, recall=0.8))[0]) == [row * ROWS + 8000 + row for row in range(5)]


def test_a_bad_recall_is_refused_at_the_call(index):
    for call in (index.join, index.knn_graph, index.knn_graph_chunks):
        with pytest.raises(engine.InvalidInputError, match="recall"):
            call(1, recall=2)


def test_duplicates_keep_their_share_of_the_pairs_together(index):
    left, right, _ = map(np.concatenate, zip(*index.join(RADIUS), strict=True))
    exact, found = (index.duplicates(RADIUS, recall=each).groups for each in (None, 0.8))
    assert 0.8 <= np.mean(found[left] == found[right]) < 1
    np.testing.assert_array_equal(exact[found], exact)
    np.testing.assert_array_equal(index.duplicates(RADIUS, recall=0.8, threads=3).groups, found)
