"""Converting one column from its stored type to numbers, dates or labels."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol
from unicodedata import normalize

import numpy as np

from fieldfit.errors import InputError
from fieldfit.tables.dates import DATE_PARTS
from fieldfit.tables.names import find_column
from fieldfit.tables.options import ReadOptions
from fieldfit.tables.reader import Cells, Chunk, TableReader

if TYPE_CHECKING:
    from fieldfit.tables.parsing import TextParser

_NUMBER = re.compile(r"[-+]?\d+\.?\d*([eE][-+]?\d+)?")
_MAX_BUFFERED_CHUNK_COUNT = 64  # 256 MB of text
MAX_LABEL_LENGTH = 120  # every row of a chunk takes the memory of the longest label


class ColumnConverter:
    """Converts every chunk of the column that `name` means in the same way."""

    def __init__(self, reader: TableReader, name: str, is_label: bool, options: ReadOptions):
        self.reader, self.is_label, self.options = reader, is_label, options
        self.index, self.part = find_column(reader, name)
        self.missing_codes = [float(token) for token in options.missing if _NUMBER.fullmatch(token)]

    def infer_format(self, cells: Cells) -> bool:
        """Learn the format from `cells`, and return whether the chunks so far can be converted."""
        if (self.is_label and not self.part) or not self._needs_parser(cells):
            return True
        return self._parser.infer_format(cells)

    def convert(self, cells: Cells, get_row_number: Callable[[int], int]) -> np.ndarray:
        """Return one chunk as float64 or datetime64[us]."""
        if self.part:
            return _cast(self._extract_part(cells, get_row_number, self.part))
        return self._to_values(cells, get_row_number)

    def encode_labels(
        self, cells: Cells, get_row_number: Callable[[int], int]
    ) -> tuple[np.ndarray, list[str]]:
        """Return each row's index into a list of labels, and that list. "" means missing."""
        if self.part:
            cells = self._extract_part(cells, get_row_number, self.part)
        else:
            cells = self._mask_codes(cells)
        if (kind := _get_kind(cells)) in "biufM":
            values, codes = np.unique(np.ma.getdata(cells), return_inverse=True)
            text = np.datetime_as_string(values, "auto") if kind == "M" else values.astype(str)
            # 1.0 is the label 1, since one missing value makes a column of integers float.
            labels = [
                item.removesuffix(".0") for item in np.where(np.isnan(values), "", text).tolist()
            ]
            return np.where(np.ma.getmaskarray(cells), len(labels), codes), [*labels, ""]

        from fieldfit.tables.arrow import to_numpy, to_text

        encoded = to_text(cells).dictionary_encode()
        labels = [item.strip().replace("\xa0", " ") for item in encoded.dictionary.to_pylist()]
        if len(longest := max(labels, key=len, default="")) > MAX_LABEL_LENGTH:
            raise InputError(
                f"{self.reader.title}, column {self.reader.names[self.index]!r}, has a label of "
                f"{len(longest)} characters, {longest[:30]!r}...; the limit is {MAX_LABEL_LENGTH}. "
                "Shorten it, or use another column."
            )
        labels = ["" if item in self.options.missing else normalize("NFC", item) for item in labels]
        return to_numpy(encoded.indices, np.int32), labels

    @cached_property
    def _parser(self) -> "TextParser":
        from fieldfit.tables.parsing import TextParser  # numeric arrays do not import Arrow

        return TextParser(self.reader, self.index, self.options, requires_dates=bool(self.part))

    def _needs_parser(self, cells: Cells) -> bool:
        # A date part of a numeric column is parsed from digits such as 20130531.
        return _get_kind(cells) not in ("M" if self.part else "biufMm")

    def _extract_part(
        self, cells: Cells, get_row_number: Callable[[int], int], part: str
    ) -> np.ndarray:
        dates = self._to_values(cells, get_row_number).astype("M8[us]", copy=False)
        return np.ma.array(DATE_PARTS[part](dates), mask=np.isnat(dates))

    def _to_values(self, cells: Cells, get_row_number: Callable[[int], int]) -> np.ndarray:
        cells = self._mask_codes(cells)
        if self._needs_parser(cells):
            cells = self._mask_codes(self._parser.parse(cells, get_row_number))
        return _cast(cells)

    def _mask_codes(self, cells: Cells) -> Cells:
        if _get_kind(cells) in "iuf":
            for code in self.missing_codes:
                cells = np.ma.array(cells, mask=np.ma.getmaskarray(cells) | (cells == code))
        return cells


class FormatInferrer(Protocol):
    def infer_format(self, cells: Cells) -> bool: ...


def defer_until_inferred(
    chunks: Iterator[Chunk], converters: Sequence[FormatInferrer]
) -> Iterator[Chunk]:
    """Buffer `chunks` until every column's format is known, so that none is parsed twice."""
    pending = []
    for chunk in chunks:
        pending.append(chunk)
        pairs = zip(converters, chunk.columns, strict=False)
        is_inferred = [converter.infer_format(cells) for converter, cells in pairs]
        if all(is_inferred) or len(pending) == _MAX_BUFFERED_CHUNK_COUNT:
            yield from pending
            pending.clear()
    yield from pending


def _get_kind(cells: Cells) -> str:
    return cells.dtype.kind if isinstance(cells, np.ndarray) else "text"


def _cast(cells: np.ndarray) -> np.ndarray:
    """Return dates as datetime64[us], and numbers and durations in hours as float64."""
    missing: Any = np.nan
    if cells.dtype.kind == "M":
        cells, missing = cells.astype("M8[us]", copy=False), np.datetime64("NaT", "us")
    elif cells.dtype.kind == "m":
        cells = cells.astype("m8[us]") / np.array(1, "m8[h]")
    elif cells.dtype.kind == "U":
        raise InputError("A season is a label, not a number. Use it in group_by, or use the month.")
    else:
        cells = cells.astype(np.float64, copy=False)
    return cells if type(cells) is np.ndarray else np.asarray(np.ma.filled(cells, missing))
