"""A workflow: which data to fit, with which settings, and where the results go."""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, product
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from fieldfit.config.priors import Laplacian, Matern
from fieldfit.config.settings import Settings, parse_settings
from fieldfit.config.validation import parse_model
from fieldfit.errors import InputError, suggest_name
from fieldfit.posterior.chains import MAX_DRAWS
from fieldfit.store.labels import to_canonical_json
from fieldfit.store.schema import MAX_RUNS
from fieldfit.sweep.documents import Document, parse_assignments, read_document
from fieldfit.sweep.folds import Folds, parse_folds
from fieldfit.tables import ReadOptions, Table, get_default_columns

SPACINGS: dict[str, Any] = {"linear": np.linspace, "log": np.geomspace}
TABLE_SETTINGS = ("read", "where", "derive")  # applied once, when the data is read
PRIOR_KEYS = [*Matern.model_fields, *Laplacian.model_fields]
MAX_COMBINATIONS_TRIED = 50  # in search of one that is valid
MAX_RANGE_END = 1e300  # the difference of the ends must not overflow
PathPatterns = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
TABLE_ORIGIN = "the table in memory"  # stands for its path, in `data` and in a store


def _check_group_by(columns: str | list[str] | None) -> str | list[str] | None:
    if not isinstance(columns, list):
        return columns
    if len(set(columns)) < len(columns):
        raise ValueError("names a column twice")
    return columns if len(columns) > 1 else next(iter(columns), None)


