"""Runs the command as `python -m ling_edge.cli`."""

from ling_edge.cli.main import main

main()
