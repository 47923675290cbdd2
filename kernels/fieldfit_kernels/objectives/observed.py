"""The softmax energy of rows that were blurred or censored, and its Fisher curvature.

Let q be the probabilities of the recorded cells, and u = J δ the change in ln q under a change δ of
the field. The energy is not convex. Its curvature is the sum over all outcomes of the count times
the squared change in the outcome's log probability, where an uncensored cell has its expected
count. That is positive semidefinite. Without blur it is the exact Hessian, unless the censored rows
imply more rows in a cell than q predicts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from fieldfit_kernels.arrays.batch import append_axes, dot, sum_trailing_axes
from fieldfit_kernels.arrays.softmax import softmax
from fieldfit_kernels.axis import get_eigenvalues
from fieldfit_kernels.backend import TINY, Array, is_on_host, namespace
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.image_blocks import compute_image_information
from fieldfit_kernels.objectives.mode_set import ModeSet
from fieldfit_kernels.objectives.protocols import NormalizedIterate
from fieldfit_kernels.objectives.recorded_cells import RecordedCells
from fieldfit_kernels.objectives.softmax import SoftmaxHessian, SoftmaxObjective, compute_scale
from fieldfit_kernels.observation import LOG_ZERO, Observation
from fieldfit_kernels.truncated_lattice import truncate_lattice

DIAGONAL_PROBE_COUNT = 32
"""Each estimated diagonal entry has a relative error of a quarter, which averages out in sums."""
ITERATIONS_PER_IMAGE_MODE = 0.15
"""The measured cost of each mode in the block of a blurred image, in CG iterations."""
HOST_CHUNK_ENTRIES, GPU_CHUNK_ENTRIES = 2**15, 2**26
"""Vectors are processed together up to this many entries."""


@dataclass(frozen=True)
class ObservedHessian(SoftmaxHessian):
    """I + Sᵀ F S for the Fisher curvature F. It has no fast entries, so products supply them.

    `mass` holds the true probabilities, and `cell_weights` the expected uncensored counts.
    """

    recorded: RecordedCells

    def matvec(self, vector: Array) -> tuple[Array, Array]:
        """Return the product with `vector`, (..., batch, *mode_shape), and the vector's field."""
        field = self.lattice.to_cells(vector, self.scale)
        return self.lattice.to_modes(self._apply_fisher(field), self.scale, vector), field

    def estimate_precision_ratios(self) -> Array:
        """Return the ratios without blur, attenuated more gently than a Gaussian would.

        A narrow peak passes higher frequencies than the blur alone suggests.
        """
        lattice, xp, widths = self.lattice, namespace(self.scale), self.recorded.blur_widths
        ratios = super().estimate_precision_ratios()
        if widths is None:
            return ratios
        exponent: Array = 0.0
        for index, (array_axis, axis) in enumerate(
            zip(lattice.y_array_axes, lattice.y, strict=True)
        ):
            eigenvalues = get_eigenvalues(axis, array_axis, xp)[: lattice.mode_shape[array_axis]]
            exponent = exponent + append_axes(widths[..., index] ** 2, lattice.ndim) * eigenvalues
        counts = sum_trailing_axes(self.recorded.totals, lattice.ndim)
        shares = append_axes(counts / (counts.sum(axis=1, keepdims=True) + TINY), lattice.ndim)
        return ratios * (shares / (1 + exponent / 2) ** 2).sum(axis=1)

    def estimate_block_cost(self, size: int | NDArray[np.int_]) -> float | NDArray[np.float64]:
        """Return the time to build a block of `size` modes, in CG iterations."""
        if not self.lattice.x and self.lattice.ndim == 2:
            return super().estimate_block_cost(size) + ITERATIONS_PER_IMAGE_MODE * size
        product_count = size ** (len(self.lattice.y) / self.lattice.ndim)
        return super().estimate_block_cost(size) + product_count

    def compute_data_diagonal(self) -> Array:
        """Return an unbiased estimate of the diagonal of Sᵀ F S, from fixed random probes."""
        recorded, xp, total = self.recorded, namespace(self.scale), 0.0
        signs = _make_signs(recorded.probabilities.shape[1:], xp)
        for chunk in _iter_chunks(DIAGONAL_PROBE_COUNT, recorded.probabilities):
            roots = recorded.apply_jacobian_adjoint(recorded.apply_information_root(signs[chunk]))
            total = total + (self.lattice.to_modes(roots) ** 2).sum(axis=0)
        return total * self.scale**2 / DIAGONAL_PROBE_COUNT

    def compute_block(self, modes: ModeSet) -> Array:
        """Return the entries between `modes`, of shape (batch, len(modes), len(modes))."""
        xp, shape = namespace(self.scale), (len(self.scale), len(modes))
        indices = [xp.broadcast_to(index, shape) for index in modes.indices]
        return self.compute_entries(indices, modes.gather(self.scale), modes.box_shape)

    def compute_lower_triangle(self, modes: ModeSet, dtype: type[np.floating]) -> np.ndarray:
        """Return all of `compute_block`, since its triangle is no cheaper."""
        return np.asarray(self.compute_block(modes), dtype)

    def compute_entries(
        self, indices: list[Array], scale: Array, box_shape: tuple[int, ...]
    ) -> Array:
        """Return the entries between each member's own modes, (batch, size, size).

        `indices` has an array for each axis. They and the modes' `scale` are (batch, size), and
        all modes lie within `box_shape`.
        """
        if not self.lattice.x and self.lattice.ndim == 2:
            matrix = compute_image_information(self.recorded, indices, box_shape)
        else:
            matrix = self._compute_information(indices, box_shape)
        matrix *= scale[:, :, None]
        matrix *= scale[:, None]
        matrix.reshape(len(matrix), -1)[:, :: scale.shape[1] + 1] += 1
        return matrix

    def _compute_information(self, indices: list[Array], box_shape: tuple[int, ...]) -> Array:
        """Return F between each member's modes, from its products with the modes along y."""
        xp, (batch_size, size) = namespace(self.scale), indices[0].shape
        x_ndim, members = len(self.lattice.x), xp.arange(batch_size)[:, None]
        x_lattice = truncate_lattice(Lattice((), self.lattice.x), box_shape[:x_ndim])
        y_lattice = truncate_lattice(Lattice((), self.lattice.y), box_shape[x_ndim:])
        x_modes = _flatten_indices(indices[:x_ndim], x_lattice.mode_shape)
        y_modes = _flatten_indices(indices[x_ndim:], y_lattice.mode_shape)
        if x_ndim:
            # F couples no two x, so one product for each mode along y serves all modes along x.
            all_y_modes = xp.arange(math.prod(y_lattice.mode_shape))[:, None]
            products = self._apply_to_y_modes(y_lattice, all_y_modes)
            basis = x_lattice.to_cells(_make_unit_vectors(x_modes.T, x_lattice.mode_shape))
            matrix = xp.empty((batch_size, size, size))
            for chunk in _iter_chunks(size, products[0]):
                rows = products[y_modes.T[chunk], members.T] * basis[chunk, :, None]
                rows = x_lattice.to_modes(rows).reshape(
                    len(rows), batch_size, products.shape[2], -1
                )
                matrix[:, chunk] = rows[:, members, y_modes, x_modes].transpose(1, 0, 2)
        else:
            rows = self._apply_to_y_modes(y_lattice, y_modes.T)
            matrix = xp.ascontiguousarray(rows[:, members, y_modes].transpose(1, 0, 2))
        return matrix

    def compute_trace_gradient(self, fields: Array) -> Array:
        """Return ∂/∂φ of Σ δᵀ F δ over the changes δ in `fields`, (count, batch, *shape)."""
        return self.recorded.compute_information_gradient(fields).sum(axis=0)

    def _apply_fisher(self, fields: Array) -> Array:
        changes = self.recorded.apply_jacobian(fields)
        return self.recorded.apply_jacobian_adjoint(self.recorded.apply_information(changes))

    def _apply_to_y_modes(self, y_lattice: Lattice, y_modes: Array) -> Array:
        """Return F times fields that vary along y only, as (count, batch, y mode, *x shape).

        `y_modes` holds flat indices into the modes of `y_lattice`, (count, batch or 1).
        """
        xp, x_shape = namespace(y_modes), self.lattice.shape[: len(self.lattice.x)]
        parts = []
        for chunk in _iter_chunks(len(y_modes), self.recorded.probabilities):
            fields = y_lattice.to_cells(_make_unit_vectors(y_modes[chunk], y_lattice.mode_shape))
            fields = fields.reshape(*fields.shape[:2], *[1] * len(x_shape), *y_lattice.shape)
            products = self._apply_fisher(xp.broadcast_to(fields, (len(fields), *self.mass.shape)))
            products = y_lattice.to_modes(products).reshape(
                len(fields), len(self.mass), *x_shape, -1
            )
            parts.append(xp.moveaxis(products, -1, 2))
        return xp.concatenate(parts)


