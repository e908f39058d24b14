"""The guide that keeps a reply well formed, and the grammars and masks that it uses."""
