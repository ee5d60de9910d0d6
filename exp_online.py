"""Does the architecture still matter? Online class-incremental Split CIFAR-100 under today's methods.

accelerate launch exp_online.py --seeds 0 1 2
accelerate launch exp_online.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: 2 minutes.

There are 20 tasks, one pass and no task label. A step has 10 new images and 10 of a memory of 10,000.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

import figures
import sweep
from common import SPLIT_CIFAR100, Batch, Claim, Method, Published, Row, Table, Training, backbone_row
from methods import Buffer, Replay, features_of, join
from models import LDA, Net, Shape, cnn, cnn_plus


def slim_resnet(shape: Shape, heads: Sequence[int], width: int = 20, gap: bool = True) -> Net:
    """The field's ResNet-18 of 20, 40, 80 and 160 channels, with PyTorch's initialisation."""
    body = nn.Sequential(nn.Conv2d(shape[0], width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
    body.extend([BasicBlock(width, width), BasicBlock(width, width)])
    for inputs in (width, 2 * width, 4 * width):
        shortcut = nn.Sequential(nn.Conv2d(inputs, 2 * inputs, 1, 2, bias=False), nn.BatchNorm2d(2 * inputs))
        body.extend([BasicBlock(inputs, 2 * inputs, 2, shortcut), BasicBlock(2 * inputs, 2 * inputs)])
    body.extend([nn.AdaptiveAvgPool2d(1) if gap else nn.Identity(), nn.Flatten()])
    return Net(body, shape, heads)


@dataclass
class Reservoir(Method):
    """Replay from a uniform sample of the stream so far. The loss is the mean over new and stored images."""

    capacity: int = 10_000

    def __post_init__(self) -> None:
        self.memory = Buffer(self.run, capacity=self.capacity)

    def loss(self, batch: Batch) -> Tensor:
        if self.memory:
            old, _ = self.memory.sample(len(batch.y))
            batch = join(batch, old)
        return super().loss(batch)

    def after_step(self, batch: Batch) -> None:
        self.memory.add(batch)


class ERACE(Reservoir):
    """ER-ACE (Caccia et al., 2022). New images compete with their batch's classes only, and stored ones with all."""

    def loss(self, batch: Batch) -> Tensor:
        logits = self.logits(batch.x, batch.head)
        present = (batch.y[:, None] == torch.arange(logits.shape[1], device=logits.device)).any(0)
        loss = F.cross_entropy(logits.masked_fill(~present, -torch.inf), batch.y)
        if self.memory:
            old, _ = self.memory.sample(len(batch.y))
            loss = loss + F.cross_entropy(self.logits(old.x, old.head), old.y)
        return loss


@dataclass
class DERPlusPlus(Method):
    """DER++ (Buzzega et al., 2020). One batch of stored images keeps its old logits, and another its labels."""

    capacity: int = 10_000
    alpha: float = 0.1
    beta: float = 0.5

    def __post_init__(self) -> None:
        self.memory = Buffer(self.run, capacity=self.capacity)

    def loss(self, batch: Batch) -> Tensor:
        net = self.run.net  # Its logits are those of all classes, seen or not.
        logits = net(batch.x, batch.head)
        loss = F.cross_entropy(logits, batch.y)
        if self.memory:
            old, fields = self.memory.sample(len(batch.y))
            loss = loss + self.alpha * F.mse_loss(net(old.x, old.head), fields["logits"])
            old, _ = self.memory.sample(len(batch.y))
            loss = loss + self.beta * F.cross_entropy(net(old.x, old.head), old.y)
        self.memory.add(batch, logits=logits.float())
        return loss


def herding_ranks(features: Tensor) -> Tensor:
    """The turn at which each unit vector is picked. Each pick brings the mean of those picked nearest to all's."""
    products = (features @ features.T).cpu().double()
    ranks, mean = torch.empty(len(features), dtype=torch.long), products.mean(1)
    scores = torch.zeros_like(mean)
    for turn in range(len(features)):
        scores = scores + mean
        picked = scores.argmax()
        scores = scores - products[picked]
        ranks[picked], scores[picked] = turn, -torch.inf
    return ranks


