"""The driver: it cuts a plan's runs into batches, submits them, and records their results."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np
from numpy.typing import NDArray

from fieldfit.analysis import rank
from fieldfit.fitting.recorded_scores import RECORDING_SETTINGS
from fieldfit.store.maintenance import RetabulationTask, create_retabulation_task
from fieldfit.store.reader import build_run_table, describe_run
from fieldfit.store.records import IndexedRecord, RunRecord
from fieldfit.store.refinement import extend_axes, refine_axes
from fieldfit.store.schema import RunIndex
from fieldfit.store.writer import StoreWriter
from fieldfit.sweep.cluster.executor import Task
from fieldfit.sweep.cost import RunCost, Work
from fieldfit.sweep.interrupts import abort_on_write_error
from fieldfit.sweep.placement import Placement
from fieldfit.sweep.plan import SweepPlan
from fieldfit.sweep.tasks import FOLD_MESSAGE_PREFIX, BatchTask, Run, StoredFitTask

MIN_FLUSH_SECONDS = 0.5
MAX_FLUSH_FRACTION = 0.1  # of the driver's time, which matters on a slow file system
MIN_MEASURED_SECONDS = 1.0  # before the measured rate replaces the cost model's
REFIT_SCALARS = ("status", "message", "kept", "r_hat", "ess")  # a best run keeps its scores


class Driver:
    """Executes a plan. A run is reported as done only after the store has it on disk."""

    def __init__(
        self, plan: SweepPlan, writer: StoreWriter, placement: Placement, cost: RunCost
    ) -> None:
        self.plan, self.writer, self.placement, self.cost = plan, writer, placement, cost
        self.executor, self.progress = placement.executor, placement.executor.progress
        self._unflushed_counts = Counter[str]()
        self._next_flush_at = 0.0

    def execute_plan(self) -> None:
        plan, keep = self.plan, self.plan.workflow.options.keep
        keeps_all = keep == "all" or (keep == "best" and not plan.schema.sweep)
        with abort_on_write_error(self.writer.path):
            self._reset_obsolete_runs()
            extend_axes(self.writer, plan.requested_axes, self._run_retabulation)
        counts = Counter(plan.get_statuses().tolist())
        finished_counts = Counter({status: counts[status] for status in ("done", "unconverged")})
        self.progress.start_stage("Runs", len(plan.run_numbers), finished_counts)
        self._execute_runs(plan.find_unfinished_runs(), keeps_all, is_refit=False)
        self._draw_from_stored_fits()
        if keep == "best" and not keeps_all:
            self._store_best_runs()
        self.progress.finish_stage()
        with abort_on_write_error(self.writer.path):
            refine_axes(self.writer, self._run_retabulation)

    def _reset_obsolete_runs(self) -> None:
        schema, names = self.plan.schema, set(self.plan.obsolete_datasets)
        is_obsolete = np.repeat([n in names for n in schema.datasets], prod(schema.shape[1:]))
        is_failed = self.plan.scalar_table.scalars["status"].ravel() == "failed"
        record = RunRecord({"status": "pending", "message": ""})
        indices = map(schema.get_run_index, np.flatnonzero(is_obsolete & is_failed).tolist())
        self.writer.record_batch([(index, record) for index in indices])

    def _draw_from_stored_fits(self) -> None:
        """Add draws to the runs that were stored without them. It needs no data and no fit."""
        if not len(run_numbers := self.plan.scalar_table.find_runs_without_draws()):
            return
        cost = replace(self.cost, fit_count=0)
        work = cost.estimate_work(len(run_numbers))
        self.progress.start_stage("Draws", len(run_numbers), Counter())
        self.placement.place_work(work)
        ends = cost.find_batch_ends(
            self.plan.get_dataset_indices(run_numbers),
            self.plan.get_row_counts(),
            self.placement.device,
        )

        def create_task(numbers: NDArray[np.intp]) -> StoredFitTask:
            indices = map(self.plan.schema.get_run_index, numbers.tolist())
            task = create_retabulation_task(self.writer, indices)
            return StoredFitTask(
                replace(task, device=self.placement.task_device, updates_status=True)
            )

        def keep_fold_status(index: RunIndex, record: RunRecord) -> RunRecord:
            message = self.plan.scalar_table.scalars["message"][index]
            if message.startswith(FOLD_MESSAGE_PREFIX):
                record.scalars.update(status="unconverged", message=message)
            return record

        self._execute_tasks(
            map(create_task, np.split(run_numbers, ends[:-1])), work, keep_fold_status
        )

    def _store_best_runs(self) -> None:
        """Fit the best runs again to store them. If one is then unconverged, the next is best."""
        schema, scalars = self.plan.schema, self.plan.scalar_table.scalars
        readable = [name for name, entry in self.plan.entries.items() if entry.dataset]
        attempted = set[int]()
        while True:
            runs = build_run_table(schema, scalars)
            best = rank.select_best_runs(runs)
            missing = best[~best["kept"] & best["dataset"].isin(readable)]
            if not (numbers := sorted(set(missing.index) - attempted)):
                break
            attempted.update(numbers)
            self.progress.start_stage("Best runs", len(numbers), Counter())
            self._execute_runs(np.array(numbers), keeps=True, is_refit=True)
        outranked = runs[runs["kept"] & (runs["status"] == "done")].index.difference(best.index)
        with abort_on_write_error(self.writer.path):
            self.writer.discard(map(schema.get_run_index, outranked))

    def _execute_runs(self, run_numbers: NDArray[np.intp], keeps: bool, is_refit: bool) -> None:
        """Fit and record these runs. A refit has no folds, and records only `REFIT_SCALARS`."""
        workflow, cost = self.plan.workflow, self.cost
        cost = replace(
            cost,
            fit_count=1 if is_refit else cost.fit_count,
            draw_count=cost.draw_count if keeps else 0,
        )
        work = estimate_work(self.plan, cost, run_numbers)
        if len(run_numbers):
            self.placement.place_work(work)
        template = BatchTask(
            runs=[],
            arrays=self.writer.arrays,
            device=self.placement.task_device,
            folds=None if is_refit else workflow.folds,
            keeps=keeps,
            draw_count=workflow.options.draws,
            periods=workflow.periods,
            scores_recorded_values=any(map(workflow.is_swept, RECORDING_SETTINGS)),
        )
        tasks = self._iter_tasks(run_numbers, template, cost)
        self._execute_tasks(
            tasks, work, lambda _, r: r.select_scalars(REFIT_SCALARS) if is_refit else r
        )

    def _execute_tasks(
        self,
        tasks: Iterable[Task[list[IndexedRecord]]],
        work: Work,
        convert_record: Callable[[RunIndex, RunRecord], RunRecord],
    ) -> None:
        """Record the results of `tasks`, which amount to `work`, and flush them periodically."""
        started_at = time.monotonic()
        try:
            for records in self.executor.iter_results(tasks):
                self._record_runs([(i, convert_record(i, record)) for i, record in records or ()])
                if (now := time.monotonic()) >= self._next_flush_at:
                    self._flush()
                    if now - started_at > MIN_MEASURED_SECONDS:
                        self._place_remaining_work(work)
        finally:
            self._flush()

    def _iter_tasks(
        self, run_numbers: NDArray[np.intp], template: BatchTask, cost: RunCost
    ) -> Iterator[BatchTask]:
        """Yield the batches. The remaining runs are cut again if the device changes."""
        row_counts = self.plan.get_row_counts()
        while len(run_numbers):
            device, start = self.placement.device, 0
            dataset_indices = self.plan.get_dataset_indices(run_numbers)
            for end in cost.find_batch_ends(dataset_indices, row_counts, device):
                if self.placement.device != device:
                    break
                items, start = list(self.plan.iter_runs(run_numbers[start:end])), end
                failures = [item for item in items if not isinstance(item, Run)]
                self._record_runs([(index, RunRecord.from_failure(e)) for index, e in failures])
                if runs := [item for item in items if isinstance(item, Run)]:
                    yield replace(template, runs=runs, device=self.placement.task_device)
            run_numbers = run_numbers[start:]

    def _place_remaining_work(self, work: Work) -> None:
        """Move to workers if the runs in this process are slower than the cost model predicts."""
        if seconds := self.progress.estimate_remaining_seconds():
            remaining_count = self.progress.total - self.progress.counts.total()
            remaining = replace(work, task_count=remaining_count)
            self.placement.place_work(remaining.scale(seconds / work.seconds["cpu"]))

    def _record_runs(self, records: list[IndexedRecord]) -> None:
        with abort_on_write_error(self.writer.path):
            self.writer.record_batch(records)
        for index, record in records:
            status = record.scalars["status"]
            self._unflushed_counts[status] += 1
            if status != "done":
                run = describe_run(self.plan.schema, index)
                self.progress.report_failure(run, status, record.scalars["message"])

    def _flush(self) -> None:
        started_at = time.monotonic()
        with abort_on_write_error(self.writer.path):
            self.writer.flush()
        self.progress.advance(self._unflushed_counts)
        self._unflushed_counts = Counter()
        seconds = time.monotonic() - started_at
        self._next_flush_at = started_at + max(MIN_FLUSH_SECONDS, seconds / MAX_FLUSH_FRACTION)

    def _run_retabulation(self, tasks: Sequence[RetabulationTask]) -> Iterator[list[IndexedRecord]]:
        results = self.executor.iter_results(map(StoredFitTask, tasks))
        return (records for records in results if records is not None)


def estimate_work(plan: SweepPlan, cost: RunCost, run_numbers: NDArray[np.intp]) -> Work:
    """Return the work of these runs of `plan`."""
    row_counts = plan.get_row_counts()[np.unique(plan.get_dataset_indices(run_numbers))]
    return cost.estimate_work(len(run_numbers), int(row_counts.sum()))
