"""A run of the sampler for a batch of lattice problems: densities in blocks, and diagnostics."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from fieldfit.posterior.models import ModelBatch
from fieldfit_kernels.arrays.softmax import softmax
from fieldfit_kernels.backend import Array, Device, namespace, to_host
from fieldfit_kernels.inference.diagnostics import compute_diagnostics
from fieldfit_kernels.inference.hmc import sample_posterior

MAX_DRAWS = 10**7
MIN_CHAIN_COUNT, MIN_CHAIN_LENGTH = 4, 4
"""Split R̂ needs this much."""
PREFERRED_CHAIN_LENGTH = 120
"""Chains are doubled while each keeps this length, beside which the warm-up is cheap."""
MAX_CHAIN_COUNTS: dict[Device, int] = {"cpu": 16, "gpu": 64}
MAX_CHAIN_CELLS: dict[Device, int] = {"cpu": 2**14, "gpu": 2**22}
"""More chains than the minimum hold at most this many cells in all."""
BLOCK_CELLS: dict[Device, int] = {"cpu": 2**16, "gpu": 2**21}
"""A member's draws are handed on in blocks of about this many cells."""
WARM_UP_SHARE, WARM_UP_LIMITS = 1 / 8, (24, 200)
PROBE_COUNT, MIN_PROBE_DENSITY = 64, 1e-9
"""The diagnostics follow the density in this many cells, none of them negligible."""
PROBES_PER_CALL = 8
"""Bounds the memory of the diagnostics."""
MAX_R_HAT, MIN_EFFECTIVE_DRAWS, AMPLE_EFFECTIVE_DRAWS = 1.05, 100, 400
"""The thresholds of Vehtari and others (2021), eased for a 90% band."""


@dataclass(frozen=True)
class ChainPlan:
    """How a number of draws is shared among chains and blocks."""

    requested_count: int
    chain_count: int
    length: int
    block_length: int

    @classmethod
    def from_draw_count(cls, draw_count: int, cell_count: int, device: Device) -> Self:
        """Plan at least `draw_count` draws on a lattice of `cell_count` cells."""
        max_count = min(
            draw_count // PREFERRED_CHAIN_LENGTH,
            MAX_CHAIN_CELLS[device] // cell_count,
            MAX_CHAIN_COUNTS[device],
        )
        chain_count = MIN_CHAIN_COUNT
        while 2 * chain_count <= max_count and draw_count % (2 * chain_count) == 0:
            chain_count *= 2
        length = max(MIN_CHAIN_LENGTH, math.ceil(draw_count / chain_count))
        block_length = max(1, BLOCK_CELLS[device] // (chain_count * cell_count))
        return cls(draw_count, chain_count, length, block_length)

    @property
    def draw_count(self) -> int:
        return self.chain_count * self.length


class DensityBlock(NamedTuple):
    """Consecutive draws of each member. The chains take turns along the draw axis."""

    values: Array
    """P on the lattice, (member, draw, *cells)."""
    prior_indices: Array
    """(member, draw)."""


class Chains:
    """The chains of `batch`, whose members' fitted densities are `fitted_values`.

    The diagnostics see at most `max_trace_count` evenly spaced draws of each member.
    """

    def __init__(
        self,
        batch: ModelBatch,
        fitted_values: list[np.ndarray],
        plan: ChainPlan,
        max_trace_count: int,
    ) -> None:
        self._model, self._plan, self._seed = batch.model, plan, batch.seed
        self._probes = np.array([_select_probes(values, batch.seed) for values in fitted_values])
        self._stride = math.ceil(plan.draw_count / max_trace_count)
        self._traces: list[Array] = []

    def iter_blocks(self) -> Iterator[DensityBlock]:
        """Run the chains to their planned length."""
        plan, lattice, xp = self._plan, self._model.lattice, namespace(self._model.weak_slope)
        warm_up_count = int(np.clip(WARM_UP_SHARE * plan.length, *WARM_UP_LIMITS))
        draws = sample_posterior(self._model, plan.chain_count, warm_up_count, self._seed)
        probes = xp.asarray(self._probes[:, None, None])
        for start in range(0, plan.length, plan.block_length):
            block = list(islice(draws, min(plan.block_length, plan.length - start)))
            values = softmax(xp.stack([draw.field for draw in block], axis=1), len(lattice.y))[0]
            values *= lattice.y_size
            traced = values.reshape(*values.shape[:3], -1)[:, -start % self._stride :: self._stride]
            if traced.size:
                self._traces.append(xp.take_along_axis(traced, probes, axis=3))
            yield DensityBlock(
                values.reshape(len(values), -1, *lattice.shape),
                xp.concatenate([draw.prior_index for draw in block], axis=1),
            )

    def collect_traces(self) -> np.ndarray:
        """Return the density at the probes so far, (member, probe, chain, draw), on the host."""
        traces = namespace(self._traces[0]).concatenate(self._traces, axis=1)
        return np.ascontiguousarray(to_host(traces).transpose(0, 3, 2, 1))


@dataclass(frozen=True)
class ChainDiagnostics:
    """The worst diagnostics among the probes of one fit."""

    r_hat: float
    ess: float
    message: str
    """The remedy if the chains have not mixed, and otherwise empty."""


def diagnose_chains(traces: np.ndarray, draw_count: int) -> ChainDiagnostics:
    """Judge `traces`, (probe, chain, draw). Few draws get looser limits, as they are noisier."""
    parts = np.array_split(traces, math.ceil(len(traces) / PROBES_PER_CALL))
    r_hats, sizes = map(np.concatenate, zip(*map(compute_diagnostics, parts), strict=True))
    r_hat, ess = float(r_hats.max()), float(sizes.min())
    max_r_hat = max(MAX_R_HAT, 1 + 25 / draw_count)
    if r_hat <= max_r_hat and ess >= np.clip(draw_count / 10, 20, MIN_EFFECTIVE_DRAWS):
        return ChainDiagnostics(r_hat, ess, "")
    factor = np.clip(AMPLE_EFFECTIVE_DRAWS / max(ess, 1), 2, 10)
    suggested_count = min(MAX_DRAWS, 1000 * math.ceil(factor * draw_count / 1000))
    message = (
        f"The chains have not mixed: draws={draw_count} gave R-hat {r_hat:.2f} and {ess:.0f} "
        f"effective draws, so bands are unreliable. Raise draws to {suggested_count}. If that is "
        "not enough, lower prior.amplitude, or narrow the bounds around the data."
    )
    return ChainDiagnostics(r_hat, ess, message)


def _select_probes(values: np.ndarray, seed: int) -> np.ndarray:
    """Return the flat indices of `PROBE_COUNT` cells, stratified over the lattice."""
    candidates = np.flatnonzero(values > MIN_PROBE_DENSITY)
    levels = (
        np.arange(PROBE_COUNT) + np.random.default_rng(seed).random(PROBE_COUNT)
    ) / PROBE_COUNT
    return np.asarray(candidates[(levels * len(candidates)).astype(int)])
