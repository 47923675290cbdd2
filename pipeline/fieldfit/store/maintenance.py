"""Operations on a whole store: opening it to write, upgrading, retabulating and cleaning up.

Each of them can be interrupted at any moment. The store then reads as it did before, or as it
does afterwards, and running the workflow again completes the operation.
"""

import copy
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fieldfit.atomic import TEMPORARY_SUFFIX
from fieldfit.distributions.batch import tabulate_many
from fieldfit.distributions.grid import OutputGridAxis
from fieldfit.fitting.result import FitResult
from fieldfit.store.chunks import METADATA_FILE, PREFIXED_KEYS, RunIndex, list_indices
from fieldfit.store.locking import replace_directory_atomically
from fieldfit.store.migrations import STATE_ARRAY
from fieldfit.store.packs import PACK_SUFFIX, get_pack_path, read_document
from fieldfit.store.reader import Store
from fieldfit.store.records import IndexedRecord, RunRecord
from fieldfit.store.regression_codec import decode_result
from fieldfit.store.run_arrays import RunArrays, TabulatedRun
from fieldfit.store.scalar_table import ScalarTable
from fieldfit.store.schema import FORMAT_VERSION, StoreSchema
from fieldfit.store.tabulation import tabulate_fits
from fieldfit.store.variables import DRAW_SCALARS, GRID_SCALARS
from fieldfit.store.writer import StoreWriter
from fieldfit_kernels.backend import resolve_device

TASK_CELLS, MAX_TASK_RUNS = 2**21, 512
"""A task holds tables of this many cells (16 MB), and takes up to about a second."""


@dataclass(frozen=True)
class RetabulationTask:
    """Tabulates stored fits on the axes of `arrays`. It can be pickled, and needs no data."""

    arrays: RunArrays
    locations: dict[RunIndex, tuple[Path, int]]
    """Each run's pack file and offset."""
    draw_count: int
    device: str = "cpu"
    updates_status: bool = False
    """Whether the draws are new, so that the records have their diagnostics and the status."""

    def __call__(self) -> list[IndexedRecord]:
        fits = [decode_result(read_document(*location)) for location in self.locations.values()]
        results = tabulate_fits(self.arrays, fits, self.draw_count, resolve_device(self.device))
        runs = [
            TabulatedRun(index, fit, result.tables)
            for index, fit, result in zip(self.locations, fits, results, strict=True)
        ]
        records = []
        for run, result, arrays in zip(runs, results, self.arrays.write_tables(runs), strict=True):
            record = RunRecord({}, arrays=arrays)
            if self.updates_status:
                record.scalars = {"status": "done", "message": ""}
                if not run.fit.report.converged:
                    record.mark_unconverged(run.fit.report.message)
                result.add_diagnostics(record)
            records.append((run.index, record))
        return records


type TaskRunner = Callable[[Sequence[RetabulationTask]], Iterable[list[IndexedRecord]]]
"""Calls each task, anywhere, and yields the results in any order. It raises if a task does."""


def run_in_process(tasks: Sequence[RetabulationTask]) -> Iterable[list[IndexedRecord]]:
    return (task() for task in tasks)


def open_writer(
    path: Path, scalar_table: ScalarTable, attributes: Mapping[str, Any]
) -> StoreWriter:
    """Create the store at `path`, or upgrade, repair and extend the one that is there.

    Parameters
    ----------
    path
        The store, whose lock this process holds.
    scalar_table
        If it was not loaded from a store, a new store replaces any at `path`.
    attributes
        `workflow` and `fingerprints`.
    """
    if scalar_table.store is None:
        with replace_directory_atomically(path) as new_path:
            StoreWriter(new_path, scalar_table, attributes).flush()
    writer = StoreWriter(path, scalar_table, attributes)
    if (store := scalar_table.store) is not None:
        writer.reset_invalid_runs()
        writer.mark_new(scalar_table.scalars.keys() - store.schema.scalars.keys())
        if store.workflow.get("draws", 0) != attributes["workflow"].get("draws", 0):
            for key in DRAW_SCALARS:  # see `ScalarTable.find_runs_without_draws`
                scalar_table.scalars[key].fill(np.nan)
            writer.mark_new(DRAW_SCALARS)
        if store.format_version < FORMAT_VERSION:
            _repack_fits(writer, store)
        _retabulate(writer, scalar_table.untabulated, run_in_process)
        writer.flush()
        remove_unused_files(path)
    return writer


