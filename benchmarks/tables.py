"""Held-out scores on tables with many predictors, beside gradient boosting in the same run.

    python benchmarks/tables.py DIRECTORY [--tables NAME ...] [--methods NAME ...] [--rows 300]

DIRECTORY holds NAME.csv for each table, with a column `fold`, and an index.json of the form
{"NAME": {"y": "price", "x": ["carat", "cut"], "categorical": ["cut"]}}. A numeric y must have no
ties: add uniform noise as wide as its rounding step. The peers need the `benchmark` extra. They are
barely tuned, as fieldfit is not tuned at all.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from threadpoolctl import threadpool_limits

import fieldfit as ff

BOOSTING_OPTIONS = {"learning_rate": 0.05, "min_data_in_leaf": 10, "num_threads": 1, "verbose": -1}
MAX_TREE_COUNT, STOPPING_ROUNDS, INNER_FOLD_COUNT = 2000, 50, 5
HAZARD_BIN_COUNT = 20


def score_fieldfit(x, y, test_x, test_y):
    """Return the log density and the CDF (or None) at each test row, as all methods do."""
    categorical = [name for name, column in [*x.items(), (y.name, y)] if column.dtype == "category"]
    density = ff.fit(x.join(y), y=y.name, x=list(x), categorical=categorical, device="cpu")
    points = test_x.join(test_y)
    return density.logpdf(points), None if density.categories else density.cdf(points)


def cross_fit_lightgbm(x, y, test_x, folds=None, **options):
    """Return out-of-fold predictions of `y`, and the mean prediction of the folds' models."""
    import lightgbm as lgb

    folds = np.arange(len(x)) % INNER_FOLD_COUNT if folds is None else folds
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in np.unique(folds)]
    stopping = [lgb.early_stopping(STOPPING_ROUNDS, verbose=False)]
    ensemble = lgb.cv(
        BOOSTING_OPTIONS | options, lgb.Dataset(x, y), MAX_TREE_COUNT, splits,
        callbacks=stopping, return_cvbooster=True,
    )["cvbooster"]  # fmt: skip
    predict = [partial(b.predict, num_iteration=ensemble.best_iteration) for b in ensemble.boosters]
    parts = [each(x.iloc[rows]) for each, (_, rows) in zip(predict, splits, strict=True)]
    order = np.argsort(np.concatenate([rows for _, rows in splits]))
    return np.concatenate(parts)[order], np.mean([each(test_x) for each in predict], axis=0)


def score_lightgbm_t(x, y, test_x, test_y):
    """A Student-t distribution around one model of the mean, scaled by one of the residual size."""
    fitted, mean = cross_fit_lightgbm(x, y, test_x)
    residuals = y.to_numpy() - fitted
    sizes, size = cross_fit_lightgbm(
        x.assign(_mean=fitted), abs(residuals), test_x.assign(_mean=mean), objective="gamma"
    )
    degrees, shift, scale = stats.t.fit(residuals / sizes)
    predictive = stats.t(degrees, mean + shift * size, scale * size)
    return predictive.logpdf(test_y), predictive.cdf(test_y)


def score_lightgbm_log_t(x, y, test_x, test_y):
    """`score_lightgbm_t` on ln y, for a positive y that spans a factor of ten."""
    if test_y.min() <= 0 or not 0 < 10 * y.min() < y.max():
        return None
    log_densities, levels = score_lightgbm_t(x, np.log(y), test_x, np.log(test_y))
    return log_densities - np.log(test_y.to_numpy()), levels


def score_lightgbm_hazard(x, y, test_x, test_y):
    """A histogram on quantile bins with exponential tails, from the hazard of each bin."""
    edges = np.quantile(y, np.arange(1, HAZARD_BIN_COUNT) / HAZARD_BIN_COUNT)
    bins, test_bins = np.searchsorted(edges, y), np.searchsorted(edges, test_y)
    rows, steps = np.nonzero(np.arange(len(edges)) <= bins[:, None])
    test_rows, test_steps = np.indices((len(test_x), len(edges))).reshape(2, -1)
    _, hazards = cross_fit_lightgbm(
        x.iloc[rows].assign(_bin=steps),
        steps == bins[rows],
        test_x.iloc[test_rows].assign(_bin=test_steps),
        rows % INNER_FOLD_COUNT,
        objective="binary",
    )
    survival = np.cumprod(1 - hazards.reshape(len(test_x), -1), axis=1)
    masses = -np.diff(survival, axis=1, prepend=1, append=0)[np.arange(len(test_x)), test_bins]
    widths = np.r_[
        edges[0] - y[bins == 0].mean(), np.diff(edges), y[bins == len(edges)].mean() - edges[-1]
    ]
    excess = abs(test_y - test_y.clip(edges[0], edges[-1])).to_numpy()
    return np.log(masses / widths[test_bins]) - excess / widths[test_bins], None


