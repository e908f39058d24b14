"""Conversations: the template, the tokenizer, grammars, and the reading of replies."""
