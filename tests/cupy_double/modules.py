"""Stand-ins for `cupy` and `cupyx.scipy`. A name exists only if the installed CuPy has it."""

import atexit
import importlib
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from unittest import mock

import cupy
import numpy as np
from scipy import linalg

from cupy_double.array import apply_ufunc, call_on_host, iter_leaves, ndarray, unwrap, wrap_routine
from cupy_double.cost import record_cost
from cupy_double.raw_kernel import RawKernel

HOST_FUNCTIONS = {"broadcast_shapes", "finfo", "iinfo", "dtype", "result_type", "shape", "ndim"}


def import_real_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:  # cuBLAS is large, and a signature can be read without it
        with mock.patch.dict(vars(cupy.cuda), cublas=None):
            return importlib.import_module(name)


class Module:
    def __init__(self, name):
        self.__name__ = name
        self._real = import_real_module(name)
        self._host = importlib.import_module(name.replace("cupyx.", "").replace("cupy", "numpy"))

    def __getattr__(self, name):
        real, path = getattr(self._real, name), f"{self.__name__}.{name}"
        attribute = OVERRIDES[path] if path in OVERRIDES else self._make_counterpart(name, real)
        setattr(self, name, attribute)
        return attribute

    def _make_counterpart(self, name, real):
        host = getattr(self._host, name)
        if isinstance(real, ModuleType):
            return module(f"{self.__name__}.{name}")
        if isinstance(host, np.ufunc):
            return partial(apply_ufunc, name, host)
        if isinstance(host, type) or not callable(host) or name in HOST_FUNCTIONS:
            return host
        return wrap_routine(name, HOST_REPLACEMENTS.get(name, host), real)


module = cache(Module)


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a if dtype is None else a.astype(dtype, copy=False)
    on_device = [isinstance(part, ndarray) for part in iter_leaves([a])]
    if any(on_device) and not all(on_device):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")
    record_cost("upload", launches=int(any(on_device)), uploads=int(not any(on_device)))
    return ndarray(np.array(unwrap(a), dtype))


def array(obj, dtype=None):
    return obj.astype(dtype or obj.dtype) if isinstance(obj, ndarray) else asarray(obj, dtype)


def empty(shape, dtype=float):
    """Costs no launch, and is filled with NaN or -1 so that an unwritten entry is detected."""
    return ndarray(np.full(shape, np.nan if np.dtype(dtype).kind in "fc" else -1).astype(dtype))


def empty_like(prototype, dtype=None):
    return empty(prototype.shape, dtype or prototype.dtype)


def ascontiguousarray(a, dtype=None):
    if not isinstance(a, ndarray):
        raise TypeError(f"Argument 'a' has incorrect type {type(a)}")
    return call_on_host("ascontiguousarray", np.ascontiguousarray, (a, dtype), {})


def cholesky(a):
    """A failure is silent, and may leave something that looks like a factor."""
    if a.ndim > 2:
        return np.stack([cholesky(matrix) for matrix in a])
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        return np.tril(np.abs(a))


def solve_triangular(a, b, **options):
    if a.shape[:-2] != b.shape[: a.ndim - 2]:
        raise ValueError("incompatible batch count")
    if a.ndim > 2:
        return np.stack([solve_triangular(*pair, **options) for pair in zip(a, b, strict=True)])
    return linalg.solve_triangular(a, b, **{**options, "check_finite": False})


class Device:
    mem_info = (80 * 10**9, 80 * 10**9)  # an H100

    def synchronize(self):
        record_cost("synchronize", launches=0, round_trips=1)


class Generator:
    def __init__(self, seed=None):
        self._host = np.random.default_rng([1, seed])  # CuPy's numbers are not NumPy's

    def __getattr__(self, name):
        method = wrap_routine(
            name, getattr(np.random.Generator, name), getattr(REAL_GENERATOR, name)
        )
        return partial(method, self._host)


@cache
def get_plan_cache():
    atexit.register(get_plan_cache.cache_clear)  # it cannot be freed once CuPy's modules are gone
    return cupy.fft._cache.PlanCache(dev=0)


REAL_GENERATOR = cupy.random.Generator
HOST_REPLACEMENTS = {"cholesky": cholesky, "solve_triangular": solve_triangular}
OVERRIDES = {
    **{f"cupy.{f.__name__}": f for f in (asarray, array, empty, empty_like, ascontiguousarray)},
    "cupy.ndarray": ndarray,
    "cupy.RawKernel": RawKernel,
    "cupy.random": SimpleNamespace(default_rng=Generator),
    "cupy.cuda": SimpleNamespace(Device=Device),
    "cupy.get_default_memory_pool": lambda: SimpleNamespace(free_bytes=lambda: 0),
    "cupy.fft.config": SimpleNamespace(get_plan_cache=get_plan_cache),
}
