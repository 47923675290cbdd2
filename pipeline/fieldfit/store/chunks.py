"""Zarr chunks as files: their names, their compression and checksum, and the runs that they hold.

A store is only ever written in whole chunks, so they are encoded here. That takes a twentieth of
the time of a write through zarr's event loop.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Literal

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8, zstd
from numpy.typing import NDArray

type RunIndex = tuple[int, ...]
"""A position along each run dimension: `dataset`, and then each swept setting."""
type DataType = Literal["str", "float64", "int64", "bool"]

COMPRESSION_LEVEL = -1
"""Negative levels skip entropy coding, which saves a twentieth of the bytes of a density."""
CHECKSUM_SIZE = 4
METADATA_FILE = "zarr.json"


class ChecksumError(Exception):
    """Stored bytes do not match their checksum."""


@dataclass(frozen=True)
class KeyEncoding:
    """One of zarr's ways to name the file of a chunk."""

    name: Literal["default", "v2"]
    separator: Literal[".", "/"]

    def format_key(self, chunk_index: Sequence[int]) -> str:
        """Return the file name for a position in the array's grid of chunks.

        >>> PREFIXED_KEYS.format_key((3, 0)), BARE_KEYS.format_key((3, 0))
        ('c.3.0', '3.0')
        """
        key = self.separator.join(map(str, chunk_index))
        return f"c{self.separator}{key}" if self.name == "default" else key


PREFIXED_KEYS = KeyEncoding("default", ".")
BARE_KEYS = KeyEncoding("v2", ".")
NESTED_KEYS = KeyEncoding("default", "/")


def encode_chunk(values: NDArray[Any]) -> bytes:
    """Return the file content for numbers, or for text in an object array."""
    flat = values.ravel()
    compressed = compress(VLenUTF8().encode(flat) if flat.dtype == object else flat)
    return compressed + compute_checksum(compressed)


def read_chunk(path: Path, data_type: DataType) -> NDArray[Any]:
    """Return a chunk's values, flat. Raises `FileNotFoundError` or `ChecksumError`."""
    content = decompress(verify_checksum(path.read_bytes()))
    if data_type == "str":
        return np.asarray(VLenUTF8().decode(content))
    return np.frombuffer(content, data_type)


def compress(content: bytes | NDArray[Any]) -> bytes:
    """Return a Zstandard frame. The GIL is released meanwhile."""
    return bytes(zstd.compress(content, COMPRESSION_LEVEL))


def decompress(content: bytes) -> bytes:
    return bytes(zstd.decompress(content))


def compute_checksum(content: bytes) -> bytes:
    """Return the CRC-32C of `content`, as zarr's `crc32c` codec appends it."""
    return int(google_crc32c.value(content)).to_bytes(CHECKSUM_SIZE, "little")


def verify_checksum(content: bytes) -> bytes:
    """Return `content` without the checksum at its end. Raises `ChecksumError` on a mismatch."""
    payload = content[:-CHECKSUM_SIZE]
    if not payload or content[-CHECKSUM_SIZE:] != compute_checksum(payload):
        raise ChecksumError
    return payload


def choose_block_shape(shape: Sequence[int], max_run_count: int) -> RunIndex:
    """Return the shape of a *block*: the runs that share a chunk, at most `max_run_count`.

    A block holds consecutive runs of a sweep of `shape`. A small sweep gets space to grow.

    >>> choose_block_shape((100, 8), 64), choose_block_shape((1, 3), 64)
    ((7, 8), (4, 3))
    """
    block_shape = list(shape)
    while prod(block_shape) > max_run_count:
        axis = next(axis for axis, size in enumerate(block_shape) if size > 1)
        block_shape[axis] = -(-block_shape[axis] // 2)
    while prod(block_shape) * 8 <= max_run_count:
        block_shape[block_shape.index(min(block_shape))] *= 2
    return tuple(block_shape)


def iter_blocks(shape: Sequence[int], block_shape: Sequence[int]) -> Iterator[RunIndex]:
    """Yield the index of each block of a sweep of `shape`."""
    return np.ndindex(*(-(-size // step) for size, step in zip(shape, block_shape, strict=True)))


def get_block_region(block_index: RunIndex, block_shape: Sequence[int]) -> tuple[slice, ...]:
    """Return the runs of one block. The slices may extend beyond the sweep's shape."""
    pairs = zip(block_index, block_shape, strict=True)
    return tuple(slice(position * size, (position + 1) * size) for position, size in pairs)


def locate_run(index: RunIndex, block_shape: Sequence[int]) -> tuple[RunIndex, RunIndex]:
    """Return the index of a run's block, and the run's index within that block."""
    block_index, offset = zip(*map(divmod, index, block_shape, strict=True), strict=True)
    return block_index, offset


def list_indices(mask: NDArray[np.bool_]) -> list[RunIndex]:
    """Return the indices at which `mask` is true."""
    return list(map(tuple, np.argwhere(mask).tolist()))
