"""All that a script declares, the one continual-learning loop, and its metrics."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from batches import Batch, Examples, Feeder, Split, Task
from errors import Diverged, InputError
from hardware import Hardware, in_memory_order
from models import Growing, Net
from sources import Data
from streams import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    PERMUTED_MNIST,
    ROTATED_MNIST,
    SPLIT_CIFAR100,
    SPLIT_IMAGENET,
    TREE_CIFAR100,
    TREE_MNIST,
    TREE_TINY_IMAGENET,
    Benchmark,
    derive_seed,
    head_sizes,
    make_tasks,
    permute,
    permuted,
    rotate,
    rotated,
    split_classes,
)
from weights import PAPER

SAVE_EVERY = 120.0  # seconds after which the end of an epoch is saved, besides the end of every task
# The search grid of Increasing Depth.
TREE_GRID = {"lr": (0.01, 0.001, 0.0008), "weight_decay": (1e-4, 1e-5, 1e-6), "epochs": (1, 5, 10, 20)}


@dataclass(frozen=True)
class Training:
    lr: float
    batch_size: int
    epochs: int
    lr_decay: float = 1.0  # multiplies the rate after each task
    momentum: float = 0.0
    weight_decay: float = 0.0
    optimizer: str = "sgd"  # or "adam"


@dataclass
class Run:
    """Everything that a method works with. `t` and `epoch` say where training stands, and count from 0."""

    net: Any
    tasks: list[Task]
    benchmark: Benchmark
    training: Training
    seed: int
    hardware: Hardware
    t: int = 0
    epoch: int = 0
    log: dict[str, list[Any]] = field(default_factory=lambda: {"accuracy": []})  # goes into the run's record

    def __post_init__(self) -> None:
        b = self.benchmark
        self.feed = Feeder(b.shape, b.mean, b.std, b.crop, self.hardware)
        self.scaler = self.hardware.scaler()
        self.parameters: list[nn.Parameter] = []  # those that the current task may change
        self.optimizer: Any = None

    @property
    def task(self) -> Task:
        return self.tasks[self.t]

    def reseed(self, phase: str | int, rank: int = 0) -> None:
        """Every phase of every task has its own seed, so a resumed run draws what an unbroken one would."""
        self.feed.rng.manual_seed(derive_seed(self.seed, self.t, phase, "data"))
        torch.manual_seed(derive_seed(self.seed, self.t, phase, "network", rank))

    def backward(self, loss_of: Callable[[Batch], Tensor], batch: Batch) -> None:
        """Leave the gradient of the whole batch's mean loss in `.grad`, times the scale under fp16."""
        if size := batch.y.shape[0]:
            with self.hardware.autocast() if self.hardware.precision != "fp32" else nullcontext():
                loss = loss_of(batch)
            self.scaler.scale(loss if size == batch.total else loss * (size / batch.total)).backward()
        self.hardware.sum_gradients(self.parameters)


@dataclass
class Method:
    """Fine-tuning. Other methods override a few of these hooks, and keep what a checkpoint must hold in `state`."""

    run: Run
    state: dict[str, Any] = field(default_factory=dict, init=False)

    def stages(self) -> Sequence[int]:
        """The tasks at which the network is trained and then tested."""
        return range(len(self.run.tasks))

    def begin(self) -> None:
        """Before a task, and before its optimiser is made."""

    def examples(self) -> Examples:
        return self.run.feed.examples([self.run.task])

    def batches(self, examples: Examples) -> Iterator[Batch]:
        return self.run.feed.batches(examples, self.run.training.batch_size)

    def logits(self, x: Tensor, head: int | Tensor) -> Tensor:
        """In the class-incremental scenario `head` is always 0, and only the classes seen so far compete."""
        logits, task = self.run.net(x, head), self.run.task
        return logits[:, : task.offset + task.classes] if self.run.benchmark.scenario == "class" else logits

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.logits(batch.x, batch.head), batch.y)

    def backward(self, batch: Batch) -> None:
        self.run.backward(self.loss, batch)

    def end(self) -> None:
        """After a task, and before the tests. The network is in evaluation mode."""


def make_run(
    model: Callable[..., nn.Module],
    benchmark: Benchmark,
    training: Training,
    sets: Sequence[Data],
    seed: int,
    hardware: Hardware,
) -> Run:
    """The network has the whole stream's heads, so a run of fewer tasks is the start of the full one."""
    tasks = make_tasks(benchmark, sets, seed)
    torch.manual_seed(derive_seed(seed, "weights"))
    net = hardware.place(model(benchmark.shape, head_sizes(tasks)))
    return Run(net, tasks[: benchmark.tasks], benchmark, training, seed, hardware)


