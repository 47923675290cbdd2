"""Exact blocks of a softmax Hessian in which each member of a batch has its own modes.

Blocks are padded to a common size with rows of the identity, so a member's results do not depend on
the rest of its batch.

A product of two modes is the sum of a sinusoid at the difference of their frequencies and one at
the sum. So every entry Σ weights · ψ_a ψ_b is gathered from one table of the weights' moments, at
an index that is the sum of a term for the row and a term for the column.
"""

import math
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np

from fieldfit_kernels.arrays.batch import append_axes
from fieldfit_kernels.arrays.cholesky import Cholesky
from fieldfit_kernels.axis import Axis, apply_matrix
from fieldfit_kernels.backend import Array, namespace, to_host
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.hessian_blocks import LatticeHessian
from fieldfit_kernels.objectives.observed import ObservedHessian

TIE_TOLERANCE = 1e-6
"""Ratios this close are equal but for rounding. At the size limit, all such modes are left out."""
BOX_GRANULARITY = 4
"""Tables are built for multiples of this many modes, so that few distinct ones are cached."""
MIN_TARGET_SIZE, MAX_TARGET_SIZE, TARGET_SIZE_PER_ROOT_CELL = 64, 500, 5.5
"""A block's cost grows as its size squared and the rest as the cells, so this factor keeps them
about equal. At the optimum of a search the log evidence is then typically within half a nat."""


class BlockRule(NamedTuple):
    """Which modes a block holds, by the ratio of the data's precision to the prior's."""

    min_ratio: float
    """Modes up to this ratio are always left to the diagonal."""
    target_size: int
    """The size limit, except for modes above `required_ratio`."""
    required_ratio: float
    max_size: int


def get_target_block_size(lattice: Lattice) -> int:
    """Return the size of the largest block that is usually worth its cost in a quick estimate."""
    size = TARGET_SIZE_PER_ROOT_CELL * math.sqrt(lattice.size)
    return int(np.clip(size, MIN_TARGET_SIZE, MAX_TARGET_SIZE))


