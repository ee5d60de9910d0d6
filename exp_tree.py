"""Tables I and II of Increasing Depth: a tree of frozen blocks against six baselines, and trees that go past it.

accelerate launch exp_tree.py                               # the paper's protocol
accelerate launch exp_tree.py --preset quick                # minutes on a laptop
accelerate launch exp_tree.py --rows "tree+, CIFAR-100"     # our best tree
"""

from dataclasses import replace
from functools import partial

import figures
import sweep
from common import TREE_CIFAR100, TREE_MNIST, TREE_TINY_IMAGENET, Training
from flags import TREE_GRID
from methods import AGEM, EWC, Cumulative, FitDiscriminant, Grow, GrowAnnealed, GrowTree, LwF, Replay
from models import PNN, Discriminant, Separate, Tree, baseline_resnet
from tables import Claim, Published, Row, Table
from weights import PAPER

adam = partial(Training, batch_size=128, weight_decay=1e-6, optimizer="adam")
sgd = partial(Training, batch_size=128, momentum=0.9)
ewc, agem = partial(EWC, strength=100), partial(AGEM, per_task=250, reference_size=256)  # λ from exp_defaults.py
MNIST, CIFAR, TINY, RESNET = TREE_MNIST, TREE_CIFAR100, TREE_TINY_IMAGENET, baseline_resnet
FLAT_MNIST = replace(MNIST, shape=(1, 28, 28), mean=(0.1307,), std=(0.3081,))
FLAT_CIFAR, FLAT_TINY = replace(CIFAR, shape=(3, 32, 32)), replace(TINY, shape=(3, 32, 32))

# The row, its benchmark, model, method and settings, and the published accuracy and forgetting.
# fmt: off
TABLE_I: list[tuple] = [
    ("upper, Permuted MNIST", MNIST, Separate, Grow, adam(0.01, epochs=20), 96.53, 0),
    ("EWC, Permuted MNIST", MNIST, RESNET, ewc, sgd(0.001, epochs=5), 20.96, 74.24),
    ("replay, Permuted MNIST", MNIST, RESNET, partial(Replay, budget=12500), adam(0.001, epochs=5), 71.95, 23.59),
    ("A-GEM, Permuted MNIST", MNIST, RESNET, agem, adam(0.0008, epochs=5, weight_decay=1e-4), 11.75, 85.07),
    ("PNN, Permuted MNIST", FLAT_MNIST, PNN, Grow, sgd(0.01, epochs=20, momentum=0.8), 98.39, 0),
    ("LwF, Permuted MNIST", MNIST, RESNET, LwF, sgd(0.001, epochs=5, weight_decay=1e-6), 16.89, 79.26),
    ("tree, Permuted MNIST", MNIST, Tree, GrowTree, adam(1e-4, epochs=5), 94.27, 0),
    ("upper, CIFAR-100", CIFAR, RESNET, Cumulative, adam(0.001, epochs=10), 86.37, 0.98),
    ("EWC, CIFAR-100", CIFAR, RESNET, ewc, sgd(0.01, epochs=5), 63.96, 20.54),
    ("replay, CIFAR-100", CIFAR, RESNET, partial(Replay, budget=5000), adam(0.0008, epochs=5), 79.73, 5.26),
    ("A-GEM, CIFAR-100", CIFAR, RESNET, agem, adam(0.0008, epochs=5, weight_decay=1e-5, batch_size=10), 51.4, 29.92),
    ("PNN, CIFAR-100", FLAT_CIFAR, PNN, Grow, sgd(0.01, epochs=20, momentum=0.8), 69.56, 0),
    ("LwF, CIFAR-100", CIFAR, RESNET, LwF, sgd(0.01, epochs=20, weight_decay=1e-5), 45.91, 41.8),
    ("tree, CIFAR-100", CIFAR, Tree, GrowTree, adam(1e-4, epochs=20, batch_size=8), 79.35, 0),
    ("upper, Tiny ImageNet", TINY, RESNET, Cumulative, adam(0.001, epochs=10), 67.39, 1.55),
    ("EWC, Tiny ImageNet", TINY, RESNET, ewc, sgd(0.01, epochs=5), 10.0, 19.3),
    ("replay, Tiny ImageNet", TINY, RESNET, partial(Replay, budget=5000),
     adam(0.001, epochs=5, weight_decay=1e-4), 43.61, 17.28),
    ("A-GEM, Tiny ImageNet", TINY, RESNET, agem, adam(8e-4, epochs=5, weight_decay=1e-5, batch_size=10), 41.45, 26.18),
    ("PNN, Tiny ImageNet", FLAT_TINY, PNN, Grow, sgd(0.01, epochs=20, momentum=0.8), 43.54, 0),
    ("LwF, Tiny ImageNet", TINY, RESNET, LwF, sgd(0.01, epochs=20, weight_decay=1e-5), 25.28, 45.39),
    ("tree, Tiny ImageNet", TINY, Tree, GrowTree, adam(1e-4, epochs=20), 58.14, 0),
]
ROWS = []
for name, benchmark, model, method, training, accuracy, forgetting in TABLE_I:
    tasks = 50 if "MNIST" in name else 20
    published = Published(None, (accuracy, None), (forgetting * tasks / (tasks - 1), None))
    note = "The published forgetting is rescaled from a mean over T tasks to one over T − 1." if forgetting else ""
    ROWS.append(Row(name, model, training, published, benchmark, method, None if model is PNN else PAPER, note))

