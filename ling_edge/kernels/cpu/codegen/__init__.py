"""Turns Python functions into native vector code for this processor."""
