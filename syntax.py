"""From a live function to the text that it was compiled from, and from that text to what it says and names."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

from errors import InputError

IGNORED_FIELDS = ("annotation", "returns", "type_comment", "kind")


def closure(function: Any) -> dict[str, object]:
    """The variables of enclosing functions, as far as they have a value yet."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}


def parse(file: str) -> ast.Module:
    linecache.checkcache(file)
    if not (lines := linecache.getlines(file)):
        raise InputError(f"The source of {file} cannot be read. Put it in a .py file.")
    return _compile("".join(lines))[0]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _unplaced(code: CodeType) -> CodeType:
    constants = tuple(_unplaced(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=constants)


@cache
def _compile(text: str) -> tuple[ast.Module, dict[CodeType, list[CodeType]], list[ast.FunctionDef | ast.Lambda]]:
    """A file's tree, its functions' code by what it does, and their nodes."""
    tree = ast.parse(text)
    codes: dict[CodeType, list[CodeType]] = {}
    for code in _nested(compile(tree, "", "exec", dont_inherit=True)):
        codes.setdefault(_unplaced(code), []).append(code)
    return tree, codes, [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]


@cache
def function_node(code: CodeType, file: str) -> ast.AST:
    """The definition that compiles to this very code. The file may have been saved again since it was imported."""
    parse(file)
    _, codes, nodes = _compile("".join(linecache.getlines(file)))
    twins = sorted(codes.get(_unplaced(code), []), key=lambda twin: twin != code)
    found: list[ast.AST] = []
    for twin in twins[:1]:
        spots = [(line, at) for line, _, at, end in twin.co_positions() if line and at is not None and end]
        for node in nodes:
            if isinstance(node, ast.FunctionDef):
                first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
                if (node.name, first) == (twin.co_name, twin.co_firstlineno):
                    return node
            elif node.lineno == twin.co_firstlineno:  # lambdas on one line are told apart by their columns
                start, end = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
                if all(start <= spot <= end for spot in spots):
                    found.append(node)
    if not found:
        raise InputError(f"{file} changed while it was starting. Run the command again.")
    return found[-1]


def file_of(kind: type) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or kind.__module__


def written_methods(kind: type) -> list[Any]:
    """Not those that `dataclass` or Python generates."""
    members = [inspect.unwrap(member) for member in vars(kind).values() if inspect.isfunction(member)]
    return [m for m in members if m.__code__.co_filename == file_of(kind) and m.__name__ != "__annotate__"]


def class_node(kind: type) -> ast.AST:
    lines = [method.__code__.co_firstlineno for method in written_methods(kind)]
    found = [n for n in ast.walk(parse(file_of(kind))) if isinstance(n, ast.ClassDef) and n.name == kind.__name__]
    found = [node for node in found if any(node.lineno <= line <= (node.end_lineno or 0) for line in lines)] or found
    return found[-1] if found else ast.Constant(kind.__name__)


def local_names(node: ast.AST) -> set[str]:
    arguments = {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)}
    return arguments | {
        part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
    }


def _fields(node: ast.AST) -> list[tuple[str, Any]]:
    """Without annotations, docstrings and the empty fields that newer Pythons add."""
    found = []
    for name, value in ast.iter_fields(node):
        if isinstance(value, list):
            value = [n for n in value if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
        if name not in IGNORED_FIELDS and value is not None and value != []:
            found.append((name, value))
    return found


def _plain(node: Any) -> object:
    if isinstance(node, list):
        return [_plain(item) for item in node]
    if isinstance(node, ast.AnnAssign) and node.value:
        return _plain(ast.Assign([node.target], node.value))
    if isinstance(node, ast.JoinedStr):  # some Pythons pad an f-string with empty texts
        node = ast.JoinedStr([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, ast.AST):
        return [type(node).__name__, *([name, _plain(value)] for name, value in _fields(node))]
    return repr(node)


def _chains(node: Any) -> Iterator[tuple[str, ...]]:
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
    for child in children if isinstance(children, list) else []:
        yield from _chains(child)


@cache
def read_node(definition: ast.AST) -> tuple[object, set[tuple[str, str | None]]]:
    """The syntax as lists that every Python version agrees on, and the outer names in it with their attributes."""
    chains, local = [chain for chain in _chains(definition) if chain[0]], local_names(definition)
    mentions: set[tuple[str, str | None]] = {(chain[0], None) for chain in chains if chain[0] not in local}
    return _plain(definition), mentions | {(chain[0], chain[1]) for chain in chains if chain[1:]}
