"""Execution of tasks, in this process or on Dask workers, with retries after a worker's crash."""

import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Protocol, Self
from uuid import uuid4

from fieldfit.sweep.cluster.config import TASKS_PER_GPU_WORKER, ClusterConfig
from fieldfit.sweep.interrupts import RESUME_HINT, FileNotVisibleError, SweepAbortedError
from fieldfit.sweep.progress import Progress
from fieldfit_kernels.backend import Device, DeviceError, find_gpu_context_error

if TYPE_CHECKING:
    from distributed import Client, Future

    from fieldfit.sweep.cluster.supervisor import WorkerSupervisor

MAX_WORKER_CRASHES = 3  # a task that cannot be split fails after this many
POLL_SECONDS = 0.25
FIRST_WARNING_SECONDS = 20.0  # without any worker; the timeout doubles after each warning


class Task[Result](Protocol):
    """A picklable, idempotent unit of work."""

    def __call__(self) -> Result: ...

    def split(self) -> list[Self]:
        """Return smaller tasks that do the same work, or an empty list if it is indivisible."""

    def create_failure(self, reason: str) -> Result:
        """Return the result that reports the whole task as failed."""


@dataclass
class Attempt[Result]:
    task: Task[Result]
    crash_count: int = 0


class Executor(ExitStack):
    """Runs tasks in this process until `start` is called, and on workers afterwards.

    A CPU worker has one task at a time, so that its crash affects no other task. A GPU worker has
    `TASKS_PER_GPU_WORKER`, except while a task that was in a crash is retried.
    """

    def __init__(
        self,
        cluster: ClusterConfig,
        client: "Client | None",
        store: Path,
        worker_bytes: int,
        progress: Progress,
    ) -> None:
        super().__init__()
        self.cluster, self.client, self.store, self.progress = cluster, client, store, progress
        self.is_remote = client is not None or cluster.kind != "local"
        self.worker_bytes = worker_bytes  # the memory that a worker is expected to need
        self.device: Device = "cpu"  # of the workers
        self._launched = self.enter_context(ExitStack())
        self._supervisor: WorkerSupervisor | None = None
        self._thread_counts: list[int] = []  # of each worker, at the last poll
        self._polled_at = self._last_worker_seen_at = 0.0
        self._warning_timeout = FIRST_WARNING_SECONDS

    def start(self, device: Device) -> None:
        """Launch workers for `device`, unless there is a client. It does not wait for them."""
        self.device = device
        if self.client is None:
            from fieldfit.sweep.cluster.launch import launch_cluster

            self.client, self._supervisor = self._launched.enter_context(
                launch_cluster(
                    self.cluster, device, self.store, self.worker_bytes, self.progress.print_message
                )
            )

    def stop(self) -> None:
        """Close the workers that `start` launched."""
        self._launched.close()
        self.client, self._supervisor, self._polled_at = None, None, 0.0

    def iter_results[Result](
        self, tasks: Iterable[Task[Result]], in_process: bool = False
    ) -> Iterator[Result | None]:
        """Yield each task's result in order of completion, and `None` at each poll without one.

        `tasks` is consumed lazily. With `in_process`, they run here even if there are workers.
        """
        new_attempts, retries = map(Attempt, tasks), deque[Attempt[Result]]()
        running: dict[Future[bytes], Attempt[Result]] = {}
        finished: SimpleQueue[Future[bytes]] = SimpleQueue()

        def get_next_attempt() -> Attempt[Result] | None:
            return retries.popleft() if retries else next(new_attempts, None)

        def submit_attempts(client: "Client") -> None:
            is_retrying = any(attempt.crash_count for attempt in (*retries, *running.values()))
            slot_count = max(1, self._count_slots(client, is_retrying))
            while len(running) < slot_count and (attempt := get_next_attempt()):
                future = client.submit(
                    _run_on_worker, pickle.dumps(attempt.task), key=f"fieldfit-{uuid4().hex}"
                )
                future.add_done_callback(finished.put)
                running[future] = attempt

        while (in_process or self.client is None) and (attempt := get_next_attempt()):
            yield self._get_result(attempt, partial(_run_task, attempt.task), retries)
        try:
            results = list[Result | None]()
            while self.client is not None and not in_process:
                submit_attempts(self.client)
                yield from results  # after submitting, so that no worker waits for the consumer
                if not running:
                    break
                try:
                    future = finished.get(timeout=POLL_SECONDS)
                except Empty:
                    results = [None]
                else:
                    results = [self._collect_future(running.pop(future), future, retries)]
        finally:
            for future in running:
                future.release()

    def _collect_future[Result](
        self, attempt: Attempt[Result], future: "Future[bytes]", retries: deque[Attempt[Result]]
    ) -> Result | None:
        from distributed import KilledWorker

        try:
            return self._get_result(attempt, lambda: pickle.loads(future.result()), retries)
        except KilledWorker:
            return self._handle_crash(attempt, retries)
        except SweepAbortedError:
            raise
        except Exception as error:
            raise SweepAbortedError(
                f"The cluster failed ({type(error).__name__}: {error}). Check that it is running, "
                f"with this version of fieldfit on every worker. {RESUME_HINT}"
            ) from error
        finally:
            future.release()

    def _handle_crash[Result](
        self, attempt: Attempt[Result], retries: deque[Attempt[Result]]
    ) -> Result | None:
        """Retry the task after one crash, which may be unrelated to it. Split it after two."""
        attempt.crash_count += 1
        if attempt.crash_count > 1 and (subtasks := attempt.task.split()):
            self.progress.print_message("Workers keep exiting during a batch. It is split.")
            retries.extend(Attempt(subtask, crash_count=1) for subtask in subtasks)
        elif attempt.crash_count < MAX_WORKER_CRASHES:
            retries.append(attempt)
        else:
            return attempt.task.create_failure(
                f"The worker process exited {MAX_WORKER_CRASHES} times during this run, probably "
                "because it exceeded its memory or time limit. Increase options.memory or "
                "options.walltime in the cluster file (options.memory_limit for kind: local), or "
                "reduce grid."
            )
        return None

    def _get_result[Result](
        self, attempt: Attempt[Result], call: Callable[[], Result], retries: deque[Attempt[Result]]
    ) -> Result | None:
        """Return `call()`, or handle the errors that tasks leave to the driver."""
        try:
            return call()
        except DeviceError as error:
            raise SweepAbortedError(
                f"A worker has no GPU: {error} Check that the job requests one."
            ) from None
        except FileNotVisibleError as error:
            if error.file.exists():
                raise SweepAbortedError(
                    f"The worker on {error.host} cannot see {error.file}. Put the data and the "
                    f"store on a file system that all machines mount at one path. {RESUME_HINT}"
                ) from None
            if subtasks := attempt.task.split():
                retries.extend(map(Attempt, subtasks))
                return None
            return attempt.task.create_failure(f"{error.file} no longer exists. Restore it.")

    def _count_slots(self, client: "Client", is_retrying: bool) -> int:
        """Return the number of tasks that may run concurrently."""
        self._poll_workers(client)
        if self.device == "cpu":
            return sum(self._thread_counts)
        limit = 1 if is_retrying else TASKS_PER_GPU_WORKER
        return sum(min(limit, thread_count) for thread_count in self._thread_counts)

    def _poll_workers(self, client: "Client") -> None:
        """Update `_thread_counts`, replace dead workers, and warn if there are none."""
        now = time.monotonic()
        if now - self._polled_at < POLL_SECONDS * (1 + len(self._thread_counts) / 10):
            return  # the reply grows with the cluster, so a large one is polled less often
        try:
            workers = client.scheduler_info(n_workers=-1)["workers"].values()
        except Exception as error:
            raise SweepAbortedError(
                f"The connection to the Dask scheduler is lost ({error}). {RESUME_HINT}"
            ) from error
        self._thread_counts = [worker["nthreads"] for worker in workers]
        self.progress.worker_count = len(workers)
        if supervisor := self._supervisor:
            supervisor.replace_dead_workers([str(worker["name"]) for worker in workers])
        if workers or not self._polled_at:
            self._last_worker_seen_at, self._warning_timeout = now, FIRST_WARNING_SECONDS
        elif (seconds := now - self._last_worker_seen_at) > self._warning_timeout:
            hint = (supervisor.pending_reason or supervisor.hint) if supervisor else "Start some."
            self.progress.print_message(f"No worker has connected in {seconds:.0f} s. {hint}")
            self._warning_timeout *= 2
        self._polled_at = now


def _run_task[Result](task: Task[Result], can_restart: bool = False) -> Result:
    """Return `task()`, unless it left the CUDA context unusable, which would fail every later run.

    Only a new process gets a new context. With `can_restart` this one exits, for a retry.
    """
    try:
        return task()
    finally:
        if error := find_gpu_context_error():
            if can_restart:
                os._exit(1)
            raise SweepAbortedError(
                f"CUDA failed ({error}), and needs a new process. {RESUME_HINT}"
            )


def _run_on_worker(pickled_task: bytes) -> bytes:
    """Take and return bytes, since Dask would serialize each of thousands of records by itself."""
    from distributed import get_worker

    from fieldfit.sweep import tls

    tls.dask_setup()
    result = _run_task(pickle.loads(pickled_task), can_restart=bool(get_worker().nanny))
    return pickle.dumps(result)
