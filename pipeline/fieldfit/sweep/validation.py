"""The pass over the data before any fit: it finds the datasets, their extent and their errors."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fieldfit.config.settings import ROW_SETTINGS, Settings
from fieldfit.errors import InputError
from fieldfit.observations import ChunkFactory, ColumnSummary, ValidatedBatch, validate_sources
from fieldfit.regression.columns import Levels
from fieldfit.regression.rows import read_rows
from fieldfit.store.labels import to_canonical_json
from fieldfit.sweep.cost import cut_by_capacity, estimate_read_seconds
from fieldfit.sweep.datasets import Dataset, Fingerprint, compute_fingerprint, load_datasets
from fieldfit.sweep.folds import MAX_FOLDS
from fieldfit.sweep.interrupts import FileNotVisibleError, SweepAbortedError, describe_error
from fieldfit.sweep.row_file import CHUNK_ROW_COUNT, RowFile
from fieldfit.sweep.sources import DataSource
from fieldfit.sweep.workflow import Workflow, find_valid_settings, iter_combinations
from fieldfit_kernels.cost_model import COSTS

BINARY_SUFFIXES = (".parquet", ".nc", ".npy", ".npz", ".zarr", ".h5", ".feather", ".arrow", ".fits")
MIN_IN_PLACE_BYTES = 2**20  # a smaller file costs more to open again than to copy
COMPARISON_LENGTH = 12  # hexadecimal digits

type RowSettingsKey = tuple[str, ...]
"""The swept values that decide which rows and columns a run sees."""


class ValidationResult(NamedTuple):
    """What one dataset holds under one `RowSettingsKey`, or the `error` that fails its runs."""

    error: str = ""
    summary: ColumnSummary | None = None
    comparison: str = ""  # equal for runs that see the same rows and columns, and only for them
    warnings: Sequence[str] = ()


class _RowIdentity(NamedTuple):
    """What is equal for two runs of a dataset exactly if they use the same rows."""

    key: int | str  # their number or, where x differs, a hash of their y values
    ranges: tuple[tuple[float, ...], ...] = ()  # of each axis, if the bounds differ


@dataclass(slots=True)
class DatasetEntry:
    """A dataset, or the placeholder for the datasets of a source that cannot be read."""

    source: DataSource
    group: str
    dataset: Dataset | None
    fingerprint: Fingerprint | None = None
    coordinates: dict[str, float | str] = field(default_factory=dict)  # such as a latitude
    results: dict[RowSettingsKey, ValidationResult] = field(default_factory=dict)
    unlabelled_row_count: int = 0  # rows that are in no group; a source's first entry has it


@dataclass(frozen=True)
class ValidationTask:
    """The task of reading some sources, copying their rows, and validating their datasets."""

    sources: Sequence[DataSource]
    row_directory: Path
    row_settings: dict[RowSettingsKey, Settings | str]  # or why there are no valid ones
    is_bounds_swept: bool
    has_folds: bool
    ranks_across_x: bool  # x is swept, and runs are compared if they have the same rows of y

    def __call__(self) -> list[DatasetEntry]:
        row_file, entries = RowFile(self.row_directory), list[DatasetEntry]()
        for source in self.sources:
            try:
                entries += _read_source(source, row_file)
            except FileNotVisibleError, SweepAbortedError:
                raise
            except Exception as error:
                entries.append(self._create_placeholder(source, describe_error(error)))
        readable = [(entry, entry.dataset) for entry in entries if entry.dataset]
        for block in _iter_blocks(readable, [dataset.row_count for _, dataset in readable]):
            self._validate_block(*zip(*block, strict=True))
        return entries

    def split(self) -> list[Self]:
        if len(self.sources) == 1:
            return []
        return [replace(self, sources=[source]) for source in self.sources]

    def create_failure(self, reason: str) -> list[DatasetEntry]:
        return [self._create_placeholder(source, reason) for source in self.sources]

    def _create_placeholder(self, source: DataSource, reason: str) -> DatasetEntry:
        results = dict.fromkeys(self.row_settings, ValidationResult(reason))
        return DatasetEntry(source, "", None, results=results)

    def _validate_block(self, entries: Sequence[DatasetEntry], datasets: Sequence[Dataset]) -> None:
        factories = None
        for key, settings in self.row_settings.items():
            try:
                if isinstance(settings, str):
                    raise InputError(settings)
                factories = factories or load_datasets(datasets)
                validate = (
                    self._validate_regression if settings.is_regression else self._validate_rows
                )
                results = validate(factories, settings)
            except FileNotVisibleError:
                raise
            except Exception as error:
                results = dict.fromkeys(
                    range(len(entries)), ValidationResult(describe_error(error))
                )
            for index, result in results.items():
                entries[index].results[key] = result
        if column := entries[0].source.fold_column:
            for entry, dataset in zip(entries, datasets, strict=True):
                if error_text := _find_fold_error(column, len(dataset.fold_codes)):
                    entry.results = dict.fromkeys(entry.results, ValidationResult(error_text))

    def _validate_rows(
        self, factories: Sequence[ChunkFactory], settings: Settings
    ) -> dict[int, ValidationResult]:
        batches, errors = validate_sources(factories, settings, can_reread=True)
        results = {index: ValidationResult(str(error)) for index, error in errors.items()}
        hash_comparison = cache(partial(self._hash_comparison, settings))
        for batch in batches:
            members = zip(batch.indices.tolist(), self._identify_rows(batch, settings), strict=True)
            for member, (index, rows) in enumerate(members):
                results[index] = ValidationResult(
                    "", batch.get_summary(member), hash_comparison(rows), batch.warnings[member]
                )
        return results

    def _validate_regression(
        self, factories: Sequence[ChunkFactory], settings: Settings
    ) -> dict[int, ValidationResult]:
        """Check each dataset, and identify its rows by their y, as a lattice fit's are."""
        results, weights = {}, {"weights": settings.weight_column, "log_weights": None}
        own = settings.model_copy(update={"x": (), "categorical": (), **weights})
        for index, source in enumerate(factories):
            try:
                rows = read_rows(source, settings)
            except InputError as error:
                results[index] = ValidationResult(str(error))
                continue
            y = rows.columns[settings.y[0]]
            y = Levels.from_labels(y.tolist()).encode(y) if y.dtype == object else y
            columns = {settings.counts: rows.counts, own.weights: rows.weights, own.y[0]: y}
            table = {name: values for name, values in columns.items() if name}
            result = self._validate_rows([partial(iter, [table])], own)[0]
            # Without folds, a LOO score would be compared with a lattice's evidence.
            comparison = result.comparison if self.has_folds else result.comparison[::-1]
            results[index] = result._replace(comparison=comparison, warnings=rows.warnings)
        return results

    def _identify_rows(self, batch: ValidatedBatch, settings: Settings) -> list[_RowIdentity]:
        row_counts = batch.row_counts.tolist()
        if self.ranks_across_x:
            # The evidence, unlike the held-out score, scales with the effective number of rows.
            totals = ["" if self.has_folds else f"{n:.6g}" for n in batch.effective_row_counts]
            pairs = zip(_hash_y_values(batch, len(settings.x)), totals, strict=True)
            return [_RowIdentity(f"{digest} {total}") for digest, total in pairs]
        if not self.is_bounds_swept:
            return [_RowIdentity(count) for count in row_counts]
        all_ranges = (tuple(map(tuple, ranges)) for ranges in batch.ranges.tolist())
        return [_RowIdentity(*pair) for pair in zip(row_counts, all_ranges, strict=True)]

    def _hash_comparison(self, settings: Settings, rows: _RowIdentity) -> str:
        extents = dict[str, Any]()
        for axis, column in enumerate(settings.axes):
            if self.ranks_across_x and column in settings.x:
                continue
            if not settings.is_periodic(column):
                extents[column] = rows.ranges[axis] if rows.ranges else None
            else:  # wrapping y changes what is predicted, and wrapping x does not
                start, end = settings.get_limits(column)
                extents[column] = end - start if column in settings.y else None
        # The correlation time scales the evidence, but not the held-out score.
        time = None if self.has_folds else settings.correlation_time
        key = [sorted(settings.y), extents, settings.counts, settings.weight_column, rows.key, time]
        key += [settings.exposure] if settings.exposure else []
        if settings.is_indirect:
            # Limits have probabilities, and values beyond a bound are mirrored under `error`.
            key += [settings.censored, settings.bounds if settings.error else None]
        return hashlib.sha256(to_canonical_json(key).encode()).hexdigest()[:COMPARISON_LENGTH]


