"""The confidence bound and the watch for drift, on simulated queries whose true recall is known."""

import numpy as np
import pytest

from engine.recall.drift import Drift
from engine.recall.evidence import SHARES_FOR_BOLDNESS, Evidence, chosen_hits, step_of


def simulated(random, count, k, harder=1.0, lost=0.0, has_weights=False):
    """A query's hits share its difficulty. The share `lost` of the queries are far harder than the rest."""
    difficulty = random.normal(0, 1, (count, 1)) + np.log(harder) + 6 * (random.random((count, 1)) < lost)
    rows = np.exp(6 + difficulty + random.normal(0, 1.2, (count, k)))
    steps = np.clip(random.normal(12, 1.3, (count, k)), 0, 15).astype(np.int8)
    weights = np.ceil(np.exp(0.7 * difficulty[:, 0].clip(max=3) + 1)) if has_weights else np.ones(count)
    return Evidence(rows, steps, np.full(count, k), weights)


def quickest(evidence, recall):
    """Choosing among several efforts favours the one that the sample flatters."""
    efforts = [evidence.least_effort(recall, 1, share) for share in SHARES_FOR_BOLDNESS]
    return min(efforts, key=lambda effort: effort.rows * np.exp(-2 * effort.boldness))


@pytest.mark.parametrize(
    ("recall", "count", "k", "kind"),
    [
        (0.8, 200, 10, {}),
        (0.95, 200, 1, {}),
        (0.95, 200, 10, {}),
        (0.95, 200, 10, {"lost": 0.02}),
        (0.99, 500, 1, {}),
        (0.99, 500, 10, {"lost": 0.005}),
        (0.9, 400, 10, {"has_weights": True}),
    ],
)
def test_at_least_95_samples_in_100_give_an_effort_that_keeps_the_recall(rng, recall, count, k, kind):
    everyone = simulated(rng, 200_000 // k, k, **kind)
    efforts = [quickest(simulated(rng, count, k, **kind), recall) for _ in range(200)]
    losses = np.array([everyone.mean_loss(effort.rows, step_of(effort)) for effort in efforts])
    assert (losses <= 1 - recall).mean() >= 0.95
    # Nor is it so careful that it might as well be exact.
    assert np.median(losses) > (0.15 if recall == 0.99 else 0.35) * (1 - recall)


def test_a_sample_too_small_for_a_recall_justifies_no_effort(rng):
    assert simulated(rng, 300, 10).least_effort(0.99, 1, 0.3) is None
    assert simulated(rng, 400, 10).least_effort(0.99, 1, 0.3) is not None


def queries_until_alarm(random, k, recall, most, **kind):
    """With a check for each hundred queries, or for each twelve while it is suspicious."""
    learnt, drift = simulated(random, 500, k), Drift()
    drift.expect(learnt, quickest(learnt, recall))
    later, queries = simulated(random, most // 12, k, **kind), 0
    for at in range(len(later.rows)):
        queries += 12 if drift.is_suspicious else 100
        if queries > most or drift.is_alarmed_by(Evidence(*(each[at : at + 1] for each in later))):
            break
    return queries


@pytest.mark.parametrize(("k", "recall"), [(10, 0.95), (10, 0.99), (1, 0.9)])
def test_much_harder_queries_are_noticed_within_3000_and_the_usual_seldom_are(rng, k, recall):
    noticed = [queries_until_alarm(rng, k, recall, 3000, harder=5 if k > 1 else 10) for _ in range(40)]
    assert np.mean(np.array(noticed) <= 3000) >= 0.95
    false = [queries_until_alarm(rng, k, recall, 10_000) for _ in range(40)]
    assert np.mean(np.array(false) <= 10_000) <= 0.15


def test_each_of_many_hits_is_as_likely_to_be_assessed(rng):
    ranks = chosen_hits(np.full(4000, 100), 32, rng)
    assert (np.diff(ranks) > 0).all()
    np.testing.assert_allclose(np.bincount(ranks.ravel()) / 4000, np.full(100, 0.32), atol=0.03)
    assert chosen_hits(np.array([3]), 5, rng).tolist() == [[0, 1, 2, -1, -1]]
