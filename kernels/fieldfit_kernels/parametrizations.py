"""Densities that are a pointwise function P(φ) of the field. Softmax has its own objective."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from fieldfit_kernels.backend import TINY, Array, namespace


class NonnegativeTerm(NamedTuple):
    """A data term −Σ counts · ln φ, subject to φ ≥ 0 in the cells where `is_constrained`."""

    counts: Array
    is_constrained: Array


class Pointwise(ABC):
    """A function P(φ), which increases at φ = 1. A subclass needs only the first two methods."""

    @abstractmethod
    def density(self, field: Array) -> tuple[Array, Array, Array]:
        """Return P and its first two derivatives at `field`. A constant one may be a number."""

    @abstractmethod
    def rescaled(self, field: Array, factor: Array) -> Array:
        """Return the field whose density is `factor` times that of `field`."""

    def compute_rescaling_direction(self, field: Array) -> Array:
        """Return P/P′, the direction in which rescaling moves `field`."""
        density, derivative, _ = self.density(field)
        return (density + TINY) / (derivative + TINY)

    def get_nonnegative_term(self, counts: Array, is_interior: Array) -> NonnegativeTerm | None:
        """Return the data term of `counts` if it needs φ ≥ 0, or None if every field is valid.

        `is_interior` marks the cells that are not padding.
        """
        return None


class Log(Pointwise):
    """P = e^φ."""

    def density(self, field: Array) -> tuple[Array, Array, Array]:
        density = namespace(field).exp(field)
        return density, density, density

    def rescaled(self, field: Array, factor: Array) -> Array:
        return field + namespace(field).log(factor)


class Sqrt(Pointwise):
    """P = φ². The field stays positive where there is data, and elsewhere its sign is free."""

    def density(self, field: Array) -> tuple[Array, Array, Array]:
        return field**2, 2 * field, 2.0

    def rescaled(self, field: Array, factor: Array) -> Array:
        return field * factor**0.5

    def compute_rescaling_direction(self, field: Array) -> Array:
        return field / 2

    def get_nonnegative_term(self, counts: Array, is_interior: Array) -> NonnegativeTerm:
        return NonnegativeTerm(2 * counts, counts > 0)


class Direct(Pointwise):
    """P = φ, which must not be negative."""

    def density(self, field: Array) -> tuple[Array, Array, Array]:
        return field, 1.0, 0.0

    def rescaled(self, field: Array, factor: Array) -> Array:
        return field * factor

    def get_nonnegative_term(self, counts: Array, is_interior: Array) -> NonnegativeTerm:
        return NonnegativeTerm(counts, is_interior)


POINTWISE: dict[str, Pointwise] = {"log": Log(), "sqrt": Sqrt(), "direct": Direct()}
"""The parametrizations by name, for `Method.parametrization`. Add an entry to extend them."""
