"""The two failures that are expected, and so get one line in place of a traceback, and warnings."""

import sys
from functools import cache


class InputError(ValueError):
    """Something the user can put right. The message names the cause and the remedy."""


class Diverged(ArithmeticError):
    """A run's weights or outputs stopped being finite."""


@cache
def _say_once(warning: str) -> None:
    print(f"Warning: {warning}", file=sys.stderr, flush=True)
