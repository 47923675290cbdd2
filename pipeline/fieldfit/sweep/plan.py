"""From a workflow and its validated datasets to a store's schema and the runs that fill it."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldfit.config.settings import Settings
from fieldfit.distributions.grid import OutputGridAxis, build_output_grid
from fieldfit.errors import DataWarning, InputError
from fieldfit.formatting import format_count
from fieldfit.observations import ColumnSummary
from fieldfit.store.labels import to_canonical_json
from fieldfit.store.reader import Store
from fieldfit.store.scalar_table import ScalarTable
from fieldfit.store.schema import RunIndex, StoreSchema
from fieldfit.store.variables import View
from fieldfit.sweep.naming import (
    StoredFingerprint,
    create_fingerprint,
    name_datasets,
    parse_group_labels,
)
from fieldfit.sweep.resume import check_axes, find_changed_datasets, find_finished_datasets
from fieldfit.sweep.tasks import Run
from fieldfit.sweep.validation import (
    DatasetEntry,
    RowSettingsKey,
    ValidationResult,
    get_row_settings_key,
    list_row_settings,
)
from fieldfit.sweep.workflow import Workflow, check_run_count, merge_settings
from fieldfit.tables import ColumnMetadata

MAX_WARNINGS = 10


class SweepPlan:
    """What a sweep will do. Creating one checks all that can be checked first, and writes nothing.

    Attributes
    ----------
    entries
        The workflow's datasets by name.
    schema, scalar_table, fingerprints
        Those of `store` with the workflow's additions, or of a new store.
    run_numbers
        The flat position in `schema.shape` of each of the workflow's runs, dataset by dataset.
    obsolete_datasets
        Stored datasets without a finished run that their files no longer contain.
    changed_datasets
        With `update`, the datasets whose data have changed. Their runs are pending again.
    requested_axes
        For each existing view, the axes that the datasets without a finished run need.
    """

    def __init__(
        self,
        workflow: Workflow,
        entries: Sequence[DatasetEntry],
        column_metadata: Mapping[str, ColumnMetadata],
        store: Store | None,
        update: bool = False,
    ) -> None:
        self.workflow, self.store = workflow, store
        self._finished_names = find_finished_datasets(store) if store else set()
        stored = _get_stored_fingerprints(store, entries) if store else {}
        names = name_datasets(entries, stored, self._finished_names)
        self.entries, self.obsolete_datasets = names.entries, names.obsolete
        self._raise_if_no_valid_dataset()
        self.changed_datasets = self._find_changed_datasets(update)
        self._finished_names -= self.changed_datasets
        self.fingerprints = self._merge_fingerprints(
            {name: old for name, old in stored.items() if name not in names.replacements}
        )
        self.schema = self._build_schema(names.replacements)
        self.requested_axes: list[tuple[View, dict[str, OutputGridAxis]]] = []
        self._add_views()
        self._add_metadata(column_metadata)
        self.scalar_table = ScalarTable(self.schema, store, self.changed_datasets)
        self.run_numbers = self._find_run_numbers()
        self._issue_warnings()

    def get_row_counts(self) -> NDArray[np.int64]:
        """Return the rows of each of `schema.datasets`, or 0 for one that was not read."""
        entries = map(self.entries.get, self.schema.datasets)
        return np.array([e.dataset.row_count if e and e.dataset else 0 for e in entries])

    def get_statuses(self) -> NDArray[np.object_]:
        """Return the status of each of `run_numbers`."""
        return np.asarray(self.scalar_table.scalars["status"].ravel()[self.run_numbers])

    def find_unfinished_runs(self) -> NDArray[np.intp]:
        """Return those of `run_numbers` that are pending or failed."""
        statuses = self.get_statuses()
        return np.asarray(self.run_numbers[(statuses == "pending") | (statuses == "failed")])

    def get_dataset_indices(self, run_numbers: NDArray[np.intp]) -> NDArray[np.intp]:
        return run_numbers // prod(self.schema.shape[1:])

    def iter_runs(self, run_numbers: NDArray[np.intp]) -> Iterator[Run | tuple[RunIndex, str]]:
        """Yield each run, or its index and the error that validation found."""
        combinations = dict[RunIndex, tuple[dict[str, Any], RowSettingsKey]]()
        positions = np.unravel_index(run_numbers, self.schema.shape)
        for index in zip(*(axis.tolist() for axis in positions), strict=True):
            if index[1:] not in combinations:
                sweep = zip(self.schema.sweep.items(), index[1:], strict=True)
                swept = {setting: values[position] for (setting, values), position in sweep}
                settings = merge_settings(self.workflow.fixed, swept)
                combinations[index[1:]] = settings, get_row_settings_key(swept)
            settings, key = combinations[index[1:]]
            entry = self.entries[self.schema.datasets[index[0]]]
            # A stored best run may have swept values that the workflow no longer lists.
            result = entry.results.get(key) or ValidationResult()
            if entry.dataset is None or result.error:
                yield index, result.error
            else:
                yield Run(index, entry.dataset, settings, result.comparison)

    def _raise_if_no_valid_dataset(self) -> None:
        if all(r.error for entry in self.entries.values() for r in entry.results.values()):
            name, entry = next(iter(self.entries.items()))
            error = next(iter(entry.results.values())).error
            prefix = "" if len(self.entries) == 1 else f"No dataset can be fitted. {name}: "
            raise InputError(prefix + error)

    def _find_changed_datasets(self, update: bool) -> set[str]:
        if not self.store:
            return set()
        changes = find_changed_datasets(self.store, self.entries, self._finished_names)
        if changes and not update:
            name, change = next(iter(changes.items()))
            raise InputError(
                f"The data of {name!r} ({self.entries[name].source.origin}) has changed since "
                f"{self.store.path} was made: {change}. Pass --update (update=True) to fit the "
                f"{format_count(len(changes), 'changed dataset')} again, or undo the change."
            )
        return set(changes)

    def _merge_fingerprints(
        self, stored: dict[str, StoredFingerprint]
    ) -> dict[str, StoredFingerprint]:
        current = {
            name: create_fingerprint(entry)
            for name, entry in self.entries.items()
            if entry.dataset or name not in stored
        }
        for name in current.keys() & self._finished_names:
            current[name]["columns"] = stored[name]["columns"] | current[name]["columns"]
        return stored | current

    def _build_schema(self, replacements: Mapping[str, str]) -> StoreSchema:
        datasets, sweep = list(self.entries), self.workflow.sweep
        if self.store:
            schema = self.store.schema.model_copy(deep=True)
            for old_name, new_name in replacements.items():
                schema.reassign_dataset(old_name, new_name)
            schema.extend(datasets, sweep)
            if self.workflow.options.draws:
                schema.add_draws()
        else:
            schema = StoreSchema.create(datasets, sweep, self.workflow.options.draws > 0)
        check_run_count(prod(schema.shape))
        return schema

    def _find_run_numbers(self) -> NDArray[np.intp]:
        dataset_indices = {name: index for index, name in enumerate(self.schema.datasets)}
        positions = [[dataset_indices[name] for name in self.entries]]
        for setting, stored_values in self.schema.sweep.items():
            indices = {to_canonical_json(value): i for i, value in enumerate(stored_values)}
            positions.append([indices[to_canonical_json(v)] for v in self.workflow.sweep[setting]])
        return np.ravel_multi_index(np.ix_(*positions), self.schema.shape).ravel()

    def _add_views(self) -> None:
        """Give each choice of x and y the axes that cover its datasets, or request them."""
        all_settings = defaultdict[tuple[tuple[str, ...], ...], list[Settings]](list)
        summaries = defaultdict[tuple[tuple[str, ...], ...], list[ColumnSummary]](list)
        for key, settings in list_row_settings(self.workflow).items():
            if isinstance(settings, str):
                continue
            if settings.is_regression:
                self.schema.add_regression_view(settings.x, settings.y)
                continue
            is_new_view = self.schema.get_view(settings.x, settings.y) is None
            all_settings[settings.x, settings.y].append(settings)
            summaries[settings.x, settings.y] += [
                summary
                for name, entry in self.entries.items()
                if (summary := entry.results[key].summary)
                and (is_new_view or name not in self._finished_names)
            ]
        for (x, y), view_summaries in summaries.items():
            if view_summaries:
                axes = build_output_grid(view_summaries, self._get_common(all_settings[x, y]))
                if view := self.schema.get_view(x, y):
                    check_axes(self.schema, view, axes)
                    self.requested_axes.append((view, axes))
                else:
                    self.schema.add_view(x, y, axes)

    def _get_common(self, all_settings: list[Settings]) -> Settings:
        """Return settings with only those bounds, periods and grids on which all runs agree."""
        first, common = all_settings[0], dict[str, Any]()
        for key in ("bounds", "periodic"):
            common[key] = {
                column: ends
                for column, ends in (getattr(first, key) or {}).items()
                if all((getattr(other, key) or {}).get(column) == ends for other in all_settings)
            }
        if self.workflow.is_swept("grid"):
            common["grid"] = None
        return first.model_copy(update=common)

    def _add_metadata(self, column_metadata: Mapping[str, ColumnMetadata]) -> None:
        for column, metadata in column_metadata.items():
            if attributes := metadata.attributes:
                self.schema.column_attributes.setdefault(column, attributes)
        labels = parse_group_labels(self.workflow.group_columns, self.fingerprints)
        for column, values in labels.items():
            self.schema.add_dataset_coordinate(column, values)
        for name, entry in self.entries.items():
            for column, value in entry.coordinates.items():
                self.schema.add_dataset_coordinate(column, {name: value})

    def _issue_warnings(self) -> None:
        texts = []
        for name, entry in self.entries.items():
            own = dict.fromkeys(text for r in entry.results.values() for text in r.warnings)
            texts += [text if len(self.entries) == 1 else f"{name}: {text}" for text in own]
            origin = entry.source.origin
            if entry.unlabelled_row_count:
                rows = format_count(entry.unlabelled_row_count, "row")
                columns = " or no ".join(map(repr, entry.source.group_columns))
                texts.append(f"{origin}: Dropped {rows} with no {columns}.")
            if entry.dataset is None and name in self._finished_names:
                texts.append(f"{origin} can no longer be read. The finished runs of {name} stay.")
        if len(texts) > MAX_WARNINGS + 1:
            texts[MAX_WARNINGS:] = [f"And {len(texts) - MAX_WARNINGS:,} more about the data."]
        for text in texts:
            warnings.warn(text, DataWarning, stacklevel=1)


def _get_stored_fingerprints(
    store: Store, entries: Sequence[DatasetEntry]
) -> dict[str, StoredFingerprint]:
    """Return one for each stored dataset. In format 1 a placeholder has only its source's name."""
    origins = {entry.source.name: entry.source.origin for entry in entries}
    return {
        name: store.fingerprints.get(name)
        or StoredFingerprint(origin=origins.get(name, name), group="", rows=0, columns={})
        for name in store.schema.datasets
    }
