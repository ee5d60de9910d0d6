"""Table 6: the number of attention heads in a ViT, on Split CIFAR-100.

accelerate launch exp_table6.py                   # the paper's protocol
accelerate launch exp_table6.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: 4 minutes.
"""

from functools import partial

import figures
import sweep
from common import Claim, Published, Row, Table, Training
from models import vit

VIT_512 = Training(lr=0.05, batch_size=64, epochs=10, lr_decay=0.8)
VIT_1024 = Training(lr=0.01, batch_size=128, epochs=10, lr_decay=0.8)

# fmt: off
ROWS = [
    Row("ViT-512/1024, 4 heads", partial(vit, width=512, hidden=1024, attention_heads=4), VIT_512,
        Published(8.8, (50.9, 0.73), (23.8, 1.3), (72.8, 6.13))),
    Row("ViT-512/1024, 8 heads", partial(vit, width=512, hidden=1024), VIT_512,
        Published(8.8, (51.7, 1.4), (21.9, 1.3), (71.4, 5.52))),
    Row("ViT-1024/1536, 4 heads", partial(vit, width=1024, hidden=1536, attention_heads=4), VIT_1024,
        Published(30.7, (57.4, 1.59), (14.4, 1.96), (66.0, 5.89))),
    Row("ViT-1024/1536, 8 heads", partial(vit, width=1024, hidden=1536), VIT_1024,
        Published(30.7, (60.4, 1.56), (12.2, 1.12), (67.4, 5.57))),
]
# fmt: on

CLAIMS = [
    Claim("More heads change little", "average_accuracy", "ViT-512/1024, 4 heads", "ViT-512/1024, 8 heads", within=3),
    Claim("Wider ViTs forget less", "forgetting", lower="ViT-1024/1536, 8 heads", higher="ViT-512/1024, 8 heads"),
]

QUICK = {"rows": ["ViT-512/*"], "tasks": 2, "epochs": 2, "train_per_class": 100, "image_size": 16}
QUICK |= {"lr": 0.005, "batch_size": 16}  # at the paper's rate, so few steps end at chance
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [figures.bars])

if __name__ == "__main__":
    sweep.main(TABLE)
