"""Table 2: how well each architecture learns and retains on Split ImageNet-1K.

accelerate launch exp_table2.py                   # the paper's protocol
accelerate launch exp_table2.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: 250 hours.

The quick preset runs these networks on CIFAR-100, since one ImageNet task takes a laptop days.
"""

from functools import partial

import figures
import sweep
from common import SPLIT_IMAGENET, Claim, Published, Row, Table, Training
from models import imagenet_cnn, imagenet_resnet, vit

IMAGENET_CNN = Training(lr=0.1, batch_size=64, epochs=60, lr_decay=0.75, momentum=0.8)
IMAGENET = Training(lr=0.1, batch_size=64, epochs=60, lr_decay=0.75, momentum=0.8, weight_decay=1e-4)

imagenet_row = partial(Row, benchmark=SPLIT_IMAGENET)
standard_vit = partial(vit, patch=16, pre_logits=False)

# fmt: off
ROWS = [
    imagenet_row("CNN x3", partial(imagenet_cnn, width=3), IMAGENET_CNN,
                 Published(9.1, (63.3, 0.68), (5.4, 0.93), (71.6, 2.31))),
    imagenet_row("CNN x6", partial(imagenet_cnn, width=6), IMAGENET_CNN,
                 Published(24.2, (66.7, 0.62), (3.9, 0.86), (70.1, 3.21))),
    imagenet_row("CNN x12", partial(imagenet_cnn, width=12), IMAGENET_CNN,
                 Published(72.4, (67.8, 1.04), (2.8, 0.7), (70.3, 2.82))),
    imagenet_row("ResNet-34", partial(imagenet_resnet, depth=34), IMAGENET,
                 Published(21.8, (62.7, 0.53), (17.3, 0.58), (78.4, 2.57))),
    imagenet_row("ResNet-50", partial(imagenet_resnet, depth=50), IMAGENET,
                 Published(25.5, (66.1, 0.69), (19.0, 0.67), (83.3, 1.57))),
    imagenet_row("ResNet-101", partial(imagenet_resnet, depth=101), IMAGENET,
                 Published(44.5, (64.1, 0.72), (18.9, 1.32), (81.1, 2.89))),
    imagenet_row("WRN-50-2", partial(imagenet_resnet, depth=50, wide=True), IMAGENET,
                 Published(68.9, (63.2, 1.61), (21.7, 1.73), (85.8, 1.65))),
    imagenet_row("ViT-Base", partial(standard_vit, width=768, hidden=3072, depth=12, attention_heads=12), IMAGENET,
                 Published(86.1, (58.3, 0.65), (15.9, 1.11), (72.8, 2.25)),
                 note="The standard model, whose parameter count is not the published one."),
    imagenet_row("ViT-Large", partial(standard_vit, width=1024, hidden=4096, depth=24, attention_heads=16), IMAGENET,
                 Published(307.4, (60.7, 1.31), (10.6, 1.1), (73.2, 2.12)),
                 note="The standard model, whose parameter count is not the published one."),
]
# fmt: on

CLAIMS = [
    Claim("Wider CNNs forget less", "forgetting", lower="CNN x12", higher="CNN x3"),
    Claim("Wider CNNs end more accurate", "average_accuracy", lower="CNN x3", higher="CNN x12"),
    Claim("CNNs retain better than ResNets", "forgetting", lower="CNN x3", higher="ResNet-34"),
    Claim("ResNets learn better than CNNs", "learning_accuracy", lower="CNN x3", higher="ResNet-34"),
    Claim("ViTs retain better than WRNs", "forgetting", lower="ViT-Large", higher="WRN-50-2"),
]

QUICK = {"rows": ["CNN x3", "ResNet-34"], "dataset": ["cifar100"], "image_size": 32, "classes_per_task": 5}
QUICK |= {"tasks": 3, "epochs": 3, "train_per_class": 200, "lr": 0.025}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [partial(figures.over_tasks, name="fig2b")])

if __name__ == "__main__":
    sweep.main(TABLE)
