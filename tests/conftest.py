"""Fixtures that run a test on NumPy, on the double of CuPy, and on a GPU where there is one."""

import shutil

import pytest
from hypothesis import HealthCheck, settings

from fieldfit_kernels import backend

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("repeatable")

collect_ignore = ["cupy_double"]
GPU_PARAMS = ["double", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture
def double(monkeypatch):
    """Substitute the double for CuPy, so that `device="gpu"` runs on it."""
    pytest.importorskip("cupy", reason="the double is checked against CuPy, which is missing")
    if not shutil.which("g++"):
        pytest.skip("the double builds the CUDA kernels with g++, which is missing")
    import cupy_double

    monkeypatch.setattr(backend, "import_gpu_module", cupy_double.module)
    return cupy_double


def _resolve_test_device(request):
    if request.param == "double":
        request.getfixturevalue("double")
    elif request.param == "gpu" and not backend.list_gpus():
        pytest.skip("there is no GPU")
    return backend.resolve_device("cpu" if request.param == "cpu" else "gpu")


@pytest.fixture(params=["cpu", *GPU_PARAMS])
def device(request):
    """The `device` argument for each way of running."""
    return _resolve_test_device(request)


@pytest.fixture
def xp(device):
    """The array namespace for each way of running."""
    return backend.get_device_namespace(device)


@pytest.fixture(params=GPU_PARAMS)
def gpu(request):
    """The array namespace of the double, and of a real GPU."""
    return backend.get_device_namespace(_resolve_test_device(request))
