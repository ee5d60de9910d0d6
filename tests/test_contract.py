"""What a method written as ordinary Python may rely on."""

import enum
import itertools
import random
from collections import defaultdict, deque, namedtuple
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from format2.exp_own import DER, SI
from helpers import ROWS, SGD, TINY, records, run, same, small_tree, smooth_net, start, table, watch_tasks
from torch import nn

import common
import methods
import models
import trees
from common import Method, Task, Training, evaluate, fit
from continual_tables import checks
from continual_tables.device.hardware import Hardware
from continual_tables.messages import InputError
from continual_tables.storage import checkpoints, recording
from continual_tables.tables import workers

Pair = namedtuple("Pair", "weight anchor")


class Attribute(Method):
    old = ()

    def end(self):
        self.old = [Pair(p, p.detach().clone()) for p in self.run.net.body.parameters()]
        self.state = {"text": "file:name", "number": np.float32(0.5), "array": np.arange(3)}

    def loss(self, batch):
        scale = float(self.state["number"]) * len(self.state["text"]) / 9 if self.old else 0
        return super().loss(batch) + scale * sum((p.weight - p.anchor).square().sum() for p in self.old)


class Freezing(Method):
    def end(self):
        self.run.net.body[0].requires_grad_(self.run.t % 2 == 1)


class Adding(Method):
    def begin(self):
        size = self.run.net.features
        self.run.net.body.append(nn.Linear(size, size))


class Temperature(Method):
    def begin(self):
        self.state.setdefault("t", torch.ones((), requires_grad=True))

    def make_optimizer(self, parameters, lr):
        return torch.optim.RMSprop([{"params": parameters}, {"params": [self.state["t"]], "lr": 0.01}], lr / 50)

    def loss(self, batch):
        return F.cross_entropy(self.logits(batch.x, batch.head) * self.state["t"], batch.y)


class Counting(Method):
    def __post_init__(self):
        self.run.net.register_buffer("steps", torch.zeros(()), persistent=False)

    def loss(self, batch):
        self.run.net.steps += 1
        return super().loss(batch) / self.run.net.steps.sqrt()


class OneSchedule(Method):
    def begin(self):
        if self.run.t == 0:
            self.run.optimizer = torch.optim.SGD(self.run.net.parameters(), 0.1, momentum=0.5)
            self.schedule = torch.optim.lr_scheduler.LambdaLR(self.run.optimizer, lambda step: 0.9**step)

    def after_step(self, batch):
        self.schedule.step()


class Mixup(Method):
    def loss(self, batch):
        share = np.random.beta(1, 1) * random.random()
        return super().loss(batch._replace(x=(1 - share) * batch.x + share * batch.x.flip(0)))


@dataclass
class Both(methods.Replay, methods.LwF):
    pass


OWN = {
    kind.__name__: {"method": kind}
    for kind in (Attribute, Freezing, Adding, Temperature, Counting, OneSchedule, Mixup, SI)
}
OWN |= {"DER": {"method": partial(DER, size=7), "flip": True}, "both": {"method": partial(Both, budget=6)}}
OWN |= {"crops": {"method": partial(methods.Replay, budget=6), "crop_padding": 2, "flip": True}}


@pytest.mark.parametrize("name", OWN)
def test_a_users_method_resumes_from_any_checkpoint(name, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "SAVE_EVERY", -1)
    unbroken, folders = start(**OWN[name]), []

    def save(state):
        folders.append(tmp_path / str(len(folders)))
        checkpoints.save(folders[-1], state)

    fit(unbroken, save=save)
    fit(plain := start())
    assert len(folders) == 5 and not same(plain.run.net, unbroken.run.net)
    for folder in folders:
        fit(resumed := start(**OWN[name]), checkpoints.load(folder))
        assert same(resumed.run.net, unbroken.run.net) and resumed.run.curves == unbroken.run.curves


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


# How a method makes each kind of thing in its first task, and gets a number out of it at every step.
HELD = {
    "an enum": (lambda: Phase.LATE, lambda phase: phase.value),
    "a class": (lambda: nn.Tanh, lambda kind: kind()(torch.ones(())).item()),
    "a function of torch.nn.functional": (lambda: F.softplus, lambda function: function(torch.zeros(())).item()),
    "NumPy's generator": (lambda: np.random.default_rng(1), lambda rng: rng.random()),
    "NumPy's old generator": (lambda: np.random.RandomState(1), lambda rng: rng.rand()),
    "Python's generator": (lambda: random.Random(1), lambda rng: rng.random()),
    "PyTorch's generator": (lambda: torch.Generator().manual_seed(1), lambda rng: torch.rand((), generator=rng).item()),
    "a bounded queue": (lambda: deque([0.5], maxlen=3), lambda queue: queue.append(len(queue)) or sum(queue) / 9),
    "a dictionary with a default": (
        lambda: defaultdict(list),
        lambda lists: 1 / (1 + len(lists[len(lists)]) + len(lists)),
    ),
    "an array": (lambda: np.ones(2), lambda array: np.multiply(array, 0.9, out=array).sum()),
}


