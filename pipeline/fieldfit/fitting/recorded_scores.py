"""Scores on the probability of the recorded values, for runs that differ in how they read them.

A density at tied values can be made arbitrarily high, so it favours the run that takes rounded
values as exact. These scores use the mean density over each value's recorded interval instead. The
intervals are detected from the whole dataset, so they are the same for every run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.distributions.base import Distribution
from fieldfit.distributions.lattice import INTERVAL_NODE_COUNT, MIN_DENSITY
from fieldfit.distributions.queries import NumericColumns, compute_logpdf, map_rows
from fieldfit.errors import InputError
from fieldfit.fitting.dataset import DatasetCache, validate_datasets
from fieldfit.fitting.result import FitResult
from fieldfit.frames.axis_transform import AxisTransform
from fieldfit.observations import (
    ChunkFactory,
    PreparedBatch,
    ValidatedBatch,
    iter_usable_rows,
    prepare_batch,
)
from fieldfit_kernels.backend import Device

RECORDING_SETTINGS = ("resolution", "atoms", "discrete")
"""The settings that change what a recorded value stands for."""
EXACT_STEP_RATIO = 1e-5
"""Beside a rounded y, an exact y gets an interval of this share of its range."""
STEP_OFFSETS = np.array([[-7, -5, -3, -1, 1, 3, 5, 7], [-1, 5, -5, 1, 7, -3, 3, -7]]).T / 16
"""Nodes in a step of one or two y, as a Latin square, for the mean of ln p over it."""

_PREPARED = WeakKeyDictionary[ValidatedBatch, PreparedBatch]()


@dataclass(frozen=True)
class Recording:
    """The rounding of each y of a dataset."""

    transforms: tuple[AxisTransform, ...]
    """Only their steps are set."""

    @classmethod
    def detect(cls, dataset: DatasetCache, settings: Settings, device: Device) -> Self | None:
        """Return the rounding that automatic settings would find, or None if there is none.

        Censored and blurred rows have scores of their own, so they give None too.
        """
        if settings.is_indirect:
            return None
        (entry,) = validate_datasets([dataset], settings, device)
        if isinstance(entry, InputError):
            raise entry
        batch, member = entry[0].validated, entry[1]
        if batch not in _PREPARED:
            automatic = settings.model_copy(update={"resolution": "auto", "atoms": "auto"})
            # The copy keeps no reference to the key, which could then never be freed.
            _PREPARED[batch] = prepare_batch(replace(batch), automatic)
        prepared, y_axes = _PREPARED[batch], range(len(settings.x), len(settings.axes))
        if not prepared.steps[member, y_axes].any():
            return None
        transforms = []
        for axis in y_axes:
            span, table = np.ptp(batch.ranges[member, axis]), prepared.wide_steps[axis]
            step = float(prepared.steps[member, axis] or EXACT_STEP_RATIO * span)
            wide_steps = None if table is None else table[member]
            transforms.append(AxisTransform(0.0, 1.0, step=step, wide_steps=wide_steps))
        return cls(tuple(transforms))

    def score_held_out(self, fit: FitResult, source: ChunkFactory) -> tuple[float, float]:
        """Return Σ weight · ln(probability / width) over the rows of `source`, and Σ weight."""
        return _sum_over_rows(lambda rows: self._score_rows(fit, rows), source, fit.settings)

    def correct_evidence(self, fit: FitResult, source: ChunkFactory) -> FitResult:
        """Return `fit`, of the rows of `source`, with the evidence of their recorded intervals.

        The likelihood at the fitted density is exchanged, and the Occam factor is kept.
        """
        total, weight = _sum_over_rows(
            lambda rows: self._score_rows(fit, rows) - _compute_own_likelihood(fit, rows),
            source,
            fit.settings,
        )
        term = fit.effective_row_count * total / weight
        return replace(
            fit,
            problem=replace(fit.problem, log_jacobian=fit.problem.log_jacobian + term),
            log_evidence=None if fit.log_evidence is None else fit.log_evidence + term,
        )

    def _score_rows(self, fit: FitResult, columns: NumericColumns) -> np.ndarray:
        distribution, x_ndim = fit.distribution, fit.distribution.x_ndim

        def score_chunk(chunk: NumericColumns) -> np.ndarray:
            pairs = zip(self.transforms, chunk[x_ndim:], strict=True)
            intervals = [transform.get_recorded_interval(y) for transform, y in pairs]
            if fit.is_discrete:
                log_masses = distribution.logpdf(chunk)
            else:
                masses = _integrate(distribution, chunk[:x_ndim], intervals)
                log_masses = np.log(np.maximum(masses, MIN_DENSITY))
            return np.asarray(log_masses - sum(np.log(end - start) for start, end in intervals))

        row_cost = INTERVAL_NODE_COUNT ** (distribution.y_ndim - 1)
        return map_rows(distribution, score_chunk, columns, row_cost=row_cost)


def _integrate(
    distribution: Distribution,
    x: NumericColumns,
    intervals: Sequence[tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Return the mass of the continuous part and of the atoms in each row's `intervals`."""
    shares, (start, end) = distribution.compute_atom_shares(x), intervals[-1]
    atoms = distribution.atom_values
    atom_masses = (shares * ((atoms > start[:, None]) & (atoms <= end[:, None]))).sum(axis=1)
    masses = distribution.continuous.integrate(x, intervals) * (1 - shares.sum(axis=1))
    return np.asarray(masses + atom_masses)


def _compute_own_likelihood(fit: FitResult, columns: NumericColumns) -> np.ndarray:
    """Return each row's term in the likelihood that `fit` maximised: ln p, averaged over a step."""
    distribution, x_ndim = fit.distribution, fit.distribution.x_ndim
    at_values = compute_logpdf(distribution, columns)
    if not any(distribution.continuous.recording_steps[x_ndim:]):
        return at_values
    pairs = zip(distribution.continuous.frame.transforms[x_ndim:], columns[x_ndim:], strict=True)
    intervals = [transform.get_recorded_interval(y) for transform, y in pairs]
    total = np.zeros(len(at_values))
    for offsets in STEP_OFFSETS + 0.5:
        y = [a + (b - a) * offset for (a, b), offset in zip(intervals, offsets, strict=False)]
        total += compute_logpdf(distribution.continuous, [*columns[:x_ndim], *y])
    shares = distribution.compute_atom_shares(columns[:x_ndim])
    averaged = total / len(STEP_OFFSETS) + np.log1p(-shares.sum(axis=1))
    return np.where(np.isin(columns[-1], distribution.atom_values), at_values, averaged)


def _sum_over_rows(
    score: Callable[[NumericColumns], np.ndarray], source: ChunkFactory, settings: Settings
) -> tuple[float, float]:
    """Return Σ weight · `score` and Σ weight over the usable rows of `source`."""
    total = weight = 0.0
    for _, batch in iter_usable_rows([source], settings):
        rows = batch.get_member(0)
        total += float(rows.weights @ score(rows.values))
        weight += float(rows.weights.sum())
    return total, weight
