"""How a table's columns become numbers: labels as codes, and x as a matrix of predictors."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fieldfit.observations.dates import to_numbers
from fieldfit.regression.process.encoding import UNSEEN_LEVEL

MISSING = np.inf
"""A missing number in a coded x. It is not NaN, since such a row has an answer."""
MAX_MAGNITUDE = 1e150
"""A query's x is clipped to this, so that an infinite value is not `MISSING`."""
MIN_EXAMPLE_ROWS = 5
"""With this many missing values in a column, or levels that occur once, the training rows show
what to predict for a missing value or a new level. Otherwise such a cell is *unknown*."""
BOOLEAN_LABELS = ("False", "True")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0*")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9])?")


@dataclass(frozen=True, eq=False)
class Levels:
    """The labels of a categorical column. A label's code is its index."""

    labels: tuple[str, ...]

    @classmethod
    def from_labels(cls, labels: Iterable[str]) -> Self:
        """Sort the distinct `labels`, by value if all are numbers."""
        distinct = set(map(_normalize_label, set(labels)))
        return cls(tuple(sorted(distinct, key=float if _are_numbers(distinct) else None)))

    @cached_property
    def values(self) -> np.ndarray:
        """The labels as booleans or numbers if all of them are, and otherwise as text."""
        labels = np.array(self.labels)
        if self.is_boolean:
            return np.asarray(labels == "True")
        if _are_numbers(self.labels):
            return labels.astype(float if "." in "".join(self.labels) else int)
        return labels

    @property
    def is_boolean(self) -> bool:
        """Whether the labels are false and true, which queries may also give as 0 and 1."""
        return self.labels == BOOLEAN_LABELS

    def encode(self, labels: np.ndarray) -> np.ndarray:
        """Return the code of each of `labels`, or `UNSEEN_LEVEL`."""
        codes = {label: code for code, label in enumerate(self.labels)}
        codes |= {"0": 0, "1": 1} if self.is_boolean else {}
        items = labels.tolist()
        found = {item: codes.get(_normalize_label(item), UNSEEN_LEVEL) for item in set(items)}
        return np.fromiter(map(found.__getitem__, items), float, len(items))


@dataclass(frozen=True, eq=False)
class PredictorColumn:
    """One x column."""

    levels: Levels | None
    """None for numbers and dates. A missing label is the level ""."""
    period: tuple[float, float] | None
    has_examples: bool
    """See `MIN_EXAMPLE_ROWS`."""

    def encode(self, column: np.ndarray) -> np.ndarray:
        """Return the codes of the labels, or the numbers with `MISSING`."""
        if self.levels:
            return self.levels.encode(column)
        numbers = to_numbers(column).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        return np.where(np.isnan(numbers), MISSING, numbers)


class Predictors(NamedTuple):
    """The input of a `FeatureEncoder`."""

    values: np.ndarray
    """(row, predictor), the numeric ones first."""
    is_unknown: np.ndarray
    numeric_count: int


def build_predictors(columns: Sequence[PredictorColumn], x: Sequence[np.ndarray]) -> Predictors:
    """Convert the coded `x`. A period gives a cosine and a sine, and missing values a category."""
    numeric, categorical = [], []
    for column, values in zip(columns, x, strict=True):
        is_absent = values == (UNSEEN_LEVEL if column.levels else MISSING)
        is_unknown = is_absent & (not column.has_examples)
        if column.levels:
            categorical.append((values, is_unknown))
            continue
        numbers = np.where(is_absent, np.nan, values)
        if column.period:
            start, end = column.period
            angles = 2 * np.pi * ((numbers - start) / (end - start) % 1)
            numeric += [(np.cos(angles), is_unknown), (np.sin(angles), is_unknown)]
        else:
            numeric.append((numbers, is_unknown))
        if column.has_examples:
            categorical.append((is_absent.astype(float), is_unknown))
    values, is_unknown = map(np.column_stack, zip(*numeric, *categorical, strict=True))
    return Predictors(values, is_unknown, len(numeric))


def _normalize_label(label: str) -> str:
    """Return one spelling for the labels that files and arrays write differently."""
    if label.capitalize() in BOOLEAN_LABELS:
        return label.capitalize()
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(label)) else label


def _are_numbers(labels: Iterable[str]) -> bool:
    return all(map(_PLAIN_NUMBER.fullmatch, labels))
