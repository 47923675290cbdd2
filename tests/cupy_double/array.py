"""A device array. It holds a NumPy array, and allows only what `cupy.ndarray` does, or less."""

import inspect
import operator
from functools import cache

import cupy
import numpy as np

from cupy_double.cost import record_cost

SCALARS = (int, float, complex, np.number, np.bool_)
ROUND_TRIPS = {
    **dict.fromkeys(["nonzero", "flatnonzero", "argwhere", "unique", "compress", "extract"], 1),
    **dict.fromkeys(["sort", "argsort", "lexsort", "partition", "argpartition", "median"], 1),
    **dict.fromkeys(["quantile", "percentile", "nanmax", "nanmin", "logsumexp", "interp"], 1),
    **dict.fromkeys(["bincount", "histogram"], 2),
}
"""Routines that make the host wait, though they return a device array."""
HOST_PARAMETERS = {"shape", "axis", "repeats", "reps", "N", "num", "size", "newshape"}
"""Parameters that must be known on the host."""


class ndarray:
    __slots__ = ("host",)
    __array_ufunc__ = None

    def __init__(self, host):
        self.host = np.asarray(host)
        if self.host.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {self.host.dtype}")

    shape, ndim, size, dtype, nbytes, itemsize, flags = (
        property(operator.attrgetter(f"host.{name}"))
        for name in ("shape", "ndim", "size", "dtype", "nbytes", "itemsize", "flags")
    )

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use to_host.")

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(cupy.ndarray, name):
            raise AttributeError(f"cupy.ndarray has no {name!r}")
        if name in ("T", "mT", "real", "imag"):
            return ndarray(getattr(self.host, name))
        method = wrap_routine(name, getattr(np.ndarray, name), getattr(cupy.ndarray, name))
        return lambda *args, **kwargs: method(self, *args, **kwargs)

    def get(self):
        record_cost("get", launches=0, round_trips=1)
        return self.host.copy()

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[n] for n in range(len(self)))

    def __repr__(self):
        return f"device {self.host!r}"

    def __getitem__(self, key):
        key, advanced = _convert_index(key)
        if not advanced:
            return ndarray(self.host[key if any(k is ... for k in key) else (*key, ...)])
        result = ndarray(np.asarray(self.host[key], order="C"))
        record_cost("take", 2 * result.nbytes)
        return result

    def __setitem__(self, key, value):
        key, advanced = _convert_index(key)
        value, target = unwrap_operand(value), self.host[key]
        if isinstance(value, np.ndarray) and not advanced and _is_same_view(target, value):
            return
        self.host[key] = value
        record_cost("assign", target.nbytes + count_bytes([value]))


def _is_same_view(first, second):
    return first.__array_interface__ == second.__array_interface__


def _convert_index(key):
    """Return a NumPy index, and whether it gathers. A mask must be counted on the host."""
    key = key if isinstance(key, tuple) else (key,)
    arrays = [k for k in key if isinstance(k, ndarray | np.ndarray | list)]
    for part in arrays:
        if not isinstance(part, ndarray):
            record_cost("upload", launches=0, uploads=1)
        if np.asarray(unwrap(part)).dtype == bool:
            record_cost("mask", round_trips=1)
            if len(arrays) > 1:
                raise IndexError("CuPy takes a mask only as the one array in an index")
    return tuple(k.host if isinstance(k, ndarray) else k for k in key), bool(arrays)


def unwrap(value):
    if isinstance(value, list | tuple):
        return type(value)(map(unwrap, value))
    return value.host if isinstance(value, ndarray) else value


def unwrap_operand(value):
    if not isinstance(value, (ndarray, *SCALARS)):
        raise TypeError(f"Unsupported type {type(value)}")
    return unwrap(value)


