"""The settings of a fit: one definition for Python, workflow files and the command line."""

import math
from collections.abc import Hashable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from fieldfit.config.priors import Laplacian, Matern, NonNegative, Positive, PriorSetting
from fieldfit.config.regression import MAX_LATTICE_X, MAX_X, REGRESSION_SETTINGS
from fieldfit.config.validation import STRICT_CONFIG, parse_model, to_builtin
from fieldfit.errors import InputError, suggest_name
from fieldfit.tables.categories import ColumnKind
from fieldfit.tables.options import ReadOptions, TableOptions

ROW_SETTINGS = (
    "x", "y", "categorical", "read", "where", "derive",
    "counts", "weights", "log_weights", "exposure", "censored", "error",
    "correlation_time", "bounds", "outside", "periodic", "discrete", "atoms"
)  # fmt: skip
"""The settings that decide which rows a fit uses, and their weights."""
ERROR_GROUP_COUNT = 6
"""Errors that span a factor of ten are then within 20% of their group's width. Each group costs a
blur in every step."""
SECONDS_PER_DAY = 86_400
_DEFAULT_READ_OPTIONS = ReadOptions()


def _to_name_list(value: Any) -> Any:
    if value is None:
        return ()
    return [str(name) for name in (value if isinstance(value, list) else [value])]


def _to_auto_or_list(value: Any) -> Any:
    if value is None:
        return []
    return value if value == "auto" or isinstance(value, list) else [value]


def _to_auto_or_names(value: Any) -> Any:
    return value if value == "auto" else _to_name_list(value)


def _replace_infinite_bound(value: Any) -> Any:
    return None if value in (math.inf, -math.inf, "None") else value


def _replace_missing_options(value: Any) -> Any:
    return _DEFAULT_READ_OPTIONS if value is None else value


CellCount = Annotated[int, Field(ge=2)]
ColumnNames = Annotated[tuple[str, ...], BeforeValidator(_to_name_list)]
Bound = float | datetime | date
OptionalBound = Annotated[Bound | None, BeforeValidator(_replace_infinite_bound)]


