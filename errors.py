"""The two failures that are expected, and so get one line in place of a traceback."""


class InputError(ValueError):
    """Something the user can put right. The message names the cause and the remedy."""


class Diverged(ArithmeticError):
    """A run's weights or outputs stopped being finite."""
