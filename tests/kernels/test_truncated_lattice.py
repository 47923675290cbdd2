"""A truncated lattice against the leading columns of the dense basis."""

import numpy as np
import pytest

from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import to_host
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.truncated_lattice import truncate_lattice


def build_cosine_basis(cell_count, mode_count):
    cell, mode = np.indices((cell_count, mode_count))
    return np.where(mode, np.sqrt(2), 1) * np.cos(np.pi * mode * (cell + 0.5) / cell_count)


@pytest.mark.parametrize("box_shape", [(3, 4), (6, 2), (1, 9)])
def test_transforms_match_dense_basis(box_shape, xp):
    lattice = truncate_lattice(Lattice((Axis(6),), (Axis(9),)), box_shape)
    x_basis, y_basis = map(build_cosine_basis, lattice.shape, box_shape, strict=True)
    rng = np.random.default_rng(0)
    coefficients, scale = rng.normal(size=(2, 2, *box_shape))
    values = rng.normal(size=(2, 6, 9))

    cells = lattice.to_cells(xp.asarray(coefficients), xp.asarray(scale))
    modes = lattice.to_modes(*map(xp.asarray, (values, scale, coefficients)))
    np.testing.assert_allclose(to_host(cells), x_basis @ (scale * coefficients) @ y_basis.T)
    np.testing.assert_allclose(
        to_host(modes), scale * (x_basis.T @ values @ y_basis) + coefficients
    )
