"""Starting a dask-jobqueue cluster: our defaults over the site's, and job scripts with quoting."""

import os
import shlex
import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from importlib import import_module
from logging import CRITICAL
from pathlib import Path
from types import ModuleType
from typing import Any

import dask

from fieldfit.sweep.cluster.config import LOOPBACK, QUEUE_CLASSES, ClusterConfig
from fieldfit.sweep.cluster.slurm import SlurmSupervisor
from fieldfit.sweep.cluster.supervisor import WorkerSupervisor

FORMER_OPTION_NAMES = {"job_script_prologue": "env_extra", "worker_extra_args": "extra"}
"""dask-jobqueue still reads these from a site's file, but only if the new option is empty."""


def start_queue_cluster(
    cluster: ClusterConfig,
    store: Path,
    dask_config: Mapping[str, Any],
    print_message: Callable[[str], None],
    stack: ExitStack,
) -> WorkerSupervisor:
    """Start a scheduler, which `stack` closes. Its jobs will inherit `dask_config`."""
    cluster_class = getattr(_import_jobqueue(), QUEUE_CLASSES[cluster.kind])
    if cluster.kind != "slurm":
        print_message(f"kind: {cluster.kind} is handed to dask-jobqueue as it is, and is untested.")
    options = _build_options(cluster, store, dask_config)
    stack.callback(_remove_empty_directory, options["log_directory"])
    job_class = _make_quoting_job_class(cluster_class.job_cls)
    dask_cluster = stack.enter_context(cluster_class(job_cls=job_class, **options))
    job_count = -(-(cluster.workers or 1) // options["processes"])
    supervisor_class = SlurmSupervisor if cluster.kind == "slurm" else WorkerSupervisor
    hint = f"Their logs are in {options['log_directory']}."
    return supervisor_class(dask_cluster, [{}] * job_count, print_message, hint)


def _import_jobqueue() -> ModuleType:
    """Import dask-jobqueue without its SIGINT handler, which would exit with status 0."""
    set_handler, signal.signal = signal.signal, lambda *_: None
    try:
        return import_module("dask_jobqueue")
    finally:
        signal.signal = set_handler


def _build_options(
    cluster: ClusterConfig, store: Path, dask_config: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of the cluster class: the cluster file's, then the site's, then ours."""
    section = f"jobqueue.{cluster.options.get('config_name', cluster.kind)}"

    def get_option(name: str, default: Any) -> Any:
        for key in (name, FORMER_OPTION_NAMES.get(name, name)):
            if key in cluster.options:
                return cluster.options[key]
            if value := dask.config.get(f"{section}.{key}", None):
                return value
        return default

    inherited: dict[str, Any] = {}
    dask.config.set(dask_config, config=inherited)
    inherit_command = f"export DASK_INTERNAL_INHERIT_CONFIG={dask.config.serialize(inherited)}"
    dashboard, core_count = f"{LOOPBACK}:0", get_option("cores", 1)
    options = {
        "security": True,
        "job_name": "fieldfit",
        "processes": 1 if cluster.device == "gpu" else core_count,
        "silence_logs": CRITICAL,
        **cluster.options,
        "cores": core_count,
        # It holds the TLS keys, which only their owner can read.
        "shared_temp_directory": get_option("shared_temp_directory", str(store.parent)),
        "log_directory": get_option("log_directory", f"{store}.logs"),
        "scheduler_options": {"dashboard_address": dashboard} | get_option("scheduler_options", {}),
        "job_script_prologue": [inherit_command, *get_option("job_script_prologue", [])],
        "worker_extra_args": ["--dashboard-address", dashboard],
    }
    options["worker_extra_args"] += get_option("worker_extra_args", [])
    if cluster.device == "gpu" and options["processes"] != 1:
        raise ValueError("processes must be 1 with device: gpu. Request one GPU in each job.")
    if "\n" in (options["log_directory"] or ""):  # no quoting keeps it within a directive
        raise ValueError("the store's path has a line break. Set options.log_directory.")
    if options["security"] is False:
        options["security"] = None  # dask-jobqueue enables TLS for any other value
    return options


def _make_quoting_job_class(job_class: Any) -> type:
    """Return a subclass whose script quotes the paths that dask-jobqueue inserts verbatim."""

    class QuotingJob(job_class):  # type: ignore[misc]
        job_header: str
        _command_template: str

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            if directory := self.log_directory:
                is_slurm = self.submit_command == "sbatch"  # where % starts a placeholder
                quoted = shlex.quote(directory.replace("%", "%%") if is_slurm else directory)
                self.job_header = self.job_header.replace(f" {directory}/", f" {quoted}/")
            security = options.get("security")
            key_files = security.get_tls_config_for_role("worker").values() if security else ()
            for file in filter(None, key_files):
                command = self._command_template
                self._command_template = command.replace(f" {file}", f" {shlex.quote(file)}")
            # These variables restrict scancel to matching jobs, so ours would keep running.
            unset = [f"-u {name}" for name in os.environ if name.startswith("SCANCEL_")]
            self.cancel_command = " ".join(["env", *unset, job_class.cancel_command])

    return QuotingJob


def _remove_empty_directory(directory: str | None) -> None:
    if directory:
        with suppress(OSError):
            Path(directory).rmdir()
