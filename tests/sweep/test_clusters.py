"""Sweeps on real Dask workers."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from distributed import Client, LocalCluster

import kills
from fieldfit import resources
from fieldfit.store.run_arrays import RunArrays
from fieldfit.sweep import sources
from fieldfit.sweep.cluster import config, executor, launch
from fieldfit.sweep.interrupts import FileNotVisibleError, SweepAbortedError
from sweeping import (
    count_done_runs,
    open_with_xarray,
    run_sweep,
    start_driver,
    wait_until,
    write_table,
    write_workflow,
)

SWEEP = {"seed": [0, 1, 2, 3]}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
CRASH = """
import os
from fieldfit.sweep import tasks
def fit_or_exit(jobs, *args, fit_jobs=tasks.fit_jobs, **kwargs):
    if any(settings.seed == 2 for _, settings in jobs):
        os._exit(1)
    return fit_jobs(jobs, *args, **kwargs)
tasks.fit_jobs = fit_or_exit
"""


@pytest.fixture(autouse=True)
def table(tmp_path):
    write_table(tmp_path / "d.csv")


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 1, "threads_per_worker": 1, "processes": False, "protocol": "tcp"}
    with LocalCluster(**options, **LOOPBACK) as own, Client(own, set_as_default=False) as client:
        yield client


def test_any_workers_give_the_same_store(tmp_path, client):
    expected = open_with_xarray(run_sweep(tmp_path, sweep=SWEEP, folds=2)[0].path)
    running = {"kind": "scheduler", "options": {"address": client.scheduler.address}}
    for name, arguments in {"own": {"client": client}, "running": {"cluster": running}}.items():
        executed_count = client.cluster.workers[0].state.executed_count
        outcome, _ = run_sweep(tmp_path, sweep=SWEEP, folds=2, output=name, **arguments)
        assert client.cluster.workers[0].state.executed_count > executed_count
        assert (
            open_with_xarray(outcome.path)
            .drop_vars("seconds")
            .equals(expected.drop_vars("seconds"))
        )
    assert client.submit(abs, -1).result() == 1


def test_a_worker_that_cannot_see_the_store_stops_the_sweep(tmp_path, client, monkeypatch):
    monkeypatch.setattr(RunArrays, "is_reachable", lambda self: False)
    with pytest.raises(SweepAbortedError, match="cannot see the store"):
        run_sweep(tmp_path, client=client)


def test_a_worker_that_cannot_see_the_data_stops_the_sweep(tmp_path, client, monkeypatch):
    def raise_not_visible(file, *_):
        raise FileNotVisibleError("node7", file)

    monkeypatch.setattr(sources, "iter_encoded_chunks", raise_not_visible)
    with pytest.raises(SweepAbortedError, match=r"node7 cannot see .*d\.csv"):
        run_sweep(tmp_path, client=client)


def test_run_that_crashes_its_worker_is_the_only_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "MAX_WORKER_CRASHES", 2)
    cluster = {"workers": 1, "device": "cpu", "options": {"preload": [CRASH]}}
    _, store = run_sweep(tmp_path, cluster=cluster, sweep=SWEEP)
    assert store.read_scalar("status").tolist() == [["done", "done", "failed", "done"]]
    assert "worker process exited" in store.read_scalar("message")[0, 2]


def test_workers_are_spread_over_the_gpus(tmp_path, monkeypatch):
    for module in (config, launch):
        monkeypatch.setattr(module, "list_gpus", lambda: ["3", "5"])
    monkeypatch.setattr(config, "get_shareable_gpu_bytes", lambda: 2**36)
    cluster = config.ClusterConfig(workers=3, options={"preload": []})
    with launch.launch_cluster(cluster, "gpu", tmp_path, 1, print) as (client, _):
        client.wait_for_workers(3, timeout=120)
        gpus = client.run(os.getenv, "CUDA_VISIBLE_DEVICES")
        process_counts = client.run(os.getenv, "FIELDFIT_PROCESSES_PER_GPU")
    actual = sorted((gpus[worker], process_counts[worker]) for worker in gpus)
    assert actual == [("3", "2"), ("3", "2"), ("5", "1")]


@pytest.mark.parametrize(("gibibytes", "expected"), [(0, 2), (12, 2), (24, 6), (80, 8)])
def test_gpu_is_shared_as_its_mode_and_memory_allow(monkeypatch, gibibytes, expected):
    monkeypatch.setattr("dask.system.CPU_COUNT", 64)
    monkeypatch.setattr(config, "list_gpus", lambda: ["0", "1"])
    monkeypatch.setattr(config, "get_shareable_gpu_bytes", lambda: gibibytes * 2**30)
    assert config.ClusterConfig().count_local_workers("gpu", 1) == expected


def test_only_loopback_listens_and_ctrl_c_ends_all_processes(tmp_path):
    workflow = write_workflow(tmp_path, sweep={"prior.length": {"log": [0.1, 1, 5000]}}, folds=9)
    driver = start_driver(workflow, kills.CLUSTER)
    try:
        wait_until(lambda: "2 workers" in (tmp_path / "log").read_text(), driver)
        wait_until(lambda: count_done_runs(tmp_path / "out.zarr"), driver)
        processes = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(True)]
        sockets = [socket for process in processes for socket in process.net_connections()]
    finally:
        os.killpg(driver.pid, signal.SIGINT)
    assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
    assert driver.communicate(timeout=60)[0] == "started\n"  # no worker ran the script again
    wait_until(lambda: all(map(kills.has_exited, processes)))
    log = (tmp_path / "log").read_text()
    assert log.count("Traceback") == 1 and log.endswith("KeyboardInterrupt\n")
    assert f"{count_done_runs(tmp_path / 'out.zarr'):,} of 5,000 done" in log


def test_kills_lose_nothing_and_repeat_nothing(tmp_path):
    (tmp_path / "d.csv").unlink()
    kills.check_kills(tmp_path, kill_count=3, runs_per_kill=1000)


def test_worker_restarts_after_persistent_cuda_error(tmp_path):
    """The first process reports a broken context, and fails its runs as CUDA would."""
    preload = f"""
