"""The frames and priors among which each job of a batch chooses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.fitting.dataset import FramedBatch, FramedDataset
from fieldfit.fitting.hyperparameters import Hyperprior, PriorFamilies
from fieldfit.fitting.members import concatenate_members, group_indices
from fieldfit.frames.batching import select_frames, unstack_frames
from fieldfit.frames.frame import Frame
from fieldfit.frames.transformed_rows import BinnedRows
from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.backend import Array, Device, namespace
from fieldfit_kernels.lattice import Lattice


@dataclass(frozen=True)
class FrameOptions:
    """Host arrays with one row for each option, which is a pair of a job and a candidate frame."""

    jobs: np.ndarray
    sources: np.ndarray
    """The index into `ModelSpace.sources`."""
    members: np.ndarray
    """The index of the job's dataset among the members of that source."""
    costs: np.ndarray
    """The evidence, in nats, that the frame owes to parameters fitted to the same rows."""
    step_widths: np.ndarray
    """(option, axis): the typical quantisation step on the unit box."""


@dataclass(frozen=True)
class ModelSpace:
    """Jobs whose lattices and solvers are alike, so that they can share batches."""

    settings: Settings
    """Those of the first job. The jobs agree on the axes, edges, grid, solver and seed."""
    device: Device
    job_count: int
    priors: PriorFamilies
    """One member for each job."""
    sources: Sequence[tuple[FramedBatch, int]]
    """A batch of datasets, and the index of one of its kinds of frame."""
    options: FrameOptions

    @classmethod
    def from_jobs(
        cls, datasets: Sequence[FramedDataset], settings: Sequence[Settings], device: Device
    ) -> Self:
        """Collect the options of the jobs, which fit each of `datasets` with its `settings`."""
        members = np.array([dataset.member for dataset in datasets])
        sources: list[tuple[FramedBatch, int]] = []
        options = []
        for batch, jobs in group_indices(dataset.batch for dataset in datasets).items():
            for kind, rows in enumerate(batch.candidates):
                owners = jobs[np.isin(members[jobs], rows.members)]
                indices = np.searchsorted(rows.members, members[owners])
                source = np.full(len(owners), len(sources))
                costs, step_widths = rows.cost[indices], rows.step_widths[indices]
                options.append(FrameOptions(owners, source, indices, costs, step_widths))
                sources.append((batch, kind))
        priors = PriorFamilies.from_settings(settings)
        return cls(
            settings[0], device, len(datasets), priors, sources, concatenate_members(options)
        )

    def get_hyperprior(self, options: np.ndarray) -> Hyperprior:
        """Return the hyperprior of each of `options`, as a batch."""
        return select_members(self.priors.hyperprior, self.options.jobs[options])

    def compute_variances(
        self, options: np.ndarray, log_hyperparameters: np.ndarray, lattice: Lattice
    ) -> Array:
        """Return the prior variances of the modes of `lattice`, for each of `options`."""
        priors = select_members(self.priors, self.options.jobs[options])
        steps = self.options.step_widths[options]
        return priors.compute_variances(log_hyperparameters, steps, lattice, self.device)

    def bin_rows(self, options: np.ndarray, lattice: Lattice) -> BinnedRows:
        """Return the counts of each of `options` on `lattice`. Repeats are binned once."""
        parts: list[BinnedRows] = []
        order, offset = np.empty(len(options), int), 0
        for source, indices in group_indices(self.options.sources[options].tolist()).items():
            source_members = self.options.members[options[indices]]
            members, inverse = np.unique_inverse(source_members)
            batch, kind = self.sources[source]
            parts.append(batch.bin_rows(kind, lattice, members))
            order[indices], offset = offset + inverse, offset + len(members)
        if any(part.observation.log_exposure is not None for part in parts):
            parts = list(map(_fill_exposure, parts))
        binned = concatenate_members(parts)
        return binned if len(options) == 1 else select_members(binned, order)

    def group_frames(self, options: np.ndarray) -> list[tuple[np.ndarray, Frame]]:
        """Return indices into `options` and their frames as a batch, for each source."""
        groups = []
        for source, indices in group_indices(self.options.sources[options].tolist()).items():
            batch, kind = self.sources[source]
            members = self.options.members[options[indices]]
            groups.append((indices, select_frames(batch.candidates[kind].frame, members)))
        return groups

    def fetch_frames(self, options: np.ndarray) -> list[Frame]:
        """Return a host frame for each of `options`. Jobs on one dataset share the objects."""
        keys = np.stack([self.options.sources[options], self.options.members[options]], axis=1)
        _, first, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        frames: dict[int, Frame] = {}
        for indices, batched in self.group_frames(options[first]):
            frames.update(zip(indices.tolist(), unstack_frames(batched), strict=True))
        return [frames[index] for index in inverse.tolist()]


def _fill_exposure(binned: BinnedRows) -> BinnedRows:
    """Give `binned` a uniform exposure if it has none, so that it can join a batch that has one."""
    if binned.observation.log_exposure is not None:
        return binned
    log_exposure = namespace(binned.counts).zeros_like(binned.counts)
    return replace(binned, observation=replace(binned.observation, log_exposure=log_exposure))
