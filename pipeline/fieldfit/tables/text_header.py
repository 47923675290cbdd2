"""Finding the column names of a text table among its titles, comments and directives."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fieldfit.errors import InputError
from fieldfit.tables.dialect import NO_DELIMITER, WHITESPACE, TextHead, split_line
from fieldfit.tables.names import match_names
from fieldfit.tables.patterns import is_value, is_word
from fieldfit.tables.reader import ColumnMetadata

PLUMED_HEADER = "#! FIELDS "
_PROSE = re.compile(r"\S\s+(?:of|and|in|the|for|with|vs\.?|by|at|on|is|=)\s+\S|\w:\s")
_UNIT = re.compile(r"[(\[].*[)\]]|\w{1,3}/\w{1,3}|[°%].?|deg.*|[mkn]?[msg]|[hk]?Pa")
_LONG_WORD = re.compile(r"(?i)\b(?!units)[a-z]{5}")
_MAX_ROWS_BELOW_FIRST = 50  # searched for a header, where the first typical row is a title


class Header(NamedTuple):
    """Column names, and the lines that hold them."""

    names: list[str]
    lines: range
    is_comment: bool


def find_header(head: TextHead, requested: Sequence[str], header_line: int | None) -> Header | None:
    """Return the header, or None. Raise `InputError` if two lines are equally plausible."""
    if header_line == 0:
        return None
    candidates = list(_iter_candidates(head, check_prose=header_line is None))
    if header_line:
        on_line = [header for header in candidates if header.lines.start == header_line - 1]
        blank = Header([], range(header_line - 1, header_line), is_comment=False)
        return max(on_line, key=lambda h: _rank(head, h, requested), default=blank)
    if declared := _find_declared_header(head):
        return declared

    plain = [header for header in candidates if _is_plain_header(head, header)]
    plausible = [header for header in candidates if _is_plausible(head, header, plain, requested)]
    if not plausible:
        return None
    best = max(plausible, key=lambda header: _rank(head, header, requested))
    for other in candidates:
        if _is_conflict(head, best, other, requested, other in plausible):
            upper, lower = sorted([best.lines.start + 1, other.lines.start + 1])
            raise InputError(
                f"{head.title}: rows {upper} and {lower} may both be the header. Set "
                "read.header_line, or split the file if it holds two tables."
            )
    return best


def iter_comment_names(comment: str, delimiter: str, check_prose: bool) -> Iterator[list[str]]:
    """Yield the ways to split a comment into names. Its delimiter may differ from the rows'."""
    text = re.sub(r"^!? ?(FIELDS\s|(?i:columns|fields):)", "", comment)
    for mark in dict.fromkeys([delimiter, ",", WHITESPACE]):
        is_prose = text == comment and mark in (WHITESPACE, NO_DELIMITER) and _PROSE.search(text)
        if not (check_prose and is_prose) and (names := split_line(text, mark)):
            yield names


def find_periods(lines: Sequence[str]) -> dict[str, ColumnMetadata]:
    """Return the periods that PLUMED declares with `#! SET min_NAME` and `#! SET max_NAME`."""
    values = dict(re.findall(r"(?m)^#! SET (\S+) +(\S+)", "\n".join(lines)))
    periods = {}
    for name in (key.removeprefix("min_") for key in values if key.startswith("min_")):
        # A grid file sets the limits of its axes too, and says which of them are periodic.
        if f"max_{name}" in values and values.get(f"periodic_{name}") != "false":
            low, high = (_parse_multiple_of_pi(values[f"{end}_{name}"]) for end in ("min", "max"))
            periods[name] = ColumnMetadata(period=(low, high))
    return periods


def _parse_multiple_of_pi(text: str) -> float:
    factor, pi, divisor = text.lower().partition("pi")
    factor = factor.rstrip("*") + ("1" if factor in ("", "+", "-") else "")
    return float(factor) * (math.pi if pi else 1) / float(divisor.lstrip("/") or 1)


def _find_declared_header(head: TextHead) -> Header | None:
    """Return the names that PLUMED, Grace (.xvg) or SExtractor directives declare."""
    preamble = head.lines[: head.first_line]
    for index, line in enumerate(preamble):
        if line.startswith(PLUMED_HEADER):
            return Header(line.split()[2:], range(index, index + 1), is_comment=True)
    text = "\n".join(preamble)
    names = {int(n) + 1: name for n, name in re.findall(r'(?m)^@ *s(\d+) +legend +"(.*)"', text)}
    if names and len(names) == head.width - 1:
        names[0] = "".join(re.findall(r'(?m)^@ *xaxis +label +"(.*)"', text)[:1])
    else:
        names = {int(n) - 1: name for n, name in re.findall(r"(?m)^# +(\d+) +(\S+)", text)}
        # Numbered notes have no such names, and a vector column skips numbers.
        is_catalog = all(re.fullmatch(r"[A-Z][A-Z\d_]*", name) for name in names.values())
        is_last = re.search(r"(?m)^# +\d+ .*[#\s]*\Z", text)
        if 0 not in names or not is_last or not (len(names) == head.width or is_catalog):
            return None
        if any(row.lines.start < head.first_line for row in head.rows[:1]):
            return None
    last = max(index for index, line in enumerate(preamble) if line.startswith(("#", "@")))
    return Header([names.get(i, "") for i in range(head.width)], range(last, last + 1), True)


