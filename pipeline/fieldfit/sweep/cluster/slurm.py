"""Asking SLURM about the jobs that have no connected worker: pending, starting, or exited."""

import os
import re
import subprocess
from typing import NamedTuple

from fieldfit.sweep.cluster.supervisor import WorkerSupervisor
from fieldfit.sweep.interrupts import SweepAbortedError

SQUEUE_COMMAND = ["squeue", "--me", "--all", "--noheader", "--format=%i %t %r"]
SQUEUE_TIMEOUT = 20.0
FIRST_QUERY_SECONDS, MAX_QUERY_SECONDS = 10.0, 300.0
"""squeue's manual warns against calling it in a loop, so the interval doubles after each query."""
PERMANENT_REASON = re.compile(
    r"PartitionTimeLimit|PartitionConfig|BadConstraints|DependencyNeverSatisfied"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|QOSMin\w+|(Assoc|QOS)Max\w+Per(Job|Node)\w*"
)
"""The pending reasons that only a different request resolves. `PartitionNodeLimit` is not one,
because nodes that are down or drained cause it too."""


class JobState(NamedTuple):
    code: str
    reason: str


class SlurmSupervisor(WorkerSupervisor):
    """Also detects jobs that exit before their workers connect, or that can never start.

    It calls `squeue` only while some job has no connected worker.
    """

    _waiting_job_ids: frozenset[str] = frozenset()
    _query_interval = _next_query_at = 0.0

    def _find_dead_workers(self, now: float) -> dict[int, str]:
        reasons = super()._find_dead_workers(now)
        job_ids = {
            index: handle.server.job_id
            for index, handle in enumerate(self.handles)
            if handle.startup.done() and not handle.startup.exception()
            if handle.last_seen_at != now
        }
        if not self._is_query_due(frozenset(job_ids.values()), now):
            return reasons
        try:
            jobs = _query_jobs()
        except OSError, subprocess.SubprocessError:  # the controller is busy
            return reasons
        self._check_pending([jobs[job_id] for job_id in job_ids.values() if job_id in jobs])
        exited = {index: "has exited" for index, job_id in job_ids.items() if job_id not in jobs}
        return exited | reasons

    def _is_query_due(self, waiting_job_ids: frozenset[str], now: float) -> bool:
        if waiting_job_ids - self._waiting_job_ids:
            is_scheduled = self._waiting_job_ids and self._next_query_at < now + FIRST_QUERY_SECONDS
            self._query_interval = FIRST_QUERY_SECONDS
            self._next_query_at = self._next_query_at if is_scheduled else now + FIRST_QUERY_SECONDS
        self._waiting_job_ids = waiting_job_ids
        if not waiting_job_ids or now < self._next_query_at:
            return False
        self._query_interval = min(2 * self._query_interval, MAX_QUERY_SECONDS)
        self._next_query_at = now + self._query_interval
        return True

    def _check_pending(self, states: list[JobState]) -> None:
        """Note why jobs are pending, and abort if none of them can ever start."""
        reasons = [state.reason for state in states if state.code == "PD"]
        listed = ", ".join(sorted(set(reasons)))
        self.pending_reason = f"SLURM jobs are pending: {listed}." if reasons else ""
        if len(reasons) == len(self.handles) and all(map(PERMANENT_REASON.fullmatch, reasons)):
            raise SweepAbortedError(
                f"{self.pending_reason} They can never start: change `options` in the cluster file."
            )


def _query_jobs() -> dict[str, JobState]:
    """Return this user's jobs by ID, ignoring filters such as `SQUEUE_PARTITION`."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    process = subprocess.run(
        SQUEUE_COMMAND,
        capture_output=True,
        text=True,
        check=True,
        timeout=SQUEUE_TIMEOUT,
        env=environment,
    )
    rows = (line.split(None, 2) for line in process.stdout.splitlines())
    return {job_id: JobState(code, reason) for job_id, code, reason in rows}
