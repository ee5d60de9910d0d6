import copy
import math
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import SGD, exact_net, same, smooth_net, start
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import methods
import models
from common import Method, fit
from continual_tables.device.hardware import Hardware, flat_gradient


def whole_task(run):
    return next(run.feed.in_order(run.feed.examples([run.task])))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_fisher_is_the_mean_of_squared_per_sample_gradients(precision):
    def linear(shape, heads):
        return models.Net(torch.nn.Flatten(), shape, heads)

    method = start(model=linear, scenario="domain", hardware=Hardware(precision=precision))
    batch, fisher = whole_task(method.run), methods.fisher(method, images=1000)
    error = (method.run.net(batch.x, 0).softmax(1) - F.one_hot(batch.y)).detach()
    per_sample = error[:, :, None] * batch.x.flatten(1)[:, None, :]  # a linear softmax's gradient
    torch.testing.assert_close(fisher["heads.0.weight"], per_sample.square().mean(0))
    assert fisher["heads.0.weight"].sum() > 5 * per_sample.mean(0).square().sum()


def test_the_penalty_is_zero_at_the_anchor_and_has_the_gradient_of_the_plain_sum():
    method, past = start(partial(methods.EWC, strength=3), smooth_net), []
    run, body = method.run, {n: p for n, p in method.run.net.named_parameters() if n.startswith("body")}
    for run.t in range(2):
        past.append((methods.fisher(method, 1000), {name: p.detach().clone() for name, p in body.items()}))
        method.end()
        if run.t == 0:
            assert method.penalty() == 0
        for parameter in body.values():
            parameter.data += torch.randn_like(parameter)
    plain = sum(3 / 2 * (weight[n] * (p - anchor[n]) ** 2).sum() for weight, anchor in past for n, p in body.items())
    torch.testing.assert_close(
        *(torch.autograd.grad(value, list(body.values())) for value in (method.penalty(), plain))
    )


@pytest.mark.parametrize(("summed_fisher", "stable"), [(0.37, True), (0.39, False)])
def test_sgd_on_the_penalty_is_stable_up_to_a_limit(summed_fisher, stable):
    """Rate × λ × ΣF must stay below 2 × (1 + momentum), so here ΣF below 3.8 / (0.01 × 1000)."""
    method = start(partial(methods.EWC, strength=1000), smooth_net, replace(SGD, momentum=0.9))
    name, weight = next(method.run.net.named_parameters())
    method.state[name] = torch.full_like(weight, summed_fisher), weight.detach() - 1e-3
    optimizer, before = method.make_optimizer([weight], 0.01), method.penalty().item()
    for _ in range(100):
        optimizer.zero_grad()
        method.penalty().backward()
        optimizer.step()
    growth = method.penalty().item() / before
    assert growth < 0.01 if stable else growth > 1e20


@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.integers(1, 50))
def test_spread_is_as_even_as_the_groups_allow(groups, count):
    chosen = methods.spread(torch.tensor(groups), count, torch.Generator().manual_seed(0)).tolist()
    assert len(set(chosen)) == len(chosen) == min(count, len(groups))
    taken = Counter(groups[position] for position in chosen)
    assert all(taken[group] >= min(size, max(taken.values()) - 1) for group, size in Counter(groups).items())


def test_replay_keeps_its_budget_and_its_balance():
    method, counts = start(partial(methods.Replay, budget=10)), []

    def note(_=None):
        counts.append(
            sorted(Counter(zip(*(method.state[k].tolist() for k in ("tasks", "labels")), strict=True)).values())
        )

    fit(method, save=note)
    note()
    assert counts == [[5, 5], [2, 2, 3, 3], [1, 1, 2, 2, 2, 2]]


def test_replay_sends_each_image_through_its_own_head_at_a_constant_cost():
    method, flops = start(partial(methods.Replay, budget=10), smooth_net), []
    run, truth = method.run, {}
    for run.t in range(3):
        everything = whole_task(run)
        truth |= {x.sum().item(): (run.t, y.item()) for x, y in zip(everything.x.double(), everything.y, strict=True)}
        batch = next(method.batches(method.examples()))
        if run.t:
            owners = [truth[x.sum().item()] for x in batch.x.double()]
            assert [task == run.t for task, _ in owners] == [True] * 4 + [False] * 4
            each = [
                F.cross_entropy(run.net(x[None], t), torch.tensor([y]))
                for x, (t, y) in zip(batch.x, owners, strict=True)
            ]
            with FlopCounterMode(display=False) as counter:
                torch.testing.assert_close(method.loss(batch), sum(each) / 8)
            flops.append(counter.get_flop_counts()["Global"][torch.ops.aten.convolution])
        method.end()
    assert flops[0] == flops[1]


