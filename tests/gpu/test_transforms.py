"""The transforms on every device against dense basis matrices."""

import itertools
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest

import dense
from fieldfit_kernels import axis as axis_module
from fieldfit_kernels.axis import Axis, get_fourier_tables
from fieldfit_kernels.backend import to_host
from fieldfit_kernels.cuda import fourier
from fieldfit_kernels.lattice import Lattice

EDGES = ["reflect", "zero", "periodic", "free"]
CASES = [
    *(((cells,), (edge,)) for cells in (2, 3, 8, 601) for edge in EDGES),
    *itertools.product([(2, 2), (5, 6), (6, 7)], itertools.product(EDGES, repeat=2)),
    ((3, 4, 5), ("zero", "free", "periodic")),
    ((3, 2, 4, 3), ("periodic", "reflect", "zero", "free")),
]


def build_basis(cells, edge):
    """The modes as columns, with a mean square of 1 for each cell of the unit interval."""
    size = cells + 2 * dense.count_padding(cells, edge)
    angles, index = np.pi * (np.arange(size)[:, None] + 0.5) / size, np.arange(size)
    if edge == "periodic":
        frequencies = np.array([0, *(sign * n for n in range(1, size) for sign in (1, -1))])[:size]
        matrix = np.cos(2 * angles * frequencies) + np.sin(2 * angles * frequencies)
    else:
        matrix = np.sin(angles * (index + 1)) if edge == "zero" else np.cos(angles * index)
    return (
        dense.build_crop_matrix([cells], [edge]) @ matrix * np.sqrt(cells / (matrix**2).sum(axis=0))
    )


@pytest.mark.parametrize("fft", [False, True])
def test_transforms_match_a_dense_matrix(xp, fft, monkeypatch):
    for limit in ("MAX_HOST_MATRIX_MODES", "MAX_GPU_MATRIX_MODES"):
        monkeypatch.setattr(axis_module, limit, 0 if fft else 999)
    rng = np.random.default_rng(0)
    for shape, edges in CASES:
        lattice = Lattice((), tuple(map(Axis, shape, edges, strict=True)))
        matrix = reduce(np.kron, map(build_basis, shape, edges, strict=True))
        z = rng.standard_normal((2, 3, *lattice.mode_shape))
        values, scale = rng.standard_normal((2, 3, *shape)), rng.random(z.shape[1:])
        adjoint = (values.reshape(6, -1) @ matrix).reshape(z.shape)
        upload = xp.asarray
        for actual, expected in [
            (lattice.to_cells(upload(z)), z.reshape(6, -1) @ matrix.T),
            (lattice.to_cells(upload(z), upload(scale)), (scale * z).reshape(6, -1) @ matrix.T),
            (lattice.to_modes(upload(values)), adjoint),
            (lattice.to_modes(upload(values), upload(scale)), scale * adjoint),
            (lattice.to_modes(upload(values), upload(scale), upload(z)), scale * adjoint + z),
            (lattice.to_modes(upload(values), addend=upload(scale)), adjoint + scale),
        ]:
            assert actual.shape in (z.shape, values.shape)
            np.testing.assert_allclose(
                to_host(actual).ravel(), expected.ravel(), atol=1e-9, err_msg=str(lattice)
            )


@pytest.mark.parametrize("edge", EDGES)
def test_leading_modes_of_inner_axis_match_dense_matrix(xp, edge):
    values = np.random.default_rng(0).standard_normal((2, 700, 3))
    for count in (5, 600):
        actual = Axis(700, edge).to_modes(xp.asarray(values), -2, count)
        expected = build_basis(700, edge)[:, :count].T @ values
        np.testing.assert_allclose(to_host(actual), expected, atol=1e-9)


def test_axis_longer_than_thread_block_round_trips(gpu):
    axis, values = Axis(20_000, "free"), np.random.default_rng(0).standard_normal((2, 20_000))
    coefficients = axis.to_modes(gpu.asarray(values), -1)
    np.testing.assert_allclose(to_host(coefficients), axis.to_modes(values, -1), atol=1e-9)
    recovered = to_host(axis.to_cells(coefficients, -1)) / axis.cell_count
    np.testing.assert_allclose(recovered, values, atol=1e-12)


def test_old_fft_plans_are_evicted_and_cache_limit_is_restored(gpu, monkeypatch):
    plans = gpu.fft.config.get_plan_cache()
    plans.clear()
    monkeypatch.setattr(fourier, "MAX_PLAN_BYTES", 2500)
    for age in (3, 2, 1):
        plans[(age,)] = SimpleNamespace(
            gpus=None, work_area=SimpleNamespace(mem=SimpleNamespace(size=1000))
        )
    fourier.to_modes([get_fourier_tables(Axis(8), gpu)], gpu.ones((1, 8)))
    remaining = [key for key, _ in plans]
    limit = plans.get_memsize()
    plans.clear()
    assert (1,) in remaining and (2,) in remaining and (3,) not in remaining
    assert limit == -1
