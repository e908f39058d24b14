"""Development tools: test checkpoints, the miniature, offline compiles. Run them as `python -m tools.NAME`."""
