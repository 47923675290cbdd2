"""A quick softmax solve whose iterates depend on nothing but the member itself.

Model selection compares evidences at a loose tolerance. If a batch shared its preconditioner, each
member would stop at a slightly different point in each batch, and could choose another model.
"""

from typing import NamedTuple

import numpy as np

from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.backend import Array
from fieldfit_kernels.objectives.member_blocks import (
    BlockRule,
    MemberModes,
    MemberPreconditioner,
    get_target_block_size,
)
from fieldfit_kernels.objectives.protocols import NormalizedIterate
from fieldfit_kernels.objectives.softmax import SoftmaxObjective
from fieldfit_kernels.optimize.minimize import SolverStatus, minimize
from fieldfit_kernels.optimize.newton import Newton
from fieldfit_kernels.optimize.preconditioner import estimate_local_ratios


class _Attempt(NamedTuple):
    """Newton steps with one preconditioner."""

    size_factor: float
    """The block's target size, as a multiple of `get_target_block_size`."""
    max_size: int
    max_steps: int


ATTEMPTS = _Attempt(0.6, 400, 4), _Attempt(1, 500, 6), _Attempt(2, 1000, 12), _Attempt(2, 1000, 36)
"""A warm start needs two or three steps. Members that need more get a new and larger block."""
MIN_BLOCK_RATIO, REQUIRED_BLOCK_RATIO = 3.0, 300.0
"""CG resolves modes below the first precision ratio in less time than a block of them takes. On
modes above the second it is slow, and its residual understates the distance to the minimum."""
DIAGONAL_FRACTION = 0.4
"""The diagonal is a compromise between the precision where the data lie, and zero elsewhere."""


def solve_members(
    objective: SoftmaxObjective, initial_z: Array, tolerances: Array
) -> NormalizedIterate:
    """Return each member's minimum to within `tolerances`, or the last iterate that was reached."""
    iterate, members = _run_attempt(objective, initial_z, tolerances, ATTEMPTS[0])
    for attempt in ATTEMPTS[1:]:
        if not len(members):
            break
        improved, unfinished = _run_attempt(
            select_members(objective, members), iterate.z[members], tolerances[members], attempt
        )
        for name, array in vars(improved).items():
            getattr(iterate, name)[members] = array
        members = members[unfinished]
    return iterate


def _run_attempt(
    objective: SoftmaxObjective, initial_z: Array, tolerances: Array, attempt: _Attempt
) -> tuple[NormalizedIterate, np.ndarray]:
    """Return the last iterates, and the indices of the members that reached the step limit."""
    hessian = objective.compute_curvature(objective.evaluate(initial_z))
    ratios, diagonal_ratios = estimate_local_ratios(hessian)
    target_size = int(attempt.size_factor * get_target_block_size(objective.lattice))
    rule = BlockRule(MIN_BLOCK_RATIO, target_size, REQUIRED_BLOCK_RATIO, attempt.max_size)
    modes = MemberModes.select_strongest(ratios, rule)
    preconditioner = MemberPreconditioner.from_hessian(
        hessian, modes, DIAGONAL_FRACTION * diagonal_ratios
    )
    direction = Newton(preconditioner=preconditioner)
    solution = minimize(objective, initial_z, direction, tolerances, attempt.max_steps)
    return solution.iterate, np.flatnonzero(solution.status == SolverStatus.STEP_LIMIT)
