"""The order of a store's runs by score."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

COMPARISON_KEYS = ["dataset", "comparison"]
SCORE_NAMES = ["cv_log_likelihood", "log_evidence"]


def rank_runs(runs: "pd.DataFrame") -> "pd.DataFrame":
    """Return the `done` rows of `Store.read_runs()`, sorted by cross-validation, then evidence.

    Only runs of one comparison group are comparable: those that agree in `COMPARISON_KEYS`.
    """
    done = runs[runs["status"] == "done"]
    keys = done.assign(log_evidence=_rescale_evidence(done))
    return done.loc[keys.sort_values(SCORE_NAMES, ascending=False, kind="stable").index]


def compute_ranking_scores(runs: "pd.DataFrame") -> "pd.Series[float]":
    """Return what `runs` are ranked by: the cross-validation, or without one the evidence."""
    return runs["cv_log_likelihood"].fillna(_rescale_evidence(runs))


def select_best_runs(runs: "pd.DataFrame") -> "pd.DataFrame":
    """Return the best run of each comparison group: one a dataset and selection of rows."""
    return rank_runs(runs).drop_duplicates(COMPARISON_KEYS).sort_index()


def _rescale_evidence(runs: "pd.DataFrame") -> "pd.Series[float]":
    """Return the log evidence for the smallest `effective_rows` of each comparison group.

    It is proportional to that number, which an estimated correlation time makes depend on x.
    """
    effective_rows = runs["effective_rows"]
    smallest = effective_rows.groupby([runs[key] for key in COMPARISON_KEYS]).transform("min")
    return runs["log_evidence"] * (smallest / effective_rows).fillna(1)