def iter_leaves(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from iter_leaves(value)
        else:
            yield value


def count_bytes(values):
    """Return the bytes that arrays occupy, counting a broadcast axis once."""
    return sum(
        a[tuple(slice(None if step else 1) for step in a.strides)].nbytes
        for a in iter_leaves(values)
        if isinstance(a, np.ndarray)
    )


def call_on_host(name, function, args, kwargs):
    """Run a NumPy function on device arrays, and record its cost unless it only makes a view."""
    arguments = list(iter_leaves([*args, *kwargs.values()]))
    if any(isinstance(value, np.ndarray) for value in arguments):
        raise TypeError(f"{name} was given a NumPy array: Unsupported type {np.ndarray}")
    inputs, out = unwrap(args), kwargs.get("out")
    with np.errstate(all="ignore"):
        result = function(*inputs, **{key: unwrap(value) for key, value in kwargs.items()})
    arrays = [r for r in iter_leaves([result]) if isinstance(r, np.ndarray | np.generic)]
    sources = [value.host for value in arguments if isinstance(value, ndarray)]
    if out is None and arrays and any(np.may_share_memory(arrays[0], s) for s in sources):
        return _wrap(result, order=None)
    if arrays or result is None:
        size = (
            2 * result.nbytes
            if name == "take"
            else count_bytes([inputs, [*map(np.asarray, arrays)]])
        )
        round_trips = ROUND_TRIPS.get(name, name == "where" and len(args) == 1)
        copies = len(sources) if name in ("stack", "concatenate") and len(sources) <= 8 else 1
        record_cost(name, size, launches=copies, round_trips=round_trips)
    if name == "solve_triangular" and result.ndim == args[0].ndim:
        return _wrap(result.mT, order="C").mT
    return _wrap(result, order="C") if out is None else out


def _wrap(result, order):
    if isinstance(result, list | tuple):
        return [_wrap(part, order) for part in result] if result else result
    if isinstance(result, np.ndarray | np.generic):
        return ndarray(np.asarray(result, order=order))
    return result


@cache
def wrap_routine(name, function, real):
    """Return NumPy's function, limited to the arguments that CuPy's `real` one accepts."""
    parameters = _get_signature(real)

    def checked_function(*args, **kwargs):
        for key, value in parameters.bind(*args, **kwargs).arguments.items():
            if key in HOST_PARAMETERS and any(
                isinstance(part, ndarray) for part in iter_leaves([value])
            ):
                raise TypeError(f"{name} needs its {key} on the host")
            if name == "where" and key == "condition" and not isinstance(value, ndarray):
                raise TypeError("where needs a device array as its condition")
            if key in ("a", "x", "y", "array", "condition") and isinstance(value, list | tuple):
                raise TypeError(f"{name} needs a device array, not a {type(value).__name__}")
        return call_on_host(name, function, args, kwargs)

    return checked_function


def _get_signature(real):
    try:
        return inspect.signature(real)
    except ValueError:  # a compiled method, whose docstring opens with its signature
        line = real.__doc__.strip().splitlines()[0]
        names = line[line.index("(") + 1 : line.rindex(")")].split(", ")
        plain = [n.split("=")[0].split()[-1] + ("=None" if "=" in n else "") for n in names]
        return inspect.signature(eval(f"lambda {', '.join(plain)}: None"))


def apply_ufunc(name, function, *args, **kwargs):
    if unknown := set(kwargs) - {"out", "dtype", "casting"}:
        raise TypeError(f"Wrong arguments {unknown}")
    for value in args:
        unwrap_operand(value)
    if len(args) > function.nin:
        *args, kwargs["out"] = args
    return call_on_host(name, function, args, kwargs)


def _add_operators(symbol, function):
    name = function.__name__
    methods = {symbol: lambda *args: apply_ufunc(name, function, *args)}
    if function.nin == 2:
        methods[f"r{symbol}"] = lambda a, b: apply_ufunc(name, function, b, a)
        methods[f"i{symbol}"] = lambda a, b: apply_ufunc(name, function, a, b, out=a)
    for method_name, method in methods.items():
        if hasattr(cupy.ndarray, f"__{method_name}__"):
            setattr(ndarray, f"__{method_name}__", method)


OPERATORS = """add add  sub subtract  mul multiply  truediv divide  floordiv floor_divide
mod remainder  pow power  matmul matmul  and bitwise_and  or bitwise_or  xor bitwise_xor
lt less  le less_equal  gt greater  ge greater_equal  eq equal  ne not_equal
neg negative  pos positive  abs absolute  invert invert"""
for _symbol, _name in zip(*[iter(OPERATORS.split())] * 2, strict=True):
    _add_operators(_symbol, getattr(np, _name))
ndarray.__hash__ = None
