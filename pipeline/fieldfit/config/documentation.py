"""Renders the settings from their one definition, for docstrings and for the manual."""

import json
import textwrap
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fieldfit.config.settings import Settings

DOCSTRING_WIDTH = 92
"""Leaves room for the indentation that `help` adds, within 100 columns."""
REQUIRED = "required"


class SettingDescription(NamedTuple):
    name: str
    default: str
    """As code, or `REQUIRED`, or "" if the setting is simply absent."""
    meaning: str


def format_parameters(model: type[BaseModel] = Settings) -> str:
    """Return the fields of `model` as the entries of a NumPy-style Parameters section.

    >>> print(*format_parameters().splitlines()[:2], sep="\\n")
    y : required
        One or two columns whose density is estimated.
    """
    lines = []
    for name, default, meaning in _describe_settings(model):
        status = default if default == REQUIRED else f"default {default}" if default else "optional"
        sentence = f"{meaning[0].upper()}{meaning[1:]}."
        text = textwrap.fill(sentence, DOCSTRING_WIDTH)
        lines += [f"{name} : {status}", textwrap.indent(text, "    ")]
    return "\n".join(lines)


def format_table(model: type[BaseModel] = Settings) -> str:
    """Return the fields of `model` as a Markdown table."""
    lines = ["| setting | default | meaning |", "| --- | --- | --- |"]
    for name, default, meaning in _describe_settings(model):
        cell = default if default in (REQUIRED, "") else f"`{default}`"
        lines.append(f"| `{name}` | {cell} | {meaning} |")
    return "\n".join(lines)


def _describe_settings(model: type[BaseModel]) -> Iterator[SettingDescription]:
    for name, field in model.model_fields.items():
        if meaning := field.description:
            if get_origin(field.annotation) is Literal:
                meaning += ": " + ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
            yield SettingDescription(name, _format_default(field), meaning)


def _format_default(field: FieldInfo) -> str:
    if field.is_required():
        return REQUIRED
    if isinstance(field.default, BaseModel):
        return f"{type(field.default).__name__}()"
    return "" if field.default_factory or field.default in (None, ()) else json.dumps(field.default)
