"""Cross-validation: which rows each fold holds out. Rows are split chunk by chunk."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fieldfit.config.settings import Settings
from fieldfit.errors import InputError
from fieldfit.observations import ChunkFactory, validate_sources
from fieldfit.observations.atom_detection import MIN_ATOM_SHARE
from fieldfit.observations.repeats import estimate_multiplicities
from fieldfit.tables import Columns

MAX_FOLDS = 1000
FOLD_KEY = "\0fold"  # in a chunk, of the fold column's labels; no column can have this name


@dataclass(frozen=True)
class Folds:
    """The `folds` key of a workflow."""

    kind: Literal["random", "blocks", "column"]
    count: int = 0  # 0 for a column, which has one fold for each of its values
    column: str | None = None


def parse_folds(value: Any) -> Folds | None:
    match value:
        case None:
            return None
        case str():
            return Folds("column", column=value)
        case int() if 2 <= value <= MAX_FOLDS:
            return Folds("random", value)
        case {"blocks": int(count), **rest} if 2 <= count <= MAX_FOLDS and not rest:
            return Folds("blocks", count)
    raise InputError(
        f"folds={value!r} is not valid. Give a number from 2 to {MAX_FOLDS} for random folds, "
        "{blocks: NUMBER} for contiguous ones, or the name of a column."
    )


class FoldColumns(NamedTuple):
    """The columns of a dataset that change how its rows are split."""

    counts: str | None = None
    exposure: str | None = None
    copied: tuple[str, ...] = ()
    """The axes, if rows that are equal in them are copies of one observation."""


def find_fold_columns(sources: Sequence[ChunkFactory], settings: Settings) -> list[FoldColumns]:
    """Return the `FoldColumns` of each of `sources`. Only the settings that select rows apply."""
    results = [FoldColumns(settings.counts, settings.exposure)] * len(sources)
    if settings.is_regression:
        return results
    settings = settings.model_copy(update={"resolution": "auto", "correlation_time": 1.0})
    for batch in validate_sources(sources, settings, can_reread=True)[0]:
        for index in batch.indices[estimate_multiplicities(batch, settings) > 1].tolist():
            results[index] = results[index]._replace(copied=settings.axes)
    return results


@dataclass(frozen=True)
class Fold:
    """One fold of one dataset."""

    folds: Folds
    index: int
    row_count: int  # of the whole dataset
    codes: Sequence[int]  # each fold's value under `FOLD_KEY`, if a column defines the folds
    columns: FoldColumns

    def iter_chunks(
        self, get_chunks: Callable[[], Iterable[Columns]], is_held_out: bool
    ) -> Iterator[Columns]:
        """Yield the rows that this fold holds out, or all the others."""
        start = 0
        for chunk in get_chunks():
            size = len(next(iter(chunk.values())))
            mask = self._compute_held_out_mask(chunk, start, size)
            is_copy = np.zeros(size, bool)
            if self.columns.copied and self.folds.kind == "random":
                first_rows, is_copy = self._find_copies(chunk, size)
                mask = np.where(is_copy, mask[first_rows], mask)
            if not (name := self.columns.counts):
                rows = np.flatnonzero(mask == is_held_out)
                yield {name: values[rows] for name, values in chunk.items()}
            elif self.folds.kind == "random":
                counts = chunk[name]
                thinned = self._thin_counts(counts, mask, np.random.default_rng(start))
                held_out = np.where(is_copy, counts * mask, thinned)
                yield chunk | {name: held_out if is_held_out else counts - held_out}
            else:  # The other rows stay listed, so that a histogram keeps its extent.
                absent = np.nan if self.columns.exposure else 0.0
                yield chunk | {name: np.where(mask == is_held_out, chunk[name], absent)}
            start += size

    def _find_copies(self, chunk: Columns, size: int) -> tuple[np.ndarray, NDArray[np.bool_]]:
        """Return the first row that equals each row, and whether it shares its fold with that.

        A copy in the training rows would reward a fit for following noise. A value with the share
        of a point mass is divided among the folds, as separate observations are.
        """
        points = np.column_stack([chunk[name].view(np.int64) for name in self.columns.copied])
        _, first_rows, groups = np.unique(points, axis=0, return_index=True, return_inverse=True)
        counts = np.nan_to_num(chunk[self.columns.counts]) if self.columns.counts else np.ones(size)
        is_small = np.bincount(groups, counts) < MIN_ATOM_SHARE * counts.sum()
        return first_rows[groups], is_small[groups]

    def _compute_held_out_mask(self, chunk: Columns, start: int, size: int) -> NDArray[np.bool_]:
        fold_count = self.folds.count
        if self.folds.column is not None:
            return np.asarray(chunk[FOLD_KEY] == self.codes[self.index])
        if self.folds.kind == "random":
            return np.asarray(_assign_folds(size, fold_count) == (self.index - start) % fold_count)
        min_size, longer_count = divmod(self.row_count, fold_count)
        first, end = (i * min_size + min(i, longer_count) for i in (self.index, self.index + 1))
        rows = np.arange(start, start + size)
        return (first <= rows) & (rows < end)

    def _thin_counts(
        self, counts: np.ndarray, mask: NDArray[np.bool_], rng: np.random.Generator
    ) -> np.ndarray:
        """Return this fold's multinomial share of `counts`, and their fractions where `mask`.

        Holding out whole rows of a histogram would leave empty bins in the training data.
        """
        remaining = np.nan_to_num(counts).astype(np.int64)
        fraction = counts - remaining
        for index in range(self.index + 1):
            share = rng.binomial(remaining, 1 / (self.folds.count - index))
            remaining -= share
        return np.asarray(share + fraction * mask)


@lru_cache(maxsize=4)
def _assign_folds(size: int, fold_count: int) -> NDArray[np.int16]:
    """Return a random fold for each row. It ignores `seed`, so that all runs get the same folds."""
    return (np.random.default_rng(0).permutation(size) % fold_count).astype(np.int16)
