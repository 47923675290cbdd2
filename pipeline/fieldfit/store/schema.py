"""What a store holds and what each part is called. Its zarr metadata follows from this alone."""

import re
import unicodedata
import uuid
from collections.abc import Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fieldfit.store.chunks import (
    BARE_KEYS,
    METADATA_FILE,
    PREFIXED_KEYS,
    KeyEncoding,
    choose_block_shape,
)
from fieldfit.store.chunks import RunIndex as RunIndex
from fieldfit.store.labels import to_canonical_json, to_labels
from fieldfit.store.variables import (
    BANDS,
    DETAILS,
    DRAW_SCALARS,
    GRID_SCALARS,
    INTERNAL_SCALARS,
    SCALARS,
    AtomVariables,
    BlockShape,
    DatasetCoordinate,
    Name,
    ScalarVariable,
    SchemaModel,
    StoredAxis,
    View,
)

if TYPE_CHECKING:
    from fieldfit.distributions.grid import OutputGridAxis

FORMAT_VERSION = 2
STATUSES = ("pending", "done", "unconverged", "failed")
MAX_RUNS = 1_000_000
SCALAR_BLOCK_RUNS = 4096
"""The runs in a chunk of scalars. Larger chunks mean fewer files, and more bytes at each flush."""
SHARED_CHUNK_CELLS = 2**15
"""The cells in a chunk that several runs share (256 KB), which is rewritten as they finish."""
MAX_SHARED_TABLE_CELLS = 2**11
"""Tables up to this size go through the driver and share chunks. An fsync of a file of their own
would cost several times as much as their fit does on a GPU."""


