"""A temporary binary copy of a source's rows, in which each group is one contiguous range.

So text is parsed once in a sweep, and a worker reads only the rows of its own datasets.
"""

import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise, starmap
from pathlib import Path
from typing import BinaryIO, NamedTuple
from uuid import uuid4

import numpy as np
from numpy.typing import NDArray

from fieldfit.errors import InputError
from fieldfit.store.locking import get_sibling_path
from fieldfit.sweep.cost import cut_by_capacity
from fieldfit.sweep.folds import FOLD_KEY
from fieldfit.sweep.interrupts import FileNotVisibleError, abort_on_write_error
from fieldfit.sweep.sources import GROUP_KEY, DataSource
from fieldfit.tables import Columns

MAX_GROUPS = 100_000
CHUNK_ROW_COUNT = 2**20


class RowRange(NamedTuple):
    """Consecutive records of a row file, with one field for each column."""

    path: Path
    dtype: np.dtype[np.void]
    byte_offset: int
    row_count: int
    dictionaries: tuple[tuple[str, tuple[str, ...]], ...] = ()  # each categorical column's labels

    def select_rows(self, start: int, stop: int) -> "RowRange":
        byte_offset = self.byte_offset + start * self.dtype.itemsize
        return self._replace(byte_offset=byte_offset, row_count=min(stop, self.row_count) - start)

    def read_records(self, file: BinaryIO) -> NDArray[np.void]:
        """Read the range from `file`, which is the open `path`."""
        file.seek(self.byte_offset)
        content = file.read(self.row_count * self.dtype.itemsize)
        return np.frombuffer(content, self.dtype, self.row_count)

    def read_chunks(self, file: BinaryIO) -> Iterator[Columns]:
        for start in range(0, self.row_count, CHUNK_ROW_COUNT):
            records = self.select_rows(start, start + CHUNK_ROW_COUNT).read_records(file)
            columns = {name: records[name] for name in self.dtype.names or ()}
            for name, labels in self.dictionaries:
                columns[name] = np.array(labels, object)[columns[name]]
            yield columns


@dataclass(frozen=True)
class CopiedSource:
    """The rows of each group by its label, and the label of each code under `FOLD_KEY`."""

    groups: dict[str, RowRange]
    fold_labels: list[str]


class _SortedChunk(NamedTuple):
    """A chunk sorted by group: rows `offsets[i]` to `offsets[i + 1]` have the code `codes[i]`."""

    rows: RowRange
    codes: NDArray[np.intp]
    offsets: NDArray[np.intp]


