"""Regular expressions for the values in cells, in syntax that Python and Arrow share."""

import re

MISSING = (
    *("", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "+nan", "nat", "null"),
    *("(null)", "\\n", "none", "nil", "missing", "-", "--", "---", "–", "—", ".", "?"),
)
SPACES = " \u00a0\u2009\u202f"


def get_number_pattern(decimal: str) -> str:
    """Return the pattern of a number with this decimal mark, whose digits may come in groups."""
    separator = f"[{',' if decimal == '.' else '.'}{SPACES}'’]"
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:{separator}\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}})"
    digits = rf"(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eEdD][-+]?\d+)?"
    return rf"^[-+−]?(?:{digits}|(?i:inf|infinity))$"


BOOLEAN = r"^(?i:true|false)$"
CLOCK = (
    r"^(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))?"
    rf"[{SPACES}]?(?P<half>(?i:[ap]m)?)$"
)
YEAR_LAST = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)\b"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
DATE = "|".join(
    [
        r"^\d{4}[-/.]\d\d?[-/.]\d\d?(?:\D|$)",
        r"^\d{4}-\d\d$",
        r"^\d{8}T\d",
        r"^\d\d?[-/.] ?\d\d?[-/.] ?\d{4}\b",
        r"^\d\d?[/.]\d\d?[/.]\d\d\b",  # with dashes, a short year comes first as often as last
        rf"^(?:[A-Z][a-z]+,? )?\d\d?[a-z.]{{0,2}}[-/ ]?{_MONTH},?[-/ ]?\d\d",
        rf"^(?:[A-Z][a-z]+,? )?{_MONTH}[-/ ]+\d\d?[a-z]{{0,2}},?[-/ ]\d\d",
        rf"^{_MONTH}[- ]\d{{4}}$",
    ]
)
_VALUE = re.compile(
    "|".join([get_number_pattern("."), get_number_pattern(","), BOOLEAN, CLOCK, DATE])
)


def is_value(cell: str) -> bool:
    """Return whether a cell looks like a number, a time or a date."""
    return bool(_VALUE.match(cell))


def is_word(cell: str) -> bool:
    """Return whether a cell is neither a value nor a missing-value token."""
    return not is_value(cell) and cell.lower() not in MISSING


def get_decimal_mark(cell: str) -> str:
    """Return the decimal mark that a number requires, or "" if it allows both.

    >>> [get_decimal_mark(cell) for cell in ("1,5", "1,234.5", "1,234", "12")]
    [',', '.', '', '']
    """
    marks = [mark for mark in ".," if re.match(get_number_pattern(mark), cell)]
    return marks[0] if len(marks) == 1 else ""
