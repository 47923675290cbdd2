"""Many single distributions as batches, and their tabulation on one grid.

Distributions with the same frame object become the draws of one member, so that positions and
interpolation weights are computed once for all of them.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from fieldfit.distributions.base import Distribution
from fieldfit.distributions.grid import OutputGrid
from fieldfit.distributions.tabulate import MAX_SLICES
from fieldfit_kernels.backend import Array, Device, get_batch_bytes, get_device_namespace, to_host

HOST_BATCH_SIZE = 2**16
"""The values in a batch on a CPU. Larger batches leave the cache, and smaller ones pay Python."""
BYTES_PER_VALUE = 256
"""The temporary arrays of a frame and a stencil for each value of a batch, with a margin of 2."""


def tabulate_many(
    distributions: Sequence[Distribution], grid: OutputGrid, device: Device = "cpu"
) -> np.ndarray:
    """Tabulate `distributions` of any kinds on `grid`, in batches of bounded memory.

    Returns
    -------
    numpy.ndarray of shape (distribution, *cells)
        The density at each x centre, averaged over each y cell.
    """
    tables = np.empty((len(distributions), *(axis.cell_count for axis in grid.values())))
    has_slices = bool(distributions) and distributions[0].y_ndim > 1
    value_count = math.prod(tables.shape[1:]) * (MAX_SLICES if has_slices else 1)
    for blocks in plan_batches(distributions, value_count, device):
        tabulator = None
        for indices in blocks:
            batch = stack_block(distributions, indices, device)
            tabulator = tabulator or batch.build_tabulator(grid)
            tables[indices] = to_host(tabulator(*batch.parameters))
    return tables


def stack_distributions(
    distributions: Sequence[Distribution], device: Device = "cpu"
) -> Distribution:
    """Combine single `distributions` with equal `batch_key` into the members of a batch."""
    return stack_block(distributions, np.arange(len(distributions)), device)


def stack_block(
    distributions: Sequence[Distribution], indices: np.ndarray, device: Device
) -> Distribution:
    """Combine the `distributions` at `indices`, of shape (member, [draw]), into a batch."""
    xp = get_device_namespace(device)
    selected: list[Distribution] = [distributions[index] for index in indices.ravel().tolist()]
    parameters: list[Array] = [
        xp.asarray(np.array(arrays).reshape(*indices.shape, *arrays[0].shape))
        for arrays in zip(*(distribution.parameters for distribution in selected), strict=True)
    ]
    members = selected[:: len(selected) // len(indices)]
    return members[0].stack_members(members, parameters)


def plan_batches(
    distributions: Sequence[Distribution],
    value_count: int,
    device: Device,
    labels: Sequence[Hashable] | None = None,
) -> Iterator[list[np.ndarray]]:
    """Divide `distributions` into blocks of indices of shape (member, draw), for `stack_block`.

    Parameters
    ----------
    distributions
        Single distributions of any kinds.
    value_count
        The number of values that will be computed for each distribution.
    device
        Its memory sets the size of a block.
    labels
        One for each distribution. The draws of a member then have equal labels.

    Yields
    ------
    list of numpy.ndarray
        Blocks that have the same members, and hold their successive draws.
    """
    batch_size = get_batch_size(device)
    labels = labels or [None] * len(distributions)
    members = _group_indices(zip(labels, (d.sharing_key for d in distributions), strict=True))
    keys = ((len(draws), distributions[draws[0]].batch_key) for draws in members)
    for group in _group_indices(keys):
        indices = np.array([members[member] for member in group])
        parameter_count = distributions[members[group[0]][0]].parameters[0].size
        capacity = max(1, batch_size // max(value_count, parameter_count))
        draw_step = min(capacity, indices.shape[1])
        member_step = capacity // draw_step
        for start in range(0, len(indices), member_step):
            block = indices[start : start + member_step]
            yield [
                block[:, draw : draw + draw_step] for draw in range(0, block.shape[1], draw_step)
            ]


def get_batch_size(device: Device) -> int:
    """Return the number of values that one batch should compute on `device`."""
    return HOST_BATCH_SIZE if device == "cpu" else get_batch_bytes(device) // BYTES_PER_VALUE


def _group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    groups = defaultdict[Hashable, list[int]](list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())
