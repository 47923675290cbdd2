"""Every combination of dimensions and edges against finite-difference matrices."""

import itertools

import numpy as np
import pytest

import dense
from fieldfit_kernels import axis as axis_module
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.inference.logdet import compute_log_determinant
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.priors import Laplacian, MaternPrior
from fieldfit_kernels.solve import Method, solve

EDGES = ["reflect", "zero", "periodic", "free"]
SHAPES = {1: (13,), 2: (5, 7), 3: (3, 5, 3), 4: (3, 2, 3, 3)}
CASES = [
    (x_ndim, edges)
    for x_ndim, y_ndim in itertools.product((0, 1, 2), (1, 2))
    for edges in itertools.product(EDGES, repeat=x_ndim + y_ndim)
    # One boundary serves all the axes that are not periodic.
    if len(edges) <= 2 or len(set(edges) - {"periodic"}) <= 1
]


@pytest.mark.parametrize("fft", [False, True])
@pytest.mark.parametrize("cells", [2, 7, 8])
@pytest.mark.parametrize("edge", EDGES)
def test_modes_diagonalize_second_difference(edge, cells, fft, monkeypatch):
    monkeypatch.setattr(axis_module, "MAX_HOST_MATRIX_MODES", 0 if fft else 99)
    axis = Axis(cells, edge)
    modes = axis.to_cells(np.eye(axis.mode_count), -2)
    crop = dense.build_crop_matrix([cells], [edge])
    expected = crop @ np.linalg.inv(
        np.eye(axis.mode_count) + dense.build_second_difference(cells, edge)
    )
    actual = modes / (1 + axis.compute_eigenvalues()) @ modes.T / cells
    np.testing.assert_allclose(actual, expected @ crop.T, atol=1e-12)
    np.testing.assert_allclose(axis.to_modes(np.eye(cells), -1), modes, atol=1e-12)


@pytest.mark.parametrize(("x_ndim", "edges"), CASES, ids=str)
def test_field_energy_and_evidence_match_a_dense_solution(x_ndim, edges):
    shape, ndim = SHAPES[len(edges)], len(edges)
    rng = np.random.default_rng(ndim)
    counts = rng.poisson(rng.gamma(0.7, 6, shape)).astype(float)
    axes = tuple(map(Axis, shape, edges, strict=True))
    lattice = Lattice(axes[:x_ndim], axes[x_ndim:])
    weights, lengths = rng.uniform(0.02, 0.1, ndim), rng.uniform(0.2, 0.6, ndim)
    laplacian = Laplacian(np.array([[0.3, 0.5, 0.1]]), weights[None])
    matern = MaternPrior(lengths[None], np.array([2.0]), np.array([1.5]), np.zeros(1))
    variances = np.concatenate([laplacian.variances(lattice), matern.variances(lattice)])
    result = solve(lattice, np.stack([counts, counts]), variances, Method(tolerance=1e-13))
    iterate = result.solution.iterate
    determinants = compute_log_determinant(result.objective.compute_curvature(iterate))
    priors = [
        dense.build_laplacian_prior(shape, edges, [0.3, 0.5, 0.1], weights),
        dense.build_matern_prior(shape, edges, lengths, 2.0, 1.5),
    ]
    for member, prior in enumerate(priors):
        field, energy, determinant = dense.solve_softmax(counts, ndim - x_ndim, edges, prior)
        np.testing.assert_allclose(iterate.field[member], field, atol=1e-5)
        assert iterate.energy[member] == pytest.approx(energy, abs=1e-8)
        assert determinants[member] == pytest.approx(determinant, abs=0.2, rel=0.005)
