"""What a digest of a row's code cannot show: the libraries that it reads through, and its script's side effects."""

import ast
import linecache
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any

from continual_tables.storage.identity import OUTPUT, Walk, in_library, is_own
from continual_tables.storage.syntax import as_lists, chains_in, is_library_file, is_shared, is_shared_file

# These only compute, or read in the ways that `reads.py` watches.
_VOUCHED = {
    *("torch", "torchvision", "timm", "numpy", "scipy", "sklearn", "einops", "PIL", "continual_tables", "builtins"),
    *("abc", "argparse", "bisect", "cmath", "collections", "contextlib", "copy", "copyreg", "csv", "dataclasses"),
    *("enum", "fractions", "functools", "genericpath", "glob", "hashlib", "heapq", "importlib", "io", "itertools"),
    *("json", "math", "nt", "ntpath", "numbers", "operator", "os", "pathlib", "pickle", "posix", "posixpath", "random"),
    *("re", "runpy", "statistics", "string", "sys", "tomllib", "types", "typing", "warnings", "weakref", "yaml"),
}
# Their ways round that.
_UNWATCHED = {"system", "popen", "argv", "stdin", "access", "from_file", "read_file", "read_image", "decode_image"}


class UsersWalk(Walk):
    """Passes over our own definitions, and so meets only the user's code and what that names."""

    def __init__(self, roots: Sequence[Any]) -> None:
        super().__init__()
        self.shared: list[Any] = []
        self.each(roots)

    def describe(self, thing: Any) -> object:
        if isinstance(thing, type | FunctionType) and is_shared(thing):
            self.shared.append(thing)
            return None
        return super().describe(thing)

    def of_function(self, function: FunctionType) -> object:
        tuples = [constant for constant in function.__code__.co_consts if isinstance(constant, tuple)]
        self.words |= {word for each in tuples for word in each if isinstance(word, str)}  # the keywords of its calls
        return super().of_function(function)

    def unvouched(self) -> list[str]:
        """The libraries and functions through which the code could read something unseen."""
        things, modules = [thing for thing, _ in self.seen.values()], set(self.imports)
        for thing in things:
            named = thing if isinstance(thing, type) or hasattr(thing, "__qualname__") else type(thing)
            module = thing.__name__ if isinstance(thing, ModuleType) else getattr(named, "__module__", None)
            modules.add(module or "builtins")
        libraries = {name.partition(".")[0] for name in modules if not name.startswith(OUTPUT)}
        found = {name for name in libraries if name.lstrip("_") not in _VOUCHED and in_library(name)}
        called = [thing for thing in things if callable(thing) and not is_own(thing)]
        names = self.words | {getattr(thing, "__name__", "") for thing in called}
        found |= {name for name in names if name in _UNWATCHED or name.endswith(".safetensors")}
        readers = [f for f in self.shared if f.__module__ == "trees" or f.__name__ in ("learn", "load_network")]
        return sorted(found | {f"{reader.__module__}.{reader.__name__}" for reader in readers})


def _look_up(node: ast.AST, scope: dict[str, Any]) -> Any:
    """What a chain of names, such as `torch.nn.init`, stands for now."""
    name, *attributes = ast.unparse(node).split(".")
    with suppress(Exception):  # Some attributes raise when they are read.
        return reduce(getattr, attributes, scope[name])
    return None


def _library_of(node: ast.AST, scope: dict[str, Any]) -> str:
    """The package that a chain of names starts in, if that is a library."""
    root = scope.get(ast.unparse(node).partition(".")[0])
    module = root.__name__ if isinstance(root, ModuleType) else getattr(root, "__module__", None)
    if module and (isinstance(root, ModuleType) or hasattr(root, "__qualname__")) and in_library(module):
        return "" if module.startswith(OUTPUT) else module.partition(".")[0]
    return ""


def _effects(node: Any, scope: dict[str, Any], around: list[Any], functions: dict[str, Any]) -> Iterator[list[Any]]:
    """Each statement at or below `node` that patches a library or sets PyTorch up, after the conditions `around` it."""
    call = node.value if isinstance(node, ast.Expr | ast.Assign) and isinstance(node.value, ast.Call) else None
    assigned = getattr(node, "targets", [getattr(node, "target", None)])
    targets: list[Any] = [target for target in assigned if isinstance(target, ast.Attribute)]
    name = ast.unparse(call.func).rpartition(".")[2] if call else ""
    if call and name == "setattr":
        targets = call.args[:1]
    sets_up = isinstance(node, ast.Expr) or name.startswith(("set_", "register_"))
    mocks = name == "start" and "patch" in ast.unparse(node)  # as in `mock.patch(…).start()`
    patches = mocks or any(_library_of(target, scope) for target in targets)
    if patches or (call and sets_up and _library_of(call.func, scope) == "torch"):
        yield [*around, node]
    elif name in functions:  # one of the script's own
        inner = {other: function for other, function in functions.items() if other != name}
        for statement in functions[name].body:
            yield from _effects(statement, scope, [*around, node], inner)
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'" and not node.orelse:
        if scope["__name__"] == "__main__":
            yield from _effects(ast.Module(node.body, []), scope, around, functions)
    elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
        conditions = [getattr(node, field) for field in ("test", "iter") if hasattr(node, field)]
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt | ast.ExceptHandler):
                yield from _effects(child, scope, around + conditions, functions)


def side_effects(walk: Walk) -> list[object]:
    """Those statements at the top level of the user's modules, each with the present values of what it names."""
    found: list[object] = []
    for module in list(sys.modules.values()):
        scope = getattr(module, "__dict__", {})
        file, cells = scope.get("__file__"), []
        if scope.get("__name__") == "__main__" and isinstance(scope.get("In"), list):
            cells = scope["In"]  # a notebook's
        if isinstance(file, str) and file.endswith(".py") and not (is_library_file(file) or is_shared_file(file)):
            linecache.checkcache(file)
            cells = ["".join(linecache.getlines(file))]
        for text in dict.fromkeys(cells):
            try:
                tree = ast.parse(text)
            except SyntaxError:
                continue
            functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
            for nodes in _effects(tree, scope, [], functions):
                names = sorted({chain[0] for chain in chains_in(nodes)} & scope.keys() - {"__name__"})
                assigned = [t for t in getattr(nodes[-1], "targets", []) if ast.unparse(t).partition(".")[0] in scope]
                targets = [_look_up(target, scope) for target in assigned]
                values = [scope[name] for name in names if not isinstance(scope[name], ModuleType)]
                found.append([as_lists(nodes), walk.each([*values, *targets])])
    return found
