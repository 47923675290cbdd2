"""The text of `--dry-run`: a plan's runs, workers, time, memory and disk space."""

import time
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fieldfit.observations import MAX_CACHED_ROWS
from fieldfit.store.run_arrays import RunArrays
from fieldfit.sweep.cost import RunCost, Work
from fieldfit.sweep.driver import estimate_work
from fieldfit.sweep.placement import Placement
from fieldfit.sweep.plan import SweepPlan
from fieldfit.sweep.row_file import RowRange
from fieldfit.sweep.tasks import BatchTask, Run, clear_caches

VALUE_BYTES = 8
FIT_ARRAY_COUNT = 4  # of a lattice's size, in a stored fit
ROW_COPY_COUNT = 4  # validated, sorted and transformed copies of the rows of each fit
SCALAR_BYTES_PER_RUN, METADATA_BYTES = 100, 50_000
SAMPLE_SECONDS = 0.5  # of fits that calibrate the cost model on this machine and these data
MAX_SAMPLE_RUN_SECONDS = 2.0  # a longer run is not sampled


def describe_plan(plan: SweepPlan, cost: RunCost, placement: Placement) -> str:
    """Return one line for each resource, and one for each dataset that will fail."""
    work = _estimate_remaining_work(plan, cost)
    cluster, device = placement.cluster, placement.select_device(work)
    seconds = placement.estimate_seconds(work, device)
    entries, row_counts = plan.entries.values(), plan.get_row_counts()
    column_count = len(next(iter(entries)).source.columns)
    held_row_count = _count_held_rows(row_counts, cost.fit_count)
    worker_bytes = cost.worker_bytes + VALUE_BYTES * column_count * held_row_count
    if cluster.kind == "local":
        worker_count = cluster.count_local_workers(device, worker_bytes)
        workers = f"{worker_count} on this machine's {device.upper()}s"
    else:
        workers = f"{cluster.kind}, {cluster.workers or 'any number'}, device {cluster.device}"
    locations = (entry.dataset.location for entry in entries if entry.dataset)
    copy_bytes = sum(r.row_count * r.dtype.itemsize for r in locations if isinstance(r, RowRange))
    unfinished_count = len(plan.find_unfinished_runs())
    store_bytes = _estimate_store_bytes(plan, cost)
    is_unknown_size = cluster.kind != "local" and not cluster.workers
    lines = {
        "Datasets": f"{len(entries):,}, with {row_counts.sum():,} rows",
        "Runs": f"{len(plan.run_numbers):,}, of which {unfinished_count:,} are still to make",
        "Workers": workers,
        "Time": f"about {_format_seconds(seconds)}{' on one worker' if is_unknown_size else ''}",
        "Memory": f"about {_format_bytes(worker_bytes)} for each worker",
        "Store": f"{plan.workflow.output}, about {_format_bytes(store_bytes)}",
        "Scratch": f"{_format_bytes(copy_bytes)} beside the store, while the sweep runs",
    }
    errors = {(n, r.error) for n, e in plan.entries.items() for r in e.results.values() if r.error}
    return "\n".join(
        [f"{title + ':':<10}{text}" for title, text in lines.items()]
        + [f"{name} will fail: {error}" for name, error in sorted(errors)]
    )


def _estimate_remaining_work(plan: SweepPlan, cost: RunCost) -> Work:
    """Return the work of the unfinished runs, and of the draws that stored runs lack."""
    run_numbers, options = plan.find_unfinished_runs(), plan.workflow.options
    fit_cost = replace(cost, draw_count=0)
    fits = estimate_work(plan, fit_cost, run_numbers)
    fits.seconds["cpu"] *= _measure_slowdown(plan, fit_cost, run_numbers)
    dataset_count = len(np.unique(plan.get_dataset_indices(run_numbers)))
    drawn_count = {"all": len(run_numbers), "best": dataset_count, "none": 0}[options.keep]
    if plan.store and plan.store.workflow["draws"] < options.draws:
        drawn_count += int(plan.scalar_table.scalars["kept"].sum())
    else:
        drawn_count += len(plan.scalar_table.find_runs_without_draws())
    draws = replace(cost, fit_count=0).estimate_work(drawn_count)
    seconds = {device: own + draws.seconds[device] for device, own in fits.seconds.items()}
    return Work(seconds, max(len(run_numbers), drawn_count))


def _measure_slowdown(plan: SweepPlan, cost: RunCost, run_numbers: NDArray[np.intp]) -> float:
    """Fit a random sample of the runs, and return its CPU time over the cost model's estimate."""
    total_seconds = estimate_work(plan, cost, run_numbers).seconds["cpu"]
    if not SAMPLE_SECONDS < total_seconds <= MAX_SAMPLE_RUN_SECONDS * len(run_numbers):
        return 1.0
    size = max(1, round(len(run_numbers) * SAMPLE_SECONDS / total_seconds))
    sample = np.sort(np.random.default_rng(0).choice(run_numbers, size, replace=False))
    expected_seconds = estimate_work(plan, cost, sample).seconds["cpu"]
    runs = [run for run in plan.iter_runs(sample) if isinstance(run, Run)]
    if not runs or expected_seconds > MAX_SAMPLE_RUN_SECONDS:
        return 1.0
    workflow = plan.workflow
    arrays = RunArrays.from_schema(workflow.output, plan.schema)
    task = BatchTask(runs, arrays, "cpu", workflow.folds, False, 0, workflow.periods)
    replace(task, runs=runs[:1])()  # imports what a fit needs
    started_at = time.process_time()
    task()
    clear_caches()
    return (time.process_time() - started_at) / expected_seconds


def _estimate_store_bytes(plan: SweepPlan, cost: RunCost) -> int:
    schema, run_count = plan.schema, len(plan.run_numbers)
    kept_counts = {"all": run_count, "best": len(plan.entries), "none": 0}
    table_cells = max(schema.count_cells(view.dims) * len(view.arrays) for view in schema.views)
    run_bytes = VALUE_BYTES * (table_cells + FIT_ARRAY_COUNT * cost.cell_count)
    kept_bytes = kept_counts[plan.workflow.options.keep] * run_bytes
    return kept_bytes + SCALAR_BYTES_PER_RUN * run_count + METADATA_BYTES


def _count_held_rows(row_counts: NDArray[np.int64], fit_count: int) -> int:
    """Return the most rows that a worker holds: those of one batch, and each fit's copies."""
    batch_rows = min(int(row_counts.sum()), MAX_CACHED_ROWS // fit_count)
    held_rows = max(batch_rows, min(int(row_counts.max()), MAX_CACHED_ROWS))
    return held_rows * (1 + ROW_COPY_COUNT * fit_count)


def _format_seconds(seconds: float) -> str:
    """Return a duration in the largest unit of which it has at least two.

    >>> [_format_seconds(seconds) for seconds in (0.2, 100, 500, 200_000)]
    ['1 s', '100 s', '8 min', '2 days']
    """
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{max(1, seconds):.0f} s"


def _format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.{int(size < 1e7)}f} MB"
