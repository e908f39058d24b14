"""Launches the kernels: their settings, their overlap, CUDA graphs and the cache of compiled code."""
