"""What one rank writes, another reads."""

import numpy as np

from gausscore_server.shards.messages import FRAME_BYTES, length, read, write


def test_values_come_back_as_they_were_sent():
    arrays = [np.arange(6000, dtype=np.float32).reshape(-1, 3)[:, ::2], np.empty((0, 4), np.int64), np.uint64([2**63])]
    message = write(["é\n", None, (np.int64(3), 0.1), range(np.int64(2), 9), arrays])
    *plain, back = read(message)
    assert length(message[:FRAME_BYTES]) == len(message) > FRAME_BYTES
    assert plain == ["é\n", None, [3, 0.1], range(2, 9)]
    for sent, received in zip(arrays, back, strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)
        assert received.flags.carray
