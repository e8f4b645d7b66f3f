"""The screen's CUDA kernels: `mark` marks the pairs that their intervals leave in doubt, and `rescore` scores them.

The marks are a bit for each pair, in words of 32 rows, and never leave the device.

Loads need no masks: lanes past the last query repeat it, and the table of codes has a tile of spare rows.
"""

from types import FunctionType

import triton.language as tl

from gausscore_server.kernels.arithmetic import DISTANCE, FRACTION, WEIGHTED
from gausscore_server.kernels.cuda.jit import (
    ALIGNMENT,
    INTERPRETED,
    BytePointer,
    FloatPointer,
    IntPointer,
    Kernel,
    Tile,
    WordPointer,
    inline,
    loop_bound,
)
from gausscore_server.kernels.cuda.scans import COUNTS, NONE, PAIRS, allowed_keys, read_words
from gausscore_server.kernels.cuda.tiles import as_bits, fma, score_tile
from gausscore_server.kernels.screen import (
    ALL_EXTRAS,
    EXACT_EXTRAS,
    LOWER,
    PROBE_EXTRAS,
    UPPER,
    exact_bound,
    with_remainders,
)

WORD = tl.constexpr(32)
DEPTH = tl.constexpr(64)
"""Features in a step of the product. Past a row's end come the next row's codes, which meet weights of zero."""
CODE_ALIGNMENT: int = ALIGNMENT.value
"""A row of codes is padded to a multiple of this many bytes."""
ABOVE, TIED, DOUBTFUL, FOUND, TALLIES = map(tl.constexpr, range(5))
"""The columns of `tally`, which has a row for each query."""
EXACT, INEXACT = DISTANCE, WEIGHTED
"""The forms that `mark` is compiled for, which stand for any expansion without remainders and any with them."""

MANY = Tile(layers=1, queries=64, lanes=128)
FEW = Tile(layers=1, queries=16, lanes=128)  # the least that a tensor core takes; memory limits the speed

_EXACT, _EXACT_EXTRAS, _ALL_EXTRAS = map(tl.constexpr, (EXACT, EXACT_EXTRAS, ALL_EXTRAS))
_UPPER, _LOWER, _PROBE_EXTRAS = map(tl.constexpr, (UPPER, LOWER, PROBE_EXTRAS))
_exact_bound, _with_remainders = (
    inline(FunctionType(function.__code__, {"__name__": function.__module__, "Any": tl.tensor}))
    for function in (exact_bound, with_remainders)
)


@inline
def _load(at: tl.tensor) -> tl.tensor:
    """With `tl.load`, Triton would move a whole tile out of the tensor cores' layout to meet the values."""
    if INTERPRETED:
        return tl.load(at)
    else:
        return tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [at.to(tl.int64)], tl.float32, True, 1)


