"""One adapter for each HTTP protocol."""
