"""The tree with and without its cache of the frozen path, and the two ways to score parents. The weights are random.

python -m benchmarks.tree [DATA_DIR]
"""

import time
from dataclasses import replace
from functools import partial

import torch

from benchmarks.step import read_cifar100
from common import TREE_CIFAR100, Training, make_run, train
from hardware import Hardware
from methods import GrowTree, entropy_ratio
from models import Tree, resnet18


def main() -> None:
    torch.manual_seed(0)
    data, model = read_cifar100(), partial(Tree, pretrained=resnet18(None, batch_norm=True).state_dict())
    benchmark = replace(TREE_CIFAR100, tasks=2, train_per_class=25, test_per_class=25)
    training = Training(1e-4, 128, 20, weight_decay=1e-6, optimizer="adam")
    print(f"{Hardware().name()}, {torch.get_num_threads()} threads, fp32; a chain of 2 tasks of 125 images, 20 epochs")
    states = []
    for cache in (False, True):
        method = GrowTree(make_run(model, benchmark, training, [data], 0, Hardware()), attach="sequence", cache=cache)
        start = time.perf_counter()
        accuracy = train(method)["accuracy"]
        print(f"cache={cache}: {time.perf_counter() - start:.1f} s, accuracy {accuracy}")
        states.append(method.run.net.nodes.state_dict())
    print(
        f"largest difference of a weight: {max((states[0][key] - states[1][key]).abs().max() for key in states[0]):.1e}"
    )

    run, tree = method.run, method.run.net
    while len(tree.nodes) < 10:
        tree.grow(5, parent=len(tree.nodes) - 1)
    start = time.perf_counter()
    once = method.entropy_ratios()
    middle = time.perf_counter()
    with torch.no_grad():
        batches = list(run.feed.in_order(run.feed.examples([run.task])))
        plain = [
            torch.cat([entropy_ratio(tree(batch.x, node)) for batch in batches]).mean().item() for node in range(10)
        ]
    print(f"scoring a chain of 10 nodes: {middle - start:.1f} s, and {time.perf_counter() - middle:.1f} s path by path")
    print(f"largest difference of a ratio: {max(abs(a - b) for a, b in zip(once, plain, strict=True)):.1e}")


if __name__ == "__main__":
    main()
