"""The uncertainty of the tails beyond the extreme rows: each draw gets its own shape and length."""

from types import ModuleType

import numpy as np

from fieldfit.frames.batching import stack_frames
from fieldfit.frames.frame import Frame
from fieldfit.frames.tail_cells import locate_tail_cells, normalize_densities
from fieldfit_kernels.backend import Array


class TailUncertainty:
    """Random tails for the draws of the fit with `frame` and the lattice density `values`."""

    def __init__(
        self, frame: Frame, values: np.ndarray, rng: np.random.Generator, xp: ModuleType
    ) -> None:
        self._x_ndim, self._rng = frame.x_ndim, rng
        # The fitted density gives back about the rates with which it was made.
        self._tails = [
            (cells, cells.choose_decay_rates(xp.asarray(values[None])))
            for cells in locate_tail_cells(stack_frames([frame], xp), values.shape)
        ]

    def perturb(self, values: Array) -> Array:
        """Return the densities `values`, (draw, *cells), each with random tails."""
        for cells, rates in self._tails:
            values = cells.replace_cells(
                values, cells.sample_ratios(rates, len(values), self._rng), rates
            )
            values = normalize_densities(values, self._x_ndim)
        return values
