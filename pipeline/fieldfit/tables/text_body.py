"""The rows of a text table: comments are blanked, and Arrow parses each block once."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, pairwise

import pyarrow as pa
from pyarrow import csv as arrow_csv

from fieldfit.errors import InputError
from fieldfit.tables import dialect
from fieldfit.tables.dialect import WHITESPACE, TextHead, split_line, split_rows
from fieldfit.tables.options import ReadOptions
from fieldfit.tables.patterns import is_value, is_word
from fieldfit.tables.reader import Chunk
from fieldfit.tables.text_header import PLUMED_HEADER, Header, iter_comment_names

FOOTER_HINT = "If the table ends above this row, set read.footer_lines."
_SENTINEL = "\x03"
_TOTAL = re.compile(r"(?i)(?:(?:grand )?totals?|sum|summe|average|mean):?")
_MAX_SUMMARY_ROW_COUNT = 5


class TextBody:
    """Parses the lines from index `start` on.

    Every `text` here starts with a line break, and `line_number` is that of its first line.
    """

    def __init__(
        self,
        head: TextHead,
        names: list[str],
        start: int,
        header: Header | None,
        options: ReadOptions,
    ) -> None:
        self.head, self.names, self.start, self.options = head, names, start, options
        self.delimiter = head.delimiter
        self.has_comment_header = bool(header and header.is_comment and not options.names)
        self.name_pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, names))})(?!\w)")
        first_cells = [cells[0] for cells in head.sample]
        self.starts_with_label = any(map(is_word, first_cells))
        self.starts_with_integer = all(map(str.isdecimal, first_cells))
        # A label may start with % or @, so in that case only the marks of the preamble count.
        used = {line.lstrip()[:1] for line in head.lines[:start]}
        marks = ["#", *(mark for mark in "%@" if mark in used or not self.starts_with_label)]
        self.marks = marks if options.comment is None else [options.comment]

    def iter_chunks(self, blocks: Iterable[str], indices: Sequence[int]) -> Iterator[Chunk]:
        """Yield the cells of the columns at `indices`, as they are written."""
        requested = [self.names[index] for index in indices]
        line_number = self.start + 1
        for text, following in pairwise(chain(self._iter_sections(blocks), [""])):
            if self.has_comment_header and text.startswith(f"\n{PLUMED_HEADER}"):
                self.names = text.split("\n", 2)[1].split()[2:]
                if absent := set(requested) - set(self.names):
                    raise self._make_error(
                        line_number, f"the new header has no column {min(absent)!r}. {FOOTER_HINT}"
                    )
                indices = list(map(self.names.index, requested))
            rows = self._clean(text, line_number)
            if not following and self.options.footer_lines is None and len(self.names) > 1:
                self._check_last_rows(rows, line_number, 0 in indices)
            get_row_number = partial(self._get_row_number, rows, line_number)
            yield Chunk(self._parse(rows, line_number, indices), get_row_number)
            line_number += text.count("\n") - 1

    def _iter_sections(self, blocks: Iterable[str]) -> Iterator[str]:
        """Yield the text from `start` on, split where a restarted PLUMED run writes a header."""
        skip_count = self.start
        for block in blocks:
            if skip_count:
                *skipped, block = block.split("\n", skip_count)
                skip_count -= len(skipped)
            is_split = self.has_comment_header and PLUMED_HEADER in block
            for section in re.split(f"(?m)^(?={PLUMED_HEADER})", block) if is_split else [block]:
                yield f"\n{section}"

    def _clean(self, text: str, line_number: int) -> str:
        """Return `text` in Arrow's dialect, with comments and rows of bare delimiters blanked."""
        delimiter = re.escape(self.delimiter)
        if self.delimiter == WHITESPACE:
            text = text.replace("\t", " ")
            while "  " in text:
                text = text.replace("  ", " ")
            text = text.replace("\n ", "\n").replace(" \n", "\n")
        elif '"' in text and f'{self.delimiter}"' not in text:
            text = text.replace(f'{self.delimiter} "', f'{self.delimiter}"')

        comment = dialect.get_comment_pattern(self.marks)
        initials = re.escape("".join(mark[:1] for mark in self.marks))
        filler = rf"\n(?=[ \t{delimiter}{initials}])(?:[ \t{delimiter}]+|[ \t]*({comment}.*))(?=\n)"
        # Matches up to a quoted cell that does not end within the range.
        unquoted = re.compile(rf'(?:[^"]++|(?<![\n{delimiter}])"|"(?:[^"]|"")*+")*+')
        parts, start, position = [], 0, 0
        for match in re.finditer(filler, text):
            position = end.end() if (end := unquoted.match(text, position, match.start())) else 0
            if position == match.start() and self._is_skipped(match, line_number):
                parts.append(text[start : match.start() + 1])
                start = position = match.end()
        text = "".join([*parts, text[start:]])

        text = dialect.quote_vectors(text, self.delimiter) if self.head.has_vectors else text
        return self._strip_trailing_comments(text)

    def _is_skipped(self, match: re.Match[str], line_number: int) -> bool:
        """Return whether a line that looks like a comment is one, or raise if that is unclear."""
        if not (line := match[1]) or self.options.comment or line.startswith("#!"):
            return True
        if self.has_comment_header and self._is_other_header(line):
            fault = "this header differs from the first. Split the file, or set read.comment"
        elif line[1:2] in " \t#" or len(cells := split_line(line, self.delimiter)) != len(
            self.names
        ):
            return True
        elif self.delimiter == WHITESPACE:  # where any comment may have as many words as a row
            return not (self.starts_with_label and any(map(is_value, cells)))
        elif self.starts_with_integer and cells[0][1:].isdecimal():
            fault = f"{cells[0]!r} may be a label. Set read.comment='' if so, or read.comment"
        else:
            return not self.starts_with_label
        line_number += match.string.count("\n", 0, match.start())
        raise self._make_error(line_number, f"{fault}={line[0]!r} to skip the row.")

    def _is_other_header(self, line: str) -> bool:
        """Return whether a comment looks like the header with columns reordered or replaced."""
        return bool(self.name_pattern.search(line)) and any(
            names != self.names
            and len(names) == len(self.names)
            and (len(set(names) & set(self.names)) > 1 or names[0] == self.names[0])
            for names in iter_comment_names(line.lstrip("#% "), self.delimiter, check_prose=True)
        )

    def _strip_trailing_comments(self, text: str) -> str:
        """Remove a comment that follows a row's last cell, unless it may be part of a label."""
        mark, delimiter = self.marks[0], re.escape(self.delimiter)
        is_certain = self.options.comment or any(self.head.is_value_column[-1:])
        if not mark or mark not in text or not (is_certain or self.delimiter == WHITESPACE):
            return text
        leading = (
            rf'(?:(?:"(?:[^"\n]|"")*+"|[^{delimiter}\n]*+){delimiter}){{{len(self.names) - 1}}}'
        )
        last = rf'(?:"[^"\n]*"|[^{delimiter}\n"]+?|(?= *{re.escape(mark)} ))'
        space = r"[ \t]*" if is_certain else " "
        comment = dialect.get_comment_pattern([mark])
        return re.sub(rf"(\n{leading}{last}){space}{comment}.*", r"\1", text)

    def _parse(self, text: str, line_number: int, indices: Sequence[int]) -> list[pa.Array]:
        keys = list(map(str, range(len(self.names))))
        used = list({keys[index] for index in (*indices, -1)})
        # A last row shows whether a quote was left open, and so consumed the rest.
        data = f"{text}{self.delimiter * (len(keys) - 1)}{_SENTINEL}\n".encode()
        with suppress(pa.ArrowInvalid):
            table = arrow_csv.read_csv(
                pa.py_buffer(data),
                arrow_csv.ReadOptions(
                    column_names=keys, use_threads=False, block_size=len(data) + 1
                ),
                arrow_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(used, pa.large_string()), include_columns=used
                ),
            )
            if table[keys[-1]][-1].as_py() == _SENTINEL:
                return [table[keys[index]].combine_chunks()[:-1] for index in indices]
        raise self._locate_error(text, line_number)

    def _get_row_number(self, text: str, line_number: int, index: int) -> int:
        rows = split_rows(text.split("\n")[1:], self.delimiter)
        return line_number + next(islice(rows, index, None)).lines.start

    def _check_last_rows(self, text: str, line_number: int, is_first_requested: bool) -> None:
        """Raise `InputError` for totals or notes that have the width of a row."""
        above, *lines = text.rstrip().rsplit("\n", _MAX_SUMMARY_ROW_COUNT)
        expects_value = any(self.head.is_value_column[:1]) and not is_first_requested
        for index, line in enumerate(lines):
            label = line.partition(self.delimiter)[0].strip(' "')
            is_note = expects_value and re.match(r"[^\W\d]{3}", label) and is_word(label)
            is_summary = (is_note or _TOTAL.fullmatch(label)) and label not in self.options.missing
            # An odd number of quotes ends a cell that has line breaks.
            if is_summary and text.count(label) == 1 and line.count('"') % 2 == 0:
                fault = f"{label[:60]!r} may start a summary. {FOOTER_HINT} If not, set it to 0."
                raise self._make_error(line_number + above.count("\n") + index, fault)

    def _locate_error(self, text: str, line_number: int) -> InputError:
        """Return the error for the first row of `text` that Arrow cannot parse."""
        lines = text.split("\n")[1:]
        start, fault = 0, "a quote is not closed. Close it or remove it."
        with suppress(csv.Error):  # the quoted cell is too long
            for row in split_rows([*lines, ""], self.delimiter):
                if row.lines.stop > len(lines):
                    break
                if len(row.cells) != len(self.names):
                    fault = (
                        f"expected {len(self.names)} cells, found {len(row.cells)}. Quote cells "
                        "that hold the delimiter, or set read.delimiter, read.header_line or, for "
                        f"notes among the rows, read.comment. {FOOTER_HINT}"
                    )
                    break
                start = row.lines.stop
        start = next((index for index in range(start, len(lines)) if lines[index]), start)
        return self._make_error(line_number + start, fault)

    def _make_error(self, line_number: int, fault: str) -> InputError:
        return InputError(f"{self.head.title}, row {line_number}: {fault}")
