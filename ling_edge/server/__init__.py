"""Serves a loaded model over the OpenAI API."""
