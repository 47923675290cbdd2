"""Starting points for Newton under softmax: smoothed counts, or the solution on fewer cells."""

import math
from dataclasses import replace

import numpy as np

from fieldfit_kernels.arrays.batch import append_axes, sum_trailing_axes
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import TINY, Array, namespace, to_host
from fieldfit_kernels.binning import coarsen
from fieldfit_kernels.lattice import Lattice, resize_coefficients
from fieldfit_kernels.objectives.hessian_blocks import LatticeHessian
from fieldfit_kernels.objectives.observed import build_scaled_objective
from fieldfit_kernels.objectives.softmax import SoftmaxObjective
from fieldfit_kernels.observation import LOG_ZERO, Observation
from fieldfit_kernels.truncated_lattice import find_bounding_box, truncate_lattice

MIN_SIZE_TO_COARSEN = 10_000
"""Up to this many cells, a second solve costs more than the Newton steps that it saves."""
COARSENING_FACTOR = 4
MIN_COARSE_CELLS = {1: 24, 2: 24, 3: 12, 4: 8}
"""The minimum cell count along an axis of a coarse lattice, by the number of axes."""

MAX_TRUNCATED_ENERGY = 3.0
"""The energy, in nats, that the modes dropped along each axis may hold."""
MIN_TRUNCATED_MODES, TRUNCATED_CELL_MULTIPLE = 12, 8
"""An axis keeps at least this many modes, rounded up to a multiple that transforms quickly."""
MIN_SIZE_REDUCTION, TARGET_SIZE_REDUCTION, MAX_OVERSAMPLING = 2.5, 24, 3
"""Truncation must shrink the lattice by the minimum. Any reduction beyond the target is spent on
oversampling the modes that are kept."""

MIN_MODES_TO_DROP = 2**19
"""With fewer modes, a warm start converges before a second, smaller solve would pay."""
MAX_DROPPED_RATIO = 0.1
"""With a lower precision ratio where the data lie, a mode follows from its gradient in one step."""

SMOOTHING_RATIO, PSEUDOCOUNT_PER_MODE = 10.0, 0.4
"""The initial field keeps the modes above this precision ratio, and adds a pseudocount for each."""


def get_coarse_lattice(lattice: Lattice) -> Lattice | None:
    """Return the lattice to solve on before `lattice`, or None if that would not save time."""
    shape = tuple(
        max(min(count, MIN_COARSE_CELLS[lattice.ndim]), math.ceil(count / COARSENING_FACTOR))
        for count in lattice.shape
    )
    saves_time = lattice.size > max(MIN_SIZE_TO_COARSEN, 2 * math.prod(shape))
    return lattice.with_shape(shape) if saves_time else None


def coarsen_data(
    counts: Array, observation: Observation, lattice: Lattice
) -> tuple[Array, Observation]:
    """Return `counts` and `observation` on the cells of a coarser `lattice`."""
    log_exposure = observation.log_exposure
    if log_exposure is not None:
        # The mean of the logarithm stays exact over any range, and masked cells count by area.
        xp, level = namespace(counts), _fill_masked_cells(counts, log_exposure)
        fractions = xp.exp(log_exposure - level)
        area = coarsen(fractions, lattice.shape) + TINY
        offset = level.min(axis=lattice.array_axes, keepdims=True)  # `coarsen` clips at 0
        mean_level = coarsen(fractions * (level - offset), lattice.shape) / area + offset
        log_exposure = mean_level + xp.log(area * (lattice.size / counts[0].size))
    group_counts, censored_counts = (
        None if array is None else coarsen(array, lattice.shape)
        for array in (observation.group_counts, observation.censored_counts)
    )
    coarse = Observation(log_exposure, observation.blur_widths, group_counts, censored_counts)
    return coarsen(counts, lattice.shape), coarse


def restrict_objective(
    objective: SoftmaxObjective, lattice: Lattice, counts: Array, observation: Observation | None
) -> SoftmaxObjective:
    """Return the objective of `counts` on a coarser `lattice`, with the prior of `objective`."""
    scale = resize_coefficients(objective.scale, lattice)
    return build_scaled_objective(lattice, counts, scale, observation)


def find_truncated_problem(objective: SoftmaxObjective) -> SoftmaxObjective | None:
    """Return `objective` on a much smaller lattice that still resolves its field, or None.

    Under a smooth prior, the high frequencies of the counts hardly move the field. Dropping them
    leaves the low frequencies unchanged, whereas merging cells would blur those too.
    """
    lattice, xp = objective.lattice, namespace(objective.counts)
    observation = objective.observation
    is_plain = observation.is_local and observation.log_exposure is None
    if not is_plain or lattice.size <= MIN_SIZE_TO_COARSEN:
        return None
    reflecting = _to_reflecting_edges(lattice)
    moments, scale = reflecting.to_modes(objective.counts), objective.scale
    for array_axis, axis in zip(lattice.array_axes, lattice.axes, strict=True):
        if axis.padding:
            same_frequency = xp.arange(axis.cell_count) * axis.mode_count // axis.cell_count
            scale = scale.take(same_frequency, axis=array_axis)
    shape = _choose_truncated_shape(lattice, (scale * moments) ** 2)
    if MIN_SIZE_REDUCTION * math.prod(shape) > lattice.size:
        return None
    reflecting = reflecting.with_shape(shape)
    counts = reflecting.to_cells(resize_coefficients(moments, reflecting)) / reflecting.size
    return restrict_objective(objective, lattice.with_shape(shape), counts, None)