@dataclass
class ICaRL(Replay):
    """iCaRL (Rebuffi et al., 2017): sigmoid outputs with distillation, exemplars by herding, and the nearest mean."""

    budget: int = 10_000

    def __post_init__(self) -> None:
        self.memory = Buffer(self.run, self.state)  # `Replay` joins its images to each batch.
        self.teacher: Any = None

    def loss(self, batch: Batch) -> Tensor:
        logits, old = super().logits(batch.x, batch.head), self.run.task.offset
        targets = (batch.y[:, None] == torch.arange(logits.shape[1], device=logits.device)).float()
        if old:
            targets[:, :old] = self.teacher(batch.x, batch.head)[:, :old].sigmoid()
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(batch.y)

    def end(self) -> None:
        task = self.run.task
        features, labels = features_of(self, task.train)
        ranks, classes = torch.empty_like(labels), task.offset + task.classes
        for label in range(task.offset, classes):
            ranks[labels == label] = herding_ranks(F.normalize(features[labels == label])).to(ranks.device)
        self.memory.add(task.train, rank=ranks)
        self.memory.keep(self.memory["rank"] < self.budget // classes)
        features, labels = features_of(self, self.memory)
        self.means = F.normalize(torch.stack([F.normalize(features[labels == c]).mean(0) for c in range(classes)]))
        self.teacher = copy.deepcopy(self.run.net).requires_grad_(False)

    def logits(self, x: Tensor, head: int | Tensor) -> Tensor:
        return -torch.cdist(F.normalize(self.features(x).float()), self.means)


@dataclass
class Averaged(Reservoir):
    """Replay that is tested by a running average of its weights, helped by a discriminant fitted to the memory."""

    rate: float = 0.003
    shrinkage: float = 0.7
    lda_weight: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.average = copy.deepcopy(self.run.net).eval().requires_grad_(False)

    def after_step(self, batch: Batch) -> None:
        super().after_step(batch)
        for average, now in zip(self.average.state_dict().values(), self.run.net.state_dict().values(), strict=True):
            if average.is_floating_point():
                average.lerp_(now, self.rate)

    def features(self, x: Tensor, head: int = 0) -> Tensor:
        return self.average.body(x)

    def end(self) -> None:
        features, labels = features_of(self, self.memory)
        classes = self.run.task.offset + self.run.task.classes
        self.head = LDA(features.shape[1], self.shrinkage).to(features.device)
        self.head.grow(classes)
        self.head.fit([(features, labels)], classes)
        self.absent = labels.bincount(minlength=classes) == 0

    def logits(self, x: Tensor, head: int | Tensor) -> Tensor:
        if self.run.net.training:
            return super().logits(x, head)
        features = self.features(x)
        logits = self.average.heads[0](features)[:, : len(self.absent)] + self.lda_weight * self.head(features)
        return logits.masked_fill(self.absent, -torch.inf)


@dataclass
class FitHead(Method):
    """A linear discriminant on a frozen network's features. With a `shrinkage` of 1 it is the nearest class mean."""

    shrinkage: float = 0.3

    def __post_init__(self) -> None:
        self.run.net.requires_grad_(False)
        self.head = LDA(self.run.net.features, self.shrinkage)

    def end(self) -> None:
        task = self.run.task
        features, labels = features_of(self, task.train)
        self.head.grow(task.classes)
        self.head.fit([(features, labels - task.offset)], task.classes)

    def logits(self, x: Tensor, head: int | Tensor) -> Tensor:
        return self.head(self.features(x))


ONLINE = replace(SPLIT_CIFAR100, scenario="class", mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762))
sgd = partial(Training, batch_size=10, epochs=1)
online = partial(Row, benchmark=ONLINE)

