"""What one rank writes, another reads."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gausscore_server.kernels.interface import Lists
from gausscore_server.shards.messages import FRAME_BYTES, Codec, length


def test_values_come_back_as_they_were_sent():
    arrays = [np.arange(6000, dtype=np.float32).reshape(-1, 3)[:, ::2], np.empty((0, 4), np.int64), np.uint64([2**63])]
    message = Codec().write(["é\n", None, (np.int64(3), 0.1), range(np.int64(2), 9), arrays])
    *plain, read = Codec().read(message)
    assert length(message[:FRAME_BYTES]) == len(message) > FRAME_BYTES
    assert plain == ["é\n", None, [3, 0.1], range(2, 9)]
    for sent, received in zip(arrays, read, strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)
        assert received.flags.carray


@given(st.lists(st.integers(0, 24), min_size=60))
def test_lists_that_come_again_are_not_sent_again_and_never_mistaken(order):
    lists, writer, reader = [Lists(np.array([0, 2000]), np.full(2000, i)) for i in range(25)], Codec(), Codec()
    for i in order:
        first, again = reader.read(writer.write(lists[i])), writer.write(lists[i])
        assert first.ids[0] == i
        assert len(again) == FRAME_BYTES
        assert reader.read(again) is first
