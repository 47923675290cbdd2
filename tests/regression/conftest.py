import numpy as np
import pandas as pd
import pytest

import fieldfit as ff
from fieldfit.regression.process import tuning


@pytest.fixture
def few_steps(monkeypatch):
    """Shorten the tuning, for tests that do not measure accuracy."""
    monkeypatch.setattr(tuning, "STEP_COUNT", 10)


@pytest.fixture(scope="session")
def make_table():
    """Return a factory of tables in which y ~ N(`location`, 0.5), and `c` has no effect."""

    def make(row_count, seed=0):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=list("abc"))
        table["town"] = rng.choice(["Bath", "Leeds", "York"], row_count)
        effect = table["town"].map({"Bath": -1, "Leeds": 0, "York": 1})
        table["location"] = 1.5 * table["a"] + np.sin(2 * table["b"]) + effect
        return table.assign(y=rng.normal(table["location"], 0.5))

    return make


@pytest.fixture(scope="session")
def density(make_table):
    return ff.fit(make_table(400), y="y", x=["a", "b", "c", "town"])
