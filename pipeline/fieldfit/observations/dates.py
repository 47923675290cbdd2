"""Conversion between dates and the numbers that a model sees: days since 1970."""

import numpy as np

MICROSECONDS_PER_DAY = 86_400_000_000
DAY = np.timedelta64(MICROSECONDS_PER_DAY, "us")
EPOCH = np.datetime64(0, "us")


def to_numbers(column: np.ndarray) -> np.ndarray:
    """Return `column` with any dates as days since 1970."""
    return (column - EPOCH) / DAY if column.dtype.kind == "M" else column


def to_dates(days: np.ndarray) -> np.ndarray:
    """Return `days` since 1970 as dates, with NaT for NaN."""
    with np.errstate(invalid="ignore"):
        return np.asarray(EPOCH + (days * float(MICROSECONDS_PER_DAY)).round().astype("m8[us]"))
