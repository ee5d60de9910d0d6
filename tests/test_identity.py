import importlib.util
import itertools
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import models
from continual_tables.storage import identity
from continual_tables.storage.identity import fingerprint

SOURCE = """
from torch import nn
WIDTH = 4
def helper(n):
    return nn.Linear(n, WIDTH)
class Base(nn.Module):
    def forward(self, x):
        return x + 1
class Layer(Base):
    def __init__(self, depth=2):
        self.inner = helper(depth)
def model(shape, heads):
    size = 3
    return Layer(size)
size = 7
"""
VERSION = identity._version
NUMBERS = itertools.count()


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(source):
        path = tmp_path / f"mine{next(NUMBERS)}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("WIDTH = 4", "WIDTH = 5", True),
        ("nn.Linear", "nn.Embedding", True),
        ("x + 1", "x + 2", True),
        ("depth=2", "depth=3", True),
        ("size = 3", "size = 4", True),
        ("size = 7", "size = 8", False),
        ("WIDTH = 4", "WIDTH = 4\ndef another_model():\n    return 1", False),
        ("def helper(n):", 'def helper(\n    n: int,\n) -> nn.Module:\n    """Words."""\n    # More words.\n', False),
    ],
)
def test_a_model_is_its_code_and_all_that_it_uses(old, new, changes, load):
    assert (fingerprint(load(SOURCE).model) != fingerprint(load(SOURCE.replace(old, new)).model)) == changes


def test_arguments_closures_and_lambdas_on_one_line(load):
    module = load("pair = [lambda s: s + 1, lambda s: s + 2]\ndef make(n):\n    return lambda s: s * n\n")
    things = [*module.pair, module.make(1), module.make(2), *(partial(models.cnn, width=width) for width in (1, 2))]
    assert len({fingerprint(thing) for thing in things}) == 6
    assert fingerprint(partial(models.cnn, width=1, bn=True)) == fingerprint(partial(models.cnn, bn=True, width=1.0))


def test_code_reached_through_a_module_counts(load, monkeypatch):
    module = load("import models\ndef model(shape, heads):\n    return models.mlp(shape, heads, 4)\n")
    before = fingerprint(module.model)
    monkeypatch.setattr(models, "mlp", models.cnn)
    assert fingerprint(module.model) != before


