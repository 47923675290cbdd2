"""The continuous ranked probability score (CRPS): ∫ (F(t) − [t ≥ y])² dt. Lower is better."""

from typing import cast

import numpy as np
from scipy.special import ndtr

from fieldfit.distributions.base import Distribution, RowDistribution
from fieldfit.distributions.lattice import count_rows
from fieldfit.distributions.queries import NumericColumns, map_rows
from fieldfit.frames.frame import get_cell_centres

NODE_LEVELS = ndtr(np.linspace(-5, 5, 161))
"""F is taken as linear between these quantiles, which costs about 3e-4 of a Gaussian's score."""
CIRCULAR_NODE_COUNT = 256
"""Equally probable nodes for a periodic y."""


def compute_crps(distribution: RowDistribution, columns: NumericColumns) -> np.ndarray:
    """Return the CRPS of the one y at each row, in its units. On a circle, distances are arcs."""
    if distribution.is_periodic[-1]:
        score, node_count = _score_on_circle, CIRCULAR_NODE_COUNT
    else:
        score, node_count = _score_on_line, len(NODE_LEVELS)
    row_cost = node_count if distribution.x_ndim or score is _score_on_circle else 1
    return map_rows(distribution, lambda rows: score(distribution, rows), columns, (), row_cost)


def _score_on_line(distribution: RowDistribution, columns: NumericColumns) -> np.ndarray:
    """Integrate between quantiles. F is read on both sides of each, so its jumps are exact."""
    *x, y = columns
    nodes = distribution.quantile(x, np.tile(NODE_LEVELS, (count_rows(x), 1)))
    x_grid = [column[:, None] for column in x]
    after = distribution.cdf([*x_grid, nodes[:, :-1]])
    before = distribution.cdf([*x_grid, np.nextafter(nodes[:, 1:], -np.inf)])
    widths = np.diff(nodes)
    # The score is ∫ (1 − F)² over all nodes, plus ∫ (2F − 1) up to y.
    upper, lower = 1 - after, 1 - before
    base = (widths * (upper**2 + upper * lower + lower**2) / 3).sum(axis=1)
    areas = widths * (after + before - 1)
    rows = np.arange(len(y)) if x else np.zeros(len(y), int)
    inside = y.clip(nodes[rows, 0], nodes[rows, -1])
    inner_nodes = nodes[:, 1:-1]
    if x:
        index = (inner_nodes <= inside[:, None]).sum(axis=1)
    else:
        index = np.searchsorted(inner_nodes[0], inside, "right")
    segment, length = (rows, index), inside - nodes[rows, index]
    slope = (before - after)[segment] / np.maximum(widths[segment], np.finfo(float).tiny ** 0.5)
    partial_area = length * (2 * after[segment] - 1 + slope * length)
    below = (areas.cumsum(axis=1) - areas)[segment]
    return np.asarray(base[rows] + below + partial_area + abs(y - inside))


def _score_on_circle(distribution: RowDistribution, columns: NumericColumns) -> np.ndarray:
    """Return E d(Y, y) − ½ E d(Y, Y′), where d is the length of the shorter arc."""
    *x, y = columns
    period = cast(Distribution, distribution).continuous.frame.transforms[-1].unit
    nodes = distribution.quantile(
        x, np.tile(get_cell_centres(CIRCULAR_NODE_COUNT), (count_rows(x), 1))
    )

    def compute_mean_arc(values: np.ndarray) -> np.ndarray:
        return np.asarray(abs((nodes - values + period / 2) % period - period / 2).mean(axis=1))

    spread = np.mean([compute_mean_arc(node[:, None]) for node in nodes.T], axis=0)
    return np.asarray(compute_mean_arc(y[:, None]) - spread / 2)
