"""Datasets, and the work that their fits share: validated rows, candidate frames and counts.

Datasets that are first fitted together are prepared as one batch. Each then keeps a reference to
that batch, so later fits with other priors or grids reuse it.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.errors import DataWarning, InputError
from fieldfit.fitting.correlation import TableFitter, apply_estimated_times
from fieldfit.fitting.members import group_indices
from fieldfit.frames.candidates import build_frame_candidates
from fieldfit.frames.transformed_rows import BinnedRows, TransformedRows
from fieldfit.observations import (
    ChunkFactory,
    PreparedBatch,
    ValidatedBatch,
    prepare_batch,
    validate_sources,
)
from fieldfit_kernels.backend import Device
from fieldfit_kernels.lattice import Lattice

MAX_CACHE_ENTRIES = 4
"""A sweep varies the row and frame settings most slowly, so few entries are ever reused."""
PACKAGE_DIRECTORY = str(Path(__file__).parents[1])
"""Warnings point at the first caller outside it."""


class LruCache[Value]:
    """Keeps the `MAX_CACHE_ENTRIES` most recently used values."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Value] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def __getitem__(self, key: Hashable) -> Value:
        self._values[key] = value = self._values.pop(key)
        return value

    def __setitem__(self, key: Hashable, value: Value) -> None:
        self._values[key] = value
        if len(self._values) > MAX_CACHE_ENTRIES:
            del self._values[next(iter(self._values))]

    def get_or_compute(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value of `key`, calling `compute` if there is none."""
        if key not in self:
            self[key] = compute()
        return self[key]


@dataclass(frozen=True, eq=False)
class FramedBatch:
    """Prepared datasets with their candidate frames."""

    prepared: PreparedBatch
    candidates: Sequence[TransformedRows]
    """One entry for each kind of frame, with the members that have it."""
    _counts: LruCache[BinnedRows] = field(default_factory=LruCache)

    def bin_rows(self, kind: int, lattice: Lattice, indices: np.ndarray) -> BinnedRows:
        """Bin members `indices` of `candidates[kind]`. A large dataset is alone, and is cached."""
        rows = self.candidates[kind]
        if len(self.prepared) > 1:
            return rows.bin_rows(lattice, indices)
        return self._counts.get_or_compute((kind, lattice), lambda: rows.bin_rows(lattice))


class FramedDataset(NamedTuple):
    """One member of a `FramedBatch`."""

    batch: FramedBatch
    member: int


@dataclass(eq=False)
class _BatchCache:
    validated: ValidatedBatch
    framed: LruCache[FramedBatch] = field(default_factory=LruCache)
    variants: dict[Hashable, "_BatchCache"] = field(default_factory=dict)
    """The same rows under other settings that select them too, by `Settings.rows_key`."""
    tempered: ValidatedBatch | None = None
    """`validated` with the estimated correlation times, once a fit has needed them."""

    def get_framed(self, settings: Settings, fit_tables: TableFitter) -> FramedBatch:
        def build() -> FramedBatch:
            if self.tempered is None:
                self.tempered = apply_estimated_times(self.validated, fit_tables)
            prepared = prepare_batch(self.tempered, settings)
            return FramedBatch(prepared, build_frame_candidates(prepared, settings))

        return self.framed.get_or_compute(settings.frames_key, build)


class DatasetCache:
    """A source of rows, and what its recent fits have prepared.

    Parameters
    ----------
    source
        Yields the table in chunks, from the start at each call.
    warns
        Whether validation issues its `DataWarning`s.
    """

    def __init__(self, source: ChunkFactory, warns: bool = True) -> None:
        self.source, self.warns = source, warns
        self.entries = LruCache[tuple[_BatchCache, int] | InputError]()
        """By row settings and device: the batch that holds the rows and the index in it."""

    def __reduce__(self) -> tuple[type, tuple[ChunkFactory, bool]]:
        return DatasetCache, (self.source, self.warns)


def validate_datasets(
    datasets: Sequence[DatasetCache], settings: Settings, device: Device
) -> list[tuple[_BatchCache, int] | InputError]:
    """Return the batch of each of `datasets` and its index there, or why it is invalid."""
    key = settings.rows_key, device
    missing = [each for each in group_indices(datasets) if key not in each.entries]
    batches, errors = validate_sources([each.source for each in missing], settings, device)
    for index, error in errors.items():
        missing[index].entries[key] = error
    for batch in batches:
        cache = _BatchCache(batch)
        for member, index in enumerate(batch.indices.tolist()):
            missing[index].entries[key] = cache, member
            for message in batch.warnings[member] if missing[index].warns else ():
                warnings.warn(message, DataWarning, skip_file_prefixes=(PACKAGE_DIRECTORY,))
    return [dataset.entries[key] for dataset in datasets]


def reuse_validation(
    dataset: DatasetCache, cache: _BatchCache, member: int, settings: Settings
) -> None:
    """Record that under `settings` too, the valid rows of `dataset` are `member` of `cache`."""
    key = settings.rows_key
    if key not in cache.variants:
        cache.variants[key] = _BatchCache(replace(cache.validated, settings=settings))
    dataset.entries[key, cache.validated.device] = cache.variants[key], member


def prepare_datasets(
    datasets: Sequence[DatasetCache], settings: Settings, device: Device, fit_tables: TableFitter
) -> list[FramedDataset | InputError]:
    """Return each of `datasets`, which may repeat, with its frames or with why it is invalid."""
    entries = validate_datasets(datasets, settings, device)
    caches = {entry[0] for entry in entries if not isinstance(entry, InputError)}
    framed = {cache: cache.get_framed(settings, fit_tables) for cache in caches}
    return [
        entry if isinstance(entry, InputError) else _select_member(framed[entry[0]], entry[1])
        for entry in entries
    ]


def _select_member(batch: FramedBatch, member: int) -> FramedDataset | InputError:
    if batch.prepared.is_all_atoms[member]:
        return InputError(
            "atoms holds every value of y, so there is no continuous part. Leave out atoms, and "
            "set discrete for whole numbers."
        )
    return FramedDataset(batch, member)
