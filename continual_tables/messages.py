"""The two failures that get one line in place of a traceback, warnings, and values as text."""

import sys
from functools import cache
from typing import Any

import torch


class InputError(ValueError):
    """Something the user can put right. The message names the cause and the remedy."""


class Diverged(ArithmeticError):
    """A run's weights or outputs stopped being finite."""


def out_of_memory(error: BaseException) -> bool:
    signs = ("allocate memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


@cache
def say_once(warning: str) -> None:
    print(printable(f"Warning: {warning}"), file=sys.stderr, flush=True)


def choose(what: str, name: object, choices: dict[Any, Any]) -> Any:
    if name not in choices:
        raise InputError(f"There is no {what} {name!r}. Use one of {', '.join(map(repr, choices))}.")
    return choices[name]


def as_text(value: Any) -> str:
    """As --set reads it."""
    if isinstance(value, tuple | list):
        return f"[{','.join(map(as_text, value))}]"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def as_words(values: dict[str, Any]) -> list[str]:
    return [f"{name}={as_text(value)}" for name, value in values.items()]
