"""What a worker does: it fits a batch of runs with their folds, scores them, and stores them."""

import json
import socket
import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from math import ceil
from typing import Any, NamedTuple, Self

import numpy as np

from fieldfit.config.settings import Settings, parse_settings
from fieldfit.errors import InputError
from fieldfit.fitting.dataset import DatasetCache
from fieldfit.fitting.exposure import apply_exposure
from fieldfit.fitting.members import group_indices
from fieldfit.fitting.recorded_scores import Recording
from fieldfit.fitting.result import FitResult
from fieldfit.observations import ChunkFactory
from fieldfit.regression.fit import fit_jobs, score_fits
from fieldfit.regression.result import AnyResult
from fieldfit.store.maintenance import RetabulationTask
from fieldfit.store.records import IndexedRecord, RunRecord
from fieldfit.store.run_arrays import RunArrays, TabulatedRun
from fieldfit.store.schema import RunIndex
from fieldfit.store.tabulation import tabulate_fits
from fieldfit.sweep.datasets import Dataset, load_datasets
from fieldfit.sweep.folds import Fold, FoldColumns, Folds, find_fold_columns
from fieldfit.sweep.interrupts import (
    RESUME_HINT,
    FileNotVisibleError,
    SweepAbortedError,
    abort_on_write_error,
    describe_error,
)
from fieldfit_kernels.backend import (
    Device,
    DeviceError,
    convert_memory_errors,
    find_gpu_context_error,
    resolve_device,
)

SUBTASK_COUNT = 8  # into which a batch is split when it crashes its workers
MAX_WRITER_THREADS = 4  # of a GPU worker; a CPU worker has only its one core
MIN_WRITER_THREAD_CELLS = 2**20  # below this, encoding holds the GIL for most of the time
FOLD_MESSAGE_PREFIX = "In fold "

_gpu_lock = threading.Lock()  # one task computes while the worker's others read or write
_thread_state = threading.local()


class Run(NamedTuple):
    """One dataset with one combination of settings. Runs share their `settings` objects."""

    run_index: RunIndex
    dataset: Dataset
    settings: dict[str, Any]
    comparison: str


@dataclass
class _DatasetRows:
    """The rows of a dataset and its folds. Each `DatasetCache` keeps what its fits prepare."""

    whole: DatasetCache
    training: list[DatasetCache] = field(default_factory=list)
    held_out: list[ChunkFactory] = field(default_factory=list)


class _Job(NamedTuple):
    run: Run
    rows: _DatasetRows
    settings: Settings


class _FittedRun(NamedTuple):
    job: _Job
    fit: AnyResult
    fold_fits: list[AnyResult]
    record: RunRecord
    recording: Recording | None


def clear_caches() -> None:
    """Release the rows and counts that this thread keeps for its next task."""
    _thread_state.rows = {}


