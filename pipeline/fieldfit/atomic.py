"""Atomic, durable writes: after a crash or a power cut, a path has its old or its new content."""

import errno
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

TEMPORARY_SUFFIX = ".partial"
IO_THREAD_COUNT = 16
"""Concurrent fsyncs share journal commits. On ext4, 16 threads took a fifth of the time of one."""
UNSUPPORTED_SYNC_ERRORS = (errno.EINVAL, errno.ENOTSUP, errno.EACCES)
"""What a directory's fsync gives on some network file systems, or without read permission."""

type FileContent = bytes | Callable[[], bytes]


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file, which replaces `path` if the block ends without an exception."""
    changed_directories = _create_directories([path.parent])
    with _open_replacement(path) as file:
        yield file
    sync_directories(changed_directories)


def replace_files(contents: Mapping[Path, FileContent]) -> None:
    """Replace each file atomically, in no particular order. All are durable on return.

    Parameters
    ----------
    contents
        Each file's bytes, or a function that returns them. Functions run on a pool of threads.
    """

    def replace_file(path: Path) -> None:
        content = contents[path]
        with _open_replacement(path) as file:
            file.write(content() if callable(content) else content)

    changed_directories = _create_directories({path.parent for path in contents})
    _run_concurrently(replace_file, contents)
    sync_directories(changed_directories)


def sync_directories(directories: Iterable[Path]) -> None:
    """Make the entries that were created, renamed or removed in `directories` durable."""
    _run_concurrently(_sync_directory, directories)


@contextmanager
def _open_replacement(path: Path) -> Iterator[BinaryIO]:
    temporary_path = path.with_name(f".{secrets.token_hex(12)}{TEMPORARY_SUFFIX}")
    try:
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def _create_directories(directories: Iterable[Path]) -> set[Path]:
    """Create missing `directories`. Return all of them, and each parent that gained an entry."""
    changed_directories = set(directories)
    for directory in sorted(changed_directories):
        if not directory.is_dir():
            missing = (path for path in (directory, *directory.parents) if not path.exists())
            changed_directories.update([path.parent for path in missing])
            directory.mkdir(parents=True, exist_ok=True)
    return changed_directories


def _sync_directory(directory: Path) -> None:
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED_SYNC_ERRORS:
            raise


def _run_concurrently(action: Callable[[Path], None], paths: Iterable[Path]) -> None:
    with ThreadPoolExecutor(IO_THREAD_COUNT) as executor:
        list(executor.map(action, paths))
