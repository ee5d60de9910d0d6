"""All that a script declares, the one continual-learning loop, and one call that runs it."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from tqdm.auto import tqdm

import backbones as _backbones
import checks as _checks
import networks as _networks
import snapshots as _snapshots
import weights as _weights
from batches import Batch, Examples, Feeder, Split, Task, _steps
from errors import Diverged, InputError, _say_once
from hardware import Hardware, _is_bare_sgd, _subtract, choose_hardware, in_memory_order
from identity import _unbind
from metrics import (
    average_accuracy,
    backward_transfer,
    final_accuracy,
    forgetting,
    incremental_accuracy,
    learning_accuracy,
)
from models import Growing, Net, _choose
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
    _reader,
    _seed_all,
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
    optimizer: str = "sgd"  # or "adam" or "adamw"
    clip: float | None = None  # the largest norm of a step's gradient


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
    log: dict[str, list[Any]] = field(default_factory=lambda: {"accuracy": []})  # goes into the run's record

    def __post_init__(self) -> None:
        b = self.benchmark
        self.feed = Feeder(
            b.shape, b.mean, b.std, b.crop, self.hardware, crop_padding=b.crop_padding, augment=b.augment
        )
        self.scaler = self.hardware.scaler()
        self.parameters: list[nn.Parameter] = []  # those that the current task may change
        self.optimizer: Any = None
        self.step = 0
        self._schedule: Any = None
        self._tasks_optimizer: Any = None  # the one that ends with its task
        self._examples: Examples | None = None
        self._loss: Tensor | None = None  # of the last backward pass
        self._after_update: list[Callable[[], None]] = []  # each is called once
        # The results, where no method's log can reach them. A curve is a list of [tasks learned, value].
        self._results: dict[str, list[Any]] = {"accuracy": []}
        self._curves: dict[str, list[list[float]]] = {}
        self._graph: Any = None
        self._unholdable = ""  # why there are no checkpoints

    @property
    def task(self) -> Task:
        return self.tasks[self.t]

    def reseed(self, phase: str | int, rank: int = 0) -> None:
        """Every phase of every task has its own seed, so a resumed run draws what an unbroken one would."""
        self.feed.rng.manual_seed(derive_seed(self.seed, self.t, phase, "data"))
        _seed_all(derive_seed(self.seed, self.t, phase, "network", rank))

    def backward(self, loss_of: Callable[[Batch], Tensor], batch: Batch) -> None:
        """Leave the gradient of the whole batch's mean loss in `.grad`, times the scale under fp16."""
        _backward(self, loss_of, batch)


