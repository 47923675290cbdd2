"""Workflow and cluster files: YAML 1.2 of limited size, which holds values and never code."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from fieldfit.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 200_000  # after aliases are expanded

type Document = str | os.PathLike[str] | Mapping[str, Any]
"""A YAML file, or the mapping that it would hold."""


def read_document(document: Document) -> dict[str, Any]:
    """Return a document's keys and values, in the types that JSON has."""
    if isinstance(document, Mapping):
        return dict(_to_json_types(document, "The mapping"))
    try:
        with Path(document).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {document}: {error.strerror}. Check the path.") from None
    values = parse_yaml(content, str(document))
    if not isinstance(values, dict):
        raise InputError(f"{document} is not a YAML file of `key: value` lines. Check the path.")
    return values


def parse_yaml(text: str | bytes, title: str) -> Any:
    """Parse YAML `text`. Error messages refer to it as `title`.

    >>> parse_yaml("{y: no, tolerance: 1e-3}", "it")
    {'y': 'no', 'tolerance': 0.001}
    """
    if len(text) > MAX_BYTES:
        raise InputError(
            f"{title} is larger than the limit of {MAX_BYTES // 1024} KiB. Name files with a glob, "
            "and long sweeps with {linear: ...} or {log: ...}."
        )
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        root = yaml.compose(text)
        if root is None:
            return None
        if any(islice(_iter_expanded_nodes(root, MAX_DEPTH), MAX_VALUES, None)):
            raise InputError(f"{title} expands to over {MAX_VALUES:,} values. Use fewer aliases.")
        values = yaml.constructor.construct_document(root)
    except InputError:
        raise
    except MaxDepthExceededError:
        raise InputError(f"{title} nests more than {MAX_DEPTH} deep. Flatten it.") from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        remedy = "Keep one." if isinstance(error, DuplicateKeyError) else "Correct the YAML there."
        raise InputError(f"{title}, line {mark.line + 1}: {error.problem}. {remedy}") from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise InputError(f"{title} is not valid YAML: {error}") from None
    return _to_json_types(values, title)


def parse_assignments(texts: Iterable[str]) -> dict[str, Any]:
    """Parse the `KEY=VALUE` arguments of `--set`, whose values are YAML.

    The keys are in the order of their last assignment.

    >>> parse_assignments(["grid=[32, 64]", "prior.length = 1e-1"])
    {'grid': [32, 64], 'prior.length': 0.1}
    """
    values = dict[str, Any]()
    for text in texts:
        key, separator, value = text.partition("=")
        if not separator:
            raise InputError(f"--set {text} has no value. Write KEY=VALUE, as in --set grid=64.")
        key = key.strip()
        values.pop(key, None)
        values[key] = parse_yaml(value, f"--set {key}")
    return values


def _iter_expanded_nodes(node: Node, depth: int) -> Iterator[Node]:
    """Yield the nodes as often as aliases repeat them."""
    if depth == 0:
        raise MaxDepthExceededError
    yield node
    if isinstance(node, MappingNode | SequenceNode):
        for item in node.value:
            for child in item if isinstance(item, tuple) else (item,):
                yield from _iter_expanded_nodes(child, depth - 1)


def _to_json_types(values: Any, title: str) -> Any:
    try:
        return json.loads(json.dumps(to_jsonable_python(values, fallback=_to_list)))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{title} may hold only text, numbers, dates, paths and lists of them: {error}"
        ) from None


def _to_list(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}.")
    return value.tolist()
