"""Triton kernels for sm_80 and newer."""
