"""The solved process, and what it says about a row: its mean, its variance and its neighbours.

The mean uses a leaf's whole support. The variance uses only the most similar rows, so that a query
needs no large factorization and a fit holds no large matrix. `scale` corrects that approximation,
since training rows and queries get the same one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fieldfit.regression.process.covariance import JITTERS, OFFSET_VARIANCE, Covariance, Embedding
from fieldfit.regression.process.partition import Partition, build_partition
from fieldfit_kernels.backend import Array, namespace, to_host

NEIGHBOUR_COUNTS = (4, 16, 64)
"""The sizes of the neighbourhoods that later stages average over."""
KRIGING_COUNT = 24
"""The neighbours that give the variance. Their cost for each row grows with the square."""
ROWS_PER_CHUNK = 512
"""Rows whose correlations with a support are held at once."""
MIN_PRECISION_RATIO = 1e-6
"""Of a neighbour's precision with and without the row, which rounding could make negative."""
GAP_COUNT, GAP_SIZE_RANGE, MAX_GAP_SHARE = 40, (16, 256), 1 / 8
"""A *gap* is a range of the roughest column, whose rows are left out together. These are the
number of gaps, the range of their sizes, and the limit of a size relative to the support."""
GAP_SAMPLE_SIZE = 12
"""About this many rows of a gap are predicted."""
MIN_WEIGHT = 1e-3
"""A row's weight divides its noise, down to this, which keeps the matrix well conditioned."""


class Prediction(NamedTuple):
    """Host arrays with a leading row axis. No entry depends on the row's own y."""

    mean: np.ndarray
    """(row, output)."""
    latent_variance: np.ndarray
    noise: np.ndarray
    neighbours: np.ndarray
    """(row, neighbour): training rows, the most similar first."""
    kriging_weights: np.ndarray
    """(row, `KRIGING_COUNT`): of the first neighbours."""
    neighbour_residuals: np.ndarray
    """(row, neighbour): their LOO residuals in the first output, over `neighbour_deviations`."""
    neighbour_deviations: np.ndarray

    @property
    def deviation(self) -> np.ndarray:
        """The predictive standard deviation."""
        variance = self.latent_variance + self.noise
        deviation: np.ndarray = np.sqrt(variance)
        return deviation


class Validation(NamedTuple):
    """Predictions of training rows by a process that was solved without them."""

    rows: np.ndarray
    prediction: Prediction


