"""The time of a sweep's runs under the devices' cost model, their memory, and batch sizes.

Batch sizes follow from the workflow and the device, not from the clock or the number of workers.
"""

from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fieldfit.config.settings import Settings, get_column_setting
from fieldfit.fitting.memory import estimate_fit_bytes
from fieldfit.observations import MAX_CACHED_ROWS
from fieldfit.sweep.workflow import Workflow
from fieldfit_kernels.backend import Device
from fieldfit_kernels.cost_model import COSTS

TYPICAL_CELLS_PER_AXIS = {1: 256, 2: 64, 3: 32, 4: 16}  # by axis count, where `grid` is free
REGRESSION_CELLS = 2**18  # of a lattice that takes as long as a few thousand rows of many x do
TYPICAL_FOLD_COUNT = 5  # where a column defines the folds
SOLVER_FACTORS = {"newton": 1, "lbfgs": 5, "prior": 20, "gradient": 50}
SEARCH_FACTOR = 6  # a fit that selects its prior, relative to one that is given it
TARGET_BATCH_COUNT = 32  # a short sweep has shorter batches, so that every worker gets some
READ_BYTES_PER_SECOND = 50e6
READ_SECONDS_PER_FILE = 0.005
BASE_WORKER_BYTES = 400 * 2**20  # Python, its libraries and one chunk of a file
MAX_BATCH_CELLS = {"cpu": 2**22, "gpu": 2**25}  # bounds the results that a task holds on the host


@dataclass(frozen=True)
class Work:
    """An amount of work: its seconds on one core or one GPU, and its maximum parallelism."""

    seconds: dict[Device, float]
    task_count: int

    def estimate_wall_seconds(self, device: Device, unit_count: int) -> float:
        """Return the time on workers with `unit_count` cores or GPUs, start-up included."""
        parallelism = max(1, min(unit_count, self.task_count))
        return COSTS[device].startup + self.seconds[device] / parallelism

    def scale(self, factor: float) -> "Work":
        return Work({d: factor * seconds for d, seconds in self.seconds.items()}, self.task_count)


@dataclass(frozen=True)
class RunCost:
    """The size of a workflow's most expensive run, with its folds and draws."""

    fit_count: int
    cell_count: int
    solved_cell_count: int  # `cell_count`, multiplied by the solver's and the search's factors
    draw_count: int
    worker_bytes: int

    @classmethod
    def from_workflow(cls, workflow: Workflow) -> Self:
        examples, folds = workflow.examples, workflow.folds
        lattices = {(each.axes, repr(each.grid), each.boundary): each for each in examples}
        return cls(
            fit_count=1 + (0 if folds is None else folds.count or TYPICAL_FOLD_COUNT),
            cell_count=max(map(_count_cells, lattices.values())),
            solved_cell_count=max(map(_count_solved_cells, examples)),
            draw_count=workflow.options.draws,
            worker_bytes=BASE_WORKER_BYTES + max(map(estimate_fit_bytes, lattices.values())),
        )

    def estimate_run_seconds(self, device: Device) -> float:
        """Return the time of one run, apart from the work on its rows."""
        costs = COSTS[device]
        fit_seconds = costs.fit + costs.cell * self.solved_cell_count
        return self.fit_count * fit_seconds + costs.draw * self.draw_count * self.cell_count

    def estimate_work(self, run_count: int, row_count: int = 0) -> Work:
        """Return the work of `run_count` runs, whose datasets have `row_count` rows in all."""
        seconds = {
            device: run_count * self.estimate_run_seconds(device)
            + self.fit_count * row_count * costs.row
            for device, costs in COSTS.items()
        }
        return Work(seconds, run_count)

    def find_batch_ends(
        self, dataset_indices: NDArray[np.intp], row_counts: NDArray[np.int64], device: Device
    ) -> NDArray[np.intp]:
        """Cut a sequence of runs into batches, and return the end index of each.

        Parameters
        ----------
        dataset_indices
            The dataset of each run. The runs of one dataset are adjacent.
        row_counts
            The number of rows in each dataset.
        """
        costs, run_rows = COSTS[device], row_counts[dataset_indices]
        new_rows = self.fit_count * run_rows * (np.diff(dataset_indices, prepend=-1) != 0)
        scored_rows = run_rows * (self.fit_count > 1)
        seconds = self.estimate_run_seconds(device) + costs.row * (new_rows + scored_rows)
        batch_seconds = np.clip(
            seconds.sum() / TARGET_BATCH_COUNT, costs.min_batch, costs.max_batch
        )
        # The fraction of a batch that each run takes, by its scarcest resource.
        fractions = np.maximum(seconds / batch_seconds, new_rows / MAX_CACHED_ROWS)
        fractions = fractions.clip(
            max(1, self.fit_count) * self.cell_count / MAX_BATCH_CELLS[device]
        )
        return cut_by_capacity(fractions, 1.0)


def cut_by_capacity(sizes: NDArray[np.number], capacity: float) -> NDArray[np.intp]:
    """Return the end of each group of consecutive `sizes` that fits `capacity`, or is one item.

    >>> cut_by_capacity(np.array([2, 2, 9, 1, 1, 3]), 4).tolist()
    [2, 3, 5, 6]
    """
    totals, ends = np.r_[0, sizes.cumsum()], [0]
    while (start := ends[-1]) < len(sizes):
        end = int(totals.searchsorted(totals[start] + capacity, side="right")) - 1
        ends.append(max(end, start + 1))
    return np.array(ends[1:], np.intp)


def estimate_read_seconds(file_bytes: int, file_count: int) -> float:
    """Return the time in which one core reads, groups and validates these files."""
    return file_count * READ_SECONDS_PER_FILE + file_bytes / READ_BYTES_PER_SECOND


def _count_cells(settings: Settings) -> int:
    if settings.is_regression:
        return REGRESSION_CELLS
    typical = TYPICAL_CELLS_PER_AXIS[len(settings.axes)]
    return prod(get_column_setting(settings.grid, column) or typical for column in settings.axes)


def _count_solved_cells(settings: Settings) -> int:
    search_factor = 1 if settings.prior_is_given else SEARCH_FACTOR
    return _count_cells(settings) * search_factor * SOLVER_FACTORS[settings.solver]
