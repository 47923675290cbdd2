"""The entry point of the kernels: the MAP field for a batch of problems on one lattice.

`solve` builds the objective of the parametrization, finds a starting point and calls `minimize`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fieldfit_kernels.arrays.batch import append_axes, select_members
from fieldfit_kernels.arrays.softmax import softmax
from fieldfit_kernels.arrays.threads import configure_threads
from fieldfit_kernels.backend import TINY, Array, is_on_host, namespace
from fieldfit_kernels.lattice import Lattice, resize_coefficients
from fieldfit_kernels.objectives.constrained.pointwise import PointwiseObjective
from fieldfit_kernels.objectives.observed import build_objective
from fieldfit_kernels.objectives.protocols import Iterate, Objective
from fieldfit_kernels.objectives.softmax import SoftmaxObjective
from fieldfit_kernels.observation import Observation
from fieldfit_kernels.optimize import multigrid
from fieldfit_kernels.optimize.coarse_correction import CoarseCorrection
from fieldfit_kernels.optimize.descent import Descent
from fieldfit_kernels.optimize.direction import SearchDirection
from fieldfit_kernels.optimize.lbfgs import Lbfgs
from fieldfit_kernels.optimize.minimize import Solution, merge_solutions, minimize
from fieldfit_kernels.optimize.newton import Newton

COARSE_TOLERANCE = 1.0
"""In nats. A coarse solution is only a start, and differs from the fine one by more than this."""
TRUNCATED_TOLERANCE = 0.03
"""In nats. The truncated problem's minimum is about this far from the full one's."""
SUB_BATCH_MODES = 2**15
"""A CPU solves about this many modes at a time, which stay in its cache."""
MAX_INITIAL_Z = 1e3
"""A warm start from another prior is clipped to this many standard deviations of each mode."""
DEFAULT_MAX_STEPS = {"newton": 200, "lbfgs": 10_000, "prior": 20_000, "gradient": 20_000}


@dataclass(frozen=True)
class Method:
    """How to find the minimum. The fields are the user's settings of the same names."""

    parametrization: str = "softmax"
    solver: str = "newton"
    preconditioner: str = "two_level"
    constraint: str = "eliminate"
    tolerance: float = 1e-4
    max_steps: int | None = None


@dataclass(frozen=True)
class SolveResult:
    """The result of `solve`, on the device of the counts."""

    objective: SoftmaxObjective
    """The softmax objective of the counts, on which the evidence and the draws are built."""
    solution: Solution
    density: Array
    """P, whose mean over y is 1, (batch, *shape)."""
    multiplier: Array
    """Λ(x), with y axes of length 1."""


def solve(
    lattice: Lattice,
    counts: Array,
    variances: Array,
    method: Method,
    observation: Observation | None = None,
    start: Array | None = None,
    neighbour: Array | None = None,
) -> SolveResult:
    """Minimize the energy of each member's counts under its prior.

    Parameters
    ----------
    lattice
        The lattice that all members share.
    counts
        The binned data, (batch, *lattice.shape), as a NumPy or CuPy array.
    variances
        The prior's variance for each mode, (batch, *lattice.mode_shape).
    method
        The parametrization, the solver and their settings.
    observation
        The exposure, blur and censoring, if any. The last two need the softmax parametrization.
        `counts` holds only the uncensored rows.
    start
        The coefficients (scale · z) of an initial field, at any resolution. Only softmax uses it:
        the other energies are not all convex, so their result would depend on it.
    neighbour
        The coefficients of one solved field, (1, ...), which may be near the members' own. On a
        large lattice without `start`, a member starts from it if that beats the default.

    Returns
    -------
    SolveResult
        A member that fails raises no exception. Check `solution.status`.
    """
    objective = build_objective(lattice, counts, variances, observation)
    observation = objective.observation
    with np.errstate(all="ignore"), configure_threads(counts.size):
        if method.parametrization == "softmax":
            solution = _solve_softmax(objective, method, start, neighbour)
            iterate, multiplier = solution.iterate, objective.totals
            mass = (
                iterate.mass
                if observation.log_exposure is None
                else softmax(iterate.field, len(lattice.y))[0]
            )
        else:
            pointwise, solution = _solve_pointwise(lattice, counts, observation, variances, method)
            iterate = solution.iterate
            multiplier = lattice.crop_padding(pointwise.compute_normalization_multiplier(iterate))
            mass = lattice.crop_padding(iterate.mass)
            iterate = replace(iterate, field=lattice.crop_padding(iterate.field), mass=mass)
            solution = replace(solution, iterate=iterate)
    x_size = lattice.size // lattice.y_size
    return SolveResult(objective, solution, mass * lattice.y_size, multiplier * x_size)


