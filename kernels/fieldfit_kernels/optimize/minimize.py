"""The solver loop: take steps along a search direction until each member of a batch stops."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from fieldfit_kernels.arrays.batch import dot, select_members
from fieldfit_kernels.backend import Array, namespace, to_host
from fieldfit_kernels.objectives.protocols import (
    ConstrainedObjective,
    Iterate,
    NormalizedIterate,
    Objective,
)
from fieldfit_kernels.optimize.direction import SearchDirection
from fieldfit_kernels.optimize.line_search import LineSearchStep, search_line

MIN_STEP_LENGTH = 1e-14
"""A shorter step is lost in rounding, so the line search has failed."""
MULTIPLIER_UPDATE_FRACTION = 0.3
"""Multipliers are updated once the field is within this fraction of the gap of its own minimum."""
HISTORY_COLUMNS = ("energy", "step_length", "residual")
"""The columns of each array in `Solution.histories`."""


class SolverStatus(Enum):
    """Why a member stopped. Where several hold, the first counts."""

    NOT_FINITE = "met an energy that is not finite"
    CONVERGED = "converged"
    NO_DECREASE = "found no lower energy"
    STEP_LIMIT = "reached its step limit"


@dataclass(frozen=True)
class Solution:
    """The final state of each member of a batch."""

    iterate: NormalizedIterate
    """On the device."""
    status: Array
    """A `SolverStatus` for each member, on the host."""
    histories: Array
    """For each member, a host array of `HISTORY_COLUMNS` with a row for the start and each step."""


class _StepReport(NamedTuple):
    """What the host needs to know after a step, in one round trip. Each field is (batch,)."""

    energy: Array
    step_length: Array
    residual: Array
    """The estimated energy above the minimum, in nats."""
    tolerance: Array
    next_length: Array
    is_update_due: Array
    is_accepted: Array


def minimize[State: Iterate](
    objective: Objective[State],
    initial_z: Array,
    direction: SearchDirection,
    tolerance: Array,
    max_steps: int,
) -> Solution:
    """Minimize each member's energy. Members leave the batch as they stop.

    Parameters
    ----------
    objective
        A `ConstrainedObjective`, or an `Objective` whose iterates are `NormalizedIterate`.
    initial_z
        The starting point, (batch, *mode_shape).
    direction
        The search direction, in its initial state.
    tolerance
        The residual at which each member has converged, in nats, (batch,).
    max_steps
        The step limit.
    """
    xp, ndim, batch_size = namespace(initial_z), initial_z.ndim - 1, len(initial_z)
    is_constrained = isinstance(objective, ConstrainedObjective)
    members = np.arange(batch_size)
    reports: list[tuple[Array, Array]] = []
    finished: list[tuple[Array, NormalizedIterate]] = []
    ones = xp.ones(batch_size)
    trials: Iterable[LineSearchStep[State]] = [
        LineSearchStep(objective.evaluate(initial_z), xp.zeros(batch_size), ones, ones)
    ]
    for step_count in range(max_steps + 1):
        constrained = cast("ConstrainedObjective[State]", objective) if is_constrained else None
        for iterate, step_length, next_length, is_accepted in trials:
            gradient = objective.compute_gradient(iterate)
            if constrained:
                feasible, gap = constrained.project_feasible(iterate)
            else:
                feasible, gap = cast(NormalizedIterate, iterate), 0.0
            trial_direction = copy(direction)  # a rejected trial must not update the direction
            distance = trial_direction.observe_iterate(objective, iterate, gradient)
            is_update_due = distance < MULTIPLIER_UPDATE_FRACTION * gap
            report = _StepReport(
                energy=feasible.energy,
                step_length=step_length,
                residual=distance + gap,
                tolerance=tolerance,
                next_length=next_length,
                is_update_due=is_update_due,
                is_accepted=is_accepted,
            )
            report_table = to_host(xp.stack(list(report)))
            report = _StepReport(*report_table)
            if report.is_accepted.all():
                break
        direction, trials = trial_direction, ()  # dropping the search frees the previous iterate
        reports.append((members, report_table))
        is_active = ~_check_stop_conditions(report, step_count == max_steps).any(axis=0)
        if not is_active.any():
            finished.append((members, feasible))
            break
        if constrained and report.is_update_due.any():
            objective = constrained.update_multipliers(iterate, gap, is_update_due)
            iterate = objective.evaluate(iterate.z, iterate.field)
            gradient = objective.compute_gradient(iterate)
        del constrained  # it would keep the previous objective's arrays alive during the step
        if not is_active.all():
            stopped, active = (xp.asarray(np.flatnonzero(mask)) for mask in (~is_active, is_active))
            finished.append((members[~is_active], select_members(feasible, stopped)))
            members = members[is_active]
            objective = select_members(objective, active)
            iterate = select_members(iterate, active)
            direction = select_members(direction, active)
            gradient, tolerance = gradient[active], tolerance[active]
            next_length = next_length[active]
        step, field_step = direction.compute_step(objective, iterate, gradient, tolerance)
        slope = dot(gradient, step, ndim)
        trials = search_line(objective, iterate, step, field_step, slope, next_length)
    return Solution(_merge_iterates(finished), *_collect_histories(reports))


def merge_solutions(parts: list[tuple[Array, Solution]]) -> Solution:
    """Merge the solutions of sub-batches. Each of `parts` is (member indices, solution)."""
    order = np.argsort(np.concatenate([members for members, _ in parts]))
    return Solution(
        _merge_iterates([(members, part.iterate) for members, part in parts]),
        np.concatenate([part.status for _, part in parts])[order],
        np.concatenate([part.histories for _, part in parts])[order],
    )


def _check_stop_conditions(report: _StepReport, is_last_step: bool) -> Array:
    """Return whether each `SolverStatus` holds for each member, of shape (status, batch)."""
    is_not_finite = ~np.isfinite(report.energy + report.residual)
    is_converged = report.residual <= report.tolerance
    is_stalled = ~(report.next_length > MIN_STEP_LENGTH)
    return np.array(
        [is_not_finite, is_converged, is_stalled, np.full(len(is_stalled), is_last_step)]
    )


def _collect_histories(reports: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Return each member's status and history, from each step's (members, stacked report)."""
    members, table = map(np.hstack, zip(*reports, strict=True))
    table = table[:, np.argsort(members, kind="stable")]
    ends = np.bincount(members).cumsum()
    conditions = _check_stop_conditions(_StepReport(*table[:, ends - 1]), is_last_step=True)
    status = np.array([*SolverStatus])[conditions.argmax(axis=0)]
    all_steps = _StepReport(*table)
    records = np.stack([getattr(all_steps, name) for name in HISTORY_COLUMNS], axis=1)
    histories = (records[start:end] for start, end in pairwise([0, *ends.tolist()]))
    return status, np.fromiter(histories, object)


def _merge_iterates(parts: list[tuple[Array, NormalizedIterate]]) -> NormalizedIterate:
    """Concatenate `parts`, each (member indices, iterate), in the order of the members."""
    indices, iterates = zip(*parts, strict=True)
    first: NormalizedIterate = iterates[0]
    if len(parts) == 1:
        return first
    xp = namespace(first.z)
    order = xp.asarray(np.argsort(np.concatenate(indices)))
    fields = zip(*(vars(iterate).values() for iterate in iterates), strict=True)
    return type(first)(*(xp.concatenate(arrays)[order] for arrays in fields))
