"""--set: a row with other values for its settings, or for the keywords of its model and method."""

import ast
import inspect
import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import sources
from common import Row
from errors import InputError
from identity import _unbind

_Point = dict[str, Any]  # values by name, as the user wrote the name
_FORM = "--set takes NAME=VALUE or NAME=VALUE,VALUE with no spaces, and a tuple in brackets"


def _items(text: str) -> list[str]:
    """Split at the commas outside brackets."""
    return [item.strip() for item in re.split(r",(?![^\[(]*[\])])", text)]


def _parse(words: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for word in words:
        name, _, values = word.partition("=")
        if not all(_items(values)):
            raise InputError(f"{_FORM}, not {word!r}.")
        if axes.setdefault(name := name.replace("-", "_"), items := _items(values)) is not items:
            raise InputError(f"--set names {name} twice. Put its values after one name, with commas between.")
    return axes


def _settable(row: Row) -> dict[str, tuple[Any, Any]]:
    """The type and the value of each, by names such as "training.lr" and "model.width"."""
    found: dict[str, tuple[Any, Any]] = {}
    for part in ("training", "benchmark"):
        settings = getattr(row, part)
        found |= {
            f"{part}.{f.name}": (f.type, getattr(settings, f.name)) for f in fields(settings) if f.name != "stream"
        }
    for part, thing, given in (("model", row.model, 2), ("method", row.method, 1), ("stream", row.benchmark.stream, 3)):
        function, bound, keywords = _unbind(thing)
        with suppress(TypeError, ValueError):
            for p in list(inspect.signature(function).parameters.values())[given + len(bound) :]:
                if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name != "pretrained":
                    found[f"{part}.{p.name}"] = p.annotation, keywords.get(p.name, p.default)
        for name, value in keywords.items():
            found.setdefault(f"{part}.{name}", (None, value))  # it is taken by **options
    return {name: (_kind(hint, value), value) for name, (hint, value) in found.items()}


def _kind(hint: Any, value: Any) -> Any:
    """With no annotation, the present value tells. A whole number may stand where any number will do."""
    if hint not in (None, inspect.Parameter.empty) and not isinstance(hint, str):
        return hint
    return {bool: bool, int: int | float, float: float, str: str}.get(type(value), Any)


def _convert(text: str, kind: Any) -> Any:
    """Raises ValueError if the text is no value of that type."""
    inside = _items(text[1:-1]) if text[:1] + text[-1:] in ("[]", "()") else None
    if kind is Any:
        kind = NoneType | bool | int | float | str if inside is None else tuple[Any, ...]
    if get_origin(kind) in (Union, UnionType):
        for option in sorted(get_args(kind), key=lambda each: (each is not NoneType, get_origin(each) is not None)):
            with suppress(ValueError):
                return _convert(text, option)
    elif (get_origin(kind) or kind) in (tuple, list, Sequence):
        items, kinds = list(filter(None, inside or [text])), get_args(kind) or (Any,)
        kinds = kinds[:1] * len(items) if len(kinds) == 1 or kinds[-1] is ... else kinds
        return tuple(_convert(item, each) for item, each in zip(items, kinds, strict=True))
    elif kind is NoneType and text.lower() == "none":
        return None
    elif kind is bool and text.lower() in ("true", "false"):
        return text.lower() == "true"
    elif kind in (int, float):
        return kind(text)
    elif kind is str and inside is None:
        return ast.literal_eval(text) if re.fullmatch(r"'[^'\\]*'|\"[^\"\\]*\"", text) else text
    raise ValueError


def _describe(kind: Any) -> str:
    if get_origin(kind) in (Union, UnionType):
        return " or ".join(filter(None, map(_describe, get_args(kind))))
    if (get_origin(kind) or kind) in (tuple, list, Sequence):
        return "a tuple in brackets"
    return {int: "a whole number", float: "a number", bool: "true or false", str: "a text", NoneType: "none"}.get(
        kind, ""
    )


def _can_set(row: Row) -> str:
    names = list(_settable(row))
    short = [name.partition(".")[2] for name in names]
    return "It can set " + ", ".join(s if short.count(s) == 1 else n for n, s in zip(names, short, strict=True)) + "."


def _resolve(row: Row, name: str) -> str:
    matches = [full for full in _settable(row) if name in (full, full.partition(".")[2])]
    if len(matches) != 1:
        problem = f"could be {' or '.join(matches)} in" if matches else "is nothing of"
        raise InputError(f'--set: {name} {problem} the row "{row.name}". {_can_set(row)}')
    return matches[0]


def _points(row: Row, axes: dict[str, list[str]]) -> list[_Point]:
    """Every combination, with the last name changing fastest."""
    values: dict[str, list[Any]] = {}
    for name, texts in axes.items():
        kind, _ = _settable(row)[_resolve(row, name)]
        for text in texts:
            try:
                value = _convert(text, kind)
            except ValueError:
                wanted = _describe(kind) or "a value that only a script can give"
                raise InputError(
                    f'--set: {name} of "{row.name}" needs {wanted}, not {text!r}. {_can_set(row)}'
                ) from None
            if value not in values.setdefault(name, []):
                values[name].append(value)
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def _value(row: Row, name: str) -> Any:
    return _settable(row)[_resolve(row, name)][1]


def _apply(row: Row, point: _Point) -> Row:
    changes: dict[str, dict[str, Any]] = {part: {} for part in ("training", "benchmark", "model", "method", "stream")}
    for name, value in point.items():
        part, _, key = _resolve(row, name).partition(".")
        changes[part][key] = value
    benchmark = changes["benchmark"]
    if "datasets" in benchmark:
        benchmark.setdefault("classes", sources.COMPLETE.get(benchmark["datasets"][0], (row.benchmark.classes,))[0])
    if changes["stream"]:
        benchmark["stream"] = partial(row.benchmark.stream, **changes["stream"])
    code = {part: partial(getattr(row, part), **changes[part]) for part in ("model", "method") if changes[part]}
    training = replace(row.training, **changes["training"])
    if changes["training"].get("momentum") and training.optimizer != "sgd":
        raise InputError(
            f'--set: "{row.name}" trains with {training.optimizer}, which takes no momentum. Leave it out.'
        )
    return replace(row, training=training, benchmark=replace(row.benchmark, **benchmark), **code)  # type: ignore[arg-type]


def _text(value: Any) -> str:
    """As --set reads it."""
    if isinstance(value, tuple | list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def _words(point: _Point) -> list[str]:
    return [f"{name}={_text(value)}" for name, value in point.items()]


def _keyword_changes(row: Row, point: _Point) -> list[str]:
    """Those that `flags.departures` cannot see, in its words."""
    keywords = [name for name in point if not _resolve(row, name).startswith(("training.", "benchmark."))]
    before = {name: _value(row, name) for name in keywords}
    return [
        f"{name} {_text(point[name])} in place of {_text(value) or 'the default'}"
        for name, value in before.items()
        if _text(value) != _text(point[name])
    ]
