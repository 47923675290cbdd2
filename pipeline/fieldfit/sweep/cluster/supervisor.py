"""Starting a cluster's workers, or the queue jobs that contain them, and replacing dead ones.

Dask's own `scale` only logs a job that the queue rejects, and never replaces one that exits.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from distributed import SpecCluster

from fieldfit.sweep.interrupts import RESUME_HINT, SweepAbortedError

RESTART_TIMEOUT = 30.0  # seconds in which a nanny should have restarted a dead worker
CLOSE_TIMEOUT = 60.0
MAX_FAILED_STARTS = 3  # for each worker, consecutively
MAX_BACKOFF_FACTOR = 60


@dataclass
class WorkerHandle:
    """A nanny with its worker, or a queue job with all of its workers."""

    name: str
    server: Any = None  # Dask's `Nanny` or dask-jobqueue's `Job`, which share no base class
    startup: Future[None] = field(default_factory=Future)
    last_seen_at: float | None = None

    @property
    def description(self) -> str:
        job_id = getattr(self.server, "job_id", None)
        return f"Job {job_id}" if job_id else "A worker"


class WorkerSupervisor:
    """Keeps one worker running for each entry of `worker_options`, which override the cluster's.

    `hint` tells the user how to find out why workers do not start.
    """

    poll_seconds = 1.0

    def __init__(
        self,
        cluster: SpecCluster,
        worker_options: list[dict[str, Any]],
        print_message: Callable[[str], None],
        hint: str,
    ) -> None:
        self.cluster, self.worker_options = cluster, worker_options
        self.print_message, self.hint = print_message, hint
        self.handles: list[WorkerHandle] = []
        self.pending_reason = ""  # why workers have not connected, if that is known
        self._serial_numbers = count()
        self._shutdowns: list[Future[None]] = []
        self._failed_start_count = 0
        self._next_poll_at = 0.0

    def start(self) -> None:
        """Start every worker. Raises if the queue rejects the first job."""
        for options in self.worker_options:
            self.handles.append(self._start_worker(options))
            if len(self.handles) == 1 and hasattr(self.cluster, "job_cls"):
                self.handles[0].startup.result()

    def replace_dead_workers(self, connected_names: Collection[str]) -> None:
        """Replace the workers that have exited, given the names that the scheduler knows."""
        now, connected = time.monotonic(), {name.partition("-")[0] for name in connected_names}
        for handle in self.handles:
            if handle.name in connected:
                if handle.last_seen_at is None:
                    self._failed_start_count = 0
                handle.last_seen_at = now
        if now < self._next_poll_at:
            return
        for index, reason in self._find_dead_workers(now).items():
            handle = self.handles[index]
            if handle.last_seen_at is None:
                self._failed_start_count += 1
            if not connected and self._failed_start_count >= MAX_FAILED_STARTS * len(self.handles):
                raise SweepAbortedError(
                    f"Workers keep exiting before they connect. {handle.description} {reason}. "
                    f"{self.hint} {RESUME_HINT}"
                )
            self.print_message(f"{handle.description} {reason}. Starting another.")
            self._stop_worker(handle)
            self.handles[index] = self._start_worker(self.worker_options[index])
        backoff_factor = min(MAX_BACKOFF_FACTOR, 1 + self._failed_start_count // len(self.handles))
        self._next_poll_at = now + self.poll_seconds * backoff_factor

    def close(self) -> None:
        for handle in self.handles:
            self._stop_worker(handle)
        wait(self._shutdowns, timeout=CLOSE_TIMEOUT)

    def _find_dead_workers(self, now: float) -> dict[int, str]:
        """Return the index in `handles` of each dead worker, with the reason."""
        reasons = {}
        for index, handle in enumerate(self.handles):
            if not handle.startup.done():
                continue
            if error := handle.startup.exception():
                reasons[index] = f"did not start ({str(error.__cause__ or error).strip()})"
            elif handle.server.status.name in ("closed", "failed") or (
                handle.last_seen_at is not None and now - handle.last_seen_at > RESTART_TIMEOUT
            ):
                reasons[index] = "has exited"
        return reasons

    def _start_worker(self, options: dict[str, Any]) -> WorkerHandle:
        handle = WorkerHandle(f"fieldfit{next(self._serial_numbers)}")
        spec = self.cluster.new_spec
        scheduler: Any = self.cluster.scheduler

        async def start() -> None:
            address = scheduler.contact_address or scheduler.address
            handle.server = spec["cls"](address, name=handle.name, **spec["options"] | options)
            await handle.server

        handle.startup = self._schedule_coroutine(start())
        return handle

    def _stop_worker(self, handle: WorkerHandle) -> None:
        async def stop() -> None:
            with suppress(Exception):  # a job has no ID to cancel until it is submitted
                await asyncio.wrap_future(handle.startup)
            if process := getattr(getattr(handle.server, "process", None), "process", None):
                handle.server.close_gracefully()
                with suppress(ValueError):  # the process has already exited
                    await process.kill()  # a nanny would wait for the running task
            if handle.server is not None:
                await handle.server.close()

        self._shutdowns = [future for future in self._shutdowns if not future.done()]
        self._shutdowns.append(self._schedule_coroutine(stop()))

    def _schedule_coroutine(self, coroutine: Coroutine[Any, Any, None]) -> Future[None]:
        loop: Any = self.cluster.loop  # Tornado's base class does not declare `asyncio_loop`
        return asyncio.run_coroutine_threadsafe(coroutine, loop.asyncio_loop)
