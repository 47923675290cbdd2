"""Fits of a y whose rows all lie on one declared point mass, as at a station that saw no rain.

Such rows say nothing of a continuous part. A flat one is fitted in its stead, so that the result
has the lattice that queries and stores expect, and it gets a negligible share.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fieldfit.config.priors import Matern
from fieldfit.config.settings import Settings
from fieldfit.distributions.mixture import MixtureDistribution, PointMasses
from fieldfit.errors import InputError
from fieldfit.fitting.atom_shares import MIN_CONTINUOUS_SHARE
from fieldfit.fitting.dataset import DatasetCache, validate_datasets
from fieldfit.fitting.members import group_indices
from fieldfit.fitting.result import FitResult
from fieldfit.observations.preparation import SPIKE_WIDTH_RATIO
from fieldfit_kernels.backend import Device

FLAT_PRIOR = Matern(length=1.0, amplitude=1e-6, smoothness=1.5)
FLAT_CELL_COUNT = 4


def find_constant_atoms(
    jobs: Mapping[int, tuple[DatasetCache, Settings]], device: Device
) -> dict[int, float]:
    """Return, by index, the declared atom that holds every row, for the jobs that have one."""
    keys = [index for index, (_, settings) in jobs.items() if settings.declared_atoms]
    atoms: dict[int, float] = {}
    for members in group_indices(id(jobs[index][1]) for index in keys).values():
        indices = [keys[member] for member in members.tolist()]
        settings = jobs[indices[0]][1]
        entries = validate_datasets([jobs[index][0] for index in indices], settings, device)
        for index, entry in zip(indices, entries, strict=True):
            if not isinstance(entry, InputError):
                minimum, maximum = entry[0].validated.ranges[entry[1], -1].tolist()
                if minimum == maximum and minimum in settings.declared_atoms:
                    atoms[index] = minimum
    return atoms


def build_flat_settings(settings: Settings, atom: float) -> Settings:
    """Return settings that fit a flat density on an interval of y that has `atom` at one end."""
    (name,), bounds = settings.y, dict(settings.bounds or {})
    low, high = settings.get_limits(name)
    if not settings.is_periodic(name):
        width = max(1.0, abs(atom))
        is_below_high = atom < high
        bounds[name] = (
            (atom, min(atom + width, high)) if is_below_high else (max(atom - width, low), atom)
        )
    return settings.model_copy(
        update={
            "atoms": (),
            "bounds": bounds,
            "grid": FLAT_CELL_COUNT,
            "prior": FLAT_PRIOR,
            "frame": "box",
            "resolution": 0.0,
            "correlation_time": 1.0,
        }
    )


def restore_constant_atom(fit: FitResult, atom: float, settings: Settings) -> FitResult:
    """Move the probability of the flat `fit` to `atom`, one of the `settings`' declared atoms."""
    continuous, values = fit.distribution.continuous, np.array(settings.declared_atoms)
    transform = continuous.frame.transforms[-1]
    shares = np.ones((FLAT_CELL_COUNT,) * len(settings.x) + (1,)) * (values == atom)
    point_masses = PointMasses(
        values,
        SPIKE_WIDTH_RATIO * float(transform.high - transform.low),
        shares * (1 - MIN_CONTINUOUS_SHARE),
        settings.get_limits(settings.y[0]),
    )
    x_counts = fit.problem.counts.mean(axis=-1, keepdims=True)
    starts, ends = point_masses.get_spike_bounds(transform)
    log_evidence = -fit.effective_row_count * math.log((ends - starts)[values == atom].item())
    return replace(
        fit,
        distribution=MixtureDistribution(continuous, point_masses),
        problem=replace(
            fit.problem,
            settings=fit.settings.model_copy(update={"atoms": settings.atoms}),
            counts=np.repeat(x_counts, FLAT_CELL_COUNT, axis=-1) * MIN_CONTINUOUS_SHARE,
            log_jacobian=log_evidence,
        ),
        log_evidence=log_evidence,
    )
