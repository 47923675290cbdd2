"""A subset of a lattice's modes, on which a block of the Hessian is computed exactly."""

from functools import cached_property, lru_cache
from types import ModuleType

import numpy as np

from fieldfit_kernels.backend import Array, namespace


class ModeSet:
    """An ordered set of modes, shared by all members of a batch.

    Parameters
    ----------
    flat_indices
        The modes' indices into a flattened array of shape `mode_shape`, on the host.
    mode_shape
        The number of modes along each axis.
    xp
        The namespace of the arrays that the set will index.
    """

    def __init__(self, flat_indices: Array, mode_shape: tuple[int, ...], xp: ModuleType) -> None:
        indices = np.unravel_index(flat_indices, mode_shape)
        self.flat_indices = xp.asarray(np.asarray(flat_indices))
        self.indices = tuple(map(xp.asarray, indices))
        """For each axis, every mode's index along it."""
        self.box_shape = tuple(int(index.max()) + 1 for index in indices)
        """The shape of the smallest box of leading modes that contains the set."""
        self.ndim = len(mode_shape)

    def __len__(self) -> int:
        return len(self.flat_indices)

    @cached_property
    def pair_indices(self) -> Array:
        """The flat index of each pair of modes among the pairs of the box, (len, len)."""
        return self.find_pair_indices(slice(None), slice(None))

    def find_pair_indices(self, rows: slice, columns: slice) -> Array:
        """Return `pair_indices[rows, columns]`, without computing the rest."""
        xp, pair_indices = namespace(self.flat_indices), None
        for index, mode_count in zip(self.indices, self.box_shape, strict=True):
            table = _build_pair_table(mode_count, xp).take(index[rows], axis=0)
            if pair_indices is None:
                pair_indices = table.take(index[columns], axis=1)
            else:
                pair_indices *= mode_count * (mode_count + 1) // 2
                pair_indices += table.take(index[columns], axis=1)
        return pair_indices

    def gather(self, array: Array) -> Array:
        """Return the values of `array`, (..., *mode_shape), at these modes, as (..., len)."""
        return array.reshape(*array.shape[: -self.ndim], -1).take(self.flat_indices, axis=-1)

    def scatter(self, array: Array, values: Array) -> Array:
        """Return `array` with `values` at these modes. A contiguous `array` is overwritten."""
        flat = array.reshape(*array.shape[: -self.ndim], -1)
        flat[..., self.flat_indices] = values
        return flat.reshape(array.shape)


@lru_cache(maxsize=4)
def _build_pair_table(mode_count: int, xp: ModuleType) -> Array:
    """Return the position in `list_mode_pairs` of each pair, of shape (mode_count, mode_count)."""
    first, second = list_mode_pairs(mode_count, False, xp)
    table = xp.empty((mode_count, mode_count), int)
    table[second, first] = table[first, second] = xp.arange(len(first))
    return table


@lru_cache(maxsize=48)
def list_mode_pairs(mode_count: int, is_diagonal: bool, xp: ModuleType) -> tuple[Array, Array]:
    """Return the two indices of each unordered pair among an axis's first `mode_count` modes.

    With `is_diagonal`, each mode is paired only with itself.
    """
    first, second = np.diag_indices(mode_count) if is_diagonal else np.tril_indices(mode_count)
    return xp.asarray(first), xp.asarray(second)
