"""The fused passes against their definitions, on every device and in every geometry of threads."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from fieldfit_kernels.arrays.batch import dot, multiply_add, sum_trailing_axes
from fieldfit_kernels.arrays.softmax import apply_softmax_hessian, softmax
from fieldfit_kernels.backend import to_host
from fieldfit_kernels.cuda.launch import THREADS_PER_BLOCK, plan_launch

# Teams of one thread, part of a warp, a warp, several warps and a block; then rows in chunks.
SHAPES = [(300, 1), (300, 7), (37, 24), (9, 256), (5, 257), (3, 1000), (2, 8192), (3, 8193)]
SHAPES += [(1, 300_007)]


def make_noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def assert_close(actual, expected):
    np.testing.assert_allclose(to_host(actual), expected, rtol=1e-11, atol=1e-11, strict=True)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_pass_matches_its_definition(xp, shape):
    field, change, expected = make_noise(3, *shape) * [[[5]], [[1]], [[1]]]
    mass = special.softmax(field, axis=1)
    upload = xp.asarray
    assert_close(dot(upload(field), upload(change), 1), (field * change).sum(axis=1))
    assert_close(sum_trailing_axes(upload(field), 1), field.sum(axis=1))
    actual_mass, log_total = softmax(upload(field), 1)
    np.testing.assert_allclose(to_host(actual_mass), mass, rtol=1e-12)
    assert_close(log_total, special.logsumexp(field, axis=1, keepdims=True))
    centred = change - (mass * change).sum(axis=1, keepdims=True)
    assert_close(
        apply_softmax_hessian(upload(change), upload(mass), upload(expected), 1), expected * centred
    )
    assert_close(
        multiply_add(upload(field), upload(change), upload(expected)), field * change + expected
    )
    assert_close(
        multiply_add(upload(field[:, :1]), upload(change), upload(mass)),
        field[:, :1] * change + mass,
    )


@st.composite
def broadcastable_shapes(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    smaller = [size if draw(st.booleans()) else 1 for size in shape]
    return tuple(shape), tuple(smaller[draw(st.integers(0, len(shape) - 1)) :])


@settings(max_examples=60)
@given(broadcastable_shapes(), st.integers(1, 4), st.booleans())
def test_operands_may_broadcast_and_have_any_strides(gpu, shapes, ndim, strided):
    large, small, ndim = (
        make_noise(*shapes[0]),
        make_noise(1, *shapes[1])[0],
        min(ndim, len(shapes[0])),
    )
    axes = tuple(range(-ndim, 0))
    first = gpu.asarray(large.T.copy()).T if strided else gpu.asarray(large)
    second = gpu.asarray(small)
    assert_close(dot(first, second, ndim), (large * small).sum(axis=axes))
    assert_close(dot(second, first, ndim), (large * small).sum(axis=axes))
    assert_close(softmax(first, ndim)[0], special.softmax(large, axis=axes))
    centred = large - (large * small).sum(axis=axes, keepdims=True)
    assert_close(apply_softmax_hessian(first, second, second, ndim), small * centred)
    assert_close(multiply_add(second, first, second), small * large + small)
    assert_close(multiply_add(second, first, first), small * large + large)
    assert_close(first, large)


@pytest.mark.parametrize("overwritten", [0, 1])
@pytest.mark.parametrize("step", [1, 2])
def test_multiply_add_writes_only_to_out(xp, overwritten, step):
    factor, host = make_noise(3, 1), make_noise(2, 3, 50)
    arrays = list(xp.asarray(host.copy())[..., ::step])
    change, base = host[..., ::step]
    assert multiply_add(xp.asarray(factor), *arrays, arrays[overwritten]) is arrays[overwritten]
    assert_close(arrays[overwritten], factor * change + base)
    assert_close(arrays[1 - overwritten], (change, base)[1 - overwritten])


@pytest.mark.parametrize("length", [5, 20_000])
def test_softmax_is_stable_and_confines_nonfinite_values_to_their_row(xp, length):
    field = make_noise(5, length)
    field[0] += 800
    field[1] -= 800
    field[2, : length // 2] = -np.inf
    field[3, 2], field[4, 2] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        mass, log_total = map(to_host, softmax(xp.asarray(field), 1))
    np.testing.assert_allclose(mass[:3], special.softmax(field[:3], axis=1), rtol=1e-12)
    assert np.isfinite(log_total[:, 0]).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("length", [2**n for n in range(3, 25, 3)])
def test_rows_of_any_length_fill_a_large_gpu(length):
    row_count, _, chunks_per_row, team_size = plan_launch((2**24 // length, length), 1)
    assert (
        row_count * chunks_per_row * team_size >= 132 * 2048
    )  # every thread that an H100 can hold
    assert THREADS_PER_BLOCK % team_size == 0
    assert length / (chunks_per_row * team_size) >= 4