@inline
def _bound(dot: tl.tensor, row: tl.tensor, factors: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """A bound on a tile's scores, from pointers to its rows' extras and to its queries' six factors."""
    own = _load(factors), _load(factors + 1), _load(factors + 2), _load(factors + 3)
    bound = _exact_bound(fma, dot, (_load(row), _load(row + 1), _load(row + 2)), own)
    if FORM != _EXACT:
        bound = _with_remainders(fma, bound, (_load(row + 4), _load(row + 5)), (_load(factors + 4), _load(factors + 5)))
    return bound


@inline
def _words(flags: tl.tensor, QUERIES: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    bits = tl.where(flags, 1 << tl.arange(0, LANES)[None, :] % WORD, 0)
    return tl.sum(tl.reshape(bits, (QUERIES, LANES // WORD, WORD)), 2)


@inline
def _add_bits(totals: tl.tensor, words: tl.tensor) -> None:
    """Add to each query's total the number of ones in its words."""
    twos = words - (words >> 1 & 0x55555555)
    fours = (twos & 0x33333333) + (twos >> 2 & 0x33333333)
    ones = tl.sum(((fours + (fours >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24, 1, keep_dims=True)
    tl.atomic_add(totals, ones, mask=ones > 0, sem="relaxed")


@Kernel
def mark(
    row_codes: BytePointer,
    row_extras: FloatPointer,
    pitch: tl.int32,
    weights: BytePointer,
    probe_extras: FloatPointer,
    width: tl.int32,
    steps: tl.int32,
    thresholds: FloatPointer,
    first: tl.int32,
    count: tl.int32,
    allowed: WordPointer,
    masked: tl.int32,
    marks: WordPointer,
    words: tl.int32,
    tally: IntPointer,
    reduction: tl.int32,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Mark as DOUBTFUL the rows not surely below a query's threshold. COUNTS tallies those surely ABOVE instead.

    `row_codes` is (rows, pitch · ALIGNMENT) and `row_extras` (rows, extras); `weights` is (width, steps · DEPTH),
    `probe_extras` (width, PROBE_EXTRAS) and `marks` (width, words). The mask is as in `scans`.
    """
    query_tiles = (width + QUERIES - 1) // QUERIES  # programs that run together share their rows
    tile = tl.program_id(0) // query_tiles
    asked = tl.program_id(0) % query_tiles * QUERIES + tl.arange(0, QUERIES)[:, None]
    owners = tl.minimum(asked, width - 1)
    rows = first.to(tl.int64) + tile * LANES + tl.arange(0, LANES)[None, :]

    code = row_codes + rows * (pitch * ALIGNMENT) + tl.arange(0, DEPTH)[:, None]
    weight = weights + owners * (steps * DEPTH) + tl.arange(0, DEPTH)[None, :]
    total = tl.full((QUERIES, LANES), 0, tl.int32)
    for step in range(loop_bound(steps)):
        total = tl.dot(tl.load(weight + step * DEPTH), tl.load(code + step * DEPTH), total, out_dtype=tl.int32)
    dot, threshold = total.to(tl.float32), _load(thresholds + owners)
    row, factors = (
        row_extras + rows * (_EXACT_EXTRAS if FORM == _EXACT else _ALL_EXTRAS),
        probe_extras + owners * _PROBE_EXTRAS,
    )
    below = _words(_bound(dot, row, factors + _UPPER, FORM) < threshold, QUERIES, LANES)
    if FORM != _EXACT:  # its rows' extras are too many to wait in the registers until a branch is taken
        above = _words(_bound(dot, row, factors + _LOWER, FORM) > threshold, QUERIES, LANES)

    slots = tile * (LANES // WORD) + tl.arange(0, LANES // WORD)[None, :]
    inside, left = (asked < width) & (slots < words), count - slots * WORD
    real = tl.where(inside, tl.where(left < WORD, (1 << left % WORD) - 1, -1), 0)
    word = allowed + (first // WORD + tl.minimum(slots, words - 1)) * masked  # the run may start within a word
    both = read_words(word + 1).to(tl.int64) << WORD | read_words(word).to(tl.uint32, bitcast=True).to(tl.int64)
    real &= (both >> first % WORD).to(tl.int32)
    doubtful = real & ~below
    if reduction == COUNTS:
        if FORM == _EXACT:
            above = _words(_bound(dot, row, factors + _LOWER, FORM) > threshold, QUERIES, LANES)
        _add_bits(tally + owners * TALLIES + ABOVE, real & above)
        doubtful &= ~above
    tl.store(marks + owners.to(tl.int64) * words + slots, doubtful, mask=inside)
    _add_bits(tally + owners * TALLIES + DOUBTFUL, doubtful)


@Kernel
def rescore(
    cells: FloatPointer,
    height: tl.int32,
    quads: tl.int32,
    operands: FloatPointer,
    offsets: FloatPointer,
    factor: tl.float32,
    group: tl.int32,
    width: tl.int32,
    query_count: tl.int32,
    thresholds: FloatPointer,
    first: tl.int32,
    marks: WordPointer,
    words: tl.int32,
    tally: IntPointer,
    most: tl.int32,
    reduction: tl.int32,
    limits: IntPointer,
    excluded: IntPointer,
    found: IntPointer,
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Score the marked pairs of each query that has at `most` so many. A lane takes a word, one mark at a time.

    COUNTS tallies the scores ABOVE the query's threshold and TIED with it. BEST appends packed keys to
    `found`, (query_count, most).
    """
    query_tiles = (query_count + QUERIES - 1) // QUERIES
    asked = (tl.program_id(0) % query_tiles).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)[:, None]
    slots = tl.program_id(0) // query_tiles * LANES + tl.arange(0, LANES)[None, :]
    owners = tl.minimum(asked, query_count - 1)
    own_tally = tally + owners * TALLIES
    going = (asked < query_count) & (tl.load(own_tally + DOUBTFUL) <= most)
    word = tl.load(marks + owners * words + slots, mask=going & (slots < words), other=0)
    queries = operands, offsets, factor, group, width
    while tl.max((word != 0).to(tl.int32)) > 0:
        real, lowest = word != 0, word & -word
        bit = (as_bits(lowest.to(tl.float32)) >> 23 & 0xFF) - 127
        rows = first + tl.where(real, slots * WORD + bit, 0)
        scores = score_tile(FORM, CAREFUL, (cells, height, quads), queries, rows, owners)
        tallies = tl.broadcast_to(own_tally, (QUERIES, LANES))
        if reduction == COUNTS:
            threshold = tl.load(thresholds + owners)
            column = tl.where(scores > threshold, ABOVE, TIED)
            tl.atomic_add(tallies + column, 1, mask=real & (scores >= threshold), sem="relaxed")
        else:
            key = allowed_keys(scores, rows, owners, real, limits, excluded)
            place = tl.atomic_add(tallies + FOUND, 1, mask=key != NONE, sem="relaxed")
            tl.store(found + owners * most + place, key, mask=key != NONE)
        word ^= lowest


LEAST_CAPABILITY = 80
"""For an older GPU, such as a T4, Triton cannot compile the int8 product."""
VARIANTS = [(mark, form, tile) for form in (EXACT, INEXACT) for tile in (MANY, FEW)]
VARIANTS += [(rescore, form, PAIRS) for form in (WEIGHTED, FRACTION, DISTANCE)]
