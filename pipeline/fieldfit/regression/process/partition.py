"""A k-d tree over the rows, so that the cost of the process is linear in their number.

Each leaf predicts its region from its *support*: its own rows and the most similar other ones.
"""

from dataclasses import dataclass

import numpy as np

from fieldfit.regression.process.covariance import Covariance, Embedding
from fieldfit_kernels.backend import namespace, to_host

SUPPORT_SIZE, MAX_LEAF_SIZE = 2000, 1250
"""A leaf costs the cube of `SUPPORT_SIZE`. The difference is the least margin around its rows."""
LANDMARK_COUNT = 96
"""The tree splits the Nyström features of the first rows, which are in random order."""
EIGENVALUE_RIDGE = 1e-5
"""Relative to the largest eigenvalue of the landmarks' correlations."""
PROBE_COUNT, CANDIDATE_LEAF_COUNT = 96, 16
"""The margin holds the rows of this many nearest leaves that best match this many own rows."""
THRESHOLD_DIGITS = 9
"""Scores are rounded, so that equal rows stay equal whatever the rounding errors of a product."""


@dataclass(frozen=True, eq=False)
class Partition:
    """A binary tree whose root is node 0. Without nodes, all rows are in leaf 0."""

    directions: np.ndarray
    """(node, landmark): the score of a row is this times its correlations with the landmarks."""
    thresholds: np.ndarray
    children: np.ndarray
    """(node, 2): for scores up to the threshold and above it, a node or `~leaf`."""

    def find_leaves(
        self, covariance: Covariance, training: Embedding, points: Embedding
    ) -> np.ndarray:
        """Return the leaf of each of `points`."""
        nodes = np.full(len(points.noise), 0 if len(self.children) else ~0)
        if len(self.children):
            correlations = _correlate_with_landmarks(covariance, training, points)
            while len(rows := np.flatnonzero(nodes >= 0)):
                current = nodes[rows]
                scores = _compute_scores(correlations[rows], self.directions[current])
                is_high = scores > self.thresholds[current]
                nodes[rows] = self.children[current, is_high.astype(int)]
        return ~nodes


def build_partition(
    covariance: Covariance, points: Embedding
) -> tuple[Partition, list[np.ndarray], np.ndarray]:
    """Return the tree, the rows of each leaf, and the supports, of shape (leaf, support row)."""
    rows = np.arange(len(points.noise))
    if len(rows) <= SUPPORT_SIZE:
        tree = Partition(np.empty((0, LANDMARK_COUNT)), np.empty(0), np.empty((0, 2), int))
        return tree, [rows], rows[None]
    correlations = _correlate_with_landmarks(covariance, points, points)
    eigenvalues, vectors = np.linalg.eigh(correlations[:LANDMARK_COUNT].astype(float))
    to_features = vectors / np.sqrt(abs(eigenvalues) + EIGENVALUE_RIDGE * eigenvalues[-1])
    features = correlations @ to_features
    directions, thresholds, leaves = [], [], []
    children: list[list[int]] = []

    def split_rows(own: np.ndarray) -> int:
        if (leaf_count := -(-len(own) // MAX_LEAF_SIZE)) > 1:
            direction = to_features @ np.linalg.eigh(np.cov(features[own].T))[1][:, -1]
            scores = _compute_scores(correlations[own], direction)
            if (threshold := _find_threshold(scores, leaf_count // 2 / leaf_count)) is not None:
                node = len(children)
                directions.append(direction)
                thresholds.append(threshold)
                children.append([0, 0])
                children[node] = [split_rows(own[(scores > threshold) == s]) for s in (False, True)]
                return node
        leaves.append(own)
        return ~(len(leaves) - 1)

    split_rows(rows)
    centres = np.array([features[own].mean(axis=0) for own in leaves])
    supports = []
    for own, centre in zip(leaves, centres, strict=True):
        order = np.argsort(((centres - centre) ** 2).sum(axis=1))
        others = [leaves[leaf] for leaf in order if leaves[leaf] is not own]
        supports.append(_select_support(covariance, points, own, others))
    tree = Partition(
        np.reshape(directions, (-1, LANDMARK_COUNT)),
        np.array(thresholds),
        np.array(children, int).reshape(-1, 2),
    )
    return tree, leaves, np.array(supports)


def _correlate_with_landmarks(
    covariance: Covariance, training: Embedding, points: Embedding
) -> np.ndarray:
    landmarks = training.select_rows(slice(LANDMARK_COUNT))
    return np.asarray(to_host(covariance.compute_correlations(points, landmarks)))


def _compute_scores(correlations: np.ndarray, directions: np.ndarray) -> np.ndarray:
    return np.asarray((correlations * directions).sum(axis=1).round(THRESHOLD_DIGITS))


def _find_threshold(scores: np.ndarray, level: float) -> float | None:
    """Return the midpoint of the gap nearest the quantile at `level`, or None if all are equal."""
    values, counts = np.unique(scores, return_counts=True)
    if len(values) == 1:
        return None
    index = abs(counts.cumsum()[:-1] - level * len(scores)).argmin()
    return float(values[index : index + 2].mean())


def _select_support(
    covariance: Covariance, points: Embedding, own: np.ndarray, others: list[np.ndarray]
) -> np.ndarray:
    """Return `SUPPORT_SIZE` rows, with `own` first. `others` are the leaves, nearest first."""
    if len(own) >= SUPPORT_SIZE:  # equal rows, which no split separates
        return own[:SUPPORT_SIZE]
    xp = namespace(points.noise)
    candidates = np.concatenate(others)[: CANDIDATE_LEAF_COUNT * MAX_LEAF_SIZE]
    probes, pool = (points.select_rows(xp.asarray(r)) for r in (own[:PROBE_COUNT], candidates))
    similarities = to_host(covariance.compute_correlations(probes, pool).max(axis=0))
    order = np.argsort(-similarities, kind="stable")
    nearest = order[: SUPPORT_SIZE - len(own)]
    margin = candidates[nearest]
    return np.concatenate([own, margin])
