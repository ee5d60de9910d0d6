"""A digest of code and values, which changes whenever what they compute may have.

A function counts by its syntax, without comments, docstrings, annotations or layout. All else counts as it is in
memory: what a function names or closes over, its defaults, a class's attributes. Installed packages count by name and
version.
"""

import ast
import dataclasses
import dis
import hashlib
import importlib.metadata
import importlib.util
import inspect
import json
import os
import random
import sys
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from continual_tables.storage.syntax import as_lists, chains_in, closure, function_node, is_library_file, nested, unbind

# These count by name alone, or no record could be shared between machines.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "torchvision", "numpy", "accelerate", "PIL", "safetensors"}
# These parts of ours only check, store, tell and speed up, so they count by name as well.
_AROUND_THE_LOOP = ("checks", "messages", "storage", "device.company", "device.graphs")
# Objects that only take output, and whose insides differ at every launch.
OUTPUT = (
    *("matplotlib", "tqdm", "logging", "wandb", "tensorboard", "torch.utils.tensorboard", "accelerate"),
    *("_io", "_thread", "threading", "torch._dynamo", "_pytest"),
)
_AMBIENT = (os.environ, random.random.__self__, np.random.mtrand._rand, torch.default_generator)  # type: ignore[attr-defined]
_NO_EFFECT = {"__name__", "__doc__"}
_OF_NAMED_TUPLES = set(vars(namedtuple("Empty", ""))) - {"_fields", "_field_defaults"}


def in_library(module: str | None) -> bool:
    top = str(module or "builtins").partition(".")[0]
    around = top == "continual_tables" and str(module).partition(".")[2].startswith(_AROUND_THE_LOOP)
    if around or (top in _LIBRARIES and top not in sys.stdlib_module_names):
        return True
    if top in sys.modules:
        file = vars(sys.modules[top]).get("__file__") or next(iter(vars(sys.modules[top]).get("__path__", [])), None)
    else:
        file = getattr(importlib.util.find_spec(top), "origin", None)
    if not file or file in ("built-in", "frozen"):
        return top in _LIBRARIES
    return top != "__main__" and is_library_file(file)


ASSUMED: dict[str, str] = {}  # versions that count in place of the installed ones


@cache
def _version(package: str) -> str:
    if package in _LIBRARIES or package.startswith((*OUTPUT, "continual_tables")):
        return ""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # as sklearn, which is installed under another name
        names = importlib.metadata.packages_distributions().get(package, [])
        return str([importlib.metadata.version(name) for name in names])


def _label(module: str | None, name: str = "") -> str:
    """Private submodules are left out, since libraries move things between them."""
    top, *below = str(module or "builtins").split(".")
    public = [part for part in below if not part.startswith("_")]
    return " ".join([top.lstrip("_"), *public, name, ASSUMED.get(top) or _version(top)])


def digest_of(description: object, own: bool = False) -> str:
    text = json.dumps(description, default=lambda part: part.own if own else part.whole)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclasses.dataclass
class _Part:
    """Stands in a description for something with insides. `own` leaves out the definitions that it uses."""

    own: str
    whole: str


class _Source(NamedTuple):
    digest: str
    chains: list[tuple[str, ...]]  # each name that it mentions, with the attributes taken from it
    global_names: set[str]
    imports: Sequence[Any] = ()
    decorated: bool = False