class RowFile:
    """An append-only file in `directory`, which is created by the first source that is copied."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / uuid4().hex  # a task that runs twice writes two files

    def copy_source(self, source: DataSource) -> CopiedSource:
        """Read `source` once, and append its rows. Those of one group keep their order."""
        group_codes, fold_codes = dict[str, int](), dict[str, int]()
        label_codes = {name: dict[str, int]() for name in source.categorical}
        chunks = list[_SortedChunk]()
        for chunk, chunk_labels in source.iter_encoded_chunks():
            if not (row_count := len(chunk[source.columns[0]])):
                continue
            codes = np.zeros(row_count, np.intp)
            if source.group_columns:
                codes = _recode_labels(chunk.pop(GROUP_KEY), chunk_labels[GROUP_KEY], group_codes)
                _check_group_count(source, len(group_codes))
            if source.fold_column:
                chunk[FOLD_KEY] = _recode_labels(
                    chunk[FOLD_KEY], chunk_labels[FOLD_KEY], fold_codes
                )
            for name, known in label_codes.items():
                chunk[name] = _recode_labels(chunk[name], chunk_labels[name], known)
            chunks.append(self._append_chunk(chunk, codes))
            _check_types(source, chunks[0].rows.dtype, chunks[-1].rows.dtype)
        if not chunks:
            return CopiedSource({}, [])
        labels = list(group_codes) or [""]
        row_counts = np.zeros(len(labels), np.intp)
        for sorted_chunk in chunks:
            row_counts[sorted_chunk.codes] += np.diff(sorted_chunk.offsets)
        dictionaries = tuple((name, tuple(known)) for name, known in label_codes.items())
        rows = chunks[0].rows._replace(row_count=int(row_counts.sum()), dictionaries=dictionaries)
        if (np.diff(np.concatenate([sorted_chunk.codes for sorted_chunk in chunks])) < 0).any():
            rows = rows._replace(byte_offset=self.path.stat().st_size)
            self._merge_chunks(chunks, row_counts)
        stops = row_counts.cumsum().tolist()
        ranges = starmap(rows.select_rows, pairwise([0, *stops]))
        return CopiedSource(dict(zip(labels, ranges, strict=True)), list(fold_codes))

    def _append_chunk(self, chunk: Columns, codes: NDArray[np.intp]) -> _SortedChunk:
        records = np.empty(len(codes), [(name, values.dtype) for name, values in chunk.items()])
        order = np.argsort(codes, kind="stable") if (codes[1:] < codes[:-1]).any() else slice(None)
        for name, values in chunk.items():
            records[name] = values[order]
        row_counts = np.bincount(codes)
        present = np.flatnonzero(row_counts)
        return _SortedChunk(self._append(records), present, np.r_[0, row_counts[present].cumsum()])

    def _merge_chunks(self, chunks: list[_SortedChunk], row_counts: NDArray[np.intp]) -> None:
        """Append all the rows of `chunks` in order of their code, a block of groups at a time."""
        first_code = 0
        with self.path.open("rb") as file:
            for end_code in cut_by_capacity(row_counts, CHUNK_ROW_COUNT):
                parts, codes = [], []
                for chunk in chunks:
                    first, end = chunk.codes.searchsorted([first_code, end_code])
                    offsets = chunk.offsets[first : end + 1]
                    records = chunk.rows.select_rows(offsets[0], offsets[-1]).read_records(file)
                    if end_code - first_code == 1:  # one group, which may not fit in memory
                        self._append(records)
                    else:
                        parts.append(records)
                        codes.append(chunk.codes[first:end].repeat(np.diff(offsets)))
                if parts:
                    order = np.argsort(np.concatenate(codes), kind="stable")
                    self._append(np.concatenate(parts).take(order))
                first_code = end_code

    def _append(self, records: NDArray[np.void]) -> RowRange:
        if not self.path.parent.is_dir():
            raise FileNotVisibleError(socket.gethostname(), self.path.parent)
        with abort_on_write_error(self.path.parent), self.path.open("ab") as file:
            byte_offset = file.tell()
            file.write(records.view(np.uint8).data)
        return RowRange(self.path, records.dtype, byte_offset, len(records))


def open_row_file(path: Path) -> BinaryIO:
    """Open the `path` of a `RowRange`. Raises `FileNotVisibleError`."""
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise FileNotVisibleError(socket.gethostname(), path) from None


@contextmanager
def create_row_directory(store: Path) -> Iterator[Path]:
    """Yield an empty directory for row files beside `store`, whose lock this process holds."""
    directory = get_sibling_path(store, "rows")
    shutil.rmtree(directory, ignore_errors=True)  # a killed driver leaves it
    try:
        # Workers may run as another user. Only the owner can list the files' random names.
        with abort_on_write_error(directory):
            directory.mkdir(mode=0o733)
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _recode_labels(
    chunk_codes: NDArray[np.integer], labels: list[str], codes: dict[str, int]
) -> NDArray[np.intp]:
    """Convert indices into one chunk's `labels` to the source's `codes`, adding the new labels."""
    mapping = np.zeros(len(labels), np.intp)
    used = np.flatnonzero(np.bincount(chunk_codes)).tolist()
    mapping[used] = [codes.setdefault(labels[index], len(codes)) for index in used]
    source_codes: NDArray[np.intp] = mapping[chunk_codes]
    return source_codes


def _check_group_count(source: DataSource, group_count: int) -> None:
    if group_count > MAX_GROUPS:
        raise InputError(
            f"group_by has more than {MAX_GROUPS:,} values in {source.origin}, which is the limit. "
            "Use fewer columns, or one with fewer values."
        )


def _check_types(source: DataSource, first: np.dtype[np.void], other: np.dtype[np.void]) -> None:
    if mixed := [name for name in source.columns if first[name] != other[name]]:
        raise InputError(
            f"Column {mixed[0]!r} holds dates in some files of {source.origin} and numbers in "
            "others. Make them agree."
        )
