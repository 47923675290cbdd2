"""What a worker reports of each run, for the driver to record."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fieldfit.fitting.evidence import get_log_evidence
from fieldfit.fitting.result import FitResult
from fieldfit.regression.result import AnyResult
from fieldfit.store.chunks import RunIndex
from fieldfit.store.coverage import AtomTable


@dataclass(slots=True)
class StoredArrays:
    """The result of writing a kept run's arrays, with the small ones that are still to write."""

    view_index: int
    scalars: dict[str, Any]
    shared_tables: dict[str, NDArray[np.float64]]
    """By role: the tables whose chunks hold other runs too."""
    atoms: AtomTable | None


@dataclass(slots=True)
class RunRecord:
    """Values of one run. Scalars that are left out keep the value that they have in the store."""

    scalars: dict[str, Any]
    """By the keys of `StoreSchema.scalars`."""
    chosen: Mapping[str, Any] = field(default_factory=dict)
    """The settings that the fit chose, by dotted names. A new one gets a new variable."""
    arrays: StoredArrays | None = None
    """What `RunArrays.write_batch` returned for this run."""

    @classmethod
    def from_fit(cls, fit: AnyResult) -> Self:
        scalars = {
            "status": "done" if fit.report.converged else "unconverged",
            "message": fit.report.message,
            "energy": fit.report.energy,
            "log_evidence": get_log_evidence(fit)
            if isinstance(fit, FitResult)
            else fit.log_evidence,
            "rows": fit.row_count,
            "effective_rows": fit.effective_row_count,
            "steps": fit.report.step_count,
            "device": fit.report.device,
        }
        return cls(scalars, fit.hyperparameters)

    @classmethod
    def from_failure(cls, reason: str) -> Self:
        return cls({"status": "failed", "message": reason, "kept": False})

    def mark_unconverged(self, reason: str) -> None:
        """Change the status `done` to `unconverged`. An earlier reason stays."""
        if self.scalars["status"] == "done":
            self.scalars |= {"status": "unconverged", "message": reason}

    def select_scalars(self, keys: Iterable[str]) -> "RunRecord":
        """Return a record of `arrays` and of the scalars with these `keys` alone."""
        scalars = {key: self.scalars[key] for key in keys if key in self.scalars}
        return RunRecord(scalars, arrays=self.arrays)


type IndexedRecord = tuple[RunIndex, RunRecord]