def create_validation_tasks(
    workflow: Workflow, sources: Sequence[DataSource], row_directory: Path, ranks_across_x: bool
) -> list[ValidationTask]:
    """Divide `sources` among tasks that take about as long as a batch of fits."""
    seconds = np.array([estimate_read_seconds(s.byte_count, len(s.files)) for s in sources])
    ends = cut_by_capacity(seconds, COSTS["cpu"].max_batch).tolist()
    template = ValidationTask(
        sources=[],
        row_directory=row_directory,
        row_settings=list_row_settings(workflow),
        is_bounds_swept=workflow.is_swept("bounds"),
        has_folds=workflow.folds is not None,
        ranks_across_x=ranks_across_x and workflow.is_swept("x"),
    )
    bounds = zip([0, *ends], ends, strict=False)
    return [replace(template, sources=sources[start:end]) for start, end in bounds]


def get_row_settings_key(swept: Mapping[str, Any]) -> RowSettingsKey:
    return tuple(to_canonical_json(swept[name]) for name in sorted(swept) if _selects_rows(name))


def list_row_settings(workflow: Workflow) -> dict[RowSettingsKey, Settings | str]:
    """Return representative settings for each `RowSettingsKey`, or why none are valid."""
    row_settings: dict[RowSettingsKey, Settings | str] = {}
    for swept in iter_combinations({k: v for k, v in workflow.sweep.items() if _selects_rows(k)}):
        narrowed = workflow.sweep | {setting: [value] for setting, value in swept.items()}
        try:
            settings = find_valid_settings(workflow.fixed, narrowed)
            row_settings[get_row_settings_key(swept)] = settings.add_periods(workflow.periods)
        except InputError as error:
            row_settings[get_row_settings_key(swept)] = str(error)
    return row_settings


