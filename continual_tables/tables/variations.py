"""What the flags, --set and --search make of a row, and how that differs from the script's own."""

import argparse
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

from common import Benchmark, Row, Table, Training, backbone_of
from continual_tables.data import sources, weights
from continual_tables.messages import InputError, as_text, as_words
from continual_tables.storage.keys import settings_of
from continual_tables.storage.syntax import unbind

_Point = dict[str, Any]  # values by name, as the user wrote the name
_FORM = "--set takes NAME=VALUE or NAME=VALUE,VALUE with no spaces, and a tuple in brackets"
# The search grids in the appendix of Architecture Matters, by the row's own data.
_SGD_GRID: dict[str, Sequence[float]] = {"momentum": (0, 0.8), "weight_decay": (0, 1e-4)}
_CIFAR_GRID = _SGD_GRID | {"lr": (0.001, 0.005, 0.01, 0.05, 0.1), "lr_decay": (1, 0.8), "batch_size": (8, 16, 64, 128)}
_GRIDS = {
    "mnist": _SGD_GRID | {"lr": (0.001, 0.01, 0.05, 0.1), "batch_size": (16, 32, 64)},
    "imagenet": _SGD_GRID | {"lr": (0.005, 0.01, 0.05, 0.1), "lr_decay": (1, 0.75), "batch_size": (64, 256)},
}


def _items(text: str) -> list[str]:
    """Split at the commas outside brackets."""
    return [item.strip() for item in re.split(r",(?![^\[(]*[\])])", text)]


def parse(words: Sequence[str]) -> dict[str, list[str]]:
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
        found |= {f"{part}.{f.name}": (f.type, getattr(settings, f.name)) for f in fields(settings)}
    del found["benchmark.stream"]
    for part, thing, given in (("model", row.model, 2), ("method", row.method, 1), ("stream", row.benchmark.stream, 3)):
        function, bound, keywords = unbind(thing)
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
    names = {int: "a whole number", float: "a number", bool: "true or false", str: "a text", NoneType: "none"}
    return names.get(kind, "")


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


def _values(row: Row, name: str, texts: list[str]) -> list[Any]:
    (kind, _), values = _settable(row)[_resolve(row, name)], []
    for text in texts:
        try:
            values.append(_convert(text, kind))
        except ValueError:
            wanted = _describe(kind) or "a value that only a script can give"
            raise InputError(f'--set: {name} of "{row.name}" needs {wanted}, not {text!r}. {_can_set(row)}') from None
    return list(dict.fromkeys(values))


def points_for(table: Table, own: Row, row: Row, flags: argparse.Namespace) -> tuple[_Point, list[_Point]]:
    """The values that all combinations share, and the own values of each. A search starts with the row's own values."""
    values = {name: _values(row, name, texts) for name, texts in flags.axes.items()}
    axes: dict[str, Sequence[Any]] = {name: values[name] for name, texts in flags.axes.items() if len(texts) > 1}
    given = {name: each[0] for name, each in values.items() if name not in axes}
    if flags.search and not axes:  # Then it takes the paper's grid, of which a flag or a single value pins its axis.
        grid = table.grid or _GRIDS.get(own.benchmark.datasets[0], _CIFAR_GRID)
        axes = {name: each for name, each in grid.items() if getattr(flags, name, None) is None and name not in given}
    combinations = list(itertools.product(*axes.values()))
    if flags.search:
        combinations.insert(0, tuple(_value(row, name) for name in axes))
    points = [dict(zip(axes, each, strict=True)) for each in combinations]
    return given, list({tuple(as_words(point)): point for point in points}.values())


def _value(row: Row, name: str) -> Any:
    return _settable(row)[_resolve(row, name)][1]


def apply(row: Row, point: _Point) -> Row:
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
        raise InputError(f'--set: {training.optimizer} takes no momentum. Leave it out, or the row "{row.name}".')
    return replace(row, training=training, benchmark=replace(row.benchmark, **benchmark), **code)  # type: ignore[arg-type]


def override(table: Table, row: Row, flags: argparse.Namespace) -> Row:
    """The row as the flags other than --set ask for it."""
    own, point = row.benchmark, _Point()
    for part, kind in (("training", Training), ("benchmark", Benchmark)):
        point |= {f"{part}.{f.name}": value for f in fields(kind) if (value := getattr(flags, f.name, None))}
    if not own.classes_per_task:
        point.pop("benchmark.classes_per_task", None)
    elif flags.preset == "smoke" and own.classes_per_task > 10:
        point.setdefault("benchmark.classes_per_task", 5)
    if flags.image_size:
        point["benchmark.shape"] = (own.shape[0], flags.image_size, flags.image_size)
    if flags.dataset:
        copies = len(own.datasets) if flags.dataset == ["generated"] else 1
        point["benchmark.datasets"] = tuple(flags.dataset) * copies
    if flags.search:
        point |= {"benchmark.holdout": True, "benchmark.tasks": flags.tasks or own.tasks or table.search_tasks}
    if row.weights and flags.weights:
        name, form = weights.resolve(flags.weights, backbone_of(row))
        row = replace(row, weights=name, benchmark=replace(own, **form))
    return apply(row, point)


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Of settings, as in "epochs 2 in place of 10"."""

    def show(name: str, value: Any) -> str:
        if isinstance(value, list | tuple):
            return {"datasets": " + ", "shape": "×"}.get(name, ", ").join(map(str, value))
        if value is None:
            return "all" if name in ("tasks", "classes_per_task", "train_per_class", "test_per_class") else "none"
        return str(value)

    changed = [name for name in after if after[name] != before.get(name) and name != "classes"]
    labels = {name: "data" if name == "datasets" else name.replace("_", " ") for name in changed}
    return [f"{label} {show(n, after[n])} in place of {show(n, before.get(n))}" for n, label in labels.items()]


def departures(own: Row, row: Row, point: _Point) -> list[str]:
    """How `row`, to which --set gave `point`, differs from the script's own."""
    found = differences(settings_of(own), settings_of(row) | {"holdout": own.benchmark.holdout})
    if row.benchmark.holdout != own.benchmark.holdout:
        found.append(f"tested on {'held-out images' if row.benchmark.holdout else 'the test split'}")
    for name, value in point.items():
        before = as_text(_value(own, name))
        if not _resolve(own, name).startswith(("training.", "benchmark.")) and before != as_text(value):
            found.append(f"{name} {as_text(value)} in place of {before or 'the default'}")
    return found
