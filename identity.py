"""A fingerprint of settings and code, which changes exactly when a run would have to be trained again.

Functions and classes count by their syntax tree, without comments, docstrings, annotations or layout, and bring in
whatever they refer to by name. Python and the libraries below count by name alone.
"""

import ast
import dataclasses
import hashlib
import inspect
import linecache
import sys
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from errors import InputError

LIBRARIES = {*sys.stdlib_module_names, "torch", "torchvision", "numpy", "accelerate", "PIL", "safetensors"}
IGNORED_FIELDS = ("annotation", "returns", "type_comment", "kind")


def fingerprint(thing: object) -> str:
    return hashlib.sha256(repr(describe(thing, [])).encode()).hexdigest()[:16]


def in_library(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in LIBRARIES


def describe(thing: Any, seen: list[object]) -> object:
    """Nested lists of plain values. `seen` holds the definitions and objects already described."""
    if thing is None or isinstance(thing, bool | str | bytes | range | Enum | PurePath):
        return str(thing)
    if isinstance(thing, int | float):
        return int(thing) if float(thing).is_integer() else float(thing)
    if isinstance(thing, list | tuple):
        return [describe(item, seen) for item in thing]
    if isinstance(thing, set | frozenset):
        return describe(sorted(thing, key=repr), seen)
    if isinstance(thing, dict):
        return [describe(item, seen) for item in sorted(thing.items(), key=lambda item: repr(item[0]))]
    if isinstance(thing, Tensor | np.ndarray):
        return hashlib.sha256(repr(thing.tolist()).encode()).hexdigest()
    if isinstance(thing, partial):
        return describe([thing.func, thing.args, thing.keywords] if thing.args or thing.keywords else thing.func, seen)
    if inspect.ismethod(thing):
        return describe([thing.__self__, thing.__func__], seen)
    if isinstance(thing, ModuleType):
        return thing.__name__
    if inspect.isclass(thing) or inspect.isroutine(thing) or hasattr(thing, "__wrapped__"):
        return describe_definition(thing, seen)
    if any(thing is other for other in seen):
        return type(thing).__name__
    seen.append(thing)
    if in_library(type(thing).__module__) and not isinstance(thing, nn.Module):
        return type(thing).__name__ if " at 0x" in repr(thing) else repr(thing)
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    return describe(
        [type(thing), {name: getattr(thing, name) for name in fields} or getattr(thing, "__dict__", {})], seen
    )


def describe_definition(thing: Any, seen: list[object]) -> object:
    thing = inspect.unwrap(thing)
    name = getattr(thing, "__name__", type(thing).__name__)
    if in_library(getattr(thing, "__module__", None)) or any(thing is other for other in seen):
        return name
    seen.append(thing)
    if inspect.isclass(thing):
        node, scope = class_node(thing), vars(sys.modules[thing.__module__])  # type: ignore[arg-type]
        given: list[object] = [thing.__bases__]
        for method in written_methods(thing):
            scope = scope | closure(method)
            given += [method.__defaults__, method.__kwdefaults__]
    elif inspect.isfunction(thing):
        node, scope = function_node(thing.__code__, thing.__code__.co_filename), thing.__globals__ | closure(thing)
        given = [thing.__defaults__, thing.__kwdefaults__]
    else:
        return name
    syntax, mentions = read_node(node)
    used = {name: scope[name] for name, attribute in mentions if name in scope and attribute is None}
    for name, attribute in mentions:  # as in `models.cnn`
        if attribute and isinstance(module := scope.get(name), ModuleType) and not in_library(module.__name__):
            used[f"{name}.{attribute}"] = getattr(module, attribute, None)
    return [syntax, describe([given, used], seen)]


def closure(function: Any) -> dict[str, object]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


@cache
def parse(file: str) -> ast.Module:
    lines = linecache.getlines(file)
    if not lines:
        raise InputError(
            f"The source of {file} cannot be read, so its runs cannot be told apart. Put it in a .py file."
        )
    return ast.parse("".join(lines))


@cache
def function_node(code: CodeType, file: str) -> ast.AST:
    """The definition that starts on the code's first line. Lambdas on one line are told apart by their columns."""
    spots = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]
    found: list[ast.AST] = []
    for node in ast.walk(parse(file)):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)]) == code.co_firstlineno:
                return node
        elif isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
            start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
            if all(start <= spot <= end for spot in spots):
                found.append(node)
    if not found:
        raise InputError(f"{file} changed while it was starting. Run the command again.")
    return found[-1]


def file_of(kind: type) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or kind.__module__


def written_methods(kind: type) -> list[Any]:
    """Not those that `dataclass` or Python generates, which differ between versions."""
    members = [inspect.unwrap(member) for member in vars(kind).values() if inspect.isfunction(member)]
    return [
        member
        for member in members
        if member.__code__.co_filename == file_of(kind) and member.__name__ != "__annotate__"
    ]


@cache
def class_node(kind: type) -> ast.AST:
    lines = [method.__code__.co_firstlineno for method in written_methods(kind)]
    found = [
        node for node in ast.walk(parse(file_of(kind))) if isinstance(node, ast.ClassDef) and node.name == kind.__name__
    ]
    found = [node for node in found if any(node.lineno <= line <= (node.end_lineno or 0) for line in lines)] or found
    return found[-1] if found else ast.Constant(kind.__name__)


def local_names(node: ast.AST) -> set[str]:
    """Arguments and variables, which must not bring in a global of the same name. Defaults count by their values."""
    arguments = {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)}
    return arguments | {
        part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
    }


@cache
def read_node(definition: ast.AST) -> tuple[object, set[tuple[str, str | None]]]:
    """The syntax as lists that every Python version agrees on, and the outer names in it with their attributes."""
    mentions: set[tuple[str, str | None]] = set()

    def plain(node: Any, local: set[str]) -> object:
        if isinstance(node, list):
            return [
                plain(n, local) for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))
            ]
        if not isinstance(node, ast.AST):
            return repr(node)
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            local = local | local_names(node)
        if isinstance(node, ast.Name) and node.id not in local:
            mentions.add((node.id, None))
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            mentions.add((node.value.id, node.attr))
        fields = [(name, value) for name, value in ast.iter_fields(node) if name not in IGNORED_FIELDS]
        return [type(node).__name__, *([name, plain(v, local)] for name, v in fields if v is not None and v != [])]

    return plain(definition, set()), mentions
