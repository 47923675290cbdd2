"""Checks that a workflow and its data are compatible with an existing store."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fieldfit.distributions.grid import OutputGridAxis
from fieldfit.errors import InputError
from fieldfit.store.reader import Store
from fieldfit.store.schema import StoreSchema
from fieldfit.store.variables import View
from fieldfit.sweep.validation import DatasetEntry
from fieldfit.sweep.workflow import Workflow, WorkflowOptions, find_valid_settings

RESUME_CONFLICT_HINT = "Undo the change, choose another output, or pass --overwrite to replace it."
FIXED_OPTIONS = ("pool", "group_by", "folds", "keep")


def check_workflow(store: Store, workflow: Workflow) -> None:
    """Raise `InputError` for any change but to the swept values, the files, `draws` and `read`.

    `draws` may only rise. `read` may correct a file that failed: if it alters the values of
    another, `find_changed_datasets` notices.
    """
    if "data" not in store.workflow:
        raise InputError(
            f"{store.path} was written by ff.save, not by a workflow. {RESUME_CONFLICT_HINT}"
        )
    mappings = store.workflow, workflow.to_mapping()
    old, new = (
        {key: mapping.get(key) for key in FIXED_OPTIONS}
        | {"the swept settings": sorted(mapping["sweep"])}
        for mapping in mappings
    )
    if store.workflow["draws"] > workflow.options.draws:
        old["draws"], new["draws"] = store.workflow["draws"], workflow.options.draws
    if old == new:
        old, new = (_flatten_settings(mapping, store) for mapping in mappings)
    changes = [
        f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    if changes:
        raise InputError(
            f"{store.path} holds another workflow: {'; '.join(changes)}. {RESUME_CONFLICT_HINT}"
        )


def find_finished_datasets(store: Store) -> set[str]:
    """Return the names of the datasets that have a run that is done or unconverged."""
    status = store.read_valid_blocks("status").values.reshape(len(store.schema.datasets), -1)
    is_finished = ((status == "done") | (status == "unconverged")).any(axis=1)
    return {name for name, flag in zip(store.schema.datasets, is_finished, strict=True) if flag}


def find_changed_datasets(
    store: Store, entries: Mapping[str, DatasetEntry], finished_names: Collection[str]
) -> dict[str, str]:
    """Return the datasets whose values differ from those of their finished runs, and how."""
    changes = {}
    for name, entry in entries.items():
        old, new = store.fingerprints.get(name), entry.fingerprint
        if not (old and new and name in finished_names):
            continue
        columns = [
            column
            for column, digest in old["columns"].items()
            if digest not in (new.column_hashes.get(column, digest), new.format_1_fold_hash)
        ]
        if old["rows"] != new.row_count:
            changes[name] = f"it had {old['rows']:,} rows and now has {new.row_count:,}"
        elif columns:
            changes[name] = f"the values of {columns[0]!r} differ"
    return changes


def check_axes(schema: StoreSchema, view: View, axes: Mapping[str, OutputGridAxis]) -> None:
    """Raise `InputError` if new datasets, on `axes`, and `view` disagree on dates."""
    for stored in (schema.axes[dim] for dim in view.dims):
        if stored.is_date != axes[stored.column].is_date:
            old, new = ("dates", "numbers") if stored.is_date else ("numbers", "dates")
            raise InputError(
                f"Column {stored.column!r} holds {old} in the store and {new} in the new datasets. "
                f"{RESUME_CONFLICT_HINT}"
            )


def _flatten_settings(mapping: Mapping[str, Any], store: Store) -> dict[str, Any]:
    """Return a workflow's validated settings, so that writing out a default is not a change."""
    fixed = {k: v for k, v in mapping.items() if k not in (*WorkflowOptions.model_fields, "read")}
    settings = find_valid_settings(store.schema.default_settings | fixed, store.schema.sweep)
    return dict(_flatten_mapping(settings.model_dump(mode="json")))


def _flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
