"""Where the lost accuracy goes, on Split CIFAR-100: stale BN statistics, a head that no longer fits, or lost features.

accelerate launch exp_why.py --seeds 0 1 2
accelerate launch exp_why.py --preset quick    # minutes on a laptop

Estimated cost of one seed on one H100: under a minute.

Each task but the last is tested in three ways, when it has just been learned and again at the end: as it is, with BN
statistics from its own training images, and by a linear probe fitted to those images. What the probe loses is lost from
the features. What the head loses beyond that is its misfit, and the rest is due to the statistics.
"""

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import figures
import sweep
from common import Claim, Column, Measure, Method, Row, Summary, Table, Task, Training, backward_transfer, evaluate
from models import cnn, wrn

CNN = Training(lr=0.05, batch_size=8, epochs=10)
WRN = Training(lr=0.05, batch_size=16, epochs=10, lr_decay=0.8, momentum=0.8, weight_decay=1e-4)
ROWS = [
    Row("CNN x1", partial(cnn, width=1), CNN),
    Row("CNN x1 + BN", partial(cnn, width=1, bn=True), CNN),
    Row("CNN x1 + GAP", partial(cnn, width=1, gap=True), CNN),
    Row("CNN x1 + BN + GAP", partial(cnn, width=1, bn=True, gap=True), CNN),
    Row("WRN-10-2", partial(wrn, depth=10, width=2), WRN),
]


def refresh_bn(method: Method, task: Task) -> None:
    """The loop undoes this once the measure is taken."""
    feed = method.run.feed
    torch.optim.swa_utils.update_bn(feed.batches(feed.examples([task]), 250), method.run.net.body)


def with_own_bn(method: Method, task: Task) -> float:
    refresh_bn(method, task)
    return evaluate(method, task)


def ridge_accuracy(x: Tensor, y: Tensor, test_x: Tensor, test_y: Tensor) -> float:
    """The penalty is a tenth of the mean variance, so rotating or rescaling the features changes nothing."""
    centre, targets = x.mean(0), F.one_hot(y).to(x.dtype)
    covariance = (x - centre).T @ (x - centre) / len(x)
    penalty = 0.1 * covariance.diagonal().mean().clamp_min(1e-12) * torch.eye(len(covariance))
    weights = torch.linalg.solve(covariance + penalty, (x - centre).T @ targets / len(x))
    return 100 * (((test_x - centre) @ weights + targets.mean(0)).argmax(1) == test_y).double().mean().item()


@torch.no_grad()
def with_probe(method: Method, task: Task) -> float:
    refresh_bn(method, task)
    feed, parts = method.run.feed, []
    for examples in (feed.examples([task]), feed.examples([task], test=True)):
        features = torch.cat([method.features(batch.x, task.head) for batch in feed.in_order(examples)])
        parts += [features.cpu().double(), examples.labels.cpu() - task.offset]
    return ridge_accuracy(*parts)


def when_learned(test: Callable[[Method, Task], float], method: Method) -> float | None:
    run = method.run
    return test(method, run.task) if run.t + 1 < len(run.tasks) else None


def at_the_end(test: Callable[[Method, Task], float], method: Method) -> float | None:
    run = method.run
    return fmean(test(method, task) for task in run.tasks[:-1]) if 0 < run.t == len(run.tasks) - 1 else None


MEASURES = [
    Measure("own BN, when learned", partial(when_learned, with_own_bn), reduce=None),
    Measure("own BN, at the end", partial(at_the_end, with_own_bn), reduce=None),
    Measure("Probe when learned", partial(when_learned, with_probe), percent=True, best=max),
    Measure("Probe at the end", partial(at_the_end, with_probe), percent=True, best=max),
]
PARTS = ("Stale BN", "Misfit head", "Lost features")


def part(name: str, record: dict[str, Any]) -> float | None:
    """The three add up to the fall from when a task was learned to the end."""
    if (transfer := backward_transfer(record["accuracy"])) is None:
        return None
    bn_then, bn_now, probe_then, probe_now = (fmean(v for _, v in record["curves"][m.name]) for m in MEASURES)
    as_it_is, own_bn, probe = -transfer, bn_then - bn_now, probe_then - probe_now
    return dict(zip(PARTS, (as_it_is - own_bn, own_bn - probe, probe), strict=True))[name]


def stacked(summary: Summary) -> dict[str, Any]:
    if not (rows := [row for row in figures.finished(summary) if row[PARTS[0]]["mean"] is not None]):
        return {}
    figure, [[axes]] = figures.canvas(rows, 7, 1.3 + 0.35 * len(rows))
    values = torch.tensor([[row[name]["mean"] for row in rows] for name in PARTS])
    gains, losses = values.clamp_max(0).cumsum(0), values.clamp_min(0).cumsum(0)  # a gain is stacked to the left
    for name, widths, ends, colour in zip(
        PARTS, values, losses.where(values >= 0, gains), figures.COLOURS, strict=False
    ):
        axes.barh(range(len(rows)), widths, 0.6, left=ends - widths, color=colour, label=name)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set(xlabel="Accuracy lost since a task was learned (points)", ylim=(len(rows) - 0.4, -0.6))
    figure.legend(loc="outside upper center", ncols=3)
    return {"parts": figure}


CLAIMS = [
    Claim("With GAP, a CNN forgets more", "forgetting", lower="CNN x1", higher="CNN x1 + GAP"),
    Claim("Its features keep as much", "Lost features", lower="CNN x1", higher="CNN x1 + GAP", within=2),
    Claim("Its old heads fit worse", "Misfit head", lower="CNN x1", higher="CNN x1 + GAP"),
    Claim("With BN too, GAP makes old heads fit worse", "Misfit head", lower="CNN x1 + BN", higher="CNN x1 + BN + GAP"),
]

COLUMNS = [Column(name, partial(part, name), percent=True, best=min) for name in PARTS]
QUICK = {"rows": ["CNN*"], "tasks": 4, "epochs": 4, "train_per_class": 200}
TABLE = Table(__file__, __doc__, ROWS, CLAIMS, QUICK, [stacked], COLUMNS, measures=MEASURES)

if __name__ == "__main__":
    sweep.main(TABLE)
