"""`cupy.RawKernel` on the host: the same source, built by g++ and given checked arguments."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from cupy_double.array import ndarray
from cupy_double.cost import record_cost

DTYPES = {
    "double": np.float64,
    "long long int": np.int64,
    "long long unsigned int": np.int64,
    "Complex": np.complex128,
}


@cache
def compile_library(code):
    exports = "".join(f"EXPORT({name})\n" for name in re.findall(r"^KERNEL (\w+)", code, re.M))
    shim = Path(__file__).with_name("cuda_on_host.h")
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernels.so")
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-include", shim, "-o", library]
        subprocess.run(["g++", *flags, "-xc++", "-"], input=code + exports, text=True, check=True)
        return ctypes.PyDLL(library)  # which keeps the interpreter's lock: the shim has globals


class RawKernel:
    def __init__(self, code, name):
        describe = getattr(compile_library(code), f"describe_{name}")
        describe.restype = ctypes.c_char_p
        self.parameters = re.search(r"{(.*)}", describe().decode())[1].split(", ")
        self.name, self.run = name, getattr(compile_library(code), f"run_{name}")
        self.run.restype = ctypes.c_bool

    def __call__(self, grid, block, args):
        (blocks,), (x, y) = grid, block
        assert 0 < blocks < 2**31 and 0 < x * y <= 1024 and x * y % 32 == 0
        words = np.array(
            [encode_argument(*pair) for pair in zip(self.parameters, args, strict=True)]
        )
        addresses = words.ctypes.data + 8 * np.arange(len(words))
        converged = self.run(blocks, x, y, ctypes.c_void_p(addresses.ctypes.data))
        assert converged, f"some threads of {self.name} missed a reduction, which hangs a GPU"
        record_cost(f"kernel {self.name}", sum(a.nbytes for a in args if isinstance(a, ndarray)))


def encode_argument(parameter, value):
    """Return an argument's 64 bits. CuPy checks nothing here: a wrong type is garbage."""
    dtype = DTYPES[parameter.removeprefix("const ").removesuffix("*")]
    if not parameter.endswith("*"):
        assert np.isscalar(value) and np.asarray(value).dtype == dtype, (parameter, value)
        return np.asarray(value).view(np.int64)
    if value is None:
        return 0
    assert isinstance(value, ndarray) and value.dtype == dtype, (parameter, type(value))
    assert value.flags.c_contiguous, "a raw kernel ignores strides"
    return value.host.ctypes.data
