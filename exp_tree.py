"""Tables I and II of Increasing Depth: a tree of frozen blocks against six baselines, and trees that go past it.

accelerate launch exp_tree.py                               # the paper's protocol
accelerate launch exp_tree.py --preset quick                # minutes on a laptop
accelerate launch exp_tree.py --rows "tree+, CIFAR-100"     # our best tree

Estimated cost of one seed on one H100: 3 hours.
"""

from dataclasses import replace
from functools import partial

import figures
import sweep
from common import (
    PAPER,
    TREE_CIFAR100,
    TREE_GRID,
    TREE_MNIST,
    TREE_TINY_IMAGENET,
    Claim,
    Published,
    Row,
    Table,
    Training,
)
from methods import AGEM, EWC, Cumulative, FitDiscriminant, Grow, GrowAnnealed, GrowTree, LwF, Replay
from models import PNN, Discriminant, Separate, Tree, baseline_resnet

adam = partial(Training, batch_size=128, weight_decay=1e-6, optimizer="adam")
sgd = partial(Training, batch_size=128, momentum=0.9)
ewc, agem = partial(EWC, strength=100), partial(AGEM, per_task=250, reference_size=256)  # λ: docs/protocol.md
MNIST, CIFAR, TINY = TREE_MNIST, TREE_CIFAR100, TREE_TINY_IMAGENET
FLAT_MNIST = replace(MNIST, shape=(1, 28, 28), mean=(0.1307,), std=(0.3081,))
FLAT_CIFAR, FLAT_TINY = replace(CIFAR, shape=(3, 32, 32)), replace(TINY, shape=(3, 32, 32))
RESCALED = "The published forgetting is rescaled from a mean over T tasks to one over T − 1."

baseline = partial(Row, model=baseline_resnet, weights=PAPER, note=RESCALED)
pnn = partial(Row, model=PNN, training=sgd(0.01, epochs=20, momentum=0.8), method=Grow)
tree = partial(Row, model=Tree, method=GrowTree, weights=PAPER)
ablation = partial(tree, training=adam(1e-4, epochs=20), benchmark=CIFAR)
grow = partial(GrowTree, threshold=0.8)


def paper(accuracy: float, forgetting: float | None = None, tasks: int = 20) -> Published:
    return Published(None, (accuracy, None), None if forgetting is None else (forgetting * tasks / (tasks - 1), None))


