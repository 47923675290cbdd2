"""Grouping, slicing and joining along the leading axis of batched records."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, cast

import numpy as np

from fieldfit_kernels.backend import namespace


def group_indices[Key: Hashable](keys: Iterable[Key]) -> dict[Key, np.ndarray]:
    """Return the ascending indices at which each distinct key occurs.

    >>> group_indices("aba")
    {'a': array([0, 2]), 'b': array([1])}
    """
    groups = defaultdict[Key, list[int]](list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return {key: np.array(indices) for key, indices in groups.items()}


def group_by_shape(shapes: np.ndarray) -> dict[tuple[int, ...], np.ndarray]:
    """Return the indices of the equal rows of `shapes`, of shape (member, axis)."""
    return group_indices(map(tuple, shapes.tolist()))


def split_evenly(indices: np.ndarray, max_size: int) -> list[np.ndarray]:
    """Split `indices` into the fewest slices of at most `max_size` entries, and at least one."""
    return np.array_split(indices, -(-len(indices) // max(1, max_size)))


def concatenate_members[Record](records: Sequence[Record]) -> Record:
    """Join dataclasses whose fields are arrays, such dataclasses, or None in all of them."""
    if len(records) == 1:
        return records[0]
    first: Any = records[0]
    if not is_dataclass(first):
        joined: Record = namespace(first).concatenate(list(records))
        return joined
    parts = {
        field.name: concatenate_members([getattr(record, field.name) for record in records])
        for field in fields(first)
        if getattr(first, field.name) is not None
    }
    return cast(Record, replace(cast(Any, first), **parts))


def find_best_rows(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return, for each row, the index of the first row of its group with the highest score.

    >>> find_best_rows(np.array([7, 3, 7, 3]), np.array([1.0, 5.0, 2.0, 4.0]))
    array([2, 1, 2, 1])
    """
    order = np.lexsort((-scores, groups))
    return order[np.searchsorted(groups[order], groups)]


def sum_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each row, the sum of `values` over the rows of its group."""
    return np.asarray(np.bincount(groups, values)[groups])
