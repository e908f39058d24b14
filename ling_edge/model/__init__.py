"""Ling 3.0, written once over the operations of a backend."""
