"""Peak memory of the tree at its largest: the last of Permuted MNIST's 50 tasks, on all 60,000 images. For Linux.

python -m benchmarks.tree_memory [DATA_DIR]

The 49 earlier nodes are grown, not trained. The last task fills both caches in fp32, takes a few steps and is saved.
Scoring parents and testing hold one batch at a time, so they are left out: they would take hours.
"""

import itertools
import resource
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.step import DATA_DIR
from common import TREE_MNIST, Training, begin_task, make_run, step
from continual_tables.data import sources
from continual_tables.device.hardware import Hardware
from continual_tables.storage import checkpoints
from methods import GrowTree
from models import Tree, resnet18


def main() -> None:
    data = sources.read("mnist", DATA_DIR, DATA_DIR, 28, False, torch.device("cpu"))
    model = partial(Tree, pretrained=resnet18(None, batch_norm=True).state_dict())
    run = make_run(model, TREE_MNIST, Training(1e-4, 128, 5, optimizer="adam"), [data], 0, Hardware())
    method = GrowTree(run, attach="parallel")
    objects = checkpoints.index_objects(method)
    for task in range(49):
        run.t = task
        method.begin()
    run.t = 49
    begin_task(method, run.t)
    run.net.train()
    for batch in itertools.islice(method.batches(run.examples), 5):
        step(method, batch)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save(Path(folder), checkpoints.capture(objects))
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