@dataclass(frozen=True)
class BatchTask:
    """The task of fitting `runs`. It writes their arrays if `keeps`, and returns their records."""

    runs: Sequence[Run]
    arrays: RunArrays
    device: str
    folds: Folds | None
    keeps: bool
    draw_count: int
    periods: Mapping[str, tuple[float, float]]
    scores_recorded_values: bool = False
    """Whether the runs differ in what a value stands for; see `fitting.recorded_scores`."""

    def __call__(self) -> list[IndexedRecord]:
        if self.keeps:
            self._check_store()
        return self._run_with_bisection(resolve_device(self.device))

    def split(self, count: int = SUBTASK_COUNT) -> list[Self]:
        if len(self.runs) == 1:
            return []
        size = ceil(len(self.runs) / count)
        starts = range(0, len(self.runs), size)
        return [replace(self, runs=self.runs[start : start + size]) for start in starts]

    def create_failure(self, reason: str) -> list[IndexedRecord]:
        return [(run.run_index, RunRecord.from_failure(reason)) for run in self.runs]

    def _run_with_bisection(self, device: Device) -> list[IndexedRecord]:
        """Halve a batch that raises, until it fits in memory or the failing run is isolated."""
        try:
            with convert_memory_errors():
                return self._run(device)
        except SweepAbortedError, FileNotVisibleError, DeviceError:
            raise
        except Exception as error:
            if find_gpu_context_error():  # every half would fail; the executor restarts the worker
                raise
            reason = describe_error(error)
        # Outside the handler, the traceback no longer references the batch's arrays.
        clear_caches()
        if not (halves := self.split(2)):
            return self.create_failure(reason)
        return [record for half in halves for record in half._run_with_bisection(device)]

    def _run(self, device: Device) -> list[IndexedRecord]:
        started_at = time.perf_counter()
        jobs, errors = self._create_jobs()
        requested_at = time.perf_counter()
        with _gpu_lock if device == "gpu" else nullcontext():
            started_at += time.perf_counter() - requested_at  # waiting is not the runs' time
            fitted = _fit_jobs(jobs, device, errors, self.scores_recorded_values)
            if self.folds:
                _score_folds(fitted, device)
            tabulated = self._tabulate(fitted, device) if self.keeps else []
        records = {each.job.run.run_index: each.record for each in fitted}
        self._write_arrays(tabulated, records, device)
        seconds = (time.perf_counter() - started_at) / len(self.runs)
        for record in records.values():
            record.scalars["seconds"] = seconds
        records |= {index: RunRecord.from_failure(reason) for index, reason in errors.items()}
        return list(records.items())

    def _create_jobs(self) -> tuple[list[_Job], dict[RunIndex, str]]:
        """Parse the settings and read the rows. Also return the errors of invalid settings."""
        parsed, errors = dict[int, Settings](), dict[RunIndex, str]()
        for run in self.runs:
            try:
                if id(run.settings) not in parsed:
                    settings = parse_settings(run.settings)
                    parsed[id(run.settings)] = settings.add_periods(self.periods)
            except InputError as error:
                errors[run.run_index] = str(error)
        runs = [(run, parsed[id(run.settings)]) for run in self.runs if run.run_index not in errors]
        all_rows = self._load_rows([(run.dataset, settings) for run, settings in runs])
        pairs = zip(runs, all_rows, strict=True)
        return [_Job(run, rows, settings) for (run, settings), rows in pairs], errors

    def _load_rows(self, requests: list[tuple[Dataset, Settings]]) -> list[_DatasetRows]:
        """Return the rows for each dataset and settings. The last stay for the next task."""
        keys = [(dataset, self._get_split_key(settings)) for dataset, settings in requests]
        previous = getattr(_thread_state, "rows", {})
        loaded = {key: rows for key, rows in previous.items() if key in keys[:1]}
        del previous
        clear_caches()
        pairs = zip(keys, requests, strict=True)
        missing = list({key: each for key, (_, each) in pairs if key not in loaded}.items())
        sources = load_datasets([dataset for (dataset, _), _ in missing])
        for group in group_indices(split_key for (_, split_key), _ in missing).values():
            indices, columns = group.tolist(), [FoldColumns()] * len(group)
            if self.folds:
                columns = find_fold_columns([sources[i] for i in indices], missing[indices[0]][1])
            for index, each in zip(indices, columns, strict=True):
                key = missing[index][0]
                loaded[key] = self._split_rows(key[0], each, sources[index])
        _thread_state.rows = {key: loaded[key] for key in keys[-1:]}
        return [loaded[key] for key in keys]

    def _get_split_key(self, settings: Settings) -> Hashable:
        """Return what runs on one dataset must have in common to share its rows and folds."""
        columns = (settings.counts, settings.exposure, settings.axes) if self.folds else None
        return columns, self.folds, self.device

    def _split_rows(
        self, dataset: Dataset, columns: FoldColumns, get_chunks: ChunkFactory
    ) -> _DatasetRows:
        rows = _DatasetRows(DatasetCache(get_chunks, warns=False))  # the driver has warned
        if self.folds:
            for index in range(self.folds.count or len(dataset.fold_codes)):
                fold = Fold(self.folds, index, dataset.row_count, dataset.fold_codes, columns)
                training = partial(fold.iter_chunks, get_chunks, is_held_out=False)
                rows.training.append(DatasetCache(training, warns=False))
                rows.held_out.append(partial(fold.iter_chunks, get_chunks, is_held_out=True))
        return rows

    def _tabulate(self, fitted: list[_FittedRun], device: Device) -> list[TabulatedRun]:
        results = tabulate_fits(self.arrays, [each.fit for each in fitted], self.draw_count, device)
        runs = []
        for each, result in zip(fitted, results, strict=True):
            result.add_diagnostics(each.record)
            runs.append(TabulatedRun(each.job.run.run_index, each.fit, result.tables))
        return runs

    def _write_arrays(
        self, runs: list[TabulatedRun], records: dict[RunIndex, RunRecord], device: Device
    ) -> None:
        if not runs:
            return
        self._check_store()  # a worker can outlive its driver, and the store can be replaced
        cell_count = len(runs) * sum(table.size for table in runs[0].tables.values())
        max_thread_count = MAX_WRITER_THREADS if device == "gpu" else 1
        thread_count = max(1, min(max_thread_count, cell_count // MIN_WRITER_THREAD_CELLS))
        slices = [runs[start::thread_count] for start in range(thread_count)]
        with abort_on_write_error(self.arrays.path), ThreadPoolExecutor(thread_count) as pool:
            results = (pool.map if thread_count > 1 else map)(self.arrays.write_batch, slices)
            for slice_runs, slice_arrays in zip(slices, results, strict=True):
                for run, arrays in zip(slice_runs, slice_arrays, strict=True):
                    records[run.index].arrays = arrays

    def _check_store(self) -> None:
        if not self.arrays.is_reachable():
            raise SweepAbortedError(
                f"The worker on {socket.gethostname()} cannot see the store {self.arrays.path}. "
                f"Put it on a file system that all machines mount at one path. {RESUME_HINT}"
            )


@dataclass(frozen=True)
class StoredFitTask:
    """Adapts a `RetabulationTask` to the executor. It has no failure that a run could record."""

    task: RetabulationTask

    def __call__(self) -> list[IndexedRecord]:
        is_on_gpu = resolve_device(self.task.device) == "gpu"
        with _gpu_lock if is_on_gpu else nullcontext(), abort_on_write_error(self.task.arrays.path):
            return self.task()

    def split(self) -> list[Self]:
        return []

    def create_failure(self, reason: str) -> list[IndexedRecord]:
        raise SweepAbortedError(f"Stored fits could not be tabulated. {reason} {RESUME_HINT}")


def _fit_jobs(
    jobs: list[_Job], device: Device, errors: dict[RunIndex, str], scores_recorded_values: bool
) -> list[_FittedRun]:
    """Fit `jobs` and their folds as one batch. Add those that fail to `errors`."""
    pairs = [(job.rows.whole, job.settings) for job in jobs]
    pairs += [(training, job.settings) for job in jobs for training in job.rows.training]
    results = fit_jobs(pairs, device, evidence=[index < len(jobs) for index in range(len(pairs))])
    fold_results, fitted = iter(results[len(jobs) :]), []
    for job, fit in zip(jobs, results, strict=False):
        own_results = list(islice(fold_results, len(job.rows.training)))
        fold_errors = [result for result in own_results if isinstance(result, InputError)]
        if isinstance(fit, InputError):
            errors[job.run.run_index] = str(fit)
        elif fold_errors:
            errors[job.run.run_index] = f"In a fold: {fold_errors[0]}"
        else:
            recording = None
            if scores_recorded_values:
                recording = Recording.detect(job.rows.whole, job.settings, device)
            if recording and isinstance(fit, FitResult):
                fit = recording.correct_evidence(fit, job.rows.whole.source)
            record = RunRecord.from_fit(fit)
            record.scalars.update(comparison=job.run.comparison, kept=False)
            fold_fits = [_to_recorded(f) for f in own_results if not isinstance(f, InputError)]
            fitted.append(_FittedRun(job, fit, fold_fits, record, recording))
    return fitted


def _to_recorded(fit: AnyResult) -> AnyResult:
    if not isinstance(fit, FitResult):
        return fit
    recorded = apply_exposure(fit.distribution, fit)
    return fit if recorded is fit.distribution else replace(fit, distribution=recorded)


def _score_folds(fitted: list[_FittedRun], device: Device) -> None:
    """Add the cross-validation scores to the records of `fitted`."""
    pairs = [
        pair
        for each in fitted
        if not each.recording
        for pair in zip(each.fold_fits, each.job.rows.held_out, strict=True)
    ]
    sums, weights = score_fits(pairs, device)
    scores = zip(sums.tolist(), weights.tolist(), strict=True)
    for job, _, fold_fits, record, recording in fitted:
        if recording:
            own = [
                recording.score_held_out(fit, source)
                for fit, source in zip(fold_fits, job.rows.held_out, strict=True)
                if isinstance(fit, FitResult)  # a regression's recording cannot be swept
            ]
        else:
            own = list(islice(scores, len(fold_fits)))
        own = [(total, weight) for total, weight in own if weight > 0]
        total_weight = sum(weight for _, weight in own)
        mean = sum(total for total, _ in own) / total_weight if own else np.nan
        record.scalars["cv_log_likelihood"] = mean
        record.scalars["fold_scores"] = json.dumps([[total / w, w] for total, w in own])
        for number, fit in enumerate(fold_fits, 1):
            if not fit.report.converged:
                record.mark_unconverged(f"{FOLD_MESSAGE_PREFIX}{number}: {fit.report.message}")
