"""Table 7: CNNs and ResNets improved by the paper's lessons, on Split CIFAR-100 and Split ImageNet-1K.

accelerate launch exp_table7.py                   # the paper's protocol
accelerate launch exp_table7.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: 4 minutes, and 95 hours more for ImageNet.

Without ImageNet, the CIFAR-100 rows run and the others say what they need.
"""

from functools import partial

import figures
import sweep
from common import SPLIT_IMAGENET, Claim, Published, Row, Table, Training
from models import cnn, imagenet_cnn, imagenet_resnet, resnet

CNN = Training(lr=0.05, batch_size=8, epochs=10)  # a constant rate; --lr-decay 0.8 gives the appendix's decay
RESNET = Training(lr=0.05, batch_size=8, epochs=10, lr_decay=0.8, momentum=0.8, weight_decay=1e-4)
BOTTLENECK = Training(lr=0.01, batch_size=64, epochs=10, weight_decay=1e-4)
IMAGENET_CNN = Training(lr=0.1, batch_size=64, epochs=60, lr_decay=0.75, momentum=0.8)
IMAGENET = Training(lr=0.1, batch_size=64, epochs=60, lr_decay=0.75, momentum=0.8, weight_decay=1e-4)
COUNT = "This is Table 4's model; the parameter count published here is not its own."

# fmt: off
ROWS = [
    Row("CNN x4", partial(cnn, width=4), CNN, Published(2.3, (68.1, 0.5), (8.7, 0.21), (76.4, 6.92))),
    Row("CNN x4 + BN + MaxPool + Skip", partial(cnn, width=4, bn=True, pool="max", skip=True), CNN,
        Published(1.5, (77.7, 0.77), (6.5, 0.58), (83.7, 6.31)), note=COUNT),
    Row("CNN x8", partial(cnn, width=8), CNN, Published(7.5, (69.9, 0.62), (8.0, 0.71), (77.5, 6.78))),
    Row("CNN x8 + BN + MaxPool + Skip", partial(cnn, width=8, bn=True, pool="max", skip=True), CNN,
        Published(6.1, (78.1, 1.15), (5.7, 0.36), (83.3, 6.27)), note=COUNT),
    Row("CNN x3", partial(imagenet_cnn, width=3), IMAGENET_CNN,
        Published(9.1, (63.3, 0.68), (5.8, 0.93), (71.6, 2.31)), SPLIT_IMAGENET),
    Row("CNN x3 + BN + MaxPool + Skip", partial(imagenet_cnn, width=3, bn=True, pool="max", skip=True), IMAGENET_CNN,
        Published(9.1, (66.4, 0.47), (5.4, 0.3), (74.7, 2.1)), SPLIT_IMAGENET),
    Row("CNN x6", partial(imagenet_cnn, width=6), IMAGENET_CNN,
        Published(24.2, (66.7, 0.62), (3.9, 0.86), (70.1, 3.21)), SPLIT_IMAGENET),
    Row("CNN x6 + BN + MaxPool + Skip", partial(imagenet_cnn, width=6, bn=True, pool="max", skip=True), IMAGENET_CNN,
        Published(24.3, (72.1, 0.41), (4.0, 0.22), (75.7, 2.57)), SPLIT_IMAGENET),
    Row("ResNet-18", partial(resnet, depth=18), RESNET, Published(11.2, (45.0, 0.63), (36.8, 1.08), (74.9, 3.98))),
    Row("ResNet-18 w/o GAP", partial(resnet, depth=18, gap=False), RESNET,
        Published(11.9, (67.4, 0.76), (11.2, 1.98), (74.2, 4.79))),
    Row("ResNet-50", partial(resnet, depth=50), BOTTLENECK, Published(23.6, (56.2, 0.88), (9.5, 0.38), (67.8, 5.09))),
    Row("ResNet-50 w/o GAP", partial(resnet, depth=50, gap=False), BOTTLENECK,
        Published(26.7, (71.4, 0.29), (6.6, 0.12), (73.0, 5.18))),
    Row("ResNet-34", partial(imagenet_resnet, depth=34), IMAGENET,
        Published(21.8, (62.7, 0.53), (19.0, 0.67), (80.4, 2.57)), SPLIT_IMAGENET),
    Row("ResNet-34 w 4x4 AvgPool", partial(imagenet_resnet, depth=34, gap=False), IMAGENET,
        Published(23.3, (66.0, 0.24), (4.2, 0.16), (70.2, 3.87)), SPLIT_IMAGENET),
    Row("ResNet-50, ImageNet", partial(imagenet_resnet, depth=50), IMAGENET,
        Published(25.5, (66.1, 0.69), (17.3, 0.58), (83.3, 1.57)), SPLIT_IMAGENET),
    Row("ResNet-50 w 4x4 AvgPool", partial(imagenet_resnet, depth=50, gap=False), IMAGENET,
        Published(31.7, (67.2, 0.13), (3.5, 0.35), (72.8, 3.27)), SPLIT_IMAGENET),
]
# fmt: on

CLAIMS = [
    Claim("BN, max pooling and skips improve a CNN", "average_accuracy", "CNN x4", "CNN x4 + BN + MaxPool + Skip"),
    Claim("They improve it on ImageNet too", "average_accuracy", "CNN x6", "CNN x6 + BN + MaxPool + Skip"),
    Claim("Without GAP, ResNet-18 forgets less", "forgetting", lower="ResNet-18 w/o GAP", higher="ResNet-18"),
    Claim("Without GAP, it ends more accurate", "average_accuracy", lower="ResNet-18", higher="ResNet-18 w/o GAP"),
    Claim("Without GAP, ResNet-50 forgets less", "forgetting", lower="ResNet-50 w/o GAP", higher="ResNet-50"),
    Claim("Smaller pooling forgets less on ImageNet", "forgetting", "ResNet-50 w 4x4 AvgPool", "ResNet-50, ImageNet"),
]

QUICK = {"rows": ["CNN x4*"], "tasks": 3, "epochs": 2, "train_per_class": 200}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [figures.bars])

if __name__ == "__main__":
    sweep.main(TABLE)
