"""Whole fits on a GPU equal those on the CPU."""

import pickle
from unittest import mock

import numpy as np
import pytest

import fieldfit as ff
from fieldfit.config.settings import parse_settings
from fieldfit.fitting.batch import fit_many
from fieldfit.fitting.dataset import DatasetCache
from fieldfit_kernels.arrays.cholesky import Cholesky
from same_fit import assert_same_fit

rng = np.random.default_rng(0)
TABLE = {name: rng.random(400) for name in ("u", "v", "weight")}
TABLE["y"] = (0.5 + 0.2 * np.sin(6 * TABLE["u"]) + rng.normal(0, 0.1, 400)).clip(0.01, 0.99)
TABLE["rounded"] = TABLE["y"].round(1)
TABLE["skewed"] = rng.lognormal(2 * TABLE["u"], 0.5)
TABLE["rain"] = np.where(TABLE["v"] < 0.4, 0, TABLE["skewed"])
IMAGE = {"u": np.arange(12.0)[:, None], "v": np.arange(10.0), "n": rng.poisson(9.0, (12, 10))}
IMAGE["n"] = np.where(rng.random((12, 10)) < 0.1, np.nan, IMAGE["n"])

PRIOR = ff.Matern(length=0.4, amplitude=1.5, smoothness=1.5)
GIVEN = {"prior": PRIOR, "frame": "box", "y": "y", "x": "u", "grid": 9}
LATTICES = {
    "one axis by FFT": {"x": None, "grid": 700},
    "two axes by FFT, coarse to fine": {"grid": {"u": 12, "y": 601}, "boundary": "reflect"},
    "periodic and zero": {"periodic": {"u": (0, 1)}, "boundary": "zero"},
    "four axes": {"x": ["u", "v"], "y": ["y", "weight"], "grid": 4},
    "rounded and weighted": {"y": "rounded", "weights": "weight"},
    "laplacian": {"prior": ff.Laplacian([0, 0.05, 0.001])},
}
METHODS = [
    {"preconditioner": "prior"},
    {"solver": "lbfgs"},
    {"solver": "prior"},
    {"solver": "gradient"},
    {"parametrization": "log"},
    {"parametrization": "log", "constraint": "multiplier", "solver": "lbfgs"},
    {"parametrization": "sqrt"},
    {"parametrization": "sqrt", "constraint": "multiplier"},
    {"parametrization": "direct"},
    {"parametrization": "direct", "constraint": "multiplier"},
]
AUTOMATIC = {
    "p(y)": (TABLE, {"y": "skewed"}),
    "p(y|x)": (TABLE, {"y": "y", "x": "u", "grid": 16}),
    "a point mass": (TABLE, {"y": "rain"}),
    "a masked image": (IMAGE, {"y": ["u", "v"], "counts": "n", "grid": 12}),
}


def fit_on_both_devices(table, settings):
    on_cpu, on_gpu = (ff.fit(table, device=device, **settings) for device in ("cpu", "gpu"))
    assert (on_cpu.device, on_gpu.device) == ("cpu", "gpu")
    assert on_cpu.converged and on_gpu.converged
    return on_cpu, on_gpu


@pytest.mark.parametrize("name", LATTICES)
def test_each_kind_of_lattice(gpu, name):
    on_cpu, on_gpu = fit_on_both_devices(TABLE, GIVEN | LATTICES[name] | {"tolerance": 1e-10})
    assert on_gpu.energy == pytest.approx(on_cpu.energy, abs=1e-8)
    np.testing.assert_allclose(on_gpu.field, on_cpu.field, atol=1e-4)
    np.testing.assert_allclose(on_gpu.logpdf(TABLE), on_cpu.logpdf(TABLE), atol=1e-4)
    assert on_gpu.log_evidence == pytest.approx(on_cpu.log_evidence, abs=0.2)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: " ".join(method.values()))
def test_each_method(gpu, method):
    on_cpu, on_gpu = fit_on_both_devices(TABLE, GIVEN | method | {"grid": 6})
    assert on_gpu.energy == pytest.approx(on_cpu.energy, abs=2e-4)
    np.testing.assert_allclose(on_gpu.pdf(TABLE), on_cpu.pdf(TABLE), atol=0.01)


