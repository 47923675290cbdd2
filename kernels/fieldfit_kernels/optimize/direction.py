"""The interface between the solver loop and a search direction."""

from typing import Protocol

from fieldfit_kernels.backend import Array
from fieldfit_kernels.objectives.protocols import Iterate, Objective


class SearchDirection(Protocol):
    """A learning matrix (A), as a mutable dataclass whose arrays have a leading batch axis.

    `observe_iterate` is called on a shallow copy, which is discarded if the iterate is rejected.
    So it may write into an array only where the next call will write again.
    """

    def observe_iterate[State: Iterate](
        self, objective: Objective[State], iterate: State, gradient: Array
    ) -> Array:
        """Update A from `iterate`, and return a high estimate of its energy above the minimum."""

    def compute_step[State: Iterate](
        self, objective: Objective[State], iterate: State, gradient: Array, tolerance: Array
    ) -> tuple[Array, Array]:
        """Return −A⁻¹ `gradient` and its field. `tolerance` is the solve's, in nats, (batch,)."""