class StoreSchema(SchemaModel):
    """A store's dimensions and variables. Runs are only appended, so an index keeps its meaning."""

    token: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """Distinguishes successive stores at one path."""
    datasets: list[str] = Field(default_factory=list)
    sweep: dict[str, list[Any]] = Field(default_factory=dict)
    """Each swept setting's values, in the order in which they were added."""
    dims: dict[str, Name] = Field(default_factory=dict)
    """Each swept setting's dimension."""
    has_draws: bool
    block_shape: BlockShape
    """The runs that share a chunk of `scalars`."""
    scalars: dict[str, ScalarVariable] = Field(default_factory=dict)
    chosen: dict[str, str] = Field(default_factory=dict)
    """The key in `scalars` of each setting that the fits chose."""
    axes: dict[Name, StoredAxis] = Field(default_factory=dict)
    axis_bounds: dict[Name, Name] = Field(default_factory=dict)
    """The name of each axis's CF bounds variable."""
    bounds_dim: Name | None = None
    grid_revision: int = 0
    """How often `axes` were changed."""
    views: list[View] = Field(default_factory=list)
    column_attributes: dict[str, dict[str, str]] = Field(default_factory=dict)
    """The `units` and `long_name` of the source's columns."""
    dataset_coordinates: dict[str, DatasetCoordinate] = Field(default_factory=dict)
    default_settings: dict[str, Any] = Field(default_factory=dict)
    """Defaults that have changed since the store was created. Its further runs use these."""
    ranks_across_x: bool = True
    """Whether runs that differ only in x are compared. In a store from format 1 they are not."""

    @classmethod
    def create(
        cls, datasets: Sequence[str], sweep: Mapping[str, list[Any]], has_draws: bool
    ) -> Self:
        """Return the schema of these runs, without axes."""
        shape = [len(datasets), *map(len, sweep.values())]
        schema = cls(has_draws=has_draws, block_shape=choose_block_shape(shape, SCALAR_BLOCK_RUNS))
        schema.extend(datasets, sweep)
        return schema

    @property
    def run_dims(self) -> tuple[str, ...]:
        """The dimensions that distinguish runs."""
        return ("dataset", *self.dims.values())

    @property
    def shape(self) -> RunIndex:
        return (len(self.datasets), *map(len, self.sweep.values()))

    @property
    def grid_keys(self) -> KeyEncoding:
        """The chunk names of all arrays that depend on `axes`.

        They alternate, so that a new revision is written while the published one stays readable.
        """
        return BARE_KEYS if self.grid_revision % 2 else PREFIXED_KEYS

    def get_scalar_keys(self, key: str) -> KeyEncoding:
        return self.grid_keys if key in GRID_SCALARS else PREFIXED_KEYS

    def get_scalar_file(self, key: str, block_index: RunIndex) -> str:
        """Return the path inside the store of one chunk of `scalars[key]`."""
        return f"{self.scalars[key].path}/{self.get_scalar_keys(key).format_key(block_index)}"

    def get_run_index(self, number: int) -> RunIndex:
        """Convert a run's flat position in `shape` to its position along each of `run_dims`."""
        return tuple(map(int, np.unravel_index(number, self.shape)))

    def get_coordinates(self) -> dict[str, NDArray[Any]]:
        """Return the labels along each of `run_dims`, in the store's order."""
        values = [self.datasets, *self.sweep.values()]
        return dict(zip(self.run_dims, map(to_labels, values), strict=True))

    def get_view(self, x: Sequence[str], y: Sequence[str]) -> View | None:
        """Return the arrays that hold p(y|x), if the store has them."""
        return next((view for view in self.views if (view.x, view.y) == ((*x,), (*y,))), None)

    def count_cells(self, dims: Sequence[str]) -> int:
        return prod(self.axes[dim].cell_count for dim in dims)

    def extend(self, datasets: Sequence[str], sweep: Mapping[str, list[Any]]) -> None:
        """Append the new datasets and swept values, and any standard variable that is missing."""
        self._add_standard_variables()
        self.datasets = list(dict.fromkeys([*self.datasets, *datasets]))
        for setting, values in sweep.items():
            if setting not in self.dims:
                self.dims[setting] = self._make_unique_name(setting.replace(".", "_"), "swept")
            stored_values = self.sweep.setdefault(setting, [])
            seen = set(map(to_canonical_json, stored_values))
            stored_values.extend(value for value in values if to_canonical_json(value) not in seen)

    def reassign_dataset(self, old_name: str, new_name: str) -> None:
        """Give the index of a dataset without finished runs to another. Its runs become pending."""
        self.datasets[self.datasets.index(old_name)] = new_name

    def add_view(
        self, x: Sequence[str], y: Sequence[str], axes: Mapping[str, "OutputGridAxis"]
    ) -> View:
        """Add the arrays for p(y|x) on `axes`. The first view's is called `density`."""
        dims = tuple(self._add_axis(column, axes[column]) for column in (*x, *y))
        arrays = {
            role: self._make_unique_name(role + _format_suffix(x, y), "view")
            if any(view.has_tables for view in self.views)
            else role
            for role in self._roles
        }
        block_shape = self._choose_table_block(dims)
        self.views.append(View(x=(*x,), y=(*y,), dims=dims, arrays=arrays, block_shape=block_shape))
        self._add_standard_variables()
        return self.views[-1]

    def add_regression_view(self, x: Sequence[str], y: Sequence[str]) -> None:
        """Add a choice of x and y whose runs have scores and fits, but no arrays."""
        if self.get_view(x, y) is None:
            one_run = (1,) * len(self.shape)
            self.views.append(View(x=(*x,), y=(*y,), dims=(), arrays={}, block_shape=one_run))

    def add_draws(self) -> None:
        """Add the bands of each view, and the scalars of draws, unless the store has them."""
        if self.has_draws:
            return
        for view in self.views:
            suffix = "" if view is self.views[0] else _format_suffix(view.x, view.y)
            for role in BANDS:
                view.arrays[role] = self._make_unique_name(role + suffix, "view")
        self.has_draws = True
        self._add_standard_variables()

    def add_atoms(self, view: View, count: int) -> None:
        """Make `view` hold `count` point masses for each run."""
        if view.atoms is None:
            suffix = "" if view is self.views[0] else _format_suffix(view.x, view.y)
            view.atoms = AtomVariables(
                dim=self._make_unique_name(f"atom{suffix}", "index"),
                value=self._make_unique_name(f"atom_value{suffix}", "variable"),
                mass=self._make_unique_name(f"atom_mass{suffix}", "variable"),
                count=0,
                block_shape=self._choose_shared_block(view.x_dims),
            )
        view.atoms.count = count

    def add_chosen(self, setting: str, example: Any) -> str:
        """Add a scalar for a chosen setting, and return its key. Numbers are floats, for NaN."""
        name = self._make_unique_name(setting.replace(".", "_"), "chosen")
        is_number = isinstance(example, int | float | np.number)
        self.scalars[name] = ScalarVariable(name=name, data_type="float64" if is_number else "str")
        self.chosen[setting] = name
        return name

    def add_dataset_coordinate(self, column: str, values: Mapping[str, Any]) -> None:
        """Record the value of `column`, a number or text, for some datasets, by their names."""
        if column not in self.dataset_coordinates:
            name = self._make_unique_name(column, "coordinate")
            self.dataset_coordinates[column] = DatasetCoordinate(name=name, values={})
        self.dataset_coordinates[column].values.update(values)

    def replace_axes(self, axes: Mapping[str, "OutputGridAxis"]) -> None:
        """Start a new `grid_revision`, with `axes` by their dimension names."""
        self.grid_revision += 1
        for dim, axis in axes.items():
            self.axes[dim] = StoredAxis.from_grid_axis(self.axes[dim].column, axis)
        for view in self.views:
            view.block_shape = self._choose_table_block(view.dims)
            if view.atoms:
                view.atoms.block_shape = self._choose_shared_block(view.x_dims)

    @property
    def _roles(self) -> tuple[str, ...]:
        return ("density", *BANDS) if self.has_draws else ("density",)

    def _add_standard_variables(self) -> None:
        for key, data_type in (SCALARS | DRAW_SCALARS | INTERNAL_SCALARS).items():
            if key not in self.scalars and (self.has_draws or key not in DRAW_SCALARS):
                is_internal = key in INTERNAL_SCALARS
                self.scalars[key] = ScalarVariable(
                    name=key if is_internal else self._make_unique_name(key, "variable"),
                    data_type=data_type,
                    is_internal=is_internal,
                )
        for dim in self.axes:
            self.bounds_dim = self.bounds_dim or self._make_unique_name("edge", "index")
            if dim not in self.axis_bounds:
                self.axis_bounds[dim] = self._make_unique_name(f"{dim}_bounds", "variable")

    def _add_axis(self, column: str, axis: "OutputGridAxis") -> str:
        stored_axis = StoredAxis.from_grid_axis(column, axis)
        equal_dims = (dim for dim, other in self.axes.items() if other == stored_axis)
        dim = next(equal_dims, None) or self._make_unique_name(column, "axis")
        self.axes[dim] = stored_axis
        return dim

    def _choose_table_block(self, dims: Sequence[str]) -> RunIndex:
        if self.has_draws or self.count_cells(dims) > MAX_SHARED_TABLE_CELLS:
            return (1,) * len(self.shape)
        return self._choose_shared_block(dims)

    def _choose_shared_block(self, dims: Sequence[str]) -> RunIndex:
        run_count = min(SHARED_CHUNK_CELLS // self.count_cells(dims), SCALAR_BLOCK_RUNS)
        return choose_block_shape(self.shape, max(1, run_count))

    def _make_unique_name(self, requested: str, suffix: str) -> str:
        """Return `requested`, altered until zarr allows it and it is unique on any file system."""
        names = [DETAILS, METADATA_FILE, *self._roles, *self.run_dims, *self.axes]
        names += [*self.axis_bounds.values(), self.bounds_dim or DETAILS]
        names += [scalar.name for scalar in self.scalars.values() if not scalar.is_internal]
        names += [coordinate.name for coordinate in self.dataset_coordinates.values()]
        names += [name for view in self.views for name in view.array_names]
        names += [view.atoms.dim for view in self.views if view.atoms]
        used_names = set(map(_fold_name, names))
        name = re.sub(r"[/\\\0]|^\.|^__+|^$", "_", requested)
        while _fold_name(name) in used_names:
            name += f"_{suffix}"
        return name


def _fold_name(name: str) -> str:
    """Return the form in which macOS compares file names: without case, and decomposed."""
    return unicodedata.normalize("NFD", name).casefold()


def _format_suffix(x: Sequence[str], y: Sequence[str]) -> str:
    return "_".join(["", *y, *(["given", *x] if x else [])])
