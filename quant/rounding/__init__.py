"""Rounding float weights to a scheme: GPTQ, its grids, and quanto's baseline."""
