"""The date parts that `COLUMN.PART` names, as functions of a datetime64 array."""

from collections.abc import Callable
from functools import partial

import numpy as np


def _count_units(unit: str, period: str, start: int, dates: np.ndarray) -> np.ndarray:
    elapsed = dates.astype(f"M8[{unit}]") - dates.astype(f"M8[{period}]")
    return np.asarray(elapsed.astype(np.int64) + start)


def _get_weekday(dates: np.ndarray) -> np.ndarray:
    return (dates.astype("M8[D]").astype(np.int64) + 3) % 7  # 1970 began on a Thursday


_get_month = partial(_count_units, "M", "Y", 1)
DATE_PARTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "year": lambda dates: dates.astype("M8[Y]").astype(np.int64) + 1970,
    "season": lambda dates: np.array(["DJF", "MAM", "JJA", "SON"])[_get_month(dates) // 3 % 4],
    "quarter": lambda dates: (_get_month(dates) + 2) // 3,
    "month": _get_month,
    "day": partial(_count_units, "D", "M", 1),
    "dayofyear": partial(_count_units, "D", "Y", 1),
    "dayofweek": _get_weekday,
    "weekday": _get_weekday,
    "hour": partial(_count_units, "h", "D", 0),
    "minute": partial(_count_units, "m", "h", 0),
    "second": partial(_count_units, "s", "m", 0),
    "date": lambda dates: dates.astype("M8[D]"),
    "time": lambda dates: dates - dates.astype("M8[D]"),
}
