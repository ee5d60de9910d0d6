"""A user's script for commit 1ed90fa, which wrote the folder `runs` beside it."""

from functools import partial

import sweep
from common import Method, Row, Table, Training
from methods import LwF
from models import mlp


class Halved(Method):
    def loss(self, batch):
        return super().loss(batch) / 2


SGD = Training(lr=0.05, batch_size=4, epochs=2, momentum=0.8)
ROWS = [
    Row("mine", partial(mlp, width=4), SGD, method=Halved),
    Row("my LwF", partial(mlp, width=4), SGD, method=LwF),
]
TABLE = Table(__file__, __doc__, ROWS)

if __name__ == "__main__":
    sweep.main(TABLE)
