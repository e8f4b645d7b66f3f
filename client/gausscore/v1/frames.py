"""A payload's chunks as serialised messages. Going through protobuf would copy each one four more times.

Every streamed message has its `Payload` as field 15, so a message with only a chunk is a short header and the bytes.
"""

_PAYLOAD, _CHUNK = b"\x7a", b"\x12"  # the tags of fields 15 and 2
_HEADER_BYTES = 8  # for chunks from 16 KiB to just under 2 MiB


def wrap(chunk: memoryview) -> bytes:
    """The message that holds only this chunk."""
    return b"".join((_header(len(chunk)), chunk))


def unwrap(message: bytes) -> memoryview | None:
    """The chunk of a message that holds one of the usual size and nothing else; None for any other message."""
    if len(message) < _HEADER_BYTES or message[:_HEADER_BYTES] != _header(len(message) - _HEADER_BYTES):
        return None
    return memoryview(message)[_HEADER_BYTES:]


def _header(length: int) -> bytes:
    inner = _CHUNK + _varint(length)
    return _PAYLOAD + _varint(len(inner) + length) + inner


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
