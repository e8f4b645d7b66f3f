"""Finding the distinct texts among millions of cells, which is most of the work of reading a file.

One large hash table misses the cache at nearly every cell. So the cells are first sorted into buckets by their last
bytes. Equal texts share a bucket, and so each bucket can be encoded by itself, with a small table and on any core.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

T = TypeVar("T")
Item = TypeVar("Item")
_BUCKETS = 32
_MOST_THREADS = 8


def encode(pieces: list[pa.Array]) -> tuple[pa.Array, NDArray[np.int32]]:
    """The distinct texts of some pieces, and each cell's place among them. The list is emptied, to free its memory."""
    if len(pieces) <= 1:
        return _encode_together(pieces)
    sorted_pieces = in_threads(_sort_into_buckets, pieces)
    orders, bounds = [order for _, order, _ in sorted_pieces], np.array([edges for _, _, edges in sorted_pieces])
    buckets = [[piece[edges[i] : edges[i + 1]] for piece, _, edges in sorted_pieces] for i in range(_BUCKETS)]
    del sorted_pieces
    texts, codes = zip(*in_threads(_encode_together, buckets), strict=True)
    firsts = np.cumsum([0, *map(len, texts)]).tolist()
    # For each bucket, the codes of each piece's cells in it.
    shares = [np.split(codes[i], np.cumsum(np.diff(bounds)[:-1, i])) for i in range(_BUCKETS)]
    result, start = np.empty(bounds[:, -1].sum(), np.int32), 0
    for at, order in enumerate(orders):
        result[start:][order] = np.concatenate([shares[i][at] + firsts[i] for i in range(_BUCKETS)])
        start += len(order)
    return pa.concat_arrays(texts), result


def _sort_into_buckets(piece: pa.Array) -> tuple[pa.Array, NDArray[np.int32], NDArray[np.intp]]:
    """The cells bucket by bucket, where each of them was before, and where each bucket starts and stops."""
    _, offsets, data = piece.buffers()
    ends = np.frombuffer(offsets, np.int32)[piece.offset : piece.offset + len(piece) + 1]
    text, lengths = np.frombuffer(data or b"\0", np.uint8), np.diff(ends)
    last, before = (text.take(ends[1:] - back, mode="clip") * (lengths >= back) for back in (1, 2))
    buckets = (last + 11 * before) % _BUCKETS
    order = np.argsort(buckets, kind="stable").astype(np.int32)
    return piece.take(order), order, buckets[order].searchsorted(np.arange(_BUCKETS + 1, dtype=np.uint8))


def _encode_together(pieces: list[pa.Array]) -> tuple[pa.Array, NDArray[np.int32]]:
    chunks = pa.chunked_array(pieces, pa.string()).dictionary_encode().chunks
    pieces.clear()
    codes = np.concatenate([np.empty(0, np.int32), *(chunk.indices.to_numpy() for chunk in chunks)])
    return chunks[-1].dictionary if chunks else pa.array([], pa.string()), codes


def in_threads(work: Callable[[Item], T], items: list[Item]) -> list[T]:
    """Map a list on several cores, as Arrow releases the GIL. The list is emptied, so each item is freed once done."""
    pool = ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS))
    try:
        results = pool.map(work, items)
        items.clear()
        return list(results)
    finally:
        pool.shutdown(cancel_futures=True)
