"""Conversations: the template, the tokenizer and reading replies."""
