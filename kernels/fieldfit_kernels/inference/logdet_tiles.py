"""The log determinant of a clumped map under a rough prior, by Vecchia's method, on the host.

ln det(I + W K⁻¹) is that of a Gaussian process observed in each cell with the noise variance 1/w.
It is a sum of conditional log variances, taken here one tile of neighbouring cells at a time. Each
tile is conditioned on all earlier ones, whose cells are merged more coarsely with the distance.
Cells of little weight are merged from the start. A flat prior on a constant stands for softmax's
normalization, so the lattice must have no x.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

from fieldfit_kernels import cost_model
from fieldfit_kernels.inference.logdet_block import get_tolerance
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.softmax import SoftmaxHessian

TILE_SIZE = 128
"""The most nodes in a tile. Larger tiles cost more to factorize, and smaller ones to set up."""
DISTANCE_RATIOS = 1, 2, 4
"""Earlier cells are merged into blocks up to this many times smaller than their distance. That
overstates the log determinant, by less at each doubling."""
REMAINING_EXCESS_FRACTION = 0.3
"""The excess that remains after a doubling, as a fraction of what the doubling removed."""
MERGE_THRESHOLDS = 0.1 / 2.0 ** np.arange(8)
"""A block of cells becomes one node if its weight times the variogram across it is below this."""
MERGE_LOSS_FRACTION = 0.4
"""Merging lowers the log determinant by 0.1 to 0.9 times the weighted variogram within the nodes.
This fraction is added back, and the rest is kept within the tolerance."""
MAX_MERGE_LOSS_PER_TOLERANCE = 1.2
MAX_LEVEL = 6
"""Light cells are merged into blocks of up to 2 to this power along each axis."""
MIN_CELL_TRACE = 1e-7
"""In nats: a cell whose weight times the prior variance is lower is left out."""
CONSTANT_VARIANCE_FACTOR = 1e5
"""The constant's variance, over the field's. It is flat enough, and costs only five digits."""


class _Nodes(NamedTuple):
    cells: np.ndarray
    """(axis, node): integer coordinates."""
    weights: np.ndarray


@dataclass(frozen=True)
class _Covariance:
    """The prior covariance between cells, as a sum over the mirror images of one of them."""

    lattice: Lattice
    table: np.ndarray
    """The stationary part, by the distance in cells along each axis."""

    @classmethod
    def from_hessian(cls, hessian: SoftmaxHessian) -> Self:
        table = hessian.scale[0] ** 2
        for index, axis in enumerate(hessian.lattice.axes):
            modes, table = np.arange(axis.mode_count), np.moveaxis(table, index, -1)
            image_count = 1 if axis.edge == "periodic" else 2
            spectrum = np.zeros((*table.shape[:-1], 2 * axis.mode_count))
            spectrum[..., axis.count_half_waves(modes)] = (
                table * axis.compute_amplitudes(modes) ** 2
            )
            table = np.moveaxis(np.fft.fft(spectrum).real / image_count, -1, index)
        return cls(hessian.lattice, np.ascontiguousarray(table))

    @property
    def variance(self) -> float:
        return float(self.table.flat[0])

    def compute_variogram(self, distances: np.ndarray) -> np.ndarray:
        """Return half the variance of a difference at `distances` in cells, (axis, ...)."""
        return np.asarray(self.variance - self.table[tuple(abs(distances))])

    def compute_matrix(self, cells: np.ndarray) -> np.ndarray:
        """Return the covariance between `cells`, (axis, count)."""
        images = []
        for axis, coordinates, stride in zip(
            self.lattice.axes, cells, self.table.strides, strict=True
        ):
            stride //= self.table.itemsize
            offsets = coordinates * stride
            images.append([(1, abs(offsets[:, None] - offsets))])
            if axis.edge != "periodic":
                mirrored = offsets[:, None] + (offsets + (1 + 2 * axis.padding) * stride)
                images[-1].append((-1 if axis.edge == "zero" else 1, mirrored))
        matrix = np.zeros((cells.shape[1],) * 2)
        for terms in product(*images):
            signs, indices = zip(*terms, strict=True)
            accumulate = np.add if np.prod(signs) > 0 else np.subtract
            accumulate(matrix, self.table.take(reduce(np.add, indices)), out=matrix)
        return matrix


def estimate_logdet_tiled(
    hessian: SoftmaxHessian, expected: float, max_time: float
) -> float | None:
    """Return the log determinant of a batch of one, or None if that is slow or uncertain.

    `expected` is a rough value, which sets the accuracy, and `max_time` is in nanoseconds.
    """
    covariance = _Covariance.from_hessian(hessian)
    weights = hessian.cell_weights[0]
    is_occupied = weights * covariance.variance > MIN_CELL_TRACE
    cells = _Nodes(np.array(np.nonzero(is_occupied)), weights[is_occupied])
    for nodes, merge_loss in _iter_merged_nodes(cells, covariance):
        if cost_model.estimate_tiled_logdet_time(len(nodes.weights)) > max_time:
            return None
        if merge_loss <= MAX_MERGE_LOSS_PER_TOLERANCE * get_tolerance(expected):
            break
    else:
        return None
    tiles, previous = _split_into_tiles(nodes), np.inf
    for distance_ratio in DISTANCE_RATIOS:
        value = _sum_conditional_terms(tiles, covariance, distance_ratio)
        if abs(previous - value) <= 2 * get_tolerance(value):
            excess = REMAINING_EXCESS_FRACTION * (previous - value)
            return value - excess + MERGE_LOSS_FRACTION * merge_loss
        previous = value
    return None


def _iter_merged_nodes(cells: _Nodes, covariance: _Covariance) -> Iterator[tuple[_Nodes, float]]:
    """Yield ever finer nodes for `cells`, with the weighted variogram within the nodes."""
    shape, levels, losses = np.array(covariance.lattice.shape), np.arange(1, MAX_LEVEL + 1), []
    for level in levels:
        blocks = np.ravel_multi_index(tuple(cells.cells >> level), tuple(shape))
        variogram = covariance.compute_variogram(np.minimum(2**level, shape) // 2)
        losses.append(np.bincount(blocks, cells.weights)[blocks] * variogram)
    for threshold in MERGE_THRESHOLDS:
        cell_levels = (levels[:, None] * (np.array(losses) < threshold)).max(axis=0)
        nodes, node_indices = _merge_blocks(cells, cell_levels)
        variogram = covariance.compute_variogram(cells.cells - nodes.cells[:, node_indices])
        yield nodes, float(cells.weights @ variogram)


def _merge_blocks(nodes: _Nodes, levels: np.ndarray) -> tuple[_Nodes, np.ndarray]:
    """Merge `nodes` at their centroids in blocks of side 2 ** `levels`, and say where each went."""
    keys = np.vstack([levels, nodes.cells >> levels])
    _, indices = np.unique_inverse(np.ravel_multi_index(tuple(keys), keys.max(axis=1) + 1))
    weights = np.bincount(indices, nodes.weights)
    moments = np.array([np.bincount(indices, nodes.weights * axis) for axis in nodes.cells])
    return _Nodes(np.rint(moments / weights).astype(int), weights), indices


def _split_into_tiles(nodes: _Nodes) -> list[_Nodes]:
    """Halve `nodes` along their widest axis until no part has more than `TILE_SIZE`."""
    if len(nodes.weights) <= TILE_SIZE:
        return [nodes]
    order = np.argsort(nodes.cells[np.ptp(nodes.cells, axis=1).argmax()], kind="stable")
    halves = (
        _Nodes(nodes.cells[:, half], nodes.weights[half]) for half in np.array_split(order, 2)
    )
    return [tile for half in halves for tile in _split_into_tiles(half)]


def _sum_conditional_terms(
    tiles: list[_Nodes], covariance: _Covariance, distance_ratio: int
) -> float:
    """Return the log determinant, with earlier tiles merged according to `distance_ratio`."""
    cells, weights = map(np.hstack, zip(*tiles, strict=True))
    constant_variance = CONSTANT_VARIANCE_FACTOR * (covariance.variance + 1 / weights.sum())
    total, start = -np.log(constant_variance * weights.sum()), 0
    for tile in tiles:
        nodes = tile
        if start:
            distances = _measure_distances(covariance.lattice, cells[:, :start], tile)
            levels = np.log2(np.maximum(distances / distance_ratio, 1)).astype(int)
            earlier, _ = _merge_blocks(_Nodes(cells[:, :start], weights[:start]), levels)
            nodes = _Nodes(*map(np.hstack, zip(earlier, tile, strict=True)))
        matrix = covariance.compute_matrix(nodes.cells)
        matrix += constant_variance
        matrix.flat[:: len(matrix) + 1] += 1 / nodes.weights
        factor, has_failed = lapack.dpotrf(matrix.T, overwrite_a=True, clean=False)
        if has_failed:
            return np.nan
        total += np.log(factor.diagonal()[-len(tile.weights) :] ** 2 * tile.weights).sum()
        start += len(tile.weights)
    return float(total)


def _measure_distances(lattice: Lattice, cells: np.ndarray, tile: _Nodes) -> np.ndarray:
    """Return the largest distance along an axis from each of `cells` to the box around `tile`."""
    distances = []
    for axis, coordinates, own in zip(lattice.axes, cells, tile.cells, strict=True):
        from_middle = abs(coordinates - (own.max() + own.min()) / 2)
        if axis.edge == "periodic":
            from_middle = np.minimum(from_middle, axis.cell_count - from_middle)
        distances.append(from_middle - np.ptp(own) / 2)
    return np.asarray(reduce(np.maximum, distances))
