"""What each method adds to the loop. `common.Method` is fine-tuning, and lists the hooks."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from batches import Batch, Examples
from common import Method, Run
from hardware import flat_gradient
from sources import rank_in_group


class Cumulative(Method):
    """One network that goes on training on all tasks so far, each image through its own head."""

    def examples(self) -> Examples:
        return self.run.feed.examples(self.run.tasks[: self.run.t + 1])


class Joint(Cumulative):
    """All tasks at once."""

    def stages(self) -> Sequence[int]:
        return [len(self.run.tasks) - 1]


def fisher(method: Method, images: int) -> dict[str, Tensor]:
    """The mean squared gradient of single images' losses on the current task. It runs in fp32, as fp16 underflows."""
    run = method.run
    chosen = run.task.train[torch.randperm(len(run.task.train), generator=run.feed.rng)[:images]]
    # A task's own head is never trained again, so it needs no anchor.
    own_heads = run.benchmark.scenario == "task"
    named = {
        n: p for n, p in run.net.named_parameters() if p.requires_grad and not (own_heads and n.startswith("heads."))
    }
    sums = {name: torch.zeros_like(parameter) for name, parameter in named.items()}
    for batch in run.feed.in_order(run.feed.examples([replace(run.task, train=chosen)]), shard=True):
        for x, y in zip(batch.x[:, None], batch.y[:, None], strict=True):
            loss = F.cross_entropy(method.logits(x, batch.head), y)
            gradients = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
            for total, gradient in zip(sums.values(), gradients, strict=True):
                total.addcmul_(gradient, gradient)
    return {name: total.copy_(run.hardware.sum(total.contiguous())) / len(chosen) for name, total in sums.items()}


@dataclass
class EWC(Method):
    """Elastic weight consolidation: `strength` / 2 · Σ over past tasks of F · (θ − θ*)².

    That sum has the gradient of one term with ΣF and the anchor ΣFθ* / ΣF, so its cost does not grow.
    """

    strength: float
    images: int = 1000

    def penalty(self) -> Tensor | float:
        named = dict(self.run.net.named_parameters())
        terms = [(weight * (named[name] - anchor).square()).sum() for name, (weight, anchor) in self.state.items()]
        return self.strength / 2 * sum(terms)

    def loss(self, batch: Batch) -> Tensor:
        return super().loss(batch) + self.penalty()

    def end(self) -> None:
        if self.run.t + 1 < len(self.run.tasks):
            for name, new in fisher(self, self.images).items():
                now = self.run.net.get_parameter(name).detach()
                weight, anchor = self.state.get(name, (0, now))
                self.state[name] = (weight + new, anchor.lerp(now, (new / (weight + new)).nan_to_num(0)))


