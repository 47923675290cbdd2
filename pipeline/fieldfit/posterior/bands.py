"""The mean and the credible band of a stream of tabulated draws, in bounded memory."""

import math

import numpy as np

from fieldfit_kernels.backend import Array, namespace, to_host

BAND_LEVEL = 0.9
BUFFER_ENTRIES, BUFFER_LENGTH_LIMITS = 2**24, (100, 1000)
"""Quantiles are exact within a buffer of draws, and their logarithms are averaged over buffers.
With 100 draws the bias is about 1% of the band's width."""
MIN_DENSITY = 1e-300
"""Stands for 0, which has no logarithm."""


class BandAccumulator:
    """Summarizes exactly `draw_count` tables, which `add_tables` receives a few at a time."""

    def __init__(self, draw_count: int) -> None:
        self._draw_count, self._added_count = draw_count, 0
        self._pending: list[Array] = []
        self._sum: Array = 0.0
        self._log_limit_sum: Array = 0.0
        self._summarized_count = 0

    def add_tables(self, tables: Array) -> None:
        """Add `tables`, of shape (draw, *cells)."""
        xp = namespace(tables)
        self._sum += tables.sum(axis=0)
        self._added_count += len(tables)
        self._pending.append(xp.log(xp.maximum(tables, MIN_DENSITY)).astype("float32"))
        capacity = np.clip(BUFFER_ENTRIES // tables[0].size, *BUFFER_LENGTH_LIMITS)
        remaining_count = self._draw_count - self._added_count
        is_full = self._added_count - self._summarized_count >= capacity
        if not remaining_count or (is_full and remaining_count >= capacity // 2):
            self._summarize_pending()

    def compute_tables(self) -> dict[str, np.ndarray]:
        """Return `predictive`, `lower` and `upper`, on the host."""
        limits = np.exp(to_host(self._log_limit_sum) / self._draw_count)
        lower, upper = np.where(limits > 2 * MIN_DENSITY, limits, 0)
        return {"predictive": to_host(self._sum) / self._draw_count, "lower": lower, "upper": upper}

    def _summarize_pending(self) -> None:
        xp, count = namespace(self._sum), self._added_count - self._summarized_count
        ordered = xp.ascontiguousarray(xp.moveaxis(xp.concatenate(self._pending), 0, -1))
        self._pending, self._summarized_count = [], self._added_count
        ordered.sort(axis=-1)
        limits = []
        for level in ((1 - BAND_LEVEL) / 2, (1 + BAND_LEVEL) / 2):
            # Blom's plotting position, which is unbiased if the log densities are Gaussian.
            position = float(np.clip(level * (count + 1 / 4) - 5 / 8, 0, count - 1))
            below, above = (
                ordered[..., f(position)].astype(float) for f in (math.floor, math.ceil)
            )
            limits.append(below + position % 1 * (above - below))
        self._log_limit_sum += count * xp.stack(limits)
