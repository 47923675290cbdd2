"""Backtracking line search to a sufficient decrease (Armijo), with a length for each member."""

from collections.abc import Iterator
from typing import NamedTuple

from fieldfit_kernels.arrays.batch import append_axes, multiply_add
from fieldfit_kernels.backend import TINY, Array, is_on_host, namespace
from fieldfit_kernels.objectives.protocols import Iterate, Objective

MAX_TRIALS = 8
"""A member that needs more goes on in the next search, so that it does not hold up the batch."""
SUFFICIENT_DECREASE = 1e-2
"""The fraction of the linearly predicted decrease that a step must achieve."""
RELATIVE_ROUNDING, MIN_ENERGY_MAGNITUDE = 1e-13, 1e3
"""The energy may rise by its rounding error. Its terms cancel, so that error has a floor."""
MIN_SHRINK_FACTOR, MAX_SHRINK_FACTOR = 0.3, 0.6
"""Safeguards on the quadratic interpolation that shortens a rejected step."""


class LineSearchStep[State](NamedTuple):
    """A trial of the line search. The arrays have shape (batch,)."""

    iterate: State
    length: Array
    """The step length (η) taken."""
    next_length: Array
    """The length to try first in the next search."""
    is_accepted: Array


def search_line[State: Iterate](
    objective: Objective[State],
    iterate: State,
    step: Array,
    field_step: Array,
    slope: Array,
    length: Array,
) -> Iterator[LineSearchStep[State]]:
    """Yield shorter and shorter steps. The caller takes the first that all members accept.

    On a GPU, `is_accepted` is copied to the host with the caller's own report, which saves a round
    trip. A member that finds no decrease stays at `iterate`.

    Parameters
    ----------
    step, field_step
        The change in z at length 1, and its field.
    slope
        The derivative of the energy along `step`, (batch,).
    length
        The first length to try, (batch,).
    """

    def evaluate_step(length: Array) -> State:
        length = append_axes(length, step.ndim - 1)
        field = multiply_add(length, field_step, iterate.field)  # the field is linear in z
        return objective.evaluate(multiply_add(length, step, iterate.z), field)

    xp = namespace(slope)
    rounding_error = RELATIVE_ROUNDING * (xp.abs(iterate.energy) + MIN_ENERGY_MAGNITUDE)
    ones = xp.ones_like(length)
    for _ in range(MAX_TRIALS):
        trial = evaluate_step(length)
        change = trial.energy - iterate.energy
        is_accepted = change <= SUFFICIENT_DECREASE * length * slope + rounding_error
        if not is_on_host(is_accepted) or is_accepted.all():
            yield LineSearchStep(trial, length, ones, is_accepted)
        parabola_minimum = -0.5 * length * slope / xp.maximum(change - length * slope, TINY)
        shrink_factor = xp.fmin(xp.fmax(parabola_minimum, MIN_SHRINK_FACTOR), MAX_SHRINK_FACTOR)
        length = xp.where(is_accepted, length, length * shrink_factor)
    final_length = xp.where(is_accepted, length, 0)
    next_length = xp.where(is_accepted, 1, length)
    yield LineSearchStep(evaluate_step(final_length), final_length, next_length, ones)
