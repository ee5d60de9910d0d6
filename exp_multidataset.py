"""Table III of Increasing Depth: the tree and replay on CIFAR-10 (C), MNIST (M) and Fashion-MNIST (F), a task each.

accelerate launch exp_multidataset.py                    # the paper's protocol
accelerate launch exp_multidataset.py --preset quick     # minutes on a laptop
accelerate launch exp_multidataset.py --dataset A B C    # your own folders

Estimated cost of one seed on one H100: 10 minutes.

The three orders start at the first, second and third data set, and wrap around.
"""

from dataclasses import replace
from functools import partial

import figures
import sweep
from common import PAPER, TREE_CIFAR100, TREE_GRID, Claim, Published, Row, Table, Training
from methods import GrowTree, Replay
from models import Tree, baseline_resnet

THREE_SETS = replace(TREE_CIFAR100, datasets=("cifar10", "mnist", "fashion-mnist"), classes=10, classes_per_task=None)
TREE = Training(lr=1e-4, batch_size=128, epochs=10, weight_decay=1e-6, optimizer="adam")
REPLAY = Training(lr=0.01, batch_size=128, epochs=10, weight_decay=1e-5, optimizer="adam")
SHARED = "One shared head, as published; its forgetting is rescaled from a mean over 3 tasks to one over 2."

# The tree's accuracy, and replay's accuracy and forgetting.
ORDERS = {"C-M-F": (87.35, 77.63, 9.85), "M-F-C": (87.28, 82.05, 1.92), "F-C-M": (87.5, 76.66, 8.28)}

ROWS: list[Row] = []
for start, (order, (tree, accuracy, forgetting)) in enumerate(ORDERS.items()):
    heads, replay = replace(THREE_SETS, start_at=start), partial(Replay, budget=5000)
    one_head, quoted = replace(heads, scenario="domain"), Published(None, (accuracy, None), (forgetting * 3 / 2, None))
    ROWS += [
        Row(f"tree, {order}", Tree, TREE, Published(None, (tree, None), (0, None)), heads, GrowTree, PAPER),
        Row(f"replay, {order}", baseline_resnet, REPLAY, quoted, one_head, replay, PAPER, SHARED),
        Row(f"replay with a head a task, {order}", baseline_resnet, REPLAY, None, heads, replay, PAPER),
    ]

CLAIMS = [
    *(Claim(f"The tree beats replay, {o}", "average_accuracy", f"replay, {o}", f"tree, {o}") for o in ORDERS),
    Claim("It does so on equal terms too", "average_accuracy", "replay with a head a task, C-M-F", "tree, C-M-F"),
    Claim("The order hardly matters to the tree", "average_accuracy", "tree, C-M-F", "tree, M-F-C", within=2),
]

QUICK = {"rows": ["tree, C-M-F", "replay, C-M-F"], "epochs": 2, "train_per_class": 40, "test_per_class": 20}
QUICK |= {"lr": 0.001, "batch_size": 32}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [figures.over_tasks, figures.grown_trees], grid=TREE_GRID)

if __name__ == "__main__":
    sweep.main(TABLE)
