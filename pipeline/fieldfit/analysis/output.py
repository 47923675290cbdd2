"""The files that commands write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fieldfit.atomic import open_atomic
from fieldfit.errors import InputError


@contextmanager
def open_output_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` once it is complete. A device or pipe is written to."""
    target = path.expanduser()
    try:
        is_stream = target.exists() and not target.is_file()  # such as /dev/null
        with target.open("wb") if is_stream else open_atomic(target.resolve()) as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another output.") from None
