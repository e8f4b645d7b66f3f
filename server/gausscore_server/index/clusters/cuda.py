"""Reading clusters on a GPU. Scattered rows fill whole sectors there, so it scores the table's own rows in place."""

from typing import NamedTuple

import numpy as np
import torch

from gausscore_server.kernels import keys
from gausscore_server.kernels.clusters import TILE_ROWS, Layout
from gausscore_server.kernels.cuda.backend import CudaScan, CudaTable
from gausscore_server.kernels.cuda.device import upload
from gausscore_server.kernels.cuda.launches import Batch
from gausscore_server.kernels.interface import MEAN, VARIANCE, Floats, Ints, Lists
from gausscore_server.kernels.masks import Mask
from gausscore_server.ops import lists


class CudaClusteredRows:
    most_share, most_pairs = 1 / 8, 1 << 18

    def __init__(self, table: CudaTable, layout: Layout, mean: Floats, variance: Floats) -> None:
        self.tiles = Lists(layout.starts, np.arange(layout.starts[-1]))
        self.centres, self.nbytes = CudaTable(table.device, *mean.shape), layout.order.nbytes + 2 * mean.nbytes
        self.centres.write(MEAN, range(len(mean)), mean)
        self.centres.write(VARIANCE, range(len(mean)), variance)
        with table.device.loading():
            self.order = upload(table.device, layout.order)[0].view(-1, TILE_ROWS)

    def open(self, direct: CudaScan, depth: float) -> "CudaClusterScan":
        return CudaClusterScan(self, direct)


class CudaClusterScan(NamedTuple):
    rows: CudaClusteredRows
    direct: CudaScan

    def score_centres(self, part: slice) -> Floats:
        return self.rows.centres.open(self.direct.queries.take(part)).score_all(range(self.rows.centres.shape[0]))

    def best(self, readers: Lists, k: int, floors: Ints, allowed: Mask | None) -> Ints:
        """Only the pairs that reach their query's floor come back to the host, which applies the mask and the lists."""
        direct, visits, found = self.direct, self.rows.tiles.select(readers.owners()), []
        owners, thresholds = readers.ids[visits.owners()], np.fmax(keys.unpack(floors)[0], -np.inf)
        for which, batch in direct.batches:
            places = np.arange(direct.size)[which]
            if (own := np.isin(owners, places)).any():
                with direct.table.device.scanning():
                    pairs = self._passing(batch, places.searchsorted(owners[own]), visits.ids[own], thresholds[which])
                found.append((places[pairs[0]], *pairs[1:]))
        owners, ids, scores = map(np.concatenate, zip(*found, strict=True))
        kept = np.flatnonzero(~direct.excluded.holds(owners, ids) & (allowed.holds(ids) if allowed else True))
        kept = kept[owners[kept].argsort()]
        return _padded(lists.from_lengths(np.bincount(owners[kept], minlength=direct.size), keys.of(scores, ids)[kept]))

    def _passing(self, batch: Batch, owners: Ints, tiles: Ints, thresholds: Floats) -> tuple[Ints, Ints, Floats]:
        """The queries, rows and scores of those pairs that reach their thresholds."""
        tile_owners, sent_tiles, sent_thresholds = batch.send(owners, tiles, thresholds)
        ids = self.rows.order[sent_tiles].flatten().long()
        pair_owners = tile_owners[:, None].expand(-1, TILE_ROWS).flatten()
        scores = batch.score_sent_pairs(pair_owners, ids.clamp(min=0))
        places = ((scores >= sent_thresholds[pair_owners]) & (ids >= 0)).nonzero()[:, 0]
        found = torch.stack([pair_owners[places], ids[places], scores[places].view(torch.int32).long()]).cpu().numpy()
        return found[0], found[1], found[2].astype(np.int32).view(np.float32)


def _padded(found: Lists) -> Ints:
    matrix = np.full((len(found.offsets) - 1, found.lengths().max()), keys.NONE)
    matrix[np.arange(matrix.shape[1]) < found.lengths()[:, None]] = found.ids
    return matrix
