"""The lattice problem behind a fit, which is all that the evidence and the draws need of it."""

from dataclasses import dataclass

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.fitting.hyperparameters import PriorFamilies
from fieldfit_kernels.backend import Array, Device, get_device_namespace
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.observed import build_objective
from fieldfit_kernels.objectives.softmax import SoftmaxObjective
from fieldfit_kernels.observation import Observation


@dataclass(frozen=True, eq=False)
class BinnedProblem:
    """The counts and the prior of one fit, as host arrays."""

    settings: Settings
    lattice: Lattice
    counts: np.ndarray
    observation: Observation
    """Its arrays have no batch axis."""
    log_hyperparameters: np.ndarray
    """The most probable hyperparameters."""
    quantization_steps: np.ndarray
    """The typical quantisation step along each axis of the unit box."""
    log_jacobian: float
    """The term that converts the log evidence on the unit box to the data's units."""

    @property
    def recorded_counts(self) -> np.ndarray:
        """`counts`, plus the censored rows at their limits."""
        return np.asarray(self.observation.add_censored_counts(self.counts, self.lattice.ndim))

    def build_objective(
        self, device: Device, log_hyperparameters: np.ndarray | None = None
    ) -> SoftmaxObjective:
        """Return the softmax energy, with a member for each row of `log_hyperparameters`.

        By default the one member has the most probable hyperparameters.
        """
        xp = get_device_namespace(device)
        if log_hyperparameters is None:
            log_hyperparameters = self.log_hyperparameters[None]
        member_count = len(log_hyperparameters)

        def repeat(array: np.ndarray) -> Array:
            return xp.stack([xp.asarray(array)] * member_count)

        variances = PriorFamilies.from_settings([self.settings] * member_count).compute_variances(
            log_hyperparameters, self.quantization_steps[None], self.lattice, device
        )
        observation = self.observation.map_arrays(repeat)
        return build_objective(self.lattice, repeat(self.counts), variances, observation)
