"""The offline toolchain: reading releases, calibration, rounding, accuracy reports and export."""
