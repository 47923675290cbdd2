"""Fused CUDA kernels. Each `.cu` file is launched by the module of the same name."""
