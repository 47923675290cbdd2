"""Reading tables: exactly the requested rows and columns, or an error that names the remedy.

`read` has the public functions. `formats` opens a table as a `TableReader`, with one `*_reader`
module for each family of formats, and `column` converts its cells to numbers, dates or labels.
"""

from fieldfit.tables.options import ReadOptions, TableOptions
from fieldfit.tables.read import (
    classify_columns,
    get_column_metadata,
    get_default_columns,
    get_group_coordinates,
    iter_chunks,
    iter_encoded_chunks,
    iter_frames,
    read_columns,
)
from fieldfit.tables.reader import ColumnMetadata, Columns, Table

__all__ = [
    "ColumnMetadata",
    "Columns",
    "ReadOptions",
    "Table",
    "TableOptions",
    "classify_columns",
    "get_column_metadata",
    "get_default_columns",
    "get_group_coordinates",
    "iter_chunks",
    "iter_encoded_chunks",
    "iter_frames",
    "read_columns",
]
