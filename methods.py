"""What each method adds to the loop. `common.Method` is fine-tuning, and lists the hooks."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import Method, Run
from continual_tables.data.sources import Split, rank_in_group
from continual_tables.device import company
from continual_tables.device.batches import Batch, Choice, Examples, Origin, count_steps, with_rows
from continual_tables.device.graphs import Repeater
from continual_tables.device.hardware import flat_gradient, set_gradient
from continual_tables.messages import InputError
from continual_tables.storage.snapshots import testing
from models import BATCH_NORMS, Net

__all__ = [
    "AGEM", "EWC", "Buffer", "Cumulative", "FitDiscriminant", "Grow", "GrowAnnealed", "GrowTree", "Joint", "LwF",
    "Replay", "features_of", "join",
]  # fmt: skip

# ---- Upper bounds ----


class Cumulative(Method):
    """One network that goes on training on all tasks so far, each image through its own head."""

    def examples(self) -> Examples:
        return self.run.feed.examples(self.run.tasks[: self.run.t + 1])


class Joint(Cumulative):
    """All tasks at once."""

    def stages(self) -> Sequence[int]:
        return [len(self.run.tasks) - 1]


# ---- Penalties ----


def _shared_parameters(method: Method) -> dict[str, nn.Parameter]:
    """Those that this task and the next both train. A task's own head is never trained again, so it needs no anchor."""
    run = method.run
    named = {name: p for name, p in run.net.named_parameters() if p.requires_grad}
    x = torch.zeros(2, *run.feed.shape, device=run.hardware.device)
    for task in (run.task, run.tasks[(run.t + 1) % len(run.tasks)]):
        with testing(method):
            total = method.logits(x, task.head).sum()
        if not (named and total.requires_grad):
            return {}
        gradients = torch.autograd.grad(total, list(named.values()), allow_unused=True)
        named = {name: p for (name, p), gradient in zip(named.items(), gradients, strict=True) if gradient is not None}
    return named


def fisher(method: Method, images: int) -> dict[str, Tensor]:
    """The mean squared gradient of single images' losses on the current task. It runs in fp32, as fp16 underflows."""
    run = method.run
    chosen = run.task.train[torch.randperm(len(run.task.train), generator=run.feed.rng)[:images]]
    named = _shared_parameters(method)
    if not named:
        return {}
    sums = {name: torch.zeros_like(parameter) for name, parameter in named.items()}

    def add(image: Choice) -> None:
        x = image["x"][None].contiguous(memory_format=run.feed.layout)
        loss = F.cross_entropy(method.logits(x, run.task.head), image["y"][None])
        gradients = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
        torch._foreach_addcmul_(list(sums.values()), gradients, gradients)

    repeater = Repeater(method, add)
    for batch in run.feed.in_order(run.feed.examples([replace(run.task, train=chosen)]), shard=True):
        repeater.take_all({"x": batch.x, "y": batch.y})
    return {name: total.copy_(run.hardware.sum(total.contiguous())) / len(chosen) for name, total in sums.items()}


@dataclass
class EWC(Method):
    """Elastic weight consolidation: `strength` / 2 · Σ over past tasks of F · (θ − θ*)².

    That sum has the gradient of one term with ΣF and the anchor ΣFθ* / ΣF, so its cost does not grow.
    """

    strength: float
    images: int = 1000

    def penalty(self) -> Tensor | float:
        anchored = [(p, *self.state[name]) for name, p in self.run.net.named_parameters() if name in self.state]
        terms = [(weight * (p - anchor).square()).sum() for p, weight, anchor in anchored]
        return self.strength / 2 * sum(terms)

    def loss(self, batch: Batch) -> Tensor:
        return super().loss(batch) + self.penalty()

    def end(self) -> None:
        super().end()
        if self.run.t + 1 < len(self.run.tasks):
            for name, new in fisher(self, self.images).items():
                now = self.run.net.get_parameter(name).detach()
                weight, anchor = self.state.get(name, (0, now))
                self.state[name] = (weight + new, anchor.lerp(now, (new / (weight + new)).nan_to_num(0)))


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The mean over images of KL(teacher ‖ student), both softened by `temperature`."""
    student, teacher = ((logits.float() / temperature).log_softmax(1) for logits in (student, teacher))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def _shares_body(net: nn.Module) -> bool:
    """Whether one pass through `net.body` serves every head."""
    return type(net).forward is Net.forward and not (net._forward_hooks or net._forward_pre_hooks)


def _look_up(by_flip: Tensor, choice: Choice) -> Tensor:
    """A batch's rows in a cache that holds the plain images and then, if the task has them, the mirrored ones."""
    return by_flip[choice["mirrored"].long() if "mirrored" in choice else 0, choice["index"]]


