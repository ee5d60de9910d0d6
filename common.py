"""What is trained and how: the settings, the benchmarks, a method's hooks, the step, the loop and the metrics."""

import hashlib
import random
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torchvision.transforms import InterpolationMode, v2
from tqdm.auto import tqdm

import models
from continual_tables import checks
from continual_tables.data import sources, weights
from continual_tables.data.sources import Data
from continual_tables.data.weights import PAPER
from continual_tables.device import company, cuda
from continual_tables.device.batches import Batch, Choice, Examples, Feeder, Task, Transform, count_steps
from continual_tables.device.graphs import replaying
from continual_tables.device.hardware import Hardware, sparing_idle
from continual_tables.device.launcher import choose_hardware
from continual_tables.messages import Diverged, InputError, choose, say_once
from continual_tables.storage import legacy, networks, recording
from continual_tables.storage.recording import Event
from continual_tables.storage.snapshots import held_by, same_draws, testing
from continual_tables.storage.syntax import unbind

__all__ = [
    "PAPER", "PERMUTED_MNIST", "ROTATED_MNIST", "SPLIT_CIFAR100", "SPLIT_IMAGENET", "TREE_CIFAR100", "TREE_GRID",
    "TREE_MNIST", "TREE_TINY_IMAGENET", "Batch", "Benchmark", "Claim", "Column", "Measure", "Method", "Published",
    "Row", "Summary", "Table", "Task", "Training", "average_accuracy", "backbone_row", "backward_transfer", "evaluate",
    "forgetting", "learn", "learning_accuracy", "load_network", "split_classes",
]  # fmt: skip

# ---- Settings ----


@dataclass(frozen=True)
class Training:
    lr: float
    batch_size: int
    epochs: int
    lr_decay: float = 1.0  # multiplies the learning rate after each task
    momentum: float = 0.0
    weight_decay: float = 0.0
    optimizer: str = "sgd"  # or "adam" or "adamw"
    clip: float | None = None  # the largest norm of a step's gradient


@dataclass(frozen=True)
class Benchmark:
    """Data, how it is cut into tasks, and how the network sees it."""

    datasets: tuple[str, ...]
    classes: int  # of each set: `generated` draws as many, and parameters are counted with them when there is no data
    stream: Callable[[Data, "Benchmark", torch.Generator], list[Task]]
    classes_per_task: int | None = None
    scenario: str = "task"  # a head for each task; "domain" has one head, and "class" one over the classes seen
    shape: models.Shape = (3, 32, 32)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    flip: bool = False  # mirror at random in training, except for MNIST and Fashion-MNIST
    crop: bool = False  # random resized crops in training and the centre crop in testing; a folder is streamed
    start_at: int = 0  # the set that comes first; the earlier ones move to the end
    tasks: int | None = None  # at most so many of the stream's tasks
    train_per_class: int | None = None
    test_per_class: int | None = None
    holdout: bool = False  # test on a tenth of the training images, and leave the test split unread
    crop_padding: int = 0  # in training, pad each image by so many black pixels and crop it at random
    augment: Transform | None = None  # of each uint8 training batch, after the flip and the crop
    first_task: int | None = None  # its number of classes, if that is not `classes_per_task`
    class_order: tuple[int, ...] | int | None = None  # for every seed: the labels, or NumPy's seed for shuffling them
    interpolation: str = "bilinear"  # or "bicubic", for resizing


# The search grid of Increasing Depth.
TREE_GRID = {"lr": (0.01, 0.001, 0.0008), "weight_decay": (1e-4, 1e-5, 1e-6), "epochs": (1, 5, 10, 20)}

# ---- Benchmarks and their streams ----


def split_classes(data: Data, benchmark: Benchmark, rng: torch.Generator) -> list[Task]:
    """The classes, shuffled, in groups of `classes_per_task`. Those that do not fill a last task are left out."""
    count, fixed = len(data.classes), benchmark.class_order
    order = data.as_found[torch.randperm(count, generator=rng)]
    if fixed is not None:
        order = torch.tensor(np.random.RandomState(fixed).permutation(count) if isinstance(fixed, int) else fixed)
        if sorted(order.tolist()) != list(range(count)):
            raise InputError(f"class_order must have each number from 0 to {count - 1} once. Correct it.")
    size = benchmark.classes_per_task or count
    first = benchmark.first_task or size
    if first > count:
        return []
    groups = [order[:first], *(group for group in order[first:].split(size) if len(group) == size)]
    return [Task(data.train.of(group), data.test.of(group)) for group in groups]


