"""The tables that a store holds of a fit: its density and, with draws, its bands."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fieldfit.distributions.batch import tabulate_many
from fieldfit.errors import InputError
from fieldfit.fitting.result import FitResult
from fieldfit.posterior.chains import ChainDiagnostics
from fieldfit.posterior.summary import summarize_posteriors
from fieldfit.regression.result import AnyResult
from fieldfit.store.records import RunRecord
from fieldfit.store.run_arrays import RunArrays
from fieldfit.store.variables import BANDS
from fieldfit_kernels.backend import Device


@dataclass(slots=True)
class FitTables:
    """The tables of one fit by role, and the diagnostics of its draws if it has any."""

    tables: dict[str, NDArray[np.float64]]
    diagnostics: ChainDiagnostics | None = None

    def add_diagnostics(self, record: RunRecord) -> None:
        """Give `record` its `r_hat` and `ess`, and mark it unconverged if the draws are."""
        if self.diagnostics:
            record.scalars |= {"r_hat": self.diagnostics.r_hat, "ess": self.diagnostics.ess}
            if self.diagnostics.message:
                record.mark_unconverged(self.diagnostics.message)


def tabulate_fits(
    arrays: RunArrays, fits: Sequence[AnyResult], draw_count: int, device: Device
) -> list[FitTables]:
    """Tabulate `fits` on the store's axes. One that cannot be sampled has bands of NaN."""
    indices_by_view = defaultdict[int, list[int]](list)
    on_lattice = {index: fit for index, fit in enumerate(fits) if isinstance(fit, FitResult)}
    for index, fit in on_lattice.items():
        indices_by_view[arrays.get_view(fit).view_index].append(index)
    results = {index: FitTables({}) for index in range(len(fits))}
    for indices in indices_by_view.values():
        members = [on_lattice[index] for index in indices]
        axes = arrays.get_axes(members[0])
        densities = tabulate_many([fit.distribution for fit in members], axes, device)
        for index, density in zip(indices, densities, strict=True):
            results[index] = FitTables({"density": density})
        if not draw_count:
            continue
        for member, summary in summarize_posteriors(members, draw_count, axes, device):
            result = results[indices[member]]
            if isinstance(summary, InputError):
                result.tables |= dict.fromkeys(BANDS, np.full_like(densities[member], np.nan))
                result.diagnostics = ChainDiagnostics(np.nan, np.nan, str(summary))
            else:
                result.tables |= summary.tables
                result.diagnostics = summary.diagnostics
    return [results[index] for index in range(len(fits))]