def _iter_candidates(head: TextHead, check_prose: bool) -> Iterator[Header]:
    """Yield every reading of a line above the data as names, padded to the width if it fits."""
    filled_width = max((len(_trim(cells)) for cells in head.sample), default=0)
    first_cells = [cells[0] for cells in head.sample]
    has_row_index = all(map(str.isdecimal, first_cells)) and all(
        int(a) < int(b) for a, b in pairwise(first_cells)
    )

    def pad(names: list[str]) -> list[str]:
        trimmed = _trim(names)
        fits = filled_width <= len(trimmed) <= head.width
        return trimmed + [""] * (head.width - len(trimmed)) if fits else names

    above_count = sum(row.lines.start <= head.first_line for row in head.rows)
    for position, (cells, lines) in enumerate(head.rows[: above_count + _MAX_ROWS_BELOW_FIRST]):
        line = head.lines[lines.start]
        if position >= above_count and any(map(is_value, cells)):
            continue
        if check_prose and head.delimiter == WHITESPACE and _PROSE.search(re.sub('".*"', "", line)):
            continue
        if len(uncommented := re.split(r"\s# ", line)) > 1:
            yield Header(pad(split_line(uncommented[0], head.delimiter)), lines, is_comment=False)
        # R and pandas give the column of row labels no name.
        is_short = head.delimiter in " \t" and len(cells) == filled_width - 1
        is_indexed = is_short and (has_row_index or line.startswith('"'))
        yield Header(pad(["", *cells] if is_indexed else cells), lines, is_comment=False)
    for index, comment in enumerate(head.comments[: head.first_line]):
        if comment and not head.lines[index].startswith(("@", "#! SET ", "\\")):
            for names in iter_comment_names(comment, head.delimiter, check_prose):
                yield Header(pad(names), range(index, index + 1), is_comment=True)
        if comment and head.delimiter != WHITESPACE:  # a first name such as "# of cars"
            names = split_line(head.lines[index], head.delimiter)
            yield Header(pad(names), range(index, index + 1), is_comment=True)


def _is_plain_header(head: TextHead, header: Header) -> bool:
    """Return whether `header` is a row of words above the data, with the width of the data."""
    is_words = not any(map(is_value, header.names)) and set(header.names) != {"nan"}
    is_above = header.lines.start <= head.first_line
    return not header.is_comment and is_words and is_above and len(header.names) == head.width


def _is_plausible(
    head: TextHead, header: Header, plain: Sequence[Header], requested: Sequence[str]
) -> bool:
    """Return whether more than its word count suggests that `header` names the columns."""
    matches = match_names(header.names, requested)
    start = header.lines.start
    # A line such as "Temperature 300" is metadata, unlike "site,2019,2020".
    is_metadata = (
        len(matches) < 2 and any(map(is_value, header.names)) and not any(map(is_value, matches))
    )
    # A line may hold a requested name by chance. Then the true header follows, and is not units.
    competing_lines = [
        other.lines.start
        for other in plain
        if other.lines.start > start
        and any(map(is_word, other.names))
        and not any(map(_UNIT.fullmatch, other.names))
    ]
    if _is_shifted(head, header):
        return False
    if not header.is_comment:
        has_competing_line = any(
            is_metadata or head.count_blank_lines(start, i) for i in competing_lines
        )
        return not has_competing_line and (bool(matches) or header in plain)
    has_delimiter = head.delimiter != WHITESPACE and head.delimiter in head.lines[start]
    later_comments = " ".join(head.comments[header.lines.stop : head.first_line])
    is_last = not competing_lines and (has_delimiter or not _LONG_WORD.search(later_comments))
    return len(header.names) == head.width and not is_metadata and (len(matches) > 1 or is_last)


def _rank(head: TextHead, header: Header, requested: Sequence[str]) -> tuple[int, ...]:
    """Return a key that is largest for the likeliest header."""
    start = header.lines.start
    return (
        *_count_matches(header, requested),
        len(header.names) == head.width,
        not any(map(is_value, header.names)),
        not header.is_comment,
        len(set(filter(is_word, header.names))),
        # A blank line sets off a title, and units follow a plain header.
        start if header.is_comment else -head.count_blank_lines(start, head.first_line),
    )


def _count_matches(header: Header, requested: Sequence[str]) -> tuple[int, int]:
    return len(match_names(header.names, requested)), len(set(header.names) & set(requested))


def _is_conflict(
    head: TextHead, best: Header, other: Header, requested: Sequence[str], is_plausible: bool
) -> bool:
    """Return whether `other` puts the requested columns elsewhere, or heads rows above `best`."""
    counts = _count_matches(best, requested)
    if other.lines == best.lines or not counts[0] or _count_matches(other, requested) != counts:
        return False
    indices = match_names(other.names, requested)
    start, stop = sorted([other.lines.start, best.lines.start])
    is_set_off = head.count_blank_lines(start, stop) > 0
    between = [row.cells for row in head.rows if other.lines.start < row.lines.start < stop]
    if between and len(between[0]) == len(other.names):
        has_values = any(is_value(between[0][index]) for index in indices.values())
        if has_values and (is_value(between[0][0]) or not is_set_off):
            return True
    is_alike = other.is_comment == best.is_comment and len(other.names) == len(best.names)
    is_adjacent = is_plausible and is_alike and not is_set_off
    return is_adjacent and indices != match_names(best.names, requested)


def _is_shifted(head: TextHead, header: Header) -> bool:
    """Return whether labels are aligned with padded rows, and leave the first column out."""
    row = head.lines[head.first_line] if head.sample else ""
    first_cell = re.match(r"\s*\S+\s", row)
    indent = re.match(r"[#%]? {4,}", head.lines[header.lines.start])
    is_padded = head.delimiter == WHITESPACE and "  " in row and header.names[0] != ""
    return bool(
        is_padded and first_cell and indent and first_cell.end() + 1 < indent.end() < len(row)
    )


def _trim(cells: list[str]) -> list[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]
