"""Where a sweep's work runs: on which device, and in the driver or on workers.

The driver creates a CUDA context only if it runs all the work itself, because a context would lock
the workers out of a GPU in exclusive-process mode.
"""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

from fieldfit.errors import InputError
from fieldfit.sweep.cluster.executor import Executor
from fieldfit.sweep.cost import Work
from fieldfit.sweep.interrupts import RESUME_HINT, SweepAbortedError
from fieldfit_kernels.backend import (
    Device,
    DeviceError,
    find_gpu_problem,
    list_gpus,
    resolve_device,
)

MIN_CLUSTER_SECONDS = 8.0  # of work, above which workers save more time than their start-up takes


class Placement:
    """Selects `device` for an amount of work, and starts the executor's workers if they help."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self.cluster = executor, executor.cluster
        self.device: Device = "gpu" if self.cluster.device == "gpu" else "cpu"
        self._is_device_free = self.cluster.device == "auto"
        self._is_device_verified = False
        if not executor.is_remote and self.device == "gpu" and not _has_gpu_and_cupy():
            _require_gpu()

    @property
    def task_device(self) -> str:
        """The `device` argument of tasks. The workers of a remote cluster may differ."""
        return self.cluster.device if self.executor.is_remote else self.device

    def start_early(self, minimum: Work) -> None:
        """Start local workers now if at least `minimum` work needs them, whatever comes on top.

        They then import their libraries and initialise CUDA while the driver reads the data.
        """
        if self.executor.is_remote:  # bad data should be found before any job is submitted
            return
        device = self.select_device(minimum)
        is_final = not self._is_device_free or device == "gpu" or not list_gpus()
        if is_final and self._needs_workers(minimum, device):
            self._start_workers(device)

    def place_work(self, work: Work) -> None:
        """Prepare the executor for `work`. Running workers, and a CUDA context here, stay."""
        has_workers = self.executor.client is not None
        if self._is_device_verified and (has_workers or self.device == "gpu"):
            return
        if not has_workers:
            self.device = self.select_device(work)
        if has_workers or self._needs_workers(work, self.device):
            self._start_workers(self.device)
        self._is_device_verified = True
        if self.executor.is_remote:
            if self._is_device_free:
                self._start_workers("cpu" if self._find_gpu_problem() else "gpu")
        elif self.device == "gpu" and (problem := self._find_gpu_problem()):
            if not self._is_device_free:
                raise InputError(f"device='gpu', but {problem} Or use device='cpu'.")
            self.executor.progress.print_message(f"Found a GPU, but using the CPU: {problem}")
            self.executor.stop()
            self.device, self._is_device_free = "cpu", False
            self.place_work(work)

    def select_device(self, work: Work) -> Device:
        """Return the requested device, or for `auto` the one that finishes `work` first."""
        if not self._is_device_free or self.executor.is_remote:
            return self.device
        if not list_gpus():
            return "cpu"
        gpu_seconds, cpu_seconds = (self.estimate_seconds(work, d) for d in ("gpu", "cpu"))
        return "gpu" if gpu_seconds < cpu_seconds else "cpu"

    def estimate_seconds(self, work: Work, device: Device) -> float:
        """Return the elapsed time of `work` on `device`, once any queue has started its jobs."""
        if self.executor.is_remote:
            unit_count = self.cluster.workers or 1
        elif device == "gpu":
            unit_count = len(list_gpus())
        elif self._needs_workers(work, device):
            unit_count = min(self.cluster.workers or count_cores(), count_cores())
        else:
            return work.seconds[device]
        return work.estimate_wall_seconds(device, unit_count)

    def _needs_workers(self, work: Work, device: Device) -> bool:
        is_long = work.task_count > 1 and work.seconds[device] > MIN_CLUSTER_SECONDS
        return is_long or not self.cluster.is_optional

    def _start_workers(self, device: Device) -> None:
        self.device = device
        self.executor.start(device)

    def _find_gpu_problem(self) -> str:
        """Probe the GPU in a process that will run the tasks."""
        results = self.executor.iter_results([_GpuProbe(self._is_device_free)])
        return next(problem for problem in results if problem is not None)


@dataclass(frozen=True)
class _GpuProbe:
    """The task that returns why its process cannot use a GPU, or "" if it can."""

    needs_driver_listing: bool  # as `device="auto"` does, which spares a CPU host importing CuPy

    def __call__(self) -> str:
        if self.needs_driver_listing and not list_gpus():
            return "no GPU is visible."
        return find_gpu_problem() or ""

    def split(self) -> list[Self]:
        return []

    def create_failure(self, reason: str) -> str:
        raise SweepAbortedError(
            f"Workers exit when they initialise CUDA. Set `device: cpu`. {RESUME_HINT}"
        )


def count_cores() -> int:
    """Return the number of cores that this process may use, without importing Dask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_gpu_and_cupy() -> bool:
    return bool(list_gpus() and find_spec("cupy"))


def _require_gpu() -> None:
    try:
        resolve_device("gpu")
    except DeviceError as error:
        raise InputError(str(error)) from None
