"""A smooth function of a batch's columns, held as a table and fitted to values at its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from types import ModuleType
from typing import Self

import numpy as np

from fieldfit.observations.quantiles import Marginal
from fieldfit_kernels.arrays.batch import append_axes
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import TINY, Array, namespace
from fieldfit_kernels.binning import bin_points, interpolate
from fieldfit_kernels.lattice import Lattice

TABLE_CELLS = {1: 512, 2: 96, 3: 28, 4: 12}
"""Cells along each axis, by the number of axes: about 20,000 in all at most."""
SCALE_LEVELS = np.linspace(0.02, 0.98, 17)
"""The quantiles that a coordinate should space evenly."""
LINEAR_WIDTH_RATIO = 100
"""With a width of this many times their range, asinh is linear over the rows."""
LINEAR_PREFERENCE = 1.06
"""The factor on the evenness of the linear map, so that it is chosen for Gaussian rows."""
MAX_OVERHANG = 2.0
"""A table extends past those quantiles by at most this multiple of their range."""
POLYNOMIAL_DEGREE, ROWS_PER_TERM, RIDGE = 4, 5, 1e-8
"""A polynomial removes the trend first, which local means would miss at the edges. It needs this
many rows for each term, and the ridge keeps collinear terms solvable."""
STEPS_PER_WIDTH, MIN_ROWS_PER_WIDTH = 2, 2
"""Local means of the residuals are then added this often at each halving of the kernel's width,
while a box of that width holds this many rows on average."""
MIN_GAIN, MIN_GAIN_ROWS = 0.01, 2
"""A step must lower the absolute leave-one-out error by this fraction, plus this many rows'."""
MAX_LEVERAGE = 0.5
"""Keeps a few isolated rows from deciding that error."""
PSEUDO_ROWS = 0.1
"""Shrinks a local mean to 0 where there are no rows."""


@dataclass(frozen=True)
class TableAxis:
    """Maps a column onto [0, 1] by a scaled asinh, or by its period. Arrays are (member, 1)."""

    origin: Array
    width: Array
    start: Array
    span: Array
    period: tuple[float, float] | None

    @classmethod
    def from_marginal(cls, marginal: Marginal, period: tuple[float, float] | None) -> Self:
        """Choose the most even of four maps: near linear, or logarithmic from an end or the middle.

        A map of ranks would be more even, but its kinks would show in the table's function.
        """
        xp, quantiles = namespace(marginal.values), marginal.compute_quantiles(SCALE_LEVELS)
        minimum, maximum = marginal.values[:, :1], marginal.values[:, -1:]
        low, lower, median, upper, high = (quantiles[:, i : i + 1] for i in (0, 4, 8, 12, 16))
        origins = xp.stack([median, median, minimum, maximum])
        linear_width = LINEAR_WIDTH_RATIO * (high - low)
        widths = xp.stack([linear_width, (upper - lower) / 2, low - minimum, maximum - high])
        widths = xp.where(widths > 0, widths, xp.where(maximum > minimum, maximum - minimum, 1.0))
        knots = xp.arcsinh((quantiles - origins) / widths)
        shares = xp.diff(knots, axis=-1) / (knots[..., -1:] - knots[..., :1] + TINY)
        evenness = xp.sqrt(abs(shares)).sum(axis=-1)
        evenness[0] *= LINEAR_PREFERENCE
        best = evenness.argmax(axis=0), xp.arange(len(median))
        origin, width, knots = origins[best], widths[best], knots[best]
        first, last = knots[:, :1], knots[:, -1:]
        overhang = MAX_OVERHANG * (last - first)
        start = xp.maximum(xp.arcsinh((minimum - origin) / width), first - overhang)
        end = xp.minimum(xp.arcsinh((maximum - origin) / width), last + overhang)
        return cls(origin, width, start, xp.where(end > start, end - start, 1.0), period)

    def forward(self, values: Array) -> Array:
        """Return the positions of `values`, (member, point). Beyond the rows they are constant."""
        if self.period:
            return (values - self.period[0]) / (self.period[1] - self.period[0]) % 1
        scaled = namespace(values).arcsinh((values - self.origin) / self.width)
        return ((scaled - self.start) / self.span).clip(0, 1)


