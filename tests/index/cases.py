"""Random tables and queries, with the troubles that an index must give right answers despite."""

import numpy as np

from gausscore_server.index.screen.codes import Codebook
from gausscore_server.index.screen.screen import build_screen
from gausscore_server.kernels import keys, ranges
from gausscore_server.kernels.interface import MEAN, VARIANCE, Lists
from gausscore_server.kernels.screen import ERROR, HEAD_ERROR, HEAD_UPPER, LOWER, UPPER, exact_bound, with_remainders
from gausscore_server.ops.gaussians import Gaussians
from gausscore_server.ops.similarities import SIMILARITIES, Scoring
from gausscore_server.ops.steps import complete

KINDS = [(name, "item") for name in SIMILARITIES] + [("kl", "tail"), ("expected_likelihood", "head")]


def clones(random, rows, typical, asked):
    for part in rows:
        part[::3] = part[0]


def near_ties(random, rows, typical, asked):
    for part in rows:
        part[::2] = part[0] * (1 + random.integers(-2, 3, part[::2].shape) * 2.0**-23)


def one_row(random, rows, typical, asked):
    """Nothing to quantise and no remainder, so only the margin for rounding is left."""
    for part in rows:
        part[:] = part[0]


def one_variance(random, rows, typical, asked):
    rows.variance[:] = rows.variance[0]


def two_variances(random, rows, typical, asked):
    """The same in all dimensions, where Cauchy-Schwarz is an equality."""
    for each in (rows, typical, asked):
        each.variance[:] = random.choice([1, 10 ** random.uniform(0, 4)], (len(each.mean), 1))


def outliers(random, rows, typical, asked):
    for part in rows:
        part[random.random(part.shape) < 0.01] *= 10 ** random.uniform(-9, 9)


def wide_variances(random, rows, typical, asked):
    decades = random.uniform(1, 12)
    for each in (rows, typical, asked):
        each.variance[:] *= 10 ** random.uniform(-decades, decades, each.mean.shape)


def zero_variances(random, rows, typical, asked):
    for each in [(rows,), (asked,), (typical,), (typical, asked)][random.integers(4)]:
        each.variance[random.random(each.mean.shape) < random.choice([0.1, 1])] = 0


def unlike_sides(random, rows, typical, asked):
    rows.variance[:] *= 10 ** random.uniform(-30, 30)


def unlike_queries(random, rows, typical, asked):
    for part in asked:
        part *= 10 ** random.uniform(-4, 4, (len(part), 1))


def large_means(random, rows, typical, asked):
    shift = 10 ** random.uniform(2, 7)
    for each in (rows, typical, asked):
        each.mean[:] = each.mean * 1e-3 + shift


def other_units(random, rows, typical, asked):
    unit = 10 ** random.uniform(-21, 15)
    for each in (rows, typical, asked):
        each.mean[:], each.variance[:] = each.mean * unit, each.variance * unit**2


def few_directions(random, rows, typical, asked):
    """The codes' head is short, and the asked queries may lie where it misses most."""
    mixing = random.normal(size=(2, rows.mean.shape[1]))
    for each in (rows, typical, asked)[: random.integers(2, 4)]:
        each.mean[:] = each.mean[:, [0, -1]] @ mixing + each.mean * 10 ** random.uniform(-3, 0)


TROUBLES = [
    *(clones, near_ties, one_row, one_variance, two_variances, outliers, wide_variances),
    *(zero_variances, unlike_sides, unlike_queries, large_means, other_units, few_directions),
]


class Case:
    """Random rows, with typical queries and asked ones, after `troubles` have been at them."""

    def __init__(self, kind, rows, queries, dimension, troubles=(), scale=1.0, seed=0):
        self.random = random = np.random.default_rng(seed)
        drawn = [
            Gaussians(random.normal(size=(count, dimension)), random.uniform(0.5, 1.5, (count, dimension)))
            for count in (rows, 8, queries)
        ]
        relation = Gaussians(random.normal(size=(1, dimension)), random.uniform(0.1, 1, (1, dimension)))
        for trouble in troubles:
            trouble(random, *drawn)
        with np.errstate(over="ignore"):
            self.rows, *sides, relation = (Gaussians(*np.float32(each)) for each in (*drawn, relation))
        extent, scoring = ranges.empty_extent(dimension), Scoring(kind[0], scale=scale)
        for part in (MEAN, VARIANCE):
            ranges.widen(extent[part], self.rows[part])

        def prepare(given):
            if kind[1] == "item":
                return scoring.prepare_pair(given, extent)
            relations = Gaussians(*np.repeat(relation, len(given.mean), 1))
            return scoring.prepare_triple(kind[1], given, relations, extent)

        typical, asked = map(prepare, sides)
        self.typical, self.queries, self.bounded = typical.queries, asked.queries, asked.bounded.all()

    def intervals(self, sample, has_head=True):
        """Each pair's lower bound, upper bound and head's upper bound, from a codebook of the first `sample` rows."""
        codebook = Codebook.fit(self.typical, *(part[:sample] for part in self.rows), has_head=has_head)
        (codes, extras), probes = codebook.encode(*self.rows), codebook.probe(self.queries)

        def bound(first, length, error):
            dots = (probes.weights[:, :length].astype(np.int32) @ codes.T[:length].astype(np.int32)).astype(np.float32)
            row, factors = extras.T, probes.extras.T[first:, :, None]
            exact = exact_bound(fma, dots, row[[0, 1, error]], factors)
            return exact if codebook.expansion.is_exact else with_remainders(fma, exact, row[4:], factors[4:])

        return bound(LOWER, None, ERROR), bound(UPPER, None, ERROR), bound(HEAD_UPPER, codebook.head, HEAD_ERROR)

    def screened(self, backend, excluded=None):
        """A scan of the asked queries through a screen."""
        table = backend.wrap(*self.rows)
        return complete(build_screen(table, self.typical)).open(table.open(self.queries, excluded=excluded))

    def assert_same_answers(self, backend, rows, k):
        """At thresholds and floors that are rows' own scores, and with some of the best rows excluded."""
        scores, random = backend.wrap(*self.rows).open(self.queries).score_all(rows), self.random
        ordered = np.sort(keys.pack(scores.view(np.int32).astype(np.int64), np.array(rows)))[:, ::-1]
        count = len(scores)
        places = (len(rows) ** random.random(count)).astype(int) - 1  # mostly near the top, as targets are
        thresholds = keys.unpack(ordered[np.arange(count), places])[0]
        expected = np.stack([(scores > thresholds[:, None]).sum(1), (scores == thresholds[:, None]).sum(1)], axis=1)
        banned = (random.random(ordered.shape) < 0.3) & (np.arange(len(rows)) < 20)
        ids = [np.sort(keys.unpack(row[out])[1]) for row, out in zip(ordered, banned, strict=True)]
        scan = self.screened(backend, Lists(np.cumsum([0, *map(len, ids)]), np.concatenate(ids)))
        np.testing.assert_array_equal(scan.count(rows, thresholds), expected)
        some = ordered[np.arange(count), places]
        for floors in (some, np.where(random.random(count) < 0.7, keys.NONE, some)):
            found = np.sort(scan.best(rows, k, floors))[:, ::-1][:, :k]
            for got, row, out, floor in zip(found, ordered, banned, floors, strict=True):
                assert got[got != keys.NONE].tolist() == row[~out & (row > floor)][:k].tolist()


def fma(a, b, c):
    return (np.float64(a) * b + c).astype(np.float32)
