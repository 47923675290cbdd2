"""The parts of a store's schema: its scalar variables, its axes, and the arrays on those axes."""

from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from fieldfit.store.chunks import DataType

if TYPE_CHECKING:
    from fieldfit.distributions.grid import OutputGridAxis

DETAILS = "details"
"""The subgroup for what only fieldfit reads."""
BANDS = ("predictive", "lower", "upper")

SCALARS: dict[str, DataType] = {
    "status": "str",
    "message": "str",
    "energy": "float64",
    "log_evidence": "float64",
    "cv_log_likelihood": "float64",
    "rows": "int64",
    "effective_rows": "float64",
    "steps": "int64",
    "seconds": "float64",
    "device": "str",
    "kept": "bool",
    "covered_mass": "float64",
}
DRAW_SCALARS: dict[str, DataType] = {"r_hat": "float64", "ess": "float64"}
INTERNAL_SCALARS: dict[str, DataType] = {
    "comparison": "str",  # equal for runs whose scores are comparable
    "fold_scores": "str",
    "pack": "int64",  # the identifier of the pack file that holds the run's fit
    "pack_offset": "int64",
    "atom_count": "int64",
    "unresolved_mass": "float64",  # see `coverage`
}
GRID_SCALARS = ("covered_mass", "unresolved_mass")
"""The scalars that depend on the x and y axes."""
FILL_VALUES: dict[DataType, Any] = {"str": "", "float64": np.nan, "int64": 0, "bool": False}

type Name = Annotated[str, Field(pattern=r"^[^./\\][^/\\]*$")]
"""The name of a directory directly inside the store."""
type BlockShape = tuple[Annotated[int, Field(ge=1)], ...]


class SchemaModel(BaseModel):
    """A record of the `layout` attribute. Its field names are part of the store format."""

    model_config = ConfigDict(ser_json_inf_nan="constants")


class ScalarVariable(SchemaModel):
    """An array with one value for each run."""

    name: Name
    data_type: DataType
    is_internal: bool = False

    @property
    def path(self) -> str:
        return f"{DETAILS}/{self.name}" if self.is_internal else self.name

    @property
    def fill_value(self) -> Any:
        """The value of a pending run."""
        return "pending" if self.name == "status" else FILL_VALUES[self.data_type]

    def create_fill_array(self, shape: tuple[int, ...]) -> NDArray[Any]:
        """Return the values of runs that are all pending."""
        values = np.empty(shape, object if self.data_type == "str" else self.data_type)
        values.fill(self.fill_value)
        return values


class StoredAxis(SchemaModel):
    """The cells of one column, on which every run's density is tabulated."""

    column: str
    edges: list[float]
    is_date: bool
    is_lattice: bool

    @classmethod
    def from_grid_axis(cls, column: str, axis: "OutputGridAxis") -> Self:
        edges = axis.edges.tolist()
        return cls(column=column, edges=edges, is_date=axis.is_date, is_lattice=axis.is_lattice)

    def to_grid_axis(self) -> "OutputGridAxis":
        from fieldfit.distributions.grid import OutputGridAxis

        edges = np.array(self.edges)
        return OutputGridAxis(edges=edges, is_date=self.is_date, is_lattice=self.is_lattice)

    @property
    def cell_count(self) -> int:
        return len(self.edges) - 1


class AtomVariables(SchemaModel):
    """The names of the arrays that hold point masses, and the size of their last dimension."""

    dim: Name
    value: Name
    mass: Name
    count: int = Field(ge=0)
    block_shape: BlockShape


class View(SchemaModel):
    """The arrays of one choice of x and y. A store has several only if x or y is swept."""

    x: tuple[str, ...]
    y: tuple[str, ...]
    dims: tuple[Name, ...]
    """One for each column, x first."""
    arrays: dict[str, Name]
    """The name in the store for each role: `density`, and with draws each of `BANDS`."""
    block_shape: BlockShape
    """The runs that share a chunk of `arrays`."""
    atoms: AtomVariables | None = None

    @property
    def has_tables(self) -> bool:
        """False for a regression, which has no `dims` and no `arrays`, and stores its rows."""
        return bool(self.arrays)

    @property
    def x_dims(self) -> tuple[str, ...]:
        return self.dims[: len(self.x)]

    @property
    def y_dims(self) -> tuple[str, ...]:
        return self.dims[len(self.x) :]

    @property
    def array_names(self) -> list[str]:
        atom_names = [self.atoms.value, self.atoms.mass] if self.atoms else []
        return [*self.arrays.values(), *atom_names]


class DatasetCoordinate(SchemaModel):
    """A column that has one value for each dataset, such as a station's latitude."""

    name: Name
    values: dict[str, Any]
    """By dataset name."""
