"""The comparison of two fits that should differ by no more than the solver's tolerance."""

import numpy as np
import pytest

import fieldfit as ff


def assert_same_fit(actual, expected, table):
    """Compare two `FitResult` records, and their log densities at the rows of `table`."""
    actual, expected = ff.Density(actual), ff.Density(expected)
    assert actual.hyperparameters == {
        name: value if isinstance(value, str) else pytest.approx(value, rel=1e-4)
        for name, value in expected.hyperparameters.items()
    }
    assert actual.energy == pytest.approx(expected.energy, abs=1e-3)
    assert actual.log_evidence == pytest.approx(expected.log_evidence, abs=0.2)
    np.testing.assert_allclose(actual.logpdf(table), expected.logpdf(table), atol=0.01)