def permute(images: Tensor, seed: int) -> Tensor:
    order = torch.randperm(images.shape[2:].numel(), generator=torch.Generator().manual_seed(seed))
    return images.flatten(2)[:, :, order].view_as(images)


def permuted(data: Data, benchmark: Benchmark, rng: torch.Generator, tasks: int, keep_first: bool) -> list[Task]:
    seeds = torch.randint(2**31, (tasks,), generator=rng).tolist()
    transforms = [None if keep_first and t == 0 else partial(permute, seed=seed) for t, seed in enumerate(seeds)]
    return [Task(data.train, data.test, transform) for transform in transforms]


def rotate(images: Tensor, degrees: float) -> Tensor:
    return torch.cat([v2.functional.rotate(part, degrees, InterpolationMode.BILINEAR) for part in images.split(4096)])


def rotated(data: Data, benchmark: Benchmark, rng: torch.Generator, tasks: int, step: float) -> list[Task]:
    return [Task(data.train, data.test, partial(rotate, degrees=t * step) if t else None) for t in range(tasks)]


_TREE_INPUT: dict[str, Any] = {"shape": (3, 64, 64), "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
SPLIT_CIFAR100 = Benchmark(("cifar100",), 100, split_classes, classes_per_task=5)
SPLIT_IMAGENET = Benchmark(("imagenet",), 1000, split_classes, 100, shape=(3, 224, 224), flip=True, crop=True)
PERMUTED_MNIST = Benchmark(
    ("mnist",), 10, partial(permuted, tasks=5, keep_first=True), None, "domain", (1, 28, 28), (0.1307,), (0.3081,)
)
ROTATED_MNIST = replace(PERMUTED_MNIST, stream=partial(rotated, tasks=5, step=22.5))
TREE_CIFAR100 = replace(SPLIT_CIFAR100, flip=True, **_TREE_INPUT)
TREE_TINY_IMAGENET = replace(TREE_CIFAR100, datasets=("tiny-imagenet",), classes=200, classes_per_task=10)
TREE_MNIST = Benchmark(("mnist",), 10, partial(permuted, tasks=50, keep_first=False), **_TREE_INPUT)


def derive_seed(*keys: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:4])


def _seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _shared_outputs(own: list[str], earlier: list[Task]) -> list[str]:
    """A domain's outputs: those of the tasks with which it shares a name, and then its new classes."""
    related = [task.names for task in earlier if not set(own).isdisjoint(task.names)]
    known = max(related, key=len, default=())
    if any(known[: len(names)] != names for names in related):
        raise InputError(
            f"Task {len(earlier) + 1} shares class names with tasks that use the same outputs for other classes. "
            "Make each domain one task, or give the classes of each set their own names."
        )
    return [*known, *(name for name in own if name not in known)]


def make_tasks(benchmark: Benchmark, sets: Sequence[Data], seed: int) -> list[Task]:
    """The whole stream, one set after another, with labels turned into the outputs of each task's head."""
    rng = torch.Generator().manual_seed(derive_seed(seed, "stream"))
    _seed_all(derive_seed(seed, "stream's own draws"))
    first = benchmark.start_at % len(sets)
    tasks: list[Task] = []
    for data in [*sets[first:], *sets[:first]]:
        data = sources.subset(data, benchmark.train_per_class, benchmark.test_per_class, benchmark.holdout)
        flip = benchmark.flip and data.name not in ("mnist", "fashion-mnist")
        for task in benchmark.stream(data, benchmark, rng):
            checks.check_task(task, len(tasks) + 1, benchmark.shape[1])
            labels = task.train.labels.unique()
            own = [data.classes[label] for label in labels.tolist()]
            names = _shared_outputs(own, tasks) if benchmark.scenario == "domain" else own
            head = len(tasks) if benchmark.scenario == "task" else 0
            offset = sum(earlier.classes for earlier in tasks) if benchmark.scenario == "class" else 0
            outputs = torch.tensor([offset + names.index(name) for name in own])
            train = replace(task.train, labels=outputs[torch.searchsorted(labels, task.train.labels)])
            test = replace(task.test, labels=outputs[torch.searchsorted(labels, task.test.labels)])
            tasks.append(Task(train, test, task.transform, tuple(names), head, offset, flip))
    if not tasks:
        remedy = "first_task" if benchmark.first_task else "--classes-per-task"
        raise InputError(f"{sets[0].name} has {len(sets[0].classes)} classes, too few for a task. Lower {remedy}.")
    return tasks


