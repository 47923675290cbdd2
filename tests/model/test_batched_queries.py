"""Batched tabulation and log densities, against dense references and single distributions."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import RegularGridInterpolator

from fieldfit.distributions import batch
from fieldfit.distributions.batch import stack_distributions, tabulate_many
from fieldfit.distributions.grid import OutputGridAxis
from fieldfit.distributions.mixture import PointMasses, build_distribution
from fieldfit.distributions.stencil import Stencil
from fieldfit.frames.axis_transform import AxisTransform
from fieldfit.frames.cdf_transform import CdfTransform
from fieldfit.frames.frame import Frame
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import to_host

SHAPES = [(0, 1), (1, 1), (2, 1), (0, 2), (1, 2)]
KINDS = ["box", "periodic", "adaptive", "atoms"]
CASES = [(*shape, kind) for shape in SHAPES for kind in KINDS if shape[1] == 1 or kind != "atoms"]
CELL_COUNTS = (5, 7, 6)


def make_transform(kind, axis, is_y, rng):
    if kind in ("box", "periodic"):
        return AxisTransform(-2.0, 5.0, -2.0, 3.0, is_periodic=kind == "periodic")
    knots = np.sort(rng.uniform(-2, 2, rng.integers(3, 7)))
    table = rng.normal(0, 0.2, (*[4] * axis, 2)) if is_y and axis else None
    cdf = CdfTransform(knots, rng.uniform(0.5, 2, len(knots)), 0.02, 0.05)
    return AxisTransform(rng.normal(0, 0.3), rng.uniform(0.5, 2), cdf=cdf, location_scale=table)


def make_values(x_ndim, y_ndim, rng):
    values = rng.uniform(0.5, 2, CELL_COUNTS[: x_ndim + y_ndim])
    return values / values.mean(axis=tuple(range(-y_ndim, 0)), keepdims=True)


def make_distribution(x_ndim, y_ndim, kind, rng):
    axes = range(x_ndim + y_ndim)
    frame = Frame(kind, tuple(make_transform(kind, a, a >= x_ndim, rng) for a in axes), x_ndim)
    atoms = PointMasses(
        np.array([0.0, rng.uniform(1, 4)]), 0.01, rng.uniform(0.1, 0.3, (*[3] * x_ndim, 2))
    )
    values = make_values(x_ndim, y_ndim, rng)
    return build_distribution(frame, values, atoms if kind == "atoms" else None)


def make_draw(distribution, rng):
    values = make_values(distribution.x_ndim, distribution.y_ndim, rng)
    shares = [rng.uniform(0.1, 0.3, array.shape) for array in distribution.parameters[1:]]
    return distribution.replace_parameters(values, *shares)


def make_grid(ndim, cell_counts=(4, 9, 11), is_lattice=False):
    edges = (np.linspace(-2, 3, count + 1) for count in cell_counts[:ndim])
    return {f"c{n}": OutputGridAxis(e, is_lattice=is_lattice) for n, e in enumerate(edges)}


def tabulate_single(distribution, grid):
    return distribution.build_tabulator(grid)(*distribution.parameters)


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=4), st.integers(0)
)
def test_stencil_matches_scipy_on_padded_cells(axis_specs, seed):
    rng = np.random.default_rng(seed)
    values = padded = rng.normal(size=[count for count, _ in axis_specs])
    for number, (_, is_periodic) in enumerate(axis_specs):
        widths = [(int(axis == number),) * 2 for axis in range(values.ndim)]
        padded = np.pad(padded, widths, "wrap" if is_periodic else "edge")
    centres = [(np.arange(count + 2) - 0.5) / count for count in values.shape]
    positions = np.c_[rng.random((values.ndim, 20)), rng.integers(0, 2, (values.ndim, 8))]
    axes = [Axis(count, "periodic" if periodic else "reflect") for count, periodic in axis_specs]
    actual = Stencil.from_positions(axes, list(positions)).interpolate(values)
    expected = RegularGridInterpolator(centres, padded)(positions.T)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(("x_ndim", "y_ndim", "kind"), CASES)
def test_table_is_the_cell_average_of_the_pdf(x_ndim, y_ndim, kind):
    distribution = make_distribution(x_ndim, y_ndim, kind, np.random.default_rng(0))
    grid = make_grid(x_ndim + y_ndim)
    axes, node_count = list(grid.values()), 200 if y_ndim == 1 else 24
    nodes = [axis.centres for axis in axes[:x_ndim]]
    for axis in axes[x_ndim:]:
        nodes.append(-2 + 5 * (np.arange(count := axis.cell_count * node_count) + 0.5) / count)
    mesh = np.meshgrid(*nodes, indexing="ij")
    expected = np.exp(distribution.continuous.logpdf([column.ravel() for column in mesh]))
    split_shape = [n for axis in axes[x_ndim:] for n in (axis.cell_count, node_count)]
    expected = expected.reshape(-1, *split_shape).mean(axis=(2, 4)[:y_ndim])
    x = [column.ravel() for column in np.meshgrid(*nodes[:x_ndim], indexing="ij")]
    for row, shares in zip(expected, distribution.compute_atom_shares(x), strict=True):
        if kind == "atoms":
            masses = np.histogram(distribution.atom_values, axes[-1].edges, weights=shares)[0]
            row[:] = row * (1 - shares.sum()) + masses / np.diff(axes[-1].edges)
    (table,) = tabulate_many([distribution], grid)
    tolerance = expected.max() * (1e-4 if y_ndim == 1 else 0.05)  # two y use a midpoint rule
    np.testing.assert_allclose(table.ravel(), expected.ravel(), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("x_ndim", "y_ndim"), SHAPES)
def test_table_on_the_lattice_holds_its_values(x_ndim, y_ndim, device):
    rng, grid = np.random.default_rng(0), make_grid(x_ndim + y_ndim, CELL_COUNTS, is_lattice=True)
    box, other = (make_distribution(x_ndim, y_ndim, kind, rng) for kind in ("box", "adaptive"))
    tables = tabulate_many([box, other], grid, device)
    np.testing.assert_allclose(tables[0], box.values / 5**y_ndim)
    np.testing.assert_allclose(tables[1], tabulate_single(other, grid), atol=1e-12)


@pytest.mark.parametrize(("x_ndim", "y_ndim"), SHAPES)
@pytest.mark.parametrize("batch_size", [100, 2**16])
def test_table_does_not_depend_on_its_batch(x_ndim, y_ndim, batch_size, device, monkeypatch):
    monkeypatch.setattr(batch, "get_batch_size", lambda device: batch_size)
    rng, grid = np.random.default_rng(1), make_grid(x_ndim + y_ndim)
    kinds = [kind for *shape, kind in CASES if shape == [x_ndim, y_ndim]]
    distributions = [make_distribution(x_ndim, y_ndim, kind, rng) for kind in kinds * 4]
    distributions += [make_draw(each, rng) for each in distributions[: 2 * len(kinds)] * 2]
    distributions = [distributions[index] for index in rng.permutation(len(distributions))]
    expected = [tabulate_single(each, grid) for each in distributions]
    np.testing.assert_allclose(tabulate_many(distributions, grid, device), expected, atol=1e-12)


@pytest.mark.parametrize(("x_ndim", "y_ndim", "kind"), CASES)
def test_members_with_draws_match_single_distributions(x_ndim, y_ndim, kind, device, xp):
    rng, grid = np.random.default_rng(2), make_grid(x_ndim + y_ndim)
    members = [make_distribution(x_ndim, y_ndim, kind, rng) for _ in range(3)]
    assert len({member.batch_key for member in members}) == 1
    draws = [[make_draw(member, rng) for _ in range(2)] for member in members]
    parameters = [
        xp.asarray(np.array([[draw.parameters[n] for draw in row] for row in draws]))
        for n in range(len(members[0].parameters))
    ]
    stacked = stack_distributions(members, device)
    tabulator = stacked.build_tabulator(grid)
    expected = [[tabulate_single(draw, grid) for draw in row] for row in draws]
    np.testing.assert_allclose(to_host(tabulator(*parameters)), expected, atol=1e-12)
    expected = [tabulate_single(member, grid) for member in members]
    np.testing.assert_allclose(to_host(tabulator(*stacked.parameters)), expected, atol=1e-12)

    columns = rng.normal(0, 3, (x_ndim + y_ndim, 3, 30))
    columns[-1, :, 0] = 0  # on an atom
    actual = stacked.replace_parameters(*parameters).logpdf(list(xp.asarray(columns)))
    expected = [[draw.logpdf(list(columns[:, n])) for draw in row] for n, row in enumerate(draws)]
    np.testing.assert_allclose(to_host(actual), expected, atol=1e-10)


def test_atoms_in_one_frame_keep_their_own_locations():
    first, grid = make_distribution(0, 1, "atoms", np.random.default_rng(0)), make_grid(1)
    second = replace(first, point_masses=replace(first.point_masses, values=np.array([-2.0, 3.0])))
    tables = tabulate_many([first, second], grid)
    continuous = tabulate_single(first.continuous, grid) * (1 - first.point_masses.shares.sum())
    low_share, high_share = first.point_masses.shares
    np.testing.assert_allclose((tables[1] - continuous) * 1.25, [low_share, 0, 0, high_share])
    np.testing.assert_allclose(tables[0], tabulate_single(first, grid))


@pytest.mark.parametrize("x_ndim", [0, 1, 2])
def test_mixture_quantile_is_the_generalised_inverse_of_the_cdf(x_ndim):
    rng = np.random.default_rng(3)
    mixture, x = make_distribution(x_ndim, 1, "atoms", rng), list(rng.normal(size=(x_ndim, 4)))
    levels = rng.random((4 if x_ndim else 1, 300))
    y, x = mixture.quantile(x, levels), [column[:, None] for column in x]
    assert set(mixture.atom_values) <= set(y.ravel())
    assert (mixture.cdf([*x, y]) >= levels - 1e-12).all()
    assert (mixture.cdf([*x, y - 1e-7]) < levels).all()


def test_device_calls_do_not_grow_with_the_number_of_members(double):
    rng, costs = np.random.default_rng(0), []
    for count in (4, 64):
        distributions = [make_distribution(1, 1, "adaptive", rng) for _ in range(count)]
        with double.count_costs() as cost:
            tabulate_many(distributions, make_grid(2), "gpu")
        costs.append(cost)
    assert costs[1].launches <= costs[0].launches + 20  # a longer knot search
    assert costs[1].round_trips == costs[0].round_trips == 1
