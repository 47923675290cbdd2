"""The selected hyperparameters of a fit, nested as `ff.fit` takes them."""

from functools import reduce
from operator import getitem
from typing import Any

from fieldfit.config.priors import Matern
from fieldfit.config.settings import Settings, get_column_setting
from fieldfit.fitting.result import FitResult


def nest_chosen_settings(fit: FitResult) -> dict[str, Any]:
    """Return `fit.hyperparameters` as nested settings, which dotted names index too."""
    chosen = _DottedDict()
    for dotted_name, value in fit.hyperparameters.items():
        setting, _, key = dotted_name.partition(".")
        if not key:
            chosen[setting] = value
            continue
        if setting not in chosen:
            chosen[setting] = _expand_given_setting(setting, fit.settings)
        if setting == "prior" and key.startswith("length."):
            chosen[setting]["length"][key.removeprefix("length.")] = value
        else:
            chosen[setting][key] = value
    if fit.settings.resolution == "auto":
        chosen.setdefault("resolution", {})  # Point masses and copies leave it to be detected.
    return chosen


class _DottedDict(dict[str, Any]):
    """Nested dictionaries in which `["a.b"]` means `["a"]["b"]`."""

    def __missing__(self, dotted_name: str) -> Any:
        if "." not in dotted_name:
            raise KeyError(dotted_name)
        return reduce(getitem, dotted_name.split("."), self)


def _expand_given_setting(setting: str, settings: Settings) -> dict[str, Any]:
    """Return the given part of `setting` as a dictionary, to which chosen values can be added."""

    def expand_by_column(value: Any) -> dict[str, Any]:
        values = {column: get_column_setting(value, column) for column in settings.axes}
        return {column: each for column, each in values.items() if each is not None}

    if setting == "prior" and isinstance(settings.prior, Matern):
        return settings.prior.model_dump() | {"length": expand_by_column(settings.prior.length)}
    value = getattr(settings, setting)
    return expand_by_column(value) if isinstance(value, dict) else {}