@dataclass(frozen=True)
class ObservedObjective(SoftmaxObjective):
    """E = −Σ ln(probability of each recorded outcome) + ½|z|², for an `observation` with blur or
    censoring. `totals` includes the censored rows, and an iterate's `mass` is the true one.
    """

    def evaluate(self, z: Array, field: Array | None = None) -> NormalizedIterate:
        """Evaluate the energy at `z`. Passing its `field` saves a transform."""
        field = self.compute_field(z) if field is None else field
        mass, _ = softmax(field, len(self.lattice.y))
        data_term = -self._observe(mass).compute_log_likelihood()
        return NormalizedIterate(z, field, data_term + 0.5 * dot(z, z, self.lattice.ndim), mass)

    def compute_gradient(self, iterate: NormalizedIterate) -> Array:
        """Return the gradient of E with respect to z at `iterate`."""
        recorded = self._observe(iterate.mass)
        cell_gradient = recorded.apply_jacobian_adjoint(recorded.compute_residuals())
        return self.lattice.to_modes(cell_gradient, self.scale, iterate.z)

    def compute_curvature(self, iterate: NormalizedIterate) -> ObservedHessian:
        """Return the Fisher curvature at `iterate`."""
        recorded = self._observe(iterate.mass)
        cell_weights = recorded.cell_weights.sum(axis=1)
        return ObservedHessian(self.lattice, self.scale, cell_weights, iterate.mass, recorded)

    def _observe(self, mass: Array) -> RecordedCells:
        return RecordedCells.from_mass(self.lattice, mass, self.counts, self.observation)


