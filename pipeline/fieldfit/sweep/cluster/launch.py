"""Starting the Dask cluster that a cluster file describes, safely by default."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from inspect import signature
from itertools import cycle, islice
from logging import CRITICAL
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import dask
from distributed import Client, LocalCluster, Nanny, Security, Worker
from distributed.utils import silence_logging_cmgr

from fieldfit.errors import InputError, suggest_name
from fieldfit.resources import get_available_memory, get_memory_limit
from fieldfit.sweep import tls
from fieldfit.sweep.cluster.config import LOOPBACK, TASKS_PER_GPU_WORKER, ClusterConfig
from fieldfit.sweep.cluster.jobqueue import start_queue_cluster
from fieldfit.sweep.cluster.supervisor import WorkerSupervisor
from fieldfit_kernels.backend import PROCESS_COUNT_VARIABLE, Device
from fieldfit_kernels.driver import list_gpus

DRIVER_BYTES = 300 * 2**20  # for the threads of a scheduler, a client and the nannies
DASK_CONFIG = {
    # Dask's own threshold makes malloc map and unmap every large array, which slows a fit down.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**28,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
    "distributed.scheduler.allowed-failures": 0,  # the executor retries and splits tasks
    "distributed.scheduler.work-stealing": False,  # no task ever waits on a worker
    "distributed.scheduler.worker-ttl": "1 hour",  # one call into LAPACK may hold the GIL for long
    # Workers hold no results, so a pause to spill them would never end.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1 hour",
}
# A local worker loads these before it connects, so that start-up overlaps the driver's reading.
CPU_PRELOAD = "import fieldfit.sweep.tasks"
GPU_PRELOAD = f"{CPU_PRELOAD}, fieldfit_kernels.backend as backend; backend.find_gpu_problem()"


@contextmanager
def launch_cluster(
    cluster: ClusterConfig,
    device: Device,
    store: Path,
    worker_bytes: int,
    print_message: Callable[[str], None],
) -> Iterator[tuple[Client, WorkerSupervisor | None]]:
    """Yield a client, and the supervisor of any workers started here. Both are closed on exit."""
    if (available_bytes := get_available_memory()) < DRIVER_BYTES:
        raise InputError(
            f"Starting workers needs {DRIVER_BYTES >> 20} MiB, and this process has "
            f"{max(0, available_bytes) >> 20} MiB left. Raise `ulimit -v`, or its job's memory."
        )
    tls.dask_setup()
    with ExitStack() as stack:
        supervisor = None
        try:
            if cluster.kind == "scheduler":
                client = stack.enter_context(_connect_to_scheduler(cluster.options))
            else:
                stack.enter_context(dask.config.set(DASK_CONFIG))
                stack.enter_context(_hide_main_module())
                if level := cluster.options.get("silence_logs", CRITICAL):
                    stack.enter_context(silence_logging_cmgr(level))  # a cluster's exits too early
                with _block_interrupts():
                    if cluster.kind == "local":
                        supervisor = _start_local_cluster(
                            cluster, device, worker_bytes, print_message, stack
                        )
                    else:
                        supervisor = start_queue_cluster(
                            cluster, store, DASK_CONFIG, print_message, stack
                        )
                    stack.callback(supervisor.close)
                    client = stack.enter_context(Client(supervisor.cluster, set_as_default=False))
                supervisor.start()
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"The {cluster.kind} cluster did not start: {str(error).strip()}\n"
                "Check the cluster file."
            ) from error
        yield client, supervisor


def _connect_to_scheduler(options: dict[str, Any]) -> Client:
    if isinstance(files := options.get("security"), dict):
        options = options | {"security": Security(require_encryption=True, **files)}
    return Client(**{"set_as_default": False, "timeout": 15, **options})


def _start_local_cluster(
    cluster: ClusterConfig,
    device: Device,
    worker_bytes: int,
    print_message: Callable[[str], None],
    stack: ExitStack,
) -> WorkerSupervisor:
    known = [name for kind in (LocalCluster, Nanny, Worker) for name in signature(kind).parameters]
    if unknown := [name for name in cluster.options if name not in known]:
        raise ValueError(f"options.{unknown[0]} is not known. {suggest_name(unknown[0], known)}")
    worker_count = cluster.count_local_workers(device, worker_bytes)
    defaults = {
        "host": LOOPBACK,
        "dashboard_address": f"{LOOPBACK}:0",
        "security": True,  # other users of this machine can reach its loopback interface
        "threads_per_worker": TASKS_PER_GPU_WORKER if device == "gpu" else 1,
        "memory_limit": get_memory_limit() // worker_count,
        "silence_logs": CRITICAL,
        "preload": [GPU_PRELOAD if device == "gpu" else CPU_PRELOAD],
    }
    dask_cluster = stack.enter_context(LocalCluster(n_workers=0, **defaults | cluster.options))
    worker_options: list[dict[str, Any]] = [{}] * worker_count
    if device == "gpu" and (gpus := list_gpus()):
        assigned = list(islice(cycle(gpus), worker_count))
        worker_options = [
            {
                "env": cluster.options.get("env", {})
                | {"CUDA_VISIBLE_DEVICES": gpu, PROCESS_COUNT_VARIABLE: str(assigned.count(gpu))}
            }
            for gpu in assigned
        ]
    hint = "Set options.silence_logs to 20 to see their logs."
    return WorkerSupervisor(dask_cluster, worker_options, print_message, hint)


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Prevent `multiprocessing` from running the user's script again in each new worker."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec


@contextmanager
def _block_interrupts() -> Iterator[None]:
    """Block SIGINT in the threads and workers started here. The driver closes them on Ctrl-C."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # starting it later would unblock the signal
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
