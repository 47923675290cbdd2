"""The distribution of one of two y, as a linear map of the lattice values."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fieldfit.distributions.base import Distribution
from fieldfit.distributions.discrete import DiscreteDistribution
from fieldfit.distributions.lattice import LatticeDistribution
from fieldfit.distributions.segments import PartialSegments
from fieldfit.distributions.stencil import Stencil
from fieldfit.distributions.tabulate import IntegratingTabulator
from fieldfit.frames.axis_transform import AxisTransform, LocationScale
from fieldfit.frames.cdf_transform import CdfTransform
from fieldfit.frames.frame import Frame, get_cell_centres

X_CELL_COUNTS = {0: (), 1: (96,), 2: (24, 24)}
Y_CELL_COUNTS = {0: 256, 1: 96, 2: 48}
MAX_NODE_COUNTS = {0: 8192, 1: 512, 2: 128}
"""By number of x: the lattice of a marginal that needs integration, and its most nodes along the
first y. Their product stays below five million."""
NODES_PER_SCALE = 1.5
"""Nodes for each conditional scale by which the second y moves. Fewer would leave ripples."""
BASE_KNOTS = np.linspace(-5, 5, 21)
BASE_TAIL_MASS = 0.005
"""The marginal's frame is a logistic density on these knots, in standard deviations, and tails."""


@dataclass(frozen=True)
class Marginalization:
    """The map from distributions of two y in one frame to those of one of them."""

    y_index: int
    frame: Frame
    project: Callable[[np.ndarray], np.ndarray]
    """Maps the lattice values of one distribution to those in `frame`."""

    def apply(self, joint: Distribution) -> Distribution:
        """Return the marginal of `joint`, which may have a draw axis."""
        values = joint.continuous.values
        if joint.continuous.batch_ndim:
            values = np.array([self.project(draw) for draw in values], values.dtype)
        else:
            values = self.project(values)
        marginal = LatticeDistribution(self.frame, values)
        if isinstance(joint, DiscreteDistribution):
            return DiscreteDistribution(marginal, (joint.bins[self.y_index],))
        return marginal


def build_marginalization(joint: LatticeDistribution, y_index: int) -> Marginalization:
    """Prepare the marginal of the y at `y_index`, 0 or 1, in the frame of `joint`."""
    *x_transforms, first, second = joint.frame.transforms
    kept = second if y_index else first
    if y_index == 1 and second.location_scale is not None:
        kept, project = _integrate_first_y(joint)
    else:

        def project(values: np.ndarray) -> np.ndarray:
            return np.asarray(values.mean(axis=-1 - y_index))

    return Marginalization(y_index, replace(joint.frame, transforms=(*x_transforms, kept)), project)


def _integrate_first_y(
    joint: LatticeDistribution,
) -> tuple[AxisTransform, Callable[[np.ndarray], np.ndarray]]:
    """Return a transform of the second y that follows only x, and the map of values to it."""
    x_shape, cell_count = X_CELL_COUNTS[joint.x_ndim], Y_CELL_COUNTS[joint.x_ndim]
    max_node_count, lattice_size = MAX_NODE_COUNTS[joint.x_ndim], joint.axes[-2].cell_count
    nodes, (location, log_scale) = _place_nodes(joint, x_shape, lattice_size)
    shifts = abs(np.diff(location)) * np.exp(-log_scale[:, 1:])
    refinement = math.ceil(NODES_PER_SCALE * max(1, np.quantile(shifts, 0.9)))
    node_count = lattice_size * max(1, min(refinement, max_node_count // lattice_size))
    nodes, conditional = _place_nodes(joint, x_shape, node_count)

    stencil = Stencil.from_positions(joint.axes[:-1], [node.ravel() for node in nodes])
    masses = stencil.interpolate(joint.values.mean(axis=-1)).reshape(-1, node_count) / node_count
    mean = (masses * conditional.location).sum(axis=1, keepdims=True)
    squares = (conditional.location - mean) ** 2 + np.exp(2 * conditional.log_scale)
    marginal = LocationScale(mean, np.log((masses * squares).sum(axis=1, keepdims=True)) / 2)

    original, heights = joint.frame.transforms[-1], np.cosh(BASE_KNOTS / 2) ** -2
    base = CdfTransform(BASE_KNOTS, heights, BASE_TAIL_MASS, BASE_TAIL_MASS)
    table = np.concatenate(marginal, axis=1).reshape(*x_shape, 2)
    transform = replace(original, cdf=base, location_scale=table, polynomial=None)
    inner_edges = transform.inverse(np.arange(1, cell_count)[None] / cell_count, marginal)
    per_node = LocationScale(*(part[..., None] for part in conditional))
    positions = original.forward(inner_edges[:, None], per_node)[0].reshape(-1, cell_count - 1)
    edges = np.pad(positions.clip(0, 1), [(0, 0), (1, 1)], constant_values=[(0, 0), (0, 1)])
    tabulator = IntegratingTabulator(
        grid_shape=(*x_shape, 1, cell_count),
        last_axis=joint.axes[-1],
        line_stencil=stencil,
        edges=PartialSegments.from_positions(joint.axes[-1].cell_count, edges),
        slice_weights=np.full((len(masses), node_count, 1), 1 / node_count),
        inverse_volumes=float(cell_count),
    )
    if not x_shape:  # the first axis has no table, so its location and scale go into the knots
        knots = table[0] + np.exp(table[1]) * BASE_KNOTS
        transform = replace(transform, cdf=replace(base, knots=knots), location_scale=None)
    return transform, lambda values: tabulator(values)[..., 0, :]


def _place_nodes(
    joint: LatticeDistribution, x_shape: tuple[int, ...], node_count: int
) -> tuple[list[np.ndarray], LocationScale]:
    """Return positions on x and the first y, as (x cell, node), and the second y's scale there."""
    mesh = np.meshgrid(*map(get_cell_centres, (*x_shape, node_count)), indexing="ij")
    nodes = [positions.reshape(-1, node_count) for positions in mesh]
    location_scale = joint.frame.evaluate_location_scale(nodes)
    assert location_scale is not None
    return nodes, location_scale
