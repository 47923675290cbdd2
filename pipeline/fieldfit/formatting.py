"""Formatting for terminals and notebooks. Names from users' data stay plain text."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    r"""Replace control and bidirectional characters in `text` by their escape sequences.

    >>> print(escape_control_characters("東京\x1b[2J\n"))
    東京\x1b[2J\n
    """
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_value(value: Any, digits: int = 4) -> str:
    """Return `value` as a table cell, to `digits` significant digits. NaN is a dash.

    >>> [format_value(value) for value in (0.123456, -20345.67, float("nan"), 26115, True)]
    ['0.1235', '-20,346', '-', '26,115', 'yes']
    """
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        is_long = 10**digits - 1 <= abs(value) < 1e12
        return "-" if value != value else f"{value:,.0f}" if is_long else f"{value:.{digits}g}"
    return f"{value:,}" if isinstance(value, int) else escape_control_characters(str(value))


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_list(names: Iterable[Any], max_count: int = 6) -> str:
    """Join the first `max_count` of `names`, and count the rest.

    >>> format_list(range(10), max_count=3)
    '0, 1, 2 and 7 more'
    """
    names = list(names)
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(map(format_value, names[:max_count])) + suffix


def format_table(columns: Mapping[str, Sequence[str]]) -> str:
    """Align columns of text under their headings."""
    from rich.cells import cell_len

    padded = []
    for heading, cells in columns.items():
        texts = [escape_control_characters(heading), *cells]
        widths = [len(text) if text.isascii() else cell_len(text) for text in texts]
        max_width = max(widths)
        padded.append([t + " " * (max_width - w) for t, w in zip(texts, widths, strict=True)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def format_facts(title: str, facts: Mapping[str, str]) -> str:
    """Return `title`, and an aligned line for each of `facts`."""
    width = max(map(len, facts))
    lines = [title, *(f"  {name:<{width}}  {value}" for name, value in facts.items())]
    return "\n".join(map(escape_control_characters, lines))


def format_facts_html(title: str, facts: Mapping[str, str]) -> str:
    """Return a table for a notebook, in which neither markup nor dollar signs take effect."""
    left = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {left}>{html.escape(name)}</th><td {left}>{html.escape(value)}</td></tr>"
        for name, value in facts.items()
    )
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<strong>{html.escape(title)}</strong><table>{rows}</table></div>"
    )