def build_objective(
    lattice: Lattice, counts: Array, variances: Array, observation: Observation | None = None
) -> SoftmaxObjective:
    """Return the softmax objective of the uncensored `counts` and the rest of `observation`.

    `variances` is the prior's, (batch, *mode_shape).
    """
    return build_scaled_objective(lattice, counts, compute_scale(lattice, variances), observation)


def build_scaled_objective(
    lattice: Lattice, counts: Array, scale: Array, observation: Observation | None
) -> SoftmaxObjective:
    """Return `build_objective` for a prior that is given by the `scale` of an objective."""
    observation = observation or Observation()
    if observation.log_exposure is not None:
        log_exposure = namespace(counts).maximum(observation.log_exposure, LOG_ZERO)
        observation = replace(observation, log_exposure=log_exposure)
    all_counts = observation.add_censored_counts(counts, lattice.ndim)
    totals = all_counts.sum(axis=lattice.y_array_axes, keepdims=True)
    objective_class = SoftmaxObjective if observation.is_local else ObservedObjective
    return objective_class(lattice, counts, totals, scale, observation)


def _iter_chunks(count: int, item: Array) -> Iterator[slice]:
    """Split `count` arrays like `item` into chunks that fit the cache, or a GPU's memory."""
    size = max(1, (HOST_CHUNK_ENTRIES if is_on_host(item) else GPU_CHUNK_ENTRIES) // item.size)
    return (slice(start, start + size) for start in range(0, count, size))


def _flatten_indices(indices: list[Array], shape: tuple[int, ...]) -> Array:
    flat: Array = 0
    for index, count in zip(indices, shape, strict=True):
        flat = flat * count + index
    return flat


def _make_unit_vectors(flat_indices: Array, shape: tuple[int, ...]) -> Array:
    """Return arrays of `shape` that are 1 at `flat_indices`, after the axes of the latter."""
    is_one = flat_indices[..., None] == namespace(flat_indices).arange(math.prod(shape))
    return 1.0 * is_one.reshape(*flat_indices.shape, *shape)


@lru_cache(maxsize=8)
def _make_signs(shape: tuple[int, ...], xp: ModuleType) -> Array:
    """Return ±1 for each outcome, (probe, 1, group, 3, *lattice shape), for `shape` (group, ...).

    A group's signs do not depend on how many groups follow it.
    """
    group_count, *lattice_shape = shape
    size = (group_count, DIAGONAL_PROBE_COUNT, 1, 3, *lattice_shape)
    bits = np.random.default_rng(0).integers(2, size=size, dtype=np.int8)
    return xp.asarray(np.ascontiguousarray(np.moveaxis(2 * bits - 1, 0, 2)))
