"""Table 9: batch norm when the input distribution shifts, on Permuted MNIST.

accelerate launch exp_table9.py                   # the paper's protocol
accelerate launch exp_table9.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: under a minute.
"""

from functools import partial

import figures
import sweep
from common import PERMUTED_MNIST, Claim, Published, Row, Table, Training
from models import mlp

MLP = Training(lr=0.01, batch_size=64, epochs=5)

# fmt: off
ROWS = [
    Row("MLP-128", partial(mlp, width=128), MLP,
        Published(None, (86.8, 0.95), (10.9, 0.88), (95.5, 0.33)), PERMUTED_MNIST),
    Row("MLP-128 + BN", partial(mlp, width=128, bn=True), MLP,
        Published(None, (73.2, 0.82), (32.5, 0.72), (97.8, 0.45)), PERMUTED_MNIST),
]
# fmt: on

CLAIMS = [
    Claim("BN raises learning accuracy", "learning_accuracy", lower="MLP-128", higher="MLP-128 + BN"),
    Claim("BN raises forgetting", "forgetting", lower="MLP-128", higher="MLP-128 + BN"),
]

QUICK = {"epochs": 2}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [figures.over_tasks])

if __name__ == "__main__":
    sweep.main(TABLE)
