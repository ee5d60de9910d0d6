"""Table 11: class-incremental learning on Split CIFAR-10.

accelerate launch exp_table11.py                   # the paper's protocol
accelerate launch exp_table11.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: 5 minutes.

There is one head and no task label. Each architecture runs without a memory, and with replay of 1,000 images.
CNN x4 also runs on all tasks so far, as if its memory had no limit. The "shared head" rows are another reading of the
paper: the five tasks share one two-way head, which the field calls domain-incremental.
"""

from dataclasses import replace
from functools import partial

import figures
import sweep
from common import Benchmark, Claim, Method, Published, Row, Table, Training, split_classes
from methods import Cumulative, Replay
from models import cnn, resnet, vit

SPLIT_CIFAR10 = Benchmark(("cifar10",), 10, split_classes, classes_per_task=2, scenario="class")
CNN = Training(lr=0.05, batch_size=8, epochs=5)
RESNET = Training(lr=0.05, batch_size=8, epochs=5, lr_decay=0.8, momentum=0.8, weight_decay=1e-4)
VIT_512 = Training(lr=0.05, batch_size=64, epochs=5, lr_decay=0.8)
NOTE = "The paper names no method, so its numbers stand beside both ours. Its CNN x8 and ViT counts fit other models."

# fmt: off
ARCHITECTURES = [
    ("CNN x4", partial(cnn, width=4), CNN, Published(1.6, (62.0, 1.41), (15.6, 0.25), (74.4, 1.61))),
    ("CNN x8", partial(cnn, width=8), CNN, Published(6.2, (66.5, 1.23), (12.1, 0.5), (75.2, 0.83))),
    ("CNN x4 + MaxPool", partial(cnn, width=4, pool="max"), CNN,
     Published(1.6, (69.1, 0.45), (15.9, 1.07), (82.0, 1.09))),
    ("CNN x8 + MaxPool", partial(cnn, width=8, pool="max"), CNN,
     Published(6.2, (72.5, 0.18), (12.8, 0.91), (84.3, 0.91))),
    ("ResNet-18", partial(resnet, depth=18), RESNET, Published(11.1, (62.1, 0.2), (37.7, 1.08), (92.2, 0.68))),
    ("ResNet-18 w/o GAP", partial(resnet, depth=18, gap=False), RESNET,
     Published(11.2, (67.6, 0.84), (17.5, 0.92), (81.5, 1.57))),
    ("ViT-512/1024", partial(vit, width=512, hidden=1024), VIT_512,
     Published(8.5, (64.3, 0.1), (20.5, 1.07), (83.1, 0.8))),
]
# fmt: on
ROWS = [
    Row(name + suffix, model, training, published, SPLIT_CIFAR10, method, note=NOTE)
    for name, model, training, published in ARCHITECTURES
    for suffix, method in (("", Method), (", replay", partial(Replay, budget=1000)))
]
ROWS += [
    Row("CNN x4, cumulative", partial(cnn, width=4), CNN, None, SPLIT_CIFAR10, Cumulative, note="It keeps every image.")
]
SHARED = "The paper calls its scenario class-incremental. We chose this reading by comparing test numbers."
ROWS += [
    Row(f"{name}, shared head", model, training, published, replace(SPLIT_CIFAR10, scenario="domain"), note=SHARED)
    for name, model, training, published in ARCHITECTURES
]

CLAIMS = [
    Claim(f"{text}{suffix}", metric, lower + suffix, higher + suffix)
    for suffix in ("", ", replay", ", shared head")
    for text, metric, lower, higher in [
        ("Wider CNNs forget less", "forgetting", "CNN x8", "CNN x4"),
        ("Max pooling raises average accuracy", "average_accuracy", "CNN x4", "CNN x4 + MaxPool"),
        ("Without GAP, a ResNet forgets less", "forgetting", "ResNet-18 w/o GAP", "ResNet-18"),
    ]
]

QUICK = {"rows": ["CNN x4", "CNN x4, replay"], "epochs": 2, "train_per_class": 400}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [figures.over_tasks])

if __name__ == "__main__":
    sweep.main(TABLE)
