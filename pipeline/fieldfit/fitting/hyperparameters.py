"""Priors as vectors of log hyperparameters: ln ℓ for each axis, then ln σ, ln ν and ln trend."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple, Self

import numpy as np

from fieldfit.config.priors import Laplacian, Matern
from fieldfit.config.settings import Settings, get_column_setting
from fieldfit_kernels import priors
from fieldfit_kernels.backend import Array, Device, get_device_namespace
from fieldfit_kernels.lattice import Lattice


class LogNormal(NamedTuple):
    """A truncated log-normal distribution of one hyperparameter."""

    median: float
    log_deviation: float
    minimum: float
    maximum: float


# Weak hyperpriors: a few hundred rows outweigh them. The limits keep the variances representable.
LENGTH = LogNormal(median=0.4, log_deviation=1.5, minimum=0.002, maximum=50.0)
AMPLITUDE = LogNormal(median=3.0, log_deviation=1.2, minimum=0.02, maximum=100.0)
SMOOTHNESS = LogNormal(median=2.5, log_deviation=0.7, minimum=0.5, maximum=12.0)
TREND = LogNormal(median=10.0, log_deviation=0.7, minimum=0.1, maximum=100.0)
NO_TREND = 1e-100
"""Stands for a trend of 0, which has no logarithm."""
INITIAL_X_LENGTH, INITIAL_Y_LENGTH, INITIAL_TREND = 0.6, 0.2, 7.0
"""The search starts near typical optima. Along y that is rougher than the median, since the score
falls slowly under a prior that is too rough, and steeply under one that is too smooth."""
INITIAL_ROW_COUNT = 50
"""With this many rows the search starts halfway between those values and the medians."""


@dataclass(frozen=True)
class Hyperprior:
    """A truncated Gaussian over the log hyperparameters. A given value has a range of width 0.

    The arrays have shape (parameter,), or (batch, parameter) for a batch.
    """

    mean: np.ndarray
    precision: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    is_free: np.ndarray

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Return the hyperprior of `settings.prior`. A Laplacian has nothing free."""
        prior = settings.prior
        given = [1.0] * len(list_hyperparameter_names(settings))
        if isinstance(prior, Matern):
            lengths = [get_column_setting(prior.length, name) for name in settings.axes]
            is_trend_free = prior.trend is None and prior.amplitude is None
            trend = None if is_trend_free else prior.trend or NO_TREND
            values = *lengths, prior.amplitude, prior.smoothness, trend
            given = [value or np.nan for value in values]
        distributions = [*[LENGTH] * len(settings.axes), AMPLITUDE, SMOOTHNESS, TREND]
        medians, log_deviations, minima, maxima = np.array(distributions).T
        is_free = np.isnan(given)
        mean, minimum, maximum = np.log(np.where(is_free, [medians, minima, maxima], given))
        return cls(mean, log_deviations**-2, minimum, maximum, is_free)

    def compute_log_density(self, log_hyperparameters: np.ndarray) -> np.ndarray:
        """Return the log density of each vector, up to a constant."""
        return np.asarray(-0.5 * np.vecdot((log_hyperparameters - self.mean) ** 2, self.precision))

    def clip(self, log_hyperparameters: np.ndarray) -> np.ndarray:
        """Return the nearest vectors within the limits."""
        return np.asarray(log_hyperparameters.clip(self.minimum, self.maximum))


@dataclass(frozen=True)
class PriorFamilies:
    """The priors that each member's settings allow, as host arrays with a leading member axis."""

    hyperprior: Hyperprior
    laplacian: priors.Laplacian | None
    """None for Matérn priors. A batch does not mix the two kinds."""
    is_band_limited: bool
    """Whether modes that are finer than the quantisation steps are removed."""

    @classmethod
    def from_settings(cls, settings: Sequence[Settings]) -> Self:
        """Return a member for each of `settings`. Repeats of one object are converted once."""
        distinct = {id(each): each for each in settings}
        indices = {key: index for index, key in enumerate(distinct)}
        members = [indices[id(each)] for each in settings]
        hyperpriors = [astuple(Hyperprior.from_settings(each)) for each in distinct.values()]
        stacked = Hyperprior(*(np.array(part)[members] for part in zip(*hyperpriors, strict=True)))
        laplacians = [each.prior for each in settings if isinstance(each.prior, Laplacian)]
        if laplacians:
            return cls(stacked, _stack_laplacians(laplacians, settings[0].axes), False)
        return cls(stacked, None, settings[0].parametrization == "softmax")

    def compute_variances(
        self, log_hyperparameters: np.ndarray, steps: np.ndarray, lattice: Lattice, device: Device
    ) -> Array:
        """Return the prior variance of each mode, shape (batch, *lattice.mode_shape).

        `steps`, of shape (batch, axis), are the quantisation steps on the unit box.
        """
        if self.laplacian:
            arrays = map(get_device_namespace(device).asarray, astuple(self.laplacian))
            return priors.Laplacian(*arrays).variances(lattice)
        variances = build_matern(log_hyperparameters, device).variances(lattice)
        if self.is_band_limited:
            return priors.limit_bandwidth(variances, lattice, steps)
        return variances


def _stack_laplacians(laplacians: Sequence[Laplacian], axes: Sequence[str]) -> priors.Laplacian:
    coefficients = np.zeros((len(laplacians), max(len(each.coefficients) for each in laplacians)))
    for row, laplacian in zip(coefficients, laplacians, strict=True):
        row[: len(laplacian.coefficients)] = laplacian.coefficients
    axis_weights = [
        [get_column_setting(each.axis_weights, name) or 1.0 for name in axes] for each in laplacians
    ]
    return priors.Laplacian(coefficients, np.array(axis_weights))


def build_matern(log_hyperparameters: np.ndarray, device: Device) -> priors.MaternPrior:
    """Return the Matérn priors of an array of shape (batch, parameter), on `device`."""
    *lengths, amplitude, smoothness, trend = np.exp(log_hyperparameters).T
    arrays = np.stack(lengths, axis=1), amplitude, smoothness, trend
    return priors.MaternPrior(*map(get_device_namespace(device).asarray, arrays))


def get_initial_log_hyperparameters(
    settings: Settings, hyperprior: Hyperprior, row_counts: np.ndarray
) -> np.ndarray:
    """Return the vector at which each member's search starts."""
    lengths = [INITIAL_X_LENGTH] * len(settings.x) + [INITIAL_Y_LENGTH] * len(settings.y)
    typical = np.log([*lengths, AMPLITUDE.median, SMOOTHNESS.median, INITIAL_TREND])
    weights = (row_counts / (row_counts + INITIAL_ROW_COUNT))[:, None]
    return hyperprior.clip(weights * typical + (1 - weights) * hyperprior.mean)


def list_hyperparameter_names(settings: Settings) -> list[str]:
    """Return the dotted name of each entry of a vector, such as `prior.length.speed`."""
    lengths = [f"prior.length.{name}" for name in settings.axes]
    return [*lengths, "prior.amplitude", "prior.smoothness", "prior.trend"]


def name_hyperparameters(
    settings: Settings, log_hyperparameters: np.ndarray, is_free: np.ndarray | None = None
) -> dict[str, float]:
    """Return the free values in one vector by their dotted names. Pass `is_free` if it is known."""
    if is_free is None:
        is_free = Hyperprior.from_settings(settings).is_free
    names, values = list_hyperparameter_names(settings), np.exp(log_hyperparameters).tolist()
    return {
        name: value
        for name, value, is_listed in zip(names, values, is_free.tolist(), strict=True)
        if is_listed
    }
