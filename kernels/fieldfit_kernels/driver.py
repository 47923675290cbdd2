"""What NVIDIA's driver reports through NVML, which creates no CUDA context and needs no CuPy.

`python -m fieldfit_kernels.driver` prints the extra to install: `cuda12`, `cuda13`, or nothing.
"""

import os
from dataclasses import dataclass
from functools import cache

MIN_CAPABILITY_FOR_CUDA_13 = (7, 5)
"""CUDA 13 dropped Maxwell, Pascal and Volta, and so the V100."""


@dataclass(frozen=True)
class GpuInfo:
    """One physical GPU."""

    uuid: str
    memory_bytes: int
    is_shareable: bool
    """Whether several processes may hold a context on it."""
    cuda_version: int
    """The newest major version that both the driver and this GPU support."""


@cache
def query_gpus() -> list[GpuInfo]:
    """Return the machine's GPUs, or none if there is no working driver."""
    import pynvml as nvml

    try:
        nvml.nvmlInit()
        driver_version = nvml.nvmlSystemGetCudaDriverVersion() // 1000
        gpu_count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError:
        return []
    gpus = []
    for index in range(gpu_count):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            uuid = nvml.nvmlDeviceGetUUID(handle)
            capability = nvml.nvmlDeviceGetCudaComputeCapability(handle)
        except nvml.NVMLError:  # another job's, or faulty: CUDA does not count it either
            continue
        try:
            memory_bytes = nvml.nvmlDeviceGetMemoryInfo(handle).total
            is_shareable = nvml.nvmlDeviceGetComputeMode(handle) == nvml.NVML_COMPUTEMODE_DEFAULT
        except nvml.NVMLError:  # partitioned GPUs and unified memory do not report these
            memory_bytes, is_shareable = 0, False
        newest_version = 13 if capability >= MIN_CAPABILITY_FOR_CUDA_13 else 12
        gpus.append(GpuInfo(uuid, memory_bytes, is_shareable, min(driver_version, newest_version)))
    nvml.nvmlShutdown()
    return gpus


def list_gpus() -> list[str]:
    """Return a `CUDA_VISIBLE_DEVICES` entry for each GPU that is present and that the user allows.

    As for CUDA, the first entry of that variable that names no GPU ends the list.
    """
    gpus = query_gpus()
    indices = [str(index) for index in range(len(gpus))]
    visible = []
    for name in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(indices)).split(","):
        name = name.strip()
        is_uuid = name.startswith("GPU-") and any(gpu.uuid.startswith(name) for gpu in gpus)
        if not (name in indices or is_uuid or (gpus and name.startswith("MIG-"))):
            break
        visible.append(name)
    return visible


def get_shareable_gpu_bytes() -> int:
    """Return the memory of the smallest GPU, or 0 unless processes may share every GPU."""
    return min((gpu.memory_bytes if gpu.is_shareable else 0 for gpu in query_gpus()), default=0)


def select_cuda_extra() -> str:
    """Return the extra whose CuPy runs on every GPU here, or "" if there is no such extra."""
    version = min((gpu.cuda_version for gpu in query_gpus()), default=0)
    return f"cuda{version}" if version >= 12 else ""


if __name__ == "__main__":
    print(select_cuda_extra())
