"""Choosing the device, with a mock of NVML."""

import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
from typer.testing import CliRunner

import fieldfit as ff
from fieldfit.cli import app
from fieldfit_kernels import backend, driver
from fieldfit_kernels.backend import DeviceError, list_usable_gpus, resolve_device

TWO_H100 = [(9, 0), (9, 0)]


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """Return a function that installs GPUs of the given compute capabilities in a mock of NVML."""

    def install_gpus(capabilities, cuda_version=13000, compute_mode=0):
        functions = {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlSystemGetCudaDriverVersion": lambda: cuda_version,
            "nvmlDeviceGetCount": lambda: len(capabilities),
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetUUID": lambda index: f"GPU-{'ac'[index]}123",
            "nvmlDeviceGetCudaComputeCapability": lambda index: capabilities[index],
            "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(total=2**36),
            "nvmlDeviceGetComputeMode": lambda _: compute_mode,
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, name, function)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    caches = (driver.query_gpus, list_usable_gpus, backend.import_gpu_module)
    for cached in caches:
        cached.cache_clear()
    yield install_gpus
    for cached in caches:
        cached.cache_clear()


@pytest.fixture
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


def test_auto_is_silent_where_there_is_no_gpu(monkeypatch, no_cupy, caplog):
    error = pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=error))
    assert resolve_device("auto") == "cpu"
    assert not caplog.records


def test_auto_says_once_in_one_line_that_a_gpu_lacks_cupy(machine, no_cupy, caplog):
    machine(TWO_H100)
    assert [ff.fit({"y": [1.0, 2.5, 4.2]}, y="y").device for _ in range(2)] == ["cpu", "cpu"]
    (line,) = caplog.messages
    assert "\n" not in line
    assert "using the CPU" in line
    assert 'pip install "cupy-cuda13x[ctk]"' in line


@pytest.mark.parametrize(("grid", "expected"), [(8, "cpu"), (9, "gpu")])
def test_auto_uses_the_gpu_only_for_a_large_lattice(double, machine, monkeypatch, grid, expected):
    machine(TWO_H100)
    monkeypatch.setattr("fieldfit.fitting.batch.MAX_CELLS_ON_CPU", 64)
    table = {"x": [0.3, 0.1, 0.7], "y": [1.0, 2.5, 4.2]}
    assert ff.fit(table, x="x", y="y", grid=grid).device == expected
    assert list_usable_gpus.cache_info().misses == (expected == "gpu")


def test_the_command_line_keeps_a_small_fit_on_the_cpu_too(double, machine, tmp_path):
    machine(TWO_H100)
    (file := tmp_path / "rows.csv").write_text("y\n1.0\n2.5\n4.2\n")
    result = CliRunner().invoke(app, ["fit", str(file), "-y", "y", "-o", str(tmp_path / "store")])
    assert result.exit_code == 0
    assert ff.open(tmp_path / "store").table().device.tolist() == ["cpu"]


def test_asking_for_a_gpu_without_cupy_says_what_to_install(no_cupy):
    with pytest.raises(ff.InputError, match=r"CuPy is not installed.*pip install.*device='cpu'"):
        ff.fit({"y": [1.0, 2.5, 4.2]}, y="y", device="gpu")


def test_a_missing_cuda_library_is_found_before_any_fit(double, monkeypatch):
    def without_cufft(name):
        if name.endswith("fft"):
            raise ImportError("Failure finding libcufft.so\n  listdir: ...")
        return double.module(name)

    monkeypatch.setattr(backend, "import_gpu_module", without_cufft)
    backend._try_libraries.cache_clear()
    with pytest.raises(DeviceError, match=r"libcufft\.so listdir.*\[ctk\]"):
        resolve_device("gpu")


def test_the_real_cupy_without_a_gpu_is_an_error(monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    script = """
import sys
from fieldfit_kernels import backend, solve
print(backend.resolve_device("auto"), "cupy" in sys.modules)
backend.resolve_device("gpu")
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "cpu False\n"
    assert "DeviceError: device='gpu', but CuPy cannot run on a GPU" in run.stderr


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, ["0", "1"]),
        ("1", ["1"]),
        ("GPU-c, 0", ["GPU-c", "0"]),
        ("", []),
        ("1,-1,0", ["1"]),
        ("0,1,2,3", ["0", "1"]),
        ("2,0", []),
        ("GPU-b", []),
    ],
)
def test_only_the_gpus_that_the_user_allows_are_used(
    double, machine, monkeypatch, variable, expected
):
    machine(TWO_H100)
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert list_usable_gpus() == expected
    assert resolve_device("auto") == ("gpu" if expected else "cpu")


def test_an_unknown_device_is_an_error():
    with pytest.raises(DeviceError, match="device='cuda' is not valid"):
        resolve_device("cuda")


@pytest.mark.parametrize(
    ("capabilities", "cuda_version", "expected"),
    [
        (TWO_H100, 13020, "cuda13"),
        (TWO_H100, 12080, "cuda12"),
        (TWO_H100, 14000, "cuda13"),
        ([(7, 5), (7, 0)], 13000, "cuda12"),
        (TWO_H100, 11080, ""),
        ([], 13000, ""),
    ],
)
def test_cuda_extra_suits_driver_and_oldest_gpu(machine, capabilities, cuda_version, expected):
    machine(capabilities, cuda_version)
    assert driver.select_cuda_extra() == expected


@pytest.mark.parametrize(
    ("compute_mode", "expected"),
    [(pynvml.NVML_COMPUTEMODE_DEFAULT, 2**36), (pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, 0)],
)
def test_exclusive_gpu_is_not_shared(machine, compute_mode, expected):
    machine(TWO_H100, compute_mode=compute_mode)
    assert driver.get_shareable_gpu_bytes() == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [("CUFFT_ALLOC_FAILED", MemoryError), ("CUFFT_EXEC_FAILED", RuntimeError)],
)
def test_library_allocation_failure_is_a_memory_error(message, expected):
    with pytest.raises(expected), backend.convert_memory_errors():
        raise RuntimeError(message)
