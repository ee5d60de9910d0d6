"""Table 4: skip connections, batch norm and pooling in CNNs, on Split CIFAR-100.

accelerate launch exp_table4.py                   # the paper's protocol
accelerate launch exp_table4.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: 8 minutes.
"""

from functools import partial

import figures
import sweep
from common import Claim, Published, Row, Table, Training
from models import cnn

CNN = Training(lr=0.05, batch_size=8, epochs=10)  # a constant rate; --lr-decay 0.8 gives the appendix's decay

# fmt: off
ROWS = [
    Row("CNN x4", partial(cnn, width=4), CNN,
        Published(2.3, (68.1, 0.5), (8.7, 0.21), (76.4, 6.92), (73.4, 0.89))),
    Row("CNN x4 + Skip", partial(cnn, width=4, skip=True), CNN,
        Published(2.4, (68.2, 0.56), (8.9, 0.72), (76.6, 7.07), (73.8, 0.47))),
    Row("CNN x4 + BN", partial(cnn, width=4, bn=True), CNN,
        Published(2.3, (74.0, 0.56), (8.1, 0.35), (81.7, 6.68), (80.2, 0.16))),
    Row("CNN x4 + AvgPool", partial(cnn, width=4, pool="avg"), CNN,
        Published(2.3, (68.5, 0.6), (8.3, 0.57), (76.3, 7.63), (73.6, 0.83))),
    Row("CNN x4 + MaxPool", partial(cnn, width=4, pool="max"), CNN,
        Published(2.3, (74.4, 0.34), (9.3, 0.47), (83.3, 6.1), (79.9, 0.53))),
    Row("CNN x4 + All", partial(cnn, width=4, bn=True, pool="max", skip=True), CNN,
        Published(2.4, (77.7, 0.77), (6.5, 0.58), (83.7, 6.31), (81.6, 0.77))),
    Row("CNN x8", partial(cnn, width=8), CNN,
        Published(7.5, (69.9, 0.62), (8.0, 0.71), (77.5, 6.78), (74.1, 0.83))),
    Row("CNN x8 + Skip", partial(cnn, width=8, skip=True), CNN,
        Published(7.8, (70.7, 0.31), (6.8, 0.91), (77.1, 6.87), (74.4, 0.35))),
    Row("CNN x8 + BN", partial(cnn, width=8, bn=True), CNN,
        Published(7.5, (76.1, 0.3), (5.9, 0.16), (81.7, 6.83), (80.5, 0.27))),
    Row("CNN x8 + AvgPool", partial(cnn, width=8, pool="avg"), CNN,
        Published(7.5, (71.2, 0.5), (8.3, 0.35), (79.0, 7.05), (74.0, 1.02))),
    Row("CNN x8 + MaxPool", partial(cnn, width=8, pool="max"), CNN,
        Published(7.5, (77.2, 0.53), (7.1, 0.33), (84.0, 5.81), (80.6, 0.35))),
    Row("CNN x8 + All", partial(cnn, width=8, bn=True, pool="max", skip=True), CNN,
        Published(7.8, (78.1, 1.15), (5.7, 0.36), (83.3, 6.27), (81.9, 0.51))),
    Row("CNN x16", partial(cnn, width=16), CNN,
        Published(26.9, (76.8, 0.76), (4.7, 0.84), (81.0, 6.97), (79.1, 0.86))),
    Row("CNN x16 + All", partial(cnn, width=16, bn=True, pool="max", skip=True), CNN,
        Published(27.9, (78.9, 0.27), (4.5, 0.36), (82.9, 6.48), (82.1, 0.46))),
]
# fmt: on

CLAIMS = [
    Claim("BN helps a CNN to learn", "learning_accuracy", lower="CNN x4", higher="CNN x4 + BN"),
    Claim("BN raises average accuracy", "average_accuracy", lower="CNN x4", higher="CNN x4 + BN"),
    Claim("Skip connections change little", "average_accuracy", "CNN x4", "CNN x4 + Skip", within=2),
    Claim("Average pooling changes little", "average_accuracy", "CNN x4", "CNN x4 + AvgPool", within=2),
    Claim("Max pooling helps a CNN to learn", "learning_accuracy", lower="CNN x4", higher="CNN x4 + MaxPool"),
    Claim("Max pooling helps in joint training too", "joint_accuracy", lower="CNN x4", higher="CNN x4 + MaxPool"),
    Claim("All together raise average accuracy", "average_accuracy", lower="CNN x4", higher="CNN x4 + All"),
]

QUICK = {"rows": ["CNN x4", "CNN x4 + BN"], "tasks": 3, "epochs": 2, "train_per_class": 200}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [figures.bars], columns=["joint_accuracy"])

if __name__ == "__main__":
    sweep.main(TABLE)