@pytest.mark.parametrize(
    ("kind", "batch_size", "remembers"),
    [(Method, 36, False), (partial(methods.Replay, budget=54), 36, True), (methods.Cumulative, 54, True)],
)
def test_class_incremental_training_equals_a_plain_loop(kind, batch_size, remembers):
    """The batch and the memory hold every image, so nothing is left to chance."""
    training = replace(SGD, batch_size=batch_size, epochs=3, lr_decay=1, momentum=0, weight_decay=0)
    options = {"model": smooth_net, "training": training, "shape": (3, 32, 32), "scenario": "class"}
    method = start(kind, **options)
    plain, matrix = start(**options).run, []
    optimizer = torch.optim.SGD(plain.net.parameters(), lr=0.05)

    def logits(split, classes):
        return plain.net(split.images[split.index] / 255, 0)[:, :classes]

    for t in range(3):
        seen, classes = plain.tasks[: t + 1], 2 * (t + 1)
        splits = [task.train for task in (seen if remembers else seen[-1:])]
        for _ in range(3):
            optimizer.zero_grad()
            outputs = torch.cat([logits(split, classes) for split in splits])
            F.cross_entropy(outputs, torch.cat([split.labels for split in splits])).backward()
            optimizer.step()
        right = [logits(task.test, classes).argmax(1) == task.test.labels for task in seen]
        matrix.append([100 * hits.sum().item() / 40 for hits in right])
    assert fit(method) == matrix
    torch.testing.assert_close(method.run.net.state_dict(), plain.net.state_dict())


@pytest.mark.parametrize("scale", [1, 65536, 1e30])
def test_the_projection_worked_by_hand(scale):
    reference = scale * torch.tensor([1.0, 1.0])
    assert torch.equal(methods.project(agreeing := scale * torch.tensor([2.0, -1.0]), reference), agreeing)
    assert torch.equal(methods.project(torch.ones(2), torch.zeros(2)), torch.ones(2))
    torch.testing.assert_close(
        methods.project(scale * torch.tensor([1.0, -3.0]), reference) / scale, torch.tensor([2.0, -2.0])
    )


def test_an_overflowed_reference_spoils_the_step_so_that_the_scaler_skips_it():
    assert methods.project(torch.ones(2), torch.tensor([math.inf, 1.0])).isnan().all()


@pytest.mark.parametrize("agree", [True, False])
def test_agem_projects_only_a_gradient_that_disagrees(agree):
    method = start(partial(methods.AGEM, per_task=18, reference_size=18), smooth_net, scenario="domain")
    run, batch = method.run, whole_task(method.run)
    run.parameters = list(run.net.parameters())
    method.end()
    run.net.heads[0].weight.data *= 0.1  # near chance, the opposite labels give nearly the opposite gradient
    new = batch if agree else batch._replace(y=1 - batch.y)
    g, r = (torch.cat([x.flatten() for x in torch.autograd.grad(method.loss(b), run.parameters)]) for b in (new, batch))
    assert (g @ r > 0) == agree
    method.backward(new)
    torch.testing.assert_close(flat_gradient(run.parameters), g if agree else g - (g @ r) / (r @ r) * r)


def test_agem_with_adam_and_a_head_for_each_task_equals_a_plain_loop():
    """The batch, the memory and the reference hold every image. An old head moves only in a projected step."""
    training = replace(SGD, optimizer="adam", lr=0.01, batch_size=18, epochs=6, lr_decay=1, weight_decay=1e-3)
    options = {"model": exact_net, "training": replace(training, momentum=0), "shape": (3, 32, 32)}
    method = start(partial(methods.AGEM, per_task=18, reference_size=36), **options)
    plain, agreed = start(**options).run, []
    parameters = list(plain.net.parameters())

    def gradient(tasks):
        losses = [
            F.cross_entropy(plain.net(t.train.images[t.train.index] / 255, t.head), t.train.labels) for t in tasks
        ]
        return torch.autograd.grad(sum(losses) / len(losses), parameters, allow_unused=True)

    def dot(these, those):
        return sum((a * b).sum() for a, b in zip(these, those, strict=True) if a is not None and b is not None)

    for t, task in enumerate(plain.tasks):
        optimizer = torch.optim.Adam(parameters, lr=0.01, weight_decay=1e-3)
        for _ in range(6):
            new, old = gradient([task]), gradient(plain.tasks[:t] or [task])
            share = dot(new, old) / dot(old, old)
            agreed += [bool(share >= 0)] if t else []
            for parameter, g, r in zip(parameters, new, old, strict=True):
                parameter.grad = g if share >= 0 or r is None else (0 if g is None else g) - share * r
            optimizer.step()
    fit(method)
    assert set(agreed) == {True, False}
    torch.testing.assert_close(method.run.net.state_dict(), plain.net.state_dict())


