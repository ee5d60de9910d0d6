"""Whose a function is, the text that it was compiled from, and what that text says and names."""

import ast
import linecache
import os
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "kind")
_PACKAGE = Path(__file__).parent.parent
_SHARED_MODULES = ("common.py", "models.py", "methods.py", "figures.py", "sweep.py", "trees.py")


@cache
def is_shared_file(file: str) -> bool:
    """One of this project's, and no script."""
    return Path(file) in map(_PACKAGE.with_name, _SHARED_MODULES) or Path(file).is_relative_to(_PACKAGE)


def is_shared(thing: Any) -> bool:
    """Whether a function or class is defined in such a file."""
    return is_shared_file(getattr(sys.modules.get(getattr(thing, "__module__", "")), "__file__", None) or "")


@cache
def is_library_file(file: str) -> bool:
    """Ours are none, also where the wheel has put them among the installed packages."""
    path = Path(file)
    if is_shared_file(file) or (path.parent == _PACKAGE.parent and path.stem.startswith("exp_")):
        return False
    standard = file.startswith(("<frozen", os.path.dirname(os.__file__) + os.sep))
    return standard or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def unbind(thing: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function inside any number of `partial`s, and the arguments that they give it."""
    if type(thing) is not partial:
        return thing, (), {}
    function, arguments, keywords = unbind(thing.func)
    return function, arguments + thing.args, keywords | thing.keywords


def closure(function: Any) -> dict[str, object]:
    """The variables of enclosing functions, as far as they have a value yet."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _unplaced(code: CodeType) -> CodeType:
    constants = tuple(_unplaced(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=constants)


@cache
def _compile(text: str) -> tuple[dict[CodeType, list[CodeType]], list[ast.FunctionDef | ast.Lambda]]:
    """A file's code objects by what they do, and the nodes of its functions."""
    tree = ast.parse(text)
    codes: dict[CodeType, list[CodeType]] = {}
    for code in nested(compile(tree, "", "exec", dont_inherit=True)):
        codes.setdefault(_unplaced(code), []).append(code)
    return codes, [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]


def function_node(code: CodeType, file: str) -> ast.AST | None:
    """The definition that compiles to this very code. None if the file is gone, or has been edited since its import."""
    linecache.checkcache(file)
    try:
        codes, nodes = _compile("".join(linecache.getlines(file)))
    except SyntaxError:
        return None
    if not (twins := codes.get(_unplaced(code))):
        return None
    twin, found = code if code in twins else twins[0], None
    spots = [(line, at) for line, _, at, end in twin.co_positions() if line and at is not None and end]
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            if (node.name, first) == (twin.co_name, twin.co_firstlineno):
                return node
        elif node.lineno == twin.co_firstlineno:  # Lambdas on one line are told apart by their columns.
            start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
            if all(start <= spot <= end for spot in spots):
                found = node
    return found


def _fields(node: ast.AST) -> list[tuple[str, Any]]:
    """Without annotations, docstrings and the empty fields that newer Pythons add."""
    found = []
    for name, value in ast.iter_fields(node):
        if isinstance(value, list):
            value = [n for n in value if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
        if name not in _IGNORED_FIELDS and value is not None and value != []:
            found.append((name, value))
    return found


def as_lists(node: Any) -> object:
    if isinstance(node, list):
        return [as_lists(item) for item in node]
    if isinstance(node, ast.AnnAssign) and node.value:
        return as_lists(ast.Assign([node.target], node.value))
    if isinstance(node, ast.JoinedStr):  # some Pythons pad an f-string with empty texts
        node = ast.JoinedStr([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, ast.AST):
        return [type(node).__name__, *([name, as_lists(value)] for name, value in _fields(node))]
    return repr(node)


def chains_in(node: Any) -> Iterator[tuple[str, ...]]:
    """Each name with the attributes taken from it, as in ("torch", "nn", "Linear").

    What has no name to start from, such as `.mean` in `f(x).mean` or the text "mean", starts with "".
    """
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id, *attributes
        return
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        attributes.append(node.value)
    if attributes:
        yield "", *attributes
    children = [value for _, value in _fields(node)] if isinstance(node, ast.AST) else node
    if isinstance(children, list):
        for child in children:
            yield from chains_in(child)
