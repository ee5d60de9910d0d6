"""A user's script for commit 3fcb2d4, which wrote the folders in runs.tar.xz. Editing it would change its keys."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
import torchvision

import sweep
from common import SPLIT_CIFAR100, Measure, Method, Row, Table, Training, evaluate
from methods import AGEM, Buffer, GrowTree, LwF
from models import Tree, cnn, mlp


@dataclass
class SI(Method):
    strength: float = 0.1
    damping: float = 0.1

    def begin(self):
        self.weights = list(self.run.net.body.parameters())
        self.start = [w.detach().clone() for w in self.weights]
        self.last = [w.detach().clone() for w in self.weights]
        self.path = [torch.zeros_like(w) for w in self.weights]
        if self.run.t == 0:
            self.importance = [torch.zeros_like(w) for w in self.weights]

    def make_optimizer(self, parameters, lr):
        return torch.optim.Adam(parameters, lr)

    def make_schedule(self, optimizer, steps):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def loss(self, batch):
        moves = zip(self.weights, self.start, self.importance, strict=True)
        return super().loss(batch) + self.strength * sum((i * (w - s).square()).sum() for w, s, i in moves)

    @torch.no_grad()
    def after_step(self, batch):
        for w, start, last, path, importance in zip(
            self.weights, self.start, self.last, self.path, self.importance, strict=True
        ):
            of_the_task = w.grad - 2 * self.strength * importance * (last - start)
            path -= of_the_task * (w - last)
            last.copy_(w)

    @torch.no_grad()
    def end(self):
        for w, start, path, importance in zip(self.weights, self.start, self.path, self.importance, strict=True):
            importance += path.clamp_min(0) / ((w - start).square() + self.damping)


@dataclass
class DER(Method):
    size: int = 500
    alpha: float = 0.1
    beta: float = 0.5

    def __post_init__(self):
        self.memory = Buffer(self.run)

    def loss(self, batch):
        net = self.run.net
        logits = net(batch.x, batch.head)
        self.latest, loss = logits.detach(), F.cross_entropy(logits, batch.y)
        if len(self.memory):
            old, fields = self.memory.sample(len(batch.y))
            loss = loss + self.alpha * F.mse_loss(net(old.x, old.head), fields["logits"])
            old, _ = self.memory.sample(len(batch.y))
            loss = loss + self.beta * F.cross_entropy(net(old.x, old.head), old.y)
        return loss

    def after_step(self, batch):
        self.memory.add(batch, logits=self.latest, ticket=torch.rand(len(batch.y)))
        self.memory.keep(self.memory["ticket"].argsort()[: self.size])  # the lowest tickets are a reservoir sample


def sparse_tree(shape, heads):
    """The paper's tree, narrow, and with four live channels in its backbone, so that its checkpoints pack small."""
    weights = torchvision.models.resnet18().state_dict()
    for kernel in (weight for weight in weights.values() if weight.dim() == 4):
        live = kernel.zero_()[:4, :4]
        live.copy_(torch.arange(live.numel()).view_as(live) % 7 - 3)
    return Tree(shape, heads, weights, inner=(2,))


def first_task(method):
    return evaluate(method, method.run.tasks[0])


SMALL = replace(SPLIT_CIFAR100, classes_per_task=2, shape=(3, 8, 8), flip=True, datasets=("shades", "shades"))
SGD = Training(lr=0.02, batch_size=5, epochs=3, momentum=0.8, weight_decay=0.01)
row = partial(Row, model=partial(mlp, width=4, activation="tanh"), training=SGD, benchmark=replace(SMALL, tasks=3))
ROWS = [
    row("SI", method=SI),
    row("DER++", method=partial(DER, size=7)),
    row("A-GEM", method=partial(AGEM, per_task=4)),
    row("LwF", method=LwF),
    row("Skip", model=partial(cnn, width=1, skip=True), training=replace(SGD, momentum=0)),
    row(
        "tree",
        model=sparse_tree,
        training=replace(SGD, lr=0.001, momentum=0, optimizer="adam"),
        benchmark=replace(SMALL, tasks=3, shape=(3, 48, 48)),
        method=GrowTree,
    ),
]
TABLE = Table(__file__, __doc__, ROWS, measures=[Measure("first task", first_task)])

if __name__ == "__main__":
    sweep.main(TABLE)
