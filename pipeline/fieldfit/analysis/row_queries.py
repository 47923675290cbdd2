"""`fieldfit score` and `predict`: a file's rows with query results beside them, in chunks."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fieldfit.analysis.dataset_lookup import DatasetLookup
from fieldfit.analysis.run_selection import (
    RANKING_SCALARS,
    filter_runs,
    resolve_dataset_name,
    select_run,
)
from fieldfit.api.density import Density
from fieldfit.errors import DataWarning, InputError
from fieldfit.formatting import format_count, format_list
from fieldfit.store.labels import GROUP_SEPARATOR
from fieldfit.store.reader import Store
from fieldfit.tables import Columns, iter_frames

MAX_CACHED_DENSITIES = 256


@dataclass(frozen=True)
class RowQuery:
    """What to compute for each row. `evaluate` returns named arrays, or scalars for all rows."""

    needs_y: bool
    evaluate: Callable[[Density, Columns], dict[str, np.ndarray]]


SCORE_QUERY = RowQuery(True, lambda density, rows: {"log_density": density.log_likelihood(rows)})


def build_prediction_query(
    levels: Sequence[str], mean: bool, thresholds: Sequence[str], outcomes: Sequence[str]
) -> RowQuery:
    """Return the query for the options of `fieldfit predict`, whose text names the columns."""
    if not (levels or mean or thresholds or outcomes):
        raise InputError(
            "There is nothing to predict. Give --quantile, --mean, --above or --equal."
        )
    probabilities = [_parse_value("--quantile", level, is_date=False) for level in levels]
    for level, probability in zip(levels, probabilities, strict=True):
        if not 0 <= probability <= 1:
            raise InputError(f"--quantile {level} is not valid. Give a probability from 0 to 1.")

    def predict(density: Density, rows: Columns) -> dict[str, np.ndarray]:
        if outcomes and len(density.y) > 1:
            raise InputError(f"--equal needs one y, but there are two: {density.y}.")
        given, results = {name: rows[name] for name in density.x}, dict[str, np.ndarray]()
        if levels:
            quantiles = np.moveaxis(density.quantile(probabilities, given or None), -1, 0)
            results |= {f"quantile_{q}": v for q, v in zip(levels, quantiles, strict=True)}
        if mean and len(density.y) == 1:
            results["mean"] = density.mean(given or None)
        elif mean:
            means = np.moveaxis(density.mean(given or None), -1, 0)
            results |= {f"mean_{name}": v for name, v in zip(density.y, means, strict=True)}
        for text in thresholds:
            value = _parse_value("--above", text, is_date=density.y[0] in density.dates)
            results[f"probability_above_{text}"] = 1 - density.cdf(given | {density.y[0]: value})
        for text in outcomes:
            name = density.y[0]
            is_label = density.categories is not None
            value = text if is_label else _parse_value("--equal", text, name in density.dates)
            results[f"probability_of_{text}"] = density.probability(given | {name: value})
        return results

    return RowQuery(False, predict)


def iter_query_results(
    store: Store, file: Path, query: RowQuery, dataset: str | None, swept: Mapping[str, Any]
) -> Iterator[pd.DataFrame]:
    """Yield the rows of `file` with the results of `query` under their dataset's best run.

    Without `dataset`, each row of a workflow with `group_by` uses the dataset of its own group.
    """
    runs = filter_runs(store.schema, store.read_runs(RANKING_SCALARS), swept)
    run_indices = runs.groupby("dataset").indices

    @lru_cache(maxsize=MAX_CACHED_DENSITIES)
    def read_density(name: str) -> Density:
        return store.read_density(select_run(store, runs.iloc[run_indices[name]]))

    lookup = DatasetLookup(store, file, set(runs["dataset"][runs["status"] == "done"]))
    is_grouped = dataset is None and lookup.group_columns and len(store.schema.datasets) > 1
    example = read_density(
        lookup.get_any_name() if is_grouped else resolve_dataset_name(store.schema, dataset)
    )
    views = store.schema.views if is_grouped else [example]
    names = list(dict.fromkeys(n for v in views for n in (*v.x, *(v.y if query.needs_y else ()))))
    if query.needs_y:
        settings = example.result.settings
        names += [
            name for name in settings.recorded_columns if name not in (*settings.axes, *names)
        ]
    labels = {f"\0{name}": name for name in lookup.group_columns if is_grouped}
    labels |= {name: name for name in store.workflow.get("categorical") or () if name in names}
    options = example.result.settings.query_options
    unknown, matched_count = Counter[str](), 0
    for columns, frame in iter_frames(file, names, labels, options):
        if not is_grouped:
            yield _append_columns(frame, query.evaluate(example, columns))
            continue
        keys = pd.DataFrame({key: columns.pop(key) for key in labels if key not in names})
        select_rows = partial(_select_rows, columns)
        results = {
            name: np.full(len(frame), "NaT" if values.dtype.kind == "M" else np.nan, values.dtype)
            for name, values in query.evaluate(example, select_rows(np.arange(0))).items()
        }
        for group, rows in keys.groupby(list(keys)).indices.items():
            group = GROUP_SEPARATOR.join(group) if isinstance(group, tuple) else str(group)
            if (name := lookup.find_name(group)) is None:
                unknown[group.replace(GROUP_SEPARATOR, "/")] += len(rows)
                continue
            matched_count += len(rows)
            for key, values in query.evaluate(read_density(name), select_rows(rows)).items():
                results[key][rows] = values
        yield _append_columns(frame, results)
    if unknown:
        groups = f"{'/'.join(lookup.group_columns)} {format_list(map(repr, unknown))}"
        problem = f"the store has no finished fit for {groups}"
        if not matched_count:
            raise InputError(f"No row has a result: {problem}. Name a dataset, with --dataset.")
        warnings.warn(
            f"{format_count(unknown.total(), 'row')} got no score: {problem}.", DataWarning, 2
        )


def _select_rows(columns: Columns, rows: Any) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def _append_columns(frame: pd.DataFrame, results: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Return `frame` with `results`. A column that has such a name gets the prefix `former_`."""
    for name, values in results.items():
        former_name = name
        while former_name in frame.columns:
            former_name = f"former_{former_name}"
        frame = frame.rename(columns={name: former_name})
        frame[name] = np.broadcast_to(values, len(frame))
    return frame


def _parse_value(option: str, text: str, is_date: bool) -> Any:
    try:
        return np.datetime64(text, "us") if is_date else float(text)
    except ValueError:
        kind = "a date such as 2020-01-31" if is_date else "a number"
        raise InputError(f"{option} {text} is not valid. Give {kind}.") from None
