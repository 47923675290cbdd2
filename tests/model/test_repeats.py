"""Copies of exact values are discounted, and ties in histograms and rounded data are not."""

import numpy as np
import pytest
from scipy import signal, stats

import fieldfit as ff
from fieldfit.config.settings import parse_settings
from fieldfit.observations import prepare_batch, validate_sources

GRID = np.linspace(-3, 3, 1201)


def count_modes(density):
    return len(signal.find_peaks(density.pdf(GRID), prominence=0.01)[0])


def run_metropolis(rng, step_count):
    chain = np.zeros(step_count)
    for index in range(1, step_count):
        state, proposal = chain[index - 1], chain[index - 1] + rng.normal(0, 5)
        is_accepted = np.log(rng.random()) < (state**2 - proposal**2) / 2
        chain[index] = proposal if is_accepted else state
    return chain


def estimate_multiplicities(tables, device="cpu", **values):
    settings = parse_settings({"y": "y", "counts": "n", "correlation_time": 1} | values)
    result = np.empty(len(tables))
    for batch in validate_sources([lambda t=t: [t] for t in tables], settings, device)[0]:
        result[batch.indices] = prepare_batch(batch, settings).multiplicities
    return result


@pytest.mark.parametrize("digit_count", [6, 16])
def test_metropolis_chain_has_one_mode(digit_count):
    chain = run_metropolis(np.random.default_rng(digit_count), 4000).round(digit_count)
    states, counts = np.unique(chain, return_counts=True)
    for density in (ff.fit(chain), ff.fit({"y": states, "n": counts}, y="y", counts="n")):
        assert count_modes(density) == 1
        assert np.trapezoid(abs(density.pdf(GRID) - stats.norm.pdf(GRID)), GRID) < 0.15
        assert density.effective_rows < 1.001 * counts.sum() ** 2 / (counts**2).sum()


@pytest.mark.parametrize("columns", [{"y": "b"}, {"x": "a", "y": "b"}, {"y": ["a", "b"]}])
def test_copies_give_the_fit_of_the_distinct_rows(columns):
    rng = np.random.default_rng(0)
    a = rng.normal(size=200)
    table = {"a": a, "b": rng.normal(np.sin(2 * a), 0.5)}
    order = rng.permutation(np.arange(200).repeat(5))
    copied = ff.fit({name: values[order] for name, values in table.items()}, **columns)
    assert (copied.rows, copied.effective_rows) == (1000, pytest.approx(200))
    np.testing.assert_allclose(copied.pdf(table), ff.fit(table, **columns).pdf(table), rtol=1e-3)
    assert copied.chosen["resolution"] == {}  # since 0 would count every copy


def test_point_mass_keeps_its_share_among_copies():
    rng = np.random.default_rng(1)
    density = ff.fit(rng.permutation(np.append(np.zeros(300), rng.gamma(3, size=200)).repeat(4)))
    assert density.cdf([0])[0] == pytest.approx(0.6, abs=1e-3)
    assert density.effective_rows == pytest.approx(500)


def test_only_copies_are_discounted(device):
    rng = np.random.default_rng(2)
    lognormal, normal = rng.lognormal(size=20_000), rng.normal(size=(2, 20_000))

    def tally(values):
        distinct, counts = np.unique(values, return_counts=True)
        return {"y": distinct, "n": counts.astype(float)}

    def tally_bins(edges):
        return tally(((edges[1:] + edges[:-1]) / 2)[np.searchsorted(edges[1:-1], lognormal)])

    observations = [
        tally_bins(np.linspace(0, 60, 400)),
        tally_bins(np.geomspace(0.01, 100, 300)),
        tally_bins(np.array([0, 0.1, 0.5, 0.6, 2, 2.5, 7, 100])),
        tally(normal[0].round(1) - normal[1].round(1)),  # a grid with floating-point noise
        tally(np.append(normal[0].round(1), (normal[1] * 1.8).round(1) / 1.8)),  # two units
        tally(normal[0, :1500].round(3)),
        tally(np.append((5 * normal[0]).round(), 5 * normal[1, :300])),
        tally([float(f"{value:.2g}") for value in lognormal]),
    ]
    copies = [tally(rng.choice(normal[0, :size], 3 * size)) for size in (60, 400, 3000)]
    expected = [1] * len(observations) + [(t["n"] ** 2).sum() / t["n"].sum() for t in copies]
    np.testing.assert_allclose(estimate_multiplicities(observations + copies, device), expected)
    assert estimate_multiplicities(copies, device, resolution=0).tolist() == [1, 1, 1]


def test_correlation_time_and_copies_do_not_multiply():
    table = {"y": np.random.default_rng(3).normal(size=300), "n": np.full(300, 6.0)}
    assert estimate_multiplicities([table], correlation_time=2) == pytest.approx([3])
    assert estimate_multiplicities([table], correlation_time=10) == [1]


def test_copies_are_found_beyond_a_complete_sketch():
    rng = np.random.default_rng(4)
    values = rng.permutation(rng.normal(size=140_000).repeat(3))
    table = {"y": values, "n": np.ones(len(values))}
    assert estimate_multiplicities([table]) == pytest.approx([3], rel=0.01)