@dataclass
class Method:
    """Fine-tuning. Other methods override a few of these hooks, and keep what they need in any attribute."""

    run: Run
    state: dict[str, Any] = field(default_factory=dict, init=False)
    _caches: ClassVar[tuple[str, ...]] = ()  # attributes that `examples` makes again, and checkpoints leave out

    def __post_init__(self) -> None:
        """Once, before any task. It is here so that it is called for a subclass that is no dataclass too."""

    def stages(self) -> Sequence[int]:
        """The tasks at which the network is trained and then tested."""
        return range(len(self.run.tasks))

    def begin(self) -> None:
        """Before a task, and before its optimiser is made."""

    def make_optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        """A task's optimiser. `lr` has been decayed for this task."""
        settings = self.run.training
        options: dict[str, Any] = {"lr": lr, "weight_decay": settings.weight_decay}
        fusing = ("cpu", "cuda", "mps", torch._C._get_privateuse1_backend_name())
        options["fused"] = self.run.hardware.device.type in fusing
        if settings.optimizer != "sgd":
            adams = {"sgd": None, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
            return _choose("optimizer", settings.optimizer, adams)(parameters, **options)
        optimizer = torch.optim.SGD(parameters, momentum=settings.momentum, **options)
        for parameter in parameters if settings.momentum else []:
            # The fused update fails when a head joins after the first step and has no buffer yet.
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def make_schedule(self, optimizer: torch.optim.Optimizer, steps: int) -> LRScheduler | None:
        """A schedule for the task's `steps`, which the loop advances after each."""
        return None

    def examples(self) -> Examples:
        return self.run.feed.examples([self.run.task])

    def batches(self, examples: Examples) -> Iterator[Batch]:
        return self.run.feed.batches(examples, self.run.training.batch_size)

    def logits(self, x: Tensor, head: int | Tensor) -> Tensor:
        """In the class-incremental scenario `head` is always 0, and only the classes seen so far compete."""
        logits, task = self.run.net(x, head), self.run.task
        return logits[:, : task.offset + task.classes] if self.run.benchmark.scenario == "class" else logits

    def features(self, x: Tensor, head: int = 0) -> Tensor:
        """What the network's last linear layer reads on its way to `head`'s logits, whatever its layers are called."""
        net, read = self.run.net, []
        if type(net).forward is Net.forward:
            return net.body(x)
        with ExitStack() as hooks:
            for layer in (module for module in net.modules() if isinstance(module, nn.Linear)):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])))
            net(x, head)
        if not read:
            raise InputError(f"{type(net).__name__} has no nn.Linear to take features from. Override `features`.")
        return read[-1]

    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.logits(batch.x, batch.head), batch.y)

    def backward(self, batch: Batch) -> None:
        self.run.backward(self.loss, batch)

    def after_step(self, batch: Batch) -> None:
        """After the optimiser's step. `.grad` still holds the gradients that it took, with no loss scale in them."""

    def end(self) -> None:
        """After a task, and before the tests. The network is in evaluation mode."""

    @classmethod
    def _refusal(cls, net: type, scenario: str, options: dict[str, Any]) -> str | None:
        """Why the method cannot train this kind of network, in this scenario or with these keywords."""
        if issubclass(net, Growing) and net.__module__ == "models" and cls.__module__ in ("common", "methods"):
            return f"{net.__name__} gains a part for each task. Give it the method Grow, or for a tree GrowTree."
        return None


# One step, from batch to update


def _step(method: Method, batch: Batch) -> None:
    method.backward(batch)  # which is `_backward` of `method.loss`, unless the method says otherwise
    watches = type(method).after_step is not Method.after_step
    update(method.run, partial(method.after_step, batch) if watches else None)


def _backward(run: Run, loss_of: Callable[[Batch], Tensor], batch: Batch) -> None:
    if size := batch.y.shape[0]:
        with run.hardware.autocast() if run.hardware.precision != "fp32" else nullcontext():
            loss = loss_of(batch)
        if size != batch.total:  # this process's share
            loss = loss * (size / batch.total)
        run.scaler.scale(loss).backward()
        run._loss = loss.detach()  # not its value, which would wait for the device
    run.hardware.sum_gradients(run.parameters)


def update(run: Run, after_step: Callable[[], None] | None = None) -> None:
    optimizer, scaler, clip = run.optimizer, run.scaler, run.training.clip
    used = [p for p in run.parameters if p.grad is not None]
    follows = after_step or run._schedule
    scale = scaler.get_scale() if follows else 0
    if clip or after_step:
        scaler.unscale_(optimizer)
    if clip:
        nn.utils.clip_grad_norm_(used, clip)
    if _is_bare_sgd(optimizer) and not scaler.is_enabled():
        _subtract(optimizer)
    else:
        with in_memory_order(optimizer, used):
            scaler.step(optimizer)
    scaler.update()
    while run._after_update:
        run._after_update.pop()()
    if follows and scaler.get_scale() >= scale:  # under fp16, an overflow skips the step and lowers the scale
        if after_step:
            after_step()
        if run._schedule:
            run._schedule.step()
    for parameter in used:
        parameter.grad = None  # not zero, or momentum and weight decay would move the heads that a batch leaves out


