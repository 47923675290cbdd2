"""Convergence diagnostics of Markov chains: split R̂ and the effective sample size, on ranks.

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).
"""

import numpy as np
from scipy.special import ndtri


def compute_diagnostics(traces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return R̂ and the bulk effective sample size of `traces`, (quantity, chain, draw).

    Both have shape (quantity,). A constant quantity has an infinite R̂ and no effective draws.
    """
    half_length = traces.shape[-1] // 2
    halves = np.concatenate([traces[..., :half_length], traces[..., -half_length:]], axis=1)
    bulk = _normalize_ranks(halves)
    folded = _normalize_ranks(abs(halves - np.median(halves, axis=(1, 2), keepdims=True)))
    is_varying = np.ptp(halves, axis=2).max(axis=1) > 0
    with np.errstate(divide="ignore", invalid="ignore"):
        r_hat, effective_size = (
            np.fmax(_compute_r_hat(bulk), _compute_r_hat(folded)),
            _compute_effective_size(bulk),
        )
    return np.where(is_varying, r_hat, np.inf), np.where(is_varying, effective_size, 0)


def _normalize_ranks(traces: np.ndarray) -> np.ndarray:
    """Replace values by the normal quantiles of their ranks. Ties share their mean rank."""
    rows = traces.reshape(len(traces), -1)
    ranks = np.empty(rows.shape)
    for row, result in zip(rows, ranks, strict=True):
        _, unique_index, tie_counts = np.unique(row, return_inverse=True, return_counts=True)
        result[:] = (tie_counts.cumsum() - (tie_counts - 1) / 2)[unique_index]
    # Blom's offsets make the quantiles close to the expected normal order statistics.
    return np.asarray(ndtri((ranks - 3 / 8) / (rows.shape[1] + 1 / 4)).reshape(traces.shape))


def _compute_variances(traces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the within-chain and the pooled variance of `traces`, for each quantity."""
    within = traces.var(axis=2, ddof=1).mean(axis=1)
    return within, within * (1 - 1 / traces.shape[2]) + traces.mean(axis=2).var(axis=1, ddof=1)


def _compute_r_hat(traces: np.ndarray) -> np.ndarray:
    within, pooled = _compute_variances(traces)
    return np.asarray(np.sqrt(pooled / within))


def _compute_effective_size(traces: np.ndarray) -> np.ndarray:
    """Sum the autocorrelations of `traces` by Geyer's initial monotone sequence."""
    _, chain_count, draw_count = traces.shape
    power = abs(np.fft.rfft(traces - traces.mean(axis=2, keepdims=True), 2 * draw_count)) ** 2
    covariances = np.fft.irfft(power.mean(axis=1))[:, : draw_count // 2 * 2] / draw_count
    within, pooled = _compute_variances(traces)
    correlations = 1 - (within[:, None] - covariances) / pooled[:, None]
    correlations[:, 0] = 1
    pairs = np.minimum.accumulate(correlations[:, ::2] + correlations[:, 1::2], axis=1)
    autocorrelation_time = 2 * pairs.clip(0).sum(axis=1) - 1
    return np.asarray(
        chain_count
        * draw_count
        / np.maximum(autocorrelation_time, 1 / np.log10(chain_count * draw_count))
    )
