"""The cluster file: where the runs are executed. Nothing in it affects their results."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fieldfit.config.validation import parse_model
from fieldfit.errors import InputError, suggest_name
from fieldfit.resources import get_memory_limit
from fieldfit.sweep.documents import Document, read_document
from fieldfit_kernels.backend import Device
from fieldfit_kernels.driver import get_shareable_gpu_bytes, list_gpus

LOOPBACK = "127.0.0.1"
QUEUE_CLASSES = {
    "slurm": "SLURMCluster",
    "pbs": "PBSCluster",
    "sge": "SGECluster",
    "lsf": "LSFCluster",
    "oar": "OARCluster",
    "moab": "MoabCluster",
    "htcondor": "HTCondorCluster",
}
KINDS = ["local", "scheduler", *QUEUE_CLASSES]
# The host's Python limits a worker that fits small datasets, so several workers share a GPU.
MAX_WORKERS_PER_GPU = 4
TASKS_PER_GPU_WORKER = 2  # one uses the GPU while the other reads or writes files
MIN_GPU_BYTES_PER_WORKER = 8 * 2**30
GPU_BYTES_HEADROOM = 4  # a worker's share of the GPU is at least this many times `worker_bytes`


class ClusterConfig(BaseModel):
    """The keys of a cluster file. Create one with `load_cluster`."""

    model_config = ConfigDict(extra="forbid")

    kind: str = "local"
    workers: int | None = Field(default=None, ge=1)
    device: Literal["auto", "cpu", "gpu"] = "auto"
    options: dict[str, Any] = {}

    @property
    def is_optional(self) -> bool:
        """Whether no workers were requested, so that a small job may run in the driver."""
        return self.model_fields_set <= {"device"}

    def count_local_workers(self, device: Device, worker_bytes: int) -> int:
        """Return the number of local workers on `device` that need `worker_bytes` each."""
        from dask.system import CPU_COUNT

        memory_slots = get_memory_limit() // worker_bytes
        if device == "cpu":
            return self.workers or int(max(1, min(CPU_COUNT, memory_slots)))
        gpu_count, gpu_bytes = max(1, len(list_gpus())), get_shareable_gpu_bytes()
        if self.workers and self.workers > gpu_count and not gpu_bytes:
            raise InputError(
                f"workers={self.workers}, but {gpu_count} GPUs are visible, and their compute mode "
                "allows one process each. Remove `workers`."
            )
        workers_per_gpu = min(
            MAX_WORKERS_PER_GPU,
            min(CPU_COUNT // TASKS_PER_GPU_WORKER, memory_slots) // gpu_count,
            gpu_bytes // max(MIN_GPU_BYTES_PER_WORKER, GPU_BYTES_HEADROOM * worker_bytes),
        )
        return self.workers or gpu_count * int(max(1, workers_per_gpu))

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.kind not in KINDS:
            raise ValueError(f"kind={self.kind!r} is not known. {suggest_name(self.kind, KINDS)}")
        if self.kind == "scheduler" and not {"address", "scheduler_file"} & self.options.keys():
            raise ValueError("kind='scheduler' needs its address, as in options: {address: ...}")
        if self.kind in QUEUE_CLASSES and self.device == "auto":
            raise ValueError(
                f"kind={self.kind!r} needs `device: cpu` or `device: gpu`, so that a job that "
                "requests no GPU by mistake is an error"
            )
        if "n_workers" in self.options:
            raise ValueError("options.n_workers is not used. Write `workers:` at the top level")
        return self


def load_cluster(document: Document | None) -> ClusterConfig:
    """Read and validate a cluster file. If `document` is None, the cluster is this machine."""
    return parse_model(ClusterConfig, {} if document is None else read_document(document))
