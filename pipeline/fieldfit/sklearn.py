"""`ff.fit` as a scikit-learn estimator."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy.special import xlogy

from fieldfit.api.fit import fit
from fieldfit.errors import InputError

try:
    from sklearn.base import BaseEstimator, DensityMixin
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.validation import (
        check_array,
        check_consistent_length,
        check_is_fitted,
        column_or_1d,
        validate_data,
    )
except ImportError as error:
    raise ImportError(
        "DensityEstimator needs scikit-learn. Install 'fieldfit[sklearn]'."
    ) from error

ENTROPY_NODE_COUNT = 32
"""Equally probable values of y, which give a Gaussian's entropy to 0.02 nat."""


def _has_categories(estimator: "DensityEstimator") -> bool:
    return estimator.density_.categories is not None


class DensityEstimator(DensityMixin, BaseEstimator):  # type: ignore[misc]
    """`fit(X)` gives the density of X, and `fit(X, y)` that of y given X.

    A density is of 1 or 2 columns, and may depend on up to 64. Settings name columns as a DataFrame
    X does, or else as `x0`, `x1` and so on. The target is `y`, or `y0` and `y1`. `score` is the
    mean log density. A DataFrame's text and categorical columns, and a y of text, are labels.

    Parameters
    ----------
    prior, bounds, outside, periodic, resolution, atoms, discrete, grid, boundary, frame : optional
    categorical, correlation_time, tolerance, seed, device : optional
        The arguments of `ff.fit`. `None` leaves one at its default.

    Attributes
    ----------
    density_ : Density
        The fit.

    Examples
    --------
    >>> from sklearn.model_selection import cross_val_score
    >>> X = np.random.default_rng(0).normal(size=(900, 1))
    >>> cross_val_score(DensityEstimator(), X, cv=3).mean().round(1).item()
    -1.4
    """

    def __init__(
        self,
        *,
        categorical: Any = None,
        prior: Any = None,
        bounds: Any = None,
        outside: str | None = None,
        periodic: Any = None,
        resolution: Any = None,
        atoms: Any = None,
        discrete: Any = None,
        grid: Any = None,
        boundary: str | None = None,
        frame: str | None = None,
        correlation_time: float | str | None = None,
        tolerance: float | None = None,
        seed: int | None = None,
        device: str | None = None,
    ) -> None:
        self.prior, self.bounds, self.outside, self.periodic = prior, bounds, outside, periodic
        self.resolution, self.grid, self.boundary, self.frame = resolution, grid, boundary, frame
        self.correlation_time, self.tolerance = correlation_time, tolerance
        self.atoms, self.discrete, self.seed, self.device = atoms, discrete, seed, device
        self.categorical = categorical

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the rows. `sample_weight` is the setting `weights`: only its ratios matter."""
        check_consistent_length(X, y, sample_weight)
        features, targets = self._validate_features(X, reset=True), _validate_targets(y)
        if len(targets or features) > 2:
            raise InputError(
                f"{'y' if targets else 'X'} has {len(targets or features)} columns, and a density "
                "is of at most two. Select or reduce them in an earlier step of a pipeline."
            )
        if common_names := features.keys() & targets.keys():
            raise InputError(
                f"X has a column {common_names.pop()!r}, as the target is called. Rename it."
            )
        settings = {name: value for name, value in self.get_params().items() if value is not None}
        settings |= {"x": list(features), "y": list(targets)} if targets else {"y": list(features)}
        table = features | targets
        if sample_weight is not None:
            weights = column_or_1d(sample_weight)
            if not weights.any():
                raise InputError("Every sample_weight is zero. Make at least one positive.")
            table[settings.setdefault("weights", "sample_weight")] = weights
        self.density_ = fit(table, **settings)
        return self

    def score_samples(self, X: Any, y: Any = None) -> np.ndarray:
        """Return the log density of each row.

        Without `y`, a fit with categorical columns or more than two x gives its expectation, which
        is minus the entropy: scikit-learn calls this method with X alone.
        """
        check_consistent_length(X, y)
        table = self._validate_features(X)
        if self.density_.x and y is None and self.density_.result.settings.is_regression:
            return self._compute_expected_log_density(table)
        if self.density_.x and y is None:
            raise InputError("This density is that of y given X. Pass y too, or use `score`.")
        return self.density_.logpdf(table | _validate_targets(y))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean log density of the rows, as `cv_log_likelihood` is in a sweep."""
        check_is_fitted(self)
        if self.density_.x and y is None:
            raise InputError("This density is that of y given X. Pass y too.")
        weights = None if sample_weight is None else column_or_1d(sample_weight)
        return float(np.average(self.score_samples(X, y), weights=weights))

    def predict(self, X: Any) -> np.ndarray:
        """Return the mean of y at each row, or the most probable category."""
        given = self._validate_features(X)
        if not self.density_.x:
            raise InputError("There is no y to predict. Use fit(X, y), or `score_samples`.")
        if categories := self.density_.categories:
            return np.asarray(np.array(categories)[self.predict_proba(X).argmax(axis=1)])
        return self.density_.mean(given)

    @available_if(_has_categories)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `density_.categories`, of shape (row, category)."""
        categories = np.array(self.density_.categories)
        return self._evaluate_on_rows(self.density_.pdf, self._validate_features(X), categories)

    def sample(self, n_samples: int = 1, X: Any = None, random_state: Any = None) -> np.ndarray:
        """Draw rows of X, of shape (n_samples, columns); or values of y, for each row of X."""
        check_is_fitted(self)
        draws = self.density_.sample(
            n_samples, None if X is None else self._validate_features(X), random_state
        )
        return draws if self.density_.x else draws.reshape(n_samples, self.n_features_in_)

    def _compute_expected_log_density(self, given: dict[str, np.ndarray]) -> np.ndarray:
        density = self.density_
        if density.categories:
            probabilities = self._evaluate_on_rows(density.pdf, given, np.array(density.categories))
            return np.asarray(xlogy(probabilities, probabilities).sum(axis=1))
        y = density.quantile((np.arange(ENTROPY_NODE_COUNT) + 0.5) / ENTROPY_NODE_COUNT, given)
        return np.asarray(self._evaluate_on_rows(density.logpdf, given, y).mean(axis=1))

    def _evaluate_on_rows(
        self, query: Callable[[Any], np.ndarray], given: dict[str, np.ndarray], y: np.ndarray
    ) -> np.ndarray:
        """Return `query` for each row of `given` at the values `y`, of shape ([row,] value)."""
        points = {name: np.asarray(values)[:, None] for name, values in given.items()} | {"y": y}
        return query(points).reshape(-1, y.shape[-1])

    def _validate_features(self, X: Any, reset: bool = False) -> dict[str, np.ndarray]:
        if not reset:
            check_is_fitted(self)
        has_labels = any(
            dtype.kind not in "biuf" for dtype in getattr(X, "dtypes", ()) if hasattr(dtype, "kind")
        )
        if has_labels:
            validate_data(self, X, reset=reset, skip_check_array=True)
            columns = [column.array for _, column in X.items()]
        else:
            columns = validate_data(
                self, X, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan"
            ).T
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(len(columns))])
        return dict(zip(names, columns, strict=True))


def _validate_targets(y: Any) -> dict[str, np.ndarray]:
    if y is None:
        return {}
    values = check_array(y, ensure_2d=False, dtype=None, input_name="y")
    columns = values.reshape(len(values), -1).T
    return {
        "y" if len(columns) == 1 else f"y{index}": column for index, column in enumerate(columns)
    }
