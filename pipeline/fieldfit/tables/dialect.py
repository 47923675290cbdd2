"""The dialect of a text table, from its first lines: its delimiter, comments and typical row."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fieldfit.tables.names import match_names
from fieldfit.tables.options import ReadOptions
from fieldfit.tables.patterns import is_value

WHITESPACE = " "  # as a delimiter, any run of spaces and tabs
NO_DELIMITER = "\x1f"  # the delimiter of a single column
_VECTOR = r"[(\[{] *[-+.\d][-+.\deE]*(?:[,; \t]+[-+.\deE]+)* *[)\]}]"  # such as ( 1.5 , 2 )
_DELIMITERS = "\t;|,"  # by precedence: a table with one of them may have the later ones in cells
_NUMERIC_CELL = re.compile(r"(?<![^\s,;|])[-+−.]?\d")
_SAMPLE_ROW_COUNT = 40
_MAX_LINE_PREFIX = 2000  # characters of a line that are enough to show its delimiter


class TextRow(NamedTuple):
    """The cells of a row, and the indices of the lines that it spans."""

    cells: list[str]
    lines: range


class TextHead(NamedTuple):
    """The first lines of a text table, split into comments and rows."""

    title: str
    lines: list[str]
    comments: list[str]  # for each line, its text after the mark if it is a comment
    delimiter: str
    has_vectors: bool
    rows: list[TextRow]  # neither comments nor blank
    is_value_column: tuple[bool, ...]  # in the typical row
    first_line: int  # the index of the first typical row
    sample: list[list[str]]  # the cells of some rows from there on

    @property
    def width(self) -> int:
        return len(self.is_value_column)

    def count_blank_lines(self, start: int, stop: int) -> int:
        return sum(not line.strip(f" \t{self.delimiter}") for line in self.lines[start:stop])


def split_head(
    title: str, lines: list[str], requested: Sequence[str], options: ReadOptions
) -> TextHead:
    """Return the dialect and the rows of a table that starts with `lines`."""
    mark = get_comment_pattern("#%@\\" if options.comment is None else [options.comment])
    leading = re.compile(rf"[ \t]*(?!\\N\b)(?:{mark})+(.*)")
    comments = [(match[1].strip() or " ") if match else "" for match in map(leading.match, lines)]
    text = "\n".join("" if comment else line for line, comment in zip(lines, comments, strict=True))
    trailing_mark = get_comment_pattern([options.comment or "#"])
    text = re.sub(rf'(?m)(?<=\d)[ \t]*{trailing_mark}(?!\d)[^"\n]*$', "", text)
    has_vectors = bool(re.search(_VECTOR, text))
    # A line such as "#1001,1.5" is a row, or one that is commented out. Either shows the dialect.
    marked_row = re.compile(r"[#%@](?:\w+[,;|\t]|\d+ ).*\d" if options.comment is None else "(?!)")

    def get_lines(delimiters: str, with_marked: bool) -> list[str]:
        bare = (quote_vectors(text, delimiters) if has_vectors else text).split("\n")
        pairs = zip(lines, bare, strict=False)
        return [line if with_marked and marked_row.match(line) else rest for line, rest in pairs]

    delimiter = options.delimiter or _find_delimiter(
        get_lines(_DELIMITERS + WHITESPACE, with_marked=True), comments, requested
    )
    bare = get_lines(delimiter, with_marked=False)
    if delimiter == WHITESPACE:  # IPAC tables have bars in their header only
        bare = [line.replace("|", " ") if line.startswith("|") else line for line in bare]
    rows = [row for row in split_rows(bare, delimiter) if any(row.cells)]
    if any(map(marked_row.match, lines)) and not any(_find_typical_types(rows)):
        rows = [
            row
            for row in split_rows(get_lines(delimiter, with_marked=True), delimiter)
            if any(row.cells)
        ]

    types = _find_typical_types(rows)
    first = next((row.lines.start for row in rows if _get_types(row) == types), len(lines))
    data = [row.cells for row in rows if row.lines.start >= first and len(row.cells) == len(types)]
    return TextHead(title, lines, comments, delimiter, has_vectors, rows, types, first, _thin(data))


def get_comment_pattern(marks: Sequence[str]) -> str:
    """Return the pattern of any of `marks`, but not of a spreadsheet error such as #DIV/0!."""
    return rf"(?:{'|'.join(map(re.escape, filter(None, marks))) or '(?!)'})(?![A-Z/0]+[!?]|N/A)"


def quote_vectors(text: str, delimiters: str) -> str:
    """Return `text` with quotes around each bracketed vector that fills a cell."""
    other = "[^\n" + re.escape(delimiters.replace(WHITESPACE, " \t")) + "]"
    pattern = rf'("[^"]*")|(?<!{other}) *({_VECTOR})(?= *(?!{other}))'
    return re.sub(pattern, lambda match: match[1] or f'"{match[2]}"', text)


