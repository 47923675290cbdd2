"""A table seen through `where` and `derive`: fewer rows and more columns, a chunk at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fieldfit.errors import InputError
from fieldfit.tables.arrow import to_cells, to_numpy
from fieldfit.tables.column import ColumnConverter, defer_until_inferred
from fieldfit.tables.expressions import (
    ColumnReference,
    Expression,
    evaluate_sql,
    parse_expression,
    quote_identifier,
)
from fieldfit.tables.options import TableOptions
from fieldfit.tables.reader import Cells, Chunk, TableReader, check_shapes

MAX_EXACT_INTEGER = 2**53


def list_source_names(requested: Sequence[str], options: TableOptions) -> list[str]:
    """Return the columns that a table may need to have, to give those `requested`."""
    names = dict.fromkeys(requested)
    if options.where:
        names |= dict.fromkeys(r.name for r in parse_expression("where", options.where).references)
    for name, expression in reversed(_parse_definitions(options).items()):
        if any(each == name or each.startswith(f"{name}.") for each in names):
            names |= dict.fromkeys(reference.name for reference in expression.references)
    derived_names = () if options.is_query else dict(options.derive)
    return [name for name in names if name.partition(".")[0] not in derived_names]


def apply_expressions(reader: TableReader, options: TableOptions) -> TableReader:
    """Return `reader` with the derived columns after its own, and only the rows of `where`."""
    definitions = _parse_definitions(options)
    if not options.is_query and (taken := [name for name in definitions if name in reader.names]):
        raise InputError(
            f"derive defines {taken[0]!r}, which {reader.title} has already. Use another name."
        )
    definitions = {name: each for name, each in definitions.items() if name not in reader.names}
    names, stored_count = [*reader.names, *definitions], len(reader.names)

    def compile_query(indices: Sequence[int]) -> "_ChunkQuery":
        derived_names = [names[index] for index in indices if index >= stored_count]
        return _ChunkQuery(reader, options, definitions, derived_names)

    def get_sizes(index: int) -> Mapping[Any, int]:
        if index < stored_count:
            return reader.get_sizes(index)
        sizes = (reader.get_sizes(i) for i in compile_query([index]).list_derive_inputs())
        return dict(sorted((item for each in sizes for item in each.items()), key=lambda p: p[1]))

    def iter_chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        query, stored = compile_query(indices), [i for i in indices if i < stored_count]
        source_indices = [*(each.converter.index for each in query.inputs.values()), *stored]
        check_shapes(reader, source_indices, allow_cross_join=options.is_query)
        for chunk in defer_until_inferred(
            reader.iter_chunks(source_indices), [*query.inputs.values()]
        ):
            kept, derived = query.evaluate_chunk(chunk)
            columns = iter(chunk.columns[len(query.inputs) :])
            yield Chunk(
                [
                    _take(next(columns), kept) if i < stored_count else derived[names[i]]
                    for i in indices
                ],
                lambda row, chunk=chunk, kept=kept: chunk.get_row_number(int(kept[row])),  # type: ignore[misc]
            )

    return replace(
        reader,
        names=names,
        iter_chunks=iter_chunks,
        get_sizes=get_sizes,
        is_categorical=lambda index: index < stored_count and reader.is_categorical(index),
        hidden_names={*definitions, *(n for n in reader.names if n in reader.hidden_names)},
    )


class _SqlInput:
    """A column as SQL sees it: dates or numbers if it holds them, and otherwise text."""

    def __init__(self, converter: ColumnConverter, identifier: str) -> None:
        self.converter, self.identifier = converter, identifier
        self.is_compared_with_text = self.is_derive_input = False
        self.conversion_error = ""
        self._is_type_known = False

    def infer_format(self, cells: Cells) -> bool:
        try:
            return bool(self.conversion_error) or self.converter.infer_format(cells)
        except InputError as error:
            self._fall_back_to_text(error)
            return True

    def convert(self, chunk: Chunk, cells: Cells) -> pa.Array:
        if not self.conversion_error:
            try:
                values = self.converter.convert(cells, chunk.get_row_number)
            except InputError as error:
                self._fall_back_to_text(error)
            else:
                self._is_type_known |= not np.isnan(values).all()
                is_label = self.is_compared_with_text and not isinstance(cells, np.ndarray)
                if values.dtype.kind == "M" or not is_label:  # so '001' differs from '1'
                    return _to_arrow(values)
        codes, labels = self.converter.encode_labels(cells, chunk.get_row_number)
        return pa.array([label or None for label in labels], pa.string()).take(codes)

    def _fall_back_to_text(self, error: InputError) -> None:
        if self._is_type_known and not self.is_compared_with_text:
            raise error
        self.conversion_error = str(error)


class _ChunkQuery:
    """The SQL of `where` and of some derived columns, over the table's own columns."""

    def __init__(
        self,
        reader: TableReader,
        options: TableOptions,
        definitions: Mapping[str, Expression],
        derived_names: Sequence[str],
    ) -> None:
        self._reader, self._options, self._definitions = reader, options, definitions
        self.inputs: dict[str, _SqlInput] = {}
        self._derived = {name: self._expand(definitions[name], name) for name in derived_names}
        for each in self.inputs.values():
            each.is_derive_input = True
        self._where = parse_expression("where", options.where) if options.where else None
        self._where_sql = self._where and self._expand(self._where, None)
        for name in derived_names if not self.inputs else ():
            raise InputError(f"{definitions[name].title} uses no column. Name one in it.")

    def list_derive_inputs(self) -> list[int]:
        """Return the indices of the columns that the derived ones are computed from."""
        return [each.converter.index for each in self.inputs.values() if each.is_derive_input]

    def evaluate_chunk(self, chunk: Chunk) -> tuple[np.ndarray, dict[str, Cells]]:
        """Return the indices of the rows that `where` keeps, and the derived columns there."""
        kept = np.arange(len(chunk.columns[0]))
        pairs = zip(self.inputs.values(), chunk.columns, strict=False)
        columns = {each.identifier: each.convert(chunk, cells) for each, cells in pairs}
        rows = pa.table(columns or {"row": kept})
        hint = " ".join(filter(None, (each.conversion_error for each in self.inputs.values())))
        if self._where:
            sql = f"coalesce(CAST({self._where_sql} AS BOOLEAN), false)"
            kept = np.flatnonzero(to_numpy(evaluate_sql(sql, rows, self._where.title, hint), bool))
            rows = rows.take(kept)
        return kept, {
            name: _to_cells(evaluate_sql(sql, rows, self._definitions[name].title, hint))
            for name, sql in self._derived.items()
        }

    def _expand(self, expression: Expression, own_name: str | None) -> str:
        """Return `expression` over `inputs`. It may use the columns derived before `own_name`."""
        names = list(self._definitions)
        earlier_names = names if own_name is None else names[: names.index(own_name)]

        def get_sql(reference: ColumnReference) -> str:
            if (name := reference.name) in earlier_names:
                sql = self._expand(self._definitions[name], name)
                # `where` may exclude the very rows on which a derived column is undefined.
                return f"TRY{sql}" if own_name is None else sql
            if name not in self.inputs:
                self.inputs[name] = self._create_input(name, expression)
            self.inputs[name].is_compared_with_text |= reference.is_compared_with_text
            return quote_identifier(self.inputs[name].identifier)

        return expression.substitute_columns(get_sql)

    def _create_input(self, name: str, expression: Expression) -> _SqlInput:
        try:
            converter = ColumnConverter(self._reader, name, False, self._options)
        except InputError as error:
            raise InputError(f"In {expression.title}: {error}") from None
        # SQL ignores the case of names, so spaces tell `b` from `B`.
        clash_count = sum(other.casefold() == name.casefold() for other in self.inputs)
        return _SqlInput(converter, name + " " * clash_count)


def _parse_definitions(options: TableOptions) -> dict[str, Expression]:
    return {name: parse_expression(f"derive.{name}", text) for name, text in options.derive}


def _to_arrow(values: np.ndarray) -> pa.Array:
    """Return `values` with nulls where missing. Whole numbers are integers, as `//` needs."""
    is_missing = np.isnan(values)
    if values.dtype.kind == "f":
        filled = np.where(is_missing, 0, values)
        if (abs(filled) < MAX_EXACT_INTEGER).all() and (filled == filled.round()).all():
            values = filled.astype(np.int64)
    return pa.array(values, mask=is_missing)


def _to_cells(array: pa.Array) -> Cells:
    return to_cells(array.cast(pa.float64()) if pa.types.is_decimal(array.type) else array)


def _take(cells: Cells, rows: np.ndarray) -> Cells:
    return cells if len(rows) == len(cells) else cells.take(rows)
