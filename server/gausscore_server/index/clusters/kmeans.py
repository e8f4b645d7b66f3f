"""k-means in two levels, which compares a point with a few hundred centres however many there are."""

import math
from typing import NamedTuple

import numpy as np

from gausscore_server.kernels.clusters import add_by_label
from gausscore_server.kernels.cpu.matmul import multiply
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.kernels.scan import Pace
from gausscore_server.ops.steps import Steps, parts

POINTS_PER_CENTRE = 40
"""How large a sample `Quantiser.fit` should get."""
_GROUP_POINTS = 200  # the sample for each group's own centre
_GROUP_ROUNDS, _CENTRE_ROUNDS = 8, 5
_PROBED_GROUPS = 3  # a point near a group's border often has its nearest centre on the other side
_PRODUCT_TERMS = 1 << 25  # in one step
_BACKGROUND = Pace(is_shared=True)


class Centres(NamedTuple):
    columns: Floats  # (p, n)
    halves: Floats  # (n,): half of each centre's squared length

    @staticmethod
    def of(rows: Floats) -> "Centres":
        return Centres(np.ascontiguousarray(rows.T), np.einsum("ij,ij->i", rows, rows) / 2)

    def closeness(self, points: Floats) -> Floats:
        """For each point and centre, minus half their squared distance, plus a term of the point alone."""
        products = multiply(points, self.columns, None, _BACKGROUND)
        products -= self.halves
        return products

    def nearest(self, points: Floats) -> Steps[Ints]:
        labels = np.empty(len(points), np.int64)
        for part in parts(len(points), _PRODUCT_TERMS // self.columns.size):
            yield
            labels[part] = self.closeness(points[part]).argmax(1)
        return labels


def _lloyd(points: Floats, count: int, rounds: int) -> Steps[Floats]:
    """Centres for points that are in a random order. One that loses all its points stays where it is."""
    centres = points[:count].copy()
    for _ in range(rounds):
        labels, sums = (yield from Centres.of(centres).nearest(points)), np.zeros(centres.shape)
        add_by_label(points, labels, sums)
        sizes = np.bincount(labels, minlength=count)[:, None]
        np.divide(sums, sizes, out=centres, where=sizes > 0)
    return centres


def _members(labels: Ints, count: int) -> list[Ints]:
    """The places of each label."""
    return np.split(labels.astype(np.uint16).argsort(kind="stable"), np.bincount(labels, minlength=count).cumsum()[:-1])


class Quantiser(NamedTuple):
    """About √n groups, each with centres of its own. A centre's label is its place among those of all groups."""

    groups: Centres
    centres: list[Centres]

    @staticmethod
    def fit(sample: Floats, count: int) -> "Steps[Quantiser]":
        """About `count` centres, from points in a random order. A group gets a share as large as that of its points."""
        size = math.isqrt(count)
        groups = yield from _lloyd(sample[: size * _GROUP_POINTS], size, _GROUP_ROUNDS)
        members, centres = _members((yield from Centres.of(groups).nearest(sample)), size), []
        for own in filter(len, members):
            share = max(1, round(count * len(own) / len(sample)))
            centres.append(Centres.of((yield from _lloyd(sample[own], share, _CENTRE_ROUNDS))))
        return Quantiser(Centres.of(groups[[len(own) > 0 for own in members]]), centres)

    def label(self, points: Floats) -> Steps[Ints]:
        """Each point's nearest centre, among those of its nearest groups."""
        closeness, places = self.groups.closeness(points), np.arange(len(points))
        probed = np.empty((len(points), min(_PROBED_GROUPS, len(self.centres))), np.int64)
        for column in probed.T:
            column[:] = closeness.argmax(1)
            closeness[places, column] = -np.inf
        labels, closest, first = np.empty(probed.size, np.int64), np.empty(probed.size, np.float32), 0
        for centres, probes in zip(self.centres, _members(probed.ravel(), len(self.centres)), strict=True):
            for part in parts(len(probes), _PRODUCT_TERMS // centres.columns.size):
                yield
                closeness = centres.closeness(points.take(probes[part] // probed.shape[1], 0))
                nearest = closeness.argmax(1)
                labels[probes[part]], closest[probes[part]] = (
                    first + nearest,
                    closeness[places[: len(nearest)], nearest],
                )
            first += len(centres.halves)
        return labels.take(places * probed.shape[1] + closest.reshape(probed.shape).argmax(1))
