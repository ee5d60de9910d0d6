"""Table 4's CNN x4 + AvgPool with the pooling before the ReLU, on the first six tasks of Split CIFAR-100.

python -m benchmarks.pool_order --seeds 0 --threads 1
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

import sweep
from common import SPLIT_CIFAR100, Row, Table
from exp_table4 import CNN
from models import Net, Shape, cnn


def pooled_before_relu(shape: Shape, heads: Sequence[int]) -> Net:
    net = cnn(shape, heads, width=4, pool="avg")
    for layer in net.body.children():
        if isinstance(layer, nn.Sequential):
            layer[1], layer[2] = layer[2], layer[1]
    return net


ROWS = [Row("before the ReLU", pooled_before_relu, CNN, benchmark=replace(SPLIT_CIFAR100, tasks=6))]

if __name__ == "__main__":
    sweep.main(Table(__file__, __doc__, ROWS))
