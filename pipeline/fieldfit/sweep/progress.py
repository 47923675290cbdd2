"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import re
import sys
import time
from collections import Counter
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from fieldfit.formatting import escape_control_characters, format_count

if TYPE_CHECKING:
    import rich.progress

MIN_LINE_SECONDS = 5.0  # the interval between lines is a tenth of the elapsed time, within these
MAX_LINE_SECONDS = 300.0
MAX_REPEATED_MESSAGES = 3


class Progress:
    """Counts the runs of one stage. Messages and failures are printed even if not `is_enabled`."""

    def __init__(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self.worker_count = 0
        self.counts, self.total, self.title = Counter[str](), 0, ""
        self._reason_counts = Counter[str]()
        self._bar: rich.progress.Progress | None = None
        self._started_at = self._next_line_at = 0.0
        self._initial_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish_stage()

    def start_stage(self, title: str, total: int, initial_counts: Counter[str]) -> None:
        """Start a stage of `total` steps, of which `initial_counts` already have a status."""
        self.finish_stage()
        self.title, self.total, self.counts = title, total, initial_counts
        self._started_at, self._initial_count = time.monotonic(), initial_counts.total()
        self._next_line_at = self._started_at + MIN_LINE_SECONDS
        if self.is_enabled and sys.stderr.isatty():
            from rich import console, progress

            columns = (
                progress.BarColumn(24),
                progress.TextColumn("{task.description}", markup=False),
            )
            self._bar = progress.Progress(*columns, console=console.Console(stderr=True))
            self._bar.add_task(self._format_line(), total=total, completed=self._initial_count)
            self._bar.start()

    def advance(self, status_counts: Counter[str]) -> None:
        self.counts += status_counts
        now = time.monotonic()
        if self._bar:
            [task_id] = self._bar.task_ids
            self._bar.update(
                task_id, completed=self.counts.total(), description=self._format_line()
            )
        elif self.is_enabled and self.total and now >= self._next_line_at:
            self.print_message(self._format_line())
            interval = (now - self._started_at) / 10
            self._next_line_at = now + min(MAX_LINE_SECONDS, max(MIN_LINE_SECONDS, interval))

    def finish_stage(self) -> None:
        if self._bar:
            self._bar.stop()
        elif self.is_enabled and self.total:
            self.print_message(self._format_line())
        self._bar, self.total = None, 0

    def estimate_remaining_seconds(self) -> float | None:
        """Extrapolate from the steps finished in this stage. Return None if there are none."""
        finished_count = self.counts.total() - self._initial_count
        if not finished_count:
            return None
        remaining_count = self.total - self.counts.total()
        return (time.monotonic() - self._started_at) * remaining_count / finished_count

    def print_message(self, text: str) -> None:
        lines = map(escape_control_characters, text.split("\n"))
        print(*lines, sep="\n", file=sys.stderr, flush=True)

    def report_failure(self, run: str, status: str, reason: str) -> None:
        """Print why `run` failed or is unconverged, up to `MAX_REPEATED_MESSAGES` times."""
        key = reason if status == "failed" else re.sub(r"\d[\d.e+-]*", "", reason)
        self._reason_counts[key] += 1
        if self._reason_counts[key] <= MAX_REPEATED_MESSAGES:
            outcome = "failed" if status == "failed" else "did not converge"
            self.print_message(f"{run} {outcome}: {reason}")
        elif self._reason_counts[key] == MAX_REPEATED_MESSAGES + 1:
            self.print_message(f"So did {run}. Further runs with that reason are only counted.")

    def _format_line(self) -> str:
        parts = [f"{self.title}: {self.counts['done']:,} of {self.total:,} done"]
        parts += [f"{self.counts[s]:,} {s}" for s in ("unconverged", "failed") if self.counts[s]]
        if self.worker_count:
            parts.append(format_count(self.worker_count, "worker"))
        if seconds := self.estimate_remaining_seconds():
            parts.append(f"{timedelta(seconds=round(seconds))} left")
        elif self.counts.total() == self.total:
            parts.append(f"in {time.monotonic() - self._started_at:.1f} s")
        return ", ".join(parts)
