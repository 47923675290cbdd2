import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def fixtures(tmp_path_factory):
    """The stores of format 1 that `write_format_1_fixtures.py` wrote. No test may change them."""
    directory = tmp_path_factory.mktemp("format_1")
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory
