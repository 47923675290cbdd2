"""The hyperparameters of the process, and their Gaussian prior."""

from typing import NamedTuple

import numpy as np

from fieldfit.regression.process.encoding import Features
from fieldfit_kernels.backend import Array, namespace


class Hyperparameters(NamedTuple):
    """Unconstrained values, by group. A column index runs over numeric, then categorical columns.

    The correlation is a sum of three terms. *Smooth* is a Matérn 5/2 kernel on a linear map of the
    features. With eⱼ = exp(−rateⱼ |Δⱼ|) for column j, *product* is Πⱼ (1 − wⱼ + wⱼ eⱼ), which holds
    interactions of every order, and *additive* is Σⱼ aⱼ eⱼ.
    """

    log_smooth_variance: Array
    log_scales: Array
    """(column,): the inverse lengths of the smooth term."""
    rank_logits: Array
    """(numeric,): how far the smooth term uses ranks in place of values."""
    metric: Array
    """(numeric + indicator, numeric): the linear map that is added to the scaled columns."""
    log_product_variance: Array
    weight_logits: Array
    """(column,): w."""
    log_rates: Array
    """(numeric,)."""
    log_additive_variances: Array
    """(column,): a."""
    log_noise: Array
    noise_coefficients: Array
    """(mode + indicator,): of the log noise variance."""
    amplitude_coefficients: Array
    """(mode + indicator,): of the log amplitude."""
    loss_parameters: Array
    """Those of the `Loss`."""

    def to_vector(self) -> Array:
        """Concatenate the groups."""
        return namespace(self.metric).concatenate([group.ravel() for group in self])

    def replace_values(self, vector: Array) -> "Hyperparameters":
        """Return views of `vector` with the shapes of these groups."""
        ends = np.cumsum([group.size for group in self]).tolist()
        pairs = zip(self, ends, strict=True)
        return Hyperparameters(*(vector[end - g.size : end].reshape(g.shape) for g, end in pairs))


class GroupPrior(NamedTuple):
    """The prior of one group of `Hyperparameters`, and how the optimiser treats the group."""

    mean: np.ndarray
    deviation: float | np.ndarray
    step_factor: float | np.ndarray = 1.0
    """Multiplies the learning rate."""
    is_hierarchical: bool = False
    """Whether `deviation` is itself estimated, as it is for the groups with many members."""


def build_priors(features: Features, loss_prior: GroupPrior) -> dict[str, GroupPrior]:
    """Return the prior of each field of `Hyperparameters`, for targets of variance about 1.

    The means share the variance among the columns, so that the total does not grow with their
    number. The deviations are wide, except for the groups that could fit single rows.
    """
    numeric_count, indicator_count = features.linear.shape[1], features.indicators.shape[1]
    column_count = numeric_count + features.codes.shape[1]
    coefficients = np.zeros(features.modes.shape[1] + indicator_count)
    metric = np.zeros((numeric_count + indicator_count, numeric_count))
    columns = np.ones(column_count)
    return {
        "log_smooth_variance": GroupPrior(np.array([-0.7]), 2.5),
        "log_scales": GroupPrior(columns * np.log(0.7 / column_count**0.5), 1.5),
        "rank_logits": GroupPrior(np.zeros(numeric_count), 1.5),
        "metric": GroupPrior(metric, 0.3 / column_count**0.5, 0.08, is_hierarchical=True),
        "log_product_variance": GroupPrior(np.array([-1.5]), 2.5),
        "weight_logits": GroupPrior(columns * np.log(3 / column_count), 2.0),
        "log_rates": GroupPrior(np.full(numeric_count, -0.7), 1.5),
        "log_additive_variances": GroupPrior(columns * np.log(0.03 / column_count), 2.5),
        "log_noise": GroupPrior(np.array([-3.0]), 3.0),
        "noise_coefficients": GroupPrior(coefficients, 0.3, 0.3, is_hierarchical=True),
        "amplitude_coefficients": GroupPrior(coefficients, 0.1, 0.1, is_hierarchical=True),
        "loss_parameters": loss_prior,
    }
