"""Tables of arrays that broadcast: mappings, NumPy arrays and files, pandas and Astropy objects."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fieldfit.errors import InputError
from fieldfit.tables.names import match_names
from fieldfit.tables.reader import (
    CHUNK_ROW_COUNT,
    IN_MEMORY_TITLE,
    Cells,
    Chunk,
    ColumnMetadata,
    TableReader,
    number_rows,
)


def open_mapping(
    arrays: Mapping[Any, Any], requested: Sequence[str] = (), path: Path | None = None
) -> TableReader:
    """Open a mapping from names to arrays. The requested Series are aligned by their index."""
    keys = list(arrays)
    names = list(map(str, keys))
    aligned = {}
    if not path and sum(hasattr(array, "iloc") for array in arrays.values()) > 1:
        used = [key for key in keys if match_names([str(key)], requested)]
        aligned = _align_series({key: arrays[key] for key in used})
    return _open_arrays(names, lambda i: (aligned if keys[i] in aligned else arrays)[keys[i]], path)


def open_array(values: Any, requested: Sequence[str], path: Path | None = None) -> TableReader:
    """Open a record array, one or two unnamed columns, or an image if `counts` is requested."""
    title = str(path or IN_MEMORY_TITLE)
    array = _to_array(values, title)
    is_image = "counts" in requested
    if array.dtype.names:
        return open_mapping({name: array[name] for name in array.dtype.names}, path=path)
    if array.ndim == 0 and array.dtype == object:
        raise InputError(
            f"A {type(values).__name__} is not a table. Give a path, a DataFrame, an xarray "
            "Dataset, an array, or a mapping from names to arrays."
        )
    if array.ndim < 2 or (array.shape[1:] == (1,) and not is_image):
        columns = {"y": array}
    elif array.shape[1:] == (2,) and not is_image:
        columns = {"y0": array[:, 0], "y1": array[:, 1]}
    elif array.ndim == 2 and (is_image or not requested):
        row_indices, column_indices = np.ogrid[: array.shape[0], : array.shape[1]]
        columns = {"y0": row_indices, "y1": column_indices, "counts": array}
    else:
        raise InputError(
            f"{title} is a bare array of shape {array.shape}, not (n,) or (n, 2). Give its columns "
            "names in a mapping or, if it is an image, set counts='counts'."
        )
    return replace(open_mapping(columns, path=path), default_columns=tuple(columns)[:2])


def open_numpy_file(path: Path, requested: Sequence[str], stack: ExitStack) -> TableReader:
    """Open an `.npy` or `.npz` file, which `stack` closes."""
    content = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(content, np.ndarray):
        return open_array(content, requested, path)
    stack.callback(content.close)
    if content.files == ["arr_0"]:  # what `np.savez(path, array)` writes
        return open_array(content["arr_0"], requested, path)
    return open_mapping(content, path=path)


def open_pandas(table: Any) -> TableReader:
    """Open a DataFrame or a Series. The named levels of its index are columns too."""
    if table.ndim == 1:
        name = "y" if table.name is None else str(table.name)
        return replace(open_pandas(table.to_frame(name)), default_columns=(name,))
    names = list(map(str, table.columns))
    levels = [name for name in table.index.names if name is not None and str(name) not in names]

    def load_column(index: int) -> Any:
        if index < len(names):
            return table.iloc[:, index]
        return table.index.get_level_values(levels[index - len(names)])

    return _open_arrays([*names, *map(str, levels)], load_column, None)


def open_astropy_table(table: Any, path: Path | None = None) -> TableReader:
    """Open an `astropy.table.Table`, with the units and descriptions of its columns."""
    metadata = {
        name: ColumnMetadata(str(column.info.unit or "") or None, column.info.description)
        for name, column in table.columns.items()
    }
    return replace(open_mapping(table.columns, path=path), metadata=metadata)


def iter_slices(
    shape: tuple[int, ...], is_chunked: bool
) -> Iterator[tuple[tuple[slice, ...], int]]:
    """Split an array of `shape` in C order, and yield each chunk's slices and row offset."""
    if not is_chunked or math.prod(shape) <= CHUNK_ROW_COUNT:
        yield (slice(None),) * len(shape), 0
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= CHUNK_ROW_COUNT)
    inner_size = math.prod(shape[axis + 1 :])
    step = CHUNK_ROW_COUNT // inner_size
    for outer_count, outer in enumerate(np.ndindex(shape[:axis])):
        for start in range(0, shape[axis], step):
            slices = [*(slice(index, index + 1) for index in outer), slice(start, start + step)]
            slices += [slice(None)] * (len(shape) - axis - 1)
            yield tuple(slices), (outer_count * shape[axis] + start) * inner_size


