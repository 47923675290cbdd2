"""Formats that Arrow reads: Parquet, Feather, JSON Lines, and Arrow and Polars objects."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from fieldfit.errors import InputError
from fieldfit.tables.arrow import to_arrow_strings, to_cells
from fieldfit.tables.reader import (
    CHUNK_ROW_COUNT,
    IN_MEMORY_TITLE,
    Cells,
    Chunk,
    ColumnMetadata,
    Table,
    TableReader,
    number_rows,
)
from fieldfit.tables.streams import iter_line_blocks

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def open_parquet(path: Path) -> TableReader:
    """Open a file, or a directory whose `key=value` subdirectories add text columns."""
    import pyarrow.parquet as pq

    def open_file(file: Path) -> pq.ParquetFile:
        return pq.ParquetFile(
            file,
            pre_buffer=False,  # with `buffer_size`, keeps whole row groups out of memory
            buffer_size=2**20,
            coerce_int96_timestamp_unit="us",  # nanoseconds overflow outside 1677-2262
            page_checksum_verification=True,
        )

    def iter_batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        for file, keys in partitions.items():
            with open_file(file) as content:
                stored = [name for name in names if name in content.schema_arrow.names]
                if absent := set(names) - {*stored, *keys}:
                    raise InputError(f"{file} has no column {min(absent)!r}, unlike the others.")
                for batch in content.iter_batches(CHUNK_ROW_COUNT, columns=stored):
                    for name in set(names) - set(stored):
                        value = to_arrow_strings([keys[name].replace(_HIVE_NULL, "")])[0]
                        batch = batch.append_column(name, pa.repeat(value, len(batch)))
                    yield batch

    partitions = _list_partitions(path) if path.is_dir() else {path: {}}
    first_file, first_keys = next(iter(partitions.items()))
    with open_file(first_file) as content:
        fields = list(content.schema_arrow)
        fields += [(key, pa.string()) for key in first_keys if key not in content.schema.names]
    return _open_batches(str(path), pa.schema(fields), iter_batches)


def open_feather(path: Path) -> TableReader:
    """Open a file in Arrow's IPC format."""
    schema = pa.ipc.open_file(path).schema

    def iter_batches(names: list[str]) -> Iterator[pa.RecordBatch]:
        options = pa.ipc.IpcReadOptions(included_fields=list(map(schema.get_field_index, names)))
        with pa.ipc.open_file(path, options=options) as file:
            yield from map(file.get_batch, range(file.num_record_batches))

    return _open_batches(str(path), schema, iter_batches)


def open_json_lines(title: str, blocks: Iterator[str]) -> TableReader:
    """Open text with one JSON object per line. The first block determines the column names."""
    from pyarrow.json import ReadOptions, read_json

    def parse_block(text: str) -> pa.Table:
        if "NaN" in text:  # which Python writes for a missing float, although JSON has none
            text = re.sub(r'("(?:[^"\\]|\\.)*+")|NaN', lambda match: match[1] or "null", text)
        data = text.encode()
        try:
            table = read_json(pa.py_buffer(data), ReadOptions(False, block_size=len(data) + 1))
        except pa.ArrowInvalid as error:
            raise InputError(
                f"{title} is not valid JSON Lines: {error}. Write one object per line, with one "
                "type per key and null for missing values."
            ) from None
        return table.flatten()

    def iter_batches(names: list[str]) -> Iterator[pa.Table]:
        yield first
        for table in tables:
            for name in set(names) - set(table.column_names):
                table = table.append_column(name, pa.nulls(len(table)))
            yield table

    tables = (parse_block(text) for text in iter_line_blocks(blocks) if text.strip())
    first = next(tables)
    return _open_batches(title, first.schema, iter_batches)


def open_arrow(table: Table) -> TableReader:
    """Open an Arrow or Polars table. A lazy frame computes only the requested columns."""
    if hasattr(table, "collect"):
        schema = pa.table(table.clear().collect()).schema
        return _open_batches(
            IN_MEMORY_TITLE, schema, lambda names: [pa.table(table.select(names).collect())]
        )
    content = pa.table(table)
    return _open_batches(IN_MEMORY_TITLE, content.schema, lambda _: [content])


def _list_partitions(directory: Path) -> dict[Path, dict[str, str]]:
    """Return the data files under `directory`, each with its partition keys."""
    partitions = {}
    for file in sorted(directory.rglob("*")):
        parts = file.relative_to(directory).parts
        is_hidden = any(part[0] in "._" and "=" not in part for part in parts)
        if file.is_file() and not is_hidden:
            pairs = (part.split("=", 1) for part in parts[:-1] if "=" in part)
            partitions[file] = {unquote(key): unquote(value) for key, value in pairs}
    # A Delta table keeps the files of deleted rows.
    if not partitions or (directory / "_delta_log").exists():
        raise InputError(f"{directory} is not a plain Parquet or zarr directory. Name a file.")
    return partitions


def _open_batches(
    title: str,
    schema: pa.Schema,
    iter_batches: Callable[[list[str]], Iterable[pa.RecordBatch | pa.Table]],
) -> TableReader:
    def iter_chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        fields = [schema.field(index) for index in indices]
        row_offset = 0
        for batch in iter_batches(list(dict.fromkeys(field.name for field in fields))):
            if len(batch):
                columns = [_convert_column(batch[field.name], field) for field in fields]
                yield Chunk(columns, number_rows(row_offset))
                row_offset += len(batch)
        if not row_offset:
            yield Chunk([to_cells(pa.nulls(0, field.type)) for field in fields], number_rows(0))

    metadata = {
        field.name: ColumnMetadata(
            *(field.metadata.get(key, b"").decode() or None for key in (b"units", b"long_name"))
        )
        for field in schema
        if field.metadata
    }
    hidden_names = [name for name in schema.names if name.startswith("__index_level_")]
    return TableReader(title, schema.names, iter_chunks, None, metadata, hidden_names=hidden_names)


def _convert_column(array: pa.Array | pa.ChunkedArray, field: pa.Field) -> Cells:
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    # Periods are an extension type once pandas has registered it, and annotated integers before.
    if getattr(array.type, "extension_name", "") == "pandas.period":
        array, frequency = array.storage, array.type.freq
    elif (field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
        frequency = json.loads(field.metadata[b"ARROW:extension:metadata"])["freq"]
    else:
        return to_cells(array)
    import pandas as pd

    ordinals = array.fill_null(pd.NaT.value).to_numpy()
    return pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).to_timestamp().to_numpy()
