"""The average of the MAP densities of each job's plausible frames and priors, on one lattice."""

import numpy as np

from fieldfit.fitting.model_space import ModelSpace
from fieldfit.fitting.selection import WeightedModels
from fieldfit.frames.frame import get_cell_centres
from fieldfit_kernels.arrays.batch import append_axes
from fieldfit_kernels.arrays.softmax import softmax
from fieldfit_kernels.backend import Array, get_device_namespace, namespace
from fieldfit_kernels.binning import interpolate
from fieldfit_kernels.lattice import Lattice, resize_coefficients


def average_densities(
    space: ModelSpace, lattice: Lattice, models: WeightedModels, fields: Array, densities: Array
) -> Array:
    """Return each job's weighted mean of P, in the frame of its most probable model.

    Parameters
    ----------
    fields, densities
        The MAP field and P of each job's most probable model, solved on `lattice`. The other
        models are known only from the search.
    """
    is_first = models.find_first_models(space)
    if is_first.all() or models.coefficients is None:
        return densities
    xp, others = namespace(fields), np.flatnonzero(~is_first)
    owners = is_first.cumsum()[others] - 1
    firsts = np.flatnonzero(is_first)[owners]
    is_same_frame = models.options[others] == models.options[firsts]

    # Another prior in the same frame is a correction to the final field, so it gains its detail.
    baselines = append_axes(xp.asarray(1.0 * is_same_frame), lattice.ndim)
    changes = models.coefficients[others] - baselines * models.coefficients[firsts]
    other_fields = lattice.to_cells(resize_coefficients(changes, lattice))
    other_fields += baselines * fields[owners]
    masses = softmax(other_fields, len(lattice.y))[0]
    if len(moved := np.flatnonzero(~is_same_frame)):
        sources, targets = models.options[others[moved]], models.options[firsts[moved]]
        masses[moved] = _resample_to_frames(space, lattice, masses[moved], sources, targets)

    weights = append_axes(xp.asarray(models.weights), lattice.ndim)
    masses *= lattice.y_size * weights[others]
    averages = densities * weights[np.flatnonzero(is_first)]
    ranks = others - firsts
    for rank in range(
        1, ranks.max() + 1
    ):  # A job occurs once in each, so the sum is deterministic.
        rows = np.flatnonzero(ranks == rank)
        averages[owners[rows]] += masses[rows]
    return averages


def _resample_to_frames(
    space: ModelSpace, lattice: Lattice, masses: Array, sources: np.ndarray, targets: np.ndarray
) -> Array:
    """Convert cell probabilities in the frames of options `sources` to those of `targets`."""
    xp = get_device_namespace(space.device)
    grids = np.meshgrid(*map(get_cell_centres, lattice.shape), indexing="ij", sparse=True)
    centres = [xp.asarray(grid[None]) for grid in grids]
    values = xp.empty((lattice.ndim, *masses.shape))
    log_masses = xp.empty(masses.shape)
    for rows, frame in space.group_frames(targets):
        x_transforms = frame.transforms[: frame.x_ndim]
        columns = [each.inverse(c, None) for each, c in zip(x_transforms, centres, strict=False)]
        columns += frame.inverse(centres)
        for axis, column in enumerate(columns):
            values[axis][rows] = column
        log_masses[rows] = -frame.forward(columns)[1]
    for rows, frame in space.group_frames(sources):
        positions, log_jacobians = frame.forward([column[rows] for column in values])
        positions = [position.reshape(len(rows), -1) for position in positions]
        resampled = interpolate(lattice.axes, masses[rows], positions).reshape(-1, *lattice.shape)
        log_masses[rows] += xp.log(resampled + 1e-300) + log_jacobians
    return softmax(log_masses, len(lattice.y))[0]
