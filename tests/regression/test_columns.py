"""The kinds of x and y that a regression takes, and the settings that it refuses."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fieldfit as ff
from fieldfit.tables import classify_columns

X = ["a", "b", "c"]


def test_unseen_level_gets_the_pooled_distribution():
    rng = np.random.default_rng(0)
    group = rng.choice(3, 240, p=[0.5, 0.25, 0.25])
    table = {"group": np.array(list("pqr"))[group], "y": rng.normal(5.0 * group)}
    density = ff.fit(table, y="y", x="group")
    np.testing.assert_allclose(density.mean(list("pqr")), [0, 5, 10], atol=0.4)
    expected = [(table["y"] <= y).mean() for y in (2.5, 7.5)]
    np.testing.assert_allclose(density.cdf({"group": "new", "y": [2.5, 7.5]}), expected, atol=0.05)


def test_missing_periodic_and_date_predictors_are_information():
    rng = np.random.default_rng(0)
    angle, days, a = rng.uniform(0, 360, 240), rng.integers(0, 100, 240), rng.normal(size=240)
    is_missing = rng.random(240) < 0.2
    y = np.sin(np.radians(angle)) + days / 50 + 3 * is_missing + rng.normal(0, 0.2, 240)
    dates = np.datetime64("2020-01-01") + days.astype("m8[D]")
    table = {"angle": angle, "date": dates, "a": np.where(is_missing, np.nan, a), "y": y}
    density = ff.fit(table, y="y", x=["angle", "date", "a"], periodic={"angle": (0, 360)})
    means = density.mean({"angle": [90, 450, 90], "date": "2020-02-20", "a": [0, 0, np.nan]})
    assert density.rows == 240 and means[0] == pytest.approx(means[1])
    np.testing.assert_allclose(means, [2, 2, 5], atol=0.25)


def test_categorical_y_is_near_the_true_probabilities(make_table):
    def add_classes(table):
        logits = np.column_stack([table["a"] * 2, 1 - table["b"] ** 2, table["c"] * 0])
        noise = np.random.default_rng(len(table)).gumbel(size=logits.shape)
        codes = (logits + noise).argmax(axis=1)
        truth = special.log_softmax(logits, axis=1)[np.arange(len(table)), codes]
        return table.assign(kind=np.array(["cat", "dog", "eel"])[codes]), truth

    density = ff.fit(add_classes(make_table(300))[0], y="kind", x=X)
    table, truth = add_classes(make_table(1000, 1))
    assert density.categories == ["cat", "dog", "eel"]
    assert density.logpdf(table).mean() > truth.mean() - 0.08
    np.testing.assert_allclose(density.pdf(table), density.probability(table))
    row = {"a": 0.5, "b": 0, "c": 0}
    probabilities = density.pdf(row | {"kind": [*density.categories, "fox"]})
    assert probabilities.sum() == pytest.approx(1) and probabilities[-1] == 0
    assert (density.sample(2000, row, 0) == "cat").mean() == pytest.approx(
        probabilities[0], abs=0.04
    )
    assert density.calibration(table).verdict == "no sign of a poor fit"
    lower, upper = density.posterior(100).band(row | {"kind": "cat"})
    assert 0.1 < lower[0] < probabilities[0] < upper[0] < 0.8
    with pytest.raises(ff.InputError, match="quantile needs a numeric y"):
        density.quantile(0.5, row)


def test_categorical_y_without_x_has_dirichlet_shares():
    density = ff.fit({"y": [True] * 30 + [False] * 9}, y="y")
    assert density.categories == [False, True]
    np.testing.assert_allclose(density.pdf([False, True]), [9.5 / 40, 30.5 / 40])
    assert density.mean() == pytest.approx(30.5 / 40)
    band = np.ravel(density.posterior(2000).band([True]))
    np.testing.assert_allclose(band, stats.beta(30.5, 9.5).interval(0.9), atol=0.015)


def test_counts_have_a_mass_function(make_table):
    table = make_table(300)
    table["y"] = np.random.default_rng(0).poisson(np.exp(0.7 * table["a"]))
    density, row, k = ff.fit(table, y="y", x=X), {"a": 1, "b": 0, "c": 0}, np.arange(-1, 200)
    masses = density.probability(row | {"y": k})
    np.testing.assert_allclose(masses, stats.poisson(np.exp(0.7)).pmf(k), atol=0.1)
    np.testing.assert_allclose(density.cdf(row | {"y": k + 0.5}), masses.cumsum(), atol=1e-9)
    assert density.mean(row)[0] == pytest.approx(masses @ k, abs=0.01)
    assert density.quantile(0.8, row)[0, 0] == k[np.searchsorted(masses.cumsum(), 0.8)]


def test_point_mass_depends_on_x(make_table, few_steps):
    table = make_table(300).assign(y=lambda t: np.maximum(t["a"] + t["y"] - t["location"], 0))
    density, rows = ff.fit(table, y="y", x=X), {"a": [-1, 0, 1], "b": 0, "c": 0}
    values, shares = density.atoms(rows)
    assert values.tolist() == [0]
    np.testing.assert_allclose(shares[:, 0], stats.norm.cdf([2, 0, -2]), atol=0.15)
    np.testing.assert_allclose(density.cdf(rows | {"y": 0}), shares[:, 0])
    assert density.quantile(0.5, rows)[0, 0] == 0 and (density.cdf(rows | {"y": -1e-9}) == 0).all()


def test_rounded_y_within_bounds(make_table, few_steps):
    table = make_table(200).assign(y=lambda t: (2 * special.expit(t["y"])).round(1))
    density = ff.fit(table, y="y", x=X, bounds={"y": (0, 2)}, atoms=[])
    row = {"a": 1.5, "b": 0, "c": 0}
    assert density.probability(row | {"y": np.arange(21) / 10}).sum() == pytest.approx(1)
    assert density.pdf(row | {"y": 2.01})[0] == 0 and density.sample(200, row, 0).max() <= 2


def test_weights_correct_a_biased_sample(make_table):
    table = make_table(300)  # weights e^(-2r) move a Gaussian residual r of variance 1/4 by -1/2
    table["y"] = table["a"] + table["y"] - table["location"]
    table["w"] = np.exp(-2 * (table["y"] - table["a"]))
    density = ff.fit(table, y="y", x=X, weights="w")
    assert (density.mean(table) - table["a"]).mean() == pytest.approx(-0.5, abs=0.12)
    assert density.effective_rows == pytest.approx(table["w"].sum() ** 2 / (table["w"] ** 2).sum())


def test_intervals_cover_rows_of_new_clusters():
    rng = np.random.default_rng(0)
    time = np.linspace(0, 60, 900)
    drift = np.convolve(rng.normal(size=919), np.hanning(20), "valid")
    table = pd.DataFrame({"a": time, "b": rng.random(900), "c": rng.random(900)})
    table["y"] = drift + rng.normal(0, 0.3, 900)
    is_fitted = time % 6 < 3
    calibration = ff.fit(table[is_fitted], y="y", x=X).calibration(table[~is_fitted])
    assert 0.8 < calibration.coverage(0.9) < 0.99


def test_y_that_ignores_x_scores_as_a_fit_without_x(make_table):
    training, table = (make_table(n, n).assign(y=lambda t: np.exp(t["c"])) for n in (200, 1000))
    with_x, without_x = (
        ff.fit(training, y="y", x=x).logpdf(table) for x in (["a", "b", "town"], [])
    )
    assert with_x.mean() > without_x.mean() - 0.03


def test_identifier_has_no_effect(make_table, few_steps, tmp_path):
    table = make_table(60).assign(id=[f"row {chr(200 + n)}" for n in range(60)])
    ff.save(ff.fit(table, y="y", x=["id", "a"]), tmp_path / "fit.zarr")
    density = ff.open(tmp_path / "fit.zarr").density()
    np.testing.assert_allclose(density.logpdf(table), density.logpdf(table.assign(id="new")))
    assert density.relevance["id"] == pytest.approx(0, abs=1e-9)


def test_outlier_in_a_small_table_leaves_the_rest_intact(make_table, few_steps):
    table, held_out = make_table(80), make_table(300, 1)
    clean = ff.fit(table, y="y", x=X).logpdf(held_out).mean()
    table.loc[0, "y"] = 1e12
    assert ff.fit(table, y="y", x=X).logpdf(held_out).mean() > clean - 0.5


@pytest.mark.parametrize("row_count", [100, 900])
def test_rows_with_equal_x_do_not_reveal_their_own_y(row_count, few_steps):
    rng = np.random.default_rng(1)
    group = rng.integers(2, size=row_count + 1000)
    table = pd.DataFrame({"group": group, "y": rng.normal(group)})
    density = ff.fit(table[:row_count], y="y", x="group", categorical="group")
    truth = stats.norm(group).logpdf(table["y"])
    assert density.logpdf(table[row_count:]).mean() > truth[row_count:].mean() - 0.07
    assert density.log_evidence / row_count < truth[:row_count].mean() + 0.05


def test_copies_and_row_order_do_not_change_the_fit(make_table, few_steps):
    table = make_table(60)
    expected = ff.fit(table, y="y", x=X).logpdf(table)
    repeated = pd.concat([table] * 3).sample(frac=1, random_state=0)
    np.testing.assert_allclose(ff.fit(repeated, y="y", x=X).logpdf(table), expected)
    counted = ff.fit(table.assign(n=2, w=900.0), y="y", x=X, counts="n", log_weights="w")
    np.testing.assert_allclose(counted.logpdf(table), expected)


def test_counts_of_a_contingency_table_are_observations():
    table = {"deck": list("aabb"), "fate": ["lived", "died"] * 2, "n": [80, 20, 30, 70]}
    density = ff.fit(table, y="fate", x="deck", counts="n")
    np.testing.assert_allclose(
        density.pdf({"deck": ["a", "b"], "fate": "lived"}), [0.8, 0.3], atol=0.05
    )


def test_gpu_fit_matches_cpu_fit(make_table, few_steps, gpu):
    table = make_table(80)
    on_cpu, on_gpu = (ff.fit(table, y="y", x=[*X, "town"], device=d) for d in ("cpu", "gpu"))
    assert on_gpu.device == "gpu"
    np.testing.assert_allclose(on_gpu.logpdf(table), on_cpu.logpdf(table), atol=0.02)


def test_column_kinds_are_detected():
    table = {
        "word": ["a", "b", "7"] * 10,
        "flag": ["TRUE", "false", ""] * 10,
        "token": ["MM"] * 27 + ["1", "2", "3"],
        "price": [f"${n}" for n in range(30)],
        "code": pd.Categorical([1, 2, 3] * 10),
        "time": ["2020-01-01"] * 30,
    }
    kinds = classify_columns(table, [*table, "time.season"])
    assert list(kinds.values()) == [
        "text",
        "boolean",
        "values",
        "values",
        "declared",
        "values",
        "text",
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid": 16}, "grid=16 cannot be combined with more than two x"),
        ({"x": "town", "prior": {"length": 0.3}}, "prior=.* with the categorical 'town'"),
        ({"y": ["y", "location"]}, "Two y"),
        ({"periodic": {"y": (0, 1)}}, r"periodic\['y'\]"),
        ({"correlation_time": 5}, "correlation_time=5"),
        ({"categorical": "a", "bounds": {"a": (0, 1)}}, "bounds does not apply"),
        ({"categorical": "aa"}, "categorical names 'aa'"),
        ({"categorical": "y"}, "150 categories"),
        ({"bounds": {"a": (0, None)}}, r"bounds\['a'\].* excludes"),
        ({"weights": "location"}, "negative weights"),
        ({"derive": {"lw": "1e4 * a"}, "log_weights": "lw"}, "needs [46]"),
        ({"where": "a > 2.1"}, "needs 6"),
        ({"x": [f"x{n}" for n in range(65)]}, "at most 64"),
    ],
)
def test_invalid_use_is_refused_by_name(make_table, settings, message):
    with pytest.raises(ff.InputError, match=message):
        ff.fit(make_table(150), **{"y": "y", "x": X} | settings)