# The loop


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
    _seed_all(derive_seed(seed, "weights"))
    net = hardware.place(model(benchmark.shape, head_sizes(tasks)))
    return Run(net, tasks[: benchmark.tasks], benchmark, training, seed, hardware)


def train(
    method: Method,
    saved: dict[str, Any] | None = None,
    save: Callable[[dict[str, Any]], None] | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
    measures: Sequence["Measure"] = (),
) -> dict[str, list[Any]]:
    """Learn the tasks in turn, from the start or from a checkpoint given to `save`, and return the run's log."""
    run, stages = method.run, method.stages()
    if refusal := method._refusal(type(run.net), run.benchmark.scenario, vars(method)):
        raise InputError(refusal)
    if saved or save or measures:
        _graph(method)  # now, while all is as it will be at the start of a resumed run
    first_epoch, resumed = restore(method, saved) if saved else (0, None)
    for stage in range(len(run._results["accuracy"]), len(stages)):
        run.t, saved_at = stages[stage], time.monotonic()
        examples = _begin_task(method, stage, resumed)
        epochs = run.training.epochs if run.parameters else 0
        for epoch in range(first_epoch, epochs):
            run.epoch = epoch
            for done in _train_epoch(method, examples, stage, measures):
                progress((stage + done) / len(stages))
            if save and time.monotonic() - saved_at > SAVE_EVERY and epoch + 1 < epochs:
                _save(method, save, epochs_done=epoch + 1)
                saved_at = time.monotonic()
        first_epoch, resumed, run._examples = 0, None, None
        run.reseed("end")
        run.net.eval()
        method.end()
        _add_result(run, "accuracy", [evaluate(method, task) for task in run.tasks[: run.t + 1]])
        log_batch_norm(run)
        _measure(method, [measure for measure in measures if not measure.every], run.t + 1)
        if not epochs:  # no step has told of this task
            progress((stage + 1) / len(stages))
        if save and stage + 1 < len(stages):
            _save(method, save)
    return run.log


def _begin_task(method: Method, stage: int, resumed: dict[str, Any] | None) -> Examples:
    run = method.run
    if resumed and "optimizer" not in resumed:  # all else is back as it was
        _new_scaler(run, resumed)
        run._examples = run._examples or method.examples()
        return run._examples
    if not resumed:
        run.reseed("begin")
        run.net.eval()
        method.begin()
    own = run.optimizer is not run._tasks_optimizer  # the method has set one for good, as in `begin`
    make_optimizer(run, stage, resumed, (lambda *_: run.optimizer) if own else method.make_optimizer)
    examples = run._examples = method.examples()
    run._tasks_optimizer, run._schedule = None if own else run.optimizer, None
    if run.optimizer:
        stepped = [p for group in run.optimizer.param_groups for p in group["params"] if p.requires_grad]
        run.parameters = list(dict.fromkeys(run.parameters + stepped))
        steps = run.training.epochs * _steps(len(examples.labels), run.training.batch_size)
        run._schedule = method.make_schedule(run.optimizer, steps)
    return examples


def _new_scaler(run: Run, resumed: dict[str, Any] | None) -> None:
    run.scaler = run.hardware.scaler()
    run.scaler.scale(torch.zeros((), device=run.hardware.device))  # wakes the scaler in a process that gets no images
    if resumed and resumed["scaler"]:
        run.scaler.load_state_dict(resumed["scaler"])


def make_optimizer(
    run: Run, stage: int, resumed: dict[str, Any] | None, make: Callable[..., Any] | None = None
) -> None:
    """A new optimiser and loss scale for each task."""
    _new_scaler(run, resumed)
    run.parameters = [p for p in run.hardware.place(run.net).parameters() if p.requires_grad]
    if run.parameters:
        make = make or Method(run).make_optimizer
        run.optimizer = make(list(run.parameters), run.training.lr * run.training.lr_decay**stage)
        if resumed:
            run.optimizer.load_state_dict(resumed["optimizer"])


