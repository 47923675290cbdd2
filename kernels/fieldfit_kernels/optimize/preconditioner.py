"""The two-level approximation (M) of the Hessian: exact on the strongest modes, else diagonal.

A mode is strong if its precision ratio, the data's precision over the prior's, is large.
"""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from fieldfit_kernels.arrays.cholesky import Cholesky
from fieldfit_kernels.arrays.threads import run_threaded
from fieldfit_kernels.backend import TINY, Array, namespace, to_host
from fieldfit_kernels.objectives.mode_set import ModeSet
from fieldfit_kernels.objectives.protocols import Curvature

MAX_BOX_SIZE = 4096
"""The block is gathered from its modes' bounding box, whose squared size must fit in memory."""


CLUMPED_CONCENTRATION = 50
"""Beyond this concentration the data stiffen so few combinations of the modes outside the block
that CG takes fewer iterations with a diagonal nearer to the prior's."""


class Preconditioner(Protocol):
    """A positive definite approximation (M) of the Hessian."""

    def solve(self, vectors: Array) -> Array:
        """Return M⁻¹ `vectors`, of shape (..., batch, *mode_shape), as a new array."""


@dataclass(frozen=True)
class TwoLevelPreconditioner:
    """M = L Lᵀ. Vectors have shape (..., batch, *mode_shape)."""

    modes: ModeSet
    factor: Cholesky
    """The factor of the exact block on `modes`."""
    diagonal: Array
    """(batch, *mode_shape). Only the entries outside the block are used."""

    @classmethod
    def from_curvature(cls, curvature: Curvature, modes: ModeSet, data_diagonal: Array) -> Self:
        """Factorize the block of `curvature` on `modes`, and use 1 + `data_diagonal` elsewhere."""
        return cls(modes, Cholesky.factorize(curvature.compute_block(modes)), 1 + data_diagonal)

    def solve(self, vectors: Array) -> Array:
        """Return M⁻¹ `vectors`."""
        outside = run_threaded(namespace(vectors).divide, vectors, self.diagonal)
        return self.modes.scatter(outside, self.factor.solve(self.modes.gather(vectors)))

    def solve_triangular(self, vectors: Array, transposed: bool = False) -> Array:
        """Return L⁻¹ `vectors`, or L⁻ᵀ `vectors`, which gives white noise the covariance M⁻¹."""
        inside = self.factor.solve_triangular(self.modes.gather(vectors), transposed)
        return self.modes.scatter(vectors / namespace(vectors).sqrt(self.diagonal), inside)


def estimate_local_ratios(curvature: Curvature) -> tuple[Array, Array]:
    """Return the precision ratios where the data lie, and those that suit a diagonal."""
    concentration = curvature.compute_concentration()
    ratios = curvature.estimate_precision_ratios() * concentration
    return ratios, ratios * (CLUMPED_CONCENTRATION / (concentration + TINY)).clip(None, 1) ** 0.5


def rank_modes(ratios: Array, min_ratio: float, max_count: int) -> tuple[Array, Array]:
    """Return the flat indices of `select_strongest_modes` and their ratios, on the host."""
    xp = namespace(ratios)
    ratios = xp.where(xp.isfinite(ratios), ratios, 0).max(axis=0)
    indices = xp.flatnonzero(ratios >= xp.minimum(min_ratio, ratios.max()))
    indices, negated = to_host(xp.stack([indices.astype(float), -ratios.ravel()[indices]]))
    if len(indices) > max_count:
        strongest = np.argpartition(negated, max_count)[:max_count]
    else:
        strongest = np.arange(len(indices))
    # In single precision, ratios that differ only by rounding tie, and the index decides.
    order = strongest[np.lexsort((strongest, negated[strongest].astype("float32")))]
    indices = indices[order].astype(int)
    extents = [np.maximum.accumulate(i) + 1 for i in np.unravel_index(indices, ratios.shape)]
    count = max(1, (np.prod(extents, axis=0) <= MAX_BOX_SIZE).sum())
    return indices[:count], -negated[order[:count]]


def select_strongest_modes(ratios: Array, min_ratio: float, max_count: int) -> ModeSet:
    """Return between one and `max_count` modes, strongest first.

    A mode qualifies if `ratios`, (batch, *mode_shape), reaches `min_ratio` in some member.
    """
    indices, _ = rank_modes(ratios, min_ratio, max_count)
    return ModeSet(indices, ratios.shape[1:], namespace(ratios))
