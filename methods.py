"""What each method adds to the loop. `common.Method` is fine-tuning, and lists the hooks."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from batches import Batch, Examples, _marked, _steps
from common import Method, Run, _testing
from hardware import _is_stock, flat_gradient
from memory import Buffer, _Draw, spread
from models import Discriminant, Net, Tree

_Ahead = tuple[Tensor | None, Sequence[_Draw]]  # the stored labels that the draws were made for, and the draws


class Cumulative(Method):
    """One network that goes on training on all tasks so far, each image through its own head."""

    def examples(self) -> Examples:
        return self.run.feed.examples(self.run.tasks[: self.run.t + 1])


class Joint(Cumulative):
    """All tasks at once."""

    def stages(self) -> Sequence[int]:
        return [len(self.run.tasks) - 1]


def _shared_parameters(method: Method) -> dict[str, nn.Parameter]:
    """Those that this task and the next both train. A task's own head is never trained again, so it needs no anchor."""
    run = method.run
    named = {name: p for name, p in run.net.named_parameters() if p.requires_grad}
    x = torch.zeros(2, *run.feed.shape, device=run.hardware.device)
    for task in (run.task, run.tasks[(run.t + 1) % len(run.tasks)]):
        with _testing(method):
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
    sums = {name: torch.zeros_like(parameter) for name, parameter in named.items()}
    if not named:
        return {}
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

    def recall(self, chosen: Tensor) -> Batch:
        """A batch of the stored images at these positions."""
        return self._buffer._batch(self._buffer._draw(lambda: chosen, 1)[0])

    def _draw_ahead(self, examples: Examples, choose: Callable[[], Tensor]) -> _Ahead:
        """An epoch's recalls, so that no step copies from the host. A `recall` of one's own is asked step by step."""
        if not len(self._buffer) or type(self).recall is not Memory.recall:
            return None, []
        return self.state["labels"], self._buffer._draw(
            choose, _steps(len(examples.labels), self.run.training.batch_size)
        )

    def _recall(self, ahead: _Ahead, step: int, choose: Callable[[], Tensor]) -> Batch:
        labels, draws = ahead
        unchanged = labels is self.state["labels"] and step < len(draws)
        return self._buffer._batch(draws[step]) if unchanged else self.recall(choose())


class Replay(Memory):
    """Experience replay: each batch is joined by as many stored images, and the loss is the mean over both."""

    def batches(self, examples: Examples) -> Iterator[Batch]:
        def choose() -> Tensor:
            return torch.randperm(len(self._buffer), generator=self.run.feed.rng)[: self.run.training.batch_size]

        batches, ahead = super().batches(examples), self._draw_ahead(examples, choose)
        for step, new in enumerate(batches):
            yield _join(new, self._recall(ahead, step, choose)) if len(self._buffer) else new


def _join(*batches: Batch) -> Batch:
    heads, used = [], []
    for _, y, head, _ in batches:
        if isinstance(head, int):
            head = _marked(torch.full_like(y, head), [head] if len(y) else [])
        heads.append(head)
        used += head._used if hasattr(head, "_used") else head.unique().tolist()
    x, y = torch.cat([batch.x for batch in batches]), torch.cat([batch.y for batch in batches])
    return Batch(x, y, _marked(torch.cat(heads), used), sum(batch.total for batch in batches))


