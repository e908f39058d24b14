"""The offline toolchain: reading releases, rounding, and accuracy reports."""
