"""Where the defaults that no paper gives come from: candidates, on held-out training images of the first three tasks.

accelerate launch --mixed_precision bf16 exp_defaults.py --weights timm/resnet18.a1_in1k --seeds 0
"""

from dataclasses import replace
from functools import partial

import sweep
from common import SPLIT_CIFAR100, TREE_CIFAR100, TREE_MNIST, TREE_TINY_IMAGENET, Training
from methods import EWC, FitDiscriminant, GrowTree
from models import Discriminant, Tree, baseline_resnet, resnet
from tables import Row, Table
from weights import PAPER

held_out = partial(replace, holdout=True, tasks=3)
TASK = held_out(TREE_CIFAR100)
NO_TASK = replace(TASK, scenario="class")
ADAM = Training(lr=3e-3, batch_size=128, epochs=4, weight_decay=1e-6, optimizer="adam")
candidate = partial(Row, training=ADAM, benchmark=TASK, method=partial(GrowTree, attach="parallel"), weights=PAPER)
plus = partial(Tree, batch_norm=True, drop=0)

ROWS = [
    *(
        candidate(f"lda, shrinkage {s}", partial(Discriminant, shrinkage=s), benchmark=NO_TASK, method=FitDiscriminant)
        for s in (0.01, 0.1, 0.3)
    ),
    *(candidate(f"tree+, rate {lr}", plus, training=replace(ADAM, lr=lr)) for lr in (0.001, 0.003)),
    candidate("tree+, entropy rule", plus, method=GrowTree),
    candidate("tree+, stochastic depth", partial(plus, drop=0.5)),
    *(
        candidate(f"small tree, inner widths {inner}", partial(plus, inner=inner))
        for inner in ((56, 112, 112), (256,), (256, 128))
    ),
]

# Choosing λ at the full protocol costs more than the row that it serves, so these train for less.
EWC_SGD = Training(lr=0.01, batch_size=128, epochs=2, momentum=0.9)
RESNET = Training(lr=0.05, batch_size=8, epochs=2, lr_decay=0.8, momentum=0.8, weight_decay=1e-4)
for name, model, training, benchmark, weights in [
    ("Table 8", partial(resnet, depth=18), RESNET, held_out(SPLIT_CIFAR100, train_per_class=100), None),
    (
        "Permuted MNIST",
        baseline_resnet,
        replace(EWC_SGD, lr=0.001),
        held_out(TREE_MNIST, train_per_class=100, test_per_class=50),
        PAPER,
    ),
    ("CIFAR-100", baseline_resnet, EWC_SGD, held_out(TREE_CIFAR100, train_per_class=200), PAPER),
    ("Tiny ImageNet", baseline_resnet, EWC_SGD, held_out(TREE_TINY_IMAGENET, train_per_class=100), PAPER),
]:
    for strength in (1, 10, 100, 1000):
        ewc = partial(EWC, strength=strength, images=100)
        ROWS.append(Row(f"EWC, {name}, lambda {strength}", model, training, None, benchmark, ewc, weights))

QUICK = {"rows": ["lda*"]}
TABLE = Table(__file__, __doc__, ROWS, quick=QUICK)

if __name__ == "__main__":
    sweep.main(TABLE)