def flatten(array: np.ndarray, shape: tuple[int, ...], slices: tuple[slice, ...] = ()) -> Cells:
    """Broadcast a plain or masked array to `shape`, and return `slices` of it as a flat array."""
    if type(array) is not np.ndarray:
        data, mask = np.ma.getdata(array, subok=False), np.ma.getmaskarray(array)
        return np.ma.array(flatten(data, shape, slices), mask=flatten(mask, shape, slices))
    return np.ravel((array if array.shape == shape else np.broadcast_to(array, shape))[slices])


def _open_arrays(
    names: Sequence[str], load_column: Callable[[int], Any], path: Path | None
) -> TableReader:
    loaded: dict[int, np.ndarray] = {}

    def get_array(index: int) -> np.ndarray:
        if index not in loaded:
            loaded[index] = _to_array(load_column(index), f"Column {names[index]!r}")
        return loaded[index]

    def get_sizes(index: int) -> dict[int, int]:
        shape = get_array(index).shape
        return dict(enumerate(shape, -len(shape)))

    def iter_chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        arrays = list(map(get_array, indices))
        shapes = {array.shape for array in arrays}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
        for slices, row_offset in iter_slices(shape, is_chunked=path is not None):
            columns = [flatten(array, shape, slices) for array in arrays]
            # A copy stays valid if the memory-mapped file is rewritten.
            yield Chunk([c.copy() for c in columns] if path else columns, number_rows(row_offset))

    def is_categorical(index: int) -> bool:
        return not path and hasattr(getattr(load_column(index), "dtype", None), "categories")

    title = str(path or IN_MEMORY_TITLE)
    return TableReader(
        title, names, iter_chunks, get_sizes=get_sizes, is_categorical=is_categorical
    )


def _align_series(columns: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the Series among `columns` on the union of their indexes, if the indexes differ."""
    import pandas as pd

    series = {key: column for key, column in columns.items() if isinstance(column, pd.Series)}
    indexes = [column.index for column in series.values()]
    if all(index.equals(indexes[0]) for index in indexes):
        return {}
    has_array = any(np.ndim(columns[key]) for key in columns.keys() - series.keys())
    if has_array or not all(i.is_unique and i.isin(indexes[0]).any() for i in indexes):
        raise InputError(
            f"The Series {list(series)} have different indexes, by which the rows cannot be "
            "aligned. Join them in a DataFrame, or pair them by position with `.to_numpy()`."
        )
    frame = pd.concat(series.values(), axis="columns", sort=False, ignore_index=True)
    return {key: frame[index] for index, key in enumerate(series)}


def _to_array(values: Any, title: str) -> np.ndarray:
    """Return a plain or masked array, without a copy if `values` is one already."""
    if type(values) is np.ndarray:
        return values
    if hasattr(values, "set_auto_mask"):  # a netCDF4.Variable masks only when indexed
        values = values[...]
    elif hasattr(values, "toarray"):  # scipy.sparse
        values = values.toarray()
    elif hasattr(values, "unmasked"):  # astropy.utils.masked
        values = np.ma.array(np.asarray(values.unmasked), mask=values.mask)
    if type(values) is np.ndarray or (isinstance(values, np.ndarray) and np.ma.isMA(values)):
        return values
    if hasattr(getattr(values, "dtype", None), "na_value"):  # a pandas extension type
        return _convert_extension_array(getattr(values, "array", values))
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{title} holds lists of unequal length. Make them equal.") from None


def _convert_extension_array(array: Any) -> np.ndarray:
    if hasattr(array, "categories") and len(array.categories):
        values = _to_array(array.categories, IN_MEMORY_TITLE)[array.codes]
    elif hasattr(array, "to_dense"):
        values = array.to_dense()
    elif array.dtype.kind in "biuf":
        values = array.to_numpy(array.dtype.numpy_dtype, na_value=array.dtype.type(0))
    elif hasattr(array, "tz_convert"):
        values = array.tz_convert(None).to_numpy()
    elif hasattr(array, "to_timestamp"):  # periods become their start
        values = array.to_timestamp().to_numpy()
    else:
        values = array.to_numpy(object)
    return np.ma.array(values, mask=np.asarray(array.isna()))
