"""The hash from summaries, against the xxhash library on the whole stream."""

import itertools

import numpy as np
import xxhash

from gausscore_server.kernels.cpu.xxh3 import Summary, hexdigest

DATA = np.random.default_rng(0).integers(256, size=40_000, dtype=np.uint8)


def test_every_length_across_a_block_hashes_as_in_the_library():
    for length in (0, 1, 240, 241, *range(2040, 3140)):
        assert hexdigest([Summary.of(DATA[:length], 0)]) == xxhash.xxh3_128_hexdigest(DATA[:length].data)


def test_a_stream_hashes_alike_however_it_is_cut_and_joined():
    random = np.random.default_rng(1)
    for _ in range(300):
        cuts = [0, *np.cumsum(random.choice([0, 1, 63, 1024, 2047, 2048, 3071, 5003], 7)).tolist()]
        parts = [Summary.of(DATA[start:stop], start) for start, stop in itertools.pairwise(cuts)]
        parts[1:5] = [Summary.join(parts[1:5])]
        assert hexdigest(parts) == xxhash.xxh3_128_hexdigest(DATA[: cuts[-1]].data)
