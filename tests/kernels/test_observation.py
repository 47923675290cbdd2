"""Exposure, blur and censoring against a dense, independent optimizer."""

import itertools
import math
from functools import reduce

import numpy as np
import pytest
from scipy import linalg, optimize, special

import dense
from fieldfit_kernels.arrays.batch import select_members
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import to_host
from fieldfit_kernels.inference.evidence_gradient import compute_evidence_and_gradient
from fieldfit_kernels.inference.hmc import sample_posterior
from fieldfit_kernels.inference.laplace import build_posterior_model, select_block_modes
from fieldfit_kernels.inference.logdet import compute_log_determinant
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.observation import Observation
from fieldfit_kernels.optimize import multigrid
from fieldfit_kernels.optimize.minimize import SolverStatus
from fieldfit_kernels.priors import MaternPrior
from fieldfit_kernels.solve import Method, solve

LENGTH, AMPLITUDE, SMOOTHNESS = 0.4, 2.0, 1.5
MODELS = ["exposure", "blur", "censoring", "exposure blur censoring"]
GEOMETRIES = {"y": ((12,), 0, "free"), "y given x": ((3, 8), 1, "reflect")}
CASES = [(model, *GEOMETRIES[name]) for model in MODELS for name in GEOMETRIES]
CASES += [("exposure blur", (5, 6), 0, "periodic"), ("blur", (4, 5), 0, "reflect")]
CASES += [("censoring", (2, 3, 6), 2, "reflect"), ("blur", (2, 4, 4), 1, "reflect")]


class DenseModel:
    """Simulates recorded rows, and gives their likelihood by explicit matrices."""

    def __init__(self, model, shape, x_ndim, edge, seed=0):
        rng, y_shape = np.random.default_rng(seed), shape[x_ndim:]
        axes = tuple(Axis(count, edge) for count in shape)
        self.lattice, self.model = Lattice(axes[:x_ndim], axes[x_ndim:]), model
        self.size, edges = math.prod(y_shape), [edge] * len(shape)
        self.crop = dense.build_crop_matrix(shape, edges)
        self.prior = dense.build_matern_prior(
            shape, edges, [LENGTH] * len(shape), AMPLITUDE, SMOOTHNESS
        )
        self.widths = rng.uniform(0.04, 0.15, (2, len(y_shape)))
        if "blur" not in model:
            self.widths = np.zeros((1, len(y_shape)))
        blur_edge = "periodic" if edge == "periodic" else "reflect"
        differences = [dense.build_second_difference(count, blur_edge) for count in y_shape]
        self.blurs = np.array(
            [
                reduce(
                    np.kron,
                    [linalg.expm(-(w**2) / 2 * d) for w, d in zip(row, differences, strict=True)],
                )
                for row in self.widths
            ]
        )
        self.exposure = np.ones((math.prod(shape[:x_ndim]), self.size))
        if "exposure" in model:
            self.exposure = rng.uniform(0.1, 1, self.exposure.shape)
            self.exposure[0, 2] = 0
        half = np.eye(self.size) / 2
        self.sides = np.array([np.tri(self.size) - half, np.tri(self.size).T - half])
        truth = np.linalg.cholesky(np.linalg.inv(self.prior)) @ rng.normal(size=len(self.prior))
        recorded = self.record(truth / 2)
        self.counts = 1.0 * rng.poisson(60 * recorded)
        self.limits = np.zeros((len(self.widths), 2, *self.exposure.shape))
        if "censoring" in model:
            self.limits = 1.0 * rng.poisson(40 / self.size * self.sum_sides(recorded))

    def record(self, padded_field):
        mass = special.softmax((self.crop @ padded_field).reshape(self.exposure.shape), axis=1)
        recorded = (mass @ self.blurs) * self.exposure
        return recorded / recorded.sum(axis=-1, keepdims=True)

    def sum_sides(self, recorded):
        return np.einsum("stj,gxj->gsxt", self.sides, recorded)

    def compute_log_probabilities(self, padded_field):
        recorded = self.record(padded_field) + 1e-300
        densities = recorded * self.size / np.where(self.exposure, self.exposure, 1)
        return np.log(np.concatenate([densities.ravel(), self.sum_sides(recorded).ravel()]))

    def find_minimum(self):
        """Return the field, the energy, and the log determinant under the Fisher curvature."""
        root = np.linalg.cholesky(np.linalg.inv(self.prior))
        counts = np.concatenate([self.counts.ravel(), self.limits.ravel()])

        def compute_logs(z):
            return self.compute_log_probabilities(root @ z)

        result = optimize.minimize(
            lambda z: z @ z / 2 - counts @ compute_logs(z), np.zeros(len(root)), jac="3-point"
        )
        steps = 1e-5 * np.eye(len(root))
        scores = np.array([compute_logs(result.x + h) - compute_logs(result.x - h) for h in steps])
        recorded = self.record(root @ result.x)
        totals = (self.counts + self.limits.sum(axis=1)).sum(axis=-1, keepdims=True)
        shares = np.einsum("stj,gsxt->gxj", self.sides, self.limits / self.sum_sides(recorded))
        weights = np.append((recorded * (totals - shares)).clip(0), self.limits)
        fisher = (scores * weights) @ scores.T / 2e-5**2
        field = (self.crop @ root @ result.x).reshape(self.lattice.shape)
        return field, result.fun, np.linalg.slogdet(np.eye(len(root)) + fisher)[1]

    def get_data(self):
        """Return the counts and the observation, without a batch axis."""
        shape, has_blur = self.lattice.shape, "blur" in self.model
        with np.errstate(divide="ignore"):
            log_exposure = np.log(self.exposure).reshape(shape)
        return self.counts.sum(axis=0).reshape(shape), Observation(
            log_exposure=log_exposure if "exposure" in self.model else None,
            blur_widths=self.widths if has_blur else None,
            group_counts=self.counts.reshape(-1, *shape) if has_blur else None,
            censored_counts=self.limits.reshape(-1, 2, *shape)
            if "censoring" in self.model
            else None,
        )