class Settings(BaseModel):
    """What a fit depends on, apart from the data. Create one with `parse_settings`."""

    model_config = STRICT_CONFIG

    y: ColumnNames = Field(
        min_length=1, max_length=2, description="one or two columns whose density is estimated"
    )
    x: ColumnNames = Field(
        (), max_length=MAX_X, description=f"up to {MAX_X} columns that it depends on"
    )
    categorical: ColumnNames = Field(
        (),
        description="columns of x or y whose numbers are labels, as text and booleans always are",
    )
    read: Annotated[ReadOptions, BeforeValidator(_replace_missing_options)] = Field(
        default_factory=lambda: _DEFAULT_READ_OPTIONS,
        description="`{option: value}`, for a file whose format is ambiguous: "
        + ", ".join(f"`{name}`" for name in ReadOptions.model_fields),
    )
    where: str | None = Field(
        default=None, description="an SQL expression over the columns; other rows are left out"
    )
    derive: dict[str, str] | None = Field(
        default=None,
        description="`{name: SQL expression}`: new columns, which any other setting may use",
    )
    counts: str | None = Field(
        default=None,
        description="a column: how often each row was seen. A missing count masks the row",
    )
    weights: str | None = Field(
        default=None, description="a column of weights; only ratios among rows of similar x matter"
    )
    log_weights: str | None = Field(
        default=None,
        description="a column of natural logarithms of weights, with any offset, for `weights`",
    )
    exposure: str | None = Field(
        default=None,
        description="with `counts`, a column proportional to how long or how well each row was "
        "observed. The density is per unit of exposure, and 0 masks the row",
    )
    censored: str | None = Field(
        default=None,
        description="for one y, a column: 0 where y was observed, 1 where the true value is above "
        "it, and -1 where it is below",
    )
    error: dict[str, NonNegative | str] | None = Field(
        default=None,
        description="`{y column: number or column}`: the standard deviation of a Gaussian "
        "measurement error or point spread. The density is that of the true values",
    )
    correlation_time: Literal["auto"] | Positive = Field(
        "auto",
        description="rows for each independent observation; `auto` reads it from their order",
    )
    bounds: dict[str, tuple[OptionalBound, OptionalBound]] | None = Field(
        default=None, description="`{column: (low, high)}`; an end may be `None`"
    )
    outside: Literal["error", "drop"] = Field(
        "error", description="what happens to rows beyond a bound"
    )
    periodic: dict[str, tuple[Bound, Bound]] | None = Field(
        default=None,
        description="`{column: (start, end)}`; values are wrapped. A `dayofyear`, `month` or "
        "`hour` that covers its cycle is periodic too, unless it has bounds or this is `{}`",
    )
    resolution: Literal["auto"] | NonNegative | dict[str, NonNegative] = Field(
        "auto",
        description="the step on which y was recorded, or `{column: step}`; 0 means exact",
    )
    atoms: Annotated[Literal["auto"] | tuple[Bound, ...], BeforeValidator(_to_auto_or_list)] = (
        Field(
            "auto",
            description="the values of one y that are point masses, as a list; `[]` means none",
        )
    )
    discrete: Annotated[Literal["auto"] | tuple[str, ...], BeforeValidator(_to_auto_or_names)] = (
        Field(
            "auto",
            description="the y columns that are whole-number counts, as a list; `[]` means none",
        )
    )
    grid: CellCount | dict[str, CellCount] | None = Field(
        default=None, description="cells along each axis, or `{column: cells}`; chosen if left out"
    )
    prior: PriorSetting = Field(Matern(), description="`Matern` or `Laplacian`")
    boundary: Literal["free", "reflect", "zero"] = Field(
        "free", description="what the field does at the edges of axes that are not periodic"
    )
    frame: Literal["auto", "box", "adaptive"] = Field(
        "auto", description="how the data's units map onto the lattice"
    )
    parametrization: Literal["softmax", "log", "sqrt", "direct"] = Field(
        "softmax", description="the density as a function of the field"
    )
    solver: Literal["newton", "lbfgs", "prior", "gradient"] = Field(
        "newton", description="the learning matrix"
    )
    preconditioner: Literal["two_level", "prior"] = Field(
        "two_level", description="for the conjugate gradients of `newton`"
    )
    constraint: Literal["eliminate", "multiplier"] = Field(
        "eliminate", description="how normalisation is enforced"
    )
    tolerance: Positive = Field(
        1e-4, description="the estimated distance from the minimum energy, in nats"
    )
    max_steps: Annotated[int, Field(ge=1)] | None = Field(
        default=None, description="the solver's step limit; each solver has its own if left out"
    )
    seed: Annotated[int, Field(ge=0)] = Field(0, description="seeds every random choice")

    @property
    def axes(self) -> tuple[str, ...]:
        """The columns that span the lattice: x first, then y."""
        return self.x + self.y

    @property
    def columns(self) -> tuple[str, ...]:
        """Every column that the fit reads."""
        extras = (
            name for name in (self.counts, self.weight_column, self.exposure) if name is not None
        )
        return tuple(dict.fromkeys((*self.recorded_columns, *extras)))

    @property
    def recorded_columns(self) -> tuple[str, ...]:
        """The columns that say what was recorded of a row: the axes, `censored` and `error`."""
        censored = (self.censored,) if self.censored else ()
        return tuple(dict.fromkeys((*self.axes, *censored, *self.error_columns)))

    @property
    def error_columns(self) -> tuple[str, ...]:
        """The columns that `error` names as its values."""
        return tuple(each for each in (self.error or {}).values() if isinstance(each, str))

    @property
    def error_group_count(self) -> int:
        """The number of widths into which the rows' errors are grouped, or 0 without `error`."""
        return ERROR_GROUP_COUNT if self.error_columns else int(bool(self.error))

    @property
    def is_indirect(self) -> bool:
        """Whether a row's y may differ from its true value, under `censored` or `error`."""
        return bool(self.censored or self.error)

    @property
    def weight_column(self) -> str | None:
        """The column of `weights` or of `log_weights`."""
        return self.weights or self.log_weights

    @property
    def is_regression(self) -> bool:
        """Whether the fit needs `fieldfit.regression`, since no lattice can span its columns."""
        return len(self.x) > MAX_LATTICE_X or bool(self.categorical)

    @property
    def table_options(self) -> ReadOptions:
        """How to read the rows of a fit: `read`, `where` and `derive`."""
        if not (self.where or self.derive):
            return self.read
        derive = tuple((self.derive or {}).items())
        return TableOptions(**dict(self.read), where=self.where, derive=derive)

    @property
    def query_options(self) -> ReadOptions:
        """How to read the rows of a query, which keeps every row and may give derived columns."""
        if not self.derive:
            return self.read
        return TableOptions(**dict(self.read), derive=tuple(self.derive.items()), is_query=True)

    @property
    def declared_atoms(self) -> list[float]:
        """The distinct values in `atoms` as ascending numbers, wrapped if y is periodic."""
        atoms = [] if self.atoms == "auto" else list(map(_to_number, self.atoms))
        if self.is_periodic(self.y[0]):
            start, end = self.get_limits(self.y[0])
            atoms = [a if start <= a < end else start + (a - start) % (end - start) for a in atoms]
        return sorted(set(atoms))

    @property
    def discrete_columns(self) -> tuple[str, ...]:
        """The y columns that are declared to be discrete."""
        return () if self.discrete == "auto" else self.discrete

    @property
    def may_detect_counts(self) -> bool:
        """Whether one y of small counts is discrete: no setting says how it was recorded."""
        name = self.y[0]
        is_described = (
            get_column_setting(self.resolution, name) not in ("auto", None)
            or self.declared_atoms
            or self.is_indirect
            or self.exposure
            or self.is_periodic(name)
            or self.has_fixed_cells(name)
        )
        return self.discrete == "auto" and len(self.y) == 1 and not is_described

    @property
    def prior_is_given(self) -> bool:
        """Whether the prior leaves no hyperparameter to choose."""
        prior = self.prior
        return isinstance(prior, Laplacian) or (
            None not in (prior.amplitude, prior.smoothness)
            and all(get_column_setting(prior.length, name) for name in self.axes)
        )

    @property
    def rows_key(self) -> Hashable:
        """Equal for settings under which a source gives the same validated rows, or error."""
        return *(_to_hashable(getattr(self, name)) for name in ROW_SETTINGS), self.prior_is_given

    @property
    def frames_key(self) -> Hashable:
        """Equal for settings under which a source gives the same candidate frames."""
        is_softmax = self.parametrization == "softmax"
        fixed_axes = tuple(map(self.has_fixed_cells, self.axes))
        return (
            self.rows_key,
            _to_hashable(self.resolution),
            self.atoms,
            self.frame,
            fixed_axes,
            is_softmax,
        )

    def get_limits(self, column: str) -> tuple[float, float]:
        """Return the bounds or the period of `column` as numbers, infinite where there is none."""
        limits = self.periodic if self.is_periodic(column) else self.bounds
        low, high = (limits or {}).get(column, (None, None))
        return (
            -math.inf if low is None else _to_number(low),
            math.inf if high is None else _to_number(high),
        )

    def is_periodic(self, column: str) -> bool:
        """Return whether `periodic` names `column`."""
        return column in (self.periodic or ())

    def has_fixed_cells(self, column: str) -> bool:
        """Return whether the grid of `column` and both of its limits are given."""
        has_grid = get_column_setting(self.grid, column) is not None
        return has_grid and all(map(math.isfinite, self.get_limits(column)))

    def add_periods(self, periods: Mapping[str, tuple[float, float]]) -> "Settings":
        """Return these settings with the `periods` that a file declares for its columns.

        Only axes that neither `periodic` nor `bounds` names become periodic.
        """
        added = {
            name: period
            for name, period in periods.items()
            if name in self.axes
            and not self.is_periodic(name)
            and name not in (self.bounds or ())
            and name not in self.categorical
        }
        if not added:
            return self
        return parse_settings(dict(self) | {"periodic": (self.periodic or {}) | added})

    def add_categorical(self, kinds: Mapping[str, ColumnKind]) -> "Settings":
        """Return these settings with the columns of labels among `kinds` in `categorical`.

        Text always is. A boolean y, and numbers declared categorical, stay numbers if the other
        settings need that. A boolean x stays 0 and 1, which is the same model.
        """

        def add_names(settings: Settings, names: list[str]) -> Settings:
            if not (added := [name for name in names if name not in settings.categorical]):
                return settings
            return parse_settings(dict(settings) | {"categorical": [*settings.categorical, *added]})

        settings = add_names(self, [name for name in self.axes if kinds.get(name) == "text"])
        for name in self.axes:
            if kinds.get(name) == "declared" or (kinds.get(name) == "boolean" and name in self.y):
                with suppress(InputError):
                    settings = add_names(settings, [name])
        return settings

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self._check_column_names()
        if self.is_regression:
            self._check_regression()
        self._check_limits()
        self._check_weighting()
        self._check_discrete()
        self._check_recording()
        self._check_atoms()
        if isinstance(self.prior, Laplacian) and not any(self.prior.coefficients):
            raise ValueError("prior.coefficients are all zero. Make at least one positive")
        if self.parametrization != "softmax" and not self.prior_is_given:
            raise ValueError(
                f"parametrization={self.parametrization!r} needs a fully given prior. Set its "
                "length, amplitude and smoothness, or use 'softmax'"
            )
        return self

    def _check_column_names(self) -> None:
        axes, prior = self.axes, self.prior
        if len(set(axes)) < len(axes):
            raise ValueError(f"x={list(self.x)} and y={list(self.y)} repeat a column. Name it once")
        column_settings = {
            "categorical": dict.fromkeys(self.categorical),
            "bounds": self.bounds,
            "periodic": self.periodic,
            "resolution": self.resolution,
            "grid": self.grid,
            "prior.length": prior.length if prior.kind == "matern" else None,
            "prior.axis_weights": prior.axis_weights if prior.kind == "laplacian" else None,
        }
        for setting, value in column_settings.items():
            for column in value if isinstance(value, dict) else ():
                if column not in axes:
                    raise ValueError(
                        f"{setting} names {column!r}, which is neither x nor y. "
                        + suggest_name(column, axes)
                    )

    def _check_regression(self) -> None:
        cause = (
            f"the categorical {self.categorical[0]!r}" if self.categorical else "more than two x"
        )
        remedy = "Leave it out, or use at most two x and only numbers or dates"
        if len(self.y) > 1:
            raise ValueError(f"Two y, {list(self.y)}, cannot be combined with {cause}. Fit each y")
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            is_neutral = value == field.default or (name == "correlation_time" and value == 1)
            if name not in REGRESSION_SETTINGS and not is_neutral:
                raise ValueError(f"{name}={value!r} cannot be combined with {cause}. {remedy}")
        if self.is_periodic(self.y[0]):
            raise ValueError(
                f"periodic[{self.y[0]!r}], a y, cannot be combined with {cause}. {remedy}"
            )
        for name in self.categorical:
            is_y = name in self.y
            conflicts = {
                "bounds": name in (self.bounds or ()),
                "periodic": self.is_periodic(name),
                "resolution": is_y
                and get_column_setting(self.resolution, name) not in ("auto", None),
                "atoms": is_y and self.atoms not in ("auto", ()),
                "discrete": name in self.discrete_columns,
            }
            for setting in filter(conflicts.get, conflicts):
                raise ValueError(
                    f"{setting} does not apply to the categorical {name!r}. Leave it out"
                )

    def _check_discrete(self) -> None:
        names = list(self.discrete_columns)
        if names and set(names) != set(self.y):
            raise ValueError(
                f"discrete={names} must name every column of y={list(self.y)}, or none. For the "
                "count given the other column, make that one an x"
            )
        if any(map(self.is_periodic, names)):
            raise ValueError(f"discrete={names} cannot be periodic. Leave out one of the two")

    def _check_atoms(self) -> None:
        if not (atoms := self.declared_atoms):
            return
        if len(self.y) > 1 or self.discrete_columns:
            raise ValueError(f"atoms={atoms} needs one y that is not discrete. Leave out atoms")
        low, high = self.get_limits(self.y[0])
        if not all(math.isfinite(atom) and low <= atom <= high for atom in atoms):
            raise ValueError(f"atoms={atoms} must be finite and within bounds[{self.y[0]!r}]")

    def _check_weighting(self) -> None:
        if self.weights and self.log_weights:
            raise ValueError(
                f"weights={self.weights!r} and log_weights={self.log_weights!r} are both given. "
                "Keep one of them"
            )
        if self.log_weights and self.log_weights in (*self.axes, self.counts, self.exposure):
            name = self.log_weights
            raise ValueError(
                f"log_weights={name!r} has another role in the fit too. Name a copy of it, from "
                f"derive={{'log_weight': {name!r}}}"
            )
        if self.exposure and not self.counts:
            raise ValueError(
                f"exposure={self.exposure!r} needs counts. List each bin or pixel as a row, with "
                "the empty ones, and name its count in counts"
            )

    def _check_recording(self) -> None:
        if not self.is_indirect:
            return
        given = f"censored={self.censored!r}" if self.censored else f"error={self.error}"
        for column in self.error or ():
            if column not in self.y:
                raise ValueError(
                    f"error names {column!r}, which is not a y. Errors apply to y={list(self.y)}"
                )
        if self.censored and (len(self.y) > 1 or self.is_periodic(self.y[0])):
            raise ValueError(
                f"{given} needs one y that is not periodic, and y={list(self.y)}. Make any other "
                "column an x, or leave out censored"
            )
        for column in filter(None, (self.censored, *self.error_columns)):
            if column in self.y or (column == self.censored and column in self.x):
                raise ValueError(f"{given} repeats the column {column!r} of x or y. Name it once")
        conflicts = {
            "discrete": self.discrete_columns,
            "atoms": self.declared_atoms,
            "parametrization": self.parametrization != "softmax",
        }
        for setting, has_conflict in conflicts.items():
            if has_conflict:
                raise ValueError(
                    f"{given} cannot be combined with {setting}={getattr(self, setting)!r}. "
                    f"Leave out {setting}"
                )

    def _check_limits(self) -> None:
        for setting, limits in (("bounds", self.bounds), ("periodic", self.periodic)):
            for column, given in (limits or {}).items():
                if setting == "bounds" and self.is_periodic(column):
                    raise ValueError(f"{column!r} is in both bounds and periodic. Keep one of them")
                low, high = self.get_limits(column)
                if low >= high:
                    raise ValueError(
                        f"{setting}[{column!r}]={given} is empty. "
                        "Give the low end first, and a greater high end"
                    )


def _to_number(bound: Bound) -> float:
    """Return `bound` with a date as days since 1970. A time without a zone is in UTC."""
    if not isinstance(bound, date):
        return bound
    moment = bound if isinstance(bound, datetime) else datetime(bound.year, bound.month, bound.day)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS_PER_DAY


def _to_hashable(value: Hashable | Mapping[str, Hashable]) -> Hashable:
    return frozenset(value.items()) if isinstance(value, Mapping) else value


def get_column_setting[T](setting: T | dict[str, T] | None, column: str) -> T | None:
    """Return one column's value of a setting that is a single value or `{column: value}`."""
    return setting.get(column) if isinstance(setting, dict) else setting


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Validate a user's settings, or raise `InputError`.

    >>> parse_settings({"y": "speed", "grd": 64})
    Traceback (most recent call last):
    fieldfit.errors.InputError: Unknown setting 'grd'. Did you mean 'grid'?
    """
    return parse_model(Settings, to_builtin(values))
