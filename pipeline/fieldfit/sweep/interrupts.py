"""The errors and signals that end a sweep early. None of them loses a finished run."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fieldfit.errors import InputError

RESUME_HINT = "Finished runs are kept: run the workflow again to resume."


class SweepAbortedError(RuntimeError):
    """An error that is caused by no run and would affect all of them, such as a full disk."""


class FileNotVisibleError(Exception):
    """A worker did not find a data file. Only the driver can tell whether it exists."""

    def __init__(self, host: str, file: Path) -> None:
        super().__init__(host, file)
        self.host, self.file = host, file


@contextmanager
def abort_on_write_error(store: Path) -> Iterator[None]:
    """Convert an `OSError` to a `SweepAbortedError` that names `store`."""
    try:
        yield
    except OSError as error:
        raise SweepAbortedError(
            f"Cannot write to {store}: {error.strerror or error}. Free space on its disk, or check "
            f"its permissions. {RESUME_HINT}"
        ) from error


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Handle SIGTERM (a queue's time limit) and SIGHUP (a closed terminal) like Ctrl-C."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = [s for s in signal.Signals if is_main_thread and s.name in ("SIGTERM", "SIGHUP")]
    unhandled = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def describe_error(error: Exception) -> str:
    """Return the `message` of runs that failed with `error`."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError):  # CuPy's is one too
        return "Out of memory. Use a coarser grid, or workers with more memory."
    return f"{type(error).__name__}: {error}"
