"""The double rejects what CuPy rejects. With a GPU, the same tests run against CuPy."""

import numpy as np
import pytest

REJECTED_EXPRESSIONS = [
    "a + np.ones(3)",
    "np.ones(3) * a",
    "a * [1, 2, 3]",
    "np.asarray(a)",
    "xp.exp(np.ones(3))",
    "xp.sum([1.0, 2.0])",
    "xp.stack([a, np.ones(3)])",
    "xp.where(a > 0, a, np.ones(3))",
    "a.__setitem__(slice(3), np.ones(3))",
    "xp.errstate",
    "a.sum(where=a > 0)",
    "a.max(initial=0)",
    "a.take(xp.arange(2), mode='clip')",
    "xp.add(a, a, out=a, where=a > 0)",
    "xp.maximum.accumulate(a)",
    "range(a.argmax())",
    "xp.asarray([None])",
    "xp.random.default_rng(0).normal()",
]


@pytest.mark.parametrize("line", REJECTED_EXPRESSIONS)
def test_device_rejects_expression_that_numpy_accepts(gpu, line):
    eval(line, {"np": np, "xp": np, "a": np.ones(3)})
    with pytest.raises((TypeError, AttributeError, ValueError, NotImplementedError)):
        eval(line, {"np": np, "xp": gpu, "a": gpu.ones(3)})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a.reshape(2, 5).T[1:]", (0, 0, 0)),
        ("2 * a + a", (2, 400, 0)),
        ("float(a.sum())", (1, 88, 1)),
        ("a[a > 0]", (3, 250, 1)),
        ("xp.flatnonzero(a)", (1, 160, 1)),
    ],
)
def test_launches_bytes_and_round_trips_are_counted(double, line, expected):
    xp = double.module("cupy")
    names = {"xp": xp, "a": xp.ones(10)}
    with double.count_costs() as cost:
        eval(line, names)
    assert (cost.launches, cost.bytes, cost.round_trips) == expected


def test_kernel_rejects_wrong_dtype_strides_and_missed_barrier(double):
    xp = double.module("cupy")
    code = """#define KERNEL extern "C" __global__ void
KERNEL fill(double* out, long long count) {
    if (threadIdx.x >= count) return;
    __syncthreads();
    out[threadIdx.x] = 1;
}
"""
    fill, out = xp.RawKernel(code, "fill"), xp.zeros(64)
    for arguments in [(out, 32.0), (out[::2], 32), (out.astype(int), 32), (out, 5)]:
        with pytest.raises(AssertionError):
            fill((1,), (32, 1), arguments)
    out.fill(0)
    fill((1,), (32, 1), (out, 32))
    assert out.tolist() == [1] * 32 + [0] * 32
