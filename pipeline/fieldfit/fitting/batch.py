"""The entry point of fitting: prepare the rows, select models, solve them and assemble results.

A job is a dataset with its settings. Every stage handles all compatible jobs at once, and a single
fit is a batch of one.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from importlib.util import find_spec

import numpy as np

from fieldfit.config.settings import Settings, get_column_setting
from fieldfit.errors import InputError
from fieldfit.fitting.assembly import build_result
from fieldfit.fitting.atom_shares import get_atom_shares
from fieldfit.fitting.calendar_periods import add_calendar_periods
from fieldfit.fitting.constant_atom import (
    build_flat_settings,
    find_constant_atoms,
    restore_constant_atom,
)
from fieldfit.fitting.dataset import DatasetCache, FramedDataset, prepare_datasets
from fieldfit.fitting.discrete import bin_discrete_jobs
from fieldfit.fitting.final_solve import build_method, solve_models
from fieldfit.fitting.histograms import imply_histogram_settings, report_implied_settings
from fieldfit.fitting.members import group_indices
from fieldfit.fitting.memory import check_memory, get_largest_shape
from fieldfit.fitting.model_space import ModelSpace
from fieldfit.fitting.result import FitResult
from fieldfit.fitting.selection import select_models
from fieldfit.tables import Columns
from fieldfit_kernels.arrays.threads import configure_threads
from fieldfit_kernels.backend import Device, DeviceError, resolve_device

MAX_CELLS_ON_CPU = 2**17
"""Up to this many cells, a CPU has finished one fit before a GPU has started."""

type Job = tuple[DatasetCache, Settings]


def select_single_fit_device(settings: Settings, device: str) -> str:
    """Keep a small fit off the GPU. Without CuPy "auto" stays, so that an idle GPU is reported."""
    is_small = settings.is_regression or math.prod(get_largest_shape(settings)) <= MAX_CELLS_ON_CPU
    return "cpu" if device == "auto" and is_small and find_spec("cupy") else device


def fit_one(dataset: DatasetCache, settings: Settings, device: str) -> FitResult:
    """Fit a batch of one, and raise its `InputError` if it has one."""
    (result,) = fit_many([(dataset, settings)], device)
    if isinstance(result, InputError):
        raise result
    return result


def fit_many(
    jobs: Sequence[Job], device: str, evidence: bool | Sequence[bool] = False
) -> list[FitResult | InputError]:
    """Fit each job. Its result does not depend on the others, beyond `tolerance`.

    Parameters
    ----------
    jobs
        Pairs of a dataset and settings. Jobs that share either object also share work.
    device
        "cpu", "gpu" or "auto".
    evidence
        Whether to compute the log evidence in the batch rather than on first use, for all jobs or
        for each.

    Returns
    -------
    list
        For each job its result, with arrays on the host, or why its data or settings are invalid.

    Raises
    ------
    InputError
        If `device` cannot be used.
    MemoryError
        If the device runs out of memory. Fewer jobs may still fit.
    """
    try:
        resolved_device = resolve_device(device)
    except DeviceError as error:
        raise InputError(str(error)) from None
    needs_evidence = np.broadcast_to(evidence, len(jobs))
    results: dict[int, FitResult | InputError] = {}
    with configure_threads(0):
        jobs = add_calendar_periods(jobs, resolved_device)
        lattice_jobs, binned_counts = dict(enumerate(jobs)), {}
        for index, binned in bin_discrete_jobs(jobs, resolved_device).items():
            if isinstance(binned, InputError):
                results[index] = binned
                del lattice_jobs[index]
            else:
                binned_counts[index], settings = binned
                lattice_jobs[index] = binned_counts[index].dataset, settings
        constant_atoms = find_constant_atoms(lattice_jobs, resolved_device)
        for index, atom in constant_atoms.items():
            lattice_jobs[index] = jobs[index][0], build_flat_settings(jobs[index][1], atom)
        continuous = {
            index: job
            for index, job in lattice_jobs.items()
            if index not in binned_counts and index not in constant_atoms
        }
        implied = imply_histogram_settings(continuous, resolved_device)
        lattice_jobs |= {index: (jobs[index][0], each) for index, each in implied.items()}
        job_indices = np.array(list(lattice_jobs))
        for members in _group_jobs(list(lattice_jobs.values()), _get_batch_key):
            indices = job_indices[members].tolist()
            group = [lattice_jobs[index] for index in indices]
            fitted = _fit_group(group, resolved_device, needs_evidence[indices])
            results.update(zip(indices, fitted, strict=True))
    for index in implied:
        if isinstance(fit := results[index], FitResult):
            results[index] = report_implied_settings(fit, jobs[index][1])
    for index, atom in constant_atoms.items():
        if isinstance(fit := results[index], FitResult):
            results[index] = restore_constant_atom(fit, atom, jobs[index][1])
    for index, counts in binned_counts.items():
        if isinstance(fit := results[index], FitResult):
            results[index] = counts.restore_fit(fit, jobs[index][1])
    return [results[index] for index in range(len(jobs))]


def _fit_tables(
    jobs: Sequence[tuple[Columns, Settings]], device: Device
) -> list[FitResult | InputError]:
    """Fit tables in memory that an earlier stage derived from a dataset."""
    datasets = [DatasetCache(partial(list, [table]), warns=False) for table, _ in jobs]
    return fit_many(list(zip(datasets, (settings for _, settings in jobs), strict=True)), device)


def _get_batch_key(settings: Settings) -> Hashable:
    """Return what jobs must have in common to share lattices and solves."""
    axes = tuple(
        (settings.is_periodic(name), get_column_setting(settings.grid, name), name)
        for name in settings.axes
    )
    lattice = axes, len(settings.x), settings.boundary
    recording = bool(settings.censored), settings.error_group_count
    return lattice, recording, settings.prior.kind, build_method(settings), settings.seed


def _group_jobs(jobs: Sequence[Job], get_key: Callable[[Settings], Hashable]) -> list[list[int]]:
    """Return the indices of the jobs with each key, which is computed once a settings object."""
    distinct = {id(settings): settings for _, settings in jobs}
    numbers: dict[Hashable, int] = {}
    groups = {
        key: numbers.setdefault(get_key(each), len(numbers)) for key, each in distinct.items()
    }
    by_group = group_indices(groups[id(settings)] for _, settings in jobs)
    return [indices.tolist() for indices in by_group.values()]


def _fit_group(
    jobs: Sequence[Job], device: Device, needs_evidence: np.ndarray
) -> list[FitResult | InputError]:
    """Fit jobs with equal `_get_batch_key`."""
    try:
        check_memory(jobs[0][1])
    except InputError as error:
        return [error] * len(jobs)
    results: dict[int, FitResult | InputError] = {}
    datasets: dict[int, FramedDataset] = {}
    for indices in _group_jobs(jobs, lambda settings: settings.frames_key):
        sources, settings = [jobs[index][0] for index in indices], jobs[indices[0]][1]
        framed = prepare_datasets(sources, settings, device, partial(_fit_tables, device=device))
        for index, dataset in zip(indices, framed, strict=True):
            if isinstance(dataset, InputError):
                results[index] = dataset
            else:
                datasets[index] = dataset
    if valid := list(datasets):
        all_settings = [jobs[index][1] for index in valid]
        fitted = _fit_datasets([*datasets.values()], all_settings, device, needs_evidence[valid])
        results.update(zip(valid, fitted, strict=True))
    return [results[index] for index in range(len(jobs))]


def _fit_datasets(
    datasets: Sequence[FramedDataset],
    settings: Sequence[Settings],
    device: Device,
    needs_evidence: np.ndarray,
) -> list[FitResult | InputError]:
    """Fit each of the prepared `datasets` with its `settings`."""
    space = ModelSpace.from_jobs(datasets, settings, device)
    slices = [
        solved
        for lattice, models in select_models(space)
        for solved in solve_models(space, lattice, models, needs_evidence)
    ]
    options = np.concatenate([solved.options for solved in slices])
    members = [(solved, member) for solved in slices for member in range(len(solved.options))]
    jobs, frames = space.options.jobs[options].tolist(), space.fetch_frames(options)
    fit_batch = partial(fit_many, device=device)
    results: dict[int, FitResult | InputError] = {}
    for job, frame, (solved, member) in zip(jobs, frames, members, strict=True):
        dataset = datasets[job]
        atoms = get_atom_shares(dataset.batch, settings[job], fit_batch).get(dataset.member)
        if isinstance(atoms, InputError):
            results[job] = atoms
        else:
            results[job] = build_result(space, solved, member, dataset, settings[job], frame, atoms)
    return [results[job] for job in range(len(datasets))]
