"""The reply parser, which is fed tokens and emits events."""