def replace_axes(
    writer: StoreWriter, axes: Mapping[str, OutputGridAxis], run_tasks: TaskRunner = run_in_process
) -> None:
    """Tabulate every kept run on `axes`, given by dimension name, and then publish them.

    No batch may be in flight, and `writer.arrays` must be read again afterwards.
    """
    writer.flush()
    remove_unused_files(writer.path)
    old_table, new_table = writer.scalar_table, copy.copy(writer.scalar_table)
    new_table.schema = writer.schema.model_copy(deep=True)
    new_table.schema.replace_axes(axes)
    new_table.scalars = old_table.scalars | {k: old_table.scalars[k].copy() for k in GRID_SCALARS}
    new_writer = StoreWriter(writer.path, new_table, writer.attributes)
    new_writer.mark_new(GRID_SCALARS)
    _retabulate(new_writer, list_indices(new_table.scalars["kept"]), run_tasks)
    new_writer.flush()
    writer.schema.replace_axes(axes)
    old_table.scalars.update(new_table.scalars)
    remove_unused_files(writer.path)


def remove_unused_files(path: Path) -> None:
    """Remove the files to which the published store does not refer. No batch may be in flight.

    Those are temporary files, the packs of runs that were discarded or never recorded, the chunks
    of another revision of the axes, and the fits of format 1.
    """
    store = Store(path)
    schema = store.schema
    pack_ids = set(store.read_scalar("pack")[store.read_scalar("kept")].tolist())
    used_packs = {get_pack_path(path, pack_id).name for pack_id in pack_ids}
    grid_arrays = [*schema.axes, *schema.axis_bounds.values()]
    grid_arrays += [schema.scalars[key].path for key in GRID_SCALARS]
    grid_arrays += [name for view in schema.views for name in view.array_names]
    grid_directories = {path / name for name in grid_arrays}
    shutil.rmtree(path / STATE_ARRAY, ignore_errors=True)
    for directory_name, _, file_names in os.walk(path):
        directory = Path(directory_name)
        depends_on_grid = directory in grid_directories
        for name in file_names:
            if (
                name.endswith(TEMPORARY_SUFFIX)
                or (name.endswith(PACK_SUFFIX) and name not in used_packs)
                or (depends_on_grid and _is_other_revision(name, schema))
            ):
                (directory / name).unlink(missing_ok=True)


def _is_other_revision(file_name: str, schema: StoreSchema) -> bool:
    is_prefixed = file_name.startswith("c.")
    return file_name != METADATA_FILE and is_prefixed != (schema.grid_keys == PREFIXED_KEYS)


def create_retabulation_task(writer: StoreWriter, indices: Iterable[RunIndex]) -> RetabulationTask:
    """Return the task that tabulates these kept runs on the current axes of `writer`."""
    scalars = writer.scalar_table.scalars

    def locate_fit(index: RunIndex) -> tuple[Path, int]:
        pack_path = get_pack_path(writer.path, int(scalars["pack"][index]))
        return pack_path, int(scalars["pack_offset"][index])

    draw_count = writer.attributes["workflow"]["draws"] if writer.schema.has_draws else 0
    return RetabulationTask(writer.arrays, {i: locate_fit(i) for i in indices}, draw_count)


def _retabulate(writer: StoreWriter, indices: list[RunIndex], run_tasks: TaskRunner) -> None:
    tasks = [create_retabulation_task(writer, each) for each in _split_runs(indices, writer.schema)]
    for records in run_tasks(tasks):
        writer.record_batch(records)
        writer.write_queued_tables()


def _repack_fits(writer: StoreWriter, store: Store) -> None:
    """Write the fits of an older format into packs. The tables keep their values."""
    arrays, untabulated = writer.arrays, set(writer.scalar_table.untabulated)

    def read_run(index: RunIndex) -> TabulatedRun:
        fit = store.read_fit(index)
        assert isinstance(fit, FitResult)  # the only kind in format 1
        view = arrays.get_view(fit)
        if index in untabulated:
            (table,) = tabulate_many([fit.distribution], view.axes)
        else:
            table = view.arrays["density"].read_table(index)
        return TabulatedRun(index, fit, {"density": table})

    indices = list_indices(writer.scalar_table.scalars["kept"])
    for batch in _split_runs(indices, writer.schema):
        results = zip(batch, arrays.write_batch(list(map(read_run, batch))), strict=True)
        writer.record_batch([(index, RunRecord({}, arrays=result)) for index, result in results])


def _split_runs(indices: list[RunIndex], schema: StoreSchema) -> list[list[RunIndex]]:
    cell_count = max((schema.count_cells(view.dims) for view in schema.views), default=1)
    size = 1 if schema.has_draws else max(1, min(MAX_TASK_RUNS, TASK_CELLS // cell_count))
    return [indices[start : start + size] for start in range(0, len(indices), size)]
