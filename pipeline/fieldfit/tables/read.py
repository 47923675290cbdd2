"""The public functions, which read any kind of table."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from fieldfit.tables.categories import ColumnKind, classify_cells
from fieldfit.tables.column import ColumnConverter, defer_until_inferred
from fieldfit.tables.formats import open_table
from fieldfit.tables.names import find_column
from fieldfit.tables.options import ReadOptions, TableOptions
from fieldfit.tables.reader import (
    Cells,
    Chunk,
    ColumnMetadata,
    Columns,
    Table,
    TableReader,
    check_shapes,
)

if TYPE_CHECKING:
    import pandas as pd

_DEFAULT_OPTIONS = ReadOptions.model_construct()

type _Converters = Mapping[str, ColumnConverter]  # by output key, for the first columns of a chunk


def iter_chunks(
    table: Table,
    names: Sequence[str],
    labels: Sequence[str] | Mapping[str, str] = (),
    options: ReadOptions | None = None,
    *,
    allow_cross_join: bool = False,
) -> Iterator[Columns]:
    """Yield columns: a file's in chunks of about a million rows at most, others in one chunk.

    Parameters
    ----------
    table
        A path or a table in memory.
    names
        The columns to read as float64 (NaN where missing) or datetime64[us] in UTC (NaT).
    labels
        The columns to read as text, as written ("" where missing), even if they are in `names`.
        A mapping from output key to column name returns a column both ways.
    options
        The `read` setting, or `TableOptions` to apply `where` and `derive` too.
    allow_cross_join
        Whether columns may broadcast to more rows than the largest has, as query points do.

    Yields
    ------
    Columns
        At least one chunk, which may be empty. Arrays may be views: never write to them.
    """
    chunks = iter_encoded_chunks(table, names, labels, options, allow_cross_join=allow_cross_join)
    for columns, dictionaries in chunks:
        yield _decode_labels(columns, dictionaries)


def iter_encoded_chunks(
    table: Table,
    names: Sequence[str],
    labels: Sequence[str] | Mapping[str, str] = (),
    options: ReadOptions | None = None,
    *,
    allow_cross_join: bool = False,
) -> Iterator[tuple[Columns, dict[str, list[str]]]]:
    """Yield the chunks of `iter_chunks` with integer codes for labels, and each key's dictionary.

    A dictionary belongs to one chunk, and may have repeated and unused labels.
    """
    with _open_converters(table, names, labels, options, allow_cross_join) as (reader, converters):
        indices = [converter.index for converter in converters.values()]
        for chunk in defer_until_inferred(reader.iter_chunks(indices), [*converters.values()]):
            yield _convert_chunk(chunk, converters)


def read_columns(
    table: Table,
    names: Sequence[str],
    labels: Sequence[str] | Mapping[str, str] = (),
    options: ReadOptions | None = None,
    *,
    allow_cross_join: bool = True,
) -> Columns:
    """Return all rows of `iter_chunks`. Queries use this, so it allows a cross join by default.

    >>> read_columns({"Time": ["2013-02-01", None], "speed": 7}, ["time.dayofyear", "speed"])
    {'time.dayofyear': array([32., nan]), 'speed': array([7., 7.])}
    """
    first, *rest = iter_chunks(table, names, labels, options, allow_cross_join=allow_cross_join)
    if not rest:
        return first
    return {key: np.concatenate([chunk[key] for chunk in (first, *rest)]) for key in first}


def iter_frames(
    table: Table,
    names: Sequence[str],
    labels: Sequence[str] | Mapping[str, str] = (),
    options: ReadOptions | None = None,
    *,
    allow_cross_join: bool = False,
) -> Iterator[tuple[Columns, "pd.DataFrame"]]:
    """Yield each chunk of `iter_chunks`, and its rows with every column that adds no rows.

    In the frame, the cells of a text file stay as they were written.
    """
    import pandas as pd

    with _open_converters(table, names, labels, options, allow_cross_join) as (reader, converters):
        required = [converter.index for converter in converters.values()]
        sizes = {item for index in required for item in reader.get_sizes(index).items()}
        aligned = [
            index
            for index, name in enumerate(reader.names)
            if name not in reader.hidden_names
            and all(size == 1 for _, size in reader.get_sizes(index).items() - sizes if required)
        ]
        indices = sorted({*required, *aligned})
        header = [reader.names[index] for index in indices]
        for chunk in defer_until_inferred(
            reader.iter_chunks([*required, *indices]), [*converters.values()]
        ):
            stored = map(_to_pandas, chunk.columns[len(required) :])
            frame = pd.DataFrame(dict(enumerate(stored)), copy=True).set_axis(
                header, axis="columns"
            )
            yield _decode_labels(*_convert_chunk(chunk, converters)), frame


def get_default_columns(table: Table, options: ReadOptions | None = None) -> tuple[str, ...] | None:
    """Return y for a table that leaves no choice: one column, or two that have no names.

    >>> get_default_columns(np.zeros((5, 2))), get_default_columns({"speed": [1, 2]})
    (('y0', 'y1'), None)
    """
    with open_table(table, (), options or _DEFAULT_OPTIONS) as reader:
        return reader.default_columns


def get_column_metadata(
    table: Table, names: Sequence[str], options: ReadOptions | None = None
) -> dict[str, ColumnMetadata]:
    """Return what `table` declares about each of `names`. A date part has no metadata."""
    with _open_view(table, names, options or _DEFAULT_OPTIONS) as reader:
        columns = {name: find_column(reader, name) for name in names}
    return {
        name: (not part and reader.metadata.get(reader.names[index])) or ColumnMetadata()
        for name, (index, part) in columns.items()
    }


def classify_columns(
    table: Table, names: Sequence[str], options: ReadOptions | None = None
) -> dict[str, ColumnKind]:
    """Return whether each of `names` holds values or labels, judging by the first chunk.

    >>> classify_columns({"town": ["Leeds", "York"], "rain": ["0.5", "2"]}, ["town", "rain"])
    {'town': 'text', 'rain': 'values'}
    """
    options = options or _DEFAULT_OPTIONS
    with _open_converters(table, names, (), options, False) as (reader, converters):
        chunk = next(reader.iter_chunks([converter.index for converter in converters.values()]))
        kinds: dict[str, ColumnKind] = {}
        for (name, converter), cells in zip(converters.items(), chunk.columns, strict=True):
            if converter.part:
                kinds[name] = "text" if converter.part == "season" else "values"
            else:
                kinds[name] = classify_cells(cells, options)
                if kinds[name] == "values" and reader.is_categorical(converter.index):
                    kinds[name] = "declared"
    return kinds


def get_group_coordinates(
    table: Table, group_by: str, options: ReadOptions | None = None
) -> dict[str, dict[str, float | str]]:
    """Return each label's value of the coordinates that are constant within the groups.

    Only NetCDF, zarr and xarray tables have coordinates, such as a station's latitude.
    """
    with _open_view(table, [group_by], options or _DEFAULT_OPTIONS) as reader:
        group_index = find_column(reader, group_by)[0]
        dtypes = {
            name: reader.coordinate_dtypes[name]
            for index, name in enumerate(reader.names)
            if name in reader.coordinate_dtypes
            and index != group_index
            and reader.get_sizes(index) == reader.get_sizes(group_index)
        }
    coordinates = {}
    for name, dtype in dtypes.items():
        labels = [group_by] if dtype.kind in "iuf" else [group_by, name]
        columns = read_columns(table, [name], labels, options)
        rows = zip(columns[group_by].tolist(), columns[name].tolist(), strict=True)
        pairs = {(label, value) for label, value in rows if label and value == value}
        if len(pairs) == len(dict(pairs)):
            coordinates[name] = dict(sorted(pairs))
    return coordinates


@contextmanager
def _open_view(table: Table, names: Sequence[str], options: ReadOptions) -> Iterator[TableReader]:
    """Open `table`, with any `where` and `derive` of `options` applied. Only they load DuckDB."""
    if isinstance(options, TableOptions) and (options.where or options.derive):
        from fieldfit.tables.derived_reader import apply_expressions, list_source_names

        with open_table(table, list_source_names(names, options), options) as reader:
            yield apply_expressions(reader, options)
    else:
        with open_table(table, names, options) as reader:
            yield reader


@contextmanager
def _open_converters(
    table: Table,
    names: Sequence[str],
    labels: Sequence[str] | Mapping[str, str],
    options: ReadOptions | None,
    allow_cross_join: bool,
) -> Iterator[tuple[TableReader, _Converters]]:
    options = options or _DEFAULT_OPTIONS
    label_names = labels if isinstance(labels, Mapping) else {name: name for name in labels}
    requested = {name: name for name in names} | dict(label_names)
    with _open_view(table, list(requested.values()), options) as reader:
        converters = {
            key: ColumnConverter(reader, name, key in label_names, options)
            for key, name in requested.items()
        }
        check_shapes(reader, [c.index for c in converters.values()], allow_cross_join)
        yield reader, converters


def _convert_chunk(chunk: Chunk, converters: _Converters) -> tuple[Columns, dict[str, list[str]]]:
    columns, dictionaries = {}, {}
    for (key, converter), cells in zip(converters.items(), chunk.columns, strict=False):
        if converter.is_label:
            columns[key], dictionaries[key] = converter.encode_labels(cells, chunk.get_row_number)
        else:
            columns[key] = converter.convert(cells, chunk.get_row_number)
    return columns, dictionaries


def _decode_labels(columns: Columns, dictionaries: Mapping[str, list[str]]) -> Columns:
    return columns | {key: np.array(dictionaries[key], str)[columns[key]] for key in dictionaries}


def _to_pandas(cells: Cells) -> Cells:
    import pandas as pd

    if not isinstance(cells, np.ndarray):
        return cells.to_pandas()
    cells = cells.astype(cells.dtype.newbyteorder("="), copy=False)
    if np.ma.isMA(cells) and cells.dtype.kind in "iu":  # pandas would convert these to floats
        return pd.arrays.IntegerArray(np.ma.getdata(cells), np.ma.getmaskarray(cells))
    return cells
