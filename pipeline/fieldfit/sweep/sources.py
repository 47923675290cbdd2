"""A workflow's sources of data: finding them, naming them, and reading them in chunks."""

import glob
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from fieldfit.errors import InputError, suggest_name
from fieldfit.store.labels import GROUP_SEPARATOR
from fieldfit.sweep.folds import FOLD_KEY
from fieldfit.sweep.interrupts import FileNotVisibleError
from fieldfit.sweep.workflow import TABLE_ORIGIN, Workflow
from fieldfit.tables import (
    ColumnMetadata,
    Columns,
    ReadOptions,
    Table,
    get_column_metadata,
    get_group_coordinates,
    iter_encoded_chunks,
)

POOLED_NAME, TABLE_NAME = "pooled", "data"
GROUP_KEY = "\0group"  # in a chunk, of the labels of `group_by`; no column can have this name
TABLE_DIRECTORY_SUFFIXES = (".zarr", ".parquet")
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
MAX_METADATA_ATTEMPTS = 10


class FileStamp(NamedTuple):
    """What shows that a file has changed, without reading it."""

    size: int
    modified_ns: int


@dataclass(frozen=True)
class DataSource:
    """A source of datasets: a file, all the files of a pool, or a table in memory."""

    name: str
    origin: str  # the path relative to the workflow, which identifies the source in a store
    files: tuple[Path, ...]
    columns: tuple[str, ...]
    group_columns: tuple[str, ...]
    fold_column: str | None
    read_options: ReadOptions
    categorical: tuple[str, ...] = ()  # those of `columns` that are read as labels
    stamps: tuple[FileStamp, ...] = ()
    table: Table = field(default=None, compare=False)  # if there are no `files`

    @property
    def tables(self) -> Sequence[Table]:
        return self.files or [self.table]

    @property
    def byte_count(self) -> int:
        return sum(stamp.size for stamp in self.stamps)

    def update_stamps(self) -> Self:
        """Return a copy with the current `stamps`. Raises `FileNotVisibleError`."""
        return replace(self, stamps=tuple(map(_get_stamp, self.files)))

    def iter_chunks(self) -> Iterator[Columns]:
        """Yield the `columns` of a source without groups, a fold column or labels."""
        return (chunk for chunk, _ in self.iter_encoded_chunks())

    def iter_encoded_chunks(self) -> Iterator[tuple[Columns, dict[str, list[str]]]]:
        """Yield `columns` with codes under `GROUP_KEY` and `FOLD_KEY`, and the codes' labels."""
        group_keys = {GROUP_KEY + column: column for column in self.group_columns}
        keys = group_keys | ({FOLD_KEY: self.fold_column} if self.fold_column else {})
        keys |= {name: name for name in self.categorical}
        for table in self.tables:
            for chunk, labels in iter_encoded_chunks(table, self.columns, keys, self.read_options):
                if encoded := [(chunk.pop(key), labels.pop(key)) for key in group_keys]:
                    chunk[GROUP_KEY], labels[GROUP_KEY] = reduce(_combine_labels, encoded)
                yield chunk, labels
        if self.update_stamps() != self:
            raise InputError(
                f"{self.origin} changed while the sweep was running. Run the workflow again when "
                "nothing writes to it."
            )

    def read_group_coordinates(self, groups: Sequence[str]) -> dict[str, dict[str, float | str]]:
        """Return the coordinates that are constant within `groups`, by column and by group."""
        coordinates = defaultdict[str, dict[str, float | str]](dict)
        for table, (position, group_column) in product(self.tables, enumerate(self.group_columns)):
            found = get_group_coordinates(table, group_column, self.read_options)
            for column in found.keys() - set(self.group_columns):
                for group in groups:
                    if (label := group.split(GROUP_SEPARATOR)[position]) in found[column]:
                        coordinates[column][group] = found[column][label]
        return dict(sorted(coordinates.items()))


def find_sources(workflow: Workflow) -> list[DataSource]:
    """Return the workflow's sources, without reading them."""
    in_memory = DataSource(
        name=TABLE_NAME,
        origin=TABLE_ORIGIN,
        files=(),
        columns=tuple(sorted({name for example in workflow.examples for name in example.columns})),
        group_columns=workflow.group_columns,
        fold_column=workflow.folds.column if workflow.folds else None,
        read_options=workflow.read_options,
        categorical=tuple(
            sorted({n for example in workflow.examples for n in example.categorical})
        ),
        table=workflow.table,
    )
    if workflow.table is not None:
        return [in_memory]

    def create_source(name: str, origin: str, *files: Path) -> DataSource:
        return replace(in_memory, name=name, origin=origin, files=files).update_stamps()

    matches = (_find_files(pattern, workflow.base_directory) for pattern in workflow.options.data)
    files = list(dict.fromkeys(file for found in matches for file in found))
    if inside := [file for file in files if file.resolve().is_relative_to(workflow.output)]:
        raise InputError(f"The output {workflow.output} holds the data {inside[0]}. Move one.")
    if workflow.options.pool:
        return [create_source(POOLED_NAME, "the pooled data", *files)]
    return [
        create_source(name, os.path.relpath(file, workflow.base_directory), file)
        for name, file in zip(make_short_names(files), files, strict=True)
    ]


