"""Replaces a density's cells beyond the extreme rows by the frame's `TailModel`.

The field has no rows there, and its prior knows nothing of tails. Each line of cells keeps its
value at the extreme row, and continues from it as the model does.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from fieldfit.frames.axis_transform import AxisTransform
from fieldfit.frames.cdf_transform import align_members
from fieldfit.frames.frame import Frame, get_cell_centres
from fieldfit.frames.tail_model import SIGNS, TailModel, compute_hazard
from fieldfit_kernels.backend import TINY, Array, namespace

MAX_FRACTION = 0.08
"""The most of an axis that a fitted tail takes."""
SHAPE_SCORES = ndtri(get_cell_centres(7))
"""A fit averages over the shapes at these standard scores of their posterior."""
LENGTH_ERROR = 1.25
"""The standard error of the log of a tail's length, times the root of its number of rows."""
SHARP_EDGE_RATIO = 2.0
"""If the model has this many times the field's mass beyond the rows, the density has an edge
that the model cannot follow, and the field's cells stay."""
USUAL_TAIL_ROWS = 0.7
"""The mass beyond the greatest of n rows has a median of this over n, whatever the density. The
field's mass counts as at least that."""
MIN_HEAVY_SHAPE = 0.1
"""A tail with a lower shape decays faster if it would have more mass than the field gave it. With
few rows it otherwise overshoots the short side of a skewed density, by up to 0.03 nat a row."""
DRAW_ERROR_FACTOR = 1.7
"""Draws widen the errors by this, since no real tail is exactly in the family."""
FIELD_FRACTION = 1e-3
"""This much of the field's tail stays, which bounds the loss at an outlier of another origin."""