def split_rows(lines: Sequence[str], delimiter: str) -> Iterator[TextRow]:
    """Yield the rows of `lines` that are not blank."""
    if delimiter == WHITESPACE:
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    for cells in reader:
        if cells:
            yield TextRow([cell.strip() for cell in cells], range(start, reader.line_num))
        start = reader.line_num


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of one line."""
    return next((row.cells for row in split_rows([line], delimiter)), [])


def _find_delimiter(lines: Sequence[str], comments: Sequence[str], requested: Sequence[str]) -> str:
    """Return the delimiter that splits a typical row and the words above it equally.

    `lines` is empty where a line is a comment, and `comments` has the text of those.

    >>> _find_delimiter(["Wind, hourly", "speed;angle", "1,5;90"], ["", "", ""], [])
    ';'
    """
    text = "\n".join(line[:_MAX_LINE_PREFIX] for line in lines)
    masked = re.sub(r'(?<![^\s,;|])"(?:[^"]|"")*"', _abbreviate_quoted, text).split("\n")
    if not text.strip():
        return ","
    row, words_index = _find_typical_line(masked, comments)
    marks = "".join(mark for mark in _DELIMITERS if mark in row)
    plain = "" if words_index is None else masked[words_index].strip(" ")
    words = "" if words_index is None else lines[words_index] or comments[words_index]

    # Under a single name, "1,5", "2013-05-31 18:30" and "New York" are one cell each.
    is_one_name = plain and not re.search(f"[{marks or ' '}]", plain)
    is_one_value = (
        is_value(row.strip())
        and marks in ("", ",")
        and not re.search(r"[-/:]\d+,\S", row.strip()[1:])
    )
    is_requested = match_names([words], requested)
    is_one_label = not marks and (is_requested or not _NUMERIC_CELL.search(row))
    if (is_one_name or is_requested) and (is_one_value or is_one_label):
        return NO_DELIMITER
    for mark in marks:
        if (plain or words).rstrip(mark).count(mark) == row.rstrip(mark).count(mark) > 0:
            return mark
    if shared := [mark for mark in marks if mark in plain]:
        return shared[0]
    is_header = plain or match_names(words.split(), requested)
    has_equal_words = len((plain or words).split()) == len(row.split()) > 1
    if not marks or (is_header and has_equal_words and not re.search(r"[,;|] | [,;|]", row)):
        return WHITESPACE
    # Without a header, two numbers in a cell mean "1,5 2,5", or spaces mixed with tabs.
    pairs = [cell.split()[-2:] for cell in row.split(marks[0]) if ":" not in cell]
    has_merged_cells = any(len(pair) == 2 and all(map(is_value, pair)) for pair in pairs)
    return WHITESPACE if has_merged_cells and marks[0] in "\t," else marks[0]


def _find_typical_line(lines: Sequence[str], comments: Sequence[str]) -> tuple[str, int | None]:
    """Return a line of the kind with most cells in total, and the index of the words above it."""
    number_counts = [len(_NUMERIC_CELL.findall(line)) for line in lines]
    indices_by_kind = defaultdict(list)
    for index, line in reversed(list(enumerate(lines))):  # a later kind wins a tie
        if line.strip() and (number_counts[index] or not any(number_counts)):
            marks = tuple(mark for mark in _DELIMITERS if mark in line)
            indices_by_kind[number_counts[index], marks].append(index)

    def count_cells(indices: list[int]) -> int:
        return sum(number_counts[i] + sum(map(lines[i].count, _DELIMITERS)) for i in indices)

    indices = max(indices_by_kind.values(), key=count_cells)
    middle = indices[(len(indices) - 1) // 2]
    above = [
        index
        for index in range(middle)
        if not number_counts[index]
        and (lines[index].strip() or (comments[index].strip() and index < indices[-1]))
    ]
    # In a table of labels every line is words, and the header is the first.
    return lines[middle], above[-1 if number_counts[middle] else 0] if above else None


def _abbreviate_quoted(match: re.Match[str]) -> str:
    # Line breaks are kept, so that line indices stay valid.
    return ("0" if is_value(match[0][1:-1]) else "a") + "\n" * match[0].count("\n")


def _get_types(row: TextRow) -> tuple[bool, ...]:
    return tuple(map(is_value, row.cells))


def _find_typical_types(rows: Sequence[TextRow]) -> tuple[bool, ...]:
    """Return the pattern of values and words that accounts for the most values in `rows`."""
    counts = Counter(map(_get_types, reversed(_thin(rows))))
    return max(counts, key=lambda types: (sum(types) * counts[types], counts[types]), default=())


def _thin[T](rows: Sequence[T]) -> list[T]:
    """Return evenly spaced `rows` and the last ones, which may be all that follow a preamble."""
    step = len(rows) // _SAMPLE_ROW_COUNT + 1
    return [*rows[:-3:step], *rows[-3:]]
