"""Validation of users' values by pydantic, with errors in the users' terms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from fieldfit.errors import InputError, suggest_name

STRICT_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)
EXAMPLES = {
    "bounds": "{'speed': [0, 45]}",
    "error": "{'flux': 0.5} or {'flux': 'flux_error'}",
    "periodic": "{'angle': [0, 360]}",
    "prior": "{'kind': 'matern', 'length': 0.3}",
    "read": "{'delimiter': ';'}",
}
"""A valid value for each setting whose structure an error message should show."""

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


def to_builtin(value: Any) -> Any:
    """Return `value` with NumPy's scalars and arrays, at any depth, as Python's types."""
    if type(value) in _SCALAR_TYPES:
        return value
    if isinstance(value, dict | Mapping):
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple) or np.ndim(value) > 0:
        return [to_builtin(item) for item in value]
    return value


def parse_model[Model: BaseModel](model: type[Model], values: Mapping[str, Any]) -> Model:
    """Build any pydantic model from a user's values, or raise one `InputError` in their terms."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise InputError(explain_validation_error(error, values, model)) from None


def explain_validation_error(
    error: ValidationError, values: Mapping[str, Any], model: type[BaseModel], prefix: str = ""
) -> str:
    """Describe the most specific failure in `error`. `prefix` precedes the setting's name."""
    failure = max(error.errors(), key=lambda failure: _rank_failure(failure, values))
    path = _get_setting_path(failure, values)
    name = prefix + ".".join(path)
    if failure["type"] == "extra_forbidden":
        return f"Unknown setting {name!r}. {suggest_name(path[-1], _list_keys(model, path[:-1]))}"
    if failure["type"] == "missing" and isinstance(failure["loc"][-1], str):
        return f"The setting {name!r} is missing. Give it a value."
    if isinstance(cause := failure.get("ctx", {}).get("error"), InputError):
        return str(cause)
    reason = failure["msg"].removeprefix("Value error, ")
    reason += "" if reason[-1] in ".?" else "."
    reason += f" Write it as in {EXAMPLES[name]}." if name in EXAMPLES else ""
    return f"{name}={failure['input']!r} is not valid: {reason}" if name else reason


def _rank_failure(failure: ErrorDetails, values: Mapping[str, Any]) -> tuple[int, ...]:
    """Rank unknown keys first, then deep paths, then wrong values above wrong types."""
    kind = failure["type"]
    return (
        kind == "extra_forbidden",
        len(_get_setting_path(failure, values)),
        not kind.endswith("_type"),
        kind.startswith(("greater", "less")),
    )


def _get_setting_path(failure: ErrorDetails, values: Mapping[str, Any]) -> list[str]:
    """Follow the failure's location through `values`, skipping the names of union members."""
    path, value = list[str](), dict(values)
    for part in failure["loc"]:
        if isinstance(value, dict) and (part in value or failure["type"] == "missing"):
            path.append(str(part))
            value = value.get(str(part), {})
    return path


def _list_keys(model: type[BaseModel], path: list[str]) -> list[str]:
    """Return the field names of the model that is nested at `path` in `model`."""
    for name in path:
        nested = model.model_fields[name].annotation if name in model.model_fields else None
        if isinstance(nested, type) and issubclass(nested, BaseModel):
            model = nested
    return list(model.model_fields)
