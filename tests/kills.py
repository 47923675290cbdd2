"""Kill a sweep at random moments, and check that it ends as an uninterrupted one does.

python tests/kills.py [KILLS]
"""

import os
import re
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from fieldfit.store.reader import Store
from sweeping import (
    assert_same_results,
    count_done_runs,
    open_with_xarray,
    run_sweep,
    start_driver,
    wait_until,
    write_table,
    write_workflow,
)

CLUSTER = {"workers": 2, "device": "cpu"}
TARGETS = ("workers", "both", "driver")


def list_workers(driver):
    workers = []
    with suppress(psutil.Error):
        for child in psutil.Process(driver.pid).children():
            with suppress(psutil.Error):
                if "spawn_main" in " ".join(child.cmdline()):
                    workers.append(child)
    return workers


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_processes(driver, target):
    workers = list_workers(driver)
    if target == "both":
        os.killpg(driver.pid, signal.SIGKILL)
    elif target == "driver":
        driver.kill()
    else:
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
    if target != "workers":
        driver.communicate()
    wait_until(lambda: all(map(has_exited, workers)))  # none outlives its driver


def check_kills(directory, kill_count, runs_per_kill, report=lambda text: None):
    """Send most kills while runs are executing, and every fourth during start-up."""
    rng, store = np.random.default_rng(0), directory / "out.zarr"
    for seed in range(4):
        write_table(directory / f"{seed}.csv", seed)
    lengths = {"log": [0.1, 1, (kill_count + 1) * runs_per_kill // 40]}
    keys = {"sweep": {"prior.length": lengths, "prior.amplitude": {"log": [1, 5, 10]}}, "folds": 3}
    workflow, driver, seconds = write_workflow(directory, **keys), None, np.nan
    try:
        for number in range(kill_count):
            target, done = TARGETS[number % 3], count_done_runs(store)
            if driver is None or driver.poll() is not None:
                driver = start_driver(workflow, CLUSTER)
            if number % 4 == 3:
                time.sleep(rng.uniform(0, 5))
            else:
                wait_until(lambda done=done: count_done_runs(store) > done, driver)
                time.sleep(rng.uniform(0, 0.4))
            assert driver.poll() is None, "the sweep is too short for so many kills"
            kill_processes(driver, target)
            reported = re.findall(r"([\d,]+) of [\d,]+ done", (directory / "log").read_text())
            is_done = Store(store).read_scalar("status") == "done"  # first: a driver may be writing
            stored = open_with_xarray(store, lazy=True)
            assert is_done.sum() >= int((reported or ["0"])[-1].replace(",", ""))
            for newest in np.argwhere(is_done & np.isnan(seconds))[-20:]:
                assert np.isfinite(stored.density[tuple(newest)]).all()
            assert np.isfinite(stored.cv_log_likelihood.values[is_done]).all()
            assert_not_repeated(stored.seconds.values, seconds)
            seconds = np.where(is_done, stored.seconds, np.nan)
            report(f"kill {number + 1} ({target}): {is_done.sum()} of {is_done.size} done")
    finally:
        if driver and driver.poll() is None:
            kill_processes(driver, "both")
    assert run_sweep(directory, **keys)[0].exit_status == 0
    assert_not_repeated(open_with_xarray(store, lazy=True).seconds.values, seconds)
    run_sweep(directory, **keys, output="uninterrupted.zarr")
    assert_same_results(store, directory / "uninterrupted.zarr")
    assert not list(store.rglob("*.partial"))


def assert_not_repeated(seconds, earlier):
    """A run that is repeated has a different `seconds`."""
    assert ((seconds == earlier) | np.isnan(earlier)).all()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        check_kills(
            Path(directory), int((sys.argv[1:] or [50])[0]), 1000, lambda t: print(t, flush=True)
        )
    print("The store equals an uninterrupted one, and no run that was done was repeated.")
