"""k-means in two levels, which compares a point with a few hundred centres however many there are."""

import math
from typing import NamedTuple

import numpy as np

from gausscore_server.kernels.clusters import add_by_label
from gausscore_server.kernels.cpu.nearest import find_nearest
from gausscore_server.kernels.cpu.vector import LANES
from gausscore_server.kernels.interface import Floats, Ints
from gausscore_server.ops.steps import Steps, parts

POINTS_PER_CENTRE = 40
"""How large a sample `Quantiser.fit` should get."""
_GROUP_POINTS = 200  # the sample for each group's own centre
_GROUP_ROUNDS, _CENTRE_ROUNDS = 8, 5
_PROBED_GROUPS = 3  # a point near a group's border often has its nearest centre on the other side
_PRODUCT_TERMS = 1 << 27  # in one step


class Nearest(NamedTuple):
    """Each point's few nearest centres so far, the nearest first."""

    closeness: Floats
    labels: Ints

    @staticmethod
    def none(points: int, each: int = 1) -> "Nearest":
        return Nearest(np.full((points, each), -np.inf, np.float32), np.zeros((points, each), np.int64))


class Centres:
    """Centres as `find_nearest` takes them. Their labels count from `first`."""

    def __init__(self, rows: Floats, first: int = 0) -> None:
        self.labels = range(first, first + len(rows))
        padded = np.zeros((len(rows) + -len(rows) % LANES, rows.shape[1] + 1), np.float32)
        padded[:, -1] = -np.inf
        padded[: len(rows)] = np.column_stack([rows, np.einsum("ij,ij->i", rows, rows) / -2])
        self._panels = np.ascontiguousarray(padded.reshape(-1, LANES, padded.shape[1]).swapaxes(1, 2))

    def offer(self, points: Floats, which: Ints, nearest: Nearest) -> Steps[None]:
        for part in parts(len(which), _PRODUCT_TERMS // self._panels.size):
            yield
            find_nearest(points, which[part], self._panels, self.labels.start, *nearest)

    def nearest(self, points: Floats, each: int = 1) -> Steps[Ints]:
        """The labels of the nearest centres, `each` for one point after another."""
        yield from self.offer(points, np.arange(len(points)), nearest := Nearest.none(len(points), each))
        return nearest.labels.ravel()


def _lloyd(points: Floats, count: int, rounds: int) -> Steps[Floats]:
    """Centres for points that are in a random order. One that loses all its points stays where it is."""
    centres = points[:count].copy()
    for _ in range(rounds):
        labels, sums = (yield from Centres(centres).nearest(points)), np.zeros(centres.shape)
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
        members, centres = _members((yield from Centres(groups).nearest(sample)), size), []
        first = 0
        for own in filter(len, members):
            share = max(1, round(count * len(own) / len(sample)))
            centres.append(Centres((yield from _lloyd(sample[own], share, _CENTRE_ROUNDS)), first))
            first += share
        return Quantiser(Centres(groups[[len(own) > 0 for own in members]]), centres)

    def label(self, points: Floats) -> Steps[Ints]:
        """Each point's nearest centre, among those of its nearest groups."""
        each, nearest = min(_PROBED_GROUPS, len(self.centres)), Nearest.none(len(points))
        probed = _members((yield from self.groups.nearest(points, each)), len(self.centres))
        for centres, places in zip(self.centres, probed, strict=True):
            yield from centres.offer(points, places // each, nearest)
        return nearest.labels.ravel()
