"""Writes a model folder and its card, and resumes an interrupted conversion."""
