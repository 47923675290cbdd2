"""The SQL expressions of `where` and `derive`: validation and evaluation, by DuckDB.

An expression is one row-wise value. It may hold no subquery, window, aggregate or function whose
result varies between calls, so its value is the same in any chunk. Its connection can read no file,
reach no network and load no extension, and its configuration is locked.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from fieldfit.errors import InputError

CONNECTION_CONFIG: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "memory_limit": "1GB",
    "temp_directory": "",
    "threads": 1,
    "ieee_floating_point_ops": False,  # an undefined value is an error, since NaN > 0 in SQL
    "lock_configuration": True,
}
ROW_WISE_CLASSES = {
    "BETWEEN", "CASE", "CAST", "COLLATE", "COLUMN_REF", "COMPARISON", "CONJUNCTION", "CONSTANT",
    "FUNCTION", "OPERATOR", "TYPE",
}  # fmt: skip
"""The kinds of node that DuckDB's syntax tree may contain."""
MAX_SQL_LENGTH = 100_000
"""Of an expression with the derived columns written out, which could double at each step."""
SYNTAX_HINT = (
    "Write one SQL expression over the columns, with text in 'single quotes' and unusual column "
    'names in "double quotes".'
)

type Node = dict[str, Any]


class ColumnReference(NamedTuple):
    """A column's name in an expression, at a range of its UTF-8 bytes."""

    start: int
    end: int
    name: str
    is_compared_with_text: bool


@dataclass(frozen=True)
class Expression:
    """A validated expression. `title` names it in messages."""

    title: str
    text: str
    references: tuple[ColumnReference, ...]

    def substitute_columns(self, get_sql: Callable[[ColumnReference], str]) -> str:
        """Return the expression in parentheses, with `get_sql` in place of each column."""
        sql = self.text.encode()
        for reference in reversed(self.references):
            sql = sql[: reference.start] + get_sql(reference).encode() + sql[reference.end :]
            if len(sql) > MAX_SQL_LENGTH:
                raise InputError(f"{self.title} expands to over {MAX_SQL_LENGTH:,} characters.")
        return f"({sql.decode()}\n)"


@lru_cache(maxsize=256)
def parse_expression(setting: str, text: str) -> Expression:
    """Validate the value `text` of `setting`, or raise `InputError`."""
    title, prefix = f"{setting}={text!r}", "SELECT "
    # In parentheses it can only be an expression, and alone it cannot close those parentheses.
    for sql in (f"({text}\n)", text):
        with _connect().cursor() as cursor:
            [(serialized,)] = cursor.execute(
                "SELECT json_serialize_sql(?)", [prefix + sql]
            ).fetchall()
        if (tree := json.loads(serialized))["error"]:
            raise InputError(f"{title} is not valid: {tree['error_message']}. {SYNTAX_HINT}")
    query = tree["statements"][0]["node"]
    if len(query.get("select_list", ())) != 1 or query["from_table"]["type"] != "EMPTY":
        raise InputError(f"{title} is not a single expression. {SYNTAX_HINT}")
    references = []
    for node, siblings in _walk_tree(query["select_list"]):
        _check_node(title, node)
        if node["class"] == "COLUMN_REF":
            start = node["query_location"] - len(prefix)
            has_text = any(each.get("literal", {}).get("kind") == "STRING" for each in siblings)
            name = ".".join(node["column_names"])  # as in time.month
            end = start + node["query_location_length"]
            references.append(ColumnReference(start, end, name, has_text))
    return Expression(title, text, tuple(sorted(set(references))))


def quote_identifier(name: str) -> str:
    """Return `name` as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def evaluate_sql(sql: str, rows: pa.Table, title: str, hint: str = "") -> pa.Array:
    """Return the value of the expression `sql` for each of `rows`. `hint` ends a type error."""
    anchor = quote_identifier(rows.column_names[0])  # beside it, an aggregate is an error
    with _connect().cursor() as cursor:
        try:
            cursor.register("rows", rows)
            result = cursor.sql(f"SELECT {sql}, {anchor} FROM rows").to_arrow_table()
        except duckdb.Error as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            remedy = hint if isinstance(error, duckdb.BinderException) else ""
            remedy = remedy or "Correct it, or exclude such rows with `where`."
            raise InputError(f"{title} failed: {reason}. {remedy}") from None
    return result.column(0).combine_chunks()


@cache
def _connect() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config=CONNECTION_CONFIG)


@cache
def _list_row_wise_functions() -> frozenset[str]:
    query = (
        "SELECT function_name FROM duckdb_functions() "
        "WHERE function_type = 'macro' OR (function_type = 'scalar' AND stability = 'CONSISTENT')"
    )
    with _connect().cursor() as cursor:
        return frozenset(name for (name,) in cursor.execute(query).fetchall())


def _check_node(title: str, node: Node) -> None:
    if node["class"] not in ROW_WISE_CLASSES:
        kind = node["class"].lower()
        raise InputError(f"{title} holds a {kind}. Use only the columns of one row.")
    name = node.get("function_name", "").lower()
    if name and name not in _list_row_wise_functions():
        raise InputError(
            f"{title} calls {name}, which is not an SQL function of one row's values alone. "
            "Use functions such as ln, sqrt, abs or month."
        )


def _walk_tree(value: Any) -> Iterator[tuple[Node, Sequence[Node]]]:
    """Yield each expression node within `value`, with the operands of its parent."""
    nodes = list(_find_outer_nodes(value))
    for node in nodes:
        yield node, nodes
        yield from _walk_tree(list(node.values()))


def _find_outer_nodes(value: Any) -> Iterator[Node]:
    if isinstance(value, dict) and "class" in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_outer_nodes(item)