@dataclass(frozen=True)
class MemberModes:
    """A set of modes for each member."""

    flat_indices: Array
    """(batch, size): distinct indices into a member's flattened modes. Padding comes last."""
    is_valid: Array
    """(batch, size): False on padding."""
    mode_shape: tuple[int, ...]
    box_shape: tuple[int, ...]
    """A box of leading modes that contains the valid modes of all members."""

    @classmethod
    def select_strongest(cls, ratios: Array, rule: BlockRule) -> Self:
        """Apply `rule` to each member's precision `ratios`, of shape (batch, *mode_shape)."""
        xp, mode_shape = namespace(ratios), ratios.shape[1:]
        flat = ratios.reshape(len(ratios), -1)
        threshold: Array = rule.min_ratio
        if flat.shape[1] > rule.target_size:
            descending = xp.sort(flat, axis=1)[:, ::-1, None]
            excluded = xp.minimum(descending[:, rule.target_size], rule.required_ratio)
            if flat.shape[1] > rule.max_size:
                excluded = xp.maximum(excluded, descending[:, rule.max_size])
            threshold = xp.maximum(excluded * (1 + TIE_TOLERANCE), threshold)
        is_selected = flat > threshold
        counts = is_selected.sum(axis=1)
        sizes = to_host(xp.concatenate([counts.max(keepdims=True), is_selected.any(axis=0)]))
        size, union = max(1, int(sizes[0])), np.append(np.flatnonzero(sizes[1:]), 0)
        box_shape = tuple(
            min(count, BOX_GRANULARITY * (int(indices.max()) // BOX_GRANULARITY + 1))
            for indices, count in zip(np.unravel_index(union, mode_shape), mode_shape, strict=True)
        )
        order = xp.argsort(~is_selected, axis=1, kind="stable")[:, :size]
        return cls(order.copy(), xp.arange(size) < counts[:, None], mode_shape, box_shape)

    def __len__(self) -> int:
        return int(self.flat_indices.shape[1])

    def list_axis_indices(self) -> list[Array]:
        """Return the modes' indices along each axis, of shape (batch, size), and 0 on padding."""
        flat_indices = self.flat_indices * self.is_valid
        return [
            flat_indices // math.prod(self.mode_shape[axis + 1 :]) % count
            for axis, count in enumerate(self.mode_shape)
        ]

    def gather(self, array: Array) -> Array:
        """Return the values of `array`, (..., batch, *mode_shape), as (..., batch, size)."""
        return self._flatten(array).take(self._get_batch_indices(), axis=-1)

    def scatter(self, array: Array, values: Array) -> Array:
        """Return `array` with `values` at the valid modes. A contiguous `array` is overwritten."""
        flat, indices = self._flatten(array), self._get_batch_indices()
        flat[..., indices] = namespace(array).where(self.is_valid, values, flat.take(indices, -1))
        return flat.reshape(array.shape)

    def _flatten(self, array: Array) -> Array:
        return array.reshape(*array.shape[: -len(self.mode_shape) - 1], -1)

    def _get_batch_indices(self) -> Array:
        """Return the indices into the modes of all members, flattened together."""
        return self.flat_indices + _get_row_offsets(
            len(self.flat_indices), math.prod(self.mode_shape), namespace(self.flat_indices)
        )


@dataclass(frozen=True)
class MemberPreconditioner:
    """M, which is the Hessian on each member's `modes`, and diagonal elsewhere."""

    modes: MemberModes
    factor: Cholesky
    diagonal: Array
    """(batch, *mode_shape). Only the entries outside the block are used."""

    @classmethod
    def from_hessian(
        cls, hessian: LatticeHessian, modes: MemberModes, data_diagonal: Array
    ) -> Self:
        """Factorize the block of `hessian` on `modes`, and use 1 + `data_diagonal` elsewhere."""
        factor = Cholesky.factorize(compute_member_blocks(hessian, modes))
        return cls(modes, factor, 1 + data_diagonal)

    def solve(self, vectors: Array) -> Array:
        """Return M⁻¹ `vectors`, of shape (..., batch, *mode_shape)."""
        inside = self.factor.solve(self.modes.gather(vectors))
        return self.modes.scatter(vectors / self.diagonal, inside)

    def solve_triangular(self, vectors: Array, transposed: bool = False) -> Array:
        """Return L⁻¹ `vectors`, or L⁻ᵀ `vectors` if `transposed`, where M = L Lᵀ."""
        inside = self.factor.solve_triangular(self.modes.gather(vectors), transposed)
        return self.modes.scatter(vectors / namespace(vectors).sqrt(self.diagonal), inside)


class _AxisTables(NamedTuple):
    """What the blocks need of the leading modes of one axis."""

    sinusoids: Array
    """(moment, cell): those at all differences of frequencies, and then those at all sums."""
    frequencies: Array
    """(mode,): signed counts of half waves."""
    amplitudes: Array
    """(mode,): the normalization of each mode, over √2."""
    basis: Array
    """(mode, cell): the modes themselves."""
    difference_offset: int
    sum_offset: int
    """The indices into `sinusoids` of a difference and of a sum of 0."""


@lru_cache(maxsize=64)
def _build_axis_tables(axis: Axis, mode_count: int, xp: ModuleType) -> _AxisTables:
    indices = np.arange(mode_count)
    frequencies, amplitudes = axis.count_half_waves(indices), axis.compute_amplitudes(indices)
    low, high = int(frequencies.min()), int(frequencies.max())
    angles = np.pi * (np.arange(axis.cell_count) + axis.padding + 0.5) / axis.mode_count
    differences = np.cos(np.outer(np.arange(low - high, high - low + 1), angles))
    sum_angles = np.outer(np.arange(2 * low, 2 * high + 1), angles)
    if axis.edge == "periodic":  # cas a · cas b = cos(a − b) + sin(a + b)
        sinusoids = 2 * np.concatenate([differences, np.sin(sum_angles)])
    else:
        sign = -1 if axis.edge == "zero" else 1
        sinusoids = np.concatenate([differences, sign * np.cos(sum_angles)])
    basis = axis.to_cells(np.eye(mode_count, axis.mode_count), -1).copy()
    return _AxisTables(
        sinusoids=xp.asarray(sinusoids),
        frequencies=xp.asarray(frequencies),
        amplitudes=xp.asarray(amplitudes / math.sqrt(2)),
        basis=xp.asarray(basis),
        difference_offset=high - low,
        sum_offset=len(differences) - 2 * low,
    )


@lru_cache(maxsize=64)
def _get_row_offsets(row_count: int, row_size: int, xp: ModuleType) -> Array:
    return xp.arange(0, row_count * row_size, row_size)[:, None]


def compute_member_blocks(hessian: LatticeHessian, modes: MemberModes) -> Array:
    """Return the entries of `hessian` between each member's `modes`, (batch, size, size)."""
    if isinstance(hessian, ObservedHessian):
        scale = modes.gather(hessian.scale) * modes.is_valid
        return hessian.compute_entries(modes.list_axis_indices(), scale, modes.box_shape)
    lattice, xp, batch_size = hessian.lattice, namespace(hessian.scale), len(hessian.scale)
    tables = [
        _build_axis_tables(axis, mode_count, xp)
        for axis, mode_count in zip(lattice.axes, modes.box_shape, strict=True)
    ]
    indices = modes.list_axis_indices()
    moments = hessian.cell_weights
    for array_axis in reversed(lattice.array_axes):
        moments = apply_matrix(tables[array_axis].sinusoids, moments, array_axis)

    rows = _get_row_offsets(batch_size, moments[0].size, xp)
    scale = modes.gather(hessian.scale) * modes.is_valid
    amplitudes: Array = 1.0
    column_terms = []
    for axis, (table, axis_indices) in enumerate(zip(tables, indices, strict=True)):
        stride = math.prod(moments.shape[axis + 2 :])
        offsets = stride * table.frequencies.take(axis_indices)
        rows = rows + offsets
        column_terms.append(
            (stride * table.difference_offset - offsets, stride * table.sum_offset + offsets)
        )
        amplitudes = amplitudes * table.amplitudes.take(axis_indices)
    moments = moments.reshape(-1)
    columns = [reduce(xp.add, terms) for terms in product(*column_terms)]
    blocks = moments.take(rows[:, :, None] + columns[0][:, None])
    for column in columns[1:]:
        blocks += moments.take(rows[:, :, None] + column[:, None])

    vectors = _compute_rank_one_vectors(hessian, tables, indices) / amplitudes[:, :, None]
    blocks -= vectors @ vectors.transpose(0, 2, 1)
    scale *= amplitudes
    blocks *= scale[:, :, None]
    blocks *= scale[:, None]
    blocks.reshape(batch_size, -1)[:, :: len(modes) + 1] += 1
    return blocks


def _compute_rank_one_vectors(
    hessian: LatticeHessian, tables: list[_AxisTables], indices: list[Array]
) -> Array:
    """Return √(weight at x) · ⟨ψ⟩, the mean over y under P, of shape (batch, size, x cell)."""
    lattice, xp, means = hessian.lattice, namespace(hessian.mass), hessian.mass
    for array_axis in reversed(lattice.y_array_axes):
        means = apply_matrix(tables[array_axis].basis, means, array_axis)
    means *= xp.sqrt(hessian.cell_weights.sum(axis=lattice.y_array_axes, keepdims=True))
    batch_size, x_ndim = len(means), len(lattice.x)
    x_shape, y_box_shape = means.shape[1 : x_ndim + 1], means.shape[x_ndim + 1 :]
    rows = _get_row_offsets(batch_size, math.prod(y_box_shape), xp)
    for axis, axis_indices in enumerate(indices[x_ndim:]):
        rows = rows + axis_indices * math.prod(y_box_shape[axis + 1 :])
    by_y_mode = means.reshape(batch_size, math.prod(x_shape), -1).transpose(0, 2, 1)
    vectors = by_y_mode.reshape(-1, *x_shape).take(rows, axis=0)
    for axis in range(x_ndim):
        basis = tables[axis].basis.take(indices[axis], axis=0)
        shape = (*basis.shape[:2], *[1] * axis, -1)
        vectors *= append_axes(basis.reshape(shape), x_ndim - 1 - axis)
    return vectors.reshape(*rows.shape, -1)