def _train_epoch(method: Method, examples: Examples, stage: int, measures: Sequence["Measure"]) -> Iterator[float]:
    """Yields, after each step, how much of the task is done."""
    run = method.run
    losses: list[tuple[Tensor, int]] = []
    images = 0
    epochs, steps = run.training.epochs, _steps(len(examples.labels), run.training.batch_size)
    before = run.t if stage or len(method.stages()) > 1 else 0  # joint training has all tasks in one stage
    run.reseed(run.epoch, run.hardware.rank)
    run.net.train()
    with run.hardware.tuned(changing_parts(run.net)):
        for step, batch in enumerate(method.batches(examples)):
            run.step, run._loss = step, None
            _step(method, batch)
            images += batch.total
            if run._loss is not None:
                losses.append((run._loss, batch.total))
            taken = run.epoch * steps + step + 1
            if due := [measure for measure in measures if measure.every and taken % measure.every == 0]:
                _measure(method, due, before + (run.t + 1 - before) * taken / (epochs * steps))
            yield min(1.0, taken / (epochs * steps))
    finish_epoch(run)
    _log_loss(run, losses, images, before + (run.t + 1 - before) * (run.epoch + 1) / epochs)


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


# Tests and measurements


@contextmanager
def _testing(method: Method) -> Iterator[None]:
    """Evaluation mode for the network and the method's own layers, and then each layer's mode as it was."""
    run = method.run
    nets = [run.net, *(held for held in vars(method).values() if isinstance(held, nn.Module))]
    modes = {module: module.training for net in nets for module in net.modules()}
    eager = torch.compiler.set_stance("force_eager") if run.hardware.compiler else nullcontext()
    try:
        with eager, _snapshots._same_draws(run.hardware.device):
            for net in nets:
                net.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        torch.clear_autocast_cache()  # or a step that is under way would take weights that were cast with no gradient


@torch.no_grad()
def evaluate(method: Method, task: Task) -> float:
    """Test accuracy in percent. It changes nothing, so a method may call it at any step.

    Processes that share the run share the images, and each image counts once.
    """
    run = method.run
    if task.offset > run.task.offset or (isinstance(run.net, Growing) and task.head >= len(run.net.nodes)):
        raise InputError(f"At task {run.t + 1} the network has no outputs for a later task yet. Test the tasks so far.")
    counts = torch.zeros(2, dtype=torch.long, device=run.hardware.device)
    with _testing(method):
        for batch in run.feed.in_order(run.feed.examples([task], test=True), shard=True):
            if len(batch.y):
                with run.hardware.autocast():
                    logits = method.logits(batch.x, batch.head)
                counts += torch.stack([(logits.argmax(1) == batch.y).sum(), (~logits.amax(1).isfinite()).sum()])
    correct, broken = run.hardware.sum(counts).tolist()
    if broken:
        raise Diverged(f"diverged in task {run.t + 1}: the outputs are not finite; try a lower --lr")
    return 100 * correct / len(task.test)


def _measure(method: Method, measures: Sequence["Measure"], position: float) -> None:
    for measure in measures:
        with _graph(method).undone(), _testing(method):
            value = measure.function(method)
        curve = method.run._curves.setdefault(measure.name, [])
        if value is not None:
            curve.append([round(position, 6), _number(value, measure.name)])


def _number(value: Any, name: str) -> float:
    try:
        return float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The measure {name!r} gave a {type(value).__name__}. Return one number, or None.") from None


def _add_result(run: Run, name: str, value: Any) -> None:
    run._results.setdefault(name, []).append(value)
    run.log[name] = copy.deepcopy(run._results[name])


