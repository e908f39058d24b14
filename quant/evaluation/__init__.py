"""Measures what quantizing cost: the reference, the metrics and the reports."""
