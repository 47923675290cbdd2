"""Estimators at their defaults. Each takes training and test rows, with the x columns first.

It returns the log density of each test row, or None if it does not apply.
"""

import numpy as np
from KDEpy import FFTKDE
from scipy import special, stats
from sklearn.mixture import GaussianMixture
from statsmodels.nonparametric.kernel_density import KDEMultivariate

import fieldfit as ff

MAX_PAIR_COUNT = 2e7
"""Kernel estimates visit every pair of a training and a test row, which this limits."""


def predict_fieldfit(train, test, x_count, periodic):
    names = [str(column) for column in range(train.shape[1])]
    density = ff.fit(
        dict(zip(names, train.T, strict=True)),
        x=names[:x_count],
        y=names[x_count:],
        periodic={names[column]: ends for column, ends in periodic.items()},
        device="cpu",
    )
    return density.logpdf(test)


def predict_scipy_kde(train, test, x_count):
    if len(train) * len(test) > MAX_PAIR_COUNT:
        return None
    joint = stats.gaussian_kde(train.T)
    if not x_count:
        return joint.logpdf(test.T)
    return joint.logpdf(test.T) - joint.marginal(range(x_count)).logpdf(test.T[:x_count])


def predict_statsmodels(train, test, x_count):
    if len(train) * len(test) > MAX_PAIR_COUNT:
        return None
    joint = KDEMultivariate(train, "c" * train.shape[1], "normal_reference")
    if not x_count:
        return np.log(joint.pdf(test))
    marginal = KDEMultivariate(train[:, :x_count], "c" * x_count, joint.bw[:x_count])
    return np.log(joint.pdf(test) / marginal.pdf(test[:, :x_count]))


def predict_kdepy_isj(train, test, x_count):
    if train.shape[1] > 1:
        return None
    grid, values = FFTKDE(bw="ISJ").fit(train).evaluate(8192)
    return np.log(np.interp(test[:, 0], grid, values, 0, 0))


def predict_gaussian_mixture(train, test, x_count):
    """Up to ten components, chosen by the BIC."""
    centre, scale = train.mean(axis=0), train.std(axis=0)
    train, test = (train - centre) / scale, (test - centre) / scale
    fits = (GaussianMixture(count, random_state=0).fit(train) for count in range(1, 11))
    best = min(fits, key=lambda fit: fit.bic(train))
    log_densities, x = best.score_samples(test) - np.log(scale[x_count:]).sum(), slice(x_count)
    if not x_count:
        return log_densities
    parts = [
        stats.multivariate_normal(mean[x], covariance[x, x]).logpdf(test[:, x])
        for mean, covariance in zip(best.means_, best.covariances_, strict=True)
    ]
    return log_densities - special.logsumexp(parts, axis=0, b=best.weights_[:, None])


def wrap_periodic(predict):
    """Extend `predict` to a periodic y, by adding its density one period to either side."""

    def predict_wrapped(train, test, x_count, periodic):
        offsets = [np.zeros(test.shape[1])]
        for column, (start, end) in periodic.items():
            if column >= x_count:
                shift = (end - start) * np.eye(test.shape[1])[column]
                offsets = [offset + side * shift for offset in offsets for side in (-1, 0, 1)]
        log_densities = predict(
            train, np.concatenate([test + offset for offset in offsets]), x_count
        )
        return (
            None
            if log_densities is None
            else special.logsumexp(log_densities.reshape(len(offsets), -1), axis=0)
        )

    return predict_wrapped


PEERS = predict_scipy_kde, predict_statsmodels, predict_kdepy_isj, predict_gaussian_mixture
ESTIMATORS = {"fieldfit": predict_fieldfit} | {
    predict.__name__.removeprefix("predict_"): wrap_periodic(predict) for predict in PEERS
}