@pytest.mark.parametrize("early", [False, True], ids=["made in a task", "made before training"])
@pytest.mark.parametrize("name", HELD)
def test_a_checkpoint_holds(name, early, tmp_path):
    make, use = HELD[name]

    class Holding(Method):
        def __post_init__(self):
            self.held = make() if early else None

        def loss(self, batch):
            self.held = make() if self.held is None else self.held
            return use(self.held) * super().loss(batch)

    fit(unbroken := start(Holding), save=partial(checkpoints.save, tmp_path))
    fit(resumed := start(Holding), checkpoints.load(tmp_path))
    assert same(resumed.run.net, unbroken.run.net)


class Endless(Method):
    def begin(self):
        self.scales = (1 / n for n in itertools.count(1))

    def loss(self, batch):
        return next(self.scales) * super().loss(batch)


def with_class_state():
    class Shared(Method):
        seen = []  # noqa: RUF012

        def end(self):
            self.seen.append(self.run.t)

    return Shared


def stop(run):
    if run.t == 2:
        raise KeyboardInterrupt


@pytest.mark.parametrize(("make", "named"), [(lambda: Endless, "self.scales"), (with_class_state, "Shared.seen")])
def test_what_no_checkpoint_can_hold_is_named_once_and_the_run_starts_over(make, named, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers, "fit", watch_tasks(stop))
        run(tmp_path, of=table([replace(ROWS[0], method=make())]))
    assert capsys.readouterr().err.count(named) == 1
    [row] = run(tmp_path, of=table([replace(ROWS[0], method=make())]))[1]["rows"]
    assert "going on" not in capsys.readouterr().out
    assert row["runs"][0]["accuracy"] == fit(start(make(), smooth_net))


