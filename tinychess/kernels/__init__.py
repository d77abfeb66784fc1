"""Numba and GPU kernels, and the tracer that substitutes them into a model's `forward`. They import no model."""
