"""Opening a text table: its dialect, its header and the line on which its rows start."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, compress, islice

from fieldfit.errors import InputError
from fieldfit.tables.dialect import NO_DELIMITER, WHITESPACE, TextHead, split_head
from fieldfit.tables.names import match_names
from fieldfit.tables.options import ReadOptions
from fieldfit.tables.patterns import get_decimal_mark, is_value, is_word
from fieldfit.tables.reader import TableReader, make_default_names
from fieldfit.tables.streams import iter_line_blocks
from fieldfit.tables.text_body import FOOTER_HINT, TextBody
from fieldfit.tables.text_header import Header, find_header, find_periods

MAX_HEAD_LINE_COUNT = 1000
_HEADER_HINT = " If the header is misread, set read.header_line, read.names or read.delimiter."
# "<0.5" and "2 kg" are bad values, but "14n" is an RDB type and "1/s" a unit.
_VALUE_START = re.compile(r"(?!\d+[sdn]$|1/[a-z])[^\w#]*\d|#")
_MAX_HEAD_SIZE = 2**20
_MAX_ANNOTATION_ROW_COUNT = 4  # types, units, statistics and a rule


def open_text(
    title: str, text_blocks: Iterator[str], requested: Sequence[str], options: ReadOptions
) -> TableReader:
    """Open a text table. The `requested` names tell its header from a title."""
    blocks = iter_line_blocks(text_blocks, options.footer_lines or 0)
    head_blocks: list[str] = []
    while sum(map(len, head_blocks)) < _MAX_HEAD_SIZE and (block := next(blocks, "")):
        head_blocks.append(block)
    text = "".join(head_blocks)
    skipped_count = max((options.header_line or 0) - 1, 0)
    lines = text[:_MAX_HEAD_SIZE].split("\n", skipped_count + MAX_HEAD_LINE_COUNT)[:-1]
    if "\0\0" in "".join(lines[:1]) or text.count("\0", 0, 3000) > len(text[:3000]) / 4:
        raise InputError(
            f"{title} is not text in UTF-8, UTF-16 or Windows-1252. Set read.encoding."
        )
    lines = [line if index >= skipped_count else "" for index, line in enumerate(lines)]

    head = split_head(title, lines, requested, options)
    header = find_header(head, () if options.names else requested, options.header_line)
    default_names = make_default_names(head.width)
    # y0, y1, ... also name the columns under a comment, which may be a title.
    if header and header.is_comment and match_names(default_names, requested):
        header = header if match_names(header.names, requested) else None
    names = list(options.names or (header.names if header else default_names))
    if not names:
        raise InputError(f"{title} holds no table. Check that it was saved completely.")
    start = _skip_annotations(head, header) if header else _find_first_row(head, options)
    while not header and start and re.match(r"#\w.*\d", lines[start - 1]):
        start -= 1  # `TextBody` tells a row such as "#1001,1.5" from a comment
    is_single_column = len(names) == head.width == 1 and not options.delimiter
    delimiter = NO_DELIMITER if is_single_column else head.delimiter
    body = TextBody(head._replace(delimiter=delimiter), names, start, header, options)

    max_default_count = 1 if header or options.names else 2
    decimals = {get_decimal_mark(cell) for cells in head.sample for cell in cells} - {""}
    return TableReader(
        title,
        names,
        partial(body.iter_chunks, chain(head_blocks, blocks)),
        default_columns=tuple(names) if len(names) <= max_default_count else None,
        metadata=find_periods(lines[: head.first_line]),
        default_decimal=min(decimals) if len(decimals) == 1 else "," if delimiter == ";" else ".",
        is_decimal_certain=len(decimals) == 1,
        missing_column_hint=_HEADER_HINT,
        bad_cell_hint=f" {FOOTER_HINT}",
    )


def _skip_annotations(head: TextHead, header: Header) -> int:
    """Return the index of the line after `header` and its rows of units, types or dashes."""
    start = header.lines.stop
    below = (row for row in head.rows if row.lines.start >= header.lines.stop)
    for cells, lines in islice(below, _MAX_ANNOTATION_ROW_COUNT):
        value_word_count = sum(map(is_word, compress(cells, head.is_value_column)))
        # One word in a column of values may be a bad value, unless the rest of the row is empty.
        is_only_word = head.width > 1 and value_word_count == sum(map(is_word, cells)) == 1
        is_units = value_word_count > 1 or is_only_word
        has_value = any(_VALUE_START.match(cell) or is_value(cell) for cell in cells)
        is_rule = re.fullmatch(r"[-=+:]*[-=]{4}[-=+:]*", "".join(cells))
        is_ipac = head.delimiter == WHITESPACE and head.lines[lines.start].startswith("|")
        if has_value or not (is_units or is_rule or is_ipac):
            break
        start = lines.stop
    return start


def _find_first_row(head: TextHead, options: ReadOptions) -> int:
    """Return the index of the first line of data in a table without a header."""
    for row in head.rows:
        is_data = len(row.cells) == head.width or all(map(is_value, row.cells))
        if is_data and options.header_line == 0:
            return row.lines.start
        if row.lines.start == head.first_line or (is_data and not all(map(is_word, row.cells))):
            break
    else:
        return head.first_line
    below = [cells for cells in head.sample if cells is not row.cells]
    is_doubtful = any(map(is_word, compress(row.cells, head.is_value_column)))
    # pandas names columns 0, 1, ..., and writes every float with a point or an exponent.
    numbers = row.cells[1:] if row.cells[0] == "" else row.cells
    is_range = numbers == [str(index) for index in range(len(numbers))]
    if is_range and below and (head.delimiter != WHITESPACE or head.width == 1):
        columns = list(zip(*below, strict=True))[-len(numbers) :]
        if any(not any(re.fullmatch(r"-?\d+", cell) for cell in column) for column in columns):
            return row.lines.stop
        is_doubtful = len(numbers) > 1 or "0" not in columns[0]
    if is_doubtful:
        raise InputError(
            f"{head.title}, row {row.lines.stop} may be a header or data. Set read.header_line=0 "
            f"for data, or read.header_line={row.lines.stop} and read.names."
        )
    return row.lines.start
