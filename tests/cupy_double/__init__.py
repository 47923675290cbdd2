"""A strict test double of CuPy, which runs the GPU path on a CPU and counts what it costs.

Its arrays do not mix with NumPy's. It has only the functions and arguments that the installed
CuPy has. It builds the CUDA kernels with g++, and runs them thread by thread.
"""

from cupy_double.cost import count_costs
from cupy_double.modules import module

__all__ = ["count_costs", "module"]