def build_prior(lattice, batch_size, amplitude=AMPLITUDE):
    ones = np.ones(batch_size)
    lengths = np.full((batch_size, lattice.ndim), LENGTH)
    return MaternPrior(lengths, amplitude * ones, SMOOTHNESS * ones, 0 * ones)


def solve_models(xp, models, tolerance=1e-9, amplitude=AMPLITUDE):
    lattice, (counts, observations) = (
        models[0].lattice,
        zip(*(m.get_data() for m in models), strict=True),
    )
    variances = xp.asarray(build_prior(lattice, len(models), amplitude).variances(lattice))
    observation = Observation.combine(np.stack, observations).map_arrays(xp.asarray)
    return solve(
        lattice, xp.asarray(np.stack(counts)), variances, Method(tolerance=tolerance), observation
    )


def assert_matches_dense_optimizer(xp, models):
    result = solve_models(xp, models)
    iterate = result.solution.iterate
    log_determinants = compute_log_determinant(result.objective.compute_curvature(iterate))
    quick = compute_evidence_and_gradient(result.objective, iterate, None, 0).log_evidence
    for member, model in enumerate(models):
        field, energy, log_determinant = model.find_minimum()
        density = special.softmax(field, axis=model.lattice.y_array_axes) * model.size
        assert result.solution.status[member] is SolverStatus.CONVERGED
        np.testing.assert_allclose(to_host(result.density[member]), density, rtol=1e-3)
        assert to_host(iterate.energy)[member] == pytest.approx(energy, abs=1e-6)
        assert log_determinants[member] == pytest.approx(log_determinant, abs=0.02)
        assert quick[member] == pytest.approx(-energy - log_determinant / 2, abs=0.1)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_field_and_evidence_match_dense_optimizer(case):
    assert_matches_dense_optimizer(np, [DenseModel(*case, seed) for seed in range(2)])


@pytest.mark.parametrize(
    "case",
    [(MODELS[-1], *GEOMETRIES["y given x"]), ("exposure blur", (4, 5), 0, "reflect")],
    ids=str,
)
def test_combination_matches_dense_optimizer_on_gpu(gpu, case):
    assert_matches_dense_optimizer(gpu, [DenseModel(*case, seed) for seed in range(2)])


@pytest.mark.parametrize("model", MODELS[1:])
def test_estimated_diagonal_is_unbiased(model):
    result = solve_models(np, [DenseModel(model, (6, 24), 1, "reflect")], tolerance=1e-3)
    hessian = result.objective.compute_curvature(result.solution.iterate)
    units = np.eye(144).reshape(144, 1, 6, 24)
    expected = hessian.matvec(units)[0].reshape(144, 144).diagonal() - 1
    is_used = expected > 1e-9
    ratios = hessian.compute_data_diagonal().ravel()[is_used] / expected[is_used]
    assert ratios.mean() == pytest.approx(1, abs=0.1)
    assert ratios.std() < 0.35


