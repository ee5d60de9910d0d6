"""The methods of exp_online.py, each against a plain loop, and the reservoir."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import simgraph
import torch
import torch.nn.functional as F
from helpers import CPU, same, smooth_net, start
from hypothesis import given
from hypothesis import strategies as st

import exp_online as online
from common import Batch, Method, Training, fit
from continual_tables.device import cuda
from continual_tables.storage import checkpoints
from methods import Buffer

ONE_PASS = Training(lr=0.1, batch_size=4, epochs=1)
begin = partial(start, model=smooth_net, training=ONE_PASS, scenario="class")


def watched(kind, monkeypatch):
    """A finished run, the network that it started from, and each step's task, batch and draws from the memory."""
    steps, sample = [], Buffer.sample

    def noting(self, count):
        old, fields = sample(self, count)
        steps[-1][2].append((old, fields))
        return old, fields

    class Watched(kind):
        def loss(self, batch):
            steps.append((self.run.t, batch, []))
            return super().loss(batch)

    monkeypatch.setattr(Buffer, "sample", noting)
    method = begin(Watched if kind is Method else partial(Watched, capacity=10))
    first = copy.deepcopy(method.run.net)
    fit(method)
    return method, first, steps


def fine_tuning(net, seen, new, draws):
    return F.cross_entropy(net(new.x, 0)[:, :seen], new.y)


def replay(net, seen, new, draws):
    both = [new, *(old for old, _ in draws)]
    return F.cross_entropy(net(torch.cat([b.x for b in both]), 0)[:, :seen], torch.cat([b.y for b in both]))


def er_ace(net, seen, new, draws):
    present, places = new.y.unique(return_inverse=True)
    stored = sum(F.cross_entropy(net(old.x, 0)[:, :seen], old.y) for old, _ in draws)
    return F.cross_entropy(net(new.x, 0)[:, present], places) + stored


def der_plus_plus(net, seen, new, draws):
    loss = F.cross_entropy(net(new.x, 0), new.y)
    if draws:
        (first, fields), (second, _) = draws
        loss += 0.1 * (net(first.x, 0) - fields["logits"]).square().mean()
        loss += 0.5 * F.cross_entropy(net(second.x, 0), second.y)
    return loss


PLAIN = {Method: fine_tuning, online.Reservoir: replay, online.ERACE: er_ace, online.DERPlusPlus: der_plus_plus}


@pytest.mark.parametrize("kind", PLAIN)
def test_a_method_equals_its_formula_in_a_plain_loop(kind, monkeypatch):
    method, net, steps = watched(kind, monkeypatch)
    optimizer, history = torch.optim.SGD(net.parameters(), 0.1), {}
    for task, new, draws in steps:
        assert bool(draws) == (kind is not Method and bool(history))
        for old, fields in draws:  # Each is an earlier image with its label, and with the logits that it had then.
            assert len(old.y) == len(new.y)
            for number, x in enumerate(old.x):
                label, logits = history[x.numpy().tobytes()]
                assert old.y[number] == label
                assert "logits" not in fields or torch.allclose(fields["logits"][number], logits, atol=1e-5)
        history |= {x.numpy().tobytes(): (y, z) for x, y, z in zip(new.x, new.y, net(new.x, 0).detach(), strict=True)}
        optimizer.zero_grad()
        PLAIN[kind](net, 2 * task + 2, new, draws).backward()
        optimizer.step()
    assert len(steps) == 15
    torch.testing.assert_close(method.run.net.state_dict(), net.state_dict())


def herd(features, count):
    picked = []
    for _ in range(count):
        distances = ((features[picked].sum(0) + features) / (len(picked) + 1) - features.mean(0)).norm(dim=1)
        distances[picked] = torch.inf
        picked.append(int(distances.argmin()))
    return picked


@given(st.integers(0, 1000))
def test_herding_picks_as_the_papers_loop(seed):
    features = F.normalize(torch.randn(12, 5, generator=torch.Generator().manual_seed(seed)).double())
    assert online.herding_ranks(features).argsort().tolist() == herd(features, 12)