@dataclass(frozen=True, eq=False)
class SolvedProcess:
    """A process conditioned on the training rows. Arrays have the shape (leaf, support row)."""

    covariance: Covariance
    partition: Partition
    supports: np.ndarray
    alphas: np.ndarray
    """Q t, with a last axis of outputs."""
    precisions: np.ndarray
    """The diagonal of Q."""

    def predict(self, training: Embedding, weights: np.ndarray, points: Embedding) -> Prediction:
        """Predict new `points`, given the `training` rows and their `weights`."""
        leaves = self.partition.find_leaves(self.covariance, training, points)
        rows, parts = [], []
        for leaf in np.unique(leaves):
            support = _Support.from_rows(self.covariance, training, weights, self.supports[leaf])
            for chunk in _iter_chunks(np.flatnonzero(leaves == leaf)):
                rows.append(chunk)
                own = points.select_rows(chunk)
                parts.append(support.predict_new(own, self.alphas[leaf], self.precisions[leaf]))
        return _merge_predictions(rows, parts).prediction

    def sample_errors(
        self, training: Embedding, weights: np.ndarray, points: Embedding, normals: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the exact share of the latent in the predictive variance, and standard normals.

        The normals, of shape (row, *draw), are correlated as the errors are that the training
        rows' noise causes. `normals` holds that noise. This factorizes each leaf that has a point.
        """
        leaves = self.partition.find_leaves(self.covariance, training, points)
        shares, errors = np.empty(len(leaves)), np.empty((len(leaves), *normals.shape[1:]))
        for leaf in np.unique(leaves):
            support = _Support.from_rows(self.covariance, training, weights, self.supports[leaf])
            own, rows = points.select_rows(leaves == leaf), support.points
            correlations = self.covariance.compute_correlations(rows, rows)
            precision = self.covariance.invert(correlations, rows.amplitude, support.noise)
            cross = self.covariance.compute_correlations(own, rows) * rows.amplitude
            cross = cross * own.amplitude[:, None] + OFFSET_VARIANCE
            kriging = cross @ precision
            prior = self.covariance.variance * own.amplitude**2 + OFFSET_VARIANCE
            latent = (prior - (kriging * cross).sum(axis=1)).clip(0)
            shares[leaves == leaf] = latent / (latent + own.noise)
            loadings = kriging * np.sqrt(support.noise)
            loadings /= np.linalg.norm(loadings, axis=1, keepdims=True)
            errors[leaves == leaf] = np.tensordot(loadings, normals[support.rows % len(normals)], 1)
        return shares, errors


def solve_process(
    covariance: Covariance,
    points: Embedding,
    targets: np.ndarray,
    weights: np.ndarray,
    is_requested: np.ndarray,
) -> tuple[SolvedProcess, Validation, Validation]:
    """Condition on `targets` (row, output).

    Also predict each requested row from the others, and then some rows in gaps.
    """
    xp = namespace(points.noise)
    partition, leaves, supports = build_partition(covariance, points)
    alphas, precisions = np.empty((*supports.shape, targets.shape[1])), np.empty(supports.shape)
    rows, parts, gaps = [], [], []
    max_size = MAX_GAP_SHARE * supports.shape[1]
    lengths = np.geomspace(*GAP_SIZE_RANGE, max(GAP_COUNT, len(leaves)))
    sizes = [math.ceil(min(length, max_size)) for length in lengths.tolist()]
    for leaf, own in enumerate(leaves):
        support = _Support.from_rows(covariance, points, weights, supports[leaf])
        correlations = covariance.compute_correlations(support.points, support.points)
        precision = covariance.invert(correlations, support.points.amplitude, support.noise)
        alphas[leaf] = to_host(precision @ xp.asarray(targets[support.rows]))
        precisions[leaf] = to_host(precision.diagonal())
        inside, outside = np.split(own, [len(support.rows)])
        for indices in _iter_chunks(np.flatnonzero(is_requested[inside])):
            rows.append(inside[indices])
            parts.append(
                support.predict_own(indices, correlations, precision, targets, alphas[leaf])
            )
        requested_outside = outside[is_requested[outside]]
        for chunk in _iter_chunks(requested_outside):
            rows.append(chunk)
            chunk_points = points.select_rows(xp.asarray(chunk))
            parts.append(support.predict_new(chunk_points, alphas[leaf], precisions[leaf]))
        for centre, size in enumerate(sizes[leaf :: len(leaves)][: len(inside)]):
            gaps.append(support.predict_gap(centre, size, precision, alphas[leaf]))
    process = SolvedProcess(covariance, partition, supports, alphas, precisions)
    return process, _merge_predictions(rows, parts), _merge_predictions(*zip(*gaps, strict=True))


def _iter_chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + ROWS_PER_CHUNK] for start in range(0, len(rows), ROWS_PER_CHUNK))


def _merge_predictions(rows: Sequence[np.ndarray], parts: Sequence[Prediction]) -> Validation:
    order = np.argsort(all_rows := np.concatenate(rows), kind="stable")
    fields = (np.concatenate(arrays)[order] for arrays in zip(*parts, strict=True))
    return Validation(all_rows[order], Prediction(*fields))


class _Support(NamedTuple):
    """The training rows from which one leaf predicts."""

    covariance: Covariance
    rows: np.ndarray
    points: Embedding
    noise: Array
    """The noise variance over the weight."""

    @classmethod
    def from_rows(
        cls, covariance: Covariance, training: Embedding, weights: np.ndarray, rows: np.ndarray
    ) -> "_Support":
        xp = namespace(training.noise)
        points = training.select_rows(xp.asarray(rows))
        noise = points.noise / xp.asarray(np.maximum(weights[rows], MIN_WEIGHT))
        return cls(covariance, rows, points, noise)

    def predict_new(
        self,
        points: Embedding,
        alpha: np.ndarray,
        precisions: np.ndarray,
        excluded: Array | None = None,
    ) -> Prediction:
        """Predict `points` that are not in the support, without its rows at `excluded`."""
        xp = namespace(points.noise)
        correlations = self.covariance.compute_correlations(points, self.points)
        sums = correlations.astype(float) @ (xp.asarray(alpha) * self.points.amplitude[:, None])
        mean = to_host(points.amplitude[:, None] * sums) + OFFSET_VARIANCE * alpha.sum(axis=0)
        if excluded is not None:
            correlations[:, excluded] = -np.inf
        nearest, similarities = self._find_neighbours(correlations)
        among = self.points.select_rows(nearest[:, :KRIGING_COUNT])
        local = self.covariance.compute_correlations(among, among)
        indices = to_host(nearest)
        return self._assemble(
            points, mean, nearest, similarities, local, alpha[indices, 0], precisions[indices]
        )

    def predict_gap(
        self, centre: int, size: int, precision: Array, alpha: np.ndarray
    ) -> tuple[np.ndarray, Prediction]:
        """Leave out the gap of `size` rows around row `centre`, and predict some of them."""
        xp, column = namespace(precision), self.covariance.find_roughest_column()
        order = np.argsort(to_host(self.points.rough[column]), kind="stable")
        start = np.clip(np.argmax(order == centre) - size // 2, 0, len(order) - size)
        indices = order[start : start + size]
        gap = xp.asarray(indices)
        coupling = precision[gap]
        solved = xp.linalg.inv(coupling[:, gap]) @ coupling
        diagonal = to_host(precision.diagonal())
        reduced = np.maximum(
            diagonal - to_host((coupling * solved).sum(axis=0)), MIN_PRECISION_RATIO * diagonal
        )
        reduced_alpha = alpha - to_host(solved.T @ xp.asarray(alpha[indices]))
        reduced_alpha[indices] = 0
        predicted = indices[:: max(1, size // GAP_SAMPLE_SIZE)]
        points = self.points.select_rows(xp.asarray(predicted))
        return self.rows[predicted], self.predict_new(points, reduced_alpha, reduced, gap)

    def predict_own(
        self,
        indices: np.ndarray,
        correlations: Array,
        precision: Array,
        targets: np.ndarray,
        alpha: np.ndarray,
    ) -> Prediction:
        """Predict each of the support's rows at `indices` as if it were not in the support."""
        xp, diagonal = namespace(precision), to_host(precision.diagonal())
        own = xp.asarray(indices)
        others = correlations[own]
        others[xp.arange(len(indices)), own] = -np.inf
        nearest, similarities = self._find_neighbours(others)
        first = nearest[:, :KRIGING_COUNT]
        local = correlations.take(first[:, :, None] * len(correlations) + first[:, None, :])
        residuals = alpha[indices] / diagonal[indices, None]
        # A neighbour's LOO residual depends on the row's y. Remove the row from Q and α.
        coupling, neighbours = to_host(precision[own[:, None], nearest]), to_host(nearest)
        reduced = diagonal[neighbours] - coupling**2 / diagonal[indices, None]
        return self._assemble(
            self.points.select_rows(own),
            targets[self.rows[indices]] - residuals,
            nearest,
            similarities,
            local,
            alpha[neighbours, 0] - coupling * residuals[:, :1],
            np.maximum(reduced, MIN_PRECISION_RATIO * diagonal[neighbours]),
        )

    def _find_neighbours(self, correlations: Array) -> tuple[Array, Array]:
        """Return the indices and the values of each row's largest `correlations`, descending."""
        xp, outside_gap = namespace(correlations), int((1 - MAX_GAP_SHARE) * len(self.rows))
        count = min(max(NEIGHBOUR_COUNTS), outside_gap)
        # Positive floats sort as their bits do. The index replaces the low bits, which breaks ties
        # by position and lets a plain partition, faster than an indirect one, return the indices.
        mask = 2 ** len(self.rows).bit_length() - 1
        keys = xp.abs(self.covariance.variance - correlations).view(np.int32)
        keys &= ~mask
        keys |= xp.arange(len(self.rows), dtype=np.int32)
        keys.partition(count, axis=1)
        nearest = (xp.sort(keys[:, :count], axis=1) & mask).astype(int)
        return nearest, xp.take_along_axis(correlations, nearest[:, :KRIGING_COUNT], axis=1)

    def _assemble(
        self,
        points: Embedding,
        mean: np.ndarray,
        nearest: Array,
        similarities: Array,
        local: Array,
        neighbour_alphas: np.ndarray,
        neighbour_precisions: np.ndarray,
    ) -> Prediction:
        """Krige `points` from their first neighbours, whose correlations are `local`."""
        xp, first, variance = namespace(local), nearest[:, :KRIGING_COUNT], self.covariance.variance
        amplitudes, diagonal = self.points.amplitude[first], xp.arange(first.shape[1])
        matrices, similarities = local.astype(float), similarities.astype(float)
        matrices[:, diagonal, diagonal] += self.noise[first] / amplitudes**2 + JITTERS[0] * variance
        solutions = xp.linalg.solve(matrices, similarities[..., None])[..., 0]
        unexplained = xp.maximum(variance - (solutions * similarities).sum(axis=1), 0)
        deviations = neighbour_precisions**-0.5
        return Prediction(
            mean=mean,
            latent_variance=to_host(unexplained * points.amplitude**2),
            noise=to_host(points.noise),
            neighbours=self.rows[to_host(nearest)],
            kriging_weights=to_host(solutions * points.amplitude[:, None] / amplitudes),
            neighbour_residuals=neighbour_alphas * deviations,
            neighbour_deviations=deviations,
        )