@pytest.mark.parametrize("model", MODELS)
def test_evidence_gradient_matches_differences(model):
    models = [DenseModel(model, (10,), 0, "reflect", seed=1)]

    def compute_evidence(amplitude):
        result, lattice = solve_models(np, models, 1e-12, amplitude), models[0].lattice
        jacobian = build_prior(lattice, 1, amplitude).compute_log_variance_jacobian(lattice)
        iterate = result.solution.iterate
        return compute_evidence_and_gradient(result.objective, iterate, jacobian, 0, 0, 10)

    lower, upper = (compute_evidence(AMPLITUDE * np.exp(h)).log_evidence[0] for h in (-0.01, 0.01))
    _, by_amplitude, _, _ = compute_evidence(AMPLITUDE).gradient[0]
    assert by_amplitude == pytest.approx((upper - lower) / 0.02, abs=0.05)


@pytest.mark.parametrize("model", MODELS)
def test_coarse_start_reaches_same_energy(model, monkeypatch):
    models = [DenseModel(model, (100,), 0, "free")]
    expected = solve_models(np, models).solution.iterate.energy
    monkeypatch.setattr(multigrid, "MIN_SIZE_TO_COARSEN", 0)
    assert multigrid.get_coarse_lattice(models[0].lattice)
    assert solve_models(np, models).solution.iterate.energy == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("cell_count", "offset"), [(200, 0), (200, 800), (12_000, 0)])
def test_exposure_over_thirty_decades_gives_true_density(cell_count, offset):
    lattice = Lattice((), (Axis(cell_count, "free"),))
    y = (np.arange(cell_count) + 0.5) / cell_count
    log_density = -30 * np.log(10) * y + np.sin(6 * y)
    counts = np.full((1, cell_count), 1e5 / cell_count)
    prior = MaternPrior(np.ones((1, 1)), np.full(1, 30.0), np.full(1, 2.5), np.full(1, 30.0))
    variances = prior.variances(lattice)
    result = solve(lattice, counts, variances, Method(), Observation(offset - log_density[None]))
    expected = special.log_softmax(log_density) + np.log(cell_count)
    assert result.solution.status[0] is SolverStatus.CONVERGED
    np.testing.assert_allclose(np.log(result.density[0]), expected, atol=0.1)


@pytest.mark.parametrize("name", ["censoring", "blur censoring"])
def test_draws_match_quadrature(name):
    model = DenseModel(name, (3,), 0, "reflect")
    model.counts, model.limits = np.ceil(model.counts / 20), np.ceil(model.limits / 4)
    counts = np.append(model.counts, model.limits)
    contrasts = np.array([[1, 0, -1], [1, -2, 1]]) / np.sqrt([[2], [6]])
    fields = np.array(list(itertools.product(np.linspace(-5, 5, 51), repeat=2))) @ contrasts
    logs = [counts @ model.compute_log_probabilities(f) - f @ model.prior @ f / 2 for f in fields]
    weights, masses = special.softmax(logs), special.softmax(fields, axis=1)
    expected_mean = weights @ masses
    expected_deviation = np.sqrt(weights @ (masses - expected_mean) ** 2)

    result = solve_models(np, [model])
    objective, iterate = result.objective, result.solution.iterate
    blocks = select_block_modes(objective, iterate)
    posterior = build_posterior_model(
        objective, iterate, blocks, objective.scale[:, None], np.zeros((1, 1))
    )
    draws = itertools.islice(sample_posterior(posterior, 200, 15, seed=0), 30)
    actual = special.softmax([draw.field for draw in draws], axis=-1).reshape(-1, 3)
    np.testing.assert_allclose(actual.mean(axis=0), expected_mean, atol=0.01)
    np.testing.assert_allclose(actual.std(axis=0), expected_deviation, rtol=0.06)


def test_blur_is_rejected_under_pointwise_parametrization():
    model = DenseModel("blur", *GEOMETRIES["y"])
    counts, observation = model.get_data()
    variances = build_prior(model.lattice, 1).variances(model.lattice)
    with pytest.raises(ValueError, match="need parametrization='softmax', not 'log'"):
        solve(
            model.lattice, counts[None], variances, Method("log"), select_members(observation, None)
        )
