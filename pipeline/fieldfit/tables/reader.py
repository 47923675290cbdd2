"""The interface that every format implements."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fieldfit.errors import InputError

type Table = Any
"""A path, a pandas, Polars, xarray or Arrow object, an array, or a mapping from names to arrays."""

type Columns = dict[str, np.ndarray]
"""Flat read-only arrays of one length: float64, datetime64[us] in UTC, or text for labels."""

type Cells = Any
"""One column as it is stored: a flat NumPy array, masked or not, or an Arrow array of strings."""

CHUNK_ROW_COUNT = 2**20
MAX_CROSS_JOIN_ROW_COUNT = 10**8
IN_MEMORY_TITLE = "The table"


class Chunk(NamedTuple):
    """Consecutive rows of some columns."""

    columns: list[Cells]
    get_row_number: Callable[[int], int]  # from an index in the chunk to the number in a message


@dataclass(frozen=True)
class ColumnMetadata:
    """What a table declares about a column. `period` is the interval of a periodic variable."""

    units: str | None = None
    long_name: str | None = None
    period: tuple[float, float] | None = None

    @property
    def attributes(self) -> dict[str, str]:
        """The CF attributes that the table declares."""
        attributes = {"units": self.units, "long_name": self.long_name}
        return {key: text for key, text in attributes.items() if text}


@dataclass(frozen=True)
class TableReader:
    """An open table. Its functions take indices into `names`, and `iter_chunks` runs once."""

    title: str
    names: Sequence[str]
    iter_chunks: Callable[[Sequence[int]], Iterator[Chunk]]  # yields at least one chunk
    default_columns: tuple[str, ...] | None = None  # y, where the user names none
    metadata: Mapping[str, ColumnMetadata] = field(default_factory=dict)
    default_decimal: str = "."  # the decimal mark that is usual in such a table
    is_decimal_certain: bool = False  # whether some of its numbers allow no other mark
    missing_column_hint: str = ""  # sentences that end an error message
    bad_cell_hint: str = ""
    hidden_names: Container[str] = ()  # aliases and internal columns, which `iter_frames` omits
    is_categorical: Callable[[int], bool] = lambda _: False  # by its declared type
    coordinate_dtypes: Mapping[str, np.dtype] = field(default_factory=dict)  # non-index ones
    # For columns that broadcast: the size of each named dimension, or of each axis from the last.
    get_sizes: Callable[[int], Mapping[Any, int]] = lambda _: {}


def number_rows(row_offset: int) -> Callable[[int], int]:
    """Return `Chunk.get_row_number` for a chunk that follows `row_offset` rows."""
    return lambda index: row_offset + index + 1


def make_default_names(column_count: int) -> tuple[str, ...]:
    """Return the names of columns that have none."""
    return ("y",) if column_count == 1 else tuple(f"y{index}" for index in range(column_count))


def check_shapes(reader: TableReader, indices: Sequence[int], allow_cross_join: bool) -> None:
    """Raise `InputError` unless the columns broadcast to an acceptable number of rows."""
    sizes = {reader.names[index]: reader.get_sizes(index) for index in indices}
    if all(a == b for a, b in pairwise(sizes.values())):
        return
    shapes = {name: tuple(column.values()) for name, column in sizes.items()}
    joint = {item for column in sizes.values() for item in column.items() if item[1] != 1}
    if len(joint) > len(dict(joint)):
        raise InputError(
            f"{reader.title} has columns of shapes {shapes}. Give them the same length, or shapes "
            "that broadcast."
        )
    row_count = math.prod(size for _, size in joint)
    is_cross_join = row_count > max(map(math.prod, shapes.values()), default=1)
    if is_cross_join and (row_count > MAX_CROSS_JOIN_ROW_COUNT or not allow_cross_join):
        raise InputError(
            f"{reader.title} has columns of shapes {shapes} on different dimensions, which would "
            f"pair every value with every other in {row_count:,} rows. Give them the same shape "
            "and dimensions, for example with `.ravel()`."
        )
