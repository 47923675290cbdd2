"""Running a workflow from start to end: validating its data, planning, and executing the plan."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from fieldfit.fitting.memory import check_memory, estimate_fit_bytes
from fieldfit.formatting import format_count
from fieldfit.store.locking import has_store, lock_store
from fieldfit.store.maintenance import open_writer, remove_unused_files
from fieldfit.store.reader import Store
from fieldfit.store.schema import STATUSES
from fieldfit.sweep.categories import add_categorical_columns
from fieldfit.sweep.cluster.config import ClusterConfig, load_cluster
from fieldfit.sweep.cluster.executor import Executor
from fieldfit.sweep.cost import RunCost, Work, estimate_read_seconds
from fieldfit.sweep.documents import Document
from fieldfit.sweep.driver import Driver, estimate_work
from fieldfit.sweep.interrupts import abort_on_write_error, interrupt_on_termination
from fieldfit.sweep.placement import MIN_CLUSTER_SECONDS, Placement
from fieldfit.sweep.plan import SweepPlan
from fieldfit.sweep.preview import describe_plan
from fieldfit.sweep.progress import Progress
from fieldfit.sweep.resume import check_workflow
from fieldfit.sweep.row_file import create_row_directory
from fieldfit.sweep.sources import DataSource, find_sources, read_column_metadata
from fieldfit.sweep.tasks import clear_caches
from fieldfit.sweep.validation import DatasetEntry, ValidationTask, create_validation_tasks
from fieldfit.sweep.workflow import Workflow, check_run_count, load_workflow

if TYPE_CHECKING:
    from distributed import Client

    from fieldfit.analysis.results import Results


@dataclass(frozen=True)
class SweepOutcome:
    """The path of a sweep's store, and how many of the workflow's runs have each status."""

    path: Path
    counts: dict[str, int]

    @property
    def exit_status(self) -> int:
        return int(self.counts["done"] < sum(self.counts.values()))


def run(
    workflow: Document,
    client: "Client | None" = None,
    *,
    cluster: Document | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    update: bool = False,
    progress: bool = True,
) -> "Results":
    """Execute the runs of a workflow that its store does not have yet, and open the store.

    Parameters
    ----------
    workflow : path or mapping
        A YAML file, or the mapping that it would hold: `data`, the settings of `ff.fit`, and
        optionally `pool`, `group_by`, `sweep`, `folds`, `draws`, `keep` and `output`. In a
        mapping, `data` may be any table in memory that `ff.fit` takes.
    client : distributed.Client, optional
        A Dask client whose workers execute the runs. It is left open.
    cluster : path or mapping, optional
        A cluster file, or the mapping that it would hold. The default is this machine.
    output : path, optional
        The store, in place of the workflow's `output`.
    overwrite : bool
        Whether to replace an existing store instead of resuming or extending it.
    update : bool
        Whether to fit the datasets whose data have changed again. Without it they are an error.
    progress : bool
        Whether to show progress on standard error. Failures are always shown.

    Returns
    -------
    Results
        The store. A run that fails raises nothing, and has its `status` and `message` here.

    Raises
    ------
    InputError
        If the workflow, the cluster or all the data are invalid, or the store holds another
        workflow. Nothing is written then.
    RuntimeError
        If the sweep cannot continue, for example on a full disk. Finished runs are kept.

    Examples
    --------
    >>> import fieldfit as ff, numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     np.save(f"{directory}/draws.npy", np.random.default_rng(0).normal(size=200))
    ...     workflow = {"data": f"{directory}/draws.npy", "sweep": {"grid": [32, 64]}}
    ...     results = ff.run(workflow, output=f"{directory}/draws.zarr", progress=False)
    ...     results.table()["status"].tolist()
    ['done', 'done']
    """
    loaded = load_workflow(workflow, output=output)
    execute_workflow(
        loaded, load_cluster(cluster), client, overwrite=overwrite, update=update, progress=progress
    )
    from fieldfit.analysis.results import Results

    return Results(loaded.output)


def execute_workflow(
    workflow: Workflow,
    cluster: ClusterConfig,
    client: "Client | None" = None,
    *,
    overwrite: bool = False,
    update: bool = False,
    progress: bool = True,
) -> SweepOutcome:
    """Fill a workflow's store. It is not changed until some run is known to be valid."""
    workflow = add_categorical_columns(workflow, overwrite)
    path, cost = workflow.output, RunCost.from_workflow(workflow)
    has_store(path)  # raises if something else is there
    with (
        interrupt_on_termination(),
        lock_store(path),
        create_row_directory(path) as row_directory,
        Progress(progress) as reporter,
        Executor(cluster, client, path, cost.worker_bytes, reporter) as executor,
    ):
        executor.callback(clear_caches)
        placement = Placement(executor)
        if not executor.is_remote:
            check_memory(max(workflow.examples, key=estimate_fit_bytes))
        plan = _create_plan(workflow, cost, row_directory, placement, overwrite, update)
        if lost_count := len(plan.scalar_table.lost):
            reporter.print_message(
                f"{lost_count:,} runs have lost or damaged chunks, and are redone."
            )
        if changed_count := len(plan.changed_datasets):
            reporter.print_message(f"Updating {format_count(changed_count, 'changed dataset')}.")
        if len(unfinished := plan.find_unfinished_runs()):  # a cluster's errors come before a store
            placement.place_work(estimate_work(plan, cost, unfinished))
        attributes = {"workflow": workflow.to_mapping(), "fingerprints": plan.fingerprints}
        with abort_on_write_error(path):
            writer = open_writer(path, plan.scalar_table, attributes)
        Driver(plan, writer, placement, cost).execute_plan()
        with abort_on_write_error(path):
            remove_unused_files(path)
    counts = Counter(plan.get_statuses().tolist())
    return SweepOutcome(path, {status: counts[status] for status in STATUSES})


