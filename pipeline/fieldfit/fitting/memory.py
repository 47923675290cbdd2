"""How much memory fits take: the sizes of batches, and the refusal of a fit that is too large."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from fieldfit.config.settings import Settings
from fieldfit.errors import InputError
from fieldfit.fitting.lattices import (
    MIN_THINNED_CELLS,
    SIZE_LIMITS,
    build_lattice,
    get_given_shape,
)
from fieldfit.resources import get_available_memory
from fieldfit_kernels.backend import Device, convert_memory_errors, get_batch_bytes
from fieldfit_kernels.lattice import Lattice

MAX_MODE_COUNT = 2**27
"""The most cells in a lattice, with the padding of free edges: 1 GiB for each array."""
SOLVE_BYTES_PER_MODE = 24 * 8
"""A solve holds about 24 arrays of the size of the modes at its peak."""
EVALUATION_BYTES_PER_MODE = 128 * 8
"""An evaluation of the search also holds an exact block, its probes and the prior's Jacobian."""
REGRESSION_BYTES = 2**28
"""The matrices of one leaf, and the neighbours of the rows that the later stages fit."""
MIN_CHECKED_BYTES = 2**29
"""Any machine has this much, so smaller fits skip the query of the available memory."""


class LatticeMemoryError(InputError, MemoryError):
    """The device ran out of memory. A smaller batch may still fit."""


@contextmanager
def report_memory_errors(lattice: Lattice, device: Device) -> Iterator[None]:
    """Name `lattice` in a `MemoryError`. Exact blocks grow with the data, so estimates can fail."""
    try:
        with convert_memory_errors():
            yield
    except MemoryError:
        raise LatticeMemoryError(
            f"The {device.upper()} ran out of memory on a lattice of "
            f"{' × '.join(map(str, lattice.shape))} cells. Reduce grid, or free some memory."
        ) from None


def estimate_lattice_bytes(lattice: Lattice) -> int:
    """Return the peak memory of one member's solve on `lattice`."""
    return SOLVE_BYTES_PER_MODE * math.prod(lattice.mode_shape)


def get_solve_batch_size(lattice: Lattice, device: Device) -> int:
    """Return the number of members to solve on `lattice` at once."""
    return max(1, get_batch_bytes(device) // estimate_lattice_bytes(lattice))


def get_evaluation_batch_size(lattice: Lattice, device: Device) -> int:
    """Return the number of candidates to evaluate on `lattice` at once."""
    member_bytes = EVALUATION_BYTES_PER_MODE * math.prod(lattice.mode_shape)
    return max(1, get_batch_bytes(device) // member_bytes)


def get_largest_shape(settings: Settings) -> list[int]:
    """Return the given grid, with about as many cells on the free axes as a default may have."""
    given: list[int] = get_given_shape(settings).tolist()
    free_cell_count = SIZE_LIMITS[len(given)].max_final / math.prod(filter(None, given))
    side = max(MIN_THINNED_CELLS, int(free_cell_count ** (1 / max(1, given.count(0)))))
    return [cells or side for cells in given]


def estimate_fit_bytes(settings: Settings) -> int:
    """Estimate the memory of one fit, apart from its rows. Refuse a grid past the limit."""
    if settings.is_regression:
        return REGRESSION_BYTES
    shape = get_largest_shape(settings)
    if math.prod(shape) > MAX_MODE_COUNT or (
        math.prod(build_lattice(settings, shape).mode_shape) > MAX_MODE_COUNT
    ):
        raise InputError(
            f"grid={settings.grid} makes a lattice of {' × '.join(f'{n:,}' for n in shape)} cells. "
            f"The limit is {MAX_MODE_COUNT:,} in all, where free edges add half to each axis. "
            "Reduce grid."
        )
    return estimate_lattice_bytes(build_lattice(settings, shape))


def check_memory(settings: Settings) -> None:
    """Refuse a fit that this process has no memory for, before it allocates any."""
    required = estimate_fit_bytes(settings)
    if required >= MIN_CHECKED_BYTES and required > (available := get_available_memory()):
        raise InputError(
            f"grid={settings.grid} needs about {required / 2**30:.1f} GiB of memory, and there are "
            f"{available / 2**30:.1f} GiB. Reduce grid, or use boundary='reflect', which needs "
            "less."
        )