def train(
    method: Method,
    saved: dict[str, Any] | None = None,
    save: Callable[[dict[str, Any]], None] = lambda checkpoint: None,
    progress: Callable[[float], None] = lambda fraction: None,
) -> dict[str, list[Any]]:
    """Learn the tasks in turn, from the start or from a checkpoint given to `save`, and return the run's log."""
    run, stages = method.run, method.stages()
    first_epoch, resumed = restore(method, saved) if saved else (0, None)
    for stage in range(len(run.log["accuracy"]), len(stages)):
        run.t, saved_at = stages[stage], time.monotonic()
        if first_epoch == 0:
            run.reseed("begin")
            run.net.eval()
            method.begin()
        make_optimizer(run, stage, resumed)
        examples = method.examples()
        epochs = run.training.epochs if run.parameters else 0
        steps = math.ceil(len(examples.labels) / run.training.batch_size)
        for run.epoch in range(first_epoch, epochs):
            run.reseed(run.epoch, run.hardware.rank)
            run.net.train()
            with run.hardware.tuned(changing_parts(run.net)):
                for step, batch in enumerate(method.batches(examples)):
                    method.backward(batch)
                    update(run)
                    progress((stage + (run.epoch + step / steps) / epochs) / len(stages))
            finish_epoch(run)
            if time.monotonic() - saved_at > SAVE_EVERY and run.epoch + 1 < epochs:
                save(checkpoint(method, epochs_done=run.epoch + 1))
                saved_at = time.monotonic()
        first_epoch, resumed = 0, None
        run.reseed("end")
        run.net.eval()
        method.end()
        run.log["accuracy"].append([evaluate(method, task) for task in run.tasks[: run.t + 1]])
        log_batch_norm(run)
        if stage + 1 < len(stages):
            save(checkpoint(method))
    return run.log


def make_optimizer(run: Run, stage: int, resumed: dict[str, Any] | None) -> None:
    """A new optimiser and loss scale for each task."""
    settings, run.scaler = run.training, run.hardware.scaler()
    run.parameters = [p for p in run.hardware.place(run.net).parameters() if p.requires_grad]
    if not run.parameters:
        return
    run.scaler.scale(torch.zeros((), device=run.hardware.device))  # wakes the scaler in a process that gets no images
    options: dict[str, Any] = {
        "lr": settings.lr * settings.lr_decay**stage,
        "weight_decay": settings.weight_decay,
        "fused": run.hardware.device.type in ("cpu", "cuda"),
    }
    if settings.optimizer == "adam":
        run.optimizer = torch.optim.Adam(run.parameters, **options)
    elif settings.optimizer == "sgd":
        run.optimizer = torch.optim.SGD(run.parameters, momentum=settings.momentum, **options)
        for parameter in run.parameters if settings.momentum else []:
            # The fused update fails when a head joins after the first step and has no buffer yet.
            run.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    else:
        raise InputError(f'There is no optimizer {settings.optimizer!r}. Use "sgd" or "adam".')
    if resumed:
        run.optimizer.load_state_dict(resumed["optimizer"])
        if resumed["scaler"]:
            run.scaler.load_state_dict(resumed["scaler"])


def update(run: Run) -> None:
    settings, used = run.training, [p for p in run.parameters if p.grad is not None]
    if settings.optimizer == "sgd" and not (settings.momentum or settings.weight_decay or run.scaler.is_enabled()):
        # The same step as the optimiser's, whose bookkeeping takes three times as long as a small network's update.
        with torch.no_grad():
            torch._foreach_sub_(used, [p.grad for p in used], alpha=run.optimizer.param_groups[0]["lr"])  # type: ignore
    else:
        with in_memory_order(run.optimizer, used):
            run.scaler.step(run.optimizer)
        run.scaler.update()
    for parameter in used:
        parameter.grad = None  # not zero, or momentum and weight decay would move the heads that a batch leaves out


def changing_parts(net: nn.Module) -> list[nn.Module]:
    """What is worth tuning. A whole multi-head network would be compiled again for every head."""
    part = net.nodes[-1] if isinstance(net, Growing) else net
    return [part.body] if isinstance(part, Net) else list(part) if isinstance(part, nn.ModuleList) else [part]


def finish_epoch(run: Run) -> None:
    for buffer in run.net.buffers() if run.hardware.processes > 1 else []:
        run.hardware.agree(buffer)  # each process has its own BN averages, and the first one's are kept
    # Under fp16 a loss that is never finite leaves the weights alone, and halves the scale at every step.
    if not torch.stack([p.detach().sum() for p in run.parameters]).isfinite().all() or run.scaler.get_scale() < 1e-6:
        raise Diverged(f"diverged in epoch {run.epoch + 1} of task {run.t + 1}; try a lower --lr")