def _log_loss(run: Run, losses: list[tuple[Tensor, int]], images: int, position: float) -> None:
    """The epoch's mean over images. A method that never calls `run.backward` has none."""
    values = torch.stack([loss.float().reshape(()) for loss, _ in losses]).tolist() if losses else []
    total = sum(value * size for value, (_, size) in zip(values, losses, strict=True))
    total, steps = run.hardware.sum(torch.tensor([float(total), len(losses)], device=run.hardware.device)).tolist()
    if steps:
        run._curves.setdefault("epoch_loss", []).append([round(position, 6), float(f"{total / images:.5g}")])


def log_batch_norm(run: Run) -> None:
    """Keep the first BN layer after each task, so that its figures need no run of their own."""
    layer = next((m for m in run.net.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)), None)
    if layer is not None and isinstance(run.net, Net) and layer.affine and layer.track_running_stats:
        names = {"mean": "running_mean", "variance": "running_var", "scale": "weight", "shift": "bias"}
        values = {name: [float(f"{v:.4g}") for v in getattr(layer, key).tolist()] for name, key in names.items()}
        _add_result(run, "batch_norm", values)


# Checkpoints


def _graph(method: Method) -> Any:
    """The objects that the method leads to. Our own `examples` is called again after a resume, and a user's is not."""
    run = method.run
    if run._graph is None or run._graph.root is not method:
        constant = [run.benchmark, run.hardware, *(split.images for t in run.tasks for split in (t.train, t.test))]
        left_out: dict[int, Sequence[str]] = {id(run): ["scaler", "_graph", "_unholdable"]}
        if type(method).examples.__module__ in ("common", "methods"):
            left_out = {id(run): [*left_out[id(run)], "_examples"], id(method): method._caches}
        run._graph = _snapshots._Graph(method, constant, left_out, run.hardware.device)
    return run._graph


def checkpoint(method: Method, epochs_done: int = 0) -> dict[str, Any]:
    """A resume needs only "objects". The weights, the state and the log also stand by name, for readers."""
    run = method.run
    return {
        "objects": _graph(method).capture(),
        "net": _snapshots._if_plain(run.net.state_dict()),
        "method": _snapshots._if_plain(method.state),
        "log": _snapshots._as_json(run.log | run._results),
        "epoch": epochs_done,
        "within": {"scaler": run.scaler.state_dict()} if epochs_done else None,
    }


def _save(method: Method, save: Callable[[dict[str, Any]], None], epochs_done: int = 0) -> None:
    try:
        save(checkpoint(method, epochs_done))
    except _snapshots._Unholdable as error:
        if not method.run._unholdable:
            method.run._unholdable = f"{type(method).__name__}: {error}"
            _say_once(
                f"{method.run._unholdable}. While that is so nothing is saved, and a stopped run starts over. "
                "Keep tensors, numbers, layers and optimisers in the method's attributes."
            )


def restore(method: Method, saved: dict[str, Any]) -> tuple[int, dict[str, Any] | None]:
    """Take what `checkpoint` kept out of `saved`, so that no second copy of the weights stays in memory."""
    run, weights, state, log = method.run, saved.pop("net"), saved.pop("method"), saved.pop("log")
    if "objects" in saved:
        del weights, state
        _graph(method).revive(saved.pop("objects"))
    else:  # format 1
        run.net.load_state_dict(weights)
        run.hardware.place(run.net)
        method.state, run.log = state, log
        run._results = {name: copy.deepcopy(log[name]) for name in ("accuracy", "batch_norm") if name in log}
    return saved.pop("epoch"), saved.pop("within")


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


class Measure(NamedTuple):
    """A number of your own, from `function(method)` after each task or `every` so many steps. None is no value.

    Whatever the function changes is undone. `reduce` turns a run's values into its column, and None gives no column.
    """

    name: str
    function: Callable[[Method], Any]
    every: int | None = None
    reduce: Callable[[list[float]], float] | None = fmean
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
    columns: Sequence[str | Column] = ()  # "features", or a name in `report.LABELS`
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
    benchmark = replace(more.pop("benchmark", SPLIT_CIFAR100), **_backbones._input_of(backbone))
    model = partial(_backbones._network, name=backbone, frozen=frozen)
    return Row(name, model, training, benchmark=benchmark, weights=backbone if pretrained else None, **more)