def _selects_rows(setting: str) -> bool:
    return setting.partition(".")[0] in ROW_SETTINGS


def _read_source(source: DataSource, row_file: RowFile) -> list[DatasetEntry]:
    """Return the datasets of `source` with their hashes, in the order of their labels."""
    source = source.update_stamps()
    if _is_read_in_place(source):
        fingerprint = compute_fingerprint(source.iter_chunks(), source)
        dataset = Dataset(source, fingerprint.row_count)
        return [DatasetEntry(source, "", dataset, fingerprint)]
    copy = row_file.copy_source(source)
    unlabelled = copy.groups.pop("", None) if source.group_columns else None
    if not copy.groups:
        labels = " and ".join(map(repr, source.group_columns))
        rows = f"row with a value of {labels}" if labels else "rows"
        raise InputError(f"{source.origin} has no {rows}. Check the file.")
    groups = [(label, Dataset(rows, rows.row_count)) for label, rows in sorted(copy.groups.items())]
    entries = []
    for block in _iter_blocks(groups, [dataset.row_count for _, dataset in groups]):
        factories = load_datasets([dataset for _, dataset in block])
        for (label, dataset), get_chunks in zip(block, factories, strict=True):
            fingerprint = compute_fingerprint(get_chunks(), source, copy.fold_labels)
            dataset = Dataset(dataset.location, dataset.row_count, fingerprint.fold_codes)
            entries.append(DatasetEntry(source, label, dataset, fingerprint))
    for column, values in source.read_group_coordinates(list(copy.groups)).items():
        for entry in entries:
            if entry.group in values:
                entry.coordinates[column] = values[entry.group]
    entries[0].unlabelled_row_count = unlabelled.row_count if unlabelled else 0
    return entries


def _hash_y_values(batch: ValidatedBatch, x_count: int) -> list[str]:
    """Hash the y values of each member's rows, in their order."""
    digests = [hashlib.sha256() for _ in range(len(batch))]
    for chunk in batch.iter_chunks():
        for member, digest in enumerate(digests):
            digest.update(np.stack(chunk.get_member(member).values[x_count:], axis=1).tobytes())
    return [digest.hexdigest() for digest in digests]


def _is_read_in_place(source: DataSource) -> bool:
    """Whether reading `source` again is about as fast as reading a copy, which takes disk space."""
    return (
        not (source.group_columns or source.categorical or source.fold_column)
        and source.byte_count >= MIN_IN_PLACE_BYTES
        and all(file.suffix.lower() in BINARY_SUFFIXES for file in source.files)
    )


def _iter_blocks[Item](items: list[Item], row_counts: list[int]) -> Iterator[list[Item]]:
    """Yield consecutive `items` with at most `CHUNK_ROW_COUNT` rows in all, or one larger item."""
    start = 0
    for end in cut_by_capacity(np.array(row_counts), CHUNK_ROW_COUNT):
        yield items[start:end]
        start = end


def _find_fold_error(column: str, fold_count: int) -> str:
    if fold_count < 2:
        return f"folds={column!r} has fewer than two values. Use another column."
    if fold_count > MAX_FOLDS:
        return f"folds={column!r} has more than the limit of {MAX_FOLDS:,} values. Use fewer."
    return ""
