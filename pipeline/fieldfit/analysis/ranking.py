"""The best runs, their lead over the next, and optima on the edge of a swept range."""

from typing import TYPE_CHECKING

import numpy as np

from fieldfit.analysis import rank
from fieldfit.formatting import format_list, format_value
from fieldfit.store.reader import Store

if TYPE_CHECKING:
    import pandas as pd


def compute_leads(store: Store, runs: "pd.DataFrame") -> "pd.DataFrame":
    """Return the best run of each comparison group, with the columns `lead` and `lead_error`."""
    ranked = rank.rank_runs(runs)
    comparison_groups = ranked.groupby(rank.COMPARISON_KEYS, sort=False)
    position, group = comparison_groups.cumcount().to_numpy(), comparison_groups.ngroup().to_numpy()
    first, second, contested = ranked[position == 0], ranked[position == 1], group[position == 1]
    lead, error = np.full((2, len(first)), np.nan)
    scores = rank.compute_ranking_scores(ranked).to_numpy()
    lead[contested] = scores[position == 0][contested] - scores[position == 1]
    if second["cv_log_likelihood"].notna().any():
        folds = store.read_fold_scores([*first.index[contested], *second.index])
        error[contested] = list(
            map(compute_paired_error, folds, folds[len(second) :], strict=False)
        )
    best: pd.DataFrame = first.assign(lead=lead, lead_error=error)
    return best


def compute_paired_error(first_folds: np.ndarray, second_folds: np.ndarray) -> float:
    """Return the standard error of a difference of two runs, from their scores on each fold.

    Each argument has a row for each fold: its mean log density, and its weight.

    >>> compute_paired_error(np.array([[1.0, 10], [5.0, 10]]), np.array([[0.0, 10], [2.0, 10]]))
    1.0
    """
    if len(first_folds) < 2 or first_folds.shape != second_folds.shape:
        return np.nan
    (first_scores, weights), (second_scores, _) = first_folds.T, second_folds.T
    differences, fold_weights = first_scores - second_scores, weights / weights.sum()
    deviations = fold_weights * (differences - fold_weights @ differences)
    return float(np.sqrt(deviations @ deviations * len(first_folds) / (len(first_folds) - 1)))


def describe_edge_optima(store: Store, best: "pd.DataFrame") -> list[str]:
    """Return a message for each end of a swept numeric range at which a run of `best` lies."""
    schema, messages = store.schema, []
    best = best[best["lead"].notna()]
    for setting, dim in schema.dims.items():
        values = schema.get_coordinates()[dim]
        if values.dtype.kind not in "if" or len(values) < 2 or setting == "seed":
            continue
        for edge_value, adjective in ((values.min(), "smallest"), (values.max(), "largest")):
            # If every value has its own best run, the values are in separate comparison groups.
            on_edge = best[(best[dim] == edge_value) & ~_has_every_value(best, dim, len(values))]
            if len(on_edge) and edge_value != 0:
                datasets = format_list(on_edge["dataset"].unique())
                messages.append(
                    f"The best {setting} of {datasets} lies on an edge of the sweep: "
                    f"{format_value(edge_value.item())} is the {adjective} value tried. "
                    "Extend the range and run again."
                )
    return messages


def _has_every_value(best: "pd.DataFrame", dim: str, count: int) -> "pd.Series[bool]":
    return best.groupby("dataset")[dim].transform("nunique") == count


def format_best_columns(store: Store, best: "pd.DataFrame") -> dict[str, list[str]]:
    """Return the informative columns of `best` as text, keyed by heading."""
    has_folds = best["cv_log_likelihood"].notna().any()
    name, format_spec = ("cv_log_likelihood", ".4f") if has_folds else ("log_evidence", ",.2f")
    titles = {"dataset": "dataset"} | store.schema.dims | {"rows": "rows"}
    columns = {title: list(map(format_value, best[dim].tolist())) for title, dim in titles.items()}
    columns[name] = [
        "-" if value != value else f"{value:{format_spec}}" for value in best[name].tolist()
    ]
    if best["lead"].notna().any():
        pairs = zip(best["lead"].tolist(), best["lead_error"].tolist(), strict=True)
        columns["lead over the next"] = [
            format_value(lead, 2) + (f" ± {format_value(error, 2)}" if error == error else "")
            for lead, error in pairs
        ]
    return columns
