"""The diagnostics, and what users are told when chains have not mixed."""

import numpy as np
import pytest
from scipy import signal

import fieldfit as ff
from fieldfit_kernels.inference import hmc
from fieldfit_kernels.inference.diagnostics import compute_diagnostics

ROWS = np.random.default_rng(0).normal(size=60)


def make_autoregression(correlation, shape=(6, 4, 2000)):
    return signal.lfilter([1], [1, -correlation], np.random.default_rng(0).normal(size=shape))


@pytest.mark.parametrize("correlation", [-0.3, 0, 0.8])
def test_the_effective_size_of_an_autoregression(correlation):
    r_hat, size = compute_diagnostics(np.exp(3 * make_autoregression(correlation)))
    assert size.mean() == pytest.approx(8000 * (1 - correlation) / (1 + correlation), rel=0.12)
    assert r_hat.max() < 1.02


@pytest.mark.parametrize(("shift", "stretch"), [(0, 1), (1.5, 1), (0, 4)])
def test_diagnostics_agree_with_arviz(shift, stretch):
    import arviz

    traces = make_autoregression(0.5, (5, 4, 301)).round(1)
    traces[:, 0] = shift + stretch * traces[:, 0]
    r_hat, size = compute_diagnostics(traces)
    np.testing.assert_allclose(r_hat, [arviz.rhat(trace) for trace in traces], rtol=2e-3)
    np.testing.assert_allclose(size, [arviz.ess(trace) for trace in traces], rtol=0.1)


def test_arviz_reads_the_draws():
    import arviz

    posterior = ff.fit(ROWS).posterior()
    assert float(arviz.ess(posterior.draws).density.min()) == pytest.approx(posterior.ess, rel=0.25)
    assert float(arviz.rhat(posterior.draws).density.max()) == pytest.approx(posterior.r_hat, 0.02)
    assert posterior.ess > 400 and not posterior.message


def test_chains_that_never_move_have_no_effective_draws():
    assert [value.item() for value in compute_diagnostics(np.ones((1, 4, 50)))] == [np.inf, 0]


def test_too_few_draws_warn():
    with pytest.warns(ff.ConvergenceWarning, match=r"not mixed.*Raise draws to 1000") as caught:
        ff.fit(ROWS).posterior(8)
    assert caught[0].filename == __file__


def test_slow_chains_warn_and_leave_a_run_unconverged(monkeypatch, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    workflow = {"data": str(tmp_path / "rows.npy"), "draws": 400}
    mixed = ff.run(workflow, output=tmp_path / "mixed.zarr", progress=False).table().iloc[0]
    assert mixed.status == "done" and mixed.ess > 100 and mixed.r_hat < 1.05

    monkeypatch.setattr(hmc, "TRAJECTORY_ANGLE", 0.05)
    with pytest.warns(ff.ConvergenceWarning, match="Raise draws to 4000"):
        assert ff.fit(ROWS).posterior(400).r_hat > 1.2
    slow = ff.run(workflow, output=tmp_path / "slow.zarr", progress=False).table().iloc[0]
    assert slow.status == "unconverged" and "Raise draws" in slow.message and slow.ess < 40