# One row from Python


@cache
def _load_weights(name: str, backbone: str | None) -> dict[str, Tensor] | None:
    return _backbones._load(backbone, name) if backbone else _weights.load(name)


def _weights_of(row: Row) -> dict[str, Tensor] | None:
    function, _, keywords = _unbind(row.model)
    return _load_weights(row.weights or "none", keywords["name"] if function is _backbones._network else None)


def _model_of(row: Row) -> Callable[..., nn.Module]:
    return partial(row.model, pretrained=_weights_of(row)) if row.weights else row.model


@dataclass
class Result:
    """A finished run. `accuracy[t][i]` is task i after learning task t, and `classes[i]` names task i's outputs."""

    net: Any = field(repr=False)
    accuracy: list[list[float]]
    classes: list[list[str]] = field(repr=False)
    curves: dict[str, list[list[float]]] = field(default_factory=dict, repr=False)  # the loss and each measure
    method: Any = field(default=None, repr=False)  # None for a network that was loaded without its data

    def test(self) -> list[float]:
        """The accuracy of `net` on each task, now."""
        if self.method is None:
            raise InputError("Testing needs the data. Give load_network a data_dir.")
        return [evaluate(self.method, task) for task in self.method.run.tasks]


def _start(row: Row, seed: int, data_dir: str | Path, hardware: Hardware) -> Method:
    sets = _reader(Path(data_dir).expanduser(), None, hardware.device)(row.benchmark)
    for remark in (remark for data in sets for remark in data.remarks if data.name.endswith("/")):
        _say_once(remark)

    def model(shape: tuple[int, int, int], heads: list[int]) -> nn.Module:
        net = _model_of(row)(shape, heads)
        with _checks._naming(row):
            _checks._check_network(net)
        return net

    run = make_run(model, row.benchmark, row.training, sets, seed, hardware)
    _checks._check_tasks(row, run.tasks, head_sizes(run.tasks))
    return row.method(run)


def learn(
    row: Row, seed: int = 0, data_dir: str | Path = "data", measures: Sequence[Measure] = (), threads: int | None = None
) -> Result:
    """Train a row as its script would, on the device that Accelerate picks. Nothing is stored."""
    _checks._check_row(row)
    method = _start(row, seed, data_dir, choose_hardware(Accelerator(), threads, data_parallel=False))
    with tqdm(desc=row.name, total=1000, bar_format="{l_bar}{bar}| {elapsed}<{remaining}", mininterval=1) as bar:
        train(method, progress=lambda done: bar.update(int(1000 * done) - bar.n), measures=measures)
        bar.update(1000 - bar.n)
    run = method.run
    return Result(run.net, run._results["accuracy"], [list(task.names) for task in run.tasks], run._curves, method)


def load_network(path: str | Path, row: Row, data_dir: str | Path | None = None) -> Result:
    """What --save-models wrote for `row`. With `data_dir`, the result can `test()` the network again."""
    row, about, state = _networks._read(Path(path), row)
    _checks._check_row(row)
    if data_dir is None:
        net, method = _model_of(row)(row.benchmark.shape, about["heads"]), None
    else:
        method = _start(row, about["seed"], data_dir, Hardware(Accelerator().device, about["precision"]))
        net, method.run.t = method.run.net, len(method.run.tasks) - 1
        if [list(task.names) for task in method.run.tasks] != about["classes"]:
            raise InputError(f"{path} was trained on other classes than {data_dir} gives. Name the same data.")
    _networks._fill(net, state, Path(path))
    net = method.run.hardware.place(net) if method else net
    return Result(net.eval(), about["accuracy"], about["classes"], method=method)
