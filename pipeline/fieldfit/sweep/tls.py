"""Keeping the failure of one TLS connection from closing all the others in its process.

After a write to a dead peer, CPython leaves the error in OpenSSL's queue for that thread, and
raises it again for healthy sockets (https://github.com/python/cpython/issues/148594). Dask has all
its connections on one thread, so one worker's death would cut off the driver and the other workers.
"""

import ssl
import sys
from contextlib import suppress

from tornado.iostream import IOStream, SSLIOStream

LAST_AFFECTED_PYTHON = (3, 15)
"""The fault is present in 3.14 and 3.15. tests/sweep/test_tls.py fails if a later one has it."""


def dask_setup(server: object = None) -> None:
    """Patch Tornado in this process. The name lets Dask's `--preload` call it too."""
    if sys.implementation.name == "cpython" and sys.version_info[:2] <= LAST_AFFECTED_PYTHON:
        SSLIOStream.close_fd = _close_and_clear_errors  # type: ignore[method-assign, assignment]


def _close_and_clear_errors(stream: SSLIOStream) -> None:
    """Tornado closes a stream as soon as it fails, before it uses another."""
    IOStream.close_fd(stream)
    with suppress(ssl.SSLError):  # `ssl` has no call that empties the queue, but this error does
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