class WorkflowOptions(BaseModel):
    """The keys of a workflow file that are not settings of a fit."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    data: PathPatterns = Field(min_length=1)
    pool: bool = False
    group_by: Annotated[str | list[str] | None, AfterValidator(_check_group_by)] = None
    sweep: dict[str, Any] | None = None
    folds: Any = None
    draws: int = Field(0, ge=0, le=MAX_DRAWS)
    keep: Literal["all", "best", "none"] = "all"
    output: str | None = None


@dataclass(frozen=True)
class Workflow:
    """A validated workflow. Create one with `load_workflow`."""

    options: WorkflowOptions
    fixed: dict[str, Any]  # the settings that all runs share, as written
    sweep: dict[str, list[Any]]
    folds: Folds | None
    base_directory: Path  # what the paths of the data are relative to
    output: Path
    read_options: ReadOptions
    table: Table = None  # in memory, in place of the files of `options.data`
    periods: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # that files declare

    @property
    def runs_per_dataset(self) -> int:
        """The number of combinations of swept values."""
        return prod(map(len, self.sweep.values()))

    @property
    def group_columns(self) -> tuple[str, ...]:
        group_by = self.options.group_by or ()
        return (group_by,) if isinstance(group_by, str) else tuple(group_by)

    def is_swept(self, setting: str) -> bool:
        """Whether a setting, or any part of it, is swept."""
        return any(name.partition(".")[0] == setting for name in self.sweep)

    def to_mapping(self) -> dict[str, Any]:
        """Return the mapping that a store keeps."""
        return self.options.model_dump(exclude={"output"}) | self.fixed | {"sweep": self.sweep}

    @cached_property
    def examples(self) -> list[Settings]:
        """Valid settings that span the sweep. Raises if a swept value can never be valid."""
        examples = [find_valid_settings(self.fixed, self.sweep)]
        for setting, values in self.sweep.items():
            is_range = len(values) > MAX_COMBINATIONS_TRIED and {*map(type, values)} <= {int, float}
            for value in (min(values), max(values)) if is_range else values:
                examples.append(find_valid_settings(self.fixed, self.sweep | {setting: [value]}))
        return examples


def load_workflow(
    document: Document,
    assignments: Sequence[str] = (),
    output: str | os.PathLike[str] | None = None,
) -> Workflow:
    """Read and validate a workflow. `assignments` are `KEY=VALUE` texts that override it.

    >>> document = {"data": "wind.csv", "y": "speed", "sweep": {"grid": {"log": [16, 64, 3]}}}
    >>> workflow = load_workflow(document, ["prior.length=0.2"], output="wind.zarr")
    >>> workflow.fixed, workflow.sweep
    ({'y': 'speed', 'prior': {'length': 0.2}}, {'grid': [16, 32, 64]})
    """
    file = None if isinstance(document, Mapping) else Path(document).expanduser().absolute()
    base_directory = file.parent if file else Path.cwd()
    table = None
    if isinstance(document, Mapping) and _is_table(document.get("data")):
        table, document = document["data"], {**document, "data": TABLE_ORIGIN}
    values = merge_settings({}, read_document(document))
    for name, value in parse_assignments(assignments).items():
        values = _override_key(values, name, value)
    for name in values:
        _check_name(name, [*WorkflowOptions.model_fields, *Settings.model_fields])
    options = parse_model(
        WorkflowOptions, {k: v for k, v in values.items() if k in WorkflowOptions.model_fields}
    )
    fixed = {k: v for k, v in values.items() if k not in WorkflowOptions.model_fields}
    sweep = _parse_sweep(options.sweep or {})
    read_options = _parse_read_options(fixed)
    first = base_directory / options.data[0] if table is None else table
    if "y" not in fixed | sweep and (table is not None or first.is_file()):
        fixed |= {"y": list(y)} if (y := get_default_columns(first, read_options)) else {}
    if output is None:
        if not (output_name := options.output or (file and f"{file.stem}.zarr")):
            raise InputError("The workflow has no `output`. Name the store to write.")
        output = base_directory / Path(output_name).expanduser()
    store = Path(output).expanduser().resolve()
    workflow = Workflow(
        options,
        fixed,
        sweep,
        parse_folds(options.folds),
        base_directory,
        store,
        read_options,
        table,
    )
    _check_parametrizations(workflow)
    return workflow


def merge_settings(fixed: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fixed` updated with `changes`, whose keys may be dotted paths.

    >>> merge_settings({"x": "day", "y": "rain", "grid": 32}, {"grid.rain": 64})["grid"]
    {'day': 32, 'rain': 64}
    """
    values = dict(fixed)
    for name in sorted(changes, key=lambda name: name.count(".")):
        *outer, last = name.split(".", 2 if name.startswith("prior.") else 1)
        inner = values
        for key in outer:
            current = inner.get(key)
            if isinstance(current, int | float):  # one number applies to every axis
                current = dict.fromkeys(_get_axis_names(values), current)
            inner[key] = dict(current) if isinstance(current, Mapping) else {}
            inner = inner[key]
        inner[last] = changes[name]
    if (categorical := values.get("categorical")) and changes.keys() & {"x", "y"}:
        names = categorical if isinstance(categorical, list | tuple) else [categorical]
        values["categorical"] = [name for name in names if str(name) in _get_axis_names(values)]
    return values


