"""Conversions between Arrow and NumPy, through buffers: the usual ones import pandas."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldfit.tables.reader import Cells


def to_arrow_strings(texts: Sequence[str]) -> pa.Array:
    """Return Python strings as an Arrow array."""
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)


def to_numpy(array: pa.Array, dtype: type | str) -> np.ndarray:
    """Return the values of a fixed-width array. They are undefined where it is null."""
    if pa.types.is_boolean(array.type):
        array = array.cast(pa.uint8())
    if not len(array):
        return np.empty(0, dtype)
    offset = array.offset * array.type.byte_width
    return np.frombuffer(array.buffers()[1], dtype, len(array), offset)


def match_regex(text: pa.Array, pattern: str) -> np.ndarray:
    """Return which strings contain a match of `pattern`."""
    return to_numpy(pc.match_substring_regex(text, pattern), bool)


def to_cells(array: pa.Array) -> Cells:
    """Return numbers and times as a NumPy array, masked where null, and other types as text."""
    if pa.types.is_dictionary(array.type):
        if pa.types.is_string_view(array.type.value_type):  # which Arrow cannot index
            array = array.cast(pa.dictionary(array.type.index_type, pa.large_string()))
        array = array.dictionary_decode()
    dtype = array.type
    if pa.types.is_boolean(dtype):
        values = to_numpy(array, bool)
    elif pa.types.is_integer(dtype) or pa.types.is_floating(dtype):
        kind = "f" if pa.types.is_floating(dtype) else "iu"[pa.types.is_unsigned_integer(dtype)]
        values = to_numpy(array, f"{kind}{dtype.byte_width}")
    elif pa.types.is_timestamp(dtype):
        values = to_numpy(array, f"M8[{dtype.unit}]")
    elif pa.types.is_date(dtype):
        values = to_numpy(array.cast(pa.timestamp("ms")), "M8[ms]")
    elif pa.types.is_time(dtype) or pa.types.is_duration(dtype):
        values = to_numpy(array, f"i{dtype.byte_width}").astype(f"m8[{dtype.unit}]")
    elif pa.types.is_nested(dtype) or isinstance(dtype, pa.BaseExtensionType):
        return to_arrow_strings(["" if item is None else str(item) for item in array.to_pylist()])
    else:
        text = array.cast(pa.large_string())
        return text.fill_null(to_arrow_strings([""])[0]) if text.null_count else text
    return np.ma.array(values, mask=to_numpy(array.is_null(), bool)) if array.null_count else values


def to_text(cells: Cells) -> pa.Array:
    """Return cells of any type as Arrow strings, which are empty where the cell is missing."""
    if not isinstance(cells, np.ndarray):
        return cells
    items = list(cells) if cells.dtype.kind == "m" else cells.tolist()
    return to_arrow_strings([item if type(item) is str else _format_item(item) for item in items])


def _format_item(item: object) -> str:
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    text = str(item).removesuffix(".0")
    return "" if text in ("None", "nan", "NaT", "<NA>", "--") else text
