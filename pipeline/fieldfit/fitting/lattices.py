"""Lattice sizes. Defaults come from a short list, so that many datasets share each lattice."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fieldfit.config.settings import Settings, get_column_setting
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.lattice import Lattice


class SizeLimits(NamedTuple):
    """Cell counts for one number of axes."""

    initial_x: int
    initial_y: int
    """Along each x and each y when the search starts: enough for a few peaks that drift with x."""
    max_search: int
    """In all during the search, at which one evaluation takes some tens of milliseconds."""
    min_final: int
    """Along each axis of the final lattice, so that plotted curves look smooth."""
    max_final: int
    """In all on a default final lattice, at which a solve takes about a second."""


SIZE_LIMITS = {
    1: SizeLimits(initial_x=0, initial_y=48, max_search=2**10, min_final=192, max_final=2**12),
    2: SizeLimits(initial_x=16, initial_y=32, max_search=2**14, min_final=64, max_final=2**17),
    3: SizeLimits(initial_x=12, initial_y=16, max_search=2**15, min_final=24, max_final=2**18),
    4: SizeLimits(initial_x=8, initial_y=12, max_search=2**15, min_final=12, max_final=2**18),
}
"""By number of axes."""
GRID_SIZES = np.array([4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096])
"""Sizes with fast transforms and whole cells of padding."""
MAX_UNMERGED_CELLS, MERGED_SIZE = 64 * 96, 128
"""Final lattices of two axes between these sizes all become the square. Few datasets need each, so
their spare cells cost less than solving five distinct lattices."""
MIN_THINNED_CELLS, THINNING_FACTOR = 8, 0.95
"""A shape that exceeds its limit shrinks by this factor at a time, down to this many cells."""
ONE_AXIS_MARGIN = 0.75
"""One axis can afford wide padding, which brings its smoothest modes close to polynomials."""
MAX_ROW_LOSS, MAX_TOTAL_LOSS = 5e-4, 0.5
"""The log likelihood, in nats, that one row and that all rows may lose to the cells of an axis."""
LOSS_ORDER = 3
"""The loss falls as cells^-4 for a smooth density, and more slowly at a kink."""
MAX_SEARCH_COARSENING = 2.5
"""The search doubles the cells of an axis once they are this many times wider than the final ones.
So they are about twice as wide, and a batch visits few distinct lattices."""
MAX_CELLS_TO_DOUBLE_ALL_AXES = 2**9
"""A lattice this small has one successor. Its spare cells cost less than further distinct lattices,
each of which takes a GPU thousands of launches."""
MIN_STEP_LIMITED_CELLS, STEP_LIMITED_BITS = 6, 3
"""The search has at most one cell for each quantisation step, rounded down to this many bits."""


def build_lattice(settings: Settings, shape: Sequence[int]) -> Lattice:
    """Return the lattice of `shape` cells, with the edges that `settings` specify."""
    margin = ONE_AXIS_MARGIN if len(shape) == 1 else Axis.margin
    axes = tuple(
        Axis(int(cells), "periodic" if settings.is_periodic(name) else settings.boundary, margin)
        for name, cells in zip(settings.axes, shape, strict=True)
    )
    return Lattice(axes[: len(settings.x)], axes[len(settings.x) :])


def get_given_shape(settings: Settings) -> np.ndarray:
    """Return the cells that `settings.grid` gives for each axis, and 0 where it is free."""
    return np.array([get_column_setting(settings.grid, name) or 0 for name in settings.axes])


def get_initial_shape(settings: Settings) -> np.ndarray:
    """Return the shape on which the search starts, before `select_search_shapes` limits it."""
    limits = SIZE_LIMITS[len(settings.axes)]
    return np.array([limits.initial_x] * len(settings.x) + [limits.initial_y] * len(settings.y))


def compute_target_shapes(
    shape: Sequence[int], row_losses: np.ndarray, row_counts: np.ndarray
) -> np.ndarray:
    """Return the shapes on which `row_losses`, measured on `shape`, would become negligible."""
    allowed_losses = np.minimum(MAX_ROW_LOSS, MAX_TOTAL_LOSS / row_counts)
    return np.asarray(shape * (row_losses / allowed_losses[:, None]) ** (1 / LOSS_ORDER))


def refine_search_shapes(shape: np.ndarray, target_shapes: np.ndarray) -> np.ndarray:
    """Return `shape` for each member, doubled on the axes that are far below `target_shapes`."""
    is_too_coarse = target_shapes > MAX_SEARCH_COARSENING * shape
    if shape.prod() <= MAX_CELLS_TO_DOUBLE_ALL_AXES:
        is_too_coarse |= is_too_coarse.any(axis=1, keepdims=True)
    return np.where(is_too_coarse, 2 * shape, shape)


def select_search_shapes(
    target_shapes: np.ndarray, given_shape: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Round `target_shapes` up, but stay within `given_shape` and coarser than `steps`.

    Rows are spread evenly over their quantisation step, and finer cells would fit that staircase.
    """
    max_cell_count = SIZE_LIMITS[len(given_shape)].max_search
    shapes = round_grid_shapes(target_shapes, np.zeros_like(given_shape), max_cell_count)
    step_counts = (1 / np.maximum(steps, 1e-9) + 1e-3).clip(MIN_STEP_LIMITED_CELLS)
    unit = 2 ** (np.floor(np.log2(step_counts)) + 1 - STEP_LIMITED_BITS)
    shapes = np.minimum(shapes, step_counts // unit * unit).astype(int)
    limited = np.minimum(shapes, given_shape)
    result: np.ndarray = np.where(given_shape > 0, limited, shapes)
    return result


def select_final_shapes(target_shapes: np.ndarray, given_shape: np.ndarray) -> np.ndarray:
    """Round `target_shapes` up within the limits of a final lattice, or keep `given_shape`."""
    limits = SIZE_LIMITS[len(given_shape)]
    shapes = round_grid_shapes(target_shapes.clip(limits.min_final), given_shape, limits.max_final)
    if len(given_shape) == 2 and not given_shape.any():
        is_merged = (shapes.prod(axis=1) > MAX_UNMERGED_CELLS) & (shapes.max(axis=1) <= MERGED_SIZE)
        shapes[is_merged] = MERGED_SIZE
    return shapes


def round_grid_shapes(
    target_shapes: np.ndarray, given_shape: np.ndarray, max_cell_count: int
) -> np.ndarray:
    """Round each entry of `target_shapes`, of shape (batch, axis), up to one of `GRID_SIZES`.

    Positive entries of `given_shape` are used unchanged. The other axes are scaled down by a common
    factor until the product is at most `max_cell_count`, but not below `MIN_THINNED_CELLS`.

    >>> round_grid_shapes(np.array([[20, 33], [500, 500]]), np.array([0, 0]), 10_000)
    array([[24, 48],
           [96, 96]])
    """
    targets = target_shapes.astype(float)
    while True:
        rounded = GRID_SIZES[np.searchsorted(GRID_SIZES[:-1], targets * (1 - 1e-9))]
        shapes = np.where(given_shape > 0, given_shape, rounded)
        can_shrink = targets.max(axis=1) > MIN_THINNED_CELLS
        is_too_large = can_shrink & (shapes.prod(axis=1) > max_cell_count)
        if not is_too_large.any():
            return shapes
        thinned = np.maximum(THINNING_FACTOR * targets, np.minimum(targets, MIN_THINNED_CELLS))
        targets = np.where(is_too_large[:, None], thinned, targets)
