"""Datasets as workers get them: small picklable references to rows, which are read on demand."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldfit.observations import MAX_CACHED_ROWS, ChunkFactory
from fieldfit.sweep.folds import FOLD_KEY
from fieldfit.sweep.row_file import RowRange, open_row_file
from fieldfit.sweep.sources import DataSource
from fieldfit.tables import Columns

HASH_LENGTH = 32  # hexadecimal digits


class Dataset(NamedTuple):
    """The rows of one source, or of one group in it."""

    location: RowRange | DataSource  # a copy, or a large binary file that is read in place
    row_count: int
    fold_codes: tuple[int, ...] = ()  # the values under `FOLD_KEY` that are folds

    def iter_chunks(self) -> Iterator[Columns]:
        if isinstance(self.location, DataSource):
            yield from self.location.iter_chunks()
        else:
            with open_row_file(self.location.path) as file:
                yield from self.location.read_chunks(file)


class Fingerprint(NamedTuple):
    """What identifies a dataset's values. Stores keep it, so its hashes must never change."""

    row_count: int
    column_hashes: dict[str, str]
    fold_codes: tuple[int, ...]  # of the labels that are not missing, in the labels' order
    format_1_fold_hash: str  # format 1 spells the labels of whole floats as "1.0", not "1"


def load_datasets(datasets: Sequence[Dataset]) -> list[ChunkFactory]:
    """Return the rows of each dataset: read now, or at each call if over `MAX_CACHED_ROWS`."""
    factories = list[ChunkFactory]()
    with ExitStack() as stack:

        @cache
        def get_file(path: Path) -> BinaryIO:
            return stack.enter_context(open_row_file(path))

        for dataset in datasets:
            if dataset.row_count > MAX_CACHED_ROWS:
                factories.append(dataset.iter_chunks)
            elif isinstance(rows := dataset.location, RowRange):
                factories.append(partial(iter, list(rows.read_chunks(get_file(rows.path)))))
            else:
                factories.append(partial(iter, list(dataset.iter_chunks())))
    return factories


def compute_fingerprint(
    chunks: Iterable[Columns], source: DataSource, fold_labels: Sequence[str] = ()
) -> Fingerprint:
    """Hash the columns of one dataset of `source`. `fold_labels` decodes those under `FOLD_KEY`."""
    hashes, format_1_hash = {name: hashlib.sha256() for name in source.columns}, hashlib.sha256()
    row_count, fold_codes = 0, set[int]()
    for chunk in chunks:
        row_count += len(chunk[source.columns[0]])
        for name in source.columns:
            values, is_label = chunk[name], name in source.categorical
            hashes[name].update("\0".join([*values, ""]).encode() if is_label else values.tobytes())
        if source.fold_column:
            codes, rows = np.unique(chunk[FOLD_KEY], return_inverse=True)
            fold_codes.update(codes.tolist())
            labels = [fold_labels[code] for code in codes]
            if source.fold_column not in source.columns:
                digest = hashes.setdefault(source.fold_column, hashlib.sha256())
                digest.update(_join_labels(labels, rows))
                floats = [f"{text}.0" if text.lstrip("-").isdigit() else text for text in labels]
                format_1_hash.update(_join_labels(floats, rows))
    return Fingerprint(
        row_count,
        {name: digest.hexdigest()[:HASH_LENGTH] for name, digest in hashes.items()},
        tuple(sorted(filter(fold_labels.__getitem__, fold_codes), key=fold_labels.__getitem__)),
        format_1_hash.hexdigest()[:HASH_LENGTH] if source.fold_column else "",
    )


def _join_labels(labels: list[str], rows: NDArray[np.intp]) -> bytes:
    return b"".join(np.array([f"{label}\0".encode() for label in labels], object)[rows])
