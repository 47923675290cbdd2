"""The public exception and warning classes."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Data or settings that cannot be used. The message names the cause and the remedy."""


class DataWarning(UserWarning):
    """A property of the data that affects how the result should be interpreted."""


class ConvergenceWarning(UserWarning):
    """A solver did not reach `tolerance`, or a sampler's chains did not mix."""


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the entry of `known` nearest to `name`, or lists them.

    >>> suggest_name("grd", ["grid", "prior"])
    "Did you mean 'grid'?"
    """
    names = list(known)
    case_matches = [known for known in names if known.casefold() == name.casefold()]
    if nearest := case_matches or difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    quoted = (repr(known if len(known) <= 60 else f"{known[:60]}...") for known in names[:30])
    return f"Choose from {', '.join(quoted)}{', ...' if len(names) > 30 else '.'}"
