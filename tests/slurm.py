"""Run a workflow through a real SLURM, which lives in namespaces of its own with only loopback.

    apt-get install slurmctld slurmd slurm-client munge iproute2
    sudo python tests/slurm.py

One job is cancelled midway, and another meets its time limit.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from sweeping import (
    assert_same_results,
    count_done_runs,
    run_sweep,
    start_driver,
    wait_until,
    write_table,
    write_workflow,
)

CONFIGURATION = """
ClusterName=fieldfit
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=short Nodes=ALL Default=YES MaxTime=10 State=UP
"""
OPTIONS = {"cores": 1, "memory": "1GB", "walltime": "00:01:00", "interface": "lo"}


def run_command(*command):
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_PARTITION")}
    return subprocess.run(command, capture_output=True, text=True, env=environment).stdout


def list_jobs(*states):
    return run_command("squeue", "--noheader", "--format=%i", *states).split()


def start_slurm(directory):
    """The daemons end with this process, which is the first of its PID namespace."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    host = socket.gethostname().partition(".")[0]
    (directory / "slurm.conf").write_text(CONFIGURATION.format(host=host, directory=directory))
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
    (directory / "munge.key").touch(0o600)
    (directory / "munge.key").write_bytes(os.urandom(128))
    files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    subprocess.run(["munged", "--force", f"--socket={directory}/munge.socket", *files], check=True)
    for daemon in ("slurmctld", "slurmd"):
        subprocess.run([daemon], check=True)
    wait_until(lambda: "idle" in run_command("sinfo"))


def run_through_slurm(workflow, device="cpu", while_running=lambda driver: None, **options):
    cluster = {"kind": "slurm", "workers": 2, "device": device, "options": OPTIONS | options}
    driver = start_driver(workflow, cluster)
    while_running(driver)
    driver.communicate(timeout=900)
    wait_until(lambda: not list_jobs(), timeout=40)
    return driver.returncode, workflow.with_name("log").read_text()


def check_sweeps(directory):
    write_table(directory / "d.csv")
    keys = {"sweep": {"prior.length": {"log": [0.1, 1, 3000]}}, "folds": 3}
    workflow, store = write_workflow(directory, **keys), directory / "out.zarr"
    for options, message in (
        ({"queue": "absent"}, "Invalid partition"),
        ({"walltime": "02:00:00"}, "They can never start"),
        ({"python": "/bin/false"}, "keep exiting before they connect"),
        ({"device": "gpu"}, "has no GPU"),
    ):
        status, log = run_through_slurm(workflow, **options)
        assert status and message in log, log
        print(f"With {options}, it says {message!r} and leaves no job.", flush=True)

    def interrupt(driver):
        wait_until(lambda: count_done_runs(store), driver)
        driver.send_signal(signal.SIGINT)

    status, log = run_through_slurm(workflow, while_running=interrupt)
    assert status and "KeyboardInterrupt" in log, log
    print("Ctrl-C raises KeyboardInterrupt and leaves no job.", flush=True)

    def end_jobs(driver):
        wait_until(lambda: count_done_runs(store) and len(list_jobs("--states=R")) == 2, driver)
        first, second = list_jobs()
        run_command("scancel", first)
        subprocess.run(["scontrol", "update", f"job={second}", "EndTime=now+2"], check=True)
        wait_until(lambda: len(set(list_jobs()) - {first, second}) == 2, driver)

    keys["sweep"]["prior.amplitude"] = list(range(1, 13))  # outlasts the replacement of two jobs
    workflow = write_workflow(directory, **keys, output=(store := directory / "whole.zarr").name)
    status, log = run_through_slurm(workflow, while_running=end_jobs)
    print(*(line for line in log.splitlines() if not line.startswith("Runs:")), sep="\n")
    assert status == 0 and len(re.findall("Starting another", log)) >= 2, log
    assert_same_results(store, run_sweep(directory, **keys, output="local.zarr")[0].path)
    print(
        f"{count_done_runs(store):,} runs through SLURM equal a local sweep's, and no job is left."
    )


if __name__ == "__main__":
    if os.getpid() != 1:
        isolated = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
        sys.exit(subprocess.run([*isolated, sys.executable, __file__]).returncode)
    with tempfile.TemporaryDirectory() as name:
        start_slurm(Path(name))
        os.environ["SQUEUE_PARTITION"] = os.environ["SCANCEL_PARTITION"] = "absent"
        (Path(name) / "my work").mkdir()
        check_sweeps(Path(name) / "my work")
