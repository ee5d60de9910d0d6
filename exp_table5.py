"""Table 5: global average pooling (GAP) narrows the classifier's input, on Split CIFAR-100.

accelerate launch exp_table5.py                   # the paper's protocol
accelerate launch exp_table5.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: 4 minutes.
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
    Row("CNN x4 + GAP", partial(cnn, width=4, gap=True), CNN,
        Published(1.5, (60.1, 0.43), (14.3, 0.8), (66.1, 7.76), (76.9, 0.81))),
    Row("CNN x4 (16x) + GAP", partial(cnn, width=4, gap=True, widen_last=16), CNN,
        Published(32.3, (73.6, 0.39), (5.2, 0.66), (75.6, 4.77), (77.9, 0.37)),
        note="Built as its name says, which does not give the published parameter count."),
    Row("CNN x8", partial(cnn, width=8), CNN,
        Published(7.5, (69.9, 0.62), (8.0, 0.71), (77.5, 6.78), (74.1, 0.83))),
    Row("CNN x8 + GAP", partial(cnn, width=8, gap=True), CNN,
        Published(6.1, (63.1, 2.0), (14.7, 1.68), (70.1, 7.18), (78.3, 0.97))),
    Row("CNN x16", partial(cnn, width=16), CNN,
        Published(26.9, (76.8, 0.76), (4.7, 0.84), (81.0, 6.97), (74.6, 0.86))),
    Row("CNN x16 + GAP", partial(cnn, width=16, gap=True), CNN,
        Published(23.8, (66.3, 0.82), (12.2, 0.65), (72.3, 6.02), (78.9, 0.27))),
]
# fmt: on

CLAIMS = [
    Claim("GAP raises forgetting", "forgetting", lower="CNN x4", higher="CNN x4 + GAP"),
    Claim("GAP lowers average accuracy", "average_accuracy", lower="CNN x4 + GAP", higher="CNN x4"),
    Claim("GAP helps in joint training", "joint_accuracy", lower="CNN x4", higher="CNN x4 + GAP"),
    Claim("A wider last layer undoes the harm", "forgetting", lower="CNN x4 (16x) + GAP", higher="CNN x4 + GAP"),
]

QUICK = {"rows": ["CNN x4", "CNN x4 + GAP"], "tasks": 3, "epochs": 2, "train_per_class": 200}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [figures.bars], columns=["features", "joint_accuracy"])

if __name__ == "__main__":
    sweep.main(TABLE)