def head_sizes(tasks: Sequence[Task]) -> list[int]:
    heads = range(tasks[-1].head + 1)
    return [max(task.offset + task.classes for task in tasks if task.head == head) for head in heads]


# ---- A run and its method ----


@dataclass
class Run:
    """Everything that a method works with. `t`, `epoch` and `step` say where training stands, and count from 0."""

    net: Any
    tasks: list[Task]
    benchmark: Benchmark
    training: Training
    seed: int
    hardware: Hardware
    t: int = 0
    epoch: int = 0
    step: int = 0
    log: dict[str, Any] = field(default_factory=dict)  # the method's own entries for the run's record
    parameters: list[nn.Parameter] = field(default_factory=list)  # those that the current task may change
    optimizer: Any = None
    task_optimizer: Any = None  # the same, unless the method has put an optimizer of its own there for good
    schedule: Any = None
    examples: Any = None  # what the current task trains on
    epochs_done: int = 0  # of the current task
    accuracy: list[list[float]] = field(default_factory=list)  # [t][i] is task i after learning task t
    batch_norm: list[dict[str, list[float]]] = field(default_factory=list)  # the first BN layer after each task
    curves: dict[str, list[list[float]]] = field(default_factory=dict)  # pairs of tasks learned and value
    replayed: bool = False  # whether steps have been replayed from CUDA graphs

    def __post_init__(self) -> None:
        self.feed = Feeder(self.benchmark, self.hardware, layout=self.hardware.layout(self.net))
        self.scaler = self.hardware.scaler()

    @property
    def task(self) -> Task:
        return self.tasks[self.t]

    def reseed(self, phase: str | int, rank: int = 0) -> None:
        """Every phase of every task has its own seed, so a resumed run draws what an unbroken one would."""
        self.feed.rng.manual_seed(derive_seed(self.seed, self.t, phase, "data"))
        _seed_all(derive_seed(self.seed, self.t, phase, "network", rank))


def make_run(
    model: models.Model, benchmark: Benchmark, training: Training, sets: Sequence[Data], seed: int, hardware: Hardware
) -> Run:
    """The network has the whole stream's heads, so a run of fewer tasks is the start of the full one."""
    tasks = make_tasks(benchmark, sets, seed)
    _seed_all(derive_seed(seed, "weights"))
    net = model(benchmark.shape, head_sizes(tasks))
    checks.check_network(net)
    return Run(hardware.place(net), tasks[: benchmark.tasks], benchmark, training, seed, hardware)


def _start_state(optimizer: torch.optim.Optimizer, parameters: list[Any]) -> None:
    """A fused optimizer needs all its state from the first step on, and a head may get its first gradient later."""
    if not optimizer.defaults.get("fused"):
        return
    for p in parameters:
        if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and not optimizer.defaults["amsgrad"]:
            moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
            optimizer.state[p] = {"step": torch.zeros((), dtype=torch.float32, device=p.device), **moments}
        elif optimizer.defaults.get("momentum"):
            optimizer.state[p] = {"momentum_buffer": torch.zeros_like(p)}


