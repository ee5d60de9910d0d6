"""Figures 3 and 4: how far the first batch norm layer moves from task to task.

accelerate launch exp_bn_stats.py                   # the paper's protocol
accelerate launch exp_bn_stats.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: under a minute.

"BN drift" is how far a channel's running mean moves from one task to the next, in percent of its standard deviation,
averaged over channels and tasks. The runs are those of Tables 4 and 9.
"""

from functools import partial

import figures
import sweep
from common import PERMUTED_MNIST, Claim, Published, Row, Table, Training
from models import cnn, mlp

CNN = Training(lr=0.05, batch_size=8, epochs=10)  # a constant rate; --lr-decay 0.8 gives the appendix's decay
MLP = Training(lr=0.01, batch_size=64, epochs=5)

# fmt: off
ROWS = [
    Row("CNN x4 + BN", partial(cnn, width=4, bn=True), CNN, Published(2.3, (74.0, 0.56), (8.1, 0.35), (81.7, 6.68))),
    Row("MLP-128 + BN", partial(mlp, width=128, bn=True), MLP,
        Published(None, (73.2, 0.82), (32.5, 0.72), (97.8, 0.45)), PERMUTED_MNIST),
]
# fmt: on

CLAIMS = [Claim("Permuted pixels move BN more than new classes do", "bn_drift", "CNN x4 + BN", "MLP-128 + BN")]

QUICK = {"tasks": 4, "epochs": 2, "train_per_class": 300}
FIGURES = [partial(figures.batch_norm, names={"CNN x4 + BN": "fig3", "MLP-128 + BN": "fig4"})]
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, FIGURES, columns=["bn_drift"])

if __name__ == "__main__":
    sweep.main(TABLE)