# Each is a way to write a setting, with VALUE for its place.
WAYS = {
    "a class attribute from a factory": "def make(v):\n class M:\n  a = v\n return M\nthing = make(VALUE)",
    "a class attribute set later": "class thing: pass\nthing.a = VALUE",
    "a dataclass's default": "@dataclasses.dataclass\nclass thing:\n a: int = VALUE",
    "a dataclass's default set later": "@dataclasses.dataclass\nclass thing:\n a: int = 0\nthing.a = VALUE",
    "a default factory": "@dataclasses.dataclass\nclass thing:\n a: list = dataclasses.field(default_factory=lambda: [VALUE])",
    "a named tuple's default": "class thing(typing.NamedTuple):\n a: int = VALUE",
    "a method set later": "class thing: pass\nthing.f = lambda self: VALUE",
    "a special method set later": "class thing: pass\nthing.__len__ = lambda self: VALUE",
    "a function's attribute": "def thing(): return thing.a\nthing.a = VALUE",
    "a function's defaults set later": "def thing(a=0): return a\nthing.__defaults__ = (VALUE,)",
    "type()": "thing = type('M', (), {'a': VALUE})",
    "type() with an abstract base": "thing = abc.ABCMeta('M', (abc.ABC,), {'a': VALUE})",
    "wraps": "def w(v):\n @functools.wraps(torch.relu)\n def f(x): return x * v\n return f\nthing = w(VALUE)",
    "a cached function": "@functools.cache\ndef thing(): return A\nA = VALUE",
    "a library's decorator": "@torch.no_grad()\ndef thing(): return A\nA = VALUE",
    "a decorator's argument": "A = VALUE == 1\n@torch.autocast('cpu', enabled=A)\ndef thing(): pass",
    "a decorator that is called": "thing = torch.autocast('cpu', enabled=VALUE == 1)(lambda: 0)",
    "a property's closure": "def make(v):\n class M:\n  a = property(lambda self: v)\n return M\nthing = make(VALUE)",
    "a static method's": "def make(v):\n class M:\n  @staticmethod\n  def a(): return v\n return M\nthing = make(VALUE)",
    "a cached property": "A = VALUE\nclass thing:\n @functools.cached_property\n def a(self): return A",
    "an enum's value": "class E(enum.Enum):\n A = VALUE\nthing = functools.partial(print, E.A)",
    "an enum in a function": "class E(enum.Enum):\n A = VALUE\ndef thing(): return E.A.value",
    "a dictionary's order": "thing = {VALUE: 0, 3 - VALUE: 0}",
    "the order of free keywords": "thing = functools.partial(dict, **{str(VALUE): 0, str(3 - VALUE): 0})",
    "a number and its text": "thing = [None, 'None'][VALUE - 1]",
    "a global that is also a local's name": "a = VALUE\ndef thing(): return a + sum(a for a in range(2))",
    "a global that is assigned": "a = VALUE\ndef thing():\n global a\n a += 1",
    "globals()": "a = VALUE\ndef thing(): return globals()['a']",
    "slots": "class M:\n __slots__ = ('a',)\nthing = M()\nthing.a = VALUE",
    "a dataclass's further attribute": "@dataclasses.dataclass\nclass M:\n a: int\nthing = M(0)\nthing.b = VALUE",
    "a namespace": "thing = types.SimpleNamespace(f=lambda: VALUE)",
    "a long tensor in a library's object": "thing = collections.deque([torch.ones(5000)])\nthing[0][2500] = VALUE",
    "a layer": "thing = torch.nn.Dropout(VALUE / 4)",
    "a seeded generator": "thing = torch.Generator().manual_seed(VALUE)",
    "a NumPy generator": "thing = numpy.random.default_rng(VALUE)",
    "library functions of one name": "thing = [torch.special.softmax, torch.nn.functional.softmax][VALUE - 1]",
    "code with no source": "exec('def thing(): return VALUE')",
    "a late import": "def thing():\n import other\n return other.f()",
    "a late import of a name": "def thing():\n from other import f as g\n return g()",
    "a module that is picked from": "import other\ndef thing(name): return getattr(other, name)",
    "an import by name": "import other\ndef thing(): return importlib.import_module('other').f()",
}
IMPORTS = "import abc, collections, dataclasses, enum, functools, importlib, types, typing, numpy, torch\n"


@pytest.mark.parametrize("way", WAYS)
def test_a_setting_counts_however_it_is_written(way, load, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    found = []
    for value, layout in (("1", ""), ("1", "\n# A comment.\n"), ("2", "")):
        (tmp_path / "other.py").write_text(f"{layout}def f(): return {value}")
        importlib.invalidate_caches()
        found.append(fingerprint(load(IMPORTS + layout + WAYS[way].replace("VALUE", value)).thing))
        sys.modules.pop("other", None)
    assert found[0] == found[1] != found[2]


def test_a_file_saved_after_its_import_does_not_lend_its_key_to_the_code_that_runs(load):
    edited, moved, running = SOURCE.replace("x + 1", "x + 7"), "# A comment.\n\n" + SOURCE, "\n" * 40 + SOURCE
    for newer, same_as in ((edited, []), (moved, [SOURCE])):
        module = load(running)
        Path(module.__file__).write_text(newer)
        keys = {source: fingerprint(load(source).model) for source in (SOURCE, edited)}
        assert [source for source in keys if keys[source] == fingerprint(module.model)] == same_as


def test_a_keyword_at_its_default_does_not_count():
    assert fingerprint(partial(models.cnn, width=1, bn=False)) == fingerprint(partial(models.cnn, width=1))
    assert fingerprint(partial(models.Tree, drop=0.5)) == fingerprint(models.Tree)


def test_a_library_counts_by_name_and_version_and_is_never_read(load, monkeypatch):
    source = """
from matplotlib import pyplot
from numpy.random import beta
from tabulate import tabulate
figure, axes = pyplot.subplots()
def thing():
    import hypothesis
    return axes.plot(beta(1, 1)), tabulate([]), pyplot.close(figure)
"""
    walk, before = identity.Walk(), fingerprint(load(source).thing)
    np.random.beta(1, 1)
    walk.describe(thing := load(source).thing)
    assert fingerprint(thing) == before and walk.functions == [thing]
    for package in ("tabulate", "hypothesis"):
        monkeypatch.setattr(identity, "_version", lambda p, new=package, old=VERSION: old(p) + "1" * (p == new))
        assert fingerprint(thing) != before
