"""Writes a portable model as a compressed-tensors checkpoint."""
