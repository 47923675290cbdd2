"""Write format_2.tar.xz: stores of format 2, and the answers that they gave when written.

Never regenerate the archive once the format is released. It holds `rows.parquet`, and for each case
`CASE.zarr` and `CASE.npz`.
"""

import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fieldfit as ff

ROW_COUNT = 240
CONDITIONAL = {"x": "a", "y": "v", "grid": 12}
WORKFLOWS = {
    "sweep": CONDITIONAL
    | {"group_by": "site", "sweep": {"prior.length": [0.2, 0.6]}, "folds": 2, "draws": 400},
    "tails": {"y": "v", "grid": 32},
    "location_scale": CONDITIONAL | {"frame": "adaptive"},
    "two_y": {"y": ["a", "v"], "grid": 10},
    "atoms": CONDITIONAL | {"y": "rain"},
    "discrete": {"x": "a", "y": "count"},
    "log_weights": {"y": "v", "log_weights": "b", "grid": 32},
    "censored_with_error": {"y": "v", "censored": "is_limit", "error": {"v": 0.3}, "grid": 32},
    "derived": {"y": "root", "derive": {"root": "sqrt(rain)"}, "where": "rain > 0", "grid": 32},
    "many_predictors": {"x": ["a", "count", "site"], "y": "v"},
    "categorical_y": {"x": "v", "y": "site"},
}


def create_table():
    rng = np.random.default_rng(0)
    a, v = rng.random(ROW_COUNT), rng.standard_t(5, ROW_COUNT)
    columns = {
        "a": a,
        "b": -2 * v,
        "v": v + 2 * a,
        "rain": rng.gamma(2, size=ROW_COUNT) * (rng.random(ROW_COUNT) < 0.3 + 0.5 * a),
        "count": rng.poisson(3 * a),
        "is_limit": rng.random(ROW_COUNT) < 0.2,
        "site": rng.choice(["north", "south"], ROW_COUNT),
    }
    return pd.DataFrame(columns)


def compute_answers(store, table):
    """Return the scores and tables, and every run's density at the rows."""
    results = ff.open(store)
    answers = {
        name: variable.values
        for name, variable in results.dataset.data_vars.items()
        if variable.dtype.kind == "f"
    }
    return answers | {"pdf": results.pdf(table).values}


if __name__ == "__main__":
    from write_format_1_fixtures import reset_owner

    with tempfile.TemporaryDirectory() as directory:
        root, table = Path(directory), create_table()
        table.to_parquet(root / "rows.parquet")
        for name, workflow in WORKFLOWS.items():
            ff.run(workflow | {"data": table}, output=root / f"{name}.zarr", progress=False)
            np.savez(root / name, **compute_answers(root / f"{name}.zarr", table))
        with tarfile.open(Path(__file__).with_name("format_2.tar.xz"), "w:xz") as archive:
            for path in sorted(root.iterdir()):
                archive.add(path, path.name, filter=reset_owner)
