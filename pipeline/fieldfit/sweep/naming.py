"""Matching datasets to those of an existing store, and naming the new ones.

A dataset is identified by its source's `origin` and its group, which the store's `fingerprints`
record. Its name is only a label: it is chosen once, and never changes.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import PurePath
from typing import TypedDict

from fieldfit.store.labels import GROUP_SEPARATOR
from fieldfit.sweep.validation import DatasetEntry

NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d\d?)?", re.ASCII)  # "007" is a code


class StoredFingerprint(TypedDict):
    """One dataset's entry in a store's `fingerprints`. A placeholder has no rows and no columns."""

    origin: str
    group: str
    rows: int
    columns: dict[str, str]


@dataclass(frozen=True)
class DatasetNames:
    """The datasets of a workflow by name, and what becomes of the store's obsolete ones.

    A dataset is obsolete if it has no finished run, and its source is now read without it. That is
    the placeholder of a corrected file, or a group that only existed through a mistake in one.
    """

    entries: dict[str, DatasetEntry]
    replacements: dict[str, str]  # the new dataset that takes the index of an obsolete one
    obsolete: list[str]  # the others


def create_fingerprint(entry: DatasetEntry) -> StoredFingerprint:
    return {
        "origin": entry.source.origin,
        "group": entry.group,
        "rows": entry.dataset.row_count if entry.dataset else 0,
        "columns": entry.fingerprint.column_hashes if entry.fingerprint else {},
    }


def name_datasets(
    entries: Sequence[DatasetEntry],
    stored: Mapping[str, StoredFingerprint],
    finished_names: Collection[str],
) -> DatasetNames:
    """Name `entries`, given the `stored` datasets, of which `finished_names` have finished runs."""
    names = _match_stored(entries, stored)
    matched = {name for entry_names in names for name in entry_names}
    readable_origins = {entry.source.origin for entry in entries if entry.dataset}
    obsolete = defaultdict[str, list[str]](list)
    for name, old in stored.items():
        if name not in matched and name not in finished_names and old["origin"] in readable_origins:
            obsolete[old["origin"]].append(name)
    origins = {entry.source.origin for entry in entries}
    origins |= {old["origin"] for name, old in stored.items() if name not in matched}
    used_names, replacements = set(stored), dict[str, str]()
    for entry, entry_names in zip(entries, names, strict=True):
        if not entry_names:
            name = next(n for n in _iter_names(entry, len(origins) == 1) if n not in used_names)
            entry_names.append(name)
            used_names.add(name)
            if obsolete.get(entry.source.origin):
                replacements[obsolete[entry.source.origin].pop()] = name
    return DatasetNames(
        {name: entry for entry, own in zip(entries, names, strict=True) for name in own},
        replacements,
        [name for origin_names in obsolete.values() for name in origin_names],
    )


def parse_group_labels(
    columns: Sequence[str], fingerprints: Mapping[str, StoredFingerprint]
) -> dict[str, dict[str, float | str]]:
    """Return each dataset's value of each `group_by` column, by column and by dataset name."""
    groups = {name: each["group"] for name, each in fingerprints.items() if each["group"]}
    all_labels = zip(*(group.split(GROUP_SEPARATOR) for group in groups.values()), strict=True)
    return {
        column: dict(zip(groups, _parse_labels(labels), strict=True))
        for column, labels in zip(columns, all_labels, strict=False)
    }


def _parse_labels(labels: Sequence[str]) -> Sequence[float | str]:
    """Return numbers if all `labels` are, and they stay distinct. Otherwise return the text.

    >>> _parse_labels(["-2", "0.50", "-2"]), _parse_labels(["007", "8"])
    ([-2, 0.5, -2], ['007', '8'])
    """
    distinct = set(labels)
    if not all(map(NUMBER.fullmatch, distinct)):
        return labels
    numbers = {label: json.loads(label) for label in distinct}
    return labels if len(set(numbers.values())) < len(distinct) else [numbers[x] for x in labels]


def _match_stored(
    entries: Sequence[DatasetEntry], stored: Mapping[str, StoredFingerprint]
) -> list[list[str]]:
    """Return each entry's names in the store. A placeholder has all of those of its source."""
    by_origin = defaultdict[str, dict[str, str]](dict)
    for name, old in stored.items():
        by_origin[old["origin"]][old["group"]] = name
    names, listed = list[list[str]](), {(entry.source.origin, entry.group) for entry in entries}
    for entry in entries:
        groups = by_origin[entry.source.origin]
        if entry.dataset is None:
            names.append(list(groups.values()))
        elif entry.group in groups:
            names.append([groups[entry.group]])
        else:
            label = f"{entry.group}.0"  # as format 1 spells a whole float
            is_respelled = label in groups and (entry.source.origin, label) not in listed
            names.append([groups[label]] if is_respelled else [])
    # A file that was moved, or is given relative to another directory, has the same content.
    matched = {name for entry_names in names for name in entry_names}
    unmatched = {_get_content_key(old): name for name, old in stored.items() if name not in matched}
    for entry, entry_names in zip(entries, names, strict=True):
        if unmatched and entry.dataset and not entry_names:
            moved = unmatched.pop(_get_content_key(create_fingerprint(entry)), None)
            entry_names += [] if moved is None else [moved]
    return names


def _get_content_key(fingerprint: StoredFingerprint) -> Hashable:
    label = fingerprint["group"] or PurePath(fingerprint["origin"]).name
    return label, fingerprint["rows"], frozenset(fingerprint["columns"].items())


def _iter_names(entry: DatasetEntry, is_only_source: bool) -> Iterator[str]:
    """Yield possible names, shortest first."""
    group = entry.group.replace(GROUP_SEPARATOR, "/")
    suffix = f"/{group}" if group else ""
    if group and is_only_source:
        yield group
    yield entry.source.name + suffix
    yield entry.source.origin + suffix
    for number in count(2):
        yield f"{entry.source.origin}{suffix} ({number})"
