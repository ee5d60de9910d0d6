"""Where the defaults that no paper gives come from: candidates, on held-out training images of the first tasks.

accelerate launch exp_defaults.py --seeds 0

Estimated cost of one seed on one H100: a minute.

A default gives way to another candidate only if that wins by more than a point. A-GEM's had to win by three.
"""

from dataclasses import replace
from functools import partial

import sweep
from common import PAPER, SPLIT_CIFAR100, TREE_CIFAR100, Row, Table, Training
from methods import AGEM, EWC, FitDiscriminant, GrowAnnealed, GrowTree
from models import Discriminant, Tree, baseline_resnet, cnn, resnet

held_out = partial(replace, holdout=True, tasks=3)
TASK, NO_TASK = held_out(TREE_CIFAR100), held_out(TREE_CIFAR100, scenario="class")
ADAM = Training(lr=0.01, batch_size=128, epochs=4, weight_decay=1e-6, optimizer="adam")
plus, in_parallel = partial(Tree, batch_norm=True, drop=0), partial(GrowAnnealed, attach="parallel")
candidate = partial(Row, training=ADAM, benchmark=TASK, method=in_parallel, weights=PAPER)
discriminant = partial(candidate, benchmark=NO_TASK, method=FitDiscriminant)

ROWS = [
    *(
        discriminant(f"lda no task label, shrinkage {s}", partial(Discriminant, shrinkage=s))
        for s in (0.01, 0.1, 0.3, 0.6)
    ),
    *(candidate(f"tree+, rate {lr}", plus, training=replace(ADAM, lr=lr)) for lr in (0.003, 0.01, 0.03)),
    candidate("tree+, constant rate", plus, method=partial(GrowTree, attach="parallel")),
    candidate("tree+, entropy rule", plus, method=GrowAnnealed),
    *(candidate(f"small tree, inner widths {w}", partial(plus, inner=w)) for w in ((56, 112, 112), (256,), (256, 128))),
    *(
        candidate(f"tree+ no task label, weight {w}", partial(plus, lda_weight=w), benchmark=NO_TASK)
        for w in (0, 0.1, 1)
    ),
]

# Choosing λ at the full protocol would cost more than the rows that it serves, so these train for less.
SGD = Training(lr=0.01, batch_size=32, epochs=4, momentum=0.9)  # about as many steps as the protocol's
RESNET = Training(lr=0.05, batch_size=8, epochs=1, lr_decay=0.8, momentum=0.8, weight_decay=1e-4)
for strength in (1, 10, 100, 1000):
    ewc = partial(Row, method=partial(EWC, strength=strength, images=100))
    small_cifar, small_64 = (held_out(b, train_per_class=150) for b in (SPLIT_CIFAR100, TREE_CIFAR100))
    ROWS += [
        ewc(f"EWC for Table 8, lambda {strength}", partial(resnet, depth=18), RESNET, benchmark=small_cifar),
        ewc(f"EWC for Table I, lambda {strength}", baseline_resnet, SGD, benchmark=small_64, weights=PAPER),
    ]

# A-GEM's reference batch, over six tasks, on a small network that forgets as ResNet-18 does.
forgetful, SIX = partial(cnn, width=1, bn=True, gap=True), held_out(SPLIT_CIFAR100, tasks=6)
for size in (8, 256):
    agem = partial(AGEM, budget=1000, reference_size=size)
    ROWS += [Row(f"A-GEM for Table 8, reference {size}", forgetful, replace(RESNET, epochs=10), None, SIX, agem)]

QUICK = {"rows": ["lda*"]}
TABLE = Table(__file__, __doc__, ROWS, quick=QUICK)

if __name__ == "__main__":
    sweep.main(TABLE)
