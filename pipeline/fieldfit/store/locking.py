"""A store's directory: locking it, and replacing it without harming anything else."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fieldfit.atomic import sync_directories
from fieldfit.errors import InputError
from fieldfit.store.metadata import read_attributes, read_token

LOCK_TIMEOUT_SECONDS = 0.5
"""Long enough to outlast the probe of `is_being_written`."""


def get_sibling_path(store: Path, purpose: str) -> Path:
    """Return a hidden path next to `store`, for the process that holds its lock."""
    return store.with_name(f".{store.name}.fieldfit-{purpose}")


def has_store(path: Path) -> bool:
    """Whether `path` is a store, even a damaged one. Raises if it holds anything else."""
    if (read_token(path) and (path / "status").is_dir()) or read_attributes(path) is not None:
        return True
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(
            f"{path} exists and is not a fieldfit store, so it is never overwritten. "
            "Choose another output, or remove it yourself."
        )
    return False


def is_being_written(store: str | os.PathLike[str]) -> bool:
    """Whether a running process holds the lock of `store`."""
    lock_path = get_sibling_path(Path(store).expanduser().resolve(), "lock")
    if lock_path.exists():
        try:
            with FileLock(lock_path, blocking=False):
                pass
        except Timeout:
            return True
        except OSError:  # the directory belongs to another user
            pass
    return False


@contextmanager
def lock_store(store: Path) -> Iterator[None]:
    """Exclude other writers. The lock ends with its process.

    On a file system without `flock`, filelock uses the existence of the lock file instead, and
    breaks a lock whose process has ended on the same host. So only filelock may create that file.
    """
    lock_path = get_sibling_path(store, "lock")
    lock = FileLock(lock_path, timeout=LOCK_TIMEOUT_SECONDS)
    new_directories = [directory for directory in store.parents if not directory.exists()]
    try:
        store.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        if not isinstance(error, Timeout) or not lock_path.exists():
            reason = error.strerror or "no file can be created there"
            raise InputError(f"Cannot write to {store}: {reason}. Choose another output.") from None
        raise InputError(
            f"Another process is writing to {store}. Wait for it, stop it, or choose another "
            f"output. `fieldfit status` shows its progress. If it has ended, remove {lock_path}."
        ) from None
    try:
        sync_directories(directory.parent for directory in new_directories)
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()
        lock.release()
        for directory in new_directories:
            with suppress(OSError):  # it is empty only if the workflow was refused
                directory.rmdir()


@contextmanager
def replace_directory_atomically(store: Path) -> Iterator[Path]:
    """Yield a directory in which to create a store. It then replaces any store at `store`."""
    new_path, old_path = get_sibling_path(store, "new"), get_sibling_path(store, "old")
    try:
        for path in (new_path, old_path):
            shutil.rmtree(path, ignore_errors=True)
        yield new_path
        if has_store(store):
            store.rename(old_path)
        new_path.replace(store)
        sync_directories([store.parent])
    finally:
        if old_path.exists() and not store.exists():
            old_path.rename(store)
        for path in (new_path, old_path):
            shutil.rmtree(path, ignore_errors=True)