@pytest.mark.parametrize("name", AUTOMATIC)
def test_automatic_search_chooses_the_same_model(gpu, name):
    table, settings = AUTOMATIC[name]
    on_cpu, on_gpu = fit_on_both_devices(table, settings)
    assert_same_fit(on_gpu.result, on_cpu.result, table)


def test_batch_members_converge_at_different_steps(gpu):
    priors = [ff.Matern(length=0.4, amplitude=a, smoothness=1.5) for a in (0.01, 8, 1, 30)]
    data = DatasetCache(lambda: [TABLE])
    jobs = [(data, parse_settings(GIVEN | {"prior": prior})) for prior in priors]
    batch = list(map(ff.Density, fit_many(jobs, "gpu", evidence=True)))
    assert len({density.steps for density in batch}) > 2
    for prior, on_gpu in zip(priors, batch, strict=True):
        alone = ff.fit(TABLE, device="cpu", **GIVEN | {"prior": prior})
        assert on_gpu.energy == pytest.approx(alone.energy, abs=1e-4)
        assert on_gpu.log_evidence == pytest.approx(alone.log_evidence, abs=0.2)


@pytest.mark.parametrize("prior", [PRIOR, ff.Matern()], ids=["final solve", "search"])
def test_out_of_memory_error_names_the_lattice(double, monkeypatch, prior):
    import cupy

    def fail_to_allocate(matrices):
        raise cupy.cuda.memory.OutOfMemoryError(1, 1)

    monkeypatch.setattr(Cholesky, "factorize", fail_to_allocate)
    with pytest.raises(ff.InputError, match="GPU ran out of memory on a lattice of 9 × 9") as info:
        ff.fit(TABLE, device="gpu", **GIVEN | {"prior": prior})
    assert isinstance(info.value, MemoryError)  # which a sweep answers by halving its batch


def test_fit_is_deterministic_and_holds_no_device_array(gpu):
    first, second = (ff.fit(TABLE, y="rounded", device="gpu") for _ in range(2))
    np.testing.assert_array_equal(first.pdf(TABLE), second.pdf(TABLE))
    assert b"cupy" not in pickle.dumps(first)


@pytest.mark.filterwarnings("ignore::fieldfit.ConvergenceWarning")
@pytest.mark.parametrize(
    "prior", [PRIOR, ff.Matern(length=0.4, smoothness=1.5)], ids=["given", "open"]
)
def test_draws_have_the_cpus_mean_and_spread(gpu, prior, monkeypatch):
    fits, points = (
        fit_on_both_devices(TABLE, GIVEN | {"prior": prior, "grid": 5}),
        {"u": 0.3, "y": [0.4, 0.6, 0.8]},
    )
    reference = np.array(
        [distribution.pdf(points) for distribution in fits[0].posterior(2000).each()]
    )
    generator = mock.Mock(wraps=gpu.random.default_rng)
    monkeypatch.setattr(gpu.random, "default_rng", generator)
    drawn = np.array([distribution.pdf(points) for distribution in fits[1].posterior(300).each()])
    assert generator.called
    np.testing.assert_allclose((drawn.mean(0) - reference.mean(0)) / reference.std(0), 0, atol=0.3)
    np.testing.assert_allclose(drawn.std(0), reference.std(0), rtol=0.25)


def test_sweep_with_folds_matches_the_cpu(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fieldfit.sweep.placement.MIN_CLUSTER_SECONDS", np.inf
    )  # the double is in here
    np.savez(tmp_path / "rows.npz", **TABLE)
    workflow = GIVEN | {"data": str(tmp_path / "rows.npz"), "folds": 2}
    workflow |= {"prior": {"kind": "matern", "length": 0.4, "smoothness": 1.5}}
    workflow |= {"sweep": {"prior.amplitude": [1, 3]}}
    on_cpu, on_gpu = (
        ff.run(workflow, cluster={"device": d}, output=tmp_path / d, progress=False).table()
        for d in ("cpu", "gpu")
    )
    assert on_gpu[["status", "device"]].values.tolist() == [["done", "gpu"]] * 2
    np.testing.assert_allclose(on_gpu.energy, on_cpu.energy, atol=1e-4)
    np.testing.assert_allclose(on_gpu.cv_log_likelihood, on_cpu.cv_log_likelihood, atol=1e-3)
