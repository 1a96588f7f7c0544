"""Operators with a plain PyTorch or SciPy reference implementation and per-device kernels. None needs a build step."""
