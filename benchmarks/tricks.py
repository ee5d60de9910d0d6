"""What each of the CPU's tricks gains alone: a step without it against a step with it, in turns and on one thread.

python -m benchmarks.tricks [TRICK ...]
"""

import math
import statistics
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

import common
import convolution
import exp_table1
import exp_table10
import exp_tree
import hardware
import models
import sources

ROWS = {row.name: row for row in [*exp_table1.ROWS, *exp_table10.ROWS, *exp_tree.ROWS]}
TREE, TREE_128, LWF, VIT = "tree, CIFAR-100", "tree base, CIFAR-100", "LwF, CIFAR-100", "ViT-512/1024"
BF16 = "plain formulas in bf16"
WITHOUT: dict[str, tuple[list[str], Any]] = {
    "the product": (["CNN x4", "CNN x8", TREE], lambda: patch.object(hardware, "suits", lambda _: False)),
    "2×2 maps": ([LWF, TREE_128], lambda: patch.object(convolution, "MIN_IMAGES", math.inf)),
    "instance norm": ([LWF, TREE, TREE_128], lambda: patch.object(hardware, "is_instance_norm", lambda _: False)),
    "class token": ([VIT], lambda: patch.object(hardware, "is_vit", lambda _: False)),
    "memory order": (["ResNet-18", TREE], lambda: patch.object(common, "in_memory_order", lambda *_: nullcontext())),
    "bare SGD": (["CNN x1", "CNN x4", "MLP-512"], lambda: patch.object(common, "_is_bare_sgd", lambda _: False)),
    "skipped blocks": ([TREE, TREE_128], lambda: patch.object(models.Block, "buffers", lambda _: [None])),  # as with BN
    BF16: ([LWF, VIT], lambda: patch.multiple(hardware, is_instance_norm=lambda _: False, sdpa_kernel=nullcontext)),
}
IMAGES = {"CNN x1": 40, "MLP-512": 40, TREE: 24, TREE_128: 256, LWF: 128, VIT: 64}  # a class, or else 12
REPEATS = 3


def step_seconds(name: str, precision: str) -> float:
    """The mean of an epoch's steps but the first."""
    row, ticks = ROWS[name], []
    data = sources.generated(5, IMAGES.get(name, 12), 1)
    benchmark, training = replace(row.benchmark, tasks=1), replace(row.training, epochs=1, lr=1e-3)
    model = partial(row.model, pretrained=models.resnet18(None, True).state_dict()) if row.weights else row.model
    run = common.make_run(model, benchmark, training, [data], 0, hardware.Hardware(precision=precision))
    common.train(row.method(run), progress=lambda _: ticks.append(time.perf_counter()))
    return (ticks[-1] - ticks[0]) / (len(ticks) - 1)


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(WITHOUT):
        sys.exit(f"Error: there is no trick {min(unknown)!r}. Use any of {', '.join(map(repr, WITHOUT))}.")
    torch.set_num_threads(1)
    print(f"{hardware.Hardware().name()}, torch {torch.__version__}; the median gain of {REPEATS} turns")
    for trick in sys.argv[1:] or WITHOUT:
        names, without = WITHOUT[trick]
        if trick == BF16 and hardware.bf16_slowdown():
            continue
        for name in names:
            ratios = []
            for _ in range(REPEATS):
                times = []
                for way in (without, nullcontext):
                    with way():
                        times.append(step_seconds(name, "bf16" if trick == BF16 else "fp32"))
                ratios.append(times[0] / times[1])
            print(f"{trick}, {name}: {statistics.median(ratios) - 1:+.0%}", flush=True)


if __name__ == "__main__":
    main()
