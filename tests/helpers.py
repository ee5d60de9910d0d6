"""Small runs and tables that several test files share."""

import json
import os
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn

import models
import sources
import sweep
from common import Benchmark, Method, Training, make_run, split_classes
from hardware import Hardware
from tables import Claim, Row, Table

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": ""}
TINY = Benchmark(("generated",), 6, split_classes, 2, shape=(3, 8, 8), train_per_class=9, test_per_class=20)
SGD = Training(lr=0.05, batch_size=4, epochs=2, lr_decay=0.8, momentum=0.8, weight_decay=1e-2)
CPU = Hardware()


def small_net(shape, heads, bn=True):
    layers = [nn.Conv2d(shape[0], 4, 3, 2), *[nn.BatchNorm2d(4), nn.Dropout(0.2)] * bn, nn.Tanh(), nn.Flatten()]
    return models.classifier(nn.Sequential(*layers), shape, heads)


smooth_net = partial(small_net, bn=False)


@cache
def pretrained():
    """Random weights in the form of pretrained ones."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return models.resnet18(None, batch_norm=True).state_dict()


def small_tree(shape, heads, **options):
    return models.Tree(shape, heads, **{"pretrained": pretrained(), "inner": (4, 4)} | options)


def start(method=Method, model=small_net, training=SGD, seed=0, hardware=CPU, **benchmark):
    """A method that is ready for `common.train`, on three tasks of two classes."""
    data = sources.generated(6, 9, 20)
    return method(make_run(model, replace(TINY, **benchmark), training, [data], seed, hardware))


def same(first, second):
    first, second = (x.state_dict() if isinstance(x, nn.Module) else x for x in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


ROWS = [Row("plain", smooth_net, SGD, benchmark=TINY), Row("with BN", small_net, SGD, benchmark=TINY)]


def table(rows=ROWS, **options):
    return Table("exp_tiny.py", "A tiny table.", rows, [Claim("BN helps", "forgetting", "with BN", "plain")], **options)


def run(out, *flags, of=None):
    """Run a table in this process. Returns the exit status and the JSON."""
    of = of or table()
    seeds = [] if "--seeds" in flags else ["--seeds", "0"]
    status = sweep.run_table(of, ["--out", str(out), "--threads", "1", *seeds, *map(str, flags)])
    return status, json.loads((out / f"{of.name}{'-search' * ('--search' in flags)}.json").read_text())


def records(out):
    return {path.name: json.loads(path.read_text()) for path in sorted((out / "records").glob("*.json"))}


def results(out):
    """What must not depend on how the runs were spread over processes."""
    return {name: (record["accuracy"], record.get("batch_norm")) for name, record in records(out).items()}
