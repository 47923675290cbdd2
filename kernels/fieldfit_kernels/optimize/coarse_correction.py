"""Newton steps on a fine lattice with the Hessian of a truncated problem (defect correction).

The truncated problem of `multigrid` has nearly the same Hessian on its own modes, and the data
hardly constrain the others. So CG runs on the small lattice, and a step takes only two transforms
of the fine one.
"""

from copy import copy
from dataclasses import dataclass
from types import EllipsisType
from typing import Self

from fieldfit_kernels.arrays.batch import dot
from fieldfit_kernels.backend import Array
from fieldfit_kernels.objectives.protocols import Curvature, Iterate, Objective
from fieldfit_kernels.optimize.newton import Newton

MAX_CORRECTIONS = 4
"""Two steps are usually enough. If this many are not, the exact Hessian takes over."""
CORRECTION_FORCING_FRACTION = 1e-3
"""CG on the small lattice is cheap beside another step on the fine one, so it is run further."""


@dataclass
class CoarseCorrection:
    """A `SearchDirection` whose matrix is `curvature` on the leading modes, else the identity."""

    curvature: Curvature
    """The truncated problem's Hessian at its minimum."""
    box_shape: tuple[int, ...]
    """The mode shape of the truncated problem."""
    coarse: Newton
    fine: Newton
    step_count: int = 0

    @classmethod
    def from_curvature(
        cls, curvature: Curvature, box_shape: tuple[int, ...], is_two_level: bool
    ) -> Self:
        """Return the initial state. `is_two_level` selects the preconditioner of both levels."""
        coarse = Newton(is_two_level, forcing_fraction=CORRECTION_FORCING_FRACTION)
        if is_two_level:
            coarse.rebuild_preconditioner(curvature)
        return cls(curvature, box_shape, coarse, Newton(is_two_level))

    def observe_iterate[State: Iterate](
        self, objective: Objective[State], iterate: State, gradient: Array
    ) -> Array:
        """Return the squared norm of `gradient` under the preconditioner."""
        if self.step_count >= MAX_CORRECTIONS:
            self.fine = copy(self.fine)  # this is a shallow copy that may be discarded
            return self.fine.observe_iterate(objective, iterate, gradient)
        preconditioned = gradient.copy()
        preconditioned[self._box] = self.coarse.precondition(gradient[self._box].copy())
        return dot(gradient, preconditioned, gradient.ndim - 1)

    def compute_step[State: Iterate](
        self, objective: Objective[State], iterate: State, gradient: Array, tolerance: Array
    ) -> tuple[Array, Array]:
        """Return an approximate Newton step from `iterate`, and its field."""
        self.step_count += 1
        if self.step_count > MAX_CORRECTIONS:
            return self.fine.compute_step(objective, iterate, gradient, tolerance)
        step = -gradient
        step[self._box], _ = self.coarse.solve_by_cg(
            self.curvature, gradient[self._box].copy(), tolerance
        )
        return step, objective.compute_field(step)

    @property
    def _box(self) -> tuple[EllipsisType | slice, ...]:
        return (..., *map(slice, self.box_shape))