def test_a_checkpoint_that_cannot_be_rebuilt_starts_over(tmp_path, monkeypatch, capsys):
    own = table([replace(ROWS[0], method=Attribute)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers, "fit", watch_tasks(stop))
        run(tmp_path, of=own)
    [folder] = tmp_path.glob("work/*.checkpoint")
    saved = checkpoints.load(folder)
    next(node for node in saved["objects"]["nodes"] if "Pair" in str(node.get("kind")))["kind"] = "os:system"
    checkpoints.save(folder, saved, checkpoints.read_about(folder))
    [row] = run(tmp_path, of=own)[1]["rows"]
    assert "starts over" in capsys.readouterr().err
    assert row["runs"][0]["accuracy"] == fit(start(Attribute, smooth_net))


def test_the_seed_covers_numpy_and_random():
    fit(first := start(Mixup))
    np.random.rand(), random.random()
    fit(second := start(Mixup))
    assert same(first.run.net, second.run.net)


WHOLE = Training(lr=0.05, batch_size=18, epochs=3)  # a batch holds a task, so a plain loop needs no order


def whole(task):
    return task.train.images[task.train.index] / 255, task.train.labels


def plain_start(**options):
    return start(model=smooth_net, training=options.pop("training", WHOLE), shape=(3, 32, 32), **options)


@pytest.mark.parametrize("way", ["hook", "begin", "adamw and clipping"])
def test_the_optimiser_that_is_asked_for_is_the_one_that_steps(way):
    def make(net):
        if way == "adamw and clipping":
            return torch.optim.AdamW(net.parameters(), 0.002, weight_decay=0.5)
        groups = [{"params": net.body.parameters(), "lr": 0.01}, {"params": net.heads.parameters()}]
        optimizer = torch.optim.SGD(groups, 0.03)
        optimizer.register_step_post_hook(lambda *_: net.body[0].bias.data.mul_(0.5))
        return optimizer

    class ByHook(Method):
        def make_optimizer(self, parameters, lr):
            return make(self.run.net)

    class InBegin(Method):
        def begin(self):
            self.run.optimizer = make(self.run.net)

    clipped = replace(WHOLE, lr=0.002, optimizer="adamw", weight_decay=0.5, clip=0.1)
    options = {"hook": {"method": ByHook}, "begin": {"method": InBegin}}.get(way, {"training": clipped})
    fit(method := plain_start(**options))
    plain, losses = plain_start().run, []
    for t, (x, y) in enumerate(map(whole, plain.tasks)):
        optimizer = make(plain.net)
        for _ in range(3):
            plain.net.zero_grad()
            (loss := F.cross_entropy(plain.net(x, t), y)).backward()
            if "clipping" in way:
                nn.utils.clip_grad_norm_(plain.net.parameters(), 0.1)
            optimizer.step()
            losses.append([t + (len(losses) % 3 + 1) / 3, loss.item()])
    torch.testing.assert_close(method.run.net.state_dict(), plain.net.state_dict(), atol=1e-4, rtol=0)
    np.testing.assert_allclose(method.run.curves["epoch_loss"], losses, rtol=2e-3)


def test_synaptic_intelligence_equals_a_plain_loop():
    fit(method := plain_start(method=partial(SI, strength=50), training=replace(WHOLE, lr=0.002)))
    plain = plain_start().run
    body = list(plain.net.body.parameters())
    omega = torch.zeros(sum(p.numel() for p in body))

    def flat(tensors):
        return torch.cat([tensor.flatten() for tensor in tensors])

    for t, (x, y) in enumerate(map(whole, plain.tasks)):
        optimizer, anchor, path = torch.optim.Adam(plain.net.parameters()), flat(body).detach(), 0
        for step in range(3):
            optimizer.param_groups[0]["lr"] = 0.002 * (1 + np.cos(np.pi * step / 3)) / 2
            plain.net.zero_grad()
            F.cross_entropy(plain.net(x, t), y).backward()
            gradient, before = flat(p.grad for p in body), flat(body).detach()
            (50 * omega @ (flat(body) - anchor).square()).backward()
            optimizer.step()
            path = path - gradient * (flat(body).detach() - before)
        omega = omega + path.clamp_min(0) / ((flat(body).detach() - anchor).square() + 0.1)
    torch.testing.assert_close(method.run.net.state_dict(), plain.net.state_dict(), atol=1e-4, rtol=0)
    torch.testing.assert_close(flat(method.importance), omega, atol=1e-5, rtol=0.02)


def test_der_equals_a_plain_loop(monkeypatch):
    """With a memory that holds every image, and samples that take all of it."""
    sample = methods.Buffer.sample
    monkeypatch.setattr(methods.Buffer, "sample", lambda self, count: sample(self, 1000))
    fit(method := plain_start(method=DER))
    plain, memory = plain_start().run, []
    for t, (x, y) in enumerate(map(whole, plain.tasks)):
        for _ in range(3):
            plain.net.zero_grad()
            loss = F.cross_entropy(logits := plain.net(x, t), y)
            for old_x, old_y, head, then in memory:
                now = plain.net(old_x, head)
                loss = loss + (0.1 * F.mse_loss(now, then) + 0.5 * F.cross_entropy(now, old_y)) / len(memory)
            loss.backward()
            torch.optim.SGD(plain.net.parameters(), 0.05).step()
            memory.append((x, y, t, logits.detach()))
    torch.testing.assert_close(method.run.net.state_dict(), plain.net.state_dict(), atol=1e-4, rtol=0)


def test_crops_and_flips_reach_new_and_replayed_images_and_no_test():
    method = start(partial(methods.Replay, budget=18), shape=(3, 32, 32), flip=True, crop_padding=1)
    run, forms = method.run, {}
    for task in run.tasks[:2]:
        for image in F.pad(task.train.images[task.train.index], [1] * 4):
            for down, across, mirror in itertools.product(range(3), range(3), (False, True)):
                crop = (image.flip(2) if mirror else image)[:, down : down + 32, across : across + 32]
                forms[crop.contiguous().numpy().tobytes()] = task.head, down, across, mirror
    method.end()
    run.t = 1
    inputs = torch.cat([batch.x for _ in range(15) for batch in method.batches(method.examples())])
    seen = {forms[x.contiguous().numpy().tobytes()] for x in (255 * inputs).round().byte()}
    assert len(seen) == 2 * 18
    [test] = run.feed.in_order(run.feed.examples([run.task], test=True))
    assert torch.equal(test.x, run.task.test.images[run.task.test.index] / 255)


def test_images_in_memory_are_cropped_too():
    def inputs(**benchmark):
        method = start(training=replace(SGD, batch_size=18), **benchmark)
        return next(method.batches(method.examples())).x

    assert inputs(crop=True).shape == inputs().shape and (inputs(crop=True) - inputs()).abs().mean() > 0.02


def test_a_random_transform_is_refused():
    def noisy(data, benchmark, rng):
        return [Task(data.train, data.test, lambda x: x // np.random.randint(1, 3))]

    with pytest.raises(InputError, match=r"is random.*crop_padding or augment"):
        start(stream=noisy)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_testing_at_any_step_changes_nothing(precision):
    class Peeking(Method):
        def loss(self, batch):
            evaluate(self, self.run.tasks[-1])
            return super().loss(batch)

    both = [start(kind, hardware=Hardware(precision=precision)) for kind in (Peeking, Method)]
    assert fit(both[0]) == fit(both[1]) and same(both[0].run.net, both[1].run.net)
    with pytest.raises(InputError, match="no outputs for a later task"):
        fit(start(Peeking, scenario="class"))


def test_a_methods_log_cannot_harm_its_record(tmp_path):
    class Chatty(Method):
        def end(self):
            self.run.log |= {"tasks": [torch.ones(2)], "precision": [0.5], "accuracy": [], "tree": [1]}
            self.run.log.setdefault("norms", []).append(torch.tensor(2.0, requires_grad=True) * self.run.t)

    status, summary = run(tmp_path, of=table([replace(ROWS[0], method=Chatty)]))
    [record] = records(tmp_path).values()
    assert status == 0 and summary["rows"][0]["runs"][0]["accuracy"] == fit(start(model=smooth_net))
    assert record["norms"] == [0, 2, 4] and record["log"] == {
        "tasks": [[1, 1]],
        "precision": [0.5],
        "accuracy": [],
        "tree": [1],
    }


MODELS = {"net": smooth_net, "PNN": partial(models.PNN, width=8), "separate": models.Separate}
MODELS |= {"lda": models.Discriminant, "tree": models.Tree}
METHODS = {
    name: getattr(methods, name)
    for name in ("Method", "Joint", "Cumulative", "LwF", "Grow", "FitDiscriminant", "GrowTree")
}
METHODS |= {"EWC": partial(methods.EWC, strength=1), "Replay": methods.Replay, "AGEM": methods.AGEM}


def test_every_shipped_pair_is_refused_or_is_one_that_works():
    """`test_loop` trains those that pass."""
    passed = set()
    for model, name, scenario in itertools.product(MODELS, METHODS, ("task", "domain", "class")):
        kind = models.Net if model == "net" else getattr(MODELS[model], "func", MODELS[model])
        with suppress(InputError):
            checks.check_pairing(getattr(METHODS[name], "func", METHODS[name]), {}, kind, scenario)
            passed.add((model, name, scenario))
    plain = set(
        itertools.product(["net"], set(METHODS) - {"Grow", "FitDiscriminant", "GrowTree"}, ("task", "domain", "class"))
    )
    growing = {
        ("PNN", "Grow"),
        ("separate", "Grow"),
        ("tree", "Grow"),
        ("lda", "FitDiscriminant"),
        ("tree", "GrowTree"),
    }
    no_label = {("lda", "FitDiscriminant", "class"), ("tree", "GrowTree", "class")}
    assert passed == plain | {(*pair, "task") for pair in growing | {("tree", "FitDiscriminant")}} | no_label


class Renamed(nn.Module):
    """`smooth_net` under other names, with a forward pass of its own."""

    def __init__(self, shape, heads):
        super().__init__()
        net = smooth_net(shape, heads)
        self.trunk, self.outputs = net.body, net.heads

    def forward(self, x, head):
        return self.outputs[head](self.trunk(x))


@pytest.mark.parametrize("method", [methods.LwF, partial(methods.EWC, strength=5)])
def test_methods_respect_a_networks_own_forward_and_names(method):
    fit(own := start(method, Renamed, replace(SGD, weight_decay=0)))
    fit(usual := start(method, smooth_net, replace(SGD, weight_decay=0)))
    torch.testing.assert_close(list(own.run.net.parameters()), list(usual.run.net.parameters()))
    x = torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(own.features(x), usual.run.net.body(x))


def test_an_interrupted_first_task_leaves_the_backbone_as_it_was(monkeypatch):
    tree = small_tree((3, 40, 40), [], pretrained=None)
    before = {name: value.clone() for name, value in tree.backbone.state_dict().items()}
    monkeypatch.setattr(common, "finish_epoch", lambda run: (_ for _ in ()).throw(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        trees.grow(tree, torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8), [0, 1, 0, 1])
    assert same(tree.backbone, before) and not tree.nodes


def test_the_smoke_run_finds_what_one_step_would_not(tmp_path, capsys):
    class Unseeded(Method):
        def loss(self, batch):
            return random.SystemRandom().random() * super().loss(batch)

        def end_task(self):
            pass

    class Late(Method):
        def loss(self, batch):
            return super().loss(batch) * [1, 1][self.run.step]

    rows = [
        replace(ROWS[0], name=kind.__name__, method=kind, benchmark=replace(TINY, classes=15, classes_per_task=5))
        for kind in (Unseeded, Late, Attribute)
    ]
    status, summary = run(tmp_path, "--preset", "smoke", of=table(rows))
    causes = [[failure["cause"][:33] for failure in row["failed"]] for row in summary["rows"]]
    assert status == 1 and causes == [["stopped within a task and resumed"], ["IndexError: list index out of ran"], []]
    assert "Unseeded.end_task is never called. If it is meant as a hook, name it end," in capsys.readouterr().err
