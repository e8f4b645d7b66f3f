"""From the lengths of a caller's lists to their offsets. NumPy's three passes would be a tenth of a small call."""

from numba import int64

from gausscore_server.kernels.interface import Ints
from gausscore_server.kernels.jit import kernel, reads, writes


@kernel(reads(int64), int64, writes(int64))
def fill_offsets(lengths: Ints, total: int, offsets: Ints) -> bool:
    """Write where each list starts and where the last ends. False if a length is negative or their sum not `total`."""
    offsets[0] = 0
    for i in range(len(lengths)):
        if not 0 <= lengths[i] <= total - offsets[i]:
            return False
        offsets[i + 1] = offsets[i] + lengths[i]
    return bool(offsets[-1] == total)