def iter_combinations(sweep: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """Yield each combination of swept values, with the last setting changing fastest."""
    return (dict(zip(sweep, values, strict=True)) for values in product(*sweep.values()))


def check_run_count(run_count: float) -> None:
    if run_count > MAX_RUNS:
        raise InputError(
            f"The sweep has {run_count:,} runs, over the limit of {MAX_RUNS:,} for one store. "
            "Sweep fewer values, or divide the datasets among several workflows."
        )


def _is_table(data: Any) -> bool:
    """Whether the value of `data` is a table in memory, and not one or more paths."""
    if data is None or isinstance(data, str | os.PathLike | int | float | Set | Generator | map):
        return False
    if isinstance(data, list | tuple):  # a whole number names a file, as it does in YAML
        return not all(isinstance(item, str | os.PathLike | int) for item in data)
    if getattr(data, "ndim", 0) == 1:
        return not all(isinstance(item, str | os.PathLike) for item in data)
    return True


def _get_axis_names(values: Mapping[str, Any]) -> list[str]:
    x_and_y = [values.get("x") or [], values.get("y") or []]
    return [str(name) for part in x_and_y for name in (part if isinstance(part, list) else [part])]


def _override_key(values: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    """Set `name` to `value`, and remove it from the sweep, which would take precedence."""
    if isinstance(sweep := values.get("sweep"), dict):
        kept = {k: v for k, v in sweep.items() if not f"{k}.".startswith(f"{name}.")}
        values = values | {"sweep": kept}
    return merge_settings(values, {name: value})


def _check_name(name: str, known: list[str], prefix: str = "") -> None:
    if name in ("device", "workers"):
        raise InputError(f"{name!r} is not a setting. Put it in a cluster file, for --cluster.")
    if name not in known:
        raise InputError(f"Unknown setting {prefix + name!r}. {suggest_name(name, known)}")


def _parse_read_options(fixed: Mapping[str, Any]) -> ReadOptions:
    """Validate `TABLE_SETTINGS` alone, since the default y depends on them."""
    return parse_settings(
        {"y": "y"} | {key: fixed.get(key) for key in TABLE_SETTINGS}
    ).table_options


def _parse_sweep(sweep: Mapping[str, Any]) -> dict[str, list[Any]]:
    for setting in sweep:
        head, *rest = setting.split(".")
        if head in (*WorkflowOptions.model_fields, *TABLE_SETTINGS):
            raise InputError(f"{head!r} cannot be swept. Give it one value, outside `sweep`.")
        _check_name(head, list(Settings.model_fields), "sweep.")
        if head == "prior" and rest:
            _check_name(rest[0], PRIOR_KEYS, "sweep.prior.")
    check_run_count(prod(_count_values(setting, values) for setting, values in sweep.items()))
    return {setting: _expand_values(setting, values) for setting, values in sweep.items()}


def _count_values(setting: str, values: Any) -> int:
    """Return the length of a swept setting's list or range, without expanding the range."""
    if isinstance(values, list) and values:
        return len(values)
    if isinstance(values, dict) and len(values) == 1:
        [(spacing, arguments)] = values.items()
        match arguments:
            case [int() | float() as first, int() | float() as last, int() | float() as count]:
                has_valid_ends = all(abs(end) < MAX_RANGE_END for end in (first, last)) and (
                    spacing == "linear" or min(first, last) > 0
                )
                if spacing in SPACINGS and has_valid_ends and count >= 1 and count % 1 == 0:
                    return int(count)
    raise InputError(
        f"sweep.{setting}={values!r} is not valid. Give a list of values, {{linear: [first, last, "
        "count]}, or {log: [first, last, count]} with positive ends. Name a part of a setting "
        "with dots, as in prior.length."
    )


def _expand_values(setting: str, values: Any) -> list[Any]:
    if isinstance(values, dict):
        [(spacing, (first, last, count))] = values.items()
        # Rounding makes 0.2 exactly 0.2, so that xarray finds it and a longer range shares it.
        values = [float(f"{value:.12g}") for value in SPACINGS[spacing](first, last, int(count))]
        if setting.split(".")[0] in ("grid", "seed", "max_steps"):
            values = [round(value) for value in values]
    return list({to_canonical_json(value): value for value in values}.values())


def find_valid_settings(fixed: Mapping[str, Any], sweep: Mapping[str, list[Any]]) -> Settings:
    """Return the first combination that is valid. Not all need be, as when x and y are swept."""
    errors = []
    truncated = {setting: values[:MAX_COMBINATIONS_TRIED] for setting, values in sweep.items()}
    for swept in islice(iter_combinations(truncated), MAX_COMBINATIONS_TRIED):
        try:
            return parse_settings(merge_settings(fixed, swept))
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _check_parametrizations(workflow: Workflow) -> None:
    non_softmax = {example.parametrization for example in workflow.examples} - {"softmax"}
    if non_softmax and workflow.options.draws:
        raise InputError(
            f"draws={workflow.options.draws} needs parametrization='softmax', not "
            f"{min(non_softmax)!r}. Remove one of the two."
        )
    if (
        non_softmax
        and workflow.options.keep == "best"
        and workflow.runs_per_dataset > 1
        and not workflow.folds
    ):
        raise InputError(
            f"keep='best' cannot rank runs with parametrization={min(non_softmax)!r}, which have "
            "no evidence. Add `folds: 5`."
        )
