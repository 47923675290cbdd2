"""Newton's direction, by preconditioned conjugate gradients (CG)."""

from dataclasses import dataclass

import numpy as np

from fieldfit_kernels.arrays.batch import append_axes, dot, multiply_add
from fieldfit_kernels.backend import TINY, Array, is_known_true, namespace, to_host
from fieldfit_kernels.objectives.mode_set import ModeSet
from fieldfit_kernels.objectives.protocols import (
    ConstrainedObjective,
    Curvature,
    Iterate,
    Objective,
)
from fieldfit_kernels.optimize.preconditioner import (
    Preconditioner,
    TwoLevelPreconditioner,
    estimate_local_ratios,
    rank_modes,
)

FORCING_FRACTION = 0.03
"""CG stops when the squared residual has fallen to this fraction of its initial value."""
TOLERANCE_FRACTION = 0.1
"""CG also stops at this fraction of the solve's tolerance, since more accuracy would be unused."""
MAX_CG_ITERATIONS = 400
LONG_SOLVE_ITERATIONS = 20
"""After a CG solve of this many iterations, a new block also gets a new set of modes."""
MIN_BLOCK_RATIO, MAX_BLOCK_SIZE = 0.1, 2048
"""Modes with a lower precision ratio, or beyond this count, are always left to the diagonal."""
DIAGONAL_FRACTION = 0.2
"""The diagonal is a compromise between the precision where the data lie, and zero elsewhere."""
FRESH_ITERATION_FRACTION = 0.6
"""A rebuilt block is expected to need this fraction of the iterations of the last new one."""
MIN_ITERATIONS_SAVED, SAVED_ITERATION_FRACTION = 3, 0.3
"""For each factor e in precision ratio that a block covers, it is expected to save this fraction
of the last solve's iterations, and at least the minimum."""


@dataclass
class Newton:
    """The learning matrix is the Hessian, preconditioned in two levels or by the prior alone.

    The block is rebuilt once a stale one has wasted as many iterations as rebuilding costs.
    """

    is_two_level: bool = True
    preconditioner: Preconditioner | None = None
    """One that the caller passes is never rebuilt."""
    forcing_fraction: float | None = None
    """Replaces `FORCING_FRACTION`."""
    block_modes: ModeSet | None = None
    """The modes of the preconditioner, if it was built here."""
    predicted_dual: Array | None = None
    """The previous step's prediction, under a `ConstrainedObjective`."""
    last_iterations: int = 0
    """CG iterations of the previous step."""
    fresh_iterations: int = 0
    """CG iterations of the first step with this block."""
    wasted_iterations: float = 0
    """CG iterations with this block, beyond what rebuilt blocks would have needed."""

    def observe_iterate[State: Iterate](
        self, objective: Objective[State], iterate: State, gradient: Array
    ) -> Array:
        """Return the squared norm of `gradient` under the preconditioner."""
        if self.is_two_level and self.preconditioner is None:
            self.rebuild_preconditioner(objective.compute_curvature(iterate))
        return dot(gradient, self.precondition(gradient), gradient.ndim - 1)

    def compute_step[State: Iterate](
        self, objective: Objective[State], iterate: State, gradient: Array, tolerance: Array
    ) -> tuple[Array, Array]:
        """Return an inexact Newton step from `iterate`, and its field."""
        if not isinstance(objective, ConstrainedObjective):
            return self.solve_by_cg(objective.compute_curvature(iterate), gradient, tolerance)
        curvature = objective.compute_curvature(iterate, self.predicted_dual)
        step, field_step = self.solve_by_cg(curvature, gradient, tolerance)
        self.predicted_dual = curvature.predict_dual(field_step)
        return step, field_step

    def solve_by_cg(
        self, curvature: Curvature, gradient: Array, tolerance: Array
    ) -> tuple[Array, Array]:
        """Solve `curvature` · step = −`gradient`, accumulating the step's field as well."""
        xp, ndim = namespace(gradient), gradient.ndim - 1
        if self.block_modes and self.wasted_iterations >= curvature.estimate_block_cost(
            len(self.block_modes)
        ):
            self.rebuild_preconditioner(curvature)
        residual = -gradient
        direction = self.precondition(residual)
        squared_norm = dot(residual, direction, ndim)
        target = xp.maximum(
            (self.forcing_fraction or FORCING_FRACTION) * squared_norm,
            TOLERANCE_FRACTION * xp.minimum(tolerance, squared_norm),
        )
        is_done = ~(squared_norm > target)
        for iteration in range(1, MAX_CG_ITERATIONS + 1):
            product, field = curvature.matvec(direction)
            length = xp.where(is_done, 0, squared_norm / dot(direction, product, ndim))
            length = append_axes(length, ndim)
            if iteration == 1:
                step, field_step = length * direction, length * field
            else:
                multiply_add(length, direction, step, out=step)
                field_step = multiply_add(length, field, field_step, out=field)
            residual = multiply_add(-length, product, residual, out=product)
            preconditioned = self.precondition(residual)
            previous_norm, squared_norm = squared_norm, dot(residual, preconditioned, ndim)
            is_done = ~(squared_norm > target)
            # In a long solve, the host waits for a GPU only on every other iteration.
            skips_round_trip = iteration > LONG_SOLVE_ITERATIONS / 2 and iteration % 2
            if is_known_true(is_done if skips_round_trip else to_host(is_done)):
                break
            beta = append_axes(squared_norm / (previous_norm + TINY), ndim)
            multiply_add(beta, direction, preconditioned, out=direction)
        self.last_iterations = iteration
        self.fresh_iterations = self.fresh_iterations or iteration
        expected_iterations = max(1, FRESH_ITERATION_FRACTION * self.fresh_iterations)
        self.wasted_iterations += iteration - expected_iterations
        return step, field_step

    def precondition(self, vector: Array) -> Array:
        """Return M⁻¹ `vector` as a new array."""
        return self.preconditioner.solve(vector) if self.preconditioner else vector.copy()

    def rebuild_preconditioner(self, curvature: Curvature) -> None:
        """Build a two-level preconditioner from `curvature`."""
        ratios, diagonal_ratios = estimate_local_ratios(curvature)
        if not self.block_modes or self.last_iterations >= LONG_SOLVE_ITERATIONS:
            self.block_modes = self._select_block_modes(curvature, ratios)
        self.preconditioner = TwoLevelPreconditioner.from_curvature(
            curvature, self.block_modes, DIAGONAL_FRACTION * diagonal_ratios
        )
        self.fresh_iterations = self.wasted_iterations = 0

    def _select_block_modes(self, curvature: Curvature, ratios: Array) -> ModeSet:
        """Choose the block that minimizes its own cost plus the CG iterations that remain."""
        indices, ranked_ratios = rank_modes(ratios, MIN_BLOCK_RATIO, MAX_BLOCK_SIZE)
        iterations_saved = max(
            MIN_ITERATIONS_SAVED, SAVED_ITERATION_FRACTION * self.last_iterations
        )
        block_costs = curvature.estimate_block_cost(np.arange(len(indices)))
        costs = block_costs + iterations_saved * np.log1p(ranked_ratios)
        return ModeSet(indices[: 1 + costs.argmin()], ratios.shape[1:], namespace(ratios))
