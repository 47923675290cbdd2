"""The interface between an objective and the optimizers.

An objective is a function of whitened coordinates z, of shape (batch, *mode_shape), in which the
prior term is ½|z|². The field is a linear function of z. Objectives, curvatures and iterates are
dataclasses whose arrays have a leading batch axis, so that `select_members` can index them.
"""

from dataclasses import dataclass
from typing import Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fieldfit_kernels.backend import Array
from fieldfit_kernels.objectives.mode_set import ModeSet


@dataclass(frozen=True)
class Iterate:
    """A point at which an objective was evaluated. Subclasses add what its gradient needs."""

    z: Array
    """Whitened coordinates, (batch, *mode_shape)."""
    field: Array
    """The field φ, (batch, *shape)."""
    energy: Array
    """The value of the objective in nats, (batch,)."""


@dataclass(frozen=True)
class NormalizedIterate(Iterate):
    """An iterate whose field gives a valid density."""

    mass: Array
    """Each cell's probability given x, (batch, *shape)."""


class Curvature(Protocol):
    """The Hessian I + Sᵀ F S, where S maps z to the field and F is positive semidefinite."""

    def matvec(self, vector: Array) -> tuple[Array, Array]:
        """Return the product with `vector`, and S @ `vector`.

        `vector` has shape (..., batch, *mode_shape).
        """

    def compute_block(self, modes: ModeSet) -> Array:
        """Return the entries between `modes`, of shape (batch, len(modes), len(modes))."""

    def estimate_block_cost(self, size: int | NDArray[np.int_]) -> float | NDArray[np.float64]:
        """Return the time to build and factorize a block of `size` modes, in CG iterations."""

    def estimate_precision_ratios(self) -> Array:
        """Return each mode's data precision over its prior precision, for uniformly spread data."""

    def compute_concentration(self) -> Array:
        """Return the factor by which uneven data raise those ratios where the data lie."""


class ConstrainedCurvature(Curvature, Protocol):
    """The Hessian of a Lagrangian, for primal-dual Newton steps."""

    def predict_dual(self, field_step: Array) -> Array:
        """Return the dual variables that the linearization predicts after `field_step`."""


class Objective[State: Iterate](Protocol):
    """A batch of independent functions of z to minimize."""

    @property
    def scale(self) -> Array:
        """The prior's standard deviation for each mode, in the shape of z."""

    def compute_field(self, z: Array) -> Array:
        """Return the field of `z`."""

    def evaluate(self, z: Array, field: Array | None = None) -> State:
        """Evaluate the energy at `z`. Passing its `field` saves a transform."""

    def compute_gradient(self, iterate: State) -> Array:
        """Return the gradient of the energy with respect to z at `iterate`."""

    def compute_curvature(self, iterate: State) -> Curvature:
        """Return the Hessian at `iterate`, or a positive definite approximation of it."""


@runtime_checkable
class ConstrainedObjective[State: Iterate](Objective[State], Protocol):
    """An objective that enforces constraints by multipliers, and changes as they are updated.

    Its minimum is a lower bound on the constrained minimum. The *gap* is the energy of a feasible
    field less the objective's own value.
    """

    def compute_curvature(
        self, iterate: State, predicted_dual: Array | None = None
    ) -> ConstrainedCurvature:
        """Return the Hessian at `iterate`, given the previous step's `predicted_dual`, if any."""

    def project_feasible(self, iterate: State) -> tuple[NormalizedIterate, Array]:
        """Return a feasible field near `iterate`, with its true energy, and the gap, (batch,)."""

    def update_multipliers(self, iterate: State, gap: Array, is_due: Array) -> Self:
        """Return the objective with new multipliers for the members where `is_due` is true."""
