"""Quantize Ling 3.0 and run it on one GPU or a CPU."""
