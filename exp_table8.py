"""Table 8: a better algorithm against a better architecture, on Split CIFAR-100.

accelerate launch exp_table8.py                   # the paper's protocol
accelerate launch exp_table8.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: 15 minutes.
"""

from functools import partial

import figures
import sweep
from common import Claim, Published, Row, Table, Training
from methods import AGEM, EWC, Replay
from models import cnn, resnet

CNN = Training(lr=0.05, batch_size=8, epochs=10)  # a constant rate; --lr-decay 0.8 gives the appendix's decay
RESNET = Training(lr=0.05, batch_size=8, epochs=10, lr_decay=0.8, momentum=0.8, weight_decay=1e-4)

with_gap, without_gap = partial(resnet, depth=18), partial(resnet, depth=18, gap=False)
ewc, agem = partial(EWC, strength=100), partial(AGEM, budget=1000, reference_size=256)  # chosen by exp_defaults.py
replay = partial(Replay, budget=1000)

ROWS = [
    Row("ResNet-18", with_gap, RESNET, Published(11.2, (45.0, 0.63), (36.8, 1.08))),
    Row("ResNet-18, EWC", with_gap, RESNET, Published(11.2, (50.6, 0.70), (26.6, 2.53)), method=ewc),
    Row("ResNet-18, A-GEM", with_gap, RESNET, Published(11.2, (61.8, 0.45), (22.9, 1.59)), method=agem),
    Row("ResNet-18, replay", with_gap, RESNET, Published(11.2, (64.3, 0.99), (19.7, 1.26)), method=replay),
    Row("ResNet-18 w/o GAP", without_gap, RESNET, Published(11.9, (67.4, 0.76), (11.2, 1.98))),
    Row("ResNet-18 w/o GAP, A-GEM", without_gap, RESNET, Published(11.9, (72.8, 1.33), (5.8, 0.39)), method=agem),
    Row("ResNet-18 w/o GAP, replay", without_gap, RESNET, Published(11.9, (74.4, 0.33), (4.6, 0.54)), method=replay),
    Row("CNN x4", partial(cnn, width=4), CNN, Published(2.3, (68.1, 0.50), (8.7, 0.21))),
    Row("CNN x4, replay", partial(cnn, width=4), CNN, Published(2.3, (74.4, 0.27), (2.4, 0.12)), method=replay),
]

CLAIMS = [
    Claim("EWC lowers forgetting", "forgetting", lower="ResNet-18, EWC", higher="ResNet-18"),
    Claim("A-GEM lowers forgetting", "forgetting", lower="ResNet-18, A-GEM", higher="ResNet-18"),
    Claim("Removing GAP does more than replay", "average_accuracy", "ResNet-18, replay", "ResNet-18 w/o GAP"),
    Claim("The two gains add up", "average_accuracy", "ResNet-18 w/o GAP", "ResNet-18 w/o GAP, replay"),
    Claim("Replay helps a CNN too", "forgetting", lower="CNN x4, replay", higher="CNN x4"),
]

QUICK = {"rows": ["CNN x4*"], "tasks": 4, "epochs": 6, "train_per_class": 100}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [partial(figures.bars, name="fig1a")])

if __name__ == "__main__":
    sweep.main(TABLE)
