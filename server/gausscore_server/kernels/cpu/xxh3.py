"""XXH3-128 of a long stream, computed from summaries of its parts, so that a part which stays need not be read again.

XXH3 adds up each block of 1,024 bytes in eight numbers that depend on that block alone, and then scrambles those into
its state. A summary keeps those sums, which are a sixteenth of the bytes. The xxhash library does not expose them. The
result is that library's, bit for bit; the algorithm is in doc/xxhash_spec.md of the xxHash project.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash
from llvmlite import ir
from numba import uint8, uint64, void
from numba.extending import intrinsic
from numpy.typing import NDArray

from gausscore_server.kernels.jit import kernel, reads, writes

Words = NDArray[np.uint64]
BLOCK_BYTES, _STRIPE_BYTES, _LANES, _STRIPES = 1024, 64, 8, 16
_VECTOR = ir.VectorType(ir.IntType(64), _LANES)
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIMES_32 = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
_PRIMES_64 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5
_START = _PRIMES_32[2], *_PRIMES_64[:4], _PRIMES_32[1], _PRIMES_64[4], _PRIMES_32[0]
_LOW, _HALF, _MASK = np.uint64(0xFFFFFFFF), np.uint64(32), 2**64 - 1


class Summary(NamedTuple):
    """A part of a stream: the bytes before its first whole block, the sums of its blocks, and the bytes after them."""

    head: bytes
    sums: Words
    tail: bytes

    @staticmethod
    def of(values: NDArray[Any], position: int) -> "Summary":
        """Of a contiguous array that starts so many bytes into the stream. Its last block stays in the tail."""
        data, start = values.reshape(-1).view(np.uint8), -position % BLOCK_BYTES
        stop = start + ((len(data) - start) // BLOCK_BYTES - 1) * BLOCK_BYTES
        if stop <= start:
            return Summary(data.tobytes(), _NO_SUMS, b"")
        return Summary(data[:start].tobytes(), _sums(data[start:stop]), data[stop:].tobytes())

    @staticmethod
    def join(parts: Iterable["Summary"]) -> "Summary":
        head, sums, tail = _chain(parts)
        return Summary(head, np.concatenate([_NO_SUMS, *sums]), tail)

    @property
    def size(self) -> int:
        """How many bytes it stands for."""
        return len(self.head) + BLOCK_BYTES * len(self.sums) + len(self.tail)


def hexdigest(parts: list[Summary]) -> str:
    """The hash of the stream that consists of these parts."""
    head, sums, tail = _chain(parts)
    if not sums:
        return xxhash.xxh3_128_hexdigest(head)
    state, whole = np.array(_START, np.uint64), (len(tail) - 1) // BLOCK_BYTES * BLOCK_BYTES
    for each in (_sums(head), *sums, _sums(tail[:whole])):
        _scramble(each, _secret(128), state)
    stripes = (len(tail) - whole - 1) // _STRIPE_BYTES
    state += _sum_stripes(tail[whole : whole + stripes * _STRIPE_BYTES], _KEYS[:stripes])
    state += _sum_stripes(tail[-_STRIPE_BYTES:], _secret(121))
    length = sum(part.size for part in parts)
    return f"{_merge(state, 117, ~(length * _PRIMES_64[1])):016x}{_merge(state, 11, length * _PRIMES_64[0]):016x}"


def _chain(parts: Iterable[Summary]) -> tuple[bytes, list[Words], bytes]:
    """Like a summary of all the parts, with its sums in pieces."""
    head, sums, loose = b"", list[Words](), b""
    for part in parts:
        loose += part.head
        if len(part.sums):
            head, sums = (head, [*sums, _sums(loose), part.sums]) if sums else (loose, [part.sums])
            loose = part.tail
    return (head, sums, loose) if sums else (loose, sums, b"")


def _secret(start: int) -> Words:
    return np.frombuffer(_SECRET[start : start + _STRIPE_BYTES], np.uint64)


def _sums(blocks: bytes | NDArray[np.uint8]) -> Words:
    sums = np.empty((len(blocks) // BLOCK_BYTES, _LANES), np.uint64)
    _sum_blocks(np.frombuffer(blocks, np.uint8), _KEYS, sums)
    return sums


def _sum_stripes(data: bytes, keys: Words) -> Words:
    words = np.frombuffer(data, np.uint64).reshape(-1, _LANES)
    keyed = words ^ keys
    total: Words = ((keyed & _LOW) * (keyed >> _HALF) + words[:, np.arange(_LANES) ^ 1]).sum(0)
    return total


def _merge(state: Words, secret_start: int, total: int) -> int:
    """One half of the hash."""
    keyed = (state ^ _secret(secret_start)).tolist()
    for first, second in zip(keyed[::2], keyed[1::2], strict=True):
        total += (first * second & _MASK) ^ (first * second >> 64)
    total &= _MASK
    total = (total ^ total >> 37) * 0x165667919E3779F9 & _MASK
    return total ^ total >> 32


def _vector_at(builder: Any, array: Any, index: Any) -> Any:
    return builder.gep(builder.bitcast(array.data, _VECTOR.as_pointer()), [index])


@intrinsic
def _sum_block(_: Any, data: Any, keys: Any, sums: Any, block: Any) -> Any:
    """`_sum_stripes` for one block, in vectors of eight lanes, which the compiler does not find by itself."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data, keys, sums = (context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(3))
        block, plain, products = arguments[3], _VECTOR(0), _VECTOR(0)
        for stripe in map(block.type, range(_STRIPES)):
            place = builder.add(builder.mul(block, block.type(_STRIPES)), stripe)
            words = builder.load(_vector_at(builder, data, place), align=1)
            keyed = builder.xor(words, builder.load(_vector_at(builder, keys, stripe), align=1))
            halves = builder.and_(keyed, _VECTOR(int(_LOW))), builder.lshr(keyed, _VECTOR(int(_HALF)))
            plain, products = builder.add(plain, words), builder.add(products, builder.mul(*halves))
        neighbours = ir.VectorType(ir.IntType(32), _LANES)([lane ^ 1 for lane in range(_LANES)])
        total = builder.add(products, builder.shuffle_vector(plain, plain, neighbours))
        builder.store(total, _vector_at(builder, sums, block), align=1)

    return void(data, keys, sums, block), generate


@kernel(reads(uint8), reads(uint64, 2), writes(uint64, 2))
def _sum_blocks(data: NDArray[np.uint8], keys: Words, sums: Words) -> None:
    for block in range(len(sums)):
        _sum_block(data, keys, sums, block)


@kernel(reads(uint64, 2), reads(uint64), writes(uint64))
def _scramble(sums: Words, keys: Words, state: Words) -> None:
    for block in range(len(sums)):
        for lane in range(_LANES):
            value = state[lane] + sums[block, lane]
            state[lane] = (value ^ (value >> np.uint64(47)) ^ keys[lane]) * np.uint64(_PRIMES_32[0])


_KEYS = np.stack([_secret(8 * stripe) for stripe in range(_STRIPES)])
_NO_SUMS = np.empty((0, _LANES), np.uint64)
