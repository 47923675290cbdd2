"""The log likelihood of held-out rows, for many pairs of a fit and its rows at once."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache

import numpy as np

from fieldfit.distributions.base import Distribution
from fieldfit.distributions.batch import get_batch_size, plan_batches, stack_block
from fieldfit.distributions.recorded import compute_log_likelihoods
from fieldfit.fitting.exposure import get_log_exposure
from fieldfit.fitting.result import FitResult
from fieldfit.observations import ChunkFactory, Rows, iter_usable_rows
from fieldfit_kernels.backend import Array, Device, namespace, to_host


def score_held_out(
    pairs: Sequence[tuple[FitResult, ChunkFactory]], device: Device = "cpu"
) -> tuple[np.ndarray, np.ndarray]:
    """Score each fit of `pairs` on the rows of its source.

    Pairs with the same source object read it once, unless their settings select different rows.
    Those that have the same frame object too share the rows' positions and interpolation weights.

    Returns
    -------
    log_likelihoods, total_weights : numpy.ndarray of shape (pair,)
        Σ weight · ln p and Σ weight, where p is the probability of what was recorded. Both are 0
        for a source without usable rows.
    """
    log_likelihoods, total_weights = np.zeros((2, len(pairs)))
    groups = defaultdict[Hashable, dict[int, list[int]]](dict)
    for index, (fit, source) in enumerate(pairs):
        groups[fit.settings.rows_key].setdefault(id(source), []).append(index)
    for group in groups.values():
        source_pairs = list(group.values())
        sources = [pairs[indices[0]][1] for indices in source_pairs]
        settings = pairs[source_pairs[0][0]][0].settings
        for source_indices, rows in iter_usable_rows(sources, settings, device):
            member_pairs = [source_pairs[source] for source in source_indices.tolist()]
            indices = [index for member in member_pairs for index in member]
            members = np.arange(len(member_pairs)).repeat(list(map(len, member_pairs)))
            fits = [pairs[index][0] for index in indices]
            if settings.is_indirect:
                log_likelihoods[indices] += _score_recorded_rows(fits, rows, members)
            else:
                distributions = [fit.distribution for fit in fits]
                log_likelihoods[indices] += _score_members(distributions, rows, members, device)
            total_weights[indices] += to_host(rows.weights.sum(axis=1))[members]
    return log_likelihoods, total_weights


def _score_recorded_rows(fits: Sequence[FitResult], rows: Rows, members: np.ndarray) -> list[float]:
    """Return `_score_members` for censored or blurred `rows`, computed on the host."""
    member_rows, sums = cache(rows.get_member), []
    for fit, member in zip(fits, members.tolist(), strict=True):
        own = member_rows(member)
        terms = compute_log_likelihoods(fit.distribution, own, get_log_exposure(fit))
        sums.append(float(own.weights @ terms))
    return sums


def _score_members(
    distributions: Sequence[Distribution], rows: Rows, members: np.ndarray, device: Device
) -> np.ndarray:
    """Return Σ weight · ln p for each of `distributions` on its entry of `members` in `rows`."""
    sums, chunk_size = np.empty(len(distributions)), get_batch_size(device)
    row_count = rows.weights.shape[1]
    for blocks in plan_batches(distributions, row_count, device, members.tolist()):
        block_rows = rows.select_members(members[blocks[0][:, 0]])
        for indices in blocks:
            batch = stack_block(distributions, indices, device)
            chunks = (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))
            sums[indices] = to_host(sum(_score_chunk(batch, block_rows, each) for each in chunks))
    return sums


def _score_chunk(batch: Distribution, rows: Rows, chunk: slice) -> Array:
    """Return Σ weight · ln p over a `chunk` of each member's `rows`, of shape (member, draw)."""
    weights = rows.weights[:, None, chunk]
    log_densities = batch.logpdf([values[:, chunk] for values in rows.values])
    # Padding has weight 0 and may repeat a row with ln p = −∞.
    return (weights * namespace(weights).where(weights > 0, log_densities, 0)).sum(axis=-1)