@dataclass
class Method:
    """Fine-tuning. Other methods override a few of these hooks, and keep what they need in any attribute."""

    run: Run
    state: dict[str, Any] = field(default_factory=dict, init=False)
    left_out_of_checkpoints: ClassVar[tuple[str, ...]] = ()  # attributes that `examples` makes again

    def __post_init__(self) -> None:
        """Once, before any task. It is here so that it is called for a subclass that is no dataclass too."""

    def stages(self) -> Sequence[int]:
        """The tasks at which the network is trained and then tested."""
        return range(len(self.run.tasks))

    def begin(self) -> None:
        """Before a task, and before its optimizer is made."""

    def make_optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        """A task's optimizer. `lr` has been decayed for this task."""
        settings = self.run.training
        kinds = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
        options = {"momentum": settings.momentum} if settings.optimizer == "sgd" else {}
        kind = choose("optimizer", settings.optimizer, kinds)
        optimizer = kind(parameters, lr, weight_decay=settings.weight_decay, fused=True, **options)
        _start_state(optimizer, parameters)
        return optimizer

    def make_schedule(self, optimizer: torch.optim.Optimizer, steps: int) -> LRScheduler | None:
        """A schedule for the task's `steps`, which the loop advances after each."""
        return None

    def examples(self) -> Examples:
        return self.run.feed.examples([self.run.task])

    def draw_epoch(self, examples: Examples) -> list[Choice]:
        """All of an epoch's random choices, as blocks of tensors that have a row for each step."""
        return self.run.feed.draw(examples, self.run.training.batch_size)

    def make_batch(self, examples: Examples, choice: Choice) -> Batch:
        """A step's batch, from its row of those choices."""
        return self.run.feed.batch(examples, choice)

    def batches(self, examples: Examples) -> Iterator[Batch]:
        return map(partial(self.make_batch, examples), self.run.feed.load(examples, self.draw_epoch(examples)))

    def logits(self, x: Tensor, head: int | Tensor) -> Tensor:
        """In the class-incremental scenario `head` is always 0, and only the classes seen so far compete."""
        logits, task = self.run.net(x, head), self.run.task
        return logits[:, : task.offset + task.classes] if self.run.benchmark.scenario == "class" else logits

    def features(self, x: Tensor, head: int = 0) -> Tensor:
        """What the linear layer that gives `head`'s logits reads, whatever the network calls its layers."""
        net, calls = self.run.net, []
        if type(net).forward is models.Net.forward:
            return net.body(x)
        with ExitStack() as hooks:
            for layer in (module for module in net.modules() if isinstance(module, nn.Linear)):
                hooks.enter_context(layer.register_forward_hook(lambda _, inputs, y: calls.append((inputs[0], y))))
            logits = net(x, head)
        for read, y in reversed(calls):  # The logits may have been scaled since.
            if y is logits or (y.shape == logits.shape and torch.equal(y.argmax(1), logits.argmax(1))):
                return read
        raise InputError(f"{type(net).__name__}'s logits come from no nn.Linear. Override the method's `features`.")

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.logits(batch.x, batch.head), batch.y)

    def backward(self, batch: Batch) -> Tensor | None:
        """Leave the gradient of the whole batch's mean loss in `.grad`, times the scale under fp16. Return the loss."""
        run, loss = self.run, None
        if len(batch.y):  # A process that shares the run may get no part of a short batch.
            with run.hardware.autocast():
                loss = self.loss(batch)
            if len(batch.y) != batch.total:
                loss = loss * (len(batch.y) / batch.total)
            run.scaler.scale(loss).backward()
        run.hardware.sum_gradients(run.parameters)
        return loss

    def after_step(self, batch: Batch) -> None:
        """After the optimizer step. `.grad` still holds the gradients that it took, with no loss scale in them."""

    def end(self) -> None:
        """After a task, and before the tests. The network is in evaluation mode."""


# ---- The step ----


def step(method: Method, batch: Batch) -> Tensor | None:
    """One optimizer step. The loss stays on the device, since reading it would wait for the device."""
    run = method.run
    optimizer, scaler, clip = run.optimizer, run.scaler, run.training.clip
    followed = run.schedule or type(method).after_step is not Method.after_step
    loss = method.backward(batch)
    scale = scaler.get_scale() if followed else 0
    if clip or followed:
        scaler.unscale_(optimizer)
    if clip:
        nn.utils.clip_grad_norm_(run.parameters, clip)
    usual = optimizer is run.task_optimizer and type(method).make_optimizer is Method.make_optimizer
    with sparing_idle(models.heads_with_gradients(run.net), optimizer, usual):
        scaler.step(optimizer)
    scaler.update()
    if followed and scaler.get_scale() >= scale:  # Under fp16, an overflow skips the update and lowers the scale.
        method.after_step(batch)
        if run.schedule:
            run.schedule.step()
    for parameter in run.parameters:
        parameter.grad = None  # Not zero, or momentum and weight decay would move the heads of other tasks.
    return loss.detach() if isinstance(loss, Tensor) else None


# ---- The loop ----


def step_by_step(method: Method) -> Iterator[Event]:
    """One epoch."""
    for number, batch in enumerate(method.batches(method.run.examples)):
        method.run.step = number
        yield Event("step", step(method, batch), batch.total)


