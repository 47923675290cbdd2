"""Spreadsheets, through calamine. A sheet is read as text, since it has titles and footers too."""

import csv
import io
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from python_calamine import CalamineWorkbook

from fieldfit.tables.names import select_member
from fieldfit.tables.options import ReadOptions
from fieldfit.tables.reader import TableReader
from fieldfit.tables.text_reader import MAX_HEAD_LINE_COUNT, open_text


def open_workbook(path: Path, requested: Sequence[str], options: ReadOptions) -> TableReader:
    """Open the sheet that `options.path` names, or the only one that has the requested columns."""
    with CalamineWorkbook.from_path(path) as workbook:
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False)
            for name in workbook.sheet_names
        }
    words = {
        name: [cell for row in rows for cell in row if isinstance(cell, str)]
        for name, sheet in sheets.items()
        if (rows := sheet.to_python(nrows=MAX_HEAD_LINE_COUNT))
    }
    name = select_member(str(path), words, requested, options.path)
    text = io.StringIO()
    text.write("\n" * (sheets[name].start or (0, 0))[0])  # line numbers stay those of the sheet
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(map(_format_cell, row) for row in sheets[name].to_python())
    options = options.model_copy(update={"delimiter": ","})
    return open_text(f"{path}, sheet {name!r}", iter([text.getvalue()]), requested, options)


def _format_cell(cell: object) -> str:
    if isinstance(cell, timedelta):
        cell = cell / timedelta(hours=1)
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
