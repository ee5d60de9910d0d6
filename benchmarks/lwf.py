"""LwF with and without its cache of the teacher's answers, on the second of two tasks. The weights are random.

python -m benchmarks.lwf [DATA_DIR]
"""

import time
from dataclasses import replace

import torch

from benchmarks.step import read_cifar100
from common import TREE_CIFAR100, Training, make_run, train
from hardware import Hardware
from methods import LwF
from models import baseline_resnet
from sources import Data


class Uncached(LwF):
    """A subclass asks its teacher at every step."""


def second_task(kind: type[LwF], data: Data) -> tuple[float, torch.Tensor]:
    """Its seconds, tests included, and the weights after it."""
    benchmark = replace(TREE_CIFAR100, tasks=2, train_per_class=25, test_per_class=1)
    run, starts = make_run(baseline_resnet, benchmark, Training(1e-3, 128, 20), [data], 0, Hardware()), []
    method = kind(run)
    method.begin = lambda: starts.append(time.perf_counter())  # type: ignore[method-assign]
    train(method)
    return time.perf_counter() - starts[1], torch.cat([p.detach().flatten() for p in run.net.parameters()])


def main() -> None:
    data = read_cifar100()
    print(f"{Hardware().name()}, {torch.get_num_threads()} threads, fp32; a task of 125 images, 20 epochs")
    (plain, before), (cached, after) = (second_task(kind, data) for kind in (Uncached, LwF))
    print(f"without the cache: {plain:.1f} s; with it: {cached:.1f} s")
    print(f"largest difference of a weight: {(before - after).abs().max():.1e}")


if __name__ == "__main__":
    main()