# fmt: off
ROWS = [
    # Table I
    Row("upper, Permuted MNIST", Separate, adam(0.01, epochs=20), paper(96.53, 0), MNIST, method=Grow, weights=PAPER),
    baseline("EWC, Permuted MNIST", benchmark=MNIST, method=ewc,
             training=sgd(0.001, epochs=5), published=paper(20.96, 74.24, tasks=50)),
    baseline("replay, Permuted MNIST", benchmark=MNIST, method=partial(Replay, budget=12500),
             training=adam(0.001, epochs=5), published=paper(71.95, 23.59, tasks=50)),
    baseline("A-GEM, Permuted MNIST", benchmark=MNIST, method=agem,
             training=adam(0.0008, epochs=5, weight_decay=1e-4), published=paper(11.75, 85.07, tasks=50)),
    pnn("PNN, Permuted MNIST", benchmark=FLAT_MNIST, published=paper(98.39, 0)),
    baseline("LwF, Permuted MNIST", benchmark=MNIST, method=LwF,
             training=sgd(0.001, epochs=5, weight_decay=1e-6), published=paper(16.89, 79.26, tasks=50)),
    tree("tree, Permuted MNIST", benchmark=MNIST, training=adam(1e-4, epochs=5), published=paper(94.27, 0)),

    baseline("upper, CIFAR-100", benchmark=CIFAR, method=Cumulative,
             training=adam(0.001, epochs=10), published=paper(86.37, 0.98)),
    baseline("EWC, CIFAR-100", benchmark=CIFAR, method=ewc,
             training=sgd(0.01, epochs=5), published=paper(63.96, 20.54)),
    baseline("replay, CIFAR-100", benchmark=CIFAR, method=partial(Replay, budget=5000),
             training=adam(0.0008, epochs=5), published=paper(79.73, 5.26)),
    baseline("A-GEM, CIFAR-100", benchmark=CIFAR, method=agem,
             training=adam(0.0008, epochs=5, weight_decay=1e-5, batch_size=10), published=paper(51.4, 29.92)),
    pnn("PNN, CIFAR-100", benchmark=FLAT_CIFAR, published=paper(69.56, 0)),
    baseline("LwF, CIFAR-100", benchmark=CIFAR, method=LwF,
             training=sgd(0.01, epochs=20, weight_decay=1e-5), published=paper(45.91, 41.8)),
    tree("tree, CIFAR-100", benchmark=CIFAR, training=adam(1e-4, epochs=20, batch_size=8), published=paper(79.35, 0)),

    baseline("upper, Tiny ImageNet", benchmark=TINY, method=Cumulative,
             training=adam(0.001, epochs=10), published=paper(67.39, 1.55)),
    baseline("EWC, Tiny ImageNet", benchmark=TINY, method=ewc,
             training=sgd(0.01, epochs=5), published=paper(10.0, 19.3)),
    baseline("replay, Tiny ImageNet", benchmark=TINY, method=partial(Replay, budget=5000),
             training=adam(0.001, epochs=5, weight_decay=1e-4), published=paper(43.61, 17.28)),
    baseline("A-GEM, Tiny ImageNet", benchmark=TINY, method=agem,
             training=adam(0.0008, epochs=5, weight_decay=1e-5, batch_size=10), published=paper(41.45, 26.18)),
    pnn("PNN, Tiny ImageNet", benchmark=FLAT_TINY, published=paper(43.54, 0)),
    baseline("LwF, Tiny ImageNet", benchmark=TINY, method=LwF,
             training=sgd(0.01, epochs=20, weight_decay=1e-5), published=paper(25.28, 45.39)),
    tree("tree, Tiny ImageNet", benchmark=TINY, training=adam(1e-4, epochs=20), published=paper(58.14, 0)),

    # Table II, whose sequential and parallel trees had no pretraining
    ablation("tree base, CIFAR-100", method=grow, published=paper(78.97)),
    ablation("tree no pretraining, CIFAR-100", method=grow, weights=None, published=paper(64.73)),
    ablation("tree sequential, CIFAR-100", method=partial(grow, attach="sequence")),
    ablation("tree sequential no pretraining, CIFAR-100", method=partial(grow, attach="sequence"), weights=None,
             published=paper(57.07)),
    ablation("tree parallel, CIFAR-100", method=partial(grow, attach="parallel")),
    ablation("tree parallel no pretraining, CIFAR-100", method=partial(grow, attach="parallel"), weights=None,
             published=paper(64.66)),
]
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

beats = partial(Claim, metric="average_accuracy")
CLAIMS = [
    beats("The tree beats PNN on natural images", lower="PNN, CIFAR-100", higher="tree, CIFAR-100"),
    beats("The tree beats EWC", lower="EWC, CIFAR-100", higher="tree, CIFAR-100"),
    beats("The tree beats A-GEM", lower="A-GEM, CIFAR-100", higher="tree, CIFAR-100"),
    beats("The tree beats LwF", lower="LwF, CIFAR-100", higher="tree, CIFAR-100"),
    beats("The tree is level with replay", lower="replay, CIFAR-100", higher="tree, CIFAR-100", within=2),
    beats("The tree beats replay on Tiny ImageNet", lower="replay, Tiny ImageNet", higher="tree, Tiny ImageNet"),
    beats("Pretraining helps the tree", lower="tree no pretraining, CIFAR-100", higher="tree base, CIFAR-100"),
    beats(
        "Entropy beats a chain",
        lower="tree sequential no pretraining, CIFAR-100",
        higher="tree no pretraining, CIFAR-100",
    ),
    beats("Ours: tree+ beats the discriminant", lower="lda, CIFAR-100", higher="tree+, CIFAR-100"),
    beats(
        "Ours: with no task label too", lower="lda no task label, CIFAR-100", higher="tree+ no task label, CIFAR-100"
    ),
]

QUICK = {"rows": ["replay, C*", "tree base*", "tree+, *", "lda, *"], "tasks": 2, "epochs": 3, "batch_size": 32}
QUICK |= {"train_per_class": 100}
FIGURES = (figures.grown_trees, partial(figures.over_tasks, name="fig3"))
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, FIGURES, grid=TREE_GRID, search_tasks=3)

if __name__ == "__main__":
    sweep.main(TABLE)
