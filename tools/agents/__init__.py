"""Runs real coding agents against the server. See docs/agents.md."""
