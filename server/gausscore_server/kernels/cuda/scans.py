"""The CUDA kernels: one tile a program, with the reduction fused in.

Top-k takes two steps. `scan` divides the rows among bins, and keeps the best packed key of each. No two of
those are equal, so the k best rows lie in the k best bins, and `rescan` scores those few rows again.
With about √(k·n) bins both steps keep about √(k·n) keys a query, in whatever order the scores come.

Lanes past the last row repeat it, and the host repeats the last query up to `width`, so that loads need no masks.
"""

from types import FunctionType

import triton.language as tl

from gausscore_server.kernels import keys
from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED
from gausscore_server.kernels.cuda.jit import INTERPRETED, FloatPointer, IntPointer, Kernel, Tile, WordPointer, inline
from gausscore_server.kernels.cuda.tiles import as_bits, score_tile

SCORES, COUNTS, BEST = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
LISTED = tl.constexpr(-1)
"""In place of a run's first row: the rows are a list of ids."""
BLOCK = tl.constexpr(32)
"""Bins come in blocks, from which the compiler learns that neighbouring rows have neighbouring bins."""
NONE = tl.constexpr(keys.NONE)

WIDE = Tile(layers=4, queries=16, lanes=64, careful=False)  # 4 rows × 8 queries a thread, for speed of arithmetic
NARROW = Tile(layers=2, queries=1, lanes=128)  # few registers, so that many loads are in flight
PAIRS = Tile(layers=1, queries=1, lanes=128)

_pack = inline(FunctionType(keys.pack.__code__, {"__name__": keys.__name__, "Ints": tl.tensor}))