@dataclass
class LwF(Method):
    """Learning without forgetting: on the new images, every old head must answer as it did before this task.

    Where a task's images come back unchanged, the teacher sees each image and flip once, not once an epoch.
    """

    strength: float = 1.0
    temperature: float = 1.0
    teacher: Any = field(default=None, init=False)
    _answers: Tensor | None = field(default=None, init=False)  # the teacher's, by flip and image
    left_out_of_checkpoints = ("_answers",)

    def end(self) -> None:
        super().end()
        self.teacher, self._answers = copy.deepcopy(self.run.net).eval().requires_grad_(False), None

    def _known(self) -> dict[int, int]:
        """Each old head, and how many of its outputs have been taught."""
        return {old.head: old.offset + old.classes for old in self.run.tasks[: self.run.t]}

    def _ask(self, x: Tensor) -> Tensor:
        """The teacher's logits for all that is known, head after head."""
        teacher, known = self.teacher, self._known()
        features = teacher.body(x) if _shares_body(teacher) else None
        logits = [teacher(x, head) if features is None else teacher.heads[head](features) for head in known]
        return torch.cat([each[:, :classes] for each, classes in zip(logits, known.values(), strict=True)], 1)

    def examples(self) -> Examples:
        run, examples = self.run, super().examples()
        if self.teacher is None or type(self) is not LwF:  # A subclass may change the teacher or the batches.
            return examples
        by_batch = any(isinstance(m, BATCH_NORMS) and m.running_mean is None for m in self.teacher.modules())
        if _unchanging(run, examples) and not by_batch and run.training.epochs > 2 * run.hardware.processes:
            passes = [run.feed.in_order(examples, mirror=mirror) for mirror in _flips(run)]
            with run.hardware.autocast():
                self._answers = torch.stack([torch.cat([self._ask(batch.x) for batch in each]) for each in passes])
        return examples

    def loss(self, batch: Batch) -> Tensor:
        if self.teacher is None:
            return super().loss(batch)
        net, known = self.run.net, self._known()
        if _shares_body(net):
            features: list[Tensor] = []
            with net.body.register_forward_hook(lambda _, inputs, output: features.append(output)):
                loss = super().loss(batch)
            logits = [net.heads[head](features[0]) for head in known]
        else:  # A pass for each head, on copies of BN's statistics, so that they see the batch once.
            loss, logits = super().loss(batch), []
            for head in known:
                buffers = {name: buffer.clone() for name, buffer in net.named_buffers()}
                logits.append(torch.func.functional_call(net, buffers, (batch.x, head)))
        if self._answers is not None and batch.origin and batch.origin.x is batch.x:
            before = _look_up(self._answers, batch.origin.choice)
        else:
            before = self._ask(batch.x)
        for now, then in zip(logits, before.split(list(known.values()), 1), strict=True):
            loss = loss + self.strength * distillation(now[:, : then.shape[1]], then, self.temperature)
        return loss


def _flips(run: Run) -> list[bool]:
    return [False, True] if run.task.flip else [False]


def _unchanging(run: Run, examples: Examples) -> bool:
    """Whether every epoch shows the same images, mirrored or not, so that what is frozen need see them only once."""
    return isinstance(examples.images, Tensor) and not (run.benchmark.crop_padding or run.benchmark.augment)


# ---- Memories ----


