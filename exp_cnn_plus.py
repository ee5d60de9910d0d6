"""CNN+: our network for Split CIFAR-100 under the first paper's rules, and what each choice gave.

accelerate launch exp_cnn_plus.py --rows CNN+ --seeds 0 1 2    # on the test split
accelerate launch exp_cnn_plus.py --rows "step*" --seeds 0     # on held-out training images of six tasks
accelerate launch exp_cnn_plus.py --preset quick               # minutes on a laptop

Estimated cost of one seed on one H100: under a minute.
"""

from dataclasses import replace
from functools import partial

import figures
import sweep
from common import SPLIT_CIFAR100, Row, Table, Training
from models import cnn, cnn_plus

SGD = Training(lr=0.05, batch_size=16, epochs=10, lr_decay=0.8)  # each value is in the paper's grid
step = partial(Row, training=SGD, benchmark=replace(SPLIT_CIFAR100, holdout=True, tasks=6))
narrow = partial(cnn_plus, channels=(32, 64, 256))

# Each step keeps those before it, and the last is CNN+.
ROWS = [
    Row("CNN+", cnn_plus, SGD, note="Ours, not the paper's."),
    step("step 0: CNN x1 + BN + MaxPool", partial(cnn, width=1, bn=True, pool="max")),
    step("step 1: new layers and heads", partial(narrow, maps=1, dropout=0, mirror=False, contrast=False)),
    step("step 2: two maps, dropout", partial(narrow, mirror=False, contrast=False)),
    step("step 3: mirrored filters", partial(narrow, contrast=False)),
    step("step 4: local contrast", narrow),
    step("step 5: wider", cnn_plus),
]

QUICK = {"rows": ["step 0*", "step 4*"], "tasks": 3, "epochs": 4, "train_per_class": 200}
TABLE = Table(__file__, __doc__, ROWS, quick=QUICK, figures=[figures.bars])

if __name__ == "__main__":
    sweep.main(TABLE)
