"""Entries of a lattice objective's Hessian between modes, without a transform for each.

A product of two sinusoids is a sum of sinusoids at the sum and the difference of their frequencies.
So Σ weights · ψ_a ψ_b, for all pairs of modes, is gathered from one transform of the weights.
"""

from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from fieldfit_kernels.arrays.batch import append_axes, dot, sum_trailing_axes
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import TINY, Array, namespace
from fieldfit_kernels.cost_model import estimate_block_cost_in_iterations
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.mode_set import ModeSet, list_mode_pairs

TRIANGLE_CHUNK_ENTRIES = 2**15
"""A large block is gathered this many entries at a time, which stay in a CPU's cache."""


@dataclass(frozen=True)
class LatticeHessian:
    """The entries of I + Sᵀ F S, where S is the lattice's basis times `scale`.

    F is diag(`cell_weights`), less softmax's rank-one term at each x if `mass` is given.
    """

    lattice: Lattice
    scale: Array
    """The prior's standard deviation for each mode, (batch, *mode_shape)."""
    cell_weights: Array
    """(batch, *shape). Under softmax, the counts that the field predicts."""
    mass: Array
    """Each cell's probability given x, (batch, *shape), or None if F is diagonal."""

    def estimate_precision_ratios(self) -> Array:
        """Return each mode's data precision over its prior precision, for uniformly spread data."""
        lattice = self.lattice
        total_weight = self.cell_weights.sum(axis=lattice.array_axes)
        return self.scale**2 * append_axes(total_weight / lattice.volume, lattice.ndim)

    def compute_concentration(self) -> Array:
        """Return ⟨w²⟩/⟨w⟩² of the cell weights (w), shaped to broadcast over the modes."""
        weights, ndim = self.cell_weights, self.lattice.ndim
        ratio = dot(weights, weights, ndim) / (sum_trailing_axes(weights, ndim) ** 2 + TINY)
        return append_axes(ratio * (self.lattice.size * self.lattice.volume), ndim)

    def estimate_block_cost(self, size: int | NDArray[np.int_]) -> float | NDArray[np.float64]:
        """Return the time to build a block of `size` modes, in CG iterations."""
        return estimate_block_cost_in_iterations(len(self.scale), self.scale[0].size, size)

    def compute_data_diagonal(self) -> Array:
        """Return the diagonal of Sᵀ F S, of shape (batch, *mode_shape)."""
        entries = self._compute_pair_entries(
            self.lattice.mode_shape, is_diagonal=True, subtract_rank_one=self.mass is not None
        )
        return entries.clip(0, None) * self.scale**2

    def compute_block(self, modes: ModeSet) -> Array:
        """Return the entries between `modes`, of shape (batch, len(modes), len(modes))."""
        entries, vectors = self._compute_block_parts(modes)
        matrix = entries.take(modes.pair_indices, axis=1)
        if vectors is not None:
            matrix -= vectors.transpose(0, 2, 1) @ vectors
        scale = modes.gather(self.scale)
        matrix *= scale[:, :, None]
        matrix *= scale[:, None, :]
        matrix.reshape(len(matrix), -1)[:, :: len(modes) + 1] += 1
        return matrix

    def compute_lower_triangle(self, modes: ModeSet, dtype: type[np.floating]) -> np.ndarray:
        """Return `compute_block` for a batch of one on the host, valid up to the diagonal only."""
        (entries,), vectors = self._compute_block_parts(modes)
        size, (scale,) = len(modes), modes.gather(self.scale)
        matrix, row_count = np.zeros((size, size), dtype), max(1, TRIANGLE_CHUNK_ENTRIES // size)
        for start in range(0, size, row_count):
            rows, columns = slice(start, start + row_count), slice(start + row_count)
            chunk = entries.take(modes.find_pair_indices(rows, columns))
            if vectors is not None:
                chunk -= vectors[0, :, rows].T @ vectors[0, :, columns]
            chunk *= scale[rows, None]
            np.multiply(chunk, scale[columns], out=matrix[rows, columns])
        matrix.flat[:: size + 1] += 1
        return matrix[None]

    def _compute_block_parts(self, modes: ModeSet) -> tuple[Array, Array | None]:
        """Return F between the pairs of the box of `modes`, and rank-one vectors that it lacks.

        With several y axes, softmax's rank-one terms do not factor into one pair for each axis.
        """
        has_rank_one, has_one_y = self.mass is not None, len(self.lattice.y) <= 1
        entries = self._compute_pair_entries(
            modes.box_shape, is_diagonal=False, subtract_rank_one=has_rank_one and has_one_y
        )
        vectors = self._compute_rank_one_vectors(modes) if has_rank_one and not has_one_y else None
        return entries.reshape(len(entries), -1), vectors

    def _compute_pair_entries(
        self, box_shape: tuple[int, ...], is_diagonal: bool, subtract_rank_one: bool
    ) -> Array:
        """Return F between the modes of `box_shape`, with an array axis of pairs for each axis."""
        lattice, xp = self.lattice, namespace(self.cell_weights)
        expansions = [
            _build_product_expansion(axis, mode_count, is_diagonal, xp)
            for axis, mode_count in zip(lattice.axes, box_shape, strict=True)
        ]
        x_array_axes = lattice.array_axes[: len(lattice.x)]

        def compute_moments(values: Array, array_axes: tuple[int, ...]) -> Array:
            for array_axis in reversed(array_axes):
                expansion = expansions[array_axis]
                values = expansion.basis.to_modes(values, array_axis, expansion.mode_count)
            return values

        entries = compute_moments(self.cell_weights, lattice.array_axes)
        for array_axis in reversed(lattice.y_array_axes):
            entries = expansions[array_axis].expand_moments(entries, array_axis)
        if subtract_rank_one:
            means = self._compute_mode_means(box_shape)
            first, second = list_mode_pairs(box_shape[-1], is_diagonal, xp)
            products = means.take(first, axis=-1)
            products *= means.take(second, axis=-1)
            entries -= compute_moments(products, x_array_axes)
        for array_axis in reversed(x_array_axes):
            entries = expansions[array_axis].expand_moments(entries, array_axis)
        return entries

    def _compute_mode_means(self, box_shape: tuple[int, ...]) -> Array:
        """Return the mean under P of each y mode of `box_shape`, times √(total weight at x)."""
        lattice, means = self.lattice, self.mass
        for array_axis in reversed(lattice.y_array_axes):
            means = lattice.axes[array_axis].to_modes(means, array_axis, box_shape[array_axis])
        totals = self.cell_weights.sum(axis=lattice.y_array_axes, keepdims=True)
        return means * namespace(totals).sqrt(totals.clip(0, None))

    def _compute_rank_one_vectors(self, modes: ModeSet) -> Array:
        """Return the vector of each x cell's rank-one term, (batch, x cells, len(modes))."""
        x_axes, xp = self.lattice.x, namespace(self.mass)
        vectors = self._compute_mode_means(modes.box_shape)[(..., *modes.indices[len(x_axes) :])]
        for index, axis in enumerate(x_axes):
            basis = axis.to_modes(xp.eye(axis.cell_count), -1, modes.box_shape[index])
            basis = basis.take(modes.indices[index], axis=1)
            vectors *= basis[(slice(None), *[None] * (len(x_axes) - 1 - index))]
        return vectors.reshape(len(vectors), -1, len(modes))


@dataclass(frozen=True)
class _ProductExpansion:
    """The product of each pair of an axis's modes, as a sum of single modes of `basis`."""

    basis: Axis
    mode_count: int
    """How many leading modes of `basis` the sums use."""
    terms: list[tuple[Array, Array]]
    """For each term of the sum, its mode and its factor in every pair."""

    def expand_moments(self, moments: Array, array_axis: int) -> Array:
        """Turn `moments` of single modes along `array_axis` into moments of the pairs."""
        total: Array = None
        for modes, factors in self.terms:
            term = moments.take(modes, axis=array_axis)
            term *= append_axes(factors, -1 - array_axis)
            total = term if total is None else namespace(term).add(total, term, out=total)
        return total


@lru_cache(maxsize=48)
def _build_product_expansion(
    axis: Axis, mode_count: int, is_diagonal: bool, xp: ModuleType
) -> _ProductExpansion:
    """Apply the product-to-sum identities to the first `mode_count` modes of `axis`."""
    first, second = list_mode_pairs(mode_count, is_diagonal, np)
    a, b, size = axis.count_half_waves(first), axis.count_half_waves(second), axis.mode_count
    amplitude = axis.compute_amplitudes(first) * axis.compute_amplitudes(second) / 2
    basis = Axis(axis.cell_count) if axis.edge == "zero" else axis  # sine products are cosines
    terms = []
    if axis.edge == "periodic":
        for sign, frequency in ((1, a - b), (1, b - a), (1, a + b), (-1, -a - b)):
            # On cell centres, each wrap of an aliased frequency flips the sign.
            wrap_count = (frequency + size - 1) // (2 * size)
            aliased = frequency - 2 * size * wrap_count
            mode = np.where(aliased > 0, aliased - 1, -aliased)
            terms.append((mode, sign * (1 - 2 * (wrap_count % 2)) * amplitude))
    else:
        for sign, frequency in ((1, abs(a - b)), (-1 if axis.edge == "zero" else 1, a + b)):
            # A cosine above the Nyquist frequency aliases to its mirror image, negated.
            mode = np.minimum(frequency, 2 * size - frequency) % size
            factor = sign * np.sign(size - frequency) * amplitude / basis.compute_amplitudes(mode)
            terms.append((mode, factor))
    used_mode_count = 1 + max(int(mode.max()) for mode, _ in terms)
    device_terms = [(xp.asarray(mode), xp.asarray(factor)) for mode, factor in terms]
    return _ProductExpansion(basis, used_mode_count, device_terms)
