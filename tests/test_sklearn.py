import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fieldfit as ff

pytest.importorskip("sklearn")
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 100, (600, 1))
Y = RNG.normal(X[:, 0] / 20, 0.5)


def test_a_pipeline_cross_validates_near_the_truth():
    pipeline = make_pipeline(StandardScaler(), ff.DensityEstimator(grid=24))
    truth = stats.norm(X[:, 0] / 20, 0.5).logpdf(Y).mean()
    assert cross_val_score(pipeline, X, Y, cv=3).mean() == pytest.approx(truth, abs=0.06)
    np.testing.assert_allclose(pipeline.fit(X, Y).predict([[20], [80]]), [1, 4], atol=0.15)


def test_a_grid_search_finds_the_better_prior():
    priors = [ff.Matern(0.002, 5, 1), ff.Matern(0.5, 2, 2)]
    search = GridSearchCV(ff.DensityEstimator(grid=256), {"prior": priors}, cv=2).fit(Y[:, None])
    assert search.best_params_ == {"prior": priors[1]}
    assert search.best_estimator_.sample(7, random_state=0).shape == (7, 1)


def test_estimator_matches_fit_with_column_names_and_weights():
    frame, weights = pd.DataFrame({"level": Y}), 1 + X[:, 0]
    estimator = clone(ff.DensityEstimator(bounds={"level": (-5, 10)}))
    estimator = pickle.loads(pickle.dumps(estimator.fit(frame, sample_weight=weights)))
    direct = ff.fit(frame.assign(w=weights), y="level", weights="w", bounds={"level": (-5, 10)})
    np.testing.assert_allclose(estimator.score_samples(frame), direct.logpdf(frame))


def test_column_vector_of_weights_pairs_with_rows():
    weights = 1 + X[:, 0]
    flat, column = (
        ff.DensityEstimator(grid=8).fit(X, Y, sample_weight=w) for w in (weights, weights[:, None])
    )
    assert column.density_.rows == len(X)
    assert column.score(X, Y, weights[:, None]) == flat.score(X, Y, weights)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        flat.score(X, Y[:1])


def test_estimator_passes_the_common_checks(monkeypatch):
    monkeypatch.setattr("fieldfit.regression.process.tuning.STEP_COUNT", 3)
    results = check_estimator(ff.DensityEstimator(), on_skip=None, on_fail=None)
    assert [each["check_name"] for each in results if each["status"] == "failed"] == []


def test_estimator_classifies_a_frame_with_labels(monkeypatch):
    monkeypatch.setattr("fieldfit.regression.process.tuning.STEP_COUNT", 10)
    frame = pd.DataFrame({"size": X[:150, 0], "side": np.where(np.arange(150) % 2, "n", "s")})
    labels = np.where((frame["size"] > 50) & (frame["side"] == "n"), "yes", "no")
    estimator = ff.DensityEstimator().fit(frame, labels)
    assert (estimator.predict(frame) == labels).mean() > 0.95
    np.testing.assert_allclose(estimator.predict_proba(frame).sum(axis=1), 1)


def test_invalid_use_raises():
    with pytest.raises(NotFittedError):
        ff.DensityEstimator().score(X)
    with pytest.raises(ff.InputError, match="3 columns"):
        ff.DensityEstimator().fit(np.c_[X, X, X])
    with pytest.raises(ff.InputError, match="Pass y"):
        ff.DensityEstimator(grid=8).fit(X, Y).score_samples(X)
