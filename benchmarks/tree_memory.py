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

import sources
import store
from benchmarks.step import DATA_DIR
from common import TREE_MNIST, Training, checkpoint, make_optimizer, make_run, update
from hardware import Hardware
from methods import GrowTree
from models import Tree, resnet18


def main() -> None:
    data = sources.read("mnist", DATA_DIR, DATA_DIR, 28, False, torch.device("cpu"))
    model = partial(Tree, pretrained=resnet18(None, batch_norm=True).state_dict())
    run = make_run(model, TREE_MNIST, Training(1e-4, 128, 5, optimizer="adam"), [data], 0, Hardware())
    method = GrowTree(run, attach="parallel")
    for task in range(50):
        run.t = task
        method.begin()
    make_optimizer(run, run.t, None)
    examples = method.examples()
    run.net.train()
    for batch in itertools.islice(method.batches(examples), 5):
        method.backward(batch)
        update(run)
    with tempfile.TemporaryDirectory() as folder:
        store.save_checkpoint(Path(folder), checkpoint(method, epochs_done=1))
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
