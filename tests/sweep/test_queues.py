"""Sweeps through mocks of SLURM's commands."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import dask
import pytest

from fieldfit.errors import InputError
from fieldfit.sweep.cluster import executor, slurm
from fieldfit.sweep.cluster.supervisor import WorkerHandle
from fieldfit.sweep.interrupts import SweepAbortedError
from sweeping import run_sweep, write_table

NEVER_STARTS = "echo 71 PD QOSMaxWallDurationPerJobLimit"


@pytest.fixture
def queue(tmp_path, monkeypatch):
    """A mock of SLURM's commands. `tests/slurm.py` runs the real ones."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm.SlurmSupervisor, "poll_seconds", 0)
    monkeypatch.setattr(slurm, "FIRST_QUERY_SECONDS", 0)
    write_table(tmp_path / "d.csv")

    def run_with_commands(sbatch=f"cp $1 {directory}/job; echo 71", squeue="", **keys):
        commands = {
            "sbatch": sbatch,
            "squeue": squeue,
            "scancel": f"echo $1$SCANCEL_PARTITION >> {directory}/cancelled",
        }
        for name, script in commands.items():
            (directory / name).write_text(f"#!/bin/sh\n{script}\n")
            (directory / name).chmod(0o700)
        options = {"memory": "1GB", "scheduler_options": {"host": "127.0.0.1"}}
        run_sweep(tmp_path, cluster={"kind": "slurm", "device": "cpu", "options": options}, **keys)

    return run_with_commands


def test_a_rejected_job_is_reported_before_a_store_is_made(tmp_path, queue):
    with pytest.raises(InputError, match="invalid partition"):
        queue(sbatch="echo invalid partition >&2; exit 1")
    assert not list(tmp_path.glob("*out.zarr*"))


def test_jobs_that_never_connect_abort_the_sweep(tmp_path, queue):
    with pytest.raises(SweepAbortedError, match="keep exiting before they connect"):
        queue()
    script = (tmp_path / "bin/job").read_text()
    assert "tls://127.0.0.1" in script and "--tls-key" in script and sys.executable in script


def test_pending_reason_is_reported_and_jobs_are_cancelled(tmp_path, queue, monkeypatch, capsys):
    monkeypatch.setattr(executor, "FIRST_WARNING_SECONDS", 0)
    poll_log = tmp_path / "poll_log"
    reason = f"$([ $(wc -l < {poll_log}) -gt 3 ] && echo PartitionTimeLimit || echo Priority)"
    with pytest.raises(SweepAbortedError, match="PartitionTimeLimit"):
        queue(squeue=f"echo >> {poll_log}; echo 71 PD {reason}")
    assert "SLURM jobs are pending: Priority" in capsys.readouterr().err
    assert Path(tmp_path, "bin/cancelled").read_text() == "71\n"


def test_drained_nodes_do_not_abort_the_sweep(tmp_path, queue):
    poll_log = tmp_path / "poll_log"
    reason = f"$([ $(wc -l < {poll_log}) -gt 3 ] && echo InvalidQOS || echo PartitionNodeLimit)"
    with pytest.raises(SweepAbortedError, match="InvalidQOS"):
        queue(squeue=f"echo >> {poll_log}; echo 71 PD {reason}")


def test_filters_in_the_environment_are_ignored(tmp_path, queue, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    monkeypatch.setenv("SCANCEL_PARTITION", "other")
    with pytest.raises(SweepAbortedError, match="can never start"):
        queue(squeue=f'[ -n "$SQUEUE_PARTITION" ] || {NEVER_STARTS}')
    assert Path(tmp_path, "bin/cancelled").read_text() == "71\n"


def test_script_keeps_site_configuration_and_quotes_paths(tmp_path, queue):
    site = {"job-script-prologue": ["module load site"], "worker-extra-args": ["--no-dashboard"]}
    directory = tmp_path / "it's $(a) 100%"
    site = {f"jobqueue.slurm.{key}": value for key, value in site.items()}
    with dask.config.set(site), pytest.raises(SweepAbortedError, match="can never start"):
        queue(squeue=NEVER_STARTS, output=str(directory / "out.zarr"))
    lines = (tmp_path / "bin/job").read_text().strip().splitlines()
    command = shlex.split(lines[-1])
    assert "module load site" in lines and "--no-dashboard" in command
    assert Path(command[command.index("--tls-key") + 1]).parent == directory
    (output,) = (shlex.split(line)[2:] for line in lines if line.startswith("#SBATCH -o"))
    assert output == [f"{directory}%/out.zarr.logs/fieldfit-%J.out"]


def test_squeue_is_called_rarely_and_only_for_unconnected_jobs(monkeypatch):
    calls = []
    pending = {"71": slurm.JobState("PD", "Priority")}
    monkeypatch.setattr(slurm, "_query_jobs", lambda: calls.append(1) or pending)
    supervisor = slurm.SlurmSupervisor(None, [{}], print, "")
    server = SimpleNamespace(job_id="71", status=SimpleNamespace(name="running"))
    supervisor.handles = [handle := WorkerHandle("fieldfit0", server)]
    handle.startup.set_result(None)
    for second in range(7200):
        monkeypatch.setattr(
            "fieldfit.sweep.cluster.supervisor.time",
            SimpleNamespace(monotonic=lambda second=second: second),
        )
        supervisor.replace_dead_workers([] if second < 3600 else ["fieldfit0"])
    assert 10 <= len(calls) <= 16


def test_importing_jobqueue_keeps_the_interrupt_handler_in_any_thread():
    script = """
import signal
from concurrent.futures import ThreadPoolExecutor
from fieldfit.sweep.cluster.jobqueue import _import_jobqueue
signal.signal(signal.SIGINT, print)
ThreadPoolExecutor().submit(_import_jobqueue).result()
assert signal.signal(signal.SIGINT, signal.SIG_DFL) is print
"""
    subprocess.run([sys.executable, "-c", script], check=True)
