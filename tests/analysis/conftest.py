import json
import warnings

import matplotlib
import numpy as np
import pandas as pd
import pytest

import fieldfit as ff
from fieldfit.cli import main

matplotlib.use("agg")

SETTINGS = {
    "x": "a",
    "y": "b",
    "bounds": {"a": [0, 1], "b": [-8, 8]},
    "grid": {"a": 8, "b": 24},
    "frame": "box",
    "resolution": 0,
    "prior": {"smoothness": 2.5, "length": 0.3, "amplitude": 3},
}


def make_rows(shift=0.0, size=150, seed=0):
    rng = np.random.default_rng(seed)
    a = rng.uniform(size=size)
    return pd.DataFrame({"a": a, "b": shift + 2 * a + rng.normal(size=size)}).round(6)


def run_workflow(directory, table, **keys):
    table.to_csv(directory / "rows.csv", index=False)
    workflow = SETTINGS | {"data": "rows.csv", "output": "out.zarr"} | keys
    (directory / "workflow.yaml").write_text(json.dumps(workflow))
    with warnings.catch_warnings(action="ignore"):
        return ff.run(directory / "workflow.yaml", progress=False)


@pytest.fixture(scope="session")
def settings():
    return SETTINGS


@pytest.fixture(scope="session")
def table():
    """Two groups that are out of order, and one that fails because it has a row out of bounds."""
    shifts = {"west": -2, "east": 1, "broken": 50}
    parts = [make_rows(s, seed=n).assign(site=site) for n, (site, s) in enumerate(shifts.items())]
    return pd.concat(parts, ignore_index=True).assign(fold=lambda t: t.index % 4)


@pytest.fixture(scope="session")
def results(tmp_path_factory, table):
    sweep = {"prior.length": [20, 0.01, 0.3], "prior.amplitude": [3, 0.05, 60]}
    return run_workflow(
        tmp_path_factory.mktemp("sweep"), table, group_by="site", sweep=sweep, folds="fold"
    )


@pytest.fixture(scope="session")
def hostile_names(tmp_path_factory):
    """A store whose names contain markup, spreadsheet formulas and terminal escape codes."""
    x, y = "$x_1$ <i>", "=Ωжλ $\\bad{$"
    groups = ["<script>document.title='run'</script>", "=1+1", "$\\frac$ [red]\x1b[2J", "東京"]
    table = pd.concat([make_rows(size=40).assign(site=group) for group in groups])
    keys = {"x": x, "y": y, "bounds": None, "grid": 8, "sweep": {"prior.length": [0.3, 0.6]}}
    table = table.rename(columns={"a": x, "b": y})
    return run_workflow(tmp_path_factory.mktemp("odd"), table, group_by="site", **keys), table


@pytest.fixture
def sweep(tmp_path):
    """Run a workflow on one small dataset."""
    return lambda table=None, **keys: run_workflow(
        tmp_path, make_rows() if table is None else table, **keys
    )


@pytest.fixture
def command(capsysbinary):
    """Run the command line in this process, and return its status, output and errors."""

    def run_command(*arguments):
        capsysbinary.readouterr()
        with pytest.raises(SystemExit) as exit_info, warnings.catch_warnings(action="default"):
            main(list(map(str, arguments)))
        return exit_info.value.code, *(text.decode() for text in capsysbinary.readouterr())

    return run_command


@pytest.fixture(autouse=True)
def close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")
