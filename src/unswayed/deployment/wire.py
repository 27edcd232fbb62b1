"""The messages between a site and the server: a fixed header, and up to a megabyte of raw bytes.

A reader supplies the buffer, whose size comes from its own model. Nothing that a sender claims is
ever allocated.
"""

import enum
import struct
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

METHOD = "/unswayed.Federation/Join"
INSTANCE = "unswayed-instance"
CHUNK = 1 << 20

_MAGIC, _VERSION = b"UNSW", 1
_HEADER = struct.Struct("<4sBBIQQ")
LARGEST_FRAME = _HEADER.size + CHUNK

KEEPALIVE = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.max_receive_message_length", LARGEST_FRAME),
]


class Kind(enum.IntEnum):
    SETUP = 1
    """JSON: the settings that a site needs."""
    FIXED = 2
    """The weights and buffers that do not train."""
    MODEL = 3
    """The weights that train, then BatchNorm's statistics."""
    UPDATE = 4
    """A site's momentum, then its BatchNorm statistics."""
    FINAL = 5
    """As MODEL, when the run is over."""


class Malformed(Exception):
    """A refusal. Its text is one of a few fixed reasons, and never quotes the sender."""


class Frame(NamedTuple):
    kind: Kind
    round: int
    total: int
    offset: int
    payload: memoryview


def bytes_of(vector: Tensor) -> memoryview:
    """A CPU vector's own memory."""
    return vector.numpy().data.cast("B") if len(vector) else memoryview(bytearray())


def encode(kind: Kind, round: int, data: bytes | memoryview) -> Iterator[bytes]:
    data = memoryview(data)
    for offset in range(0, len(data) or 1, CHUNK):
        header = _HEADER.pack(_MAGIC, _VERSION, kind, round, len(data), offset)
        yield header + data[offset : offset + CHUNK]


def decode(raw: bytes) -> Frame:
    if not _HEADER.size <= len(raw) <= LARGEST_FRAME or not raw.startswith(_MAGIC):
        raise Malformed("malformed message")
    _, version, kind, round, total, offset = _HEADER.unpack_from(raw)
    if version != _VERSION:
        raise Malformed("another version of unswayed")
    payload = memoryview(raw)[_HEADER.size :]
    # Only whole chunks, so that a message cannot be drawn out into millions of frames.
    if kind not in list(Kind) or len(payload) != min(total - offset, CHUNK):
        raise Malformed("malformed message")
    return Frame(Kind(kind), round, total, offset, payload)


def next_frame(frames: Iterator[bytes]) -> Frame:
    raw = next(frames, None)
    if raw is None:
        raise EOFError
    return decode(raw)


def chunks(first: Frame, frames: Iterator[bytes], size: int) -> Iterator[tuple[slice, memoryview]]:
    """Each piece of a message that must be `size` bytes long, with its place."""
    if first.total != size:
        raise Malformed("wrong size")
    for offset in range(0, size or 1, CHUNK):
        frame = next_frame(frames) if offset else first
        if frame[:4] != (first.kind, first.round, size, offset):
            raise Malformed("malformed message")
        yield slice(offset, offset + len(frame.payload)), frame.payload
