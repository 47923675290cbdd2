"""CSV output in chunks, whose text a spreadsheet will not run as a formula."""

import csv
import io
from collections.abc import Iterable
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

FORMULA_PATTERN = r"^\s*[=+@-]|^[\t\r]"
SIGNED_NUMBER_PATTERN = r"(?i)^ *[+-]([\d.,: ]*(e[+-]?\d+)?|inf(inity)?|nan) *$"


def write_csv(frames: Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    """Write `frames` as one UTF-8 table. Text that looks like a formula gets an apostrophe."""
    for index, frame in enumerate(frames):
        if index == 0:
            header = io.StringIO()
            names = _escape_formulas(pa.array(list(map(str, frame.columns))))
            csv.writer(header, lineterminator="\r\n").writerow(names.to_pylist())
            file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
        _write_rows(frame, file)


def _write_rows(frame: pd.DataFrame, file: IO[bytes]) -> None:
    columns = [_escape_formulas(pa.array(column, from_pandas=True)) for _, column in frame.items()]
    needs_quotes = any(
        pc.any(pc.match_substring_regex(column, '[",\r\n]')).as_py()
        for column in columns
        if _is_text(column)
    )
    style = "needed" if needs_quotes else "none"  # "needed" quotes all text, even that of numbers
    options = arrow_csv.WriteOptions(include_header=False, quoting_style=style)
    arrow_csv.write_csv(pa.table(columns, list(map(str, range(len(columns))))), file, options)


def _is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string())


def _escape_formulas(column: pa.Array) -> pa.Array:
    if pa.types.is_nested(column.type):
        column = pa.array([None if cell is None else str(cell) for cell in column.to_pylist()])
    elif pa.types.is_dictionary(column.type) or pa.types.is_binary(column.type):
        column = column.cast(pa.string())
    if not _is_text(column):
        return column
    is_formula = pc.and_not(
        *(pc.match_substring_regex(column, p) for p in (FORMULA_PATTERN, SIGNED_NUMBER_PATTERN))
    )
    if not pc.any(is_formula).as_py():
        return column
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
