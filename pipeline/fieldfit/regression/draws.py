"""Approximate posterior draws of a regression.

A draw takes one member, moves its location by the process's uncertainty, narrows it by as much,
and takes a draw of the residuals' lattice. Class probabilities are Dirichlet, with the
concentration that the process's uncertainty implies. So the mean of the draws is nearly the fit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from fieldfit.posterior.chains import ChainDiagnostics
from fieldfit.posterior.draws import check_draw_arguments, draw_posterior
from fieldfit.regression.components import Components
from fieldfit.regression.distribution import RegressionDistribution, iter_distinct_rows
from fieldfit.regression.mixture import RowMixture
from fieldfit.regression.process.ensemble import Ensemble
from fieldfit.regression.result import RegressionResult
from fieldfit.regression.shape import KNOT_WEIGHTS, ShapeInputs, interpolate_lattice
from fieldfit_kernels.backend import TINY

MAX_LATENT_SHARE = 0.99
"""Of the variance, so that a draw keeps a width."""
MAX_BAND_VALUES = 2**22
"""Rows times draws times classes that are held at once."""


class _Uncertainty(NamedTuple):
    """What all draws at some rows share."""

    mixture: RowMixture
    shape_inputs: list[ShapeInputs]
    locations: list[tuple[np.ndarray, np.ndarray]]
    """For each member, the result of `Ensemble.sample_errors`."""
    classes: list[tuple[np.ndarray, np.ndarray]]


class RegressionDraws:
    """At least `draw_count` draws from the posterior of `fit`."""

    def __init__(self, fit: RegressionResult, draw_count: int, seed: int) -> None:
        check_draw_arguments(draw_count, seed)
        self.fit, self.seed, self.count = fit, seed, draw_count
        self.diagnostics = ChainDiagnostics(1.0, float(draw_count), "")
        if continuous := fit.model.continuous:
            lattice_draws = draw_posterior(continuous.shape.lattice_fit, draw_count, seed)
            self._lattice_values = lattice_draws.draws.continuous.values
            self._lattice_mean = lattice_draws.predictive.continuous.values
            self.count, self.diagnostics = len(self._lattice_values), lattice_draws.diagnostics
        self._latest: tuple[bytes, _Uncertainty] | None = None

    def __iter__(self) -> Iterator[RegressionDistribution]:
        return (replace(self.fit.distribution, source=_Draw(self, i)) for i in range(self.count))

    def compute_pdf_quantiles(
        self, columns: Sequence[np.ndarray], levels: Sequence[float]
    ) -> np.ndarray:
        """Return the quantiles over the draws of the pdf at each row, of shape (row, level)."""
        *x, y = columns
        result = np.full((len(y), len(levels)), np.nan)
        rows = np.flatnonzero(~np.isnan(y))
        size = max(1, MAX_BAND_VALUES // (self.count * len(self.fit.model.shares)))
        for chunk in (rows[start : start + size] for start in range(0, len(rows), size)):
            for part, distinct, inverse in iter_distinct_rows([values[chunk] for values in x]):
                own = chunk[part] if x else chunk
                inverse = np.broadcast_to(inverse, own.shape)
                mixtures = (
                    self.predict(distinct, i).select_rows(inverse) for i in range(self.count)
                )
                densities = [self.fit.distribution.compute_pdf(m, y[own, None]) for m in mixtures]
                result[own] = np.quantile(np.hstack(densities), levels, axis=1).T
        return result

    def predict(self, x: Sequence[np.ndarray], index: int) -> RowMixture:
        """Return draw `index` at the coded `x`. Successive draws at one `x` share their work."""
        key = np.array(x).tobytes()
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self._compute_uncertainty(x)
        shared = self._latest[1]
        members = (self._draw_components(shared, index),) if shared.locations else ()
        return replace(
            shared.mixture, members=members, class_shares=self._draw_shares(shared, index)
        )

    def _compute_uncertainty(self, x: Sequence[np.ndarray]) -> _Uncertainty:
        model = self.fit.model
        predictors, owners = model.build_cases(x)
        members, inputs, locations, classes = [], [], [], []
        if continuous := model.continuous:
            for pair in enumerate(continuous.ensemble.predict(predictors)):
                components, shape_inputs = continuous.build_components(*pair)
                members.append(components)
                inputs.append(shape_inputs)
            locations = self._sample_errors(continuous.ensemble, predictors, 1)
        if model.classifier:
            classes = self._sample_errors(model.classifier.ensemble, predictors, len(model.shares))
        elif len(model.shares) > 1:
            normals = np.random.default_rng(self.seed).normal(size=(self.count, len(model.shares)))
            classes = [(np.zeros(1), normals[None])]
        shares = model.predict_shares(predictors)
        mixture = RowMixture(owners, shares, tuple(members), model.response.limits)
        return _Uncertainty(mixture, inputs, locations, classes)

    def _sample_errors(
        self, ensemble: Ensemble, predictors: np.ndarray, output_count: int
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        shape = -(-self.count // len(ensemble.members)), output_count
        return ensemble.sample_errors(predictors, shape, np.random.default_rng([self.seed, *shape]))

    def _draw_components(self, shared: _Uncertainty, index: int) -> Components:
        assert self.fit.model.continuous
        position, member = divmod(index, len(shared.locations))
        components, (shares, normals) = shared.mixture.members[member], shared.locations[member]
        shares = np.minimum(shares, MAX_LATENT_SHARE)[:, None]
        lattice_fit, inputs = (
            self.fit.model.continuous.shape.lattice_fit,
            shared.shape_inputs[member],
        )
        ratios = self._lattice_values[index] / self._lattice_mean
        heights = components.heights * interpolate_lattice(lattice_fit, inputs, ratios)
        return replace(
            components,
            location=components.location
            + components.scale * np.sqrt(shares) * normals[:, position],
            scale=components.scale * np.sqrt(1 - shares),
            heights=heights / (heights @ KNOT_WEIGHTS)[:, None],
        )

    def _draw_shares(self, shared: _Uncertainty, index: int) -> np.ndarray:
        if not shared.classes:
            return shared.mixture.class_shares
        position, member = divmod(index, len(shared.classes))
        shares, normals = shared.classes[member]
        concentrations = (1 / (shares + TINY) - 1).clip(1, self.fit.effective_row_count + 1)
        shapes = concentrations[:, None] * shared.mixture.class_shares
        gammas = special.gammaincinv(shapes + TINY, special.ndtr(normals[:, position])) + TINY
        return np.asarray(gammas / gammas.sum(axis=1, keepdims=True))


@dataclass(frozen=True, eq=False)
class _Draw:
    """The `MixtureSource` of one draw."""

    draws: RegressionDraws
    index: int

    def predict(self, x: Sequence[np.ndarray]) -> RowMixture:
        return self.draws.predict(x, self.index)
