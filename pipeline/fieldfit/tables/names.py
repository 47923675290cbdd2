"""Matching requested names to columns, and to the sheets or extensions that hold them."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from fieldfit.errors import InputError, suggest_name
from fieldfit.formatting import format_list
from fieldfit.tables.dates import DATE_PARTS
from fieldfit.tables.reader import TableReader


def normalize_name(name: str) -> str:
    """Return `name` without differences of case, stray spaces and underscores.

    >>> normalize_name(" Wind_Speed ")
    'wind speed'
    """
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def match_names(names: Iterable[str], requested: Sequence[str]) -> dict[str, int]:
    """Return the index in `names` of each requested column, or of its date column, if present."""
    indices = {normalize_name(name): index for index, name in enumerate(names) if name}
    return {
        name: indices[key]
        for name in requested
        for key in (normalize_name(name.rpartition(".")[0]), normalize_name(name))
        if key in indices
    }


def find_column(reader: TableReader, name: str) -> tuple[int, str | None]:
    """Return the index of the column that `name` means, and the date part that it asks for."""
    if (index := _find_index(reader, name)) is not None:
        return index, None
    stem, dot, part = name.rpartition(".")
    known = list(reader.names)
    if dot and (index := _find_index(reader, stem)) is not None:
        if normalize_name(part) in DATE_PARTS:
            return index, normalize_name(part)
        known += [f"{stem}.{part}" for part in DATE_PARTS]
    advice = suggest_name(name, known) if known else "It has no columns."
    raise InputError(f"{reader.title} has no column {name!r}. {advice}{reader.missing_column_hint}")


def select_member(
    title: str, members: Mapping[str, Iterable[str]], requested: Sequence[str], path: str | None
) -> str:
    """Return the member of a file that `path` names, or else the only one with the most columns.

    `members` maps each sheet, extension or archived file to its column names.
    """
    if path is not None:
        if path not in members:
            raise InputError(f"{title} has no read.path={path!r}. {suggest_name(path, members)}")
        return path
    if not members:
        raise InputError(f"{title} holds no table. Check that it was saved completely.")
    counts = {member: len(match_names(names, requested)) for member, names in members.items()}
    best = [member for member in members if counts[member] == max(counts.values())]
    if len(best) > 1:
        raise InputError(
            f"{title} holds several tables: {format_list(map(repr, best))}. Set read.path to one."
        )
    return best[0]


def _find_index(reader: TableReader, name: str) -> int | None:
    matches = [index for index, known in enumerate(reader.names) if known == name] or [
        index
        for index, known in enumerate(reader.names)
        if normalize_name(known) == normalize_name(name)
    ]
    if len(matches) > 1:
        spellings = " and ".join(repr(reader.names[index]) for index in matches[:5])
        raise InputError(
            f"{reader.title} has {len(matches)} columns that {name!r} may mean: {spellings}. "
            f"Spell the name exactly, or rename one of them.{reader.missing_column_hint}"
        )
    return matches[0] if matches else None
