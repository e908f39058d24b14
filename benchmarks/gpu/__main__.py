"""Runs the rows of the GPU benchmark."""

from benchmarks.gpu.rows import main

main()