for name, attach, weights, accuracy in [  # Table II, whose sequential and parallel trees had no pretraining
    ("base", "entropy", PAPER, 78.97), ("no pretraining", "entropy", None, 64.73),
    ("sequential", "sequence", PAPER, 0), ("sequential no pretraining", "sequence", None, 57.07),
    ("parallel", "parallel", PAPER, 0), ("parallel no pretraining", "parallel", None, 64.66),
]:
    quoted = Published(None, (accuracy, None)) if accuracy else None
    grow = partial(GrowTree, attach=attach, threshold=0.8)
    ROWS.append(Row(f"tree {name}, CIFAR-100", Tree, adam(1e-4, epochs=20), quoted, CIFAR, grow, weights))
# fmt: on

# Past the paper, at the settings that exp_defaults.py chose.
ours = partial(Row, training=adam(0.01, epochs=4), benchmark=CIFAR, weights=PAPER, note="Ours, not the paper's.")
plus, annealed = partial(Tree, batch_norm=True, drop=0), partial(GrowAnnealed, attach="parallel")
NO_TASK = replace(CIFAR, scenario="class")
ROWS += [
    ours("tree+, CIFAR-100", plus, method=annealed),
    ours("small tree, CIFAR-100", partial(plus, inner=(256, 128)), method=annealed),
    ours("lda, CIFAR-100", Discriminant, method=FitDiscriminant),
    ours("tree+ no task label, CIFAR-100", plus, benchmark=NO_TASK, method=annealed),
    ours("lda no task label, CIFAR-100", Discriminant, benchmark=NO_TASK, method=FitDiscriminant),
]

CLAIMS = [
    Claim(text, "average_accuracy", f"{lower}, {data}", f"{higher}, {data}", within)
    for text, data, lower, higher, within in [
        ("The tree beats PNN on natural images", "CIFAR-100", "PNN", "tree", None),
        ("The tree is level with replay", "CIFAR-100", "replay", "tree", 2),
        ("The tree beats replay on Tiny ImageNet", "Tiny ImageNet", "replay", "tree", None),
        ("Pretraining helps the tree", "CIFAR-100", "tree no pretraining", "tree base", None),
        ("Entropy beats a chain", "CIFAR-100", "tree sequential no pretraining", "tree no pretraining", None),
        ("Ours: tree+ beats the discriminant", "CIFAR-100", "lda", "tree+", None),
        ("Ours: with no task label too", "CIFAR-100", "lda no task label", "tree+ no task label", None),
    ]
]

QUICK = {"rows": ["replay, C*", "tree base*", "tree+, *", "lda, *"], "tasks": 2, "epochs": 3, "batch_size": 32}
QUICK |= {"train_per_class": 100}
FIGURES = (figures.grown_trees, partial(figures.over_tasks, name="fig3"))
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, FIGURES, grid=TREE_GRID, search_tasks=3)

if __name__ == "__main__":
    sweep.main(TABLE)
