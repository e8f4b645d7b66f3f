"""List metrics from their textbook definitions, by sorting. A row is a list of (score, grade) cells."""

import itertools

import numpy as np


def from_ranks(ranks, grades, ks, ideal=None):
    """The metrics of a row whose positives have these ascending ranks, by their names in `Metrics.per_row`."""
    ranks, grades = np.asarray(ranks, float), np.asarray(grades, float)
    ideal = np.sort(grades if ideal is None else ideal)[::-1] / np.log2(np.arange(len(grades)) + 2)
    found = {"mrr": 1 / ranks[0], "map": np.mean(np.arange(1, len(ranks) + 1) / ranks)}
    for k in ks:
        top = ranks <= k
        found[f"hits@{k}"], found[f"mrr@{k}"] = float(top[0]), top[0] / ranks[0]
        found[f"recall@{k}"], found[f"precision@{k}"] = top.mean(), top.sum() / k
        found[f"ndcg@{k}"] = (grades[top] / np.log2(1 + ranks[top])).sum() / ideal[:k].sum()
    return found


def by_sorting(scores, grades, ks, ties):
    """For "optimistic" or "pessimistic", or for any policy if no positive ties."""
    ordered = grades[np.lexsort((-grades if ties == "optimistic" else grades, -scores))]
    return from_ranks(np.flatnonzero(ordered) + 1, ordered[ordered > 0], ks)


def by_enumeration(row, ks, ties):
    """From every order of the cells that sorts their scores."""
    orders = [[grade for _, grade in sorted(order, key=lambda c: -c[0])] for order in itertools.permutations(row)]
    ranks, grades = np.array([np.flatnonzero(each) + 1 for each in orders]), [[g for g in each if g] for each in orders]
    if ties == "realistic":
        return from_ranks(ranks.mean(0), np.mean(grades, 0), ks, ideal=grades[0])
    outcomes = [from_ranks(each, gains, ks) for each, gains in zip(ranks, grades, strict=True)]
    combine = {"optimistic": np.max, "pessimistic": np.min, "expected": np.mean}[ties]
    return {name: combine([outcome[name] for outcome in outcomes]) for name in outcomes[0]}


def check(metrics, expected):
    """Compare a result with the expected metrics of each row, which are None for a row that is skipped."""
    ranked = [each for each in expected if each]
    assert (metrics.rows, metrics.skipped_rows) == (len(ranked), len(expected) - len(ranked))
    assert metrics.per_row.keys() == ranked[0].keys()
    for name, values in metrics.per_row.items():
        wanted = [each[name] if each else np.nan for each in expected]
        np.testing.assert_allclose(values, wanted, rtol=1e-9, atol=1e-12, err_msg=name)
        metric, _, k = name.replace("mrr@", "mrr_at@").partition("@")
        mean = getattr(metrics, metric)[int(k)] if k else getattr(metrics, metric)
        np.testing.assert_allclose(mean, np.nanmean(wanted), rtol=1e-9, atol=1e-12, err_msg=name)
