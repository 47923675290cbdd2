"""Finding the dataset of a row, from the file that holds it and its group.

A dataset's name depends on the order in which the store grew, so only its fingerprint is used.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path, PurePath

from fieldfit.errors import InputError
from fieldfit.formatting import format_list
from fieldfit.store.labels import GROUP_SEPARATOR
from fieldfit.store.reader import Store


class DatasetLookup:
    """Maps the groups of `file` to those datasets of `store` that are in `finished_names`.

    If `file` is one of the store's sources, only that source's datasets are used.
    """

    def __init__(self, store: Store, file: Path, finished_names: Collection[str]) -> None:
        group_by = store.workflow.get("group_by") or []
        self.group_columns: list[str] = [group_by] if isinstance(group_by, str) else group_by
        self._finished_names = finished_names
        origins = {fingerprint["origin"] for fingerprint in store.fingerprints.values()}
        lengths = {origin: _count_common_parts(origin, file) for origin in origins}
        best_length = max(lengths.values(), default=0)
        self._names_by_group = defaultdict[str, list[str]](list)
        self._names_by_number = defaultdict[str, list[str]](list)
        for name, fingerprint in store.fingerprints.items():
            if lengths[fingerprint["origin"]] == best_length:
                self._names_by_group[fingerprint["group"]].append(name)
                self._names_by_number[_strip_zeros(fingerprint["group"] or "")].append(name)

    def get_any_name(self) -> str:
        """Return the name of some dataset that has a finished run."""
        if not self._finished_names:
            raise InputError("No run with those settings is done. `fieldfit status` says why.")
        return min(self._finished_names)

    def find_name(self, group: str) -> str | None:
        """Return the dataset of `group`, or None if it has no finished run."""
        names = self._names_by_group.get(group) or self._names_by_number.get(
            _strip_zeros(group), []
        )
        if len(names) > 1:
            label = group.replace(GROUP_SEPARATOR, "/")
            raise InputError(
                f"The group {label!r} may mean the datasets {format_list(map(repr, names))}, "
                "which come from different files. Name one, with --dataset."
            )
        return next((name for name in names if name in self._finished_names), None)


def _strip_zeros(group: str) -> str:
    """Return `group` without trailing zeros in its decimals, since files differ on 41 and 41.0."""
    labels = [
        label.rstrip("0").removesuffix(".") if re.fullmatch(r"-?\d+\.\d+", label) else label
        for label in group.split(GROUP_SEPARATOR)
    ]
    return GROUP_SEPARATOR.join(labels)


def _count_common_parts(origin: str, file: Path) -> int:
    """Return how many trailing parts the paths `origin` and `file` share."""
    pairs = zip(reversed(PurePath(origin).parts), reversed(file.absolute().parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
