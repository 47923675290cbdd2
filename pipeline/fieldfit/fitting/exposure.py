"""The distribution of the rows that an instrument records, which held-out rows follow."""

from dataclasses import replace

import numpy as np

from fieldfit.distributions.base import Distribution
from fieldfit.distributions.discrete import DiscreteDistribution
from fieldfit.distributions.mixture import MixtureDistribution
from fieldfit.distributions.recorded import expose_distribution
from fieldfit.fitting.result import FitResult


def get_log_exposure(fit: FitResult) -> np.ndarray | None:
    """Return the log exposure and mask that held-out rows follow. Weighted rows follow none."""
    return None if fit.settings.weight_column else fit.problem.observation.log_exposure


def apply_exposure(distribution: Distribution, fit: FitResult) -> Distribution:
    """Multiply `distribution`, on the lattice of `fit`, by its exposure and mask, and renormalise.

    Without this, a score would reward the fit that puts the least probability in masked cells.
    Under `error` it is left alone, since the exposure must follow each row's own blur.
    """
    if (log_exposure := get_log_exposure(fit)) is None or fit.settings.error:
        return distribution
    recorded = expose_distribution(distribution.continuous, log_exposure)
    if isinstance(distribution, DiscreteDistribution | MixtureDistribution):
        return replace(distribution, continuous=recorded)
    return recorded
