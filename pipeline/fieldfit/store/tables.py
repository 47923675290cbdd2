"""The chunks of an array that holds a *table* for each run: its values on the store's axes."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fieldfit.store.chunks import (
    ChecksumError,
    KeyEncoding,
    RunIndex,
    encode_chunk,
    get_block_region,
    list_indices,
    locate_run,
    read_chunk,
    verify_checksum,
)
from fieldfit.store.schema import StoreSchema
from fieldfit.store.variables import View

type TableValues = NDArray[np.float64] | float


@dataclass(frozen=True)
class TableArray:
    """`density` or a band, or the part of an array of point masses that belongs to one atom."""

    directory: Path
    keys: KeyEncoding
    block_shape: RunIndex
    table_shape: tuple[int, ...]
    atom_index: int | None = None

    @property
    def is_shared(self) -> bool:
        """Whether runs share chunks. Only the driver writes those."""
        return prod(self.block_shape) > 1

    def get_path(self, block_index: RunIndex) -> Path:
        atom_position = () if self.atom_index is None else (self.atom_index,)
        chunk_index = block_index + (0,) * len(self.table_shape) + atom_position
        return self.directory / self.keys.format_key(chunk_index)

    def read_table(self, index: RunIndex) -> NDArray[np.float64]:
        """Return one run's table. Raises `FileNotFoundError` or `ChecksumError`."""
        block_index, offset = locate_run(index, self.block_shape)
        return np.array(self._read_block(block_index)[offset])

    def prepare_chunks(
        self, tables: Mapping[RunIndex, TableValues]
    ) -> dict[Path, Callable[[], bytes]]:
        """Return a function for each affected chunk, which encodes it with `tables` inserted."""
        blocks = defaultdict[RunIndex, dict[RunIndex, TableValues]](dict)
        for index, table in tables.items():
            block_index, offset = locate_run(index, self.block_shape)
            blocks[block_index][offset] = table
        return {
            self.get_path(block_index): partial(self._encode_block, block_index, block_tables)
            for block_index, block_tables in blocks.items()
        }

    def find_valid_runs(self, is_requested: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return a mask of the requested runs whose tables are present and intact."""
        is_valid = np.zeros_like(is_requested)
        indices = list_indices(is_requested)
        for block_index in {locate_run(index, self.block_shape)[0] for index in indices}:
            part = is_valid[get_block_region(block_index, self.block_shape)]
            with suppress(FileNotFoundError, ChecksumError):
                if self.is_shared:
                    block = self._read_block(block_index).reshape(*self.block_shape, -1)
                    part[...] = ~np.isnan(block[tuple(map(slice, part.shape))]).all(axis=-1)
                else:
                    verify_checksum(self.get_path(block_index).read_bytes())
                    part[...] = True
        return is_valid & is_requested

    def _read_block(self, block_index: RunIndex) -> NDArray[np.float64]:
        values = read_chunk(self.get_path(block_index), "float64")
        return values.reshape(self.block_shape + self.table_shape)

    def _encode_block(self, block_index: RunIndex, tables: Mapping[RunIndex, TableValues]) -> bytes:
        if not self.is_shared:
            (table,) = tables.values()
            return encode_chunk(np.broadcast_to(np.asarray(table, np.float64), self.table_shape))
        try:
            block = self._read_block(block_index).copy()
        except FileNotFoundError, ChecksumError:
            block = np.full(self.block_shape + self.table_shape, np.nan)
        for offset, table in tables.items():
            block[offset] = table
        return encode_chunk(block)


def get_table_arrays(store: Path, schema: StoreSchema, view: View) -> dict[str, TableArray]:
    """Return the arrays of `view`, by role."""
    shape = tuple(schema.axes[dim].cell_count for dim in view.dims)
    return {
        role: TableArray(store / name, schema.grid_keys, view.block_shape, shape)
        for role, name in view.arrays.items()
    }


def get_atom_arrays(
    store: Path, schema: StoreSchema, view: View
) -> list[tuple[TableArray, TableArray]]:
    """Return the array of values and that of masses, for each point mass that `view` can hold."""
    if (atoms := view.atoms) is None:
        return []
    x_shape = tuple(schema.axes[dim].cell_count for dim in view.x_dims)
    return [
        (
            TableArray(store / atoms.value, schema.grid_keys, atoms.block_shape, (), atom_index),
            TableArray(
                store / atoms.mass, schema.grid_keys, atoms.block_shape, x_shape, atom_index
            ),
        )
        for atom_index in range(atoms.count)
    ]
