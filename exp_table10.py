"""Table 10: the same architectures at 10 and at 50 epochs a task, on Split CIFAR-100.

accelerate launch exp_table10.py                   # the paper's protocol
accelerate launch exp_table10.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: 25 minutes.
"""

from dataclasses import replace
from functools import partial

import figures
import sweep
from common import Claim, Published, Row, Table, Training
from models import cnn, mlp, resnet

CNN = Training(lr=0.05, batch_size=8, epochs=10)  # a constant rate; --lr-decay 0.8 gives the appendix's decay
MLP = replace(CNN, lr_decay=0.8)
RESNET = Training(lr=0.05, batch_size=8, epochs=10, lr_decay=0.8, momentum=0.8, weight_decay=1e-4)
BOTTLENECK = Training(lr=0.01, batch_size=64, epochs=10, weight_decay=1e-4)

# The published numbers at 10 epochs, then at 50.
# fmt: off
ARCHITECTURES = [
    ("ResNet-18", partial(resnet, depth=18), RESNET,
     Published(11.2, (45.0, 0.63), (36.8, 1.08), (74.9, 3.98)),
     Published(11.2, (37.1, 0.59), (48.9, 1.35), (82.4, 4.83))),
    ("ResNet-18 w/o GAP", partial(resnet, depth=18, gap=False), RESNET,
     Published(11.9, (67.4, 0.76), (11.2, 1.98), (74.2, 4.79)),
     Published(11.9, (66.1, 0.44), (17.3, 1.43), (80.2, 4.77))),
    ("ResNet-50", partial(resnet, depth=50), BOTTLENECK,
     Published(23.6, (56.2, 0.88), (9.5, 0.38), (67.8, 5.09)),
     Published(23.6, (53.4, 0.29), (14.5, 0.64), (75.3, 5.65))),
    ("ResNet-50 w/o GAP", partial(resnet, depth=50, gap=False), BOTTLENECK,
     Published(26.7, (71.4, 0.29), (6.6, 0.12), (73.0, 5.18)),
     Published(26.7, (71.2, 0.18), (7.3, 0.22), (76.5, 4.87))),
    ("MLP-512", partial(mlp, width=512), MLP,
     Published(1.9, (53.9, 0.99), (14.0, 1.41), (63.2, 6.35)),
     Published(1.9, (53.7, 1.06), (17.2, 1.51), (64.7, 5.77))),
    ("MLP-512 + BN", partial(mlp, width=512, bn=True), MLP,
     Published(1.9, (58.2, 0.55), (12.8, 0.71), (69.5, 4.11)),
     Published(1.9, (57.0, 0.43), (17.6, 0.47), (72.0, 4.25))),
    ("MLP-1024", partial(mlp, width=1024), MLP,
     Published(4.3, (57.1, 0.4), (9.0, 1.11), (65.3, 2.42)),
     Published(4.3, (57.5, 1.18), (13.6, 1.36), (73.4, 3.41))),
    ("MLP-1024 + BN", partial(mlp, width=1024, bn=True), MLP,
     Published(4.3, (62.0, 0.66), (8.3, 0.74), (71.1, 2.48)),
     Published(4.3, (61.5, 0.5), (13.5, 1.37), (72.8, 2.68))),
    ("CNN x4", partial(cnn, width=4), CNN,
     Published(2.3, (68.1, 0.5), (8.7, 0.21), (76.4, 6.92)),
     Published(2.3, (62.6, 0.4), (14.4, 0.62), (75.2, 6.25))),
    ("CNN x4 + BN", partial(cnn, width=4, bn=True), CNN,
     Published(2.3, (74.0, 0.56), (8.1, 0.35), (81.7, 6.68)),
     Published(2.3, (68.9, 0.93), (13.8, 0.68), (80.7, 5.83))),
    ("CNN x4 + MaxPool", partial(cnn, width=4, pool="max"), CNN,
     Published(2.3, (74.4, 0.34), (9.3, 0.47), (83.3, 6.1)),
     Published(2.3, (69.3, 0.79), (13.5, 0.85), (81.9, 5.47))),
    ("CNN x8", partial(cnn, width=8), CNN,
     Published(7.5, (69.9, 0.62), (8.0, 0.71), (77.5, 6.78)),
     Published(7.5, (64.3, 0.82), (13.2, 1.01), (78.8, 6.61))),
    ("CNN x8 + BN", partial(cnn, width=8, bn=True), CNN,
     Published(7.5, (76.1, 0.3), (5.9, 0.16), (81.7, 6.83)),
     Published(7.5, (71.7, 0.79), (11.5, 0.85), (82.4, 6.18))),
    ("CNN x8 + MaxPool", partial(cnn, width=8, pool="max"), CNN,
     Published(7.5, (77.2, 0.53), (7.1, 0.33), (84.0, 5.81)),
     Published(7.5, (73.6, 2.25), (12.9, 1.07), (84.4, 5.06))),
]
# fmt: on
ROWS = [Row(name, model, training, short) for name, model, training, short, _ in ARCHITECTURES] + [
    Row(f"{name}, 50 epochs", model, replace(training, epochs=50), long)
    for name, model, training, _, long in ARCHITECTURES
]

CLAIMS = [
    Claim(f"{text}{suffix}", metric, lower + suffix, higher + suffix)
    for suffix in ("", ", 50 epochs")
    for text, metric, lower, higher in [
        ("Without GAP, a ResNet forgets less", "forgetting", "ResNet-18 w/o GAP", "ResNet-18"),
        ("Wider MLPs forget less", "forgetting", "MLP-1024", "MLP-512"),
        ("BN helps an MLP to learn", "learning_accuracy", "MLP-512", "MLP-512 + BN"),
        ("BN helps a CNN to learn", "learning_accuracy", "CNN x4", "CNN x4 + BN"),
        ("Max pooling helps a CNN to learn", "learning_accuracy", "CNN x4", "CNN x4 + MaxPool"),
        ("A plain MLP ends above ResNet-18", "average_accuracy", "ResNet-18", "MLP-512"),
    ]
]

QUICK = {"rows": ["MLP-512*"], "tasks": 3, "train_per_class": 60}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [figures.bars])

if __name__ == "__main__":
    sweep.main(TABLE)