@torch.no_grad()
def evaluate(method: Method, task: Task) -> float:
    """Test accuracy in percent. Processes that share the run share the images, and each image counts once."""
    run = method.run
    counts = torch.zeros(2, dtype=torch.long, device=run.hardware.device)
    for batch in run.feed.in_order(run.feed.examples([task], test=True), shard=True):
        if len(batch.y):
            with run.hardware.autocast():
                logits = method.logits(batch.x, batch.head)
            counts += torch.stack([(logits.argmax(1) == batch.y).sum(), (~logits.amax(1).isfinite()).sum()])
    correct, broken = run.hardware.sum(counts).tolist()
    if broken:
        raise Diverged(f"diverged in task {run.t + 1}: the outputs are not finite; try a lower --lr")
    return 100 * correct / len(task.test)


def log_batch_norm(run: Run) -> None:
    """Keep the first BN layer after each task, so that its figures need no run of their own."""
    layer = next((m for m in run.net.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)), None)
    if layer is not None and isinstance(run.net, Net) and layer.affine and layer.track_running_stats:
        names = {"mean": "running_mean", "variance": "running_var", "scale": "weight", "shift": "bias"}
        values = {name: [float(f"{v:.4g}") for v in getattr(layer, key).tolist()] for name, key in names.items()}
        run.log.setdefault("batch_norm", []).append(values)


def checkpoint(method: Method, epochs_done: int = 0) -> dict[str, Any]:
    run = method.run
    within = {"optimizer": run.optimizer.state_dict(), "scaler": run.scaler.state_dict()} if epochs_done else None
    return {"net": run.net.state_dict(), "method": method.state, "log": run.log, "epoch": epochs_done, "within": within}


def restore(method: Method, saved: dict[str, Any]) -> tuple[int, dict[str, Any] | None]:
    """Take what `checkpoint` kept out of `saved`, so that no second copy of the weights stays in memory."""
    method.run.net.load_state_dict(saved.pop("net"))
    method.run.hardware.place(method.run.net)
    method.state, method.run.log = saved.pop("method"), saved.pop("log")
    return saved.pop("epoch"), saved.pop("within")


def average_accuracy(accuracy: Sequence[Sequence[float]]) -> float:
    """`accuracy[t][i]` is task i after learning task t."""
    return fmean(accuracy[-1])


def learning_accuracy(accuracy: Sequence[Sequence[float]]) -> float:
    return fmean(row[-1] for row in accuracy)


def forgetting(accuracy: Sequence[Sequence[float]]) -> float:
    """How far each task but the last ends below its best earlier accuracy. One task has nothing to forget."""
    drops = [max(row[i] for row in accuracy[i:-1]) - accuracy[-1][i] for i in range(len(accuracy) - 1)]
    return fmean(drops) if drops else 0.0


# What a script declares

Value = tuple[float, float | None]  # in percent: the mean, and its spread if there is one
Summary = dict[str, Any]  # what OUT/<name>.json holds


class Published(NamedTuple):
    params: float | None  # millions
    average_accuracy: Value
    forgetting: Value | None = None
    learning_accuracy: Value | None = None
    joint_accuracy: Value | None = None


@dataclass(frozen=True)
class Row:
    name: str
    model: Callable[..., nn.Module]
    training: Training
    published: Published | None = None
    benchmark: Benchmark = SPLIT_CIFAR100
    method: Callable[..., Method] = Method
    weights: str | None = None  # if set, the model is given them as `pretrained`, and --weights replaces them
    note: str = ""


class Claim(NamedTuple):
    """`metric` is lower in the row `lower` than in the row `higher`; or, given `within`, they are that close."""

    text: str
    metric: str
    lower: str
    higher: str
    within: float | None = None


@dataclass(frozen=True)
class Table:
    """`script` and `doc` are the script's `__file__` and `__doc__`, so a copy of it writes files of its own name."""

    script: str
    doc: str | None
    rows: Sequence[Row]
    claims: Sequence[Claim] = ()
    quick: dict[str, Any] = field(default_factory=dict)  # the flags that --preset quick stands for
    figures: Sequence[Callable[[Summary], dict[str, Any]]] = ()
    columns: Sequence[str] = ()  # any of "features", "joint_accuracy" and "bn_drift"
    grid: Mapping[str, Sequence[float]] | None = None  # for --search, in place of the grids of Architecture Matters
    search_tasks: int | None = None

    @property
    def name(self) -> str:
        return Path(self.script).stem.removeprefix("exp_")

    @property
    def title(self) -> str:
        return (self.doc or self.name).strip().partition("\n")[0]