from pathlib import Path
from fieldfit.sweep import tasks
from fieldfit.sweep.cluster import executor
if not (marker := Path({str(tmp_path / "started")!r})).exists():
    marker.touch()
    executor.find_gpu_context_error = lambda: "cudaErrorIllegalAddress"
    tasks.fit_jobs = None
"""
    cluster = {"workers": 1, "device": "cpu", "options": {"preload": [preload]}}
    _, store = run_sweep(tmp_path, cluster=cluster, sweep=SWEEP)
    assert store.read_scalar("status").tolist() == [["done"] * 4]


def test_persistent_cuda_error_in_the_driver_aborts(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "find_gpu_context_error", lambda: "cudaErrorIllegalAddress")
    with pytest.raises(SweepAbortedError, match="cudaErrorIllegalAddress"):
        run_sweep(tmp_path)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 3 * 2**28, "job/step/memory.max": "max"}),
        ("4:memory:/job/step\n1:cpu:/", {"memory/job/memory.limit_in_bytes": 3 * 2**28}),
    ],
)
def test_worker_count_respects_limit_of_ancestor_cgroup(tmp_path, monkeypatch, membership, files):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("dask.system.CPU_COUNT", 64)
    assert config.ClusterConfig().count_local_workers("cpu", 2**28) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_sweep_on_workers_finishes_under_an_address_space_limit(tmp_path):
    workflow = write_workflow(tmp_path, sweep=SWEEP)
    (tmp_path / "cluster.yaml").write_text("{workers: 1, device: cpu}")
    command = [sys.executable, "-c", "from fieldfit.cli import main; main()", "run", workflow]
    command += ["--cluster", tmp_path / "cluster.yaml"]
    limited = ["sh", "-c", 'ulimit -v 1500000 && exec "$@"', "sh", *command]
    subprocess.run(limited, check=True, capture_output=True, timeout=120)
    assert count_done_runs(tmp_path / "out.zarr") == 4