@inline
def _places(tile: tl.tensor, count: tl.tensor, LAYERS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """A tile's places, which of them are among the `count` real ones, and the nearest real place to each."""
    start = tile.to(count.dtype) * (LAYERS * LANES)
    inner = tl.arange(0, LAYERS)[:, None, None] * LANES + tl.arange(0, LANES)[None, None, :]
    return start + inner, inner < count - start, start + tl.minimum(inner, count - 1 - start)


@inline
def _rows(ids: tl.tensor, first: tl.tensor, places: tl.tensor) -> tl.tensor:
    """The rows at these places. A run too reads `ids[0]`, and ignores it."""
    at = ids + tl.where(first == LISTED, places, 0)
    if INTERPRETED:
        listed = tl.load(at)
    else:  # a `tl.load` here would choose how the whole tile is dealt out to threads, and choose badly
        listed = tl.inline_asm_elementwise("ld.global.nc.s64 $0, [$1];", "=l,l", [at.to(tl.int64)], tl.int64, True, 1)
    return tl.where(first == LISTED, listed, first + places).to(tl.int32)


@inline
def read_words(at: tl.tensor) -> tl.tensor:
    """Words of a mask. Like `_rows`, it leaves the tile's layout alone."""
    if INTERPRETED:
        return tl.load(at)
    else:
        return tl.inline_asm_elementwise("ld.global.nc.s32 $0, [$1];", "=r,l", [at.to(tl.int64)], tl.int32, True, 1)


@inline
def _is_allowed(allowed: tl.tensor, masked: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Whether a mask holds each row. If `masked` is 0, all rows read the first word, which is then all ones."""
    return (read_words(allowed + (rows >> 5) * masked) >> (rows & 31) & 1) != 0


@inline
def allowed_keys(
    scores: tl.tensor, rows: tl.tensor, owners: tl.tensor, real: tl.tensor, limits: tl.tensor, excluded: tl.tensor
) -> tl.tensor:
    """The keys of real pairs that pass their query's floor and a binary search of its excluded ids; else NONE.

    `limits` is (Q, 3): the floor, and where the query's list starts and stops in `excluded`.
    """
    limit = limits + owners * 3
    start = tl.load(limit + 1)
    length = (tl.load(limit + 2) - start).to(tl.int32)
    before = excluded + start - 1
    passed = tl.full(scores.shape, 0, tl.int32)  # how many ids of the list are known to be at most the row
    unknown = tl.max(length)
    while unknown > 0:
        probe = tl.minimum(passed + (unknown + 1) // 2, length)
        passed = tl.where(tl.load(before + probe, mask=length > 0, other=0).to(tl.int32) <= rows, probe, passed)
        unknown //= 2
    allowed = tl.load(before + passed, mask=passed > 0, other=-1).to(tl.int32) != rows
    key = _pack(as_bits(scores).to(tl.int64), rows)
    return tl.where(real & allowed & (key > tl.load(limit)), key, NONE)


@Kernel
def scan(
    cells: FloatPointer,
    height: tl.int32,
    quads: tl.int32,
    operands: FloatPointer,
    offsets: FloatPointer,
    factor: tl.float32,
    group: tl.int32,
    width: tl.int32,
    ids: IntPointer,
    first: tl.int32,
    count: tl.int32,
    allowed: WordPointer,
    masked: tl.int32,
    names: tl.int32,
    query_count: tl.int32,
    reduction: tl.int32,
    values: FloatPointer,
    tally: IntPointer,
    limits: IntPointer,
    excluded: IntPointer,
    blocks: tl.int32,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Score every query with `count` rows, which are `ids` or a run from `first`, and reduce.

    SCORES fills `values`. COUNTS adds to `tally[q]` the scores above and at `values[q]`.
    BEST raises `tally[q, place % bins]` to the key of the row at each place.

    COUNTS and BEST leave out the rows that the mask lacks. Packed keys take their ids from `ids + names`.
    """
    query_tiles = width // QUERIES  # programs that run together share their rows, in the second-level cache
    owners = (tl.program_id(0) % query_tiles).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)[None, :, None]
    places, real, nearest = _places(tl.program_id(0) // query_tiles, count, LAYERS, LANES)
    rows = _rows(ids, first, nearest)
    tile = score_tile(FORM, CAREFUL, (cells, height, quads), (operands, offsets, factor, group, width), rows, owners)
    if reduction == SCORES:
        tl.store(values + owners * count + places, tile, mask=real & (owners < query_count))
    elif reduction == COUNTS:
        threshold, kept = tl.load(values + owners), real & _is_allowed(allowed, masked, rows)
        votes = tl.where(kept, (tile > threshold).to(tl.int32) + ((tile == threshold).to(tl.int32) << 16), 0)
        votes = tl.sum(tl.sum(votes, 0, keep_dims=True), 2, keep_dims=True)
        tl.atomic_add(tally + 2 * owners, votes & 0xFFFF, sem="relaxed")
        tl.atomic_add(tally + 2 * owners + 1, votes >> 16, mask=votes > 0xFFFF, sem="relaxed")
    else:
        kept = real & _is_allowed(allowed, masked, rows)
        key = allowed_keys(tile, _rows(ids + names, first, nearest), owners, kept, limits, excluded)
        bins = blocks * BLOCK
        slots = tally + owners * bins + places % bins
        tl.atomic_max(slots, key, mask=key != NONE, sem="relaxed")


@Kernel
def rescan(
    cells: FloatPointer,
    height: tl.int32,
    quads: tl.int32,
    operands: FloatPointer,
    offsets: FloatPointer,
    factor: tl.float32,
    group: tl.int32,
    width: tl.int32,
    ids: IntPointer,
    first: tl.int32,
    count: tl.int32,
    allowed: WordPointer,
    masked: tl.int32,
    names: tl.int32,
    limits: IntPointer,
    excluded: IntPointer,
    best_keys: IntPointer,
    best_bins: IntPointer,
    k: tl.int32,
    bins: tl.int32,
    depth: tl.int32,
    found: IntPointer,
    size: tl.int64,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """found[q, i, j] = the key of the j-th row in bin `best_bins[q, i]`, for shape (Q, k, depth) of `size` keys."""
    slots, inside, nearest = _places(tl.program_id(0), size, LAYERS, LANES)
    chosen = nearest // depth
    places = tl.load(best_bins + chosen) + slots % depth * bins
    real = inside & (places < count) & (tl.load(best_keys + chosen) != NONE)
    key = tl.full(slots.shape, NONE, tl.int64)
    if tl.max(real.to(tl.int32)) > 0:  # once floors are high, most bins are empty
        rows, owners = _rows(ids, first, tl.where(real, places, 0)), chosen // k
        tile = score_tile(
            FORM, CAREFUL, (cells, height, quads), (operands, offsets, factor, group, width), rows, owners
        )
        kept = real & _is_allowed(allowed, masked, rows)
        key = allowed_keys(tile, _rows(ids + names, first, tl.where(real, places, 0)), owners, kept, limits, excluded)
    tl.store(found + slots, key, mask=inside)


@Kernel
def score_pairs(
    cells: FloatPointer,
    height: tl.int32,
    quads: tl.int32,
    operands: FloatPointer,
    offsets: FloatPointer,
    factor: tl.float32,
    group: tl.int32,
    width: tl.int32,
    owners: IntPointer,
    ids: IntPointer,
    scores: FloatPointer,
    size: tl.int64,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """scores[i] = the score of query `owners[i]` with row `ids[i]`."""
    slots, real, pairs = _places(tl.program_id(0), size, LAYERS, LANES)
    queries = operands, offsets, factor, group, width
    tile = score_tile(FORM, CAREFUL, (cells, height, quads), queries, tl.load(ids + pairs), tl.load(owners + pairs))
    tl.store(scores + slots, tile, mask=real)


VARIANTS = [
    (kernel, form, tile)
    for kernel, tile in ((scan, WIDE), (scan, NARROW), (rescan, PAIRS), (score_pairs, PAIRS))
    for form in (WEIGHTED, FRACTION, DISTANCE)
]