def read_column_metadata(sources: Sequence[DataSource]) -> dict[str, ColumnMetadata]:
    """Return the units, long names and periods that the first readable source declares."""
    for source in sources[:MAX_METADATA_ATTEMPTS]:
        with suppress(InputError):  # validation reports it, as the failure of that source
            columns = [*dict.fromkeys(source.columns + source.group_columns)]
            return get_column_metadata(source.tables[0], columns, source.read_options)
    return {}


def make_short_names(files: Sequence[Path]) -> list[str]:
    """Name each file by its stem, or by as much of its path as makes it unique.

    >>> make_short_names([Path("/d/a/wind.csv"), Path("/d/b/wind.csv"), Path("/d/rain.csv.gz")])
    ['a/wind', 'b/wind', 'rain']
    """

    def list_candidates(file: Path) -> list[str]:
        stem = Path(file.stem).stem if file.suffix in COMPRESSION_SUFFIXES else file.stem
        prefixes = [file.parent.parts[start:] for start in range(len(file.parts) - 1, 0, -1)]
        return ["/".join((*prefix, last)) for last in (stem, file.name) for prefix in prefixes]

    candidates = list(map(list_candidates, files))
    use_counts = Counter(name for names in candidates for name in set(names))
    return [
        next((name for name in names if use_counts[name] == 1), str(file))
        for file, names in zip(files, candidates, strict=True)
    ]


def _combine_labels(
    first: tuple[np.ndarray, list[str]], second: tuple[np.ndarray, list[str]]
) -> tuple[np.ndarray, list[str]]:
    """Return the codes and labels of the pairs in two columns. A pair is missing if either is."""
    (first_codes, first_labels), (second_codes, second_labels) = first, second
    pair_codes = first_codes.astype(np.int64) * len(second_labels) + second_codes
    unique_codes, codes = np.unique(pair_codes, return_inverse=True)
    positions = (divmod(code, len(second_labels)) for code in unique_codes.tolist())
    pairs = ((first_labels[i], second_labels[j]) for i, j in positions)
    return codes, [GROUP_SEPARATOR.join(pair) if all(pair) else "" for pair in pairs]


def _find_files(pattern: str, directory: Path) -> list[Path]:
    """Return the files, and the directories that are one table, that `pattern` matches."""
    expanded = str(Path(pattern).expanduser())
    path = directory / expanded
    root = directory.resolve()
    if path.is_file() or (path.is_dir() and _is_table_directory(path)):
        return [Path(os.path.normpath(root / expanded))]
    names = sorted(glob.glob(expanded, root_dir=directory, recursive=True))  # noqa: PTH207
    matches = [Path(os.path.normpath(root / name)) for name in names]
    tables = {m for m in matches if m.suffix in TABLE_DIRECTORY_SUFFIXES and m.is_dir()}
    files = [m for m in matches if (m in tables or m.is_file()) and tables.isdisjoint(m.parents)]
    if files:
        return files
    if path.is_dir():
        raise InputError(f"data={pattern!r} is a directory. Name its files, as in {pattern}/*.csv.")
    siblings = sorted(file.name for file in path.parent.glob("*") if file.is_file())
    hint = suggest_name(path.name, siblings) if siblings else "Paths are relative to the workflow."
    raise InputError(f"There is no file {path}. {hint}")


def _is_table_directory(directory: Path) -> bool:
    """Whether `directory` is a zarr store or a partitioned Parquet table."""
    markers = ("zarr.json", ".zgroup", "*.parquet", "*=*")
    return directory.suffix in TABLE_DIRECTORY_SUFFIXES or any(
        any(directory.glob(marker)) for marker in markers
    )


def _get_stamp(path: Path) -> FileStamp:
    try:
        files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        statuses = [file.stat() for file in files]
    except OSError:
        raise FileNotVisibleError(socket.gethostname(), path) from None
    modified_ns = max((status.st_mtime_ns for status in statuses), default=0)
    return FileStamp(sum(status.st_size for status in statuses), modified_ns)