def drop_weak_modes(objective: SoftmaxObjective) -> SoftmaxObjective | None:
    """Return `objective` on all of its cells but far fewer modes, or None if it needs them."""
    lattice = objective.lattice
    if math.prod(lattice.mode_shape) < MIN_MODES_TO_DROP:
        return None
    # The counts are more concentrated than the fitted weights, so this errs towards more modes.
    hessian = LatticeHessian(lattice, objective.scale, cell_weights=objective.counts, mass=None)
    local_ratios = hessian.estimate_precision_ratios() * hessian.compute_concentration()
    truncated = truncate_lattice(lattice, find_bounding_box(local_ratios > MAX_DROPPED_RATIO))
    if MIN_SIZE_REDUCTION * math.prod(truncated.mode_shape) > math.prod(lattice.mode_shape):
        return None
    return replace(
        objective, lattice=truncated, scale=resize_coefficients(objective.scale, truncated)
    )


def compute_initial_z(objective: SoftmaxObjective) -> Array:
    """Return the z of the logarithm of the counts, smoothed about as much as the prior will."""
    lattice, xp = objective.lattice, namespace(objective.counts)
    padded, ndim, y_ndim = lattice.with_padding, lattice.ndim, len(lattice.y)
    row_density = append_axes(sum_trailing_axes(objective.totals, ndim), ndim) / lattice.volume
    ratios = objective.scale**2 * row_density
    gains = ratios / (ratios + SMOOTHING_RATIO)
    floor = PSEUDOCOUNT_PER_MODE * append_axes(sum_trailing_axes(gains, ndim), ndim) + TINY
    # The modes that are constant in y have a scale of zero, but the smoothed counts need them.
    constant_in_y = (..., *[0] * y_ndim)
    gains[constant_in_y] = gains[(*constant_in_y[:-1], 1)]
    counts, observation = objective.counts, objective.observation
    if observation.censored_counts is not None:
        counts = counts + observation.censored_counts.sum(axis=(1, 2))
    smoothed = padded.to_cells(padded.to_modes(lattice.pad(counts, "symmetric")), gains)
    field = xp.log(smoothed.clip(0, None) + floor)
    if observation.log_exposure is not None:
        field -= lattice.pad(_fill_masked_cells(counts, observation.log_exposure), "symmetric")
    field -= append_axes(sum_trailing_axes(field, y_ndim), y_ndim) / padded.y_size
    normalization = math.sqrt(lattice.volume) / padded.size
    whitening = objective.scale * (normalization * row_density) / (ratios + SMOOTHING_RATIO)
    return padded.to_modes(field, whitening)


def _fill_masked_cells(counts: Array, log_exposure: Array) -> Array:
    """Raise `log_exposure` to at least its minimum over the cells that hold many of `counts`."""
    xp, axes = namespace(counts), tuple(range(1, counts.ndim))
    is_occupied = counts >= xp.minimum(counts.mean(axis=axes, keepdims=True), 0.5)
    is_occupied &= log_exposure > LOG_ZERO
    highest = log_exposure.max(axis=axes, keepdims=True)
    lowest = xp.where(is_occupied, log_exposure, highest).min(axis=axes, keepdims=True)
    return xp.maximum(log_exposure, lowest)


def _choose_truncated_shape(lattice: Lattice, power: Array) -> tuple[int, ...]:
    """Return a shape that holds nearly all of `power`, the squared whitened gradient by mode."""
    marginals = [
        power.sum(axis=tuple(other for other in lattice.array_axes if other != array_axis))
        for array_axis in lattice.array_axes
    ]
    concatenated = to_host(namespace(power).concatenate(marginals, axis=1))
    mode_counts = []
    for spectrum in np.split(concatenated, np.cumsum(lattice.shape)[:-1], axis=1):
        is_needed = spectrum[:, ::-1].cumsum(axis=1) > MAX_TRUNCATED_ENERGY
        mode_counts.append(max(MIN_TRUNCATED_MODES, is_needed.sum(axis=1).max()))
    spare_factor = lattice.size / TARGET_SIZE_REDUCTION / math.prod(mode_counts)
    oversampling = np.clip(spare_factor ** (1 / lattice.ndim), 1, MAX_OVERSAMPLING)
    multiple = TRUNCATED_CELL_MULTIPLE
    return tuple(
        min(cell_count, multiple * math.ceil(oversampling * mode_count / multiple))
        for cell_count, mode_count in zip(lattice.shape, mode_counts, strict=True)
    )


def _to_reflecting_edges(lattice: Lattice) -> Lattice:
    """Return `lattice` with reflecting edges on every axis that is not periodic."""
    x, y = (
        tuple(axis if axis.edge == "periodic" else Axis(axis.cell_count) for axis in axes)
        for axes in (lattice.x, lattice.y)
    )
    return Lattice(x, y)