without_gap, small_cnn = partial(slim_resnet, gap=False), partial(cnn, width=1, bn=True, pool="max")
REPLAY, ACE = Published(None, (21.0, None)), Published(None, (24.0, None))
THEIRS = "The published number is from ContinualAI's baselines. ER-ACE's own paper has 25."

# The slim ResNet has the field's learning rate. The other rates won a --search on held-out images.
ROWS = [
    online("slim ResNet, fine-tuning", slim_resnet, sgd(0.1)),
    online("slim ResNet, replay", slim_resnet, sgd(0.1), REPLAY, method=Reservoir, note=THEIRS),
    online("slim ResNet, ER-ACE", slim_resnet, sgd(0.1), ACE, method=ERACE, note=THEIRS),
    online("slim ResNet, DER++", slim_resnet, sgd(0.1), method=DERPlusPlus),
    online("slim ResNet, iCaRL", slim_resnet, sgd(0.1), method=ICaRL),
    online("slim ResNet w/o GAP, replay", without_gap, sgd(0.03), method=Reservoir),
    online("slim ResNet w/o GAP, ER-ACE", without_gap, sgd(0.01), method=ERACE),
    online("CNN x1 + BN + MaxPool, replay", small_cnn, sgd(0.1), method=Reservoir),
    online("CNN x1 + BN + MaxPool, ER-ACE", small_cnn, sgd(0.03), method=ERACE),
    online("CNN+, fine-tuning", cnn_plus, sgd(0.1)),
    online("CNN+, replay", cnn_plus, sgd(0.03), method=Reservoir),
    online("CNN+, ER-ACE", cnn_plus, sgd(0.01), method=ERACE),
    online("CNN+, DER++", cnn_plus, sgd(0.03), method=DERPlusPlus),
    online("CNN+, iCaRL", cnn_plus, sgd(0.03), method=ICaRL),
]

wide_plus = partial(cnn_plus, channels=(128, 128, 512), dropout=0.2, gain=14.0)
CHOSEN = "Ours. Its network, method and rate were chosen on held-out training images."
ROWS += [online("wide CNN+ with averaged replay", wide_plus, sgd(0.1), method=Averaged, note=CHOSEN)]

OVERLAP = "No memory, and 10 tasks. Its pretraining on ImageNet-21K overlaps CIFAR's classes."
VIT, TEN_TASKS = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k", replace(ONLINE, classes_per_task=10)
frozen = partial(backbone_row, backbone=VIT, training=sgd(0.1), frozen=True, benchmark=TEN_TASKS, note=OVERLAP)
ROWS += [
    frozen("frozen ViT-S with the nearest mean", method=partial(FitHead, shrinkage=1.0)),
    frozen("frozen ViT-S with a discriminant", method=FitHead),
]

beats = partial(Claim, metric="average_accuracy")
CLAIMS = [
    beats("ER-ACE beats replay", lower="slim ResNet, replay", higher="slim ResNet, ER-ACE"),
    beats("Removing GAP helps replay", lower="slim ResNet, replay", higher="slim ResNet w/o GAP, replay"),
    beats("Removing GAP helps ER-ACE", lower="slim ResNet, ER-ACE", higher="slim ResNet w/o GAP, ER-ACE"),
    beats("A plain CNN gains more than ER-ACE", lower="slim ResNet, ER-ACE", higher="CNN x1 + BN + MaxPool, replay"),
    *(
        beats(f"CNN+ gains more than {method}", lower=f"slim ResNet, {method}", higher="CNN+, replay")
        for method in ("ER-ACE", "DER++", "iCaRL")
    ),
    beats("The two gains add up", lower="CNN+, replay", higher="CNN+, ER-ACE"),
]

QUICK = {"rows": ["CNN x1*", "CNN+, replay", "CNN+, ER-ACE"], "tasks": 5, "train_per_class": 200}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [figures.bars], grid={"lr": (0.1, 0.03, 0.01, 0.003)})

if __name__ == "__main__":
    sweep.main(TABLE)