def test_icarl_equals_a_plain_loop():
    steps = []

    class Watched(online.ICaRL):
        def loss(self, batch):
            steps.append((self.run.t, batch))
            return super().loss(batch)

    run = (method := begin(partial(Watched, budget=12))).run
    net, exemplars = copy.deepcopy(run.net), []
    fit(method)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for t, task in enumerate(run.tasks):
        teacher = copy.deepcopy(net).requires_grad_(False)
        for batch in (batch for its, batch in steps if its == t):
            targets = torch.cat([teacher(batch.x, 0)[:, : 2 * t].sigmoid(), F.one_hot(batch.y, 2 * t + 2)[:, -2:]], 1)
            optimizer.zero_grad()
            F.binary_cross_entropy(net(batch.x, 0)[:, : 2 * t + 2].sigmoid(), targets).mul(2 * t + 2).backward()
            optimizer.step()
        images = next(run.feed.in_order(run.feed.examples([task])))
        for x in (images.x[images.y == label] for label in (2 * t, 2 * t + 1)):
            exemplars.append(x[herd(F.normalize(net.body(x)).detach(), 6 // (t + 1))])
    means = F.normalize(torch.stack([F.normalize(net.body(x[:2])).mean(0) for x in exemplars]))
    torch.testing.assert_close(method.means, means, atol=1e-4, rtol=0)
    assert len(method.memory) == 12 and next(len(batch.y) for t, batch in steps if t == 1) == 8
    assert torch.equal(method.logits(images.x, 0).argmax(1), (net.body(images.x) @ means.T).argmax(1))


def test_averaged_replay_tests_by_the_running_mean_of_its_weights_and_knows_only_the_stored_classes():
    weights = []

    class Watched(online.Averaged):
        def after_step(self, batch):
            super().after_step(batch)
            weights.append(self.run.net.body[0].weight.detach().clone())

    run = (method := begin(partial(Watched, capacity=4, rate=0.25))).run
    expected = run.net.body[0].weight.detach().clone()
    fit(method)
    for weight in weights:
        expected = 0.75 * expected + 0.25 * weight
    torch.testing.assert_close(method.average.body[0].weight, expected)
    x, stored = next(run.feed.in_order(run.feed.examples(run.tasks))).x, method.memory["labels"].unique()
    logits = method.average(x, 0) + 0.1 * method.head(method.average.body(x))
    assert torch.equal(method.logits(x, 0).argmax(1), stored[logits[:, stored].argmax(1)])


def test_a_head_with_full_shrinkage_is_the_nearest_class_mean():
    run = (method := begin(partial(online.FitHead, shrinkage=1.0))).run
    before = copy.deepcopy(run.net)
    fit(method)
    images = next(run.feed.in_order(run.feed.examples(run.tasks)))
    features = before.body(images.x)
    means = torch.stack([features[images.y == label].mean(0) for label in range(6)])
    assert same(run.net, before)
    assert torch.equal(method.logits(images.x, 0).argmax(1), torch.cdist(features, means).argmin(1))


@pytest.mark.parametrize("kind", [online.Reservoir, online.ERACE, online.DERPlusPlus, online.ICaRL, online.Averaged])
def test_its_steps_are_replayed_and_it_resumes_to_the_same_bits(kind, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cuda, "capture", simgraph.Graph)
    kind, training = partial(kind, **{"budget" if kind is online.ICaRL else "capacity": 30}), Training(0.1, 3, 1)
    fit(replayed := begin(kind, training=training, hardware=replace(CPU, graphs=True)))
    fit(plain := begin(kind, training=training), save=partial(checkpoints.save, tmp_path))
    fit(resumed := begin(kind, training=training), checkpoints.load(tmp_path))
    assert replayed.run.replayed and "without CUDA graphs" not in capsys.readouterr().err
    assert same(replayed.run.net, plain.run.net) and same(resumed.run.net, plain.run.net)
    assert replayed.run.accuracy == plain.run.accuracy == resumed.run.accuracy


def test_a_reservoir_is_a_uniform_sample_that_stays_in_place():
    run, kept = begin().run, torch.zeros(18)
    for _ in range(600):
        memory, places = Buffer(run, capacity=6), set()
        for part in torch.arange(18).split(4):
            memory.add(run.task.train[part], number=part)
            places.add(memory.fields["images"].data_ptr())
        assert len(memory) == len(memory["number"].unique()) == 6 and len(places) == 1
        kept[memory["number"]] += 1
    assert (kept - 200).abs().max() < 40  # The standard deviation is 11.5.
    batch, fields = memory.sample(50)
    assert isinstance(batch, Batch) and set(fields["number"].tolist()) == set(memory["number"].tolist())
    assert torch.equal(batch.y, run.task.train.labels[fields["number"]])
