"""Transforms against their definitions, and a batch of frames against its single members."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import quad

from fieldfit.frames.batching import get_batch_key, select_frames, stack_frames, unstack_frames
from fieldfit.frames.cdf_transform import CdfTransform
from fieldfit.frames.frame import AxisTransform, Frame
from fieldfit_kernels.backend import to_host

SEEDS = st.integers(0, 2**32)
BOUNDS = st.sampled_from([(-np.inf, np.inf), (-3.0, np.inf), (-3.0, 4.0)])


def create_cdf(rng, tail_probability=0.7):
    knot_count = rng.integers(2, 9)
    knots = rng.uniform(0.2, 1, knot_count).cumsum() - 2
    below, above = rng.uniform(0.02, 0.2, 2) * (rng.random(2) < tail_probability)
    return CdfTransform(knots, rng.uniform(0.1, 2, knot_count), below, above)


def create_frame(rng, bounds, tail_probability=0.7, step=0.0):
    """Return a conditional frame with a random choice of the optional parts."""
    x = AxisTransform(-1.0, 2.0, cdf=create_cdf(rng, 0) if rng.random() < 0.5 else None)
    wide_values = np.arange(rng.integers(1, 4), dtype=float)
    y = AxisTransform(
        rng.normal(),
        rng.uniform(1, 2),
        *bounds,
        log_span=(0.5, rng.uniform(1, 3)) if rng.random() < 0.5 else None,
        cdf=create_cdf(rng, tail_probability),
        location_scale=rng.normal(0, 0.3, (5, 2)),
        step=step,
        wide_steps=wide_values + np.c_[[0, -0.3, 0.4]] if step and rng.random() < 0.5 else None,
    )
    return Frame("adaptive", (x, y), 1)


@settings(max_examples=10)
@given(SEEDS)
def test_cdf_is_the_integral_of_its_density(seed):
    rng = np.random.default_rng(seed)
    cdf = create_cdf(rng, tail_probability=1)
    knots, inner_mass = cdf.knots, 1 - cdf.below - cdf.above
    heights = cdf.shape * inner_mass / np.trapezoid(cdf.shape, knots)

    def compute_density(value):
        end, mass = (0, cdf.below) if value < knots[0] else (-1, cdf.above)
        distance = abs(value - np.clip(value, knots[0], knots[-1]))
        decay = (1 + distance * heights[end] / (3 * mass)) ** -4
        return np.interp(value, knots, heights) * decay

    values = rng.uniform(-6, 8, 5)
    levels, log_densities = cdf.forward(values)
    integrals = [quad(compute_density, knots[0], value, points=knots)[0] for value in values]
    np.testing.assert_allclose(levels - cdf.below, integrals, atol=1e-7)
    np.testing.assert_allclose(np.exp(log_densities), list(map(compute_density, values)))


@settings(max_examples=30)
@given(SEEDS, BOUNDS)
def test_inverse_and_jacobian_agree_with_forward(seed, bounds):
    rng = np.random.default_rng(seed)
    frame = create_frame(rng, bounds, tail_probability=1)
    x, y, delta = rng.uniform(-1, 1, 20), rng.uniform(-2.9, 3.9, 20), 1e-6
    positions, log_jacobian = frame.forward([x, y])
    np.testing.assert_allclose(frame.inverse(positions)[0], y, atol=1e-7)
    above, below = (frame.forward([x, y + sign * delta])[0][1] for sign in (1, -1))
    np.testing.assert_allclose(np.exp(log_jacobian), (above - below) / (2 * delta), 1e-4, 1e-9)


@settings(max_examples=15)
@given(SEEDS, BOUNDS, st.sampled_from([1, 3]))
def test_batch_transforms_like_its_members(xp, seed, bounds, point_member_count):
    rng = np.random.default_rng(seed)
    frames = [create_frame(rng, bounds, step=rng.uniform(0.1, 0.5)) for _ in range(3)]
    assert len(set(map(get_batch_key, frames))) == 1
    batch = select_frames(stack_frames(frames[::-1], xp), np.array([2, 1, 0]))
    x, u, v = rng.random((3, point_member_count, 2, 4))
    y = rng.integers(-2, 4, x.shape).astype(float)

    def compute_all(frame, x, y, u, v):
        positions, log_jacobian = frame.forward([x, y])
        (_, interval), mean_log_jacobian = frame.transform_observations([x, y])
        return [*positions, log_jacobian, *interval, mean_log_jacobian, *frame.inverse([u, v])]

    actual = np.array(list(map(to_host, compute_all(batch, *map(xp.asarray, (x, y, u, v))))))
    for member, frame in enumerate(frames):
        points = [array[member % point_member_count] for array in (x, y, u, v)]
        np.testing.assert_allclose(actual[:, member], compute_all(frame, *points), 1e-8, 1e-9)


@pytest.mark.parametrize("step", [0.0, 0.25])
def test_unstack_removes_padding_and_neutral_parts(xp, step):
    rng = np.random.default_rng(0)
    frames = [create_frame(rng, (-3.0, np.inf), step=step) for _ in range(8)]

    def list_fields(transform):
        cdf = transform.cdf
        return vars(transform) | {"cdf": cdf and (cdf.knots, cdf.shape, cdf.below, cdf.above)}

    for actual, expected in zip(unstack_frames(stack_frames(frames, xp)), frames, strict=True):
        np.testing.assert_equal(*(list(map(list_fields, f.transforms)) for f in (actual, expected)))
