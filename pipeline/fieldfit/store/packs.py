"""Pack files: the documents of a batch of fits in one file, which costs one fsync.

A pack is a sequence of records. Each is its length in 8 bytes, a payload, and the payload's
CRC-32C. A payload is a document in MessagePack, or the Zstandard frame of a large array, to which
later documents refer by its offset. Equal large arrays, such as the counts of one dataset under
many priors, are written once. Numbers are little-endian. Nothing in a pack can run code.
"""

import os
import secrets
import struct
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgpack
import numpy as np
from numpy.typing import NDArray

from fieldfit.atomic import open_atomic
from fieldfit.store.chunks import (
    CHECKSUM_SIZE,
    ChecksumError,
    compress,
    compute_checksum,
    decompress,
    verify_checksum,
)
from fieldfit.store.variables import DETAILS

type Document = dict[str, Any]
"""Nested dictionaries and lists of None, booleans, numbers, text and numeric arrays."""

PACK_DIRECTORY = f"{DETAILS}/pack"
"""That of the scalar `pack`. Zarr warns of other files in a group, but not in an array."""
PACK_SUFFIX = ".pack"
MAX_INLINE_BYTES = 2**14
"""Smaller arrays stay uncompressed in their document, which is then encoded without releasing the
GIL. Regaining the GIL from a busy thread can take 5 ms."""
WRITE_BUFFER_BYTES = 2**20
LENGTH = struct.Struct("<Q")
ARRAY_HEADER = struct.Struct("<3sB")
"""The dtype, as in `<f8`, and the number of dimensions. The shape follows, as 8-byte integers."""


class Extension(IntEnum):
    """The codes of MessagePack's extension types."""

    INLINE_ARRAY = 1
    ARRAY_REFERENCE = 2
    LARGE_INTEGER = 3


def get_pack_path(store: Path, pack_id: int) -> Path:
    return store / PACK_DIRECTORY / f"{pack_id:016x}{PACK_SUFFIX}"


def write_pack(store: Path, documents: Iterable[Document]) -> tuple[int, list[int]]:
    """Write a new pack durably. Return its identifier, and the offset of each document."""
    pack_id = secrets.randbits(63)
    with open_atomic(get_pack_path(store, pack_id)) as file:
        writer = _PackWriter(file)
        offsets = list(map(writer.write_document, documents))
        writer.flush()
    return pack_id, offsets


def read_document(path: Path, offset: int) -> Document:
    """Return one document of a pack. Raises `FileNotFoundError` or `ChecksumError`."""
    with path.open("rb") as file:
        document: Document = msgpack.unpackb(
            _read_record(file, offset),
            ext_hook=partial(_decode_extension, file),
            unicode_errors="surrogatepass",
        )
    return document


def find_valid_offsets(path: Path, offsets: Iterable[int]) -> set[int]:
    """Return those `offsets` whose documents, and the arrays that they refer to, are intact."""
    offsets, valid_offsets = set(offsets), set[int]()
    with suppress(FileNotFoundError, ChecksumError), path.open("rb") as file:
        while (offset := file.tell()) <= max(offsets):
            _read_record(file, offset)
            valid_offsets.add(offset)
    for offset in offsets - valid_offsets:  # these follow a damaged record, and may refer to it
        with suppress(FileNotFoundError, ChecksumError):
            read_document(path, offset)
            valid_offsets.add(offset)
    return offsets & valid_offsets


class _PackWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size, self._buffer = file, 0, bytearray()
        self._packer = msgpack.Packer(default=self._encode_value, unicode_errors="surrogatepass")
        self._large_arrays: dict[tuple[bytes, int], tuple[NDArray[Any], int]] = {}

    def write_document(self, document: Document) -> int:
        return self._write_record(self._packer.pack(document))

    def flush(self) -> None:
        self._file.write(self._buffer)
        self._buffer.clear()

    def _write_record(self, payload: bytes) -> int:
        offset = self._size
        self._size += LENGTH.size + len(payload) + CHECKSUM_SIZE
        self._buffer += LENGTH.pack(len(payload) + CHECKSUM_SIZE)
        if len(payload) > MAX_INLINE_BYTES:  # a write releases the GIL, and a copy would hold it
            self.flush()
            self._file.write(payload)
        else:
            self._buffer += payload
        self._buffer += compute_checksum(payload)
        if len(self._buffer) > WRITE_BUFFER_BYTES:
            self.flush()
        return offset

    def _encode_value(self, value: object) -> object:
        """Convert what MessagePack has no type for."""
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, int):
            return msgpack.ExtType(Extension.LARGE_INTEGER, str(value).encode())
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            raise TypeError(f"A store cannot hold {value!r}.")
        header = ARRAY_HEADER.pack(value.dtype.str.encode(), value.ndim)
        header += struct.pack(f"<{value.ndim}Q", *value.shape)
        if value.nbytes <= MAX_INLINE_BYTES:
            return msgpack.ExtType(Extension.INLINE_ARRAY, header + value.tobytes())
        offset = self._write_large_array(header, value)
        return msgpack.ExtType(Extension.ARRAY_REFERENCE, header + LENGTH.pack(offset))

    def _write_large_array(self, header: bytes, array: NDArray[Any]) -> int:
        bits = array.ravel().view(f"u{array.itemsize}")
        key = header, int(bits.sum())
        if key not in self._large_arrays or not np.array_equal(self._large_arrays[key][0], bits):
            self._large_arrays[key] = bits, self._write_record(compress(bits))
        return self._large_arrays[key][1]


def _read_record(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    length = int.from_bytes(file.read(LENGTH.size), "little")
    if length > os.fstat(file.fileno()).st_size:
        raise ChecksumError
    return verify_checksum(file.read(length))


def _decode_extension(file: BinaryIO, code: int, data: bytes) -> int | NDArray[Any]:
    if Extension(code) is Extension.LARGE_INTEGER:
        return int(data)
    dtype, ndim = ARRAY_HEADER.unpack_from(data)
    shape = struct.unpack_from(f"<{ndim}Q", data, ARRAY_HEADER.size)
    content = data[ARRAY_HEADER.size + ndim * LENGTH.size :]
    if code == Extension.ARRAY_REFERENCE:
        content = decompress(_read_record(file, *LENGTH.unpack(content)))
    return np.frombuffer(content, dtype.rstrip(b"\0").decode()).reshape(shape).copy()
