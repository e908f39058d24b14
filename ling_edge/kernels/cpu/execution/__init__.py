"""Runs compiled kernels on the processor's cores."""
