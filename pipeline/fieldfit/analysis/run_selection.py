"""Selection of a store's runs by dataset name and swept values."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from fieldfit.analysis import rank
from fieldfit.errors import ConvergenceWarning, InputError, suggest_name
from fieldfit.formatting import format_list
from fieldfit.store.labels import to_canonical_json
from fieldfit.store.reader import Store, describe_run
from fieldfit.store.schema import StoreSchema

if TYPE_CHECKING:
    import pandas as pd

RANKING_SCALARS = [*rank.SCORE_NAMES, "effective_rows", "comparison", "kept"]
"""The scalars that `select_run` and the ranking read."""


def resolve_dataset_name(schema: StoreSchema, dataset: Any) -> str:
    """Return `dataset` as a name in `schema`, or the only name if it is None."""
    if dataset is None and len(schema.datasets) > 1:
        raise InputError(
            f"The store has several datasets: {format_list(schema.datasets)}. Name one."
        )
    name = schema.datasets[0] if dataset is None else str(dataset)
    if name not in schema.datasets:
        raise InputError(
            f"The store has no dataset {name!r}. {suggest_name(name, schema.datasets)}"
        )
    return name


def filter_runs(
    schema: StoreSchema, runs: "pd.DataFrame", swept: Mapping[str, Any]
) -> "pd.DataFrame":
    """Return the `runs` that have the `swept` values, keyed by setting or by dimension."""
    settings = {dim: s for s, dim in schema.dims.items()} | {s: s for s in schema.dims}
    for name, value in swept.items():
        if name not in settings:
            hint = suggest_name(name, schema.dims.values()) if settings else "Leave it out."
            raise InputError(f"{name!r} was not swept. {hint}")
        values, dim = schema.sweep[settings[name]], schema.dims[settings[name]]
        labels, requested = schema.get_coordinates()[dim].tolist(), _to_json_value(value)
        pairs = list(zip(values, labels, strict=True))
        matches = [
            label
            for v, label in pairs
            if requested == label or to_canonical_json(requested) == to_canonical_json(v)
        ]
        matches = matches or [label for v, label in pairs if _is_rounded_form(requested, v)]
        if not matches:
            raise InputError(
                f"{name}={value!r} is not in the sweep. Choose from "
                f"{', '.join(map(str, labels[:30]))}{', ...' if len(labels) > 30 else '.'}"
            )
        runs = runs[runs[dim] == matches[0]]
    return runs


def select_run(store: Store, runs: "pd.DataFrame") -> int:
    """Return the run number of the best of `runs`, which belong to one dataset."""
    if len(runs) == 1:
        if runs["status"].iloc[0] == "unconverged":
            run = describe_run(store.schema, store.get_run_index(runs.index[0]))
            message = f"{run} did not converge, so do not rely on it. `fieldfit status` says why."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return int(runs.index[0])
    best = rank.select_best_runs(runs)
    if best.empty:
        raise InputError(
            f"No run of {runs['dataset'].iloc[0]!r} with those settings is done, so none is best. "
            "`fieldfit status` says why. To get an unconverged run, give every swept setting."
        )
    if len(best) > 1:
        dims, comparison_groups = store.schema.dims, rank.rank_runs(runs).groupby("comparison")
        differing = [setting for setting, dim in dims.items() if best[dim].nunique() > 1]
        separating = [
            setting
            for setting in differing
            if comparison_groups[dims[setting]].nunique().max() == 1
        ]
        raise InputError(
            "The runs used different rows or columns, so their scores are not comparable. "
            f"Give a value for {' and '.join(separating or differing)}."
        )
    return int(best.index[0])


def select_runs_to_plot(runs: "pd.DataFrame") -> "pd.DataFrame":
    """Return the runs to show: the best, or for a dataset with none done its first unconverged."""
    best = rank.select_best_runs(runs)
    unconverged = runs[(runs["status"] == "unconverged") & ~runs["dataset"].isin(best["dataset"])]
    return runs.loc[best.index.union(unconverged.drop_duplicates("dataset").index)]


def _to_json_value(value: Any) -> Any:
    return to_jsonable_python(value, fallback=lambda v: getattr(v, "tolist", v.__repr__)())


def _is_rounded_form(requested: Any, value: Any) -> bool:
    """Whether `requested` equals `value` rounded to between 4 and 12 significant digits."""
    if not (isinstance(requested, float) and isinstance(value, float)):
        return False
    return any(
        float(f"{requested:.12g}") == float(f"{value:.{digits}g}") for digits in range(4, 13)
    )
