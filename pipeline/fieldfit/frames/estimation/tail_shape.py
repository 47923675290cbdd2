"""The posterior of a `TailModel`, from a few quantiles of each tail of a marginal."""

from dataclasses import replace

import numpy as np

from fieldfit.frames.axis_transform import AxisTransform
from fieldfit.frames.tail_model import ANCHOR_HAZARD, SIGNS, TailModel, compute_hazard
from fieldfit.observations import Marginal
from fieldfit.observations.padding import take_rows
from fieldfit_kernels.backend import TINY, Array, namespace

MAX_TAIL_FRACTION, TAIL_ROW_FACTOR, TAIL_ROW_EXPONENT, MAX_TAIL_ROWS = 0.3, 2.0, 0.7, 1500
"""A tail has 2 n^0.7 of the n rows, within the two limits: 780 of 5,000. Fewer rows would add
variance, and more would add bias from the core."""
MIN_TAIL_ROWS = 6
FALLBACK_FRACTION, MAX_DEVIANCE = 1 / 6, 15.0
"""If the model fits those rows so badly (1% by chance), it is fitted to this fraction of them."""
BIN_COUNT = 8
"""A tail's rows are grouped at geometrically spaced ranks, down to the extreme row."""
SHAPES = np.linspace(-1, 2, 61)
"""The quadrature nodes. Their spacing is twice the smallest posterior standard deviation."""
PRIOR_SCALE, PRIOR_DEGREES_OF_FREEDOM = 0.2, 3
"""Student's t about an exponential tail. Most measured tails have a shape within ±0.3, and enough
rows can show any other."""
MIN_BASE_POWER, MAX_BASE_POWER = 0.5, 3.0
"""The base density's tail is as heavy as the fitted one or more, so that cells resolve it.
It also continues the density past the last cell, where the maximum bounds an outlier's loss."""


def fit_tail_model(marginal: Marginal) -> TailModel:
    """Fit both tails of each member of `marginal`, in its units."""
    xp = namespace(marginal.values)
    totals = marginal.masses.sum(axis=1)[:, None, None]
    counts = xp.minimum(MAX_TAIL_FRACTION * totals, TAIL_ROW_FACTOR * totals**TAIL_ROW_EXPONENT)
    counts = xp.minimum(counts, MAX_TAIL_ROWS) * xp.asarray([1, FALLBACK_FRACTION])
    ends = xp.maximum(marginal.sizes - 1, 0)[:, None] * xp.arange(2)
    extreme_ranks = xp.maximum(take_rows(marginal.masses, ends), 1)[..., None] / 2
    # Arrays now have the axes (member, side, threshold), and then (shape, edge).
    anchor_ranks = counts * np.exp(-ANCHOR_HAZARD)
    is_usable = (counts >= MIN_TAIL_ROWS) & (anchor_ranks > 2 * extreme_ranks)
    last_ranks = xp.minimum(extreme_ranks, anchor_ranks)
    ranks = counts[..., None] * (last_ranks / counts)[..., None] ** xp.linspace(0, 1, BIN_COUNT + 1)
    anchor_ranks = xp.broadcast_to(anchor_ranks, last_ranks.shape)[..., None]
    fractions = xp.concatenate([ranks, anchor_ranks], axis=-1) / totals[..., None]

    signs = xp.asarray(SIGNS)[:, None, None]
    levels = xp.where(signs > 0, 1 - fractions, fractions)
    quantiles = marginal.compute_quantiles(levels.reshape(len(levels), -1)).reshape(levels.shape)
    distances = xp.maximum(signs * (quantiles - quantiles[..., :1]), 0)
    is_usable &= distances[..., -1] > 0
    lengths = xp.where(is_usable, distances[..., -1], 1.0)
    hazards = -xp.log(fractions[..., 0])
    shape, error, deviance = _fit_shape(distances[..., :-1] / lengths[..., None], ranks, hazards)

    uses_fallback = is_usable[..., 1] & (deviance[..., 0] > MAX_DEVIANCE)
    fields = quantiles[..., 0], lengths, hazards, counts * is_usable, shape, error
    return TailModel(*(xp.where(uses_fallback, field[..., 1], field[..., 0]) for field in fields))


def add_tail_model(transform: AxisTransform, model: TailModel) -> AxisTransform:
    """Return `transform` with `model`, which is in the units of the input of its CDF."""
    assert transform.cdf is not None
    xp = namespace(model.shape)
    heaviest_shape = xp.where(model.row_count > 0, model.shape + model.shape_error, 0.0)
    powers = 1 / heaviest_shape.clip(1 / MAX_BASE_POWER, 1 / MIN_BASE_POWER)
    return replace(transform, cdf=replace(transform.cdf, power=powers), tails=model)


def standardize_tail_model(transform: AxisTransform, model: TailModel, ranges: Array) -> TailModel:
    """Convert `model` from the data's units by the tangents of `transform.standardize` at `ranges`.

    The standardisation is linear beyond the extreme rows, so the result is exact there.
    """
    ends, log_slopes = transform.standardize(ranges)
    slopes = namespace(ends).exp(log_slopes)
    threshold = ends + slopes * (model.threshold - ranges)
    return model._replace(threshold=threshold, length=slopes * model.length)


def _fit_shape(distances: Array, ranks: Array, hazards: Array) -> tuple[Array, Array, Array]:
    """Return the posterior mean and deviation of the shape, and the deviance of the best one.

    `ranks` rows lie past each of `distances`, which are in tail lengths. Both are (..., edge).
    """
    xp, shapes = namespace(distances), namespace(distances).asarray(SHAPES)
    growth = compute_hazard(distances[..., None, 1:], shapes[:, None], hazards[..., None, None])
    steps = xp.diff(growth, prepend=xp.zeros((*growth.shape[:-1], 1)))
    # Of the rows past one edge, the number that are past the next one is binomial.
    passing, stopping = ranks[..., 1:], -xp.diff(ranks)
    log_stop = xp.log(xp.maximum(-xp.expm1(-steps), TINY))
    log_likelihoods = (log_stop @ stopping[..., None] - steps @ passing[..., None])[..., 0]
    pass_rates = passing / ranks[..., :-1]
    saturated = (stopping * xp.log1p(-pass_rates) + passing * xp.log(pass_rates)).sum(axis=-1)

    prior_terms = np.log1p((SHAPES / PRIOR_SCALE) ** 2 / PRIOR_DEGREES_OF_FREEDOM)
    scores = log_likelihoods - xp.asarray(prior_terms * (PRIOR_DEGREES_OF_FREEDOM + 1) / 2)
    weights = xp.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    mean = (weights * shapes).sum(axis=-1)
    error = xp.sqrt((weights * (shapes - mean[..., None]) ** 2).sum(axis=-1))
    return mean, error, 2 * (saturated - log_likelihoods.max(axis=-1))
