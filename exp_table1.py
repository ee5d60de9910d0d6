"""Table 1: how well each architecture learns and retains on Split CIFAR-100.

accelerate launch exp_table1.py                   # the paper's protocol
accelerate launch exp_table1.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: 10 minutes.
"""

from functools import partial

import figures
import sweep
from common import Claim, Published, Row, Table, Training
from models import cnn, resnet, vit, wrn

CNN = Training(lr=0.05, batch_size=8, epochs=10)  # a constant rate; --lr-decay 0.8 gives the appendix's decay
RESNET = Training(lr=0.05, batch_size=8, epochs=10, lr_decay=0.8, momentum=0.8, weight_decay=1e-4)
BOTTLENECK = Training(lr=0.01, batch_size=64, epochs=10, weight_decay=1e-4)
WRN = Training(lr=0.05, batch_size=16, epochs=10, lr_decay=0.8, momentum=0.8, weight_decay=1e-4)
VIT_512 = Training(lr=0.05, batch_size=64, epochs=10, lr_decay=0.8)
VIT_1024 = Training(lr=0.01, batch_size=128, epochs=10, lr_decay=0.8)

# fmt: off
ROWS = [
    Row("CNN x1", partial(cnn, width=1), CNN, Published(0.3, (62.2, 1.35), (12.6, 1.14), (74.1, 7.72))),
    Row("CNN x2", partial(cnn, width=2), CNN, Published(0.8, (66.3, 1.12), (10.1, 0.98), (75.8, 7.2))),
    Row("CNN x4", partial(cnn, width=4), CNN, Published(2.3, (68.1, 0.5), (8.7, 0.21), (76.4, 6.92))),
    Row("CNN x8", partial(cnn, width=8), CNN, Published(7.5, (69.9, 0.62), (8.0, 0.71), (77.5, 6.78))),
    Row("CNN x16", partial(cnn, width=16), CNN, Published(26.9, (76.8, 0.76), (4.7, 0.84), (81.0, 6.97))),
    Row("ResNet-18", partial(resnet, depth=18), RESNET, Published(11.2, (45.0, 0.63), (36.8, 1.08), (74.9, 3.98))),
    Row("ResNet-34", partial(resnet, depth=34), RESNET, Published(21.3, (44.8, 2.34), (39.9, 2.28), (72.6, 6.34))),
    Row("ResNet-50", partial(resnet, depth=50), BOTTLENECK, Published(23.6, (56.2, 0.88), (9.5, 0.38), (67.8, 5.09))),
    Row("ResNet-101", partial(resnet, depth=101), BOTTLENECK, Published(42.6, (56.8, 1.62), (9.2, 0.89), (65.7, 5.42))),
    Row("WRN-10-2", partial(wrn, depth=10, width=2), WRN, Published(0.3, (50.5, 2.65), (36.5, 2.74), (84.5, 5.04))),
    Row("WRN-10-10", partial(wrn, depth=10, width=10), WRN, Published(7.7, (56.8, 2.03), (31.7, 1.34), (86.7, 4.94))),
    Row("WRN-16-2", partial(wrn, depth=16, width=2), WRN, Published(0.7, (44.6, 2.81), (41.4, 1.43), (82.4, 6.09))),
    Row("WRN-16-10", partial(wrn, depth=16, width=10), WRN, Published(17.3, (51.3, 1.47), (37.6, 2.22), (86.9, 3.96))),
    Row("WRN-28-2", partial(wrn, depth=28, width=2), WRN, Published(5.9, (46.6, 2.27), (39.5, 2.29), (82.5, 6.26)),
        note="The published parameter count is that of WRN-28-4."),
    Row("WRN-28-4", partial(wrn, depth=28, width=4), WRN, Published(5.9, (46.6, 2.27), (39.5, 2.29), (82.5, 6.26)),
        note="Set beside the published WRN-28-2, whose parameter count it has."),
    Row("WRN-28-10", partial(wrn, depth=28, width=10), WRN, Published(36.7, (49.3, 2.02), (35.8, 2.56), (82.5, 6.26))),
    Row("ViT-512/1024", partial(vit, width=512, hidden=1024), VIT_512,
        Published(8.8, (51.7, 1.4), (21.9, 1.3), (71.4, 5.52))),
    Row("ViT-1024/1546", partial(vit, width=1024, hidden=1536), VIT_1024,
        Published(30.7, (60.4, 1.56), (12.2, 1.12), (67.4, 5.57)), note="The paper's 1546 is a misprint for 1536."),
]
# fmt: on

CLAIMS = [
    Claim("Doubling a CNN's width lowers forgetting", "forgetting", lower="CNN x2", higher="CNN x1"),
    Claim("Wider CNNs forget less", "forgetting", lower="CNN x4", higher="CNN x1"),
    Claim("Wider CNNs end more accurate", "average_accuracy", lower="CNN x1", higher="CNN x4"),
    Claim("Wider WRNs forget less", "forgetting", lower="WRN-10-10", higher="WRN-10-2"),
    Claim("Deeper WRNs end less accurate", "average_accuracy", lower="WRN-16-2", higher="WRN-10-2"),
    Claim("CNNs retain better than ResNets", "forgetting", lower="CNN x4", higher="ResNet-18"),
    Claim("CNNs retain better than WRNs of their size", "forgetting", lower="CNN x1", higher="WRN-10-2"),
    Claim("WRNs learn better than CNNs of their size", "learning_accuracy", lower="CNN x1", higher="WRN-10-2"),
    Claim("ViTs retain better than ResNets", "forgetting", lower="ViT-512/1024", higher="ResNet-18"),
    Claim("CNNs end more accurate than ViTs", "average_accuracy", lower="ViT-512/1024", higher="CNN x8"),
]

QUICK = {"rows": ["CNN x1", "CNN x4", "WRN-10-2"], "tasks": 5, "epochs": 5, "train_per_class": 100}
FIGURES = (figures.against_parameters, partial(figures.over_tasks, name="fig2a"))
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, FIGURES)

if __name__ == "__main__":
    sweep.main(TABLE)
