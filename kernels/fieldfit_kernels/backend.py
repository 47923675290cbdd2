"""The two devices. Only this module imports CuPy; all other code follows the array it is given."""

import importlib
import logging
import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any, Literal

import numpy as np

from fieldfit_kernels.driver import list_gpus as list_gpus

type Array = Any
"""A NumPy or a CuPy array."""
type Device = Literal["cpu", "gpu"]

INSTALL_COMMAND = 'pip install "cupy-cuda13x[ctk]" (cupy-cuda12x for CUDA 12 or a V100)'
TINY = 1e-300
"""Added to a divisor or to the argument of a logarithm that may be exactly zero."""
PROCESS_COUNT_VARIABLE = "FIELDFIT_PROCESSES_PER_GPU"  # set for local workers that share a GPU
HOST_BATCH_BYTES = 2**25
"""A CPU gains nothing from a batch that exceeds its cache."""
OUT_OF_MEMORY_STATUSES = (
    "CUFFT_ALLOC_FAILED",
    "CUFFT_INTERNAL_ERROR",  # what planning returns when it cannot load its kernels
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUSOLVER_STATUS_ALLOC_FAILED",
    "cudaErrorMemoryAllocation",
    "CUDA_ERROR_OUT_OF_MEMORY",
)
"""CuPy raises these as subclasses of `RuntimeError`, whose message starts with the status."""
_NAMESPACES_WITH_CONTEXT = set[ModuleType]()
_HOST_TYPES = np.ndarray | np.generic


class DeviceError(RuntimeError):
    """The requested device cannot be used."""


def is_on_host(array: Array) -> bool:
    """Whether `array` is a NumPy array or scalar."""
    return isinstance(array, _HOST_TYPES)


def namespace(array: Array) -> ModuleType:
    """Return `numpy` or `cupy`, whichever `array` belongs to."""
    return np if is_on_host(array) else get_device_namespace("gpu")


def get_device_namespace(device: Device) -> ModuleType:
    """Return `numpy` or `cupy`, whichever computes on `device`."""
    return np if device == "cpu" else import_gpu_module("cupy")


def get_scipy_module(array: Array, name: str) -> ModuleType:
    """Return `scipy.<name>`, or CuPy's counterpart if `array` is on a GPU."""
    if is_on_host(array):
        return importlib.import_module(f"scipy.{name}")
    return import_gpu_module(f"cupyx.scipy.{name}")


@cache
def import_gpu_module(name: str) -> ModuleType:
    """Import the CuPy module `name`. Tests replace this function to substitute a double."""
    return importlib.import_module(name)


def to_host(array: Array) -> Array:
    """Return `array` in NumPy. From a GPU this is a round trip, which waits for all queued work."""
    return array if is_on_host(array) else array.get()


def is_known_true(mask: Array) -> bool:
    """Whether `mask` is on the host and all true. It never waits for a GPU."""
    return is_on_host(mask) and bool(mask.all())


def find_gpu_problem() -> str | None:
    """Return a one-line reason why no GPU can be used, or None if one can."""
    try:
        _try_libraries(get_device_namespace("gpu"))
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return f"CuPy is not installed. Install it with {INSTALL_COMMAND}."
        reason = textwrap.shorten(str(error), 200)
        return (
            f"CuPy cannot run on a GPU ({reason}). Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            f"and that CuPy has its CUDA libraries: {INSTALL_COMMAND}."
        )
    return None


@cache
def _try_libraries(xp: ModuleType) -> None:
    """Use the compiler, cuBLAS, cuSOLVER and cuFFT, which CuPy loads only when they are needed."""
    matrix = xp.eye(2)
    get_scipy_module(matrix, "fft").rfft(xp.linalg.cholesky(matrix @ matrix)).sum().get()
    _NAMESPACES_WITH_CONTEXT.add(xp)


def find_gpu_context_error() -> str | None:
    """Return the persistent CUDA error of this process, if it has used a GPU and has one."""
    try:
        for xp in _NAMESPACES_WITH_CONTEXT:
            xp.cuda.Device().synchronize()
    except RuntimeError as error:
        return str(error)
    return None


@contextmanager
def convert_memory_errors() -> Iterator[None]:
    """Raise `MemoryError` where a CUDA library reports that it ran out of memory."""
    try:
        yield
    except RuntimeError as error:
        if str(error).startswith(OUT_OF_MEMORY_STATUSES):
            raise MemoryError(str(error)) from error
        raise


@cache
def list_usable_gpus() -> list[str]:
    """Return `list_gpus()` if CuPy works, and otherwise log a warning and return none."""
    if list_gpus() and (problem := find_gpu_problem()):
        logging.getLogger("fieldfit").warning("Found a GPU, but using the CPU: %s", problem)
        return []
    return list_gpus()


def resolve_device(device: str) -> Device:
    """Turn `device` (auto, cpu or gpu) into the device to use, or raise `DeviceError`."""
    if device == "auto":
        return "gpu" if list_usable_gpus() else "cpu"
    if device == "cpu":
        return "cpu"
    if device != "gpu":
        raise DeviceError(f"device={device!r} is not valid. Use 'auto', 'cpu' or 'gpu'.")
    if problem := find_gpu_problem():
        raise DeviceError(f"device='gpu', but {problem} Or use device='cpu'.")
    return "gpu"


def get_batch_bytes(device: Device) -> int:
    """Return the target memory of one batch on `device`: on a GPU, half of what is free."""
    if device == "cpu":
        return HOST_BATCH_BYTES
    cupy = get_device_namespace(device)
    free_bytes, total_bytes = cupy.cuda.Device().mem_info
    share = total_bytes // int(os.environ.get(PROCESS_COUNT_VARIABLE, "1"))
    return int(min(share, free_bytes + cupy.get_default_memory_pool().free_bytes())) // 2
