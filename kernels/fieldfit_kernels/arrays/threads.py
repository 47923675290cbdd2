"""How a large computation uses the CPU's cores. It takes at most BLAS's thread limit."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import pairwise

import numpy as np
import scipy.fft
import scipy.linalg  # loads SciPy's own BLAS, so that the controller finds it
from threadpoolctl import ThreadpoolController

from fieldfit_kernels.backend import Array, is_on_host

MIN_THREADED_SIZE = 2**18
"""With fewer cells than this, threads spend longer waiting for each other than working."""
MIN_ENTRIES_PER_THREAD = 4
"""An axis with this many entries for each thread splits evenly enough. The first such is used."""
_LOCK = threading.Lock()
_THREAD_POOL = ContextVar[tuple[int, ThreadPoolExecutor | None]]("thread_pool", default=(1, None))
"""The number of threads allowed, and the pool of all but the calling one."""


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def configure_threads(cell_count: int) -> Iterator[None]:
    """Enable threads for FFTs and `run_threaded`, in a computation on `cell_count` cells.

    BLAS is limited to one thread. NumPy's and SciPy's each have a pool that busy-waits, so on a
    loaded machine a product of 0.1 ms can take 15 ms.
    """
    with ExitStack() as stack:
        # The limit may be process-wide, and only the thread that lowers it may restore it.
        with _LOCK:
            thread_limit = min(
                (library.num_threads for library in _get_blas_controller().lib_controllers),
                default=1,
            )
            if thread_limit > 1:
                stack.enter_context(_get_blas_controller().limit(limits=1))
                pool = stack.enter_context(ThreadPoolExecutor(thread_limit - 1))
                stack.callback(_THREAD_POOL.reset, _THREAD_POOL.set((thread_limit, pool)))
        stack.enter_context(scipy.fft.set_workers(_count_threads(cell_count)))
        yield


def run_threaded(
    function: Callable[..., Array], *arrays: Array, out: Array = None, core_axis: int | None = None
) -> Array:
    """Return `function(*arrays, out=out)`, computed in chunks by several threads if it is large.

    `arrays` broadcast as for a ufunc, except along the negative `core_axis`, which is never split.
    """
    _, pool = _THREAD_POOL.get()
    if (
        pool is None
        or not is_on_host(arrays[0])
        or (thread_count := _count_threads(max(map(np.size, arrays)))) < 2
    ):
        return function(*arrays, out=out)
    out = np.empty(np.broadcast(*arrays).shape) if out is None else out
    split_candidates = (axis for axis in range(-out.ndim, 0) if axis != core_axis)
    split_axis = max(
        split_candidates,
        key=lambda axis: min(out.shape[axis], MIN_ENTRIES_PER_THREAD * thread_count),
    )

    def run_chunk(start: int, stop: int) -> None:
        chunk = (..., slice(start, stop), *[slice(None)] * (-1 - split_axis))
        operands = (
            array if np.ndim(array) < -split_axis or array.shape[split_axis] == 1 else array[chunk]
            for array in arrays
        )
        function(*operands, out=out[chunk])

    first_range, *other_ranges = pairwise(
        out.shape[split_axis] * index // thread_count for index in range(thread_count + 1)
    )
    futures = [pool.submit(copy_context().run, run_chunk, *bounds) for bounds in other_ranges]
    run_chunk(*first_range)
    for future in futures:
        future.result()
    return out


def _count_threads(cell_count: int) -> int:
    thread_limit, _ = _THREAD_POOL.get()
    return max(1, min(thread_limit, 2 * cell_count // MIN_THREADED_SIZE))
