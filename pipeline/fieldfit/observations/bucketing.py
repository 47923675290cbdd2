"""Reads sources once, and pads those of similar size into arrays of shape (member, row)."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.errors import InputError
from fieldfit.observations.chunk_cache import ChunkCache
from fieldfit.observations.dates import to_numbers
from fieldfit.observations.padding import Selection
from fieldfit.observations.sketch import MAX_COMPLETE_ROWS
from fieldfit.tables import Columns
from fieldfit_kernels.backend import Array, Device, get_device_namespace

ChunkFactory = Callable[[], Iterable[Columns]]
"""A source: each call yields the same chunks of one dataset."""

MAX_BUCKET_ENTRIES = {"cpu": 2**17, "gpu": 2**24}
"""Members times padded rows. An array of 1 MB stays in a CPU's cache, and one of 134 MB makes a
GPU's launch overhead negligible."""
SIZE_CLASS_BITS = {"cpu": 1, "gpu": 2}
"""Row counts in a bucket differ by less than 2 to this power. A CPU pays for padding, and a GPU
for the number of buckets."""
MIN_SIZE_CLASS = 64
"""Datasets of up to this many rows share a bucket, since their padding costs less than another."""


@dataclass(frozen=True)
class PaddedColumns:
    """Unvalidated columns of shape (member, row). Padding repeats a member's last row."""

    columns: dict[str, Array]
    is_row: Array | None
    """False on padding, or None if there is no padding."""


@dataclass(frozen=True)
class Bucket:
    """Small sources as one chunk, or one large source in its own chunks."""

    indices: np.ndarray
    """(member,): each member's index among the sources."""
    dates: frozenset[str]
    iter_chunks: Callable[[], Iterator[PaddedColumns]]


class _SmallSource(NamedTuple):
    source_index: int
    row_count: int
    chunks: list[Columns]


def iter_buckets(
    sources: Sequence[ChunkFactory],
    settings: Settings,
    device: Device,
    errors: dict[int, InputError],
    cache: ChunkCache | None,
) -> Iterator[Bucket]:
    """Yield every source in some bucket, or else add the error of reading it to `errors`.

    Large sources are copied to `cache`. Without one they are read again in each pass, and their
    bucket's `iter_chunks` may raise `InputError`.
    """
    names, axes, bits = settings.columns, settings.axes, SIZE_CLASS_BITS[device]
    pending = defaultdict[tuple[int, frozenset[str]], list[_SmallSource]](list)
    for index, source in enumerate(sources):
        try:
            remaining_chunks = iter(source())
            chunks, row_count = _read_head(remaining_chunks, names[0])
            if row_count > MAX_COMPLETE_ROWS and cache:
                source = _cache_chunks(chain(chunks, remaining_chunks), names, cache)
        except InputError as error:
            errors[index] = error
            continue
        dates = frozenset([n for chunk in chunks for n in axes if chunk[n].dtype.kind == "M"])
        if row_count > MAX_COMPLETE_ROWS:
            yield Bucket(np.array([index]), dates, partial(_stream_chunks, source, names, device))
            continue
        size_class = -(-(max(row_count, MIN_SIZE_CLASS) - 1).bit_length() // bits) * bits
        key = (size_class if row_count else 0), dates
        pending[key].append(_SmallSource(index, row_count, chunks))
        if (len(pending[key]) + 1) << size_class > MAX_BUCKET_ENTRIES[device]:
            yield _pad_sources(pending.pop(key), names, dates, device)
    for (_, dates), members in pending.items():
        yield _pad_sources(members, names, dates, device)


def _read_head(chunks: Iterator[Columns], name: str) -> tuple[list[Columns], int]:
    """Return the first chunks and their row count, up to the one that makes a source large."""
    head, row_count = [], 0
    for chunk in chunks:
        head.append(chunk)
        row_count += len(chunk[name])
        if row_count > MAX_COMPLETE_ROWS:
            break
    return head, row_count


def _cache_chunks(
    chunks: Iterable[Columns], names: Sequence[str], cache: ChunkCache
) -> ChunkFactory:
    loaders = [cache.add({n: chunk[n] for n in names}, len(chunk[names[0]])) for chunk in chunks]
    return lambda: (load() for load in loaders)


def _stream_chunks(
    source: ChunkFactory, names: Sequence[str], device: Device
) -> Iterator[PaddedColumns]:
    xp = get_device_namespace(device)
    for chunk in source():
        if len(chunk[names[0]]):
            yield PaddedColumns({n: xp.asarray(to_numbers(chunk[n]))[None] for n in names}, None)


def _pad_sources(
    members: Sequence[_SmallSource], names: Sequence[str], dates: frozenset[str], device: Device
) -> Bucket:
    """Return the bucket of `members`, which all have rows, or all have none."""
    xp = get_device_namespace(device)
    indices = np.array([member.source_index for member in members])
    sizes = np.array([member.row_count for member in members])
    if not sizes.any():
        return Bucket(indices, dates, lambda: iter(()))
    chunks = [chunk for member in members for chunk in member.chunks]
    flat = {
        name: xp.asarray(np.concatenate([to_numbers(chunk[name]) for chunk in chunks], dtype=float))
        for name in names
    }
    if (sizes == sizes[0]).all():
        padded = PaddedColumns({n: flat[n].reshape(len(sizes), -1) for n in names}, None)
    else:
        selection = Selection.from_sizes(xp.asarray(sizes))
        padded = PaddedColumns({n: selection.take(flat[n]) for n in names}, selection.is_entry)
    return Bucket(indices, dates, lambda: iter([padded]))
