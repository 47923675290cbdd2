"""The driver's side of writing: scalars, shared chunks and metadata, in an order that is safe.

A flush has three stages, each durable before the next begins: the values of the runs, `kept`,
and `status`. So after a crash or a power cut, a run that is not pending has all of its values.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fieldfit.atomic import FileContent, replace_files
from fieldfit.store.chunks import RunIndex, encode_chunk, get_block_region, iter_blocks
from fieldfit.store.labels import to_text
from fieldfit.store.metadata import publish_metadata
from fieldfit.store.records import IndexedRecord, RunRecord, StoredArrays
from fieldfit.store.run_arrays import RunArrays
from fieldfit.store.scalar_table import ScalarTable
from fieldfit.store.tables import TableArray, TableValues, get_atom_arrays, get_table_arrays

COMMIT_KEYS = ("kept", "status")
"""The scalars that declare the others valid, in the order in which they are written."""


class StoreWriter:
    """Keeps a `ScalarTable` and its store in step. `maintenance.open_writer` creates one.

    Parameters
    ----------
    path
        The store, whose lock this process holds.
    scalar_table
        The scalars and the schema, which the writer changes in place.
    attributes
        `workflow` and `fingerprints`, which become attributes of the store as JSON.
    """

    def __init__(
        self, path: Path, scalar_table: ScalarTable, attributes: Mapping[str, Any]
    ) -> None:
        self.path, self.scalar_table, self.schema = path, scalar_table, scalar_table.schema
        self.attributes = attributes
        self._changed_blocks = set[RunIndex]()
        self._new_keys = set[str]()
        self._queued_tables = defaultdict[TableArray, dict[RunIndex, TableValues]](dict)
        self._removed_runs = list[RunIndex]()
        self._is_published = False

    @property
    def arrays(self) -> RunArrays:
        """What a worker needs to write runs. It is outdated once the store's axes change."""
        return RunArrays.from_schema(self.path, self.schema)

    def record_batch(self, records: Sequence[IndexedRecord]) -> None:
        """Take the values of some runs. They reach the store with the next `flush`."""
        if not records:
            return
        indices = np.array([index for index, _ in records])
        self._changed_blocks.update(map(tuple, (indices // self.schema.block_shape).tolist()))
        self._queue_tables([(index, r.arrays) for index, r in records if r.arrays is not None])
        self._removed_runs += [i for i, r in records if r.scalars.get("status") == "failed"]
        columns = defaultdict[str, dict[int, Any]](dict)
        for row, (_, record) in enumerate(records):
            for key, value in record.scalars.items():
                columns[key][row] = value
            for setting, value in record.chosen.items():
                key = self.schema.chosen.get(setting) or self._add_chosen(setting, value)
                columns[key][row] = to_text(value) if isinstance(value, list | tuple) else value
            for key, value in record.arrays.scalars.items() if record.arrays else ():
                columns[key][row] = value
        for key in sorted(columns, key=_get_commit_stage):  # a flush may follow a Ctrl-C
            rows = tuple(indices[list(columns[key])].T)
            self.scalar_table.scalars[key][rows] = list(columns[key].values())

    def flush(self) -> None:
        """Make all that was recorded durable, and publish the schema if it has changed."""
        value_keys = [key for key in self.schema.scalars if key not in COMMIT_KEYS]
        chunks = self._encode_scalars(value_keys, self._changed_blocks)
        chunks |= self._encode_scalars(self._new_keys, self._list_blocks())
        replace_files(chunks | self._prepare_tables())
        self._queued_tables.clear()
        self._new_keys.clear()
        if not self._is_published:
            attributes = {name: json.dumps(value) for name, value in self.attributes.items()}
            publish_metadata(self.path, self.schema, attributes)
            self._is_published = True
        for key in COMMIT_KEYS:
            replace_files(self._encode_scalars([key], self._changed_blocks))
        self._changed_blocks.clear()
        is_kept = self.scalar_table.scalars["kept"]
        self._remove_tables([index for index in self._removed_runs if not is_kept[index]])
        self._removed_runs.clear()

    def write_queued_tables(self) -> None:
        """Write the recorded tables ahead of the next `flush`, to free their memory."""
        replace_files(self._prepare_tables())
        self._queued_tables.clear()

    def mark_new(self, keys: Iterable[str]) -> None:
        """Have the next `flush` write every chunk of these scalars, which have none on disk.

        A missing chunk in a block of finished runs would count as lost.
        """
        self._new_keys.update(keys)
        self._is_published = False

    def discard(self, indices: Iterable[RunIndex]) -> None:
        """Remove the densities of these runs, and keep their scores."""
        indices = list(indices)
        record = RunRecord({"kept": False, "covered_mass": np.nan, "unresolved_mass": np.nan})
        self.record_batch([(index, record) for index in indices])
        self._removed_runs += indices
        self.flush()

    def reset_invalid_runs(self) -> None:
        """Make the runs that `scalar_table` found invalid pending on disk too, `status` first."""
        for keys in (["status"], self.schema.scalars):
            replace_files(self._encode_scalars(keys, self.scalar_table.invalid_blocks))
        self._remove_tables(self.scalar_table.lost + self.scalar_table.outdated)

    def _add_chosen(self, setting: str, example: Any) -> str:
        key = self.schema.add_chosen(setting, example)
        self.scalar_table.scalars[key] = self.schema.scalars[key].create_fill_array(
            self.schema.shape
        )
        self.mark_new([key])
        return key

    def _queue_tables(self, runs: list[tuple[RunIndex, StoredArrays]]) -> None:
        for view_index, view in enumerate(self.schema.views):
            view_runs = {index: run for index, run in runs if run.view_index == view_index}
            if not view_runs:
                continue
            for role, array in get_table_arrays(self.path, self.schema, view).items():
                if array.is_shared:
                    tables = {index: run.shared_tables[role] for index, run in view_runs.items()}
                    self._queued_tables[array].update(tables)
            atom_count = max(run.scalars["atom_count"] for run in view_runs.values())
            if atom_count > (view.atoms.count if view.atoms else 0):
                self._is_published = False
                self.schema.add_atoms(view, atom_count)
            for atom_index, arrays in enumerate(get_atom_arrays(self.path, self.schema, view)):
                values, masses = (self._queued_tables[array] for array in arrays)
                for index, run in view_runs.items():
                    if run.atoms and atom_index < len(run.atoms.values):
                        values[index] = run.atoms.values[atom_index]
                        masses[index] = run.atoms.masses[..., atom_index]
                    else:  # an interrupted attempt on other data may have left values
                        values[index] = masses[index] = np.nan

    def _prepare_tables(self) -> dict[Path, FileContent]:
        return {
            path: content
            for array, tables in self._queued_tables.items()
            for path, content in array.prepare_chunks(tables).items()
        }

    def _remove_tables(self, indices: list[RunIndex]) -> None:
        for view in self.schema.views if indices else ():
            atom_arrays = get_atom_arrays(self.path, self.schema, view)
            arrays = [*get_table_arrays(self.path, self.schema, view).values()]
            for array in arrays + [array for pair in atom_arrays for array in pair]:
                chunks = array.prepare_chunks(dict.fromkeys(indices, np.nan))
                if array.is_shared:
                    replace_files({path: chunks[path] for path in chunks if path.exists()})
                else:
                    for path in chunks:
                        path.unlink(missing_ok=True)

    def _list_blocks(self) -> list[RunIndex]:
        return list(iter_blocks(self.schema.shape, self.schema.block_shape))

    def _encode_scalars(
        self, keys: Iterable[str], block_indices: Iterable[RunIndex]
    ) -> dict[Path, FileContent]:
        schema, keys, chunks = self.schema, list(keys), dict[Path, FileContent]()
        for block_index in block_indices:
            region = get_block_region(block_index, schema.block_shape)
            for key in keys:
                values = self.scalar_table.scalars[key][region]
                chunk = schema.scalars[key].create_fill_array(schema.block_shape)
                chunk[tuple(map(slice, values.shape))] = values
                chunks[self.path / schema.get_scalar_file(key, block_index)] = encode_chunk(chunk)
        return chunks


def _get_commit_stage(key: str) -> int:
    return COMMIT_KEYS.index(key) + 1 if key in COMMIT_KEYS else 0
