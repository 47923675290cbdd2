"""A sweep's scores, as `fieldfit.plots.sweep` draws them."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from fieldfit.analysis import rank
from fieldfit.analysis.ranking import compute_paired_error
from fieldfit.store.reader import Store

if TYPE_CHECKING:
    import pandas as pd

MAX_ERROR_BARS = 200
"""With more runs than this, error bars would overlap and are not computed."""


def compute_sweep_scores(store: Store, runs: "pd.DataFrame") -> xr.Dataset:
    """Return each run's `loss`: the best score of its comparison group, less its own.

    For several datasets it is the median. `failed` and `unconverged` are then true if any is.
    """
    schema, dims = store.schema, list(store.schema.dims.values())
    ranked = rank.rank_runs(runs).assign(
        score=rank.compute_ranking_scores, run_number=lambda runs: runs.index
    )
    first = ranked.groupby(rank.COMPARISON_KEYS)[["score", "run_number"]].transform("first")
    is_pooled = runs["dataset"].nunique() > 1
    if is_pooled and len(ranked):  # ignore datasets with no finished run
        runs = runs[runs["dataset"].isin(ranked["dataset"])]
    runs = runs.assign(loss=first["score"] - ranked["score"], error=np.nan)
    runs["best"] = runs.index.isin(first["run_number"])
    if not is_pooled and len(ranked) <= MAX_ERROR_BARS:
        folds = store.read_fold_scores([*ranked.index, *first["run_number"]])
        runs.loc[ranked.index, "error"] = list(
            map(compute_paired_error, folds, folds[len(ranked) :], strict=False)
        )
    for status in ("failed", "unconverged"):
        runs[status] = runs["status"] == status
    cells = runs.groupby(dims).agg(
        {"loss": "median", "error": "max"} | dict.fromkeys(["best", "failed", "unconverged"], "any")
    )
    if is_pooled:
        losses = runs.groupby(dims)["loss"].agg(["median", "count", "mean"]).dropna()
        order = losses.sort_values(["median", "count", "mean"], ascending=[True, False, True])
        cells["best"] = cells.index.isin(order.index[:1])
    scores = xr.Dataset.from_dataframe(cells)
    name = "held-out log density" if runs["cv_log_likelihood"].notna().any() else "log evidence"
    scores["loss"].attrs["long_name"] = f"median {name}" if is_pooled else name
    for setting, dim in schema.dims.items():
        scores[dim].attrs["long_name"] = setting
    return scores
