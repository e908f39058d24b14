"""Threaded vector kernels in Numba, compiled for the host on first import and cached."""
