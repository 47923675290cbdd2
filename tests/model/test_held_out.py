"""Held-out scores of many fits at once, against the public `logpdf` of each."""

from dataclasses import replace

import numpy as np
import pytest

import fieldfit as ff
from fieldfit.api.density import Density
from fieldfit.distributions import batch
from fieldfit.fitting import held_out
from fieldfit.fitting.held_out import score_held_out


def make_table(row_count, rng):
    x = rng.uniform(0, 1, row_count)
    return {"x": x, "y": rng.normal(x + 0.2, 0.4).clip(0), "w": rng.uniform(0.5, 2, row_count)}


@pytest.fixture(scope="module")
def fits():
    """Fits with and without x, atoms and weights, in both frames. Pairs of them share a frame."""
    rng, prior = np.random.default_rng(0), ff.Matern(0.4, 4, 2.5)
    results = [
        ff.fit(make_table(300, rng), y="y", grid=12, prior=prior, **settings).result
        for settings in (
            {"frame": "adaptive", "weights": "w"},
            {"frame": "box", "bounds": {"y": (0, 5)}},
            {"frame": "adaptive", "x": "x"},
        )
    ]
    for fit in results[:]:
        values, *shares = fit.distribution.parameters
        mirrored = fit.distribution.replace_parameters(values[..., ::-1], *shares)
        results += [replace(fit, distribution=each) for each in (mirrored, mirrored.continuous)]
    return results


@pytest.mark.parametrize("batch_size", [40, 2**16])
def test_scores_are_weighted_sums_of_logpdf(fits, batch_size, device, monkeypatch):
    for module in (batch, held_out):
        monkeypatch.setattr(module, "get_batch_size", lambda device: batch_size)
    rng = np.random.default_rng(1)
    tables = [make_table(row_count, rng) for row_count in (0, 3, 50, 20, 130)]
    tables[1]["y"][-1] = -1  # outside the bounds of one fit, and repeated as padding
    tables[2]["y"][::7] = np.nan
    sources = [lambda table=table: [table] for table in tables]
    cases = [(fit, index) for fit in fits for index in range(len(tables))]
    cases = [cases[index] for index in rng.permutation(len(cases))]
    sums, weights = score_held_out([(fit, sources[index]) for fit, index in cases], device)
    assert np.isneginf(sums).any()
    for (fit, index), actual in zip(cases, zip(sums, weights, strict=True), strict=True):
        table = tables[index]
        is_usable = ~np.isnan(table["y"])
        row_weights = (table["w"] if fit.settings.weights else np.ones(len(is_usable)))[is_usable]
        expected = row_weights @ Density(fit).logpdf(table)[is_usable], row_weights.sum()
        np.testing.assert_allclose(actual, expected, rtol=1e-10)


def test_shared_source_is_read_once(fits):
    table, calls = make_table(30, np.random.default_rng(2)), []

    def read_chunks():
        calls.append(1)
        return [table]

    sums, _ = score_held_out([(fits[1], read_chunks)] * 5)
    np.testing.assert_allclose(sums, Density(fits[1]).logpdf(table).sum())
    assert len(calls) == 1
