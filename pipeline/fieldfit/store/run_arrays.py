"""The worker's side of writing: the fits and the tables of a batch of runs.

A batch writes one pack of fits, and one chunk for each large table. No other batch writes those
files, so no lock is needed. Small tables share chunks, and are returned for the driver to write.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

import numpy as np
from numpy.typing import NDArray

from fieldfit.atomic import replace_files
from fieldfit.distributions.grid import OutputGridAxis
from fieldfit.fitting.result import FitResult
from fieldfit.regression.result import AnyResult
from fieldfit.store.chunks import RunIndex
from fieldfit.store.coverage import measure_tables, tabulate_atoms
from fieldfit.store.metadata import read_token
from fieldfit.store.packs import write_pack
from fieldfit.store.records import StoredArrays
from fieldfit.store.regression_codec import encode_result
from fieldfit.store.schema import StoreSchema
from fieldfit.store.tables import TableArray, get_table_arrays


@dataclass(frozen=True, slots=True)
class TabulatedRun:
    """A run to keep."""

    index: RunIndex
    fit: AnyResult
    tables: Mapping[str, NDArray[np.float64]]
    """On the axes of `RunArrays.get_axes`, by role: `density`, and with draws the bands."""


@dataclass(frozen=True)
class ViewArrays:
    """The axes of one `View` by column, and its arrays by role."""

    view_index: int
    axes: dict[str, OutputGridAxis]
    arrays: dict[str, TableArray]


@dataclass(frozen=True)
class RunArrays:
    """Where the arrays of each run go. Unlike a schema, its size does not grow with the sweep."""

    path: Path
    token: str
    views: dict[tuple[tuple[str, ...], tuple[str, ...]], ViewArrays]
    """By x and y."""

    @classmethod
    def from_schema(cls, path: Path, schema: StoreSchema) -> Self:
        views = {}
        for view_index, view in enumerate(schema.views):
            axes = {schema.axes[dim].column: schema.axes[dim].to_grid_axis() for dim in view.dims}
            arrays = get_table_arrays(path, schema, view)
            views[view.x, view.y] = ViewArrays(view_index, axes, arrays)
        return cls(path, schema.token, views)

    def is_reachable(self) -> bool:
        """Whether this process finds the same store at `path` as the driver does."""
        return read_token(self.path) == self.token

    def get_axes(self, fit: AnyResult) -> dict[str, OutputGridAxis]:
        """Return the axes on which the store tabulates `fit`, by column."""
        return self.get_view(fit).axes

    def get_view(self, fit: AnyResult) -> ViewArrays:
        return self.views[fit.settings.x, fit.settings.y]

    def write_batch(self, runs: Sequence[TabulatedRun]) -> list[StoredArrays]:
        """Write the fits and tables of `runs` durably. Several threads may call this at once.

        Returns
        -------
        For each run, the value for `RunRecord.arrays`. The run is kept once that is recorded.
        """
        if not runs:
            return []
        results = self.write_tables(runs)
        pack_id, offsets = write_pack(self.path, (encode_result(run.fit) for run in runs))
        for result, offset in zip(results, offsets, strict=True):
            result.scalars.update(kept=True, pack=pack_id, pack_offset=offset)
        return results

    def write_tables(self, runs: Sequence[TabulatedRun]) -> list[StoredArrays]:
        """Write only the tables of `runs`, whose fits are stored already."""
        runs_by_view = defaultdict[int, list[TabulatedRun]](list)
        for run in runs:
            runs_by_view[self.get_view(run.fit).view_index].append(run)
        results: dict[RunIndex, StoredArrays] = {}
        for view_runs in runs_by_view.values():
            results |= _write_view_tables(self.get_view(view_runs[0].fit), view_runs)
        return [results[run.index] for run in runs]


def _write_view_tables(view: ViewArrays, runs: list[TabulatedRun]) -> dict[RunIndex, StoredArrays]:
    if not view.arrays:
        return {
            run.index: StoredArrays(view.view_index, {"atom_count": 0}, {}, None) for run in runs
        }
    axes, x_ndim = list(view.axes.values()), len(runs[0].fit.settings.x)
    fits = cast(list[FitResult], [run.fit for run in runs])  # only these have arrays
    atoms = [tabulate_atoms(fit.distribution, axes[:x_ndim]) for fit in fits]
    covered, unresolved = measure_tables([r.tables["density"] for r in runs], atoms, axes[x_ndim:])
    shared_roles = [role for role in runs[0].tables if view.arrays[role].is_shared]
    chunks = {}
    for role in runs[0].tables.keys() - shared_roles:
        chunks.update(view.arrays[role].prepare_chunks({r.index: r.tables[role] for r in runs}))
    replace_files(chunks)
    return {
        run.index: StoredArrays(
            view.view_index,
            {
                "covered_mass": covered_mass,
                # Cells narrower than an integer would show nothing more.
                "unresolved_mass": 0.0 if fit.is_discrete else unresolved_mass,
                "atom_count": len(atom_table.values) if atom_table else 0,
            },
            {role: run.tables[role] for role in shared_roles},
            atom_table,
        )
        for run, fit, atom_table, covered_mass, unresolved_mass in zip(
            runs, fits, atoms, covered, unresolved, strict=True
        )
    }
