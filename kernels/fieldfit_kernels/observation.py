"""The observation operator: from the true probabilities of cells to those of what was recorded.

At each x, the probabilities are blurred by the measurement error, multiplied by the exposure and
renormalized. An uncensored row then has the probability of its cell, and a censored row that of all
cells on one side of its limit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from fieldfit_kernels.arrays.batch import append_axes
from fieldfit_kernels.axis import Axis, get_eigenvalues
from fieldfit_kernels.backend import Array, is_on_host, namespace
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.truncated_lattice import truncate_lattice

LOG_ZERO = -1e30
"""Stands for −inf in a log exposure, so that an x with no observed cell gives no NaN."""
MAX_BLUR_EXPONENT = 40
"""A mode that the blur multiplies by less than e to minus this power is lost in rounding."""


@dataclass(frozen=True)
class Observation:
    """How the rows of a batch were recorded. A field that does not apply is None.

    Rows with about the same measurement error form a *group*. Without errors there is one group.
    """

    log_exposure: Array | None = None
    """(batch, *shape): the log probability that a row in a cell is recorded, up to a constant for
    each x. It is −inf in a masked cell."""
    blur_widths: Array | None = None
    """(batch, group, y axis): the standard deviation of a Gaussian error on the unit box."""
    group_counts: Array | None = None
    """(batch, group, *shape): the uncensored counts of each group. It goes with `blur_widths`."""
    censored_counts: Array | None = None
    """(batch, group, 2, *shape): the binned limits of rows that lie below, and above, their limit.
    It needs one y axis that is not periodic."""

    @property
    def is_local(self) -> bool:
        """Whether every row is recorded in its own cell, which keeps the softmax energy convex."""
        return self.blur_widths is None and self.censored_counts is None

    def add_censored_counts(self, counts: Array, ndim: int) -> Array:
        """Return the uncensored `counts`, on `ndim` lattice axes, plus the limits in each cell."""
        if self.censored_counts is None:
            return counts
        return counts + self.censored_counts.sum(axis=(-ndim - 2, -ndim - 1))

    @classmethod
    def combine(
        cls, function: Callable[[list[Array]], Array], observations: Sequence[Self]
    ) -> Self:
        """Merge each field of `observations`, which all have the same fields, by `function`."""
        columns = zip(*(vars(observation).values() for observation in observations), strict=True)
        return cls(*(None if arrays[0] is None else function(list(arrays)) for arrays in columns))

    def map_arrays(self, function: Callable[[Array], Array]) -> Self:
        """Apply `function` to each field that is not None."""
        return self.combine(lambda arrays: function(arrays[0]), [self])


def apply_blur(lattice: Lattice, blur_widths: Array, values: Array) -> Array:
    """Convolve `values`, (..., batch, group or 1, *shape), along y. The operator is symmetric.

    The kernel is that of diffusion between the cells: positive, of variance `blur_widths`², and
    Gaussian once it is a few cells wide. It reflects at the edges, or wraps if they are periodic.
    """
    xp = namespace(values)
    y_lattice = _get_blur_lattice(lattice.y)
    if is_on_host(values):  # a GPU would have to wait for the widths
        narrowest = blur_widths.min(axis=(0, 1))
        y_lattice = _truncate_blur_lattice(y_lattice, tuple(narrowest.tolist()))
    exponent: Array = 0.0
    for index, (array_axis, axis) in enumerate(zip(y_lattice.array_axes, y_lattice.y, strict=True)):
        eigenvalues = get_eigenvalues(axis, array_axis, xp)[: y_lattice.mode_shape[index]]
        exponent = exponent + append_axes(blur_widths[..., index] ** 2, lattice.ndim) * eigenvalues
    return y_lattice.to_cells(y_lattice.to_modes(values) * (xp.exp(-exponent / 2) / lattice.y_size))


def sum_beyond_limits(values: Array, ndim: int) -> Array:
    """Sum `values` below and above each cell's centre along the last of `ndim` lattice axes.

    The two sides make a new axis before those of the lattice.
    """
    xp, half = namespace(values), values / 2
    below = values.cumsum(axis=-1) - half
    above = values[..., ::-1].cumsum(axis=-1)[..., ::-1] - half
    return xp.stack([below, above], axis=-ndim - 1)


def spread_beyond_limits(values: Array, ndim: int) -> Array:
    """Apply the adjoint of `sum_beyond_limits`, which removes the axis of the sides."""
    below, above = namespace(values).moveaxis(values, -ndim - 1, 0)
    return below[..., ::-1].cumsum(axis=-1)[..., ::-1] + above.cumsum(axis=-1) - (below + above) / 2


@lru_cache(maxsize=64)
def _get_blur_lattice(y_axes: tuple[Axis, ...]) -> Lattice:
    """Return a lattice on `y_axes` whose modes diagonalize the blur."""
    return Lattice(
        (), tuple(axis if axis.edge == "periodic" else Axis(axis.cell_count) for axis in y_axes)
    )


@lru_cache(maxsize=64)
def _truncate_blur_lattice(lattice: Lattice, widths: tuple[float, ...]) -> Lattice:
    """Return `lattice` with only the modes that survive a blur of `widths`."""
    exponents = (
        width**2 / 2 * axis.compute_eigenvalues()
        for axis, width in zip(lattice.y, widths, strict=True)
    )
    return truncate_lattice(
        lattice, tuple(int((~(e > MAX_BLUR_EXPONENT)).sum()) for e in exponents)
    )
