"""The operations that a backend supplies: float32 torch (reference), Numba (cpu) and Triton (cuda)."""
