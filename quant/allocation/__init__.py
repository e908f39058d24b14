"""Decides which tensor gets which scheme."""
