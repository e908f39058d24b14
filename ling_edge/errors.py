class LingEdgeError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""


class Setback(LingEdgeError):
    """The input is sound, and the same command may succeed later."""
