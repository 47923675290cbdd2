"""Swept values as the labels of a dimension, and how they are compared."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_EXACT_INTEGER = 2**53
GROUP_SEPARATOR = "\0"
"""Between the labels of several `group_by` columns, in the `group` of a dataset's fingerprint."""


def to_canonical_json(value: Any) -> str:
    """Return text that is the same for equal values of a setting.

    >>> to_canonical_json({"b": 1, "a": [2.0]}) == to_canonical_json({"a": [2], "b": 1.0})
    True
    """
    if type(value) in (int, float):  # fast path: a sweep may have a million of these
        return str(_normalize_integer(value) if type(value) is int else value)
    return json.dumps(json.loads(json.dumps(value), parse_int=_normalize_integer), sort_keys=True)


def to_labels(values: Iterable[Any]) -> NDArray[Any]:
    """Return the coordinate for `values`: numbers if all are, and otherwise text.

    >>> to_labels([1, 2.5]), to_labels(["auto", None, {"speed": [0, 45]}]).tolist()
    (array([1. , 2.5]), ['auto', 'null', '{"speed": [0, 45]}'])
    """
    values = list(values)
    types = set(map(type, values))
    if types == {bool} or types <= {int, float}:
        numbers = np.array(values)
        if numbers.dtype.kind in "bif":
            return numbers
    return np.array(list(map(to_text, values)), dtype=object)


def to_text(value: Any) -> str:
    """Return text unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _normalize_integer(digits: str | int) -> float | int:
    return float(digits) if abs(int(digits)) < MAX_EXACT_INTEGER else int(digits)
