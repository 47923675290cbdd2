"""The memory that this process may use, under the limits of its cgroup and its address space."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
M_ARENA_MAX = -8  # the parameter number in glibc's malloc.h
MALLOC_ARENA_COUNT = 2


def get_memory_limit() -> int:
    """Return the bytes that this process and its children may use together."""
    import psutil

    return int(min([psutil.virtual_memory().total, *_iter_cgroup_limits()]))


def get_available_memory() -> int:
    """Return the bytes that this process could allocate."""
    import psutil

    if address_limit := get_address_space_limit():
        return int(min(get_memory_limit(), address_limit - psutil.Process().memory_info().vms))
    return get_memory_limit()


def get_address_space_limit() -> int | None:
    """Return the limit that `ulimit -v` sets, in bytes, if there is one."""
    if sys.platform != "linux":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def reduce_address_space_reservations() -> None:
    """Under `ulimit -v`, keep allocators from reserving address space that they will not use.

    Arrow's reserves 1 GiB, and glibc's 64 MiB for each thread. Once the limit is reached, OpenBLAS
    retries its own allocation for ever.
    """
    if get_address_space_limit():
        import ctypes

        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        arena_count = os.environ.setdefault("MALLOC_ARENA_MAX", str(MALLOC_ARENA_COUNT))
        with suppress(AttributeError):  # only glibc has arenas
            ctypes.CDLL(None).mallopt(M_ARENA_MAX, int(arena_count))


def _iter_cgroup_limits() -> Iterator[int]:
    """Yield the memory limit of this process's cgroup, and of each ancestor that has one."""
    if not CGROUP_MEMBERSHIP.exists():
        return
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            root, names = CGROUP_ROOT, ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            root, names = CGROUP_ROOT / "memory", ["memory.limit_in_bytes"]
        else:
            continue
        path = Path(group.lstrip("/"))
        for file in (root / each / name for each in (path, *path.parents) for name in names):
            with suppress(OSError, ValueError):  # absent, or "max"
                yield int(file.read_text())
