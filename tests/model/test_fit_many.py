"""Many jobs in one call: each gets the result that it would get alone, at a shared cost."""

from functools import partial

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import fieldfit as ff
from fieldfit.config.settings import parse_settings
from fieldfit.fitting import evaluation
from fieldfit.fitting.batch import fit_many
from fieldfit.fitting.dataset import DatasetCache
from fieldfit_kernels.backend import is_on_host
from same_fit import assert_same_fit

SAMPLERS = {
    "normal": lambda rng, x: rng.normal(np.sin(4 * x), 0.3),
    "bimodal": lambda rng, x: rng.normal(3 * (rng.random(len(x)) < x), 0.2),
    "skewed": lambda rng, x: rng.lognormal(x, 1.2),
    "rounded": lambda rng, x: rng.normal(9 * x, 4).round(),
    "censored": lambda rng, x: rng.normal(x).clip(0),
}


def make_table(sampler, row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.random(row_count)
    return {"x": x, "y": SAMPLERS[sampler](rng, x)}


def make_jobs(tables, **values):
    parsed = parse_settings(values)
    return [(DatasetCache(partial(list, [table]), warns=False), parsed) for table in tables]


TABLES = st.builds(
    make_table, st.sampled_from(list(SAMPLERS)), st.integers(15, 400), st.integers(0, 999)
)


@settings(max_examples=4, phases=[Phase.generate])
@given(st.lists(TABLES, min_size=3, max_size=5), st.sampled_from([None, "x"]))
def test_result_does_not_depend_on_the_batch(tables, x):
    together = fit_many(make_jobs(tables, y="y", x=x), "cpu", evidence=True)
    for table, actual in zip(tables, together, strict=True):
        (alone,) = fit_many(make_jobs([table], y="y", x=x), "cpu", evidence=True)
        assert_same_fit(actual, alone, table)


@pytest.mark.parametrize("x", [None, "x"])
def test_gpu_batch_matches_single_cpu_fits(gpu, x):
    tables = [make_table(name, 60 + 40 * seed, seed) for seed, name in enumerate(SAMPLERS)]
    together = fit_many(make_jobs(tables, y="y", x=x), "gpu", evidence=True)
    for table, actual in zip(tables, together, strict=True):
        (alone,) = fit_many(make_jobs([table], y="y", x=x), "cpu", evidence=True)
        assert actual.report.device == "gpu"
        assert_same_fit(actual, alone, table)


def test_jobs_with_different_settings_keep_their_order():
    table = make_table("bimodal", 200, 0)
    dataset = DatasetCache(lambda: [table])
    variants = [
        {},
        {"prior": ff.Matern(length=0.1)},
        {"prior": ff.Matern(length=0.2, amplitude=2, smoothness=1.5), "grid": 40, "frame": "box"},
        {"prior": ff.Laplacian([0, 1e-3]), "grid": 40},
        {"prior": ff.Laplacian([1, 0, 1e-6]), "grid": 40},
        {"prior": ff.Matern(amplitude=2), "grid": 40, "frame": "box"},
        {"boundary": "reflect"},
    ]
    jobs = [(dataset, parse_settings({"y": "y", **variant})) for variant in variants]
    for job, actual in zip(jobs, fit_many(jobs, "cpu", evidence=True), strict=True):
        assert actual.settings is job[1]
        assert_same_fit(actual, fit_many([job], "cpu", evidence=True)[0], table)


def test_invalid_dataset_fails_alone():
    tables = [make_table("normal", 50, 0), {"y": np.ones(50)}, make_table("skewed", 50, 1)]
    first, error, last = fit_many(make_jobs(tables, y="y"), "cpu")
    assert isinstance(error, ff.InputError) and "'y' is constant" in str(error)
    assert first.report.converged and last.report.converged


def test_evidence_is_computed_only_for_the_jobs_that_request_it():
    tables = [make_table("normal", 80, seed) for seed in range(3)]
    fits = fit_many(make_jobs(tables, y="y"), "cpu", evidence=[False, True, False])
    assert [fit.log_evidence is None for fit in fits] == [True, False, True]
    assert fits[1].log_evidence == pytest.approx(ff.fit(tables[1], y="y").log_evidence, abs=0.2)


def test_later_jobs_on_a_dataset_do_not_read_it_again():
    reads = []
    dataset = DatasetCache(lambda: reads.append(1) or [make_table("censored", 80, 0)])
    for length in (0.1, 0.3):
        fit_many([(dataset, parse_settings({"y": "y", "prior": {"length": length}}))], "cpu")
    assert len(reads) == 1


@pytest.mark.parametrize(("x", "dataset_count"), [(None, 16), ("x", 3)])
def test_launches_do_not_grow_with_the_batch(double, monkeypatch, x, dataset_count):
    estimate, host_evaluations = evaluation.compute_evidence_and_gradient, []

    def record_device(objective, *arguments):
        host_evaluations.append(is_on_host(objective.scale))
        return estimate(objective, *arguments)

    monkeypatch.setattr(evaluation, "compute_evidence_and_gradient", record_device)
    costs = []
    for count in (dataset_count, 4 * dataset_count):
        jobs = make_jobs([make_table("normal", 150, seed) for seed in range(count)], y="y", x=x)
        with double.count_costs() as cost:
            fit_many(jobs, "gpu", evidence=True)
        costs.append(cost)
    small, large = costs
    assert host_evaluations and not any(host_evaluations)
    assert large.launches <= 1.5 * small.launches
    assert large.round_trips <= 1.5 * small.round_trips