@dataclass(frozen=True)
class TableSmoother:
    """Operations on tables of shape (member, *cell counts), over the first axes of a dataset."""

    axes: tuple[Axis, ...]

    @classmethod
    def from_axes(cls, axes: Sequence[TableAxis]) -> Self:
        cell_count = TABLE_CELLS[len(axes)]
        return cls(tuple(Axis(cell_count, "periodic" if a.period else "reflect") for a in axes))

    def bin_values(self, positions: Sequence[Array], values: Array) -> Array:
        """Return the table of the sums of `values`, (member, row)."""
        return bin_points(Lattice((), self.axes), self._inset(positions), values)

    def evaluate(self, table: Array, positions: Sequence[Array]) -> Array:
        """Return `table` at `positions`."""
        return interpolate(self.axes, table, self._inset(positions))

    def _inset(self, positions: Sequence[Array]) -> list[Array]:
        """Move 0 and 1 to the outer cell centres, beyond which interpolation is constant."""
        return [
            p if axis.edge == "periodic" else (0.5 + p * (axis.cell_count - 1)) / axis.cell_count
            for axis, p in zip(self.axes, positions, strict=True)
        ]

    def blur(self, table: Array, level: int) -> Array:
        """Convolve `table` with a Gaussian of peak 1, whose width is 2^-`level` of each axis."""
        xp = namespace(table)
        for array_axis, axis in enumerate(self.axes, 1):
            moved = xp.moveaxis(table, array_axis, -1)
            blurred = moved.reshape(-1, axis.cell_count) @ _get_kernel(axis, level, xp)
            table = xp.moveaxis(blurred.reshape(moved.shape), -1, array_axis)
        return table

    def fit_table(self, positions: Sequence[Array], values: Array, is_row: Array) -> Array:
        """Return a table that follows `values`, (member, row), as closely as other rows predict.

        `is_row` is 1 for a row and 0 on padding. Values without a pattern give a table of zeros,
        so their mean must have been removed.
        """
        xp, row_counts = namespace(values), is_row.sum(axis=1)
        max_error_ratios = 1 - MIN_GAIN - MIN_GAIN_ROWS / row_counts
        table, residuals = self._fit_polynomial(
            positions, values * is_row, is_row, max_error_ratios
        )
        # A residual divided by its share estimates the row's error if it had been left out.
        shares, errors = xp.ones(values.shape), abs(residuals).sum(axis=1)
        row_table, max_row_count = self.bin_values(positions, is_row), float(row_counts.max())
        for level in range(2, (self.axes[0].cell_count - 1).bit_length()):
            min_row_count = MIN_ROWS_PER_WIDTH * 2 ** ((level - 1) * len(self.axes))
            if max_row_count < min_row_count:
                break
            totals = self.blur(row_table, level) + PSEUDO_ROWS
            leverages = xp.minimum(1 / self.evaluate(totals, positions), MAX_LEVERAGE)
            for _ in range(STEPS_PER_WIDTH):
                means = self.blur(self.bin_values(positions, residuals), level) / totals
                new_residuals = (residuals - self.evaluate(means, positions)) * is_row
                new_shares = shares * (1 - leverages)
                new_errors = (abs(new_residuals) / new_shares).sum(axis=1)
                is_better = (new_errors < max_error_ratios * errors) & (row_counts >= min_row_count)
                if not is_better.any():
                    break
                table = table + means * append_axes(is_better, len(self.axes))
                residuals = xp.where(is_better[:, None], new_residuals, residuals)
                shares = xp.where(is_better[:, None], new_shares, shares)
                errors = xp.where(is_better, new_errors, errors)
        return table

    def _fit_polynomial(
        self, positions: Sequence[Array], values: Array, is_row: Array, max_error_ratios: Array
    ) -> tuple[Array, Array]:
        """Return the table of a least-squares polynomial, or of 0, and its residuals.

        A periodic axis has no terms.
        """
        xp = namespace(values)
        basis = _get_polynomials(self.axes, xp)
        rows, sums = (self.bin_values(positions, a).reshape(len(a), -1) for a in (is_row, values))
        gram = xp.stack([(rows * column) @ basis.T for column in basis], axis=1)
        row_counts = is_row.sum(axis=1)
        gram += RIDGE * append_axes(row_counts, 2) * xp.eye(len(basis))
        coefficients = xp.linalg.solve(gram, (sums @ basis.T)[..., None])[..., 0]
        table = (coefficients @ basis).reshape(-1, *(axis.cell_count for axis in self.axes))
        residuals = (values - self.evaluate(table, positions)) * is_row
        max_errors = max_error_ratios * (1 - len(basis) / row_counts) * abs(values).sum(axis=1)
        is_better = abs(residuals).sum(axis=1) < max_errors
        is_better &= row_counts >= ROWS_PER_TERM * len(basis)
        table *= append_axes(is_better, len(self.axes))
        return table, xp.where(is_better[:, None], residuals, values)


@lru_cache(maxsize=32)
def _get_kernel(axis: Axis, level: int, xp: ModuleType) -> Array:
    offsets = np.arange(axis.cell_count) / axis.cell_count
    distances = offsets[:, None] - offsets
    if axis.edge == "periodic":
        distances = np.sin(np.pi * distances) / np.pi
    # The floor avoids subnormal numbers, which are slow.
    return xp.asarray(np.exp(np.maximum(-0.5 * (distances * 2.0**level) ** 2, -200)))


@lru_cache(maxsize=4)
def _get_polynomials(axes: tuple[Axis, ...], xp: ModuleType) -> Array:
    """Return the monomials up to `POLYNOMIAL_DEGREE` on the table, of shape (term, cell)."""
    degrees = [range(1 if axis.edge == "periodic" else POLYNOMIAL_DEGREE + 1) for axis in axes]
    terms = [term for term in product(*degrees) if sum(term) <= POLYNOMIAL_DEGREE]
    centres = np.meshgrid(*(np.linspace(-1, 1, axis.cell_count) for axis in axes), indexing="ij")
    powers = np.reshape(centres, (len(axes), -1)) ** np.array(terms)[..., None]
    return xp.asarray(powers.prod(axis=1))
