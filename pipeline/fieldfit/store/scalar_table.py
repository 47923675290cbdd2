"""The scalars of every run in the driver's memory, and the check of a store that is resumed."""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldfit.store.chunks import (
    ChecksumError,
    RunIndex,
    get_block_region,
    list_indices,
    locate_run,
    verify_checksum,
)
from fieldfit.store.migrations import get_state_path
from fieldfit.store.packs import find_valid_offsets, get_pack_path
from fieldfit.store.reader import Store
from fieldfit.store.schema import StoreSchema
from fieldfit.store.tables import get_atom_arrays, get_table_arrays


class ScalarTable:
    """The scalars of every run. Loading them verifies every checksum, and writes nothing.

    Parameters
    ----------
    schema
        The schema to write: that of `store` after `extend`, or a new one.
    store
        The store to resume, if any.
    changed_datasets
        The names of the stored datasets whose data have changed.

    Attributes
    ----------
    scalars
        An array of `schema.shape` for each key of `schema.scalars`.
    lost
        The finished runs whose scalars or fit are missing or corrupt. They count as pending.
    outdated
        The runs of `changed_datasets` and of reassigned datasets. They count as pending.
    untabulated
        The kept runs whose fit is intact, but of which a table is missing or corrupt.
    invalid_blocks
        The blocks whose chunks on disk disagree with `scalars`, and must be written again.
    """

    def __init__(
        self, schema: StoreSchema, store: Store | None = None, changed_datasets: Container[str] = ()
    ) -> None:
        self.schema, self.store = schema, store
        self.scalars = {k: s.create_fill_array(schema.shape) for k, s in schema.scalars.items()}
        self.lost: list[RunIndex] = []
        self.outdated: list[RunIndex] = []
        self.untabulated: list[RunIndex] = []
        self.invalid_blocks: set[RunIndex] = set()
        if store is not None:
            self._load(store, changed_datasets)

    def find_runs_without_draws(self) -> NDArray[np.intp]:
        """Return the flat positions of the kept runs from before `draws` was added or raised."""
        if not self.schema.has_draws:
            return np.empty(0, np.intp)
        return np.flatnonzero(self.scalars["kept"] & np.isnan(self.scalars["ess"]))

    def _load(self, store: Store, changed_datasets: Container[str]) -> None:
        is_invalid = np.zeros(self.schema.shape, bool)
        stored_region = tuple(map(slice, store.schema.shape))
        for key in store.schema.scalars:
            blocks = store.read_valid_blocks(key)
            self.scalars[key][stored_region] = blocks.values
            self.invalid_blocks.update(blocks.corrupt_blocks)
            for block_index in blocks.missing_blocks + blocks.corrupt_blocks:
                is_invalid[get_block_region(block_index, self.schema.block_shape)] = True
        is_started = self.scalars["status"] != "pending"
        is_outdated = np.zeros_like(is_invalid)
        for position, name in enumerate(store.schema.datasets):
            is_reassigned = name != self.schema.datasets[position]
            is_outdated[position] = is_reassigned or name in changed_datasets
        is_kept = self.scalars["kept"] & is_started & ~is_invalid & ~is_outdated
        for index in self._find_invalid_fits(store, list_indices(is_kept)):
            is_invalid[index] = True
        has_tables = _find_tabulated_runs(store, is_kept & ~is_invalid, self.scalars)
        self.untabulated = list_indices(is_kept & ~is_invalid & ~has_tables)
        self.lost = list_indices(is_invalid & is_started)
        self.outdated = list_indices(is_outdated & is_started)
        is_invalid |= is_outdated
        for index in list_indices(is_invalid & is_started):
            self.invalid_blocks.add(locate_run(index, self.schema.block_shape)[0])
        for key, scalar in self.schema.scalars.items():
            self.scalars[key][is_invalid | ~is_started] = scalar.fill_value

    def _find_invalid_fits(self, store: Store, indices: list[RunIndex]) -> list[RunIndex]:
        if store.format_version == 1:
            return [index for index in indices if not _has_format_1_fit(store, index)]
        packs = defaultdict[int, dict[int, RunIndex]](dict)
        for index in indices:
            packs[int(self.scalars["pack"][index])][int(self.scalars["pack_offset"][index])] = index
        valid_indices = {
            runs[offset]
            for pack_id, runs in packs.items()
            for offset in find_valid_offsets(get_pack_path(store.path, pack_id), runs)
        }
        return [index for index in indices if index not in valid_indices]


def _has_format_1_fit(store: Store, index: RunIndex) -> bool:
    try:
        verify_checksum(get_state_path(store.path, index).read_bytes())
    except FileNotFoundError, ChecksumError:
        return False
    return True


def _find_tabulated_runs(
    store: Store, is_kept: NDArray[np.bool_], scalars: Mapping[str, NDArray[Any]]
) -> NDArray[np.bool_]:
    """Return a mask of the kept runs for which one view has all tables intact."""
    has_tables = np.zeros_like(is_kept)
    for view in store.schema.views:
        is_valid = is_kept & ~has_tables & (view.has_tables | np.isnan(scalars["covered_mass"]))
        for role, array in get_table_arrays(store.path, store.schema, view).items():
            is_required = is_valid if role == "density" else is_valid & ~np.isnan(scalars["ess"])
            is_valid = is_valid & ~is_required | array.find_valid_runs(is_required)
        for atom_index, arrays in enumerate(get_atom_arrays(store.path, store.schema, view)):
            has_atom = scalars["atom_count"] > atom_index
            for array in arrays:
                is_valid &= ~has_atom | array.find_valid_runs(is_valid & has_atom)
        has_tables |= is_valid
    return has_tables
