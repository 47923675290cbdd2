"""The predictive densities and bands of many fits on one grid, without keeping the draws."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fieldfit.distributions.batch import stack_distributions
from fieldfit.distributions.grid import OutputGridAxis
from fieldfit.errors import InputError
from fieldfit.fitting.result import FitResult
from fieldfit.posterior.bands import BandAccumulator
from fieldfit.posterior.chains import ChainDiagnostics
from fieldfit.posterior.models import iter_model_batches
from fieldfit.posterior.sampling import DrawBatch, check_can_sample
from fieldfit.posterior.tempering import temper_counts
from fieldfit_kernels.backend import Device

MAX_TRACE_COUNT = 2**11
"""The most draws that the diagnostics see, so that memory does not grow with the draws."""


@dataclass(frozen=True)
class PosteriorSummary:
    """What a sweep stores of one posterior."""

    tables: dict[str, np.ndarray]
    """`predictive`, `lower` and `upper`, on the grid."""
    diagnostics: ChainDiagnostics


def summarize_posteriors(
    fits: Sequence[FitResult], draw_count: int, grid: Mapping[str, OutputGridAxis], device: Device
) -> Iterator[tuple[int, PosteriorSummary | InputError]]:
    """Yield the index of each of `fits`, in any order, with its summary or the reason for none."""
    valid_indices = []
    for index, fit in enumerate(fits):
        try:
            check_can_sample(fit)
            valid_indices.append(index)
        except InputError as error:
            yield index, error
    fits = [temper_counts(fits[index]) for index in valid_indices]
    problems, seeds = [fit.problem for fit in fits], [fit.settings.seed for fit in fits]
    for batch in iter_model_batches(problems, seeds, device):
        draws = DrawBatch(fits, batch, draw_count, device, MAX_TRACE_COUNT)
        tabulators = [
            stack_distributions([fits[index].distribution], device).build_tabulator(grid)
            for index in batch.indices
        ]
        bands = [BandAccumulator(draws.plan.draw_count) for _ in batch.indices]
        for member, parameters, _ in draws.iter_blocks():
            bands[member].add_tables(tabulators[member](*(p[None] for p in parameters))[0])
        for index, band, diagnostics in zip(
            batch.indices, bands, draws.diagnose_members(), strict=True
        ):
            yield valid_indices[index], PosteriorSummary(band.compute_tables(), diagnostics)
