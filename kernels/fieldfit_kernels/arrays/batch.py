"""Operations on the leading axis, whose members are independent problems."""

from dataclasses import is_dataclass, replace
from typing import Any

from fieldfit_kernels.arrays.threads import run_threaded
from fieldfit_kernels.backend import Array, is_on_host, namespace
from fieldfit_kernels.cuda import passes as cuda


def select_members[T](batched: T, members: Array) -> T:
    """Index the batch axis of `batched` by `members`: an array, or all arrays in a dataclass."""
    value: Any = batched
    if is_dataclass(value) and not isinstance(value, type):
        fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
        selected = {name: select_members(field, members) for name, field in fields.items()}
        if any(selected[name] is not field for name, field in fields.items()):
            value = replace(value, **selected)
    elif getattr(value, "ndim", 0) and hasattr(value, "dtype"):
        value = value[members]
    return value  # type: ignore[no-any-return]


def dot(first: Array, second: Array, ndim: int) -> Array:
    """Return the inner product of `first` and `second` over the last `ndim` axes."""
    if not is_on_host(first):
        return cuda.dot(first, second, ndim)
    first, second = (array.reshape(*array.shape[:-ndim], -1) for array in (first, second))
    return namespace(first).vecdot(first, second)


def sum_trailing_axes(array: Array, ndim: int) -> Array:
    """Return the sum of `array` over its last `ndim` axes."""
    return (
        array.sum(axis=tuple(range(-ndim, 0))) if is_on_host(array) else cuda.dot(array, None, ndim)
    )


def multiply_add(factor: Array, change: Array, base: Array, out: Array | None = None) -> Array:
    """Return `factor` · `change` + `base` in the shape of `change`. `out` may be either array."""
    xp = namespace(change)
    is_fusable = base.shape == change.shape and (out is None or out.flags.c_contiguous)
    if is_fusable and not is_on_host(change) and getattr(factor, "ndim", 0):
        return cuda.multiply_add(factor, change, base, out)
    product = run_threaded(xp.multiply, change, factor, out=change if out is change else None)
    return run_threaded(xp.add, product, base, out=product if out is None else out)


def append_axes(values: Array, ndim: int) -> Array:
    """Add `ndim` trailing axes of length 1 to `values`, to broadcast over a lattice."""
    return values.reshape(values.shape + (1,) * ndim)