def spread(groups: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """`count` random positions, as evenly over the values of `groups` as their sizes allow."""
    order = torch.randperm(len(groups), generator=rng)
    return order[rank_in_group(groups.cpu()[order]).argsort(stable=True)[:count]]


@dataclass
class Buffer:
    """`buffer["labels"]` is a field, with a row for each image. So are "images", "heads", "tasks" and your own.

    With a `capacity` it is a reservoir: a uniform sample of all that was added, kept in place on the device.
    """

    run: Run
    fields: dict[str, Any] = field(default_factory=dict)
    capacity: int | None = None
    seen: Any = field(default=None, init=False)  # how many images a reservoir has been given, on the device

    def __len__(self) -> int:
        if self.capacity and self.fields:
            return min(int(self.seen), self.capacity)
        return len(self.fields.get("labels", ()))

    def __bool__(self) -> bool:
        """Unlike its length, this never waits for the device."""
        return len(self.fields.get("labels", ())) > 0

    def __getitem__(self, name: str) -> Tensor:
        return self.fields[name][: len(self)]

    def _names(self) -> list[str]:
        """`fields` may be a method's whole state."""
        rows = (len(self.fields.get("labels", ())),)
        return [name for name, value in self.fields.items() if isinstance(value, Tensor) and value.shape[:1] == rows]

    def add(self, images: Batch | Split, **own: Tensor) -> None:
        """Store a batch, or a part of `run.task.train`, as it was before any augmentation."""
        run, feed = self.run, self.run.feed
        if isinstance(images, Split):
            examples = feed.examples([replace(run.task, train=images)])
            pixels, labels, head = feed.stored(examples), examples.labels, examples.heads
            positions = torch.arange(len(images))
        elif run.hardware.processes > 1:
            raise InputError("No process sees the whole of a batch, so none can store it. Leave out --data-parallel.")
        elif images.origin is None or (images.x is not images.origin.x and images.y is not images.origin.y):
            raise InputError("A batch whose x and y were both replaced has lost its images. Add it as it was given.")
        else:
            examples, positions = images.origin.examples, images.origin.choice["index"]
            pixels, labels, head = feed.resized(feed.pixels(examples, images.origin.choice)), images.y, images.head
        new = {"images": pixels, "labels": labels, "heads": torch.zeros_like(labels) + head}
        new["tasks"] = torch.full_like(labels, run.t)
        new["flips"] = torch.full_like(labels, run.task.flip, dtype=torch.bool)
        if run.benchmark.crop:  # Each replay crops the whole image anew, so the buffer notes where that is.
            files = self.fields.setdefault("files", [])
            if not files or files[-1] is not examples.images:
                files.append(examples.images)
            new["sources"] = torch.stack([torch.full_like(positions, len(files) - 1), positions], 1)
        new = {name: value.detach().to(run.hardware.device) for name, value in (new | own).items()}
        if self.capacity:
            for part in zip(*(values.split(1024) for values in new.values()), strict=True):
                self._offer(dict(zip(new, part, strict=True)), self.capacity)
        else:
            self.fields.update({name: torch.cat([self[name], v]) for name, v in new.items()} if self else new)

    def _offer(self, new: dict[str, Tensor], capacity: int) -> None:
        """Image n of the stream replaces a random one with the chance capacity / n. The rest go to a spare row."""
        if not self:
            self.fields |= {name: values.new_zeros(capacity + 1, *values.shape[1:]) for name, values in new.items()}
            self.seen = new["labels"].new_zeros(())
        numbers = self.seen + torch.arange(len(new["labels"]), device=self.seen.device)
        rows = numbers.where(numbers < capacity, torch.randint_like(numbers, 2**62) % (numbers + 1)).clamp_max(capacity)
        rows = rows.masked_fill((rows[:, None] == rows).triu(1).any(1), capacity)  # A later image wins a shared row.
        for name, values in new.items():
            self.fields[name].index_copy_(0, rows, values.to(self.fields[name].dtype))
        self.seen += len(rows)

    def keep(self, positions: Tensor) -> None:
        """Drop every other image."""
        if self.capacity:
            raise InputError("A buffer with a capacity chooses what it keeps. Leave out either that or `keep`.")
        self.fields.update({name: self[name][positions] for name in self._names()})

    def sample(self, count: int) -> tuple[Batch, dict[str, Tensor]]:
        """At most `count` random images as a training batch, and their fields. A reservoir draws with replacement."""
        if self.capacity:
            numbers = torch.randint(2**62, (2, count), device=self.seen.device)
            drawn = torch.stack([numbers[0] % self.seen.clamp_max(self.capacity), numbers[1] % 2])
        else:
            [drawn] = self.draw(1, count).to(self.run.hardware.device)
        positions = self.run.hardware.shard(drawn[0])
        return self.recall(drawn), {name: self.fields[name][positions] for name in self._names()}

    def draw(self, steps: int, count: int, groups: Tensor | None = None) -> Tensor:
        """For each step, `count` positions and which of them to mirror. With `groups`, they are spread over those."""
        rng, images, drawn = self.run.feed.rng, len(self), []
        with company.away() if steps > 1 else nullcontext():  # An epoch's draws take a while, and use only `rng`.
            for _ in range(steps):
                chosen = torch.randperm(images, generator=rng)[:count] if groups is None else spread(groups, count, rng)
                drawn.append(torch.stack([chosen, torch.rand(len(chosen), generator=rng) < 0.5]))
        return torch.stack(drawn)

    def recall(self, drawn: Tensor) -> Batch:
        """This process's part of the training batch for one step of `draw`."""
        positions, mirrored = map(self.run.hardware.shard, drawn)
        pixels = self.fields["images"].index_select(0, positions)
        if "sources" in self.fields:
            for row, (file, position) in enumerate(self.fields["sources"][positions].tolist()):
                cropped = self.fields["files"][file].one(position, int(torch.randint(2**31, ())))
                pixels[row] = self.run.feed.resized(cropped)[0]
        x = self.run.feed.prepare(pixels, mirrored.bool() & self.fields["flips"][positions], training=True)
        head = self.fields["heads"][positions] if self.run.benchmark.scenario == "task" else 0
        return Batch(x, self.fields["labels"][positions], head, drawn.shape[1])


@torch.no_grad()
def features_of(method: Method, images: Split | Buffer) -> tuple[Tensor, Tensor]:
    """The features and the labels of a task's split, of a part of one, or of a buffer, in evaluation mode."""
    run, task = method.run, method.run.task
    if isinstance(images, Buffer):
        examples = Examples(images["images"], images["labels"], task.head, images["flips"])
    else:  # A part counts as one of the current task.
        task = next((each for each in run.tasks if images is each.train or images is each.test), task)
        examples = run.feed.examples([replace(task, train=images)])
    with testing(method), run.hardware.autocast():
        features = [method.features(batch.x, task.head).float() for batch in run.feed.in_order(examples)]
    return torch.cat(features), examples.labels


@dataclass
class Memory(Method):
    """Keeps at most `budget` images in all and `per_task` of one task, balanced over the classes seen."""

    budget: int | None = None
    per_task: int | None = None

    @property
    def _buffer(self) -> Buffer:
        return Buffer(self.run, self.state)

    def end(self) -> None:
        super().end()
        run, buffer = self.run, self._buffer
        count = min(limit for limit in (self.budget, self.per_task, len(run.task.train)) if limit)
        buffer.add(run.task.train[spread(run.task.train.labels, count, run.feed.rng)])
        classes = buffer["labels"] * len(run.tasks) + buffer["tasks"]
        buffer.keep(spread(classes, self.budget or len(classes), run.feed.rng))


def join(new: Batch, old: Batch) -> Batch:
    """One batch of both."""
    head = new.head
    if isinstance(new.head, Tensor) or isinstance(old.head, Tensor) or new.head != old.head:
        head = torch.cat([torch.zeros_like(batch.y) + batch.head for batch in (new, old)])
    return Batch(torch.cat([new.x, old.x]), torch.cat([new.y, old.y]), head, new.total + old.total, new.origin)


class Replay(Memory):
    """Experience replay: each batch is joined by as many stored images, and the loss is the mean over both."""

    def draw_epoch(self, examples: Examples) -> list[Choice]:
        blocks, size = super().draw_epoch(examples), self.run.training.batch_size
        if not len(self._buffer):
            return blocks
        return with_rows(blocks, "replayed", self._buffer.draw(count_steps(len(examples.labels), size), size))

    def make_batch(self, examples: Examples, choice: Choice) -> Batch:
        batch = super().make_batch(examples, choice)
        return join(batch, self._buffer.recall(choice["replayed"])) if "replayed" in choice else batch


def project(gradient: Tensor, reference: Tensor) -> Tensor:
    """`gradient` without its part against `reference`, if it has one.

    A common loss scale carries through. An overflow gives NaN, so that the scaler skips the step and lowers the scale.
    """
    direction = reference / reference.abs().max().clamp_min(1e-30)
    return gradient - (gradient @ direction).clamp_max(0) / (direction @ direction).clamp_min(1e-30) * direction


@dataclass
class AGEM(Memory):
    """Averaged GEM. The reference batch has `reference_size` images, or the batch size, evenly from the past tasks."""

    reference_size: int | None = None

    def _references(self, steps: int) -> Tensor:
        return self._buffer.draw(steps, self.reference_size or self.run.training.batch_size, self.state["tasks"].cpu())

    def draw_epoch(self, examples: Examples) -> list[Choice]:
        blocks, steps = super().draw_epoch(examples), count_steps(len(examples.labels), self.run.training.batch_size)
        return with_rows(blocks, "reference", self._references(steps)) if len(self._buffer) else blocks

    def backward(self, batch: Batch) -> Tensor | None:
        run = self.run
        if not len(self._buffer):
            return super().backward(batch)
        drawn = batch.origin.choice.get("reference") if batch.origin else None
        if drawn is None:  # A subclass has made this batch.
            drawn = self._references(1)[0].to(run.hardware.device)
        super().backward(self._buffer.recall(drawn))
        reference, referred = flat_gradient(run.parameters), [p.grad is not None for p in run.parameters]
        for parameter in run.parameters:
            parameter.grad = None
        loss = super().backward(batch)
        gradient = flat_gradient(run.parameters)
        projected = project(gradient, reference)
        # If the two agree, the old heads get a gradient of zero. Only of a `Net` does the step then leave them alone.
        if isinstance(run.net, Net) or not torch.equal(projected, gradient):
            used = [before or p.grad is not None for p, before in zip(run.parameters, referred, strict=True)]
            set_gradient(run.parameters, projected, used)
        return loss


# ---- Networks that grow ----


class Grow(Method):
    """For a network that gains a part for each task: PNN's columns, or a separate network a task."""

    def begin(self) -> None:
        self.run.net.grow(self.run.task.classes)


@torch.no_grad()
def backbone_maps(run: Run, examples: Examples, mirror: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
    """The backbone's output and the labels, counted from the task's first class."""
    for batch in run.feed.in_order(examples, mirror=mirror):
        with run.hardware.autocast():
            maps = run.net.backbone(batch.x)
        yield maps, batch.y - run.task.offset


class FitDiscriminant(Grow):
    """One pass over each task for class means and the shared covariance, and no gradient step."""

    def maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        return backbone_maps(self.run, self.run.feed.examples([self.run.task]))

    def end(self) -> None:
        self.run.net.lda.fit(self.maps(), self.run.task.classes)

    def logits(self, x: Tensor, head: int | Tensor) -> Tensor:
        return self.run.net(x, head) if self.run.benchmark.scenario == "task" else self.run.net.logits_without_task(x)


def entropy_ratio(logits: Tensor) -> Tensor:
    """Each image's softmax entropy, as a share of the largest that its head can have."""
    entropy = torch.special.entr(logits.float().softmax(1)).sum(1)
    return (entropy / math.log(logits.shape[1])).nan_to_num(1.0)  # A head of one class tells nothing.


def choose_parent(ratios: Sequence[float], depths: Sequence[int], threshold: float, max_depth: int) -> int:
    """The surest node that is below the threshold and has room for a child, or -1 for the backbone."""
    open_nodes = [node for node, ratio in enumerate(ratios) if ratio < threshold and depths[node] < max_depth]
    return min(open_nodes, key=lambda node: ratios[node], default=-1)


@dataclass
class GrowTree(FitDiscriminant):
    """Attach a node by "entropy", in "sequence" or in "parallel", and train that node alone.

    With `cache`, whatever is frozen runs once for each image and flip, not once an epoch. Streamed or cropped
    images, and a backbone that is still learning, are never cached.
    """

    attach: str = "entropy"
    threshold: float = 0.7
    max_depth: int = 10
    cache: bool = True
    kept: list[tuple[Tensor, Tensor]] = field(default_factory=list, init=False)  # the backbone's output for this task
    inputs: Tensor | None = field(default=None, init=False)  # the new node's input, by flip and image
    left_out_of_checkpoints = ("kept", "inputs")

    def _cacheable(self, examples: Examples) -> bool:
        frozen = self.run.net.pretrained or self.run.t > 0 or self.run.task.head > 0
        return self.cache and frozen and _unchanging(self.run, examples)

    def maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        if not self.kept and self._cacheable(self.run.feed.examples([self.run.task])):
            self.kept = list(super().maps())
        return iter(self.kept) if self.kept else super().maps()

    @torch.no_grad()
    def entropy_ratios(self) -> list[float]:
        run = self.run
        sums = torch.zeros(len(run.net.nodes), device=run.hardware.device)
        for maps, _ in self.maps():
            with run.hardware.autocast():
                heads = list(run.net.every_head(maps))
            sums += torch.stack([entropy_ratio(logits).sum() for logits in heads])
        return run.hardware.agree(sums / len(run.task.train)).tolist()

    def begin(self) -> None:
        tree = self.run.net
        ratios = self.entropy_ratios() if self.attach == "entropy" and tree.nodes else []
        depths = [len(tree.path(node)) for node in range(len(tree.nodes))]
        by_entropy = choose_parent(ratios, depths, self.threshold, self.max_depth)
        parent = {"entropy": by_entropy, "sequence": len(tree.nodes) - 1, "parallel": -1}[self.attach]
        tree.grow(self.run.task.classes, parent)
        self.run.log.setdefault("tree", []).append({"parent": parent, "entropy_ratios": ratios})

    @torch.no_grad()
    def examples(self) -> Examples:
        run, examples = self.run, super().examples()
        if not self._cacheable(examples):
            return examples
        run.net.eval()
        for mirror in _flips(run):
            done, batches = 0, backbone_maps(run, examples, mirror) if mirror else self.maps()
            for maps, _ in batches:
                with run.hardware.autocast():
                    maps = run.net.descend(maps, len(run.net.nodes) - 1).permute(0, 2, 3, 1)
                if self.inputs is None:
                    self.inputs = maps.new_empty(len(_flips(run)), len(examples.labels), *maps.shape[1:])
                self.inputs[int(mirror), done : done + len(maps)] = maps
                done += len(maps)
        return examples

    def make_batch(self, examples: Examples, choice: Choice) -> Batch:
        if self.inputs is None:
            return super().make_batch(examples, choice)
        own = self.run.feed.own_part(choice)
        x = _look_up(self.inputs, own).permute(0, 3, 1, 2).contiguous(memory_format=self.run.feed.layout)
        y = examples.labels[own["index"]]
        return Batch(x, y, examples.heads, len(choice["index"]), Origin(examples, own, x, y))

    def loss(self, batch: Batch) -> Tensor:
        tree = self.run.net
        logits = tree(batch.x, len(tree.nodes) - 1) if self.inputs is None else tree.nodes[-1](batch.x)
        return F.cross_entropy(logits, batch.y - self.run.task.offset)

    @torch.no_grad()
    def refresh_batch_norm(self) -> None:
        """After few steps, BN's running statistics are still mostly those that the node started with."""
        run = self.run
        layers = [m for m in run.net.modules() if isinstance(m, BATCH_NORMS) and m.affine and m.weight.requires_grad]
        if not layers:
            return
        examples, momenta = run.feed.examples([run.task]), [layer.momentum for layer in layers]
        for layer in layers:
            layer.train().reset_running_stats()
            layer.momentum = None  # This gives the plain mean over batches.
        size = math.ceil(len(run.task.train) / math.ceil(len(run.task.train) / 256))  # so that all are about as large
        for choice in run.feed.load(examples, run.feed.draw(examples, size)):
            if len((batch := GrowTree.make_batch(self, examples, choice)).y):
                with run.hardware.autocast():
                    GrowTree.loss(self, batch)
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.eval().momentum = momentum
            for statistic in layer.buffers():
                run.hardware.agree(statistic)

    def end(self) -> None:
        self.refresh_batch_norm()
        super().end()
        self.kept, self.inputs = [], None


class GrowAnnealed(GrowTree):
    """The learning rate falls along a cosine to zero within each task, so that a node is frozen at rest."""

    def draw_epoch(self, examples: Examples) -> list[Choice]:
        """The learning rate is a tensor, which each step sets from its row of choices."""
        run, settings, images = self.run, self.run.training, len(examples.labels)
        group = run.optimizer.param_groups[0]
        peak = group.setdefault("initial_lr", group["lr"])
        group["lr"] = torch.as_tensor(group["lr"], device=run.hardware.device)
        within = torch.arange(count_steps(images, settings.batch_size)) / math.ceil(images / settings.batch_size)
        rates = peak * (1 + torch.cos(math.pi * (run.epoch + within.double()) / settings.epochs)) / 2
        return with_rows(super().draw_epoch(examples), "lr", rates.float())

    def make_batch(self, examples: Examples, choice: Choice) -> Batch:
        self.run.optimizer.param_groups[0]["lr"].copy_(choice["lr"])
        return super().make_batch(examples, choice)