def encode_densely(x, test_x):
    """Return both tables with indicators for categories, and medians for missing numbers."""
    medians = x.median(numeric_only=True)
    return (pd.get_dummies(each.fillna(medians), dtype=float).to_numpy() for each in (x, test_x))


def score_ngboost(x, y, test_x, test_y):
    from ngboost import NGBRegressor

    x, test_x = encode_densely(x, test_x)
    model = NGBRegressor(
        n_estimators=600,
        learning_rate=0.04,
        early_stopping_rounds=30,
        verbose=False,
        random_state=0,
    )
    predictive = stats.norm(**model.fit(x, y.to_numpy()).pred_dist(test_x).params)
    return predictive.logpdf(test_y), predictive.cdf(test_y)


def score_lightgbm_classifier(x, y, test_x, test_y):
    options = {"objective": "multiclass", "num_class": len(y.cat.categories)}
    _, probabilities = cross_fit_lightgbm(x, y.cat.codes, test_x, **options)
    return np.log(probabilities[np.arange(len(test_y)), test_y.cat.codes]), None


def score_logistic(x, y, test_x, test_y):
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, test_x = encode_densely(x, test_x)
    grid = {"alpha": np.logspace(-2, 3, 6)}
    search = GridSearchCV(LogisticRegression(max_iter=500), grid, scoring="neg_log_loss")
    model = make_pipeline(StandardScaler(), search).fit(x, y.cat.codes)
    columns = np.searchsorted(model.classes_, test_y.cat.codes)
    return model.predict_log_proba(test_x)[np.arange(len(test_y)), columns], None


DENSITY_METHODS = {
    "fieldfit": score_fieldfit,
    "lightgbm_t": score_lightgbm_t,
    "lightgbm_log_t": score_lightgbm_log_t,
    "lightgbm_hazard": score_lightgbm_hazard,
    "ngboost": score_ngboost,
}
CLASSIFIERS = {
    "fieldfit": score_fieldfit,
    "lightgbm": score_lightgbm_classifier,
    "logistic": score_logistic,
}


def iter_scores(name, description, arguments):
    """Yield a record for each method on each fold of one table."""
    x, y = description["x"], description["y"]
    table = pd.read_csv(arguments.directory / f"{name}.csv", keep_default_na=False, na_values="")
    table = table.astype(dict.fromkeys(description["categorical"], "category"))
    methods = CLASSIFIERS if y in description["categorical"] else DENSITY_METHODS
    for fold in arguments.folds:
        test = table[table["fold"] == fold]
        training = table.drop(test.index).sample(frac=1, random_state=fold)[: arguments.rows]
        for method in (each for each in methods if each in (arguments.methods or methods)):
            started_at = time.process_time()
            if scores := methods[method](training[x], training[y], test[x], test[y]):
                log_densities, levels = scores
                yield {
                    "table": name,
                    "method": method,
                    "loss": -np.mean(log_densities),
                    "coverage": np.nan if levels is None else np.mean(abs(levels - 0.5) < 0.45),
                    "seconds": time.process_time() - started_at,
                }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tables", nargs="+", help="by default, all")
    parser.add_argument("--methods", nargs="+", choices=DENSITY_METHODS | CLASSIFIERS)
    parser.add_argument("--folds", nargs="+", type=int, default=[0, 1], help="the test folds")
    parser.add_argument("--rows", type=int, help="train on at most this many")
    arguments = parser.parse_args()
    index = json.loads((arguments.directory / "index.json").read_text())
    with threadpool_limits(1):
        names = arguments.tables or index
        records = pd.DataFrame(
            r for name in names for r in iter_scores(name, index[name], arguments)
        )
    titles = {
        "loss": "Negative log likelihood per row",
        "coverage": "Share of rows in the 90% interval",
        "seconds": "CPU seconds to fit and score",
    }
    for quantity, title in titles.items():
        table = records.pivot_table(quantity, "table", "method", sort=False)
        if quantity == "loss" and "fieldfit" in table and table.shape[1] > 1:
            table["lead"] = table.drop(columns="fieldfit").min(axis=1) - table["fieldfit"]
        if not table.empty:
            table.loc["mean"] = table.mean(skipna=False)
            print(f"\n{title}\n{table.round(3).to_string(na_rep='-')}")


if __name__ == "__main__":
    main()
