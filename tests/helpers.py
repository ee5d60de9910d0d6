"""Small runs and tables that several test files share."""

import itertools
import json
import os
import re
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import common
import models
import sweep
from common import Benchmark, Claim, Method, Row, Table, Training, make_run, split_classes
from continual_tables.data import sources
from continual_tables.device.hardware import Hardware

ROOT = Path(__file__).parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}", "CUDA_VISIBLE_DEVICES": ""}
TINY = Benchmark(("generated",), 6, split_classes, 2, shape=(3, 8, 8), train_per_class=9, test_per_class=20)
SGD = Training(lr=0.05, batch_size=4, epochs=2, lr_decay=0.8, momentum=0.8, weight_decay=1e-2)
CPU = Hardware()


def small_net(shape, heads, bn=True):
    layers = [nn.Conv2d(shape[0], 4, 3, 2), *[nn.BatchNorm2d(4), nn.Dropout(0.2)] * bn, nn.Tanh(), nn.Flatten()]
    return models.classifier(nn.Sequential(*layers), shape, heads)


smooth_net = partial(small_net, bn=False)


def exact_net(shape, heads):
    """In double precision, where Adam does not magnify rounding."""
    net = smooth_net(shape, heads).double()
    net.body.register_forward_pre_hook(lambda _, inputs: (inputs[0].double() * 255).round() / 255)
    return net


@cache
def pretrained():
    """Random weights in the form of pretrained ones."""
    with torch.random.fork_rng(), torch.device("cpu"):
        torch.manual_seed(1)
        return models.resnet18(None, batch_norm=True).state_dict()


def small_tree(shape, heads, **options):
    return models.Tree(shape, heads, **{"pretrained": pretrained(), "inner": (4, 4)} | options)


def start(method=Method, model=small_net, training=SGD, seed=0, hardware=CPU, **benchmark):
    """A method that is ready for `common.fit`, on three tasks of two classes."""
    data = sources.generated(6, 9, 20)
    return method(make_run(model, replace(TINY, **benchmark), training, [data], seed, hardware))


def same(first, second):
    first, second = (x.state_dict() if isinstance(x, nn.Module) else x for x in (first, second))
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


ROWS = [Row("plain", smooth_net, SGD, benchmark=TINY), Row("with BN", small_net, SGD, benchmark=TINY)]


def table(rows=ROWS, **options):
    claims = [Claim("BN helps", "forgetting", "with BN", "plain")]
    return Table("exp_tiny.py", "A tiny table.", rows, claims if len(rows) > 1 else [], **options)


def run_table(of, words):
    return sweep._launch(of, words)[0]


def run(out, *flags, of=None):
    """Run a table in this process. Returns the exit status and the JSON."""
    of = of or table()
    seeds = [] if "--seeds" in flags else ["--seeds", "0"]
    status = run_table(of, ["--out", str(out), "--threads", "1", *seeds, *map(str, flags)])
    newest = max(out.glob(f"{of.name}*.json"), key=lambda path: path.stat().st_mtime_ns)
    return status, json.loads(newest.read_text())


def records(out):
    return {path.name: json.loads(path.read_text()) for path in sorted((out / "records").glob("*.json"))}


def results(out):
    """What must not depend on how the runs were spread over processes."""
    return {name: (record["accuracy"], record.get("batch_norm")) for name, record in records(out).items()}


def watch_tasks(started):
    """A stand-in for `workers.fit` that calls `started` with the run at each task's first step, and changes no key."""

    def fit(method, saved, save, progress, *more):
        seen = set()

        def step(fraction):
            if method.run.t not in seen:
                seen.add(method.run.t)
                started(method.run)
            progress(fraction)

        return common.fit(method, saved, save, step, *more)

    return fit


def shades(root):
    """A folder of four classes with the same pixels on every machine."""
    for split, count in (("train", 6), ("test", 4)):
        for label, number in itertools.product(range(4), range(count)):
            (root / split / f"c{label}").mkdir(parents=True, exist_ok=True)
            pixels = (np.arange(48) * (label + 1) * 37 + number * 11 + count) % 256
            Image.fromarray(pixels.astype(np.uint8).reshape(4, 4, 3)).save(root / split / f"c{label}/{number}.png")
    return root


def blocks(page, kind="python|sh"):
    """A page's examples, each with its language."""
    return re.findall(rf"```({kind})\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def logged(out):
    """The curves of each run in TensorBoard's folder."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    runs = [EventAccumulator(str(folder)).Reload() for folder in sorted(out.glob("logs/*"))]
    return [{tag: [[e.step, e.value] for e in each.Scalars(tag)] for tag in each.Tags()["scalars"]} for each in runs]
