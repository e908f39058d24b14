"""One file per command: options and display."""