def _projection(gradient: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """`project` with no branch, and whether the two agree."""
    direction = reference / reference.abs().max().clamp_min(1e-30)
    agreement = gradient @ direction
    return gradient - agreement.clamp_max(0) / (direction @ direction).clamp_min(1e-30) * direction, agreement >= 0


def project(gradient: Tensor, reference: Tensor) -> Tensor | None:
    """`gradient` without its part against `reference`, or None if they agree.

    A common loss scale carries through. An overflow gives NaN, so that the scaler skips the step and lowers the scale.
    """
    projected, agree = _projection(gradient, reference)
    return None if agree else projected


def _undo_step_if(condition: Tensor, run: Run, parameters: list[nn.Parameter]) -> None:
    """After the coming step, put these parameters and their momentum back if `condition`, which stays unread."""

    def held(parameter: nn.Parameter) -> list[Tensor]:
        return [parameter.data, *run.optimizer.state[parameter].values()]

    def undo() -> None:
        for parameter, olds in zip(parameters, before, strict=True):
            for now, old in zip_longest(held(parameter), olds, fillvalue=0):  # Adam's state starts from zero
                now.copy_(torch.where(condition, old, now))  # type: ignore[union-attr,arg-type]

    before = [[tensor.clone() for tensor in held(parameter)] for parameter in parameters]
    run._after_update.append(undo)


@dataclass
class AGEM(Memory):
    """Averaged GEM. The reference batch has `reference_size` images, or the batch size, evenly from the past tasks."""

    reference_size: int | None = None
    _ahead: _Ahead = field(default=(None, ()), init=False)

    def _chooser(self) -> Callable[[], Tensor]:
        tasks = cache(lambda: self.state["tasks"].cpu())
        return lambda: spread(tasks(), self.reference_size or self.run.training.batch_size, self.run.feed.rng)

    def batches(self, examples: Examples) -> Iterator[Batch]:
        batches, self._ahead = super().batches(examples), self._draw_ahead(examples, self._chooser())
        yield from batches
        self._ahead = None, ()

    def backward(self, batch: Batch) -> None:
        run = self.run
        if not len(self._buffer):
            return super().backward(batch)
        super().backward(self._recall(self._ahead, run.step, self._chooser()))
        reference, referred = flat_gradient(run.parameters), [p.grad is not None for p in run.parameters]
        for parameter in run.parameters:
            parameter.grad = None
        super().backward(batch)
        projected, agree = _projection(flat_gradient(run.parameters), reference)
        if not reference.is_cpu and _is_stock(run.optimizer):
            # Asking whether they agree would wait for the device. If they do, the old heads must be left alone.
            old_heads = [p for p, used in zip(run.parameters, referred, strict=True) if used and p.grad is None]
            _undo_step_if(agree, run, old_heads)
        elif agree:
            return
        parts = projected.split([p.numel() for p in run.parameters])
        for parameter, part, used in zip(run.parameters, parts, referred, strict=True):
            if used or parameter.grad is not None:
                parameter.grad = torch.empty_like(parameter).copy_(part.view_as(parameter))


def distillation(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The mean over images of KL(teacher ‖ student), both softened by `temperature`."""
    student, teacher = ((logits.float() / temperature).log_softmax(1) for logits in (student, teacher))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def _shares_body(net: nn.Module) -> bool:
    """Whether one pass through `net.body` serves every head."""
    return type(net).forward is Net.forward and not (net._forward_hooks or net._forward_pre_hooks)


def _look_up(by_flip: Tensor, mirrored: Tensor | None, index: Tensor) -> Tensor:
    """These images' rows in a cache that holds the plain images and then, if the task has them, the mirrored ones."""
    return by_flip[0 if mirrored is None else mirrored[index].long(), index]


@dataclass
class LwF(Method):
    """Learning without forgetting: on the new images, every old head must answer as it did before this task.

    Where a task's images come back unchanged, the teacher sees each image and flip once, not once an epoch.
    """

    strength: float = 1.0
    temperature: float = 1.0
    teacher: nn.Module | None = field(default=None, init=False)
    _answers: Tensor | None = field(default=None, init=False)  # the teacher's, by flip and image
    _looked_up: tuple[Tensor, Tensor] | None = field(default=None, init=False)  # a batch's images, and their answers
    _caches = ("_answers", "_looked_up")

    def end(self) -> None:
        super().end()
        self.teacher = copy.deepcopy(self.run.net).eval().requires_grad_(False)
        self._answers = self._looked_up = None

    def _known(self) -> dict[int, int]:
        """Each old head, and how many of its outputs have been taught."""
        return {old.head: old.offset + old.classes for old in self.run.tasks[: self.run.t]}

    def _ask(self, x: Tensor) -> Tensor:
        """The teacher's logits for all that is known, head after head."""
        teacher: Any = self.teacher
        features, known = teacher.body(x) if _shares_body(teacher) else None, self._known()
        logits = [teacher(x, head) if features is None else teacher.heads[head](features) for head in known]
        return torch.cat([each[:, :classes] for each, classes in zip(logits, known.values(), strict=True)], 1)

    def _worth_keeping(self, examples: Examples) -> bool:
        run, feed = self.run, self.run.feed
        if self.teacher is None or type(self) is not LwF:  # a subclass may change the teacher or the batches
            return False
        by_batch = any(isinstance(m, _BatchNorm) and m.running_mean is None for m in self.teacher.modules())
        varies = by_batch or feed.crop_padding or feed.augment or not isinstance(examples.images, Tensor)
        return not varies and run.training.epochs > 2 * run.hardware.processes

    def examples(self) -> Examples:
        run = self.run
        if self.teacher is None and self.state.keys() == run.net.state_dict().keys():  # a checkpoint of format 1
            self.teacher = copy.deepcopy(run.net).eval().requires_grad_(False)
            self.teacher.load_state_dict(self.state, assign=True)
        examples = super().examples()
        if self._worth_keeping(examples):
            passes = [run.feed.in_order(examples, mirror=mirror) for mirror in (False, True)[: 1 + run.task.flip]]
            with run.hardware.autocast():
                self._answers = torch.stack([torch.cat([self._ask(batch.x) for batch in each]) for each in passes])
        return examples

    def batches(self, examples: Examples) -> Iterator[Batch]:
        run, answers = self.run, self._answers
        if answers is None:
            yield from super().batches(examples)
            return
        groups, mirrored, seed = run.feed._epoch(examples, run.training.batch_size)
        for group, batch in zip(groups, run.feed.load(examples, groups, mirrored, seed), strict=True):
            self._looked_up = batch.x, _look_up(answers, mirrored, run.hardware.shard(group))
            yield batch

    def loss(self, batch: Batch) -> Tensor:
        if self.teacher is None:
            return super().loss(batch)
        net, known = self.run.net, self._known()
        if _shares_body(net):
            features: list[Tensor] = []
            with net.body.register_forward_hook(lambda _, inputs, output: features.append(output)):
                loss = super().loss(batch)
            logits = [net.heads[head](features[0]) for head in known]
        else:  # a pass for each head, on copies of BN's statistics so that they see the batch once
            loss, logits = super().loss(batch), []
            for head in known:
                buffers = {name: buffer.clone() for name, buffer in net.named_buffers()}
                logits.append(torch.func.functional_call(net, buffers, (batch.x, head)))
        before = self._looked_up[1] if self._looked_up and self._looked_up[0] is batch.x else self._ask(batch.x)
        for now, then in zip(logits, before.split(list(known.values()), 1), strict=True):
            loss = loss + self.strength * distillation(now[:, : then.shape[1]], then, self.temperature)
        return loss


class Grow(Method):
    """For a network that gains a part for each task: PNN's columns, or a separate network a task."""

    def begin(self) -> None:
        self.run.net.grow(self.run.task.classes)

    @classmethod
    def _refusal(cls, net: type, scenario: str, options: dict[str, Any]) -> str | None:
        if not hasattr(net, "grow"):
            return f"{cls.__name__} needs a network that grows, such as PNN or Tree. Change the model or the method."
        if net is Discriminant and cls is Grow:
            return "Grow would leave the discriminant unfitted. Give it the method FitDiscriminant."
        if scenario != "task" and cls.logits is Method.logits and net.__module__ == "models":
            return f'{net.__name__} under {cls.__name__} needs a task label to pick its part. Use the scenario "task".'
        return None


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

    @classmethod
    def _refusal(cls, net: type, scenario: str, options: dict[str, Any]) -> str | None:
        if net.__module__ == "models" and not issubclass(net, Discriminant):
            return (
                f"{cls.__name__} needs a Discriminant or a Tree, not a {net.__name__}. Change the model or the method."
            )
        if scenario == "domain" and cls.logits is FitDiscriminant.logits:
            return f'{cls.__name__} gives each task classes of its own. Use the scenario "task" or "class".'
        if scenario == "class" and issubclass(net, Tree) and cls is FitDiscriminant:
            return "With no task label, a Tree needs the method GrowTree or GrowAnnealed."
        return None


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

    With `cache`, whatever is frozen runs once for each image and flip, not once an epoch. Streamed or cropped
    images, and a backbone that is still learning, are never cached.
    """

    attach: str = "entropy"
    threshold: float = 0.7
    max_depth: int = 10
    cache: bool = True
    kept: list[tuple[Tensor, Tensor]] = field(default_factory=list, init=False)  # the backbone's output for this task
    inputs: Tensor | None = field(default=None, init=False)  # the new node's input, by flip and image
    _caches = ("kept", "inputs")

    @classmethod
    def _refusal(cls, net: type, scenario: str, options: dict[str, Any]) -> str | None:
        if net.__module__ == "models" and not issubclass(net, Tree):
            return f"{cls.__name__} needs a Tree, not a {net.__name__}. Change the model or the method."
        if options.get("attach", "entropy") not in ("entropy", "sequence", "parallel") and cls.begin is GrowTree.begin:
            return f'There is no way to attach by {options["attach"]!r}. Use "entropy", "sequence" or "parallel".'
        return super()._refusal(net, scenario, options)

    def cacheable(self) -> bool:
        run, feed = self.run, self.run.feed
        frozen = run.net.pretrained or run.t > 0 or run.task.head > 0
        varies = feed.crop or feed.crop_padding or feed.augment
        return self.cache and frozen and not varies and isinstance(run.task.train.images, Tensor)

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
            flips = [self.maps(), backbone_maps(run, examples, mirror=True)] if run.task.flip else [self.maps()]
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
            x = _look_up(self.inputs, mirrored, index).permute(0, 3, 1, 2)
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
