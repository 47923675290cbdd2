"""Keeps chunks of rows for repeated passes, so that a source is read and parsed only once."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import IO, Any

from fieldfit.errors import InputError

MAX_CACHED_ROWS = 2**22
"""Rows that one cache keeps in memory: 34 MB for each column, which leaves most of a worker's
1.5 GB to the reader and to transformed copies."""

type ChunkLoader[Chunk] = Callable[[], Chunk]


class ChunkCache:
    """Holds chunks in memory up to `max_row_count` rows, and in an anonymous file beyond that.

    The file has no name, so the system frees it with the last loader, or when the process exits.

    >>> cache = ChunkCache(max_row_count=2)
    >>> loaders = [cache.add(chunk, len(chunk)) for chunk in ([1, 2], [3])]
    >>> [load() for load in loaders], cache.has_spilled
    ([[1, 2], [3]], True)
    """

    def __init__(self, max_row_count: int | None = None) -> None:
        self.has_spilled = False
        self._max_row_count = MAX_CACHED_ROWS if max_row_count is None else max_row_count
        self._row_count = 0
        self._lock = threading.Lock()

    def add[Chunk](self, chunk: Chunk, row_count: int) -> ChunkLoader[Chunk]:
        """Store `chunk`, and return a function that loads it.

        The first chunk stays in memory whatever its size, since it may be the caller's whole table.
        """
        with self._lock:
            if not self._row_count or self._row_count + row_count <= self._max_row_count:
                self._row_count += row_count
                return lambda: chunk
            try:
                offset = self._file.seek(0, 2)
                pickle.dump(chunk, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()
            except OSError as error:
                raise InputError(
                    f"Rows beyond the first {self._max_row_count:,} cannot be written to a "
                    f"temporary file: {error}. Set TMPDIR to a directory with more free space."
                ) from error
            self.has_spilled = True
            return partial(self._load, offset)

    def _load(self, offset: int) -> Any:
        with self._lock:
            self._file.seek(offset)
            return pickle.load(self._file)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file
