class LingEdgeError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""
