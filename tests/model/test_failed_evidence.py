"""A Cholesky factorisation that fails is reported for its own fit."""

import numpy as np
import pytest

import fieldfit as ff
from fieldfit.config.settings import parse_settings
from fieldfit.fitting.batch import fit_many
from fieldfit.fitting.dataset import DatasetCache
from fieldfit_kernels.arrays.cholesky import Cholesky

VALUES = np.random.default_rng(0).normal(size=300)
GIVEN = {"grid": 24, "frame": "box", "prior": {"length": 0.3, "amplitude": 2, "smoothness": 1.5}}
MAX_ENTRY = 1e6


@pytest.fixture(autouse=True)
def fail_on_large_matrices(monkeypatch):
    """Mark the factor of each member with an entry above `MAX_ENTRY` as failed."""
    factorize = Cholesky.factorize

    def factorize_or_fail(matrices, *arguments, **options):
        is_large = abs(matrices).max(axis=(1, 2)) > MAX_ENTRY
        factor = factorize(matrices, *arguments, **options)
        factor.has_failed[is_large] = True
        return factor

    monkeypatch.setattr(Cholesky, "factorize", factorize_or_fail)


def create_table(count):
    return {"y": VALUES, "n": np.full(len(VALUES), count)}


@pytest.mark.parametrize("given", [GIVEN, {"grid": 24}], ids=["given prior", "search"])
def test_failure_is_reported_for_its_member_only(given):
    settings = parse_settings({"y": "y", "counts": "n", "resolution": 0} | given)
    jobs = [(DatasetCache([create_table(count)].copy), settings) for count in (1, 1e7)]
    valid, failed = fit_many(jobs, "cpu", evidence=True)
    assert valid.report.converged
    assert np.isfinite(valid.log_evidence)
    assert not failed.report.converged
    assert "Cholesky factorisation" in failed.report.message


def test_search_without_any_evidence_warns():
    with pytest.warns(ff.ConvergenceWarning, match="Cholesky factorisation"):
        ff.fit(create_table(1e7), y="y", counts="n", resolution=0, grid=24)


def test_evidence_on_first_use_warns():
    density = ff.fit(create_table(1e7), y="y", counts="n", resolution=0, **GIVEN)
    with pytest.warns(ff.ConvergenceWarning, match="Cholesky factorisation"):
        assert np.isnan(density.log_evidence)
