"""Parsing text as numbers, clock times and dates. An ambiguous cell is an error."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldfit.errors import InputError
from fieldfit.tables import patterns
from fieldfit.tables.arrow import match_regex, to_arrow_strings, to_numpy, to_text
from fieldfit.tables.options import ReadOptions
from fieldfit.tables.reader import Cells, TableReader

_MISSING_HINT = "If it marks a missing value, add it to read.missing."
_LABEL_HINT = "If this x or y holds labels, list it in categorical."
_DATE_FAULT = f"is not a date like the others. Set read.date_format. {_MISSING_HINT}"
_PART_FAULT = "is not a date, and a date part needs dates. Set read.date_format."
_COMPACT_DATE = r"^(\d{4})(\d\d)(\d\d)$"
# The range of years tells this from a Unix time.
_COMPACT_TIME = r"^((?:1[89]|2[01])\d\d)(\d\d)(\d\d)(\d\d)(\d\d)?(\d\d)?$"
_UTC_OFFSET = r" ?\(?(?:UTC|GMT) ?([-+])(\d\d?):?(\d\d)?\)?$"


class _CellError(Exception):
    """The cell at `index` cannot be parsed. `fault` continues a sentence that starts with it."""

    def __init__(self, index: int | np.integer, fault: str) -> None:
        self.index, self.fault = int(index), fault


class TextParser:
    """Parses the chunks of one column, whose first value determines its type."""

    def __init__(self, reader: TableReader, index: int, options: ReadOptions, requires_dates: bool):
        self.reader, self.name = reader, reader.names[index]
        self.missing = to_arrow_strings([*patterns.MISSING, *map(str.lower, options.missing)])
        self.decimal: str = options.decimal or ""
        self.date_format, self.requires_dates = options.date_format, requires_dates
        self.parse_text: Callable[[pa.Array], np.ndarray] | None = None
        self.is_day_first: bool | None = None
        self.is_inferred = False

    def infer_format(self, cells: Cells) -> bool:
        """Learn the type and the order of day and month from `cells`, and return whether known."""
        for sample in (cells[:100], cells):  # the first rows almost always suffice
            if not self.is_inferred and len(text := self._drop_missing(sample)[0]):
                self.parse_text = self.parse_text or self._select_parser(text[0].as_py())
                self.is_inferred = self.parse_text != self._parse_dates or self._infer_order(text)
        return self.is_inferred

    def parse(self, cells: Cells, get_row_number: Callable[[int], int]) -> np.ndarray:
        """Return one chunk as float64 or datetime64[us]."""
        text, is_present = self._drop_missing(cells)
        self.is_inferred = True  # later chunks must not change the format of those returned
        self.parse_text = self.parse_text or self._select_parser("0")
        try:
            values = self.parse_text(text)
        except _CellError as error:
            row_number = get_row_number(int(np.flatnonzero(is_present)[error.index]))
            raise InputError(
                f"{self.reader.title}, row {row_number}, column {self.name!r}: "
                f"{text[error.index].as_py()[:60]!r} {error.fault}{self.reader.bad_cell_hint}"
            ) from None
        if is_present.all():
            return values
        result = np.full(len(is_present), None, values.dtype)
        result[is_present] = values
        return result

    def _drop_missing(self, cells: Cells) -> tuple[pa.Array, np.ndarray]:
        """Return the trimmed cells that are not missing, and a mask of them."""
        text = pc.utf8_trim_whitespace(to_text(cells))
        is_present = pc.invert(pc.is_in(pc.ascii_lower(text), self.missing))
        text = text.filter(is_present) if is_present.false_count else text
        return text, to_numpy(is_present, bool)

    def _select_parser(self, cell: str) -> Callable[[pa.Array], np.ndarray]:
        is_date = self.requires_dates or re.match(patterns.DATE, cell)
        if self.date_format:
            with suppress(ValueError), warnings.catch_warnings(action="ignore"):
                datetime.strptime(cell, self.date_format)
                if is_date or not re.fullmatch(r"\d{1,5}", cell):  # short numbers stay numbers
                    return self._parse_formatted_dates
            if is_date and not re.match(r"\d{4}-\d\d-\d\d", cell):  # ISO 8601 needs no format
                return self._parse_formatted_dates
        if is_date:
            return self._parse_dates
        if re.match(patterns.CLOCK, cell):
            return _parse_clock_times
        return _parse_booleans if re.match(patterns.BOOLEAN, cell) else self._parse_numbers

    def _parse_numbers(self, text: pa.Array) -> np.ndarray:
        decimal = self.decimal or self.reader.default_decimal
        content = text.buffers()[2].to_pybytes() if len(text) else b""
        if {".": b",", ",": b"."}[decimal] not in content:
            with suppress(pa.ArrowInvalid):
                plain = text if decimal == "." else pc.replace_substring(text, ",", ".")
                values = to_numpy(plain.cast(pa.float64()), np.float64)
                self.decimal = decimal if decimal.encode() in content else self.decimal
                return values
        self.decimal = self.decimal or self._infer_decimal(text)
        decimal = self.decimal or "."
        detail = " with read.decimal=','" if decimal == "," else ""
        is_number = match_regex(text, patterns.get_number_pattern(decimal))
        _check_cells(is_number, f"is not a number{detail}. {_MISSING_HINT} {_LABEL_HINT}")
        separators = f"{patterns.SPACES}'’.,".replace(decimal, "")
        replacements = dict.fromkeys(separators, "") | {decimal: ".", "−": "-", "d": "e", "D": "e"}
        for old, new in replacements.items():
            if old != new and old.encode() in content:
                text = pc.replace_substring(text, old, new)
        return to_numpy(text.cast(pa.float64()), np.float64)

    def _infer_decimal(self, text: pa.Array) -> str:
        """Return the decimal mark that `text` requires, else the one that the table does."""
        fits_point, fits_comma = (match_regex(text, patterns.get_number_pattern(m)) for m in ".,")
        if (fits_point != fits_comma).any():
            return "." if fits_point.sum() >= fits_comma.sum() else ","
        ambiguous = np.flatnonzero(fits_point & match_regex(text, "[.,]"))
        if not len(ambiguous):
            return ""
        mark = "." if "." in text[ambiguous[0]].as_py() else ","
        if self.reader.is_decimal_certain or self.reader.default_decimal == mark:
            return self.reader.default_decimal
        fault = f"is ambiguous: {mark!r} may mark decimals or thousands. Set read.decimal."
        raise _CellError(ambiguous[0], fault)

    def _infer_order(self, text: pa.Array) -> bool:
        """Set `is_day_first` if `text` shows it, and return whether the dates can be parsed."""
        above_12 = r"(?:1[3-9]|2\d|3[01])"
        day_first_count = match_regex(text, rf"^{above_12}[-/.] ?\d\d?[-/.]").sum()
        month_first_count = match_regex(text, rf"^\d\d?[-/.] ?{above_12}[-/.]").sum()
        if day_first_count or month_first_count:
            self.is_day_first = bool(day_first_count >= month_first_count)
        return self.is_day_first is not None or not match_regex(text, patterns.YEAR_LAST).any()

    def _parse_dates(self, text: pa.Array) -> np.ndarray:
        if (dates := _cast_iso_dates(text)) is not None:
            return dates
        text = _replace(text, _COMPACT_DATE, r"\1-\2-\3")
        text = _replace(text, _COMPACT_TIME, r"\1-\2-\3T\4:\5:\6")
        text = _replace(text, r"(T\d\d(?::\d\d)?):+$", r"\1")
        is_date = match_regex(text, patterns.DATE)
        _check_cells(is_date[:1] | (not self.requires_dates), _PART_FAULT)
        _check_cells(is_date, _DATE_FAULT)
        if match_regex(text, patterns.YEAR_LAST).any():
            if self.is_day_first is None and not self._infer_order(text):
                fault = "is ambiguous: the day or the month may be first. Set read.date_format."
                _check_cells(~match_regex(text, r"^\d\d?[-/]\d"), fault)
                self.is_day_first = True  # which dots imply
            order = r"\3-\2-\1" if self.is_day_first else r"\3-\1-\2"
            text = _replace(text, patterns.YEAR_LAST, order)
            text = _replace(text, r"^((?:69|[7-9]\d)-\d)", r"19\1")  # the POSIX rule for centuries
            text = _replace(text, r"^(\d\d-\d)", r"20\1")
        # dateutil, which pandas calls, inverts the sign of UTC+2.
        text = _replace(_replace(text, _UTC_OFFSET, r"\1\2:\3"), r"([-+]\d\d?):$", r"\1:00")
        if (dates := _cast_iso_dates(text)) is not None:
            return dates
        # pandas would take a month above 12 for the day.
        _check_cells(~match_regex(text, r"^\d{4}[-/.](?:1[3-9]|[2-9]\d)"), _DATE_FAULT)
        # None means the format of the first date. Each format is slower than the one before.
        return _parse_with_pandas(text, ["ISO8601", None, "mixed"], _DATE_FAULT)

    def _parse_formatted_dates(self, text: pa.Array) -> np.ndarray:
        fault = f"does not match read.date_format={self.date_format!r}. {_MISSING_HINT}"
        return _parse_with_pandas(text, [self.date_format], fault)


def _replace(text: pa.Array, pattern: str, replacement: str) -> pa.Array:
    if not match_regex(text, pattern).any():  # matching is much faster than replacing
        return text
    return pc.replace_substring_regex(text, pattern, replacement)


def _check_cells(is_valid: np.ndarray, fault: str) -> None:
    if not is_valid.all():
        raise _CellError(is_valid.argmin(), fault)


def _parse_booleans(text: pa.Array) -> np.ndarray:
    _check_cells(match_regex(text, patterns.BOOLEAN), f"is neither true nor false. {_MISSING_HINT}")
    return match_regex(text, "^[tT]").astype(np.float64)


def _parse_clock_times(text: pa.Array) -> np.ndarray:
    _check_cells(match_regex(text, patterns.CLOCK), f"is not a time like 18:30. {_MISSING_HINT}")
    parts = pc.extract_regex(text, patterns.CLOCK)
    hour, minute, second = (
        to_numpy(pc.utf8_lpad(parts.field(name), 1, "0").cast(pa.float64()), np.float64)
        for name in ("hour", "minute", "second")
    )
    half = parts.field("half")
    hour = np.where(match_regex(half, "."), hour % 12 + 12 * match_regex(half, "[pP]"), hour)
    return np.asarray(hour + minute / 60 + second / 3600)


def _cast_iso_dates(text: pa.Array) -> np.ndarray | None:
    """Return the dates if all of them follow ISO 8601, with a zone or without."""
    for zone in ("UTC", None):
        with suppress(pa.ArrowInvalid):
            text[:1].cast(pa.timestamp("us", zone))  # fails early, since each failure is slow
            return to_numpy(text.cast(pa.timestamp("us", zone)), "M8[us]")
    return None


def _parse_with_pandas(text: pa.Array, formats: list[str | None], fault: str) -> np.ndarray:
    """Return the dates, each parsed with the first of `formats` that matches it."""
    import pandas as pd

    encoded = text.dictionary_encode()
    distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
    dates = np.full(len(distinct), "NaT", "M8[us]")
    with warnings.catch_warnings(action="ignore"):
        for date_format in formats:
            remaining = np.isnat(dates)
            parsed = pd.to_datetime(
                distinct[remaining], format=date_format, errors="coerce", utc=True
            )
            dates[remaining] = parsed.tz_convert(None).to_numpy("M8[us]")
    dates = dates[to_numpy(encoded.indices, np.int32)]
    _check_cells(~np.isnat(dates), fault)
    return np.asarray(dates)
