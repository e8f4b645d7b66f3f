"""Dividing a table's rows into clusters of rows that any query scores alike."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gausscore_server.index.clusters.kmeans import POINTS_PER_CENTRE, Quantiser
from gausscore_server.kernels.arithmetic import DISTANCE, WEIGHTED
from gausscore_server.kernels.clusters import MOST_CLUSTERS, TILE_ROWS, Layout, add_by_label, fill_points, fill_slots
from gausscore_server.kernels.interface import Floats, Ints, Queries, Table
from gausscore_server.ops.steps import Steps, parts

_LEAST_SIZE = 128  # the mean size of a cluster; smaller ones would be mostly padding
_MOST_SIZES = 4  # a cluster of more than so many mean sizes is cut into pieces, so that no visit takes long
_BLOCK_VALUES = 1 << 19  # of the rows that are gathered at a time
_TYPICAL_ROWS = 1024


def cluster_count(rows: int) -> int:
    """At 4·√n, choosing the clusters costs a small part of reading them. Cutting large ones adds at most a quarter."""
    return max(1, min(rows // _LEAST_SIZE, 4 * math.isqrt(rows), MOST_CLUSTERS * 3 // 4))


def working_bytes(rows: int, dimension: int) -> int:
    """The host memory that `divide` takes: its sample, its blocks, the centres' sums, and a few numbers a row."""
    return (8 * POINTS_PER_CENTRE + 64) * cluster_count(rows) * dimension + 48 * _BLOCK_VALUES + 16 * rows


class Embedding(NamedTuple):
    """Rows as points, whose squared distance is near the divergence of two rows that are close to each other."""

    form: int
    scale: Floats  # (d,): of the means
    shift: Floats  # (d,): what a typical query adds to a variance
    origin: Floats  # (2, d): subtracted, since distances come from products, which lose digits far from the origin

    @staticmethod
    @np.errstate(all="ignore")
    def fit(typical: Queries, mean: Floats, variance: Floats) -> "Embedding":
        shift = np.median(typical.a, axis=0) + np.float32(1e-30)
        weights = typical.w if typical.form == WEIGHTED else 1 / (shift + variance)
        scale = np.ones_like(shift) if typical.form == DISTANCE else np.sqrt(np.median(weights, axis=0))
        origin = np.median(mean, axis=0), np.median(_spread(typical.form, variance, shift), axis=0)
        return Embedding(typical.form, scale, shift, np.array(origin))

    def points(self, mean: Floats, variance: Floats) -> Floats:
        points = np.empty((len(mean), 2 * len(self.scale)), np.float32)
        scales = np.array([self.scale, np.full_like(self.scale, 1 if self.form == DISTANCE else 0.5**0.5)])
        fill_points(mean, _spread(self.form, variance, self.shift), self.origin, scales, points)
        return points


@np.errstate(all="ignore")
def _spread(form: int, variance: Floats, shift: Floats) -> Floats:
    return np.sqrt(variance) if form == DISTANCE else np.log(shifted := variance + shift, out=shifted)


def divide(table: Table, typical: Queries) -> Steps[tuple[Layout, Floats, Floats]]:
    """The clusters for queries like `typical`, and the mean and variance of each one's centre."""
    (rows, dimension), count = table.shape, cluster_count(table.shape[0])
    ids = np.random.default_rng(0).choice(rows, min(rows, count * POINTS_PER_CENTRE), replace=False)
    embedding = Embedding.fit(typical, *table.gather(ids[:_TYPICAL_ROWS]))
    sample = np.empty((len(ids), 2 * dimension), np.float32)
    for part in parts(len(ids), _BLOCK_VALUES // dimension):
        yield
        sample[part] = embedding.points(*table.gather(ids[part]))
    quantiser = yield from Quantiser.fit(sample, count)
    del sample
    labels = np.empty(rows, np.uint16)
    sums = np.zeros((2, quantiser.centres[-1].labels.stop, dimension))
    for part in parts(rows, _BLOCK_VALUES // dimension):
        mean, variance = table.gather(np.arange(part.start, part.stop))
        labels[part] = found = yield from quantiser.label(embedding.points(mean, variance))
        add_by_label(mean, found, sums[0])
        add_by_label(np.sqrt(variance), found, sums[1])
    sizes = np.zeros(sums.shape[1], np.int64)
    for part in parts(rows, _BLOCK_VALUES):
        yield
        sizes += np.bincount(labels[part], minlength=len(sizes))
    layout, sources = _arrange(labels, sizes, _MOST_SIZES * -(-rows // (count * TILE_ROWS)))
    mean, deviation = (sums[:, sources] / sizes[sources, None]).astype(np.float32, order="C")
    return layout, mean, deviation * deviation


def _arrange(labels: NDArray[np.uint16], sizes: Ints, most_tiles: int) -> tuple[Layout, Ints]:
    """The layout in which each label's rows are as many clusters as they need, and the label of each cluster."""
    tiles = -(-sizes // TILE_ROWS)
    pieces, first_tiles = -(-tiles // most_tiles), tiles.cumsum() - tiles
    sources, first_clusters = np.arange(len(sizes)).repeat(pieces), pieces.cumsum() - pieces
    starts = first_tiles[sources] + (np.arange(len(sources)) - first_clusters[sources]) * most_tiles
    layout = Layout(np.append(starts, tiles.sum()), np.full(tiles.sum() * TILE_ROWS, -1, np.int32), labels)
    fill_slots(first_tiles * TILE_ROWS, first_clusters, *layout)
    return layout, sources
