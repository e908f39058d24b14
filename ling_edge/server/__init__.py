"""The OpenAI protocol over a loaded model."""
