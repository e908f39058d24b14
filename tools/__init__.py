"""Generators of test checkpoints and of the miniature model. Run them as `python -m tools.NAME`."""
