"""Helpers for the tests of sweeps: small data, workflows, and drivers in processes of their own."""

import json
import subprocess
import sys
import time
import warnings

import numpy as np
import pandas as pd
import xarray as xr
import zarr  # noqa: F401  (it imports CuPy, whose warnings are not a store's)

from fieldfit.store.reader import Store
from fieldfit.sweep.cluster.config import load_cluster
from fieldfit.sweep.run import execute_workflow
from fieldfit.sweep.workflow import load_workflow

SETTINGS = {
    "x": "a",
    "y": "b",
    "bounds": {"a": [0, 1], "b": [-6, 6]},
    "grid": {"a": 7, "b": 12},
    "frame": "box",
    "boundary": "reflect",
    "resolution": 0,
    "prior": {"length": 0.3, "amplitude": 2, "smoothness": 1.5},
}
# Has no `if __name__ == "__main__"`, as most users' scripts have not.
SCRIPT = """
import json, sys
import fieldfit as ff
import fieldfit.sweep.progress
fieldfit.sweep.progress.MIN_LINE_SECONDS = 0
print("started", flush=True)
ff.run(sys.argv[1], cluster=json.loads(sys.argv[2]))
"""


def write_table(path, seed=0, row_count=120, **columns):
    """Write a CSV file whose `b` depends on `a`, and return its table."""
    rng = np.random.default_rng(seed)
    a = rng.uniform(size=row_count)
    table = pd.DataFrame({"a": a, "b": 2 * a - 1 + rng.normal(size=row_count), **columns}).round(6)
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, index=False)
    return table


def write_workflow(directory, **keys):
    path = directory / "workflow.yaml"
    path.write_text(json.dumps({"data": "*.csv", "output": "out.zarr", **SETTINGS, **keys}))
    return path


def run_sweep(directory, cluster=None, client=None, overwrite=False, update=False, **keys):
    """Run a workflow on the files of a directory, and return its outcome and its store."""
    workflow = load_workflow(write_workflow(directory, **keys))
    outcome = execute_workflow(
        workflow, load_cluster(cluster), client, overwrite=overwrite, update=update, progress=False
    )
    return outcome, Store(outcome.path)


def start_driver(workflow, cluster, **options):
    """Start `ff.run` in a process group of its own. Its standard error goes to `log`."""
    script = workflow.with_name("script.py")
    script.write_text(SCRIPT)
    with workflow.with_name("log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, script, workflow, json.dumps(cluster)],
            cwd=workflow.parent,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
            **options,
        )


def count_done_runs(store):
    return Store(store).count_statuses()["done"] if store.exists() else 0


def wait_until(condition, driver=None, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert driver is None or driver.poll() is None, "the driver exited early"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def open_with_xarray(store, lazy=False):
    """Open a store as someone without fieldfit would, allowing no warning."""
    with warnings.catch_warnings(action="error"):
        opened = xr.open_zarr(store, chunks=None)
        return opened if lazy else opened.load()


def assert_same_results(store, expected_store):
    """A fit depends on the others in its batch, though only within the solver's tolerance."""
    actual, expected = (
        open_with_xarray(path).drop_vars(["seconds", "steps"]) for path in (store, expected_store)
    )
    np.testing.assert_allclose(actual.log_evidence, expected.log_evidence, atol=0.2)
    np.testing.assert_allclose(actual.energy, expected.energy, atol=2e-4, rtol=0)
    remaining = (stored.drop_vars("log_evidence") for stored in (actual, expected))
    xr.testing.assert_allclose(*remaining, rtol=1e-3, atol=1e-3)