def _solve_softmax(
    objective: SoftmaxObjective,
    method: Method,
    start: Array | None = None,
    neighbour: Array | None = None,
) -> Solution:
    """Without `start`, Newton goes from coarse to fine. The others start flat, as in the paper."""
    if start is not None:
        if method.solver == "newton" and (truncated := multigrid.drop_weak_modes(objective)):
            solution = _run_solver(truncated, whiten_coefficients(start, truncated), method)
            return _correct_truncated_solution(objective, truncated, solution, method)
        return _run_solver(objective, whiten_coefficients(start, objective), method)
    if method.solver != "newton":
        flat_z = namespace(objective.scale).zeros_like(objective.scale)
        return _run_solver(objective, flat_z, method)
    if truncated := multigrid.find_truncated_problem(objective):
        looser = replace(method, tolerance=TRUNCATED_TOLERANCE)
        if neighbour is None:
            solution = _solve_softmax(truncated, looser)
        else:
            default_z = multigrid.compute_initial_z(truncated)
            solution = _run_solver(
                truncated, _choose_initial_z(truncated, default_z, neighbour), looser
            )
        return _correct_truncated_solution(objective, truncated, solution, method)
    if lattice := multigrid.get_coarse_lattice(objective.lattice):
        counts, observation = multigrid.coarsen_data(
            objective.counts, objective.observation, lattice
        )
        coarse = multigrid.restrict_objective(objective, lattice, counts, observation)
        coarse_z = _get_finite_z(
            _solve_softmax(coarse, replace(method, tolerance=COARSE_TOLERANCE))
        )
        default_z = resize_coefficients(coarse_z, objective.lattice)
        return _run_solver(objective, _choose_initial_z(objective, default_z, neighbour), method)
    return _solve_in_sub_batches(objective, method)


def _correct_truncated_solution(
    objective: SoftmaxObjective, truncated: SoftmaxObjective, solution: Solution, method: Method
) -> Solution:
    """Minimize `objective`, starting from the `solution` of its `truncated` problem."""
    direction = CoarseCorrection.from_curvature(
        truncated.compute_curvature(solution.iterate),
        truncated.lattice.mode_shape,
        method.preconditioner == "two_level",
    )
    initial_z = resize_coefficients(_get_finite_z(solution), objective.lattice)
    return _run_solver(objective, initial_z, method, direction)


def _solve_in_sub_batches(objective: SoftmaxObjective, method: Method) -> Solution:
    """Solve every n-th member at a time, starting from the previous member's field if it is better.

    Adjacent members of a sweep differ little. A GPU gains more from one large batch.
    """
    batch_size, stride = len(objective.scale), 1
    if is_on_host(objective.scale):
        stride = min(batch_size, math.ceil(objective.scale.size / SUB_BATCH_MODES))
    if stride == 1:
        return _run_solver(objective, multigrid.compute_initial_z(objective), method)
    parts, previous_coefficients = [], None
    for first in range(stride):
        members = np.arange(first, batch_size, stride)
        sub_batch = select_members(objective, members)
        initial_z = multigrid.compute_initial_z(sub_batch)
        if previous_coefficients is not None:
            initial_z = _choose_initial_z(
                sub_batch, initial_z, previous_coefficients[: len(members)]
            )
        solution = _run_solver(sub_batch, initial_z, method)
        parts.append((members, solution))
        previous_coefficients = sub_batch.scale * solution.iterate.z
    return merge_solutions(parts)


def _choose_initial_z(
    objective: SoftmaxObjective, default_z: Array, coefficients: Array | None
) -> Array:
    """Return `default_z` or the z of `coefficients`, whichever has the lower energy."""
    if coefficients is None:
        return default_z
    warm_z = whiten_coefficients(coefficients, objective)
    is_better = objective.evaluate(warm_z).energy < objective.evaluate(default_z).energy
    return namespace(warm_z).where(append_axes(is_better, warm_z.ndim - 1), warm_z, default_z)


def _solve_pointwise(
    lattice: Lattice, counts: Array, observation: Observation, variances: Array, method: Method
) -> tuple[PointwiseObjective, Solution]:
    """Start from the uniform density, on a coarser lattice if the solver is Newton."""
    objective = PointwiseObjective.from_counts(
        lattice, counts, variances, observation, method.parametrization, method.constraint
    )
    if method.solver == "newton" and (coarse := multigrid.get_coarse_lattice(lattice)):
        _, coarse_solution = _solve_pointwise(
            coarse,
            *multigrid.coarsen_data(counts, observation, coarse),
            resize_coefficients(variances, coarse),
            replace(method, tolerance=COARSE_TOLERANCE),
        )
        initial_z = resize_coefficients(_get_finite_z(coarse_solution), lattice)
    else:
        initial_z = objective.compute_uniform_z()
    return objective, _run_solver(objective, initial_z, method)


def whiten_coefficients(coefficients: Array, objective: SoftmaxObjective) -> Array:
    """Return the z under `objective` of a field with `coefficients` at any resolution."""
    z = resize_coefficients(coefficients, objective.lattice) / (objective.scale + TINY)
    return z.clip(-MAX_INITIAL_Z, MAX_INITIAL_Z) * (objective.scale > 0)


def _get_finite_z(solution: Solution) -> Array:
    """Return the z of `solution`, with zero in place of any entry that is not finite."""
    z = solution.iterate.z
    return namespace(z).where(namespace(z).isfinite(z), z, 0)


def _run_solver[State: Iterate](
    objective: Objective[State],
    initial_z: Array,
    method: Method,
    direction: SearchDirection | None = None,
) -> Solution:
    direction_factories: dict[str, Callable[[Array], SearchDirection]] = {
        "newton": lambda _: Newton(method.preconditioner == "two_level"),
        "lbfgs": Lbfgs.from_scale,
        "prior": Descent.with_prior_matrix,
        "gradient": Descent.with_identity_matrix,
    }
    direction = direction or direction_factories[method.solver](objective.scale)
    tolerances = namespace(initial_z).full(len(initial_z), method.tolerance)
    max_steps = method.max_steps or DEFAULT_MAX_STEPS[method.solver]
    with configure_threads(initial_z.size):
        return minimize(objective, initial_z, direction, tolerances, max_steps)
