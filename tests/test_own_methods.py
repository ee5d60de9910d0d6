"""What a method of the user's own may rely on."""

import copy
import math
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SGD, TINY, same, smooth_net, start
from torch import nn

import common
import methods
import models
from common import Method, Row, Training, fit
from continual_tables.messages import InputError

PLAIN_SGD = Training(lr=0.1, batch_size=18, epochs=1)  # one step a task


@pytest.mark.parametrize("keep", [lambda p: p, lambda p: [p], lambda p: {"a": (p,)}, lambda p: nn.ParameterList([p])])
def test_a_parameter_anywhere_in_a_method_takes_its_sgd_step(keep):
    prompt = nn.Parameter(torch.ones(3))

    class Prompted(Method):
        def __post_init__(self):
            self.held = keep(prompt)

        def loss(self, batch):
            return super().loss(batch) + prompt.square().sum()

    fit(start(Prompted, training=PLAIN_SGD))
    torch.testing.assert_close(prompt.detach(), torch.full((3,), 0.8**3))


def test_a_layer_of_a_method_is_trained_and_a_teacher_is_not():
    class Projecting(Method):
        def __post_init__(self):
            self.projector, self.teacher = nn.Linear(2, 2), None
            self.first = copy.deepcopy(self.projector.state_dict())

        def loss(self, batch):
            student = self.projector(self.logits(batch.x, batch.head))
            return super().loss(batch) + (F.mse_loss(student, self.teacher(batch.x, 0)) if self.teacher else 0)

        def end(self):
            if self.teacher is None:
                self.teacher, self.taught = copy.deepcopy(self.run.net), copy.deepcopy(self.run.net.state_dict())

    fit(method := start(Projecting))
    assert same(method.teacher, method.taught) and not same(method.projector, method.first)


def test_a_buffer_stores_the_batch_that_it_is_given_in_any_order():
    class Backwards(Method):
        def __post_init__(self):
            self.memory, self.seen = methods.Buffer(self.run), []

        def batches(self, examples):
            return reversed(list(super().batches(examples)))

        def after_step(self, batch):
            self.memory.add(batch)
            self.seen.append(batch.x)

    fit(method := start(Backwards))
    torch.testing.assert_close(method.memory["images"] / 255, torch.cat(method.seen))


def test_a_stored_image_is_cropped_anew_at_each_replay():
    benchmark = replace(TINY, crop=True, tasks=1)
    run = common.learn(Row("r", smooth_net, SGD, benchmark=benchmark)).method.run
    memory = methods.Buffer(run)
    memory.add(run.task.train[:1])
    assert len({memory.sample(1)[0].x.numpy().tobytes() for _ in range(20)}) > 10


def test_features_under_a_cosine_head_are_refused():
    class Cosine(nn.Module):
        def __init__(self, shape, heads):
            super().__init__()
            self.inner, self.directions = nn.Linear(math.prod(shape), 7), nn.Parameter(torch.randn(2, 7))

        def forward(self, x, head):
            return F.normalize(self.inner(x.flatten(1)).tanh()) @ self.directions.T

    with pytest.raises(InputError, match="Override the method's `features`"):
        start(model=Cosine).features(torch.rand(4, 3, 8, 8))


def test_learn_leaves_the_callers_generators_as_they_were():
    def draws(between):
        torch.manual_seed(5), np.random.seed(5), random.seed(5)
        between()
        return torch.rand(()).item(), np.random.rand(), random.random()

    assert draws(partial(common.learn, Row("r", smooth_net, SGD, benchmark=TINY))) == draws(lambda: None)


@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_lwf_softens_both_sides_by_its_temperature(temperature):
    method = start(partial(methods.LwF, strength=2.0, temperature=temperature), smooth_net)
    method.end()
    run, method.run.t = method.run, 1
    nn.init.normal_(run.net.heads[0].weight)
    batch = next(run.feed.in_order(run.feed.examples([run.task])))
    then, now = ((net(batch.x, 0) / temperature).softmax(1) for net in (method.teacher, run.net))
    expected = F.cross_entropy(run.net(batch.x, 1), batch.y) + 2 * (then * (then / now).log()).sum(1).mean()
    torch.testing.assert_close(method.loss(batch), expected)


def test_features_of_a_split_and_of_a_buffer_are_those_of_evaluation_mode():
    method = start(scenario="class", flip=True)
    run, method.run.t = method.run, 1
    memory = methods.Buffer(run)
    memory.add(run.task.train)
    expected = copy.deepcopy(run.net).eval().body(memory["images"] / 255)
    run.net.train()
    for images in (run.task.train, memory):
        features, labels = methods.features_of(method, images)
        torch.testing.assert_close(features, expected)
        assert labels.tolist() == run.task.train.labels.tolist() and set(labels.tolist()) == {2, 3}
    assert run.net.training and isinstance(run.net, models.Net)
