"""Telling a column of labels from one of numbers or dates, by its type and its first cells."""

import re
import warnings
from datetime import datetime
from typing import Literal

import numpy as np

from fieldfit.tables import patterns
from fieldfit.tables.options import ReadOptions
from fieldfit.tables.reader import Cells

type ColumnKind = Literal["values", "text", "boolean", "declared"]
"""Numbers or dates; words; false and true; or values that the table declares categorical."""

SAMPLE_SIZE = 1000
MAX_QUANTITY_LABELS = 20
"""More distinct cells such as "12 kg" or "$5" than this are numbers that failed to parse."""
_QUANTITY = re.compile(r"[^\w\s]{0,3} ?\d[\d.,' ]*[^\d]{0,6}")


def classify_cells(cells: Cells, options: ReadOptions) -> ColumnKind:
    """Return the kind of a column that starts with `cells`. It is text if words predominate.

    Distinct cells are counted, so a frequent token for a missing number does not make it text.

    >>> classify_cells(np.array(["MM", "MM", "MM", "1.5", "2"]), ReadOptions())
    'values'
    """
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biufMm":
        return "boolean" if cells.dtype.kind == "b" else "values"

    from fieldfit.tables.arrow import to_text  # numeric arrays do not import Arrow

    missing = {*patterns.MISSING, *map(str.lower, options.missing)}
    distinct: set[str] = set()
    for sample in (cells[:SAMPLE_SIZE], cells):  # sorted rows may start with one value, or none
        if len(distinct) < 3:
            texts = map(str.strip, to_text(sample).unique()[:SAMPLE_SIZE].to_pylist())
            distinct = {text for text in texts if text.lower() not in missing}
    if distinct and all(re.match(patterns.BOOLEAN, text) for text in distinct):
        return "boolean"
    words = [text for text in distinct if not patterns.is_value(text)]
    if options.date_format:
        words = [text for text in words if not _matches_format(text, options.date_format)]
    if 2 * len(words) <= len(distinct):
        return "values"
    quantity_count = sum(bool(_QUANTITY.fullmatch(text)) for text in words)
    return "values" if quantity_count > max(MAX_QUANTITY_LABELS, len(words) / 2) else "text"


def _matches_format(text: str, date_format: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            datetime.strptime(text, date_format)
    except ValueError:
        return False
    return True
