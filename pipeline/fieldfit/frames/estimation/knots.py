"""Knot arrays of shape (member, knot) whose length differs by member. Padding repeats the last."""

from fieldfit.observations import compute_marginal
from fieldfit_kernels.backend import Array, namespace

BASE_KNOT_COUNT, KNOTS_PER_UNIT = 8, 8
"""A base density that varies on a scale of 1 is then linear between its knots to about 0.4%."""


def create_even_levels(interval_counts: Array) -> Array:
    """Return the ends of `interval_counts`, (member,), equal intervals of [0, 1]."""
    xp, counts = namespace(interval_counts), interval_counts[:, None]
    return xp.minimum(xp.arange(int(interval_counts.max()) + 1), counts) / counts


def create_knot_levels(lengths: Array) -> Array:
    """Return even levels from 0 to 1, enough to resolve a density over `lengths`, (member,)."""
    return create_even_levels(BASE_KNOT_COUNT - 1 + (KNOTS_PER_UNIT * lengths).astype(int))


def sort_distinct(knots: Array) -> Array:
    """Return each member's distinct `knots` in ascending order."""
    return compute_marginal(knots, namespace(knots).ones(knots.shape)).values