@cache
def _read(code: CodeType, file: str) -> _Source:
    inner = list(nested(code))
    names = {i.argval for c in inner for i in dis.get_instructions(c) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    node = function_node(code, file)
    if node is None:  # No source says what is running, so the bytecode has to.
        constants = [[sorted(map(repr, k)) if isinstance(k, frozenset) else k for k in c.co_consts] for c in inner]
        constants = [[repr(k) for k in some if not isinstance(k, CodeType)] for some in constants]
        bytecode = [[c.co_code.hex(), c.co_names, c.co_varnames, c.co_freevars] for c in inner]
        chains = [("", name) for c in inner for name in c.co_names] + [(name,) for name in [*names, *code.co_freevars]]
        return _Source(digest_of([bytecode, constants]), sorted(chains), names)
    decorators = getattr(node, "decorator_list", [])
    imports = [part for part in ast.walk(node) if isinstance(part, ast.Import | ast.ImportFrom)]
    names |= {chain[0] for chain in chains_in(decorators)}
    return _Source(digest_of(as_lists(node)), sorted(set(chains_in(node))), names, imports, bool(decorators))


def _imported(statement: Any, scope: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """What an import inside a function binds. A library is only named, since importing it may take seconds."""
    for alias in statement.names:
        module, level = getattr(statement, "module", alias.name) or "", getattr(statement, "level", 0)
        name = alias.asname or alias.name.partition(".")[0]
        with suppress(ImportError):
            if not level and in_library(module):
                yield name, _label(module)
            elif isinstance(statement, ast.ImportFrom):
                yield name, getattr(__import__(module, scope, {}, [alias.name], level), alias.name, None)
            else:
                top = __import__(module)
                yield name, sys.modules[module] if alias.asname else top


def is_own(thing: Any) -> bool:
    """A function or class that counts by its source."""
    if isinstance(thing, FunctionType):
        return not in_library(thing.__globals__.get("__name__", "__main__"))
    if isinstance(thing, type):  # `type()` and `dataclass` can leave a library's name on a class that it does not hold
        held = getattr(sys.modules.get(thing.__module__), thing.__qualname__.partition(".")[0], None)
        return not in_library(thing.__module__) or (held is None and thing.__module__ in ("abc", "types"))
    return False


def only_takes_output(thing: object) -> bool:
    return str(type(thing).__module__).startswith(OUTPUT) and not is_own(type(thing))


def equals_default(value: object, default: object) -> bool:
    plain = isinstance(default, bool | int | float | str | tuple | None)
    return value is default or (plain and fingerprint(value) == fingerprint(default))


def off_default(values: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in values.items() if name not in defaults or not equals_default(v, defaults[name])}


class Walk:
    """Describes things, and keeps what it met on the way.

    A digest in `same` counts as the one that it maps to. The fields of `settings`, which are dataclasses, count where
    they are off their defaults, and a default counts as part of each function that reads it. So a field that nothing
    reads changes no digest.
    """

    def __init__(self, same: Mapping[str, str] | None = None, settings: Sequence[type] = ()) -> None:
        self.same, self.settings = same or {}, settings
        fields = [field for kind in settings for field in dataclasses.fields(kind)]
        self.defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
        self.seen: dict[int, tuple[object, _Part]] = {}
        self.parts: dict[str, str] = {}  # the own digest of each definition and named value
        self.functions: list[FunctionType] = []
        self.words: set[str] = set()  # every attribute and text that the functions mention
        self.imports: set[str] = set()  # the modules that they import when they run

    def describe(self, thing: Any) -> object:
        kind = type(thing)
        if thing is None or kind in (bool, int, str):
            return thing
        if kind in (float, np.float64):
            return int(thing) if thing.is_integer() else float(thing)
        if id(thing) not in self.seen:
            name = thing.__code__.co_qualname if kind is FunctionType else getattr(kind, "__qualname__", "")
            name = thing.__qualname__ if isinstance(thing, type) else name
            self.seen[id(thing)] = thing, _Part(name, name)  # what a way back to it counts as
            insides = self.insides(thing)
            own, whole = digest_of(insides, own=True), digest_of(insides)
            if isinstance(insides, _Part):  # a `partial` that changes nothing
                own, whole = insides.own, insides.whole
            elif is_own(thing):
                self.note(name, own)
                own, whole = name, self.first_digest(thing, whole)
            self.seen[id(thing)] = thing, _Part(own, whole)
        return self.seen[id(thing)][1]

    def first_digest(self, definition: Any, digest: str) -> str:
        return self.same.get(digest, digest)

    def note(self, name: str, digest: str) -> None:
        self.parts[name] = digest_of([self.parts.get(name), digest])[:8]

    def named(self, name: str, value: object) -> object:
        """A value that a message can name if it is what differs."""
        described = self.describe(value)
        if callable(value) or isinstance(value, ModuleType | property | classmethod):
            return described
        self.parts.setdefault(name, digest_of(described, own=True)[:8])
        return _Part("", digest_of(described))

    def each(self, things: Any) -> list[object]:
        return [self.describe(thing) for thing in things]

    def pairs(self, mapping: Mapping[Any, Any]) -> list[object]:
        return [self.each(pair) for pair in list(mapping.items())]

    def insides(self, thing: Any) -> object:
        kind = type(thing)
        if any(thing is ambient for ambient in _AMBIENT) or only_takes_output(thing):
            return [kind.__name__, self.describe(getattr(thing, "_orig_mod", None))]
        if kind in (list, tuple, type({}.keys()), type({}.values()), type({}.items())):
            return [kind.__name__, self.each(thing)]
        if kind in (set, frozenset):
            return ["set", self.each(sorted(thing, key=fingerprint))]
        if kind in (dict, MappingProxyType):
            return ["dict", self.pairs(thing)]
        if isinstance(thing, bytes | bytearray):
            return hashlib.sha256(thing).hexdigest()
        if isinstance(thing, PurePath):
            return ["path", thing.as_posix()]
        if isinstance(thing, Tensor):
            flat = thing.detach().to_dense().cpu().flatten().contiguous()
            content = hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest() if flat.numel() else ""
            return [str(thing.dtype), thing.shape, thing.requires_grad, content]
        if isinstance(thing, np.ndarray | np.generic):
            content = self.describe(thing.tolist() if thing.dtype.hasobject else thing.tobytes())  # type: ignore[assignment]
            return [str(thing.dtype), thing.shape, content]
        if isinstance(thing, ModuleType):
            return _label(thing.__name__) if in_library(thing.__name__) else self.everything_in(vars(thing))
        if isinstance(thing, type):
            return self.of_class(thing) if is_own(thing) else _label(thing.__module__, thing.__qualname__)
        if is_own(thing):
            return self.of_function(thing)
        if kind is partial:
            return self.of_partial(thing)
        if isinstance(thing, staticmethod | classmethod):
            return [kind.__name__, self.describe(thing.__func__)]
        if isinstance(thing, property):
            return ["property", self.each([thing.fget, thing.fset])]
        if inspect.ismethod(thing):
            return self.each([thing.__self__, thing.__func__])
        if isinstance(thing, Enum):
            return self.each([kind, thing.name, thing.value])
        for base in self.settings:
            if isinstance(thing, base):
                values = {field.name: getattr(thing, field.name) for field in dataclasses.fields(kind)}
                defaults = {field.name: field.default for field in dataclasses.fields(base)}
                return [self.describe(kind), self.pairs(off_default(values, defaults))]
        wraps = "__wrapped__" in getattr(thing, "__dict__", {})
        if not is_own(kind) and (wraps or (inspect.isroutine(thing) and hasattr(thing, "__name__"))):
            return self.of_library_function(thing)
        try:  # the state that pickling would keep, which covers slots and what is written in C
            state = thing.__reduce_ex__(2)
            state = [state] if isinstance(state, str) else [*state[1:3], *(list(more or ()) for more in state[3:5])]
        except Exception:  # a lock, a connection, or whatever else cannot be pickled
            state = []
        return [self.each([kind, *state]), self.pairs(getattr(thing, "__dict__", {}))]

    def everything_in(self, scope: dict[str, Any]) -> object:
        """For code that picks from a module by a name that it works out."""
        return [[name, self.named(name, scope[name])] for name in sorted(scope) if not name.startswith("__")]

    def of_library_function(self, function: Any) -> object:
        wrapped, owner = getattr(function, "__wrapped__", None), getattr(function, "__self__", None)
        inner: Any = inspect.unwrap(function)
        if not is_own(inner):
            module = getattr(function, "__module__", None) or type(owner).__module__
            label = _label(module, getattr(function, "__qualname__", type(function).__name__))
            made = isinstance(function, FunctionType) and "<locals>" in function.__qualname__
            owner = None if isinstance(owner, ModuleType) else owner
            return [label, self.describe(owner), self.pairs(closure(function) if made else {})]
        decorated = isinstance(inner, FunctionType) and _read(inner.__code__, inner.__code__.co_filename).decorated
        attributes = {name: v for name, v in vars(function).items() if not name.startswith(("_", "cache_", "get_comp"))}
        compiled = hasattr(function, "_torchdynamo_orig_callable")
        options = closure(function) if isinstance(function, FunctionType) and not (decorated or compiled) else {}
        return ["wrapped", self.describe(wrapped), self.pairs(attributes), self.pairs(options)]

    def of_partial(self, thing: partial) -> object:
        function, arguments, keywords = unbind(thing)
        parameters: Mapping[str, inspect.Parameter] = {}
        with suppress(ValueError, TypeError):
            parameters = inspect.signature(function, follow_wrapped=False).parameters
        names = sorted(keywords, key=lambda name: name if name in parameters else "")  # **options keep their order
        given = off_default({name: keywords[name] for name in names}, {n: p.default for n, p in parameters.items()})
        if not (arguments or given or vars(thing)):
            return self.describe(function)
        return [self.describe(function), self.each(arguments), self.pairs(given), self.pairs(vars(thing))]

    def of_function(self, function: FunctionType) -> object:
        self.functions.append(function)
        syntax, chains, names, imports, _ = _read(function.__code__, function.__code__.co_filename)
        cells = closure(function)
        scope = {name: function.__globals__[name] for name in names - _NO_EFFECT if name in function.__globals__}
        late = dict(pair for statement in imports for pair in _imported(statement, function.__globals__))
        scope |= cells | late
        self.imports |= {getattr(node, "module", alias.name) or "" for node in imports for alias in node.names} - {""}
        # `super()` names no class, and a module may be imported for its effects alone.
        unnamed = {"__class__", *late} - {chain[0] for chain in chains}
        used, words = {name: scope[name] for name in unnamed if name in scope}, set()
        for name, *attributes in chains:
            value = scope.get(name)
            if name in scope and isinstance(value, ModuleType) and in_library(value.__name__):
                used[name] = value
            patched = name in used and isinstance(value, ModuleType)  # of a library, only what replaces its own counts
            path = [name]
            while attributes and isinstance(value, ModuleType):
                path.append(attributes.pop(0))
                value = vars(value).get(path[-1])
            if name in scope and (not patched or is_own(value)):
                used[".".join(path)] = value
            words.update(attributes)
        self.words |= words
        if names & {"globals", "eval", "exec"}:
            used["globals()"] = sys.modules.get(function.__module__)
        if "import_module" in {part for chain in chains for part in chain} or "__import__" in names:
            loaded = [word for word in sorted(words) if word in sys.modules and not in_library(word)]
            used |= {word: sys.modules[word] for word in loaded}
        every_field = any(chain[-1] in ("asdict", "astuple") for chain in chains)
        defaults = {name: value for name, value in sorted(self.defaults.items()) if name in words or every_field}
        return [
            syntax,
            [[name, self.named(name, value)] for name, value in sorted(used.items())],
            [[name, self.named(f"the default of {name}", value)] for name, value in defaults.items()],
            self.each([function.__defaults__, function.__kwdefaults__, vars(function)]),
        ]

    def of_class(self, kind: Any) -> object:
        fields = dataclasses.fields(kind) if "__dataclass_fields__" in vars(kind) else ()
        skipped = {"_abc_impl", "__annotate__", "__annotate_func__", *(field.name for field in fields)}
        skipped |= {*kind._fields, *_OF_NAMED_TUPLES} if hasattr(kind, "_field_defaults") else set()
        members = {}
        for name, member in sorted(vars(kind).items()):
            inner = inspect.unwrap(member) if isinstance(member, FunctionType) else getattr(member, "__func__", member)
            generated = isinstance(inner, FunctionType) and inner.__code__.co_qualname.startswith("__create_fn__")
            special = name.startswith("_") and name.endswith("_")  # Python's own differ between its versions
            if name not in skipped and not generated and (not special or is_own(inner) or name == "__call__"):
                members[name] = member
        values = []
        if kind in self.settings:
            fields = ()
        for field in fields:
            given = [field.default, field.default_factory, vars(kind).get(field.name, dataclasses.MISSING)]
            given = [value for value in given if value is not dataclasses.MISSING]
            values.append([field.name, field.init, given and self.named(f"{kind.__name__}.{field.name}", given)])
        return [
            kind.__name__,
            self.each([*kind.__bases__, type(kind)]),
            [[name, self.named(f"{kind.__name__}.{name}", member)] for name, member in members.items()],
            values,
            [[name, self.describe(member.value)] for name, member in getattr(kind, "__members__", {}).items()],
        ]


def fingerprint(thing: object) -> str:
    return digest_of(Walk().describe(thing))
