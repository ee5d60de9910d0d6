import importlib.util
import itertools
import sys
from functools import partial

import pytest

import models
from identity import fingerprint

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