def test_joint_training_uses_every_head():
    method = start(methods.Joint, training=replace(SGD, epochs=8, weight_decay=0))
    before = copy.deepcopy(method.run.net.heads)
    [accuracy] = fit(method)
    assert len(accuracy) == 3 and min(accuracy) > 50
    assert not any(same(old, new) for old, new in zip(before, method.run.net.heads, strict=True))


def test_distillation_worked_by_hand():
    student, teacher = torch.zeros(1, 2), torch.tensor([[math.log(9), 0.0]])
    assert methods.distillation(student, teacher, 1).item() == pytest.approx(0.9 * math.log(1.8) + 0.1 * math.log(0.2))
    assert methods.distillation(student, teacher, 2).item() == pytest.approx(
        0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    )


def test_lwf_distils_every_old_head_into_the_body():
    method = start(partial(methods.LwF, strength=2), smooth_net)
    run, old = method.run, copy.deepcopy(method.run.net)
    method.end()
    run.t, weight = 2, run.net.body[0].weight
    weight.data += 0.3 * torch.randn_like(weight)
    batch = next(method.batches(method.examples()))
    extra = method.loss(batch) - F.cross_entropy(run.net(batch.x, 2), batch.y)
    pairs = [(old(batch.x, head).softmax(1), run.net(batch.x, head).softmax(1)) for head in (0, 1)]
    plain = 2 * sum((p * (p / q).log()).sum(1).mean() for p, q in pairs)
    ours, theirs = (torch.autograd.grad(value, weight)[0] for value in (extra, plain))
    torch.testing.assert_close((extra, ours), (plain, theirs))
    assert ours.norm() > 0.01


def three_epochs_of_lwf(kind=methods.LwF, model=smooth_net, **options):
    """The method after its three tasks, and how many images its teacher saw."""
    method, seen = start(partial(kind, strength=2), model, replace(SGD, epochs=3), **options), []
    ask = method._ask
    method._ask = lambda x: seen.append(len(x)) or ask(x)
    fit(method)
    return method, sum(seen)


class AskingEveryStep(methods.LwF):
    pass


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("scenario", ["task", "domain", "class"])
def test_lwf_trains_alike_when_its_teacher_sees_each_image_and_flip_once(scenario, flip):
    kept, once = three_epochs_of_lwf(scenario=scenario, flip=flip)
    asked, always = three_epochs_of_lwf(AskingEveryStep, scenario=scenario, flip=flip)
    assert (once, always) == (2 * 18 * (1 + flip), 2 * 18 * 3)  # two tasks with a teacher, of 18 images each
    torch.testing.assert_close(kept.run.net.state_dict(), asked.run.net.state_dict())


def normed_by_batch(shape, heads):
    return models.Net(
        torch.nn.Sequential(torch.nn.BatchNorm2d(3, track_running_stats=False), torch.nn.Flatten()), shape, heads
    )


@pytest.mark.parametrize("options", [{"crop_padding": 2}, {"augment": torch.bitwise_not}, {"model": normed_by_batch}])
def test_lwf_asks_its_teacher_at_every_step_where_the_answers_vary(options):
    assert three_epochs_of_lwf(**options)[1] == 2 * 18 * 3


def test_pnn_keeps_old_columns_and_trains_its_adapters():
    born, learned = [], []

    class Watching(methods.Grow):
        def begin(self):
            super().begin()
            born.append(copy.deepcopy(self.run.net.nodes[-1]))

        def end(self):
            learned.append(copy.deepcopy(self.run.net.nodes[-1]))

    method = start(Watching, partial(models.PNN, width=32), replace(SGD, weight_decay=0))
    fit(method)
    assert all(same(then, now) for then, now in zip(learned, method.run.net.nodes, strict=True))
    for before, after in zip(born[2][:4], learned[2][:4], strict=True):
        assert before.scales.shape == (2, 1) and (before.scales != after.scales).all()
        assert not same(before.adapter[0], after.adapter[0]) and not same(before.adapter[2], after.adapter[2])
