"""Compiling and launching the kernels, in the teams of threads that `teams.cuh` describes."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from importlib.resources import files
from types import ModuleType
from typing import NamedTuple, cast

from fieldfit_kernels.backend import Array, get_device_namespace, namespace

THREADS_PER_BLOCK = 256
ENTRIES_PER_THREAD = 8
"""The entries that a thread should have, to amortize its part of a reduction."""
MAX_UNSPLIT_ROW_LENGTH = 8192
"""A longer row is split into chunks, and its reduction takes a second launch."""


class LaunchConfig(NamedTuple):
    """Equal rows of work, and how they are divided among threads."""

    row_count: int
    row_length: int
    chunks_per_row: int
    team_size: int
    """The threads that process one chunk."""

    def launch(self, source_name: str, kernel_name: str, *arguments: Array | float | None) -> None:
        """Queue a kernel of `<source_name>.cu`, with the row layout followed by `arguments`.

        Arrays must be contiguous, and None is a null pointer.
        """
        teams_per_block = THREADS_PER_BLOCK // self.team_size
        block_count = max(1, math.ceil(self.row_count * self.chunks_per_row / teams_per_block))
        kernel = _compile_kernel(source_name, kernel_name, get_device_namespace("gpu"))
        layout = self.row_count, self.row_length, self.chunks_per_row
        kernel((block_count,), (self.team_size, teams_per_block), (*layout, *arguments))


@lru_cache(maxsize=1024)
def plan_launch(shape: tuple[int, ...], ndim: int) -> LaunchConfig:
    """Divide the work on an array of `shape`, whose last `ndim` axes make a row."""
    row_count, row_length = math.prod(shape[:-ndim]), math.prod(shape[-ndim:])
    chunks_per_row = 1
    if row_length > MAX_UNSPLIT_ROW_LENGTH:
        # Every team of the second launch reduces all partial results, so they must stay few.
        max_chunks = math.isqrt(row_length) // 2
        chunks_per_row = min(row_length // (THREADS_PER_BLOCK * ENTRIES_PER_THREAD), max_chunks)
    thread_count = math.ceil(row_length / (chunks_per_row * ENTRIES_PER_THREAD))
    next_power_of_two = 1 << (thread_count - 1).bit_length()
    team_size = min(THREADS_PER_BLOCK, next_power_of_two)
    return LaunchConfig(row_count, row_length, chunks_per_row, team_size)


def to_periodic_rows(array: Array, shape: tuple[int, ...], ndim: int) -> tuple[Array, int]:
    """Return contiguous rows whose repetition broadcasts `array` to `shape`, and their number.

    The last `ndim` axes make a row.
    """
    xp, core_shape = namespace(array), array.shape
    while len(core_shape) > ndim and core_shape[0] == 1:
        core_shape = core_shape[1:]
    if len(core_shape) < ndim or core_shape != shape[-len(core_shape) :]:
        array, core_shape = xp.broadcast_to(array, shape), shape
    return xp.ascontiguousarray(array, float), math.prod(core_shape[:-ndim])


def read_source(source_name: str) -> str:
    """Return the text of `<source_name>.cu`, preceded by the common header."""
    directory = files("fieldfit_kernels.cuda")
    return (directory / "teams.cuh").read_text() + (directory / f"{source_name}.cu").read_text()


@cache
def _compile_kernel(source_name: str, kernel_name: str, xp: ModuleType) -> Callable[..., None]:
    return cast("Callable[..., None]", xp.RawKernel(read_source(source_name), kernel_name))