def preview_workflow(
    workflow: Workflow, cluster: ClusterConfig, *, overwrite: bool = False, update: bool = False
) -> str:
    """Validate a workflow and its data in this process, and describe what running it takes."""
    workflow = add_categorical_columns(workflow, overwrite)
    cost = RunCost.from_workflow(workflow)
    with TemporaryDirectory() as directory, Progress(False) as reporter:
        executor = Executor(cluster, None, workflow.output, cost.worker_bytes, reporter)
        placement = Placement(executor)
        plan = _create_plan(
            workflow, cost, Path(directory), placement, overwrite, update, is_preview=True
        )
        return describe_plan(plan, cost, placement)


def _create_plan(
    workflow: Workflow,
    cost: RunCost,
    row_directory: Path,
    placement: Placement,
    overwrite: bool,
    update: bool,
    is_preview: bool = False,
) -> SweepPlan:
    store = Store(workflow.output) if has_store(workflow.output) and not overwrite else None
    if store:
        check_workflow(store, workflow)
        workflow = replace(workflow, fixed=store.schema.default_settings | workflow.fixed)
    sources = find_sources(workflow)
    min_run_count = len(sources) * workflow.runs_per_dataset
    check_run_count(min_run_count)
    metadata = read_column_metadata(sources)
    periods = {column: each.period for column, each in metadata.items() if each.period}
    workflow = replace(workflow, periods=periods)
    tasks = create_validation_tasks(
        workflow, sources, row_directory, not store or store.schema.ranks_across_x
    )
    seconds = sum(estimate_read_seconds(s.byte_count, len(s.files)) for s in sources)
    is_long = seconds > MIN_CLUSTER_SECONDS and not is_preview
    if is_long:
        placement.executor.progress.start_stage("Reading", len(sources), Counter())
    # A short read stays in the driver, so that bad data is found before any job is submitted.
    uses_workers = is_long and len(tasks) > 1
    if not is_preview:
        minimum = cost.estimate_work(0 if store else min_run_count)
        if uses_workers:
            total = {device: seconds + own for device, own in minimum.seconds.items()}
            placement.place_work(Work(total, max(len(tasks), minimum.task_count)))
        elif not store:  # which may be complete
            placement.start_early(minimum)
    entries = _run_validation(tasks, sources, placement.executor, in_process=not uses_workers)
    return SweepPlan(workflow, entries, metadata, store, update)


def _run_validation(
    tasks: list[ValidationTask], sources: list[DataSource], executor: Executor, in_process: bool
) -> list[DatasetEntry]:
    """Return the entries of all `tasks`, in the order of `sources`."""
    by_origin = {source.origin: list[DatasetEntry]() for source in sources}
    for entries in filter(None, executor.iter_results(tasks, in_process)):
        for entry in entries:
            by_origin[entry.source.origin].append(entry)
        executor.progress.advance(Counter(done=len({entry.source.origin for entry in entries})))
    executor.progress.finish_stage()
    return [entry for entries in by_origin.values() for entry in entries]