def train(
    method: Method, take_steps: Callable[[Method], Iterator[Event]] = step_by_step
) -> Generator[Event, None, None]:
    """Learn the tasks in turn, from where the run stands. It yields after each step, epoch and task."""
    run, stages = method.run, method.stages()
    for stage in range(len(run.accuracy), len(stages)):
        run.t = stages[stage]
        if not run.epochs_done:
            begin_task(method, stage)
        while run.parameters and run.epochs_done < run.training.epochs:
            run.epoch = run.epochs_done
            run.reseed(run.epoch, run.hardware.rank)
            run.net.train()
            with run.hardware.compiling(models.changing_parts(run.net)):
                yield from take_steps(method)
            finish_epoch(run)
            yield Event("epoch")
        run.epochs_done, run.examples = 0, None
        run.reseed("end")
        run.net.eval()
        method.end()
        run.accuracy.append([evaluate(method, task) for task in run.tasks[: run.t + 1]])
        yield Event("task")


def _stepped(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


def _own_parameters(method: Method) -> list[Any]:
    """Put the layers and parameters that the method holds on the device, and return those that the loop is to train.

    That leaves out a layer in evaluation mode, as a copy of the network is when `begin` or `end` makes it; a copy of
    one of the network's parameters; and whatever an optimizer of the method's own steps.
    """
    run, held = method.run, held_by(method)
    found: list[Tensor] = []
    taken = set(run.net.parameters())

    def is_copy(tensor: Tensor) -> bool:
        return bool(tensor.std() > 0) and any(p.shape == tensor.shape and p.equal(tensor) for p in run.net.parameters())

    for thing in held:
        if isinstance(thing, nn.Module):
            layers = [layer for layer in thing.to(run.hardware.device).modules() if layer.training]
            found += [p for layer in layers for p in layer.parameters(recurse=False) if p.requires_grad]
        elif isinstance(thing, Tensor) and thing not in taken:
            thing.data = thing.data.to(run.hardware.device)
            found.append(thing.requires_grad_(thing.numel() < 2 or not is_copy(thing)))
        elif isinstance(thing, torch.optim.Optimizer) and thing is not run.optimizer:
            taken.update(_stepped(thing))
    return [p for p in dict.fromkeys(found) if p.requires_grad and p not in taken]


def begin_task(method: Method, stage: int) -> None:
    """Each task gets a new optimizer, schedule and loss scale."""
    run, settings = method.run, method.run.training
    run.reseed("begin")
    run.net.eval()
    method.begin()
    run.hardware.place(run.net, run.optimizer)
    run.feed.layout, run.scaler = run.hardware.layout(run.net), run.hardware.scaler()
    run.parameters = [p for p in run.net.parameters() if p.requires_grad]
    own = _own_parameters(method)
    if (run.parameters or own) and run.optimizer is run.task_optimizer:
        lr = settings.lr * settings.lr_decay**stage
        run.optimizer = run.task_optimizer = method.make_optimizer(list(run.parameters or own), lr)
    if left_out := [p for p in own if p not in set(_stepped(run.optimizer))]:
        run.optimizer.add_param_group({"params": left_out})
        _start_state(run.optimizer, left_out)
    run.examples, run.schedule = method.examples(), None
    if run.optimizer:
        run.parameters = list(dict.fromkeys(run.parameters + _stepped(run.optimizer)))
        steps = settings.epochs * count_steps(len(run.examples.labels), settings.batch_size)
        run.schedule = method.make_schedule(run.optimizer, steps)


def finish_epoch(run: Run) -> None:
    for buffer in run.net.buffers():
        run.hardware.agree(buffer)  # Processes that share the run have their own BN averages. The first one's are kept.
    finite = torch.stack([p.detach().sum() for p in run.parameters]).isfinite().all()
    company.wait(run.hardware.device)
    # Under fp16, a loss that is never finite leaves the weights alone, and halves the scale at every step.
    if not finite or run.scaler.get_scale() < 1e-6:
        raise Diverged(f"diverged in epoch {run.epoch + 1} of task {run.t + 1}; try a lower --lr")
    run.epochs_done += 1


def fit(
    method: Method,
    saved: dict[str, Any] | None = None,
    save: Callable[[dict[str, Any]], None] | None = None,
    progress: Callable[[float], object] | None = None,
    measures: Sequence["Measure"] = (),
) -> list[list[float]]:
    """Run the loop to its end, from the start or from a checkpoint given to `save`. Returns the accuracy matrix."""
    run = method.run
    checks.check_pairing(type(method), vars(method), type(run.net), run.benchmark.scenario)
    loop = train(method, replaying(step, step_by_step, measures))
    with cuda.own_stream(run.hardware.device):
        recording.follow(method, loop, saved, save, progress, measures)
    return run.accuracy


# ---- Tests and metrics, in percent ----


@torch.no_grad()
def evaluate(method: Method, task: Task) -> float:
    """Test accuracy. It changes nothing, so a method may call it at any step."""
    run = method.run
    if task.offset > run.task.offset or (isinstance(run.net, models.Growing) and task.head >= len(run.net.nodes)):
        raise InputError(f"At task {run.t + 1} the network has no outputs for a later task yet. Test the tasks so far.")
    counts = torch.zeros(2, dtype=torch.long, device=run.hardware.device)
    with testing(method):
        for batch in run.feed.in_order(run.feed.examples([task], test=True), shard=True):
            if len(batch.y):
                with run.hardware.autocast():
                    logits = method.logits(batch.x, batch.head)
                counts += torch.stack([(logits.argmax(1) == batch.y).sum(), (~logits.amax(1).isfinite()).sum()])
    company.wait(run.hardware.device)
    correct, broken = run.hardware.sum(counts).tolist()
    if broken:
        raise Diverged(f"diverged in task {run.t + 1}: the outputs are not finite; try a lower --lr")
    return 100 * correct / len(task.test)


Matrix = Sequence[Sequence[float]]  # [t][i] is the accuracy on task i after learning task t


def average_accuracy(accuracy: Matrix) -> float:
    return fmean(accuracy[-1])


def learning_accuracy(accuracy: Matrix) -> float:
    return fmean(row[-1] for row in accuracy)


def forgetting(accuracy: Matrix) -> float | None:
    """How far each task but the last ends below its best earlier accuracy. One task has no forgetting."""
    drops = [max(row[i] for row in accuracy[i:-1]) - accuracy[-1][i] for i in range(len(accuracy) - 1)]
    return fmean(drops) if drops else None


def backward_transfer(accuracy: Matrix) -> float | None:
    """How far each task but the last ends above its accuracy when it was learned."""
    gains = [accuracy[-1][i] - accuracy[i][i] for i in range(len(accuracy) - 1)]
    return fmean(gains) if gains else None


def final_accuracy(accuracy: Matrix, sizes: Sequence[int]) -> float:
    """Over all test images, of which task i has `sizes[i]`."""
    return fmean(accuracy[-1], sizes[: len(accuracy[-1])])


def incremental_accuracy(accuracy: Matrix, sizes: Sequence[int]) -> float:
    """The mean, over every task and the first too, of the accuracy on all test images seen by then."""
    return fmean(final_accuracy([row], sizes) for row in accuracy)


# ---- What a script declares ----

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
    model: models.Model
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


class Measure(NamedTuple):
    """A number of your own, from `function(method)`. None is no value. Whatever the function changes is undone."""

    name: str
    function: Callable[[Method], Any]
    every: int | None = None  # so many steps, in place of after each task
    reduce: Callable[[list[float]], float] | None = fmean  # turns a run's values into its column; None gives none
    percent: bool = False  # it is in points of accuracy, so a claim gets the margins of one
    best: Callable[..., float] | None = None  # max or min, which LaTeX sets in bold


class Column(NamedTuple):
    """A number worked out from a run's record, so that changing it trains nothing."""

    name: str
    function: Callable[[dict[str, Any]], float | None]
    percent: bool = False
    best: Callable[..., float] | None = None


@dataclass(frozen=True)
class Table:
    """`script` and `doc` are the script's `__file__` and `__doc__`, so a copy of it writes files of its own name."""

    script: str
    doc: str | None
    rows: Sequence[Row]
    claims: Sequence[Claim] = ()
    quick: dict[str, Any] = field(default_factory=dict)  # the flags that --preset quick stands for
    figures: Sequence[Callable[[Summary], dict[str, Any]]] = ()
    columns: Sequence[str | Column] = ()  # "features", or a metric such as "final_accuracy"
    grid: Mapping[str, Sequence[float]] | None = None  # for --search, in place of the grids of Architecture Matters
    search_tasks: int | None = None
    measures: Sequence[Measure] = ()

    @property
    def name(self) -> str:
        return Path(self.script).stem.removeprefix("exp_")

    @property
    def title(self) -> str:
        return (self.doc or self.name).strip().partition("\n")[0]


def backbone_row(
    name: str, backbone: str, training: Training, pretrained: bool = True, frozen: bool = False, **more: Any
) -> Row:
    """A row for a network of torchvision or timm, at its own input size and standardisation. `more` is for `Row`."""
    benchmark = replace(more.pop("benchmark", SPLIT_CIFAR100), **weights.input_of(backbone))
    model = partial(models.backbone_net, name=backbone, frozen=frozen)
    return Row(name, model, training, benchmark=benchmark, weights=backbone if pretrained else None, **more)


# ---- One row from Python ----


def backbone_of(row: Row) -> str | None:
    """The name that `backbone_row` was given."""
    function, _, keywords = unbind(row.model)
    return keywords["name"] if function is models.backbone_net else None


def model_of(row: Row) -> models.Model:
    return partial(row.model, pretrained=weights.load(row.weights, backbone_of(row))) if row.weights else row.model


@dataclass
class Result:
    """A finished run. `accuracy[t][i]` is task i after learning task t, and `classes[i]` names task i's outputs."""

    net: Any = field(repr=False)
    accuracy: list[list[float]]
    classes: list[list[str]] = field(repr=False)
    curves: dict[str, list[list[float]]] = field(default_factory=dict, repr=False)  # the loss and each measure
    method: Any = field(default=None, repr=False)  # None for a network that was loaded without its data

    @property
    def average_accuracy(self) -> float:
        return average_accuracy(self.accuracy)

    @property
    def forgetting(self) -> float | None:
        return forgetting(self.accuracy)

    @property
    def learning_accuracy(self) -> float | None:
        return learning_accuracy(self.accuracy) if len(self.accuracy) == len(self.classes) else None  # not if joint

    def test(self) -> list[float]:
        """The accuracy of `net` on each task, now."""
        if self.method is None:
            raise InputError("Testing needs the data. Give load_network a data_dir.")
        return [evaluate(self.method, task) for task in self.method.run.tasks]


def _start(row: Row, model: models.Model, sets: list[Data], seed: int, hardware: Hardware) -> Method:
    with checks.naming(row):
        run = make_run(model, row.benchmark, row.training, sets, seed, hardware)
        checks.check_heads(row.benchmark.scenario, head_sizes(run.tasks))
    return row.method(run)


def learn(
    row: Row,
    seed: int = 0,
    data_dir: str | Path = "data",
    measures: Sequence[Measure] = (),
    threads: int | None = None,
    graphs: bool = True,
) -> Result:
    """Train a row as its script would, on the device that Accelerate picks. Nothing is stored."""
    checks.check_row(row)
    hardware = choose_hardware(Accelerator(), threads, graphs=graphs)
    with same_draws(hardware.device):
        sets = sources.reader(Path(data_dir).expanduser(), None, hardware.device)(row.benchmark)
        for remark in (remark for data in sets for remark in data.remarks):
            say_once(remark)
        method = _start(row, model_of(row), sets, seed, hardware)
        with tqdm(desc=row.name, total=1000, bar_format="{l_bar}{bar}| {elapsed}<{remaining}", mininterval=1) as bar:
            fit(method, progress=lambda done: bar.update(int(1000 * done) - bar.n), measures=measures)
    run = method.run
    return Result(run.net, run.accuracy, [list(task.names) for task in run.tasks], run.curves, method)


def load_network(path: str | Path, row: Row, data_dir: str | Path | None = None) -> Result:
    """What --save-models wrote for `row`. With `data_dir`, the result can `test()` the network again."""
    row, about, state = networks.read(Path(path), row)
    checks.check_row(row)
    hardware = Hardware(Accelerator().device, about["precision"])
    with same_draws(hardware.device):
        net = networks.fill(model_of(row)(row.benchmark.shape, about["heads"]), state, Path(path))
        if data_dir is None:
            return Result(net, about["accuracy"], about["classes"])
        sets = sources.reader(Path(data_dir).expanduser(), None, hardware.device)(row.benchmark)
        method = _start(row, lambda shape, heads: net, sets, about["seed"], hardware)
    if not (tasks := legacy.as_when_saved(method.run.tasks, sets, about["classes"])):
        raise InputError(f"{path} was trained on other classes than {data_dir} gives. Name the same data.")
    method.run.tasks, method.run.t = tasks, len(tasks) - 1
    return Result(net, about["accuracy"], [list(task.names) for task in tasks], method=method)
