"""Table 3: width against depth, on Rotated MNIST and Split CIFAR-100.

accelerate launch exp_table3.py                   # the paper's protocol
accelerate launch exp_table3.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: 2 minutes.
"""

from functools import partial

import figures
import sweep
from common import ROTATED_MNIST, Claim, Published, Row, Table, Training
from models import cnn, mlp, vit

MLP = Training(lr=0.01, batch_size=64, epochs=5)
CNN = Training(lr=0.05, batch_size=8, epochs=10)  # a constant rate; --lr-decay 0.8 gives the appendix's decay
VIT_512 = Training(lr=0.05, batch_size=64, epochs=10, lr_decay=0.8)

# fmt: off
ROWS = [
    Row("MLP-128", partial(mlp, width=128), MLP,
        Published(0.1, (70.8, 0.68), (31.5, 0.92), (96.0, 0.90)), ROTATED_MNIST),
    Row("MLP-128, depth 8", partial(mlp, width=128, depth=8), MLP,
        Published(0.2, (68.9, 1.07), (35.4, 1.34), (97.3, 0.76)), ROTATED_MNIST),
    Row("MLP-256", partial(mlp, width=256), MLP,
        Published(0.3, (71.1, 0.43), (31.4, 0.48), (96.1, 0.82)), ROTATED_MNIST),
    Row("MLP-256, depth 8", partial(mlp, width=256, depth=8), MLP,
        Published(0.7, (70.4, 0.61), (32.1, 0.75), (96.3, 0.77)), ROTATED_MNIST),
    Row("MLP-512", partial(mlp, width=512), MLP,
        Published(0.7, (72.6, 0.27), (29.6, 0.36), (96.4, 0.73)), ROTATED_MNIST),
    Row("CNN x4", partial(cnn, width=4), CNN, Published(2.3, (68.1, 0.5), (8.7, 0.21), (76.4, 6.92))),
    Row("CNN x4, depth 6", partial(cnn, width=4, deep=True), CNN,
        Published(5.4, (62.9, 0.86), (12.4, 1.62), (77.7, 5.49))),
    Row("CNN x8", partial(cnn, width=8), CNN, Published(7.5, (69.9, 0.62), (8.0, 0.71), (77.5, 6.78))),
    Row("CNN x8, depth 6", partial(cnn, width=8, deep=True), CNN,
        Published(19.9, (66.5, 1.01), (10.7, 1.19), (76.6, 4.78))),
    Row("ViT-512/1024, depth 2", partial(vit, width=512, hidden=1024, depth=2), VIT_512,
        Published(4.6, (56.4, 1.14), (15.9, 0.95), (68.1, 7.15))),
    Row("ViT-512/1024", partial(vit, width=512, hidden=1024), VIT_512,
        Published(8.8, (51.7, 1.4), (21.9, 1.3), (71.4, 5.52))),
]
# fmt: on

CLAIMS = [
    Claim("Wider MLPs forget less", "forgetting", lower="MLP-512", higher="MLP-128"),
    Claim("Deeper MLPs forget more", "forgetting", lower="MLP-128", higher="MLP-128, depth 8"),
    Claim("At one size, width beats depth", "average_accuracy", lower="MLP-256, depth 8", higher="MLP-512"),
    Claim("Wider CNNs forget less", "forgetting", lower="CNN x8", higher="CNN x4"),
    Claim("Deeper CNNs forget more", "forgetting", lower="CNN x4", higher="CNN x4, depth 6"),
    Claim("Deeper ViTs forget more", "forgetting", lower="ViT-512/1024, depth 2", higher="ViT-512/1024"),
]

QUICK = {"rows": ["MLP-128", "MLP-128, depth 8", "MLP-512"], "epochs": 2}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [figures.over_tasks])

if __name__ == "__main__":
    sweep.main(TABLE)