def spread(groups: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """`count` random positions, as evenly over the values of `groups` as their sizes allow."""
    order = torch.randperm(len(groups), generator=rng)
    return order[rank_in_group(groups.cpu()[order]).argsort(stable=True)[:count]]


@dataclass
class Memory(Method):
    """Keeps at most `budget` images in all and `per_task` of one task, balanced over the classes seen."""

    budget: int | None = None
    per_task: int | None = None

    def end(self) -> None:
        run, feed = self.run, self.run.feed
        count = min(limit for limit in (self.budget, self.per_task, len(run.task.train)) if limit)
        new = feed.examples([replace(run.task, train=run.task.train[spread(run.task.train.labels, count, feed.rng)])])
        groups = torch.arange(count, device=run.hardware.device).split(256)
        stored = {
            "images": torch.cat([feed.fit(pixels) for pixels in feed.pixels(new, groups)]).to(run.hardware.device),
            "labels": new.labels,
            "heads": torch.full_like(new.labels, run.task.head),
            "tasks": torch.full_like(new.labels, run.t),
            "flips": new.flips.to(run.hardware.device),
        }
        stored = {key: torch.cat([self.state[key], value]) if self.state else value for key, value in stored.items()}
        classes = stored["labels"] * len(run.tasks) + stored["tasks"]
        kept = spread(classes, self.budget or len(classes), feed.rng)
        self.state = {key: value[kept] for key, value in stored.items()}

    def recall(self, chosen: Tensor) -> Batch:
        """A batch of the stored images at these positions."""
        hardware, feed = self.run.hardware, self.run.feed
        mirrored = hardware.shard(torch.rand(len(chosen), generator=feed.rng) < 0.5).to(hardware.device)
        part = {key: value[hardware.shard(chosen)] for key, value in self.state.items()}
        return Batch(feed.prepare(part["images"], mirrored & part["flips"]), part["labels"], part["heads"], len(chosen))


class Replay(Memory):
    """Experience replay: each batch is joined by as many stored images, and the loss is the mean over both."""

    def batches(self, examples: Examples) -> Iterator[Batch]:
        for new in super().batches(examples):
            if not self.state:
                yield new
                continue
            order = torch.randperm(len(self.state["labels"]), generator=self.run.feed.rng)
            old = self.recall(order[: self.run.training.batch_size])
            heads = torch.cat([torch.full_like(new.y, self.run.task.head), torch.as_tensor(old.head)])
            yield Batch(torch.cat([new.x, old.x]), torch.cat([new.y, old.y]), heads, new.total + old.total)


def project(gradient: Tensor, reference: Tensor) -> Tensor | None:
    """`gradient` without its part against `reference`, or None if they agree.

    A common loss scale carries through. An overflow gives NaN, so that the scaler skips the step and lowers the scale.
    """
    direction = reference / reference.abs().max().clamp_min(1e-30)
    agreement = gradient @ direction
    return None if agreement >= 0 else gradient - agreement / (direction @ direction) * direction


@dataclass
class AGEM(Memory):
    """Averaged GEM. The reference batch has `reference_size` images, or the batch size, evenly from the past tasks."""

    reference_size: int | None = None

    def backward(self, batch: Batch) -> None:
        run = self.run
        if not self.state:
            return super().backward(batch)
        chosen = spread(self.state["tasks"], self.reference_size or run.training.batch_size, run.feed.rng)
        super().backward(self.recall(chosen))
        reference, referred = flat_gradient(run.parameters), [p.grad is not None for p in run.parameters]
        run.net.zero_grad()
        super().backward(batch)
        if (projected := project(flat_gradient(run.parameters), reference)) is not None:
            parts = projected.split([p.numel() for p in run.parameters])
            for parameter, part, used in zip(run.parameters, parts, referred, strict=True):
                if used or parameter.grad is not None:
                    parameter.grad = torch.empty_like(parameter).copy_(part.view_as(parameter))


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The mean over images of KL(teacher ‖ student), both softened by `temperature`."""
    student, teacher = ((logits.float() / temperature).log_softmax(1) for logits in (student, teacher))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


@dataclass
class LwF(Method):
    """Learning without forgetting: on the new images, every old head must answer as it did before this task."""

    strength: float = 1.0
    temperature: float = 1.0
    teacher: nn.Module | None = field(default=None, init=False)

    def end(self) -> None:
        self.state = {name: value.clone() for name, value in self.run.net.state_dict().items()}

    def examples(self) -> Examples:
        if self.state:  # here and not in `begin`, which a run resumed within a task does not repeat
            self.teacher = copy.deepcopy(self.run.net).eval().requires_grad_(False)
            self.teacher.load_state_dict(self.state, assign=True)
        return super().examples()

    def loss(self, batch: Batch) -> Tensor:
        if self.teacher is None:
            return super().loss(batch)
        run, task = self.run, self.run.task
        features, before = run.net.body(batch.x), self.teacher.get_submodule("body")(batch.x)
        loss = F.cross_entropy(run.net.heads[task.head](features)[:, : task.offset + task.classes], batch.y)
        for head, known in {old.head: old.offset + old.classes for old in run.tasks[: run.t]}.items():
            student, teacher = run.net.heads[head](features), self.teacher.get_submodule(f"heads.{head}")(before)
            loss = loss + self.strength * distillation(student[:, :known], teacher[:, :known], self.temperature)
        return loss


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
    return (entropy / math.log(logits.shape[1])).nan_to_num(1.0)  # a head of one class tells nothing


def choose_parent(ratios: Sequence[float], depths: Sequence[int], threshold: float, max_depth: int) -> int:
    """The surest node that is below the threshold and has room for a child, or -1 for the backbone."""
    open_nodes = [node for node, ratio in enumerate(ratios) if ratio < threshold and depths[node] < max_depth]
    return min(open_nodes, key=lambda node: ratios[node], default=-1)


@dataclass
class GrowTree(FitDiscriminant):
    """Attach a node by "entropy", in "sequence" or in "parallel", and train that node alone.

    With `cache`, whatever is frozen runs once for each image and flip, not once an epoch. Streamed images and a
    backbone that is still learning are never cached.
    """

    attach: str = "entropy"
    threshold: float = 0.7
    max_depth: int = 10
    cache: bool = True
    kept: list[tuple[Tensor, Tensor]] = field(default_factory=list, init=False)  # the backbone's output for this task
    inputs: Tensor | None = field(default=None, init=False)  # the new node's input, by flip and image

    def cacheable(self) -> bool:
        frozen = self.run.net.pretrained or bool(self.run.log["accuracy"]) or self.run.task.head > 0
        return self.cache and frozen and isinstance(self.run.task.train.images, Tensor)

    def maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self.cacheable() and not self.kept:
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
        if self.cacheable():
            run.net.eval()
            flips = [self.maps(), backbone_maps(run, examples, mirror=True)][: 1 + run.task.flip]
            for flip, batches in enumerate(flips):
                done = 0
                for maps, _ in batches:
                    with run.hardware.autocast():
                        maps = run.net.descend(maps, len(run.net.nodes) - 1).permute(0, 2, 3, 1)
                    if self.inputs is None:
                        self.inputs = maps.new_empty(len(flips), len(examples.labels), *maps.shape[1:])
                    self.inputs[flip, done : done + len(maps)] = maps
                    done += len(maps)
        return examples

    def batches(self, examples: Examples) -> Iterator[Batch]:
        if self.inputs is None:
            yield from super().batches(examples)
            return
        groups, mirrored = self.run.feed.shuffle(examples, self.run.training.batch_size)
        for group in groups:
            index = self.run.hardware.shard(group)
            x = self.inputs[0 if mirrored is None else mirrored[index].long(), index].permute(0, 3, 1, 2)
            yield Batch(x, examples.labels[index], examples.heads, len(group))

    def loss(self, batch: Batch) -> Tensor:
        tree = self.run.net
        logits = tree(batch.x, len(tree.nodes) - 1) if self.inputs is None else tree.nodes[-1](batch.x)
        return F.cross_entropy(logits, batch.y - self.run.task.offset)

    def end(self) -> None:
        super().end()
        self.kept, self.inputs = [], None


class GrowAnnealed(GrowTree):
    """The rate falls along a cosine to zero within each task, so that a node is frozen at rest and not in mid-step."""

    def batches(self, examples: Examples) -> Iterator[Batch]:
        run, settings = self.run, self.run.training
        group, steps = run.optimizer.param_groups[0], math.ceil(len(examples.labels) / settings.batch_size)
        peak = group.setdefault("initial_lr", group["lr"])
        for step, batch in enumerate(super().batches(examples)):
            group["lr"] = peak * (1 + math.cos(math.pi * (run.epoch + step / steps) / settings.epochs)) / 2
            yield batch