@dataclass(frozen=True)
class TailCells:
    """The outermost cells of one y axis. Arrays start with the axes (member, side)."""

    array_axis: int
    """The axis of the densities, counted from the end."""
    model: TailModel
    distances: Array
    """(member, side, edge): how far each cell edge is past the threshold, going outwards."""
    anchors: Array
    """(member, side, 1): the cell that holds the extreme row."""

    @classmethod
    def from_transform(cls, transform: AxisTransform, cell_count: int, array_axis: int) -> Self:
        """Locate the tails of the batch `transform` on an axis of `cell_count` cells."""
        cdf, model = transform.cdf, transform.tails
        assert cdf is not None and model is not None
        xp, outer_count = namespace(cdf.knots), math.floor(MAX_FRACTION * cell_count) + 1
        inner_levels = np.arange(outer_count, 0, -1) / cell_count
        edges = cdf.inverse(xp.asarray(np.stack([inner_levels, 1 - inner_levels])[None]))
        distances = xp.asarray(SIGNS)[:, None] * (edges - model.threshold[..., None])
        masses = xp.empty((*model.threshold.shape, 1))
        masses[:, 0], masses[:, 1] = (
            align_members(m, masses[:, 0]) for m in (cdf.below, cdf.above)
        )
        anchors = outer_count - 1 - (masses * cell_count).astype(int)
        return cls(array_axis, model, distances, xp.maximum(anchors, 0))

    def choose_decay_rates(self, values: Array) -> Array:
        """Return the factor on each tail's hazard, (member, side), that suits densities `values`.

        It is 0 where the field's cells stay.
        """
        xp, outer = namespace(values), self._gather_cells(values).sum(axis=-1)
        ratios = self.compute_mean_ratios(xp.ones(self.model.shape.shape))
        field_masses = (outer * self._is_beyond).sum(axis=-1)
        model_masses = (outer * self._is_anchor).sum(axis=-1) * (ratios * self._is_beyond).sum(-1)
        row_counts = self.model.row_count * xp.exp(self.model.threshold_hazard)
        usual_masses = USUAL_TAIL_ROWS / (row_counts + 1) * (values.size / len(values))
        mass_ratios = model_masses / (xp.maximum(field_masses, usual_masses) + TINY)
        anchor_distances = xp.where(self._is_anchor, self.distances, 0.0).sum(axis=-1)
        is_fitted = (self.model.row_count > 0) & (anchor_distances > 0)
        rates = xp.where(self.model.shape < MIN_HEAVY_SHAPE, xp.maximum(mass_ratios, 1), 1.0)
        return xp.where(is_fitted & (mass_ratios < SHARP_EDGE_RATIO), rates, 0.0)

    def compute_mean_ratios(self, rates: Array) -> Array:
        """Return the posterior mean of each cell's mass over the anchor's, (member, side, cell)."""
        scores = namespace(rates).asarray(SHAPE_SCORES)[:, None, None]
        return self._compute_ratios(rates, scores, 0.0 * scores).mean(axis=0)

    def sample_ratios(self, rates: Array, draw_count: int, rng: np.random.Generator) -> Array:
        """Return posterior draws of those ratios, (draw, side, cell), for a batch of one."""
        scores = namespace(rates).asarray(rng.standard_normal((draw_count, 2, 1, 2)))
        return self._compute_ratios(rates, *DRAW_ERROR_FACTOR * scores.swapaxes(0, 1))[:, 0]

    def replace_cells(self, values: Array, ratios: Array, rates: Array) -> Array:
        """Return `values`, (member or draw, *cells), with the model's tails and not normalised."""
        xp, outer = namespace(values), self._gather_cells(values)
        anchor_values = (outer * self._is_anchor[..., None]).sum(axis=2, keepdims=True)
        modelled = ratios[..., None] * anchor_values + FIELD_FRACTION * outer
        outer = xp.where(((rates[..., None] > 0) & self._is_beyond)[..., None], modelled, outer)
        result = values.copy()
        lines, outer_count = xp.moveaxis(result, self.array_axis, 1), outer.shape[2]
        outer = outer.reshape(*outer.shape[:3], *lines.shape[2:])
        lines[:, :outer_count], lines[:, -outer_count:] = outer[:, 0, ::-1], outer[:, 1]
        return result

    @property
    def _is_anchor(self) -> Array:
        return namespace(self.anchors).arange(self.distances.shape[-1]) == self.anchors

    @property
    def _is_beyond(self) -> Array:
        return namespace(self.anchors).arange(self.distances.shape[-1]) > self.anchors

    def _gather_cells(self, values: Array) -> Array:
        """Return the outermost cells of `values` as (member, side, cell, line), going outwards."""
        xp, outer_count = namespace(values), self.distances.shape[-1]
        lines = xp.moveaxis(values, self.array_axis, 1)
        outer = xp.stack([lines[:, :outer_count][:, ::-1], lines[:, -outer_count:]], axis=1)
        return outer.reshape(len(values), 2, outer_count, -1)

    def _compute_ratios(self, rates: Array, shape_scores: Array, length_scores: Array) -> Array:
        """Return ratios (score, member, side, cell) for standard scores (score, member, side)."""
        xp, model = namespace(self.distances), self.model
        shapes = model.shape + model.shape_error * shape_scores
        length_errors = LENGTH_ERROR / xp.sqrt(xp.maximum(model.row_count, 1))
        lengths = model.length * xp.exp(length_errors * length_scores)
        distances = xp.maximum(self.distances, 0) / lengths[..., None]
        hazards = compute_hazard(distances, shapes[..., None], model.threshold_hazard[..., None])
        hazards -= xp.where(self._is_anchor, hazards, 0.0).sum(axis=-1, keepdims=True)
        masses = xp.exp(-xp.maximum(rates, 1)[..., None] * xp.maximum(hazards, 0))
        masses[..., :-1] = (
            masses[..., :-1] - masses[..., 1:]
        )  # the last cell has all that is beyond
        anchor_masses = (masses * self._is_anchor).sum(axis=-1, keepdims=True)
        return masses / (anchor_masses + TINY)


def locate_tail_cells(frame: Frame, shape: tuple[int, ...]) -> list[TailCells]:
    """Return the tails of each axis of the batch `frame` that has a model, on a lattice."""
    return [
        TailCells.from_transform(transform, cell_count, axis - len(shape))
        for axis, (transform, cell_count) in enumerate(zip(frame.transforms, shape, strict=True))
        if transform.tails and cell_count * MAX_FRACTION >= 1
    ]


def apply_tail_models(frame: Frame, values: Array) -> Array:
    """Return the densities `values`, (member, *cells), with the posterior mean tails of `frame`."""
    for cells in locate_tail_cells(frame, values.shape[1:]):
        rates = cells.choose_decay_rates(values)
        values = cells.replace_cells(values, cells.compute_mean_ratios(rates), rates)
        values = normalize_densities(values, frame.x_ndim)
    return values


def normalize_densities(values: Array, x_ndim: int) -> Array:
    """Scale `values`, (member or draw, *cells), to a mean of 1 over the y axes."""
    return values / values.mean(axis=tuple(range(1 + x_ndim, values.ndim)), keepdims=True)
