"""The screen's CUDA kernels: `mark` marks the pairs that their intervals leave in doubt, and `rescore` scores them.

The marks are a bit for each pair, in words of 32 rows, and never leave the device. Tensor cores multiply
bytes alone, so a probe's weights come as 128·high + low, and a tile takes two products with the same codes.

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
from gausscore_server.kernels.screen import interval

WORD = tl.constexpr(32)
DEPTH = tl.constexpr(64)
"""Features in a step of the product. Past a row's end come the next row's codes, which meet weights of zero."""
CODE_ALIGNMENT: int = ALIGNMENT.value
"""A row of codes is padded to a multiple of this many bytes."""
ABOVE, TIED, DOUBTFUL, FOUND, TALLIES = map(tl.constexpr, range(5))
"""The columns of `tally`, which has a row for each query."""
ANY_FORM = WEIGHTED  # `mark` is the same for all

MANY = Tile(layers=1, queries=64, lanes=128)
FEW = Tile(layers=1, queries=16, lanes=128)  # the least that a tensor core takes; memory limits the speed

_interval = inline(FunctionType(interval.__code__, {"__name__": interval.__module__, "Any": tl.tensor}))


@inline
def _load(at: tl.tensor) -> tl.tensor:
    """With `tl.load`, Triton would move a whole tile out of the tensor cores' layout to meet the values."""
    if INTERPRETED:
        return tl.load(at)
    else:
        return tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [at.to(tl.int64)], tl.float32, True, 1)


@inline
def _five(at: tl.tensor) -> tl.tuple:
    return _load(at), _load(at + 1), _load(at + 2), _load(at + 3), _load(at + 4)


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
    FORM: tl.constexpr,
    LAYERS: tl.constexpr,
    QUERIES: tl.constexpr,
    LANES: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Tally the rows surely ABOVE a query's high threshold. Mark the rest as DOUBTFUL, unless surely below its low.

    `row_codes` is (rows, pitch · ALIGNMENT) and `row_extras` (rows, 5); `weights` is (width, 2, steps · DEPTH),
    `probe_extras` (width, 10) and `thresholds` (2, width); `marks` is (width, words). The mask is as in `scans`.
    """
    query_tiles = (width + QUERIES - 1) // QUERIES  # programs that run together share their rows
    tile = tl.program_id(0) // query_tiles
    asked = tl.program_id(0) % query_tiles * QUERIES + tl.arange(0, QUERIES)[:, None]
    owners = tl.minimum(asked, width - 1)
    rows = first.to(tl.int64) + tile * LANES + tl.arange(0, LANES)[None, :]

    code = row_codes + rows * (pitch * ALIGNMENT) + tl.arange(0, DEPTH)[:, None]
    weight = weights + owners * (2 * steps * DEPTH) + tl.arange(0, DEPTH)[None, :]
    high, low = tl.full((QUERIES, LANES), 0, tl.int32), tl.full((QUERIES, LANES), 0, tl.int32)
    for step in range(loop_bound(steps)):
        some = tl.load(code + step * DEPTH)
        high = tl.dot(tl.load(weight + step * DEPTH), some, high, out_dtype=tl.int32)
        low = tl.dot(tl.load(weight + (steps + step) * DEPTH), some, low, out_dtype=tl.int32)

    dot, probe = ((high << 7) + low).to(tl.float32), probe_extras + owners * 10
    lower, upper = _interval(fma, dot, _five(row_extras + rows * 5), _five(probe), _five(probe + 5))
    above = _words(lower > _load(thresholds + width + owners), QUERIES, LANES)
    below = _words(upper < _load(thresholds + owners), QUERIES, LANES)

    slots = tile * (LANES // WORD) + tl.arange(0, LANES // WORD)[None, :]
    inside, left = (asked < width) & (slots < words), count - slots * WORD
    real = tl.where(inside, tl.where(left < WORD, (1 << left % WORD) - 1, -1), 0)
    word = allowed + (first // WORD + tl.minimum(slots, words - 1)) * masked  # the run may start within a word
    both = read_words(word + 1).to(tl.int64) << WORD | read_words(word).to(tl.uint32, bitcast=True).to(tl.int64)
    real &= (both >> first % WORD).to(tl.int32)
    doubtful = real & ~(above | below)
    tl.store(marks + owners.to(tl.int64) * words + slots, doubtful, mask=inside)
    _add_bits(tally + owners * TALLIES + ABOVE, real & above)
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
VARIANTS = [(mark, ANY_FORM, MANY), (mark, ANY_FORM, FEW)]
VARIANTS += [(rescore, form, PAIRS) for form in (WEIGHTED, FRACTION, DISTANCE)]
