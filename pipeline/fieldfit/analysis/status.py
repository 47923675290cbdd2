"""The progress of a store, and its failed and unconverged runs grouped by reason."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from fieldfit.formatting import escape_control_characters, format_count
from fieldfit.store.locking import is_being_written
from fieldfit.store.reader import Store, describe_run

MAX_REASONS_SHOWN = 10
TRAINING_ROWS_NOTICE = (
    "This store holds the training rows (x, y and weights), which fits with categorical columns "
    "or more than two x need. Share it only as you would share the data."
)
NUMBER_PATTERN = re.compile(r"\d[\d.,e+-]*")


@dataclass(frozen=True)
class FailureGroup:
    """The runs that failed, or did not converge, for one reason."""

    status: str
    reason: str
    count: int
    examples: list[str]

    @property
    def runs(self) -> str:
        omitted = self.count - len(self.examples)
        return "; ".join(self.examples) + (f" and {omitted:,} more" if omitted else "")


def group_failures(store: Store) -> list[FailureGroup]:
    """Return the failed and unconverged runs by reason, the commonest first."""
    status, message = store.read_scalar("status").ravel(), store.read_scalar("message").ravel()
    groups = defaultdict[tuple[str, str], list[int]](list)
    for run_number in np.flatnonzero((status == "failed") | (status == "unconverged")).tolist():
        # Messages of unconverged runs are grouped without their step counts and residuals.
        kind = (
            message[run_number]
            if status[run_number] == "failed"
            else NUMBER_PATTERN.sub("", message[run_number])
        )
        groups[status[run_number], kind].append(run_number)
    failure_groups = []
    for run_numbers in sorted(groups.values(), key=len, reverse=True):
        examples = [
            describe_run(store.schema, store.get_run_index(run_number))
            for run_number in run_numbers[:3]
        ]
        reason = message[first := run_numbers[0]]
        reason = (
            reason if (message[run_numbers] == reason).all() else f"The first of them: {reason}"
        )
        failure_groups.append(FailureGroup(status[first], reason, len(run_numbers), examples))
    return failure_groups


def format_progress(store: Store) -> str:
    """Return a sentence or two on how many runs have each status."""
    counts = store.count_statuses()
    parts = ", ".join(f"{count:,} {status}" for status, count in counts.items() if count)
    text = f"{format_count(sum(counts.values()), 'run')}: {parts}."
    if is_being_written(store.path):
        return f"{text} The workflow is running."
    return f"{text} Run the workflow again to resume." if counts["pending"] else text


def format_status(store: Store) -> str:
    """Return the text that `fieldfit status` prints."""
    failure_groups = group_failures(store)
    lines = [format_progress(store)]
    has_regression = not all(view.has_tables for view in store.schema.views)
    if has_regression and store.read_scalar("kept").any():
        lines.append(TRAINING_ROWS_NOTICE)
    for group in failure_groups[:MAX_REASONS_SHOWN]:
        lines += ["", f"{group.count:,} {group.status}: {group.runs}", f"  {group.reason}"]
    if omitted := failure_groups[MAX_REASONS_SHOWN:]:
        lines += ["", f"`fieldfit report` lists {format_count(len(omitted), 'further reason')}."]
    return "\n".join(map(escape_control_characters, lines))
