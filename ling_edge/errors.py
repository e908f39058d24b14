"""The errors that the command shows as one message, without a traceback."""


class LingEdgeError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""


class Setback(LingEdgeError):
    """The input is sound, and the same command may succeed later."""


class DamagedModel(LingEdgeError):
    """A model's files are not the ones that were written, or they changed while the model was running."""
