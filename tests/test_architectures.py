"""Networks of the published rows, against their descriptions written out in plain tensor operations."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import pretrained, start
from hypothesis import given
from hypothesis import strategies as st

import exp_cnn_plus
import exp_table1
import exp_table7
import exp_tree
import models
from common import SPLIT_CIFAR100, Method, fit
from continual_tables.messages import InputError


def plain_norm(x, weights, statistics, training):
    """Batch norm. Takes its scale and shift, and its mean and variance, from the two iterators."""
    scale, shift, mean, variance = (next(source) for source in (weights, weights, statistics, statistics))
    if training:
        with torch.no_grad():
            mean += 0.1 * (x.mean((0, 2, 3)) - mean)
            variance += 0.1 * (x.var((0, 2, 3)) - variance)
        mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)
    return ((x.movedim(1, -1) - mean) / (variance + 1e-5).sqrt() * scale + shift).movedim(-1, 1)


def plain_wrn(x, weights, statistics, training, dropout, strides=(1, 2, 2)):
    def activate(x):
        return plain_norm(x, weights, statistics, training).relu()

    x = F.conv2d(x, next(weights), padding=1)
    for stride in strides:
        activated = activate(x)
        inner = activate(F.conv2d(activated, next(weights), stride=stride, padding=1))
        residual = F.conv2d(F.dropout(inner, dropout, training), next(weights), padding=1)
        x = residual + (x if stride == 1 else F.conv2d(activated, next(weights), stride=stride))
    return activate(x).mean((2, 3))


def running_statistics(net):
    return [buffer for buffer in net.buffers() if buffer.is_floating_point()]


@pytest.mark.parametrize("change", [None, "bn", "gap", "deep"])
def test_the_cnn(change):
    bn, gap, deep = (change == name for name in ("bn", "gap", "deep"))
    net, x = models.cnn((3, 32, 32), [5], 1, bn=bn, gap=gap, deep=deep), torch.rand(4, 3, 32, 32)
    weights, statistics, maps = net.body.parameters(), iter([s.clone() for s in running_statistics(net)]), x
    for stride in [2, 1] * 3 if deep else [2] * 3:
        maps = F.conv2d(maps, next(weights), next(weights), stride=stride, padding=1)
        maps = (plain_norm(maps, weights, statistics, True) if bn else maps).relu()
    torch.testing.assert_close(net.body(x), maps.mean((2, 3)) if gap else maps.flatten(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("bn", [False, True])
def test_the_mlp(bn):
    net, x = models.mlp((3, 32, 32), [5], 512, bn=bn), torch.rand(8, 3, 32, 32)
    weights, statistics, hidden = net.body.parameters(), iter([s.clone() for s in running_statistics(net)]), x
    for _ in range(2):
        hidden = (hidden.flatten(1) @ next(weights).T + next(weights))[:, :, None, None]
        hidden = (plain_norm(hidden, weights, statistics, True) if bn else hidden).relu()
    torch.testing.assert_close(net.body(x), hidden.flatten(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("pool, reduce", [("max", torch.amax), ("avg", torch.mean)])
def test_the_cnn_with_pooling(pool, reduce):
    net, x = models.cnn((3, 32, 32), [5], 1, pool=pool), torch.rand(4, 3, 32, 32)
    weights, maps = net.body.parameters(), x
    for _ in range(3):
        maps = F.conv2d(maps, next(weights), next(weights), padding=1).relu()
        maps = reduce(maps.unfold(2, 2, 2).unfold(3, 2, 2), (4, 5))
    torch.testing.assert_close(net.body(x), maps.flatten(1))


@pytest.mark.parametrize("depth, strides", [(10, (1, 2, 2)), (16, (1, 1, 2, 1, 2, 1))])
def test_the_wrn_with_its_dropout(depth, strides):
    net, x = models.wrn((3, 8, 8), [5], depth, 2), torch.rand(4, 3, 8, 8)
    torch.manual_seed(1)
    expected = plain_wrn(x, net.body.parameters(), iter(running_statistics(net)), True, 0.1, strides)
    torch.manual_seed(1)
    torch.testing.assert_close(net.body(x), expected)


def exact_wrn(shape, heads):
    """With no dropout, and in double precision, where rounding does not flip a ReLU."""
    net = models.wrn(shape, heads, 10, 1).double()
    net.body.register_forward_pre_hook(lambda _, inputs: (inputs[0].double() * 255).round() / 255)
    for module in net.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return net


def test_a_wrn_learns_three_tasks_as_by_hand():
    """At Table 1's settings, but with a task's images in one batch, so that their order does not matter."""
    [row] = [row for row in exp_table1.ROWS if row.name == "WRN-10-2"]
    options = {"model": exact_wrn, "training": replace(row.training, batch_size=18, epochs=2), "shape": (3, 32, 32)}
    method, plain = start(**options), start(**options).run
    body, statistics, matrix = list(plain.net.body.parameters()), running_statistics(plain.net), []

    def logits(split, head, training):
        features = plain_wrn(split.images[split.index].double() / 255, iter(body), iter(statistics), training, 0.0)
        return plain.net.heads[head](features)

    for t, task in enumerate(plain.tasks):
        weights = [*body, *plain.net.heads[t].parameters()]
        velocities = [torch.zeros_like(weight) for weight in weights]
        for _ in range(2):
            gradients = torch.autograd.grad(F.cross_entropy(logits(task.train, t, True), task.train.labels), weights)
            for weight, velocity, gradient in zip(weights, velocities, gradients, strict=True):
                velocity.copy_(0.8 * velocity + gradient + 1e-4 * weight.data)
                weight.data -= 0.05 * 0.8**t * velocity
        right = [logits(old.test, i, False).argmax(1) == old.test.labels for i, old in enumerate(plain.tasks[: t + 1])]
        matrix.append([100 * hits.sum().item() / 40 for hits in right])
    assert fit(method) == matrix
    ours, theirs = ([*run.net.parameters(), *running_statistics(run.net)] for run in (method.run, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-9, rtol=0)


def standardised(x, dims=(2, 3), epsilon=1e-5):
    """By default instance norm: each channel of each image by itself."""
    return (x - x.mean(dims, keepdim=True)) / (x.var(dims, correction=0, keepdim=True) + epsilon).sqrt()


def plain_blocks(x, weights, strides, norm=standardised):
    for stride in strides:
        inner = norm(F.conv2d(x, next(weights), stride=stride, padding=1)).relu()
        residual = norm(F.conv2d(inner, next(weights), padding=1))
        x = (residual + (x if stride == 1 else norm(F.conv2d(x, next(weights), stride=stride)))).relu()
    return x


def plain_resnet18(x, weights, statistics, training):
    norm = partial(plain_norm, weights=weights, statistics=statistics, training=training)
    stem = norm(F.conv2d(x, next(weights), padding=1)).relu()
    return plain_blocks(stem, weights, (1, 1, 2, 1, 2, 1, 2, 1), norm)


@pytest.mark.parametrize("name, gap", [("ResNet-18", True), ("ResNet-18 w/o GAP", False)])
def test_the_headline_resnets_in_training_and_then_in_a_test(name, gap):
    [row] = [row for row in exp_table7.ROWS if row.name == name]
    net, x = row.model((3, 32, 32), [5]).double(), torch.rand(2, 3, 32, 32, dtype=torch.float64)
    statistics = [s.clone() for s in running_statistics(net)]
    for training in (True, False):
        maps = plain_resnet18(x, net.body.parameters(), iter(statistics), training)
        assert maps.shape == (2, 512, 4, 4)
        torch.testing.assert_close(net.train(training).body(x), maps.mean((2, 3)) if gap else maps.flatten(1))


def test_the_vit():
    net, x = models.vit((3, 8, 8), [5], 16, 24, depth=2).double(), torch.rand(3, 3, 8, 8, dtype=torch.float64)
    for weight in net.parameters():
        weight.data.normal_(std=0.3)  # the class token and the biases start at zero, which would hide them
    weights = net.body.parameters()

    def norm(tokens):
        return standardised(tokens, 2, 1e-6) * next(weights) + next(weights)

    def dense(tokens):
        return tokens @ next(weights).flatten(1).T + next(weights)

    first = next(weights).expand(3, 1, 16)
    tokens = torch.cat([first, dense(F.unfold(x, 4, stride=4).mT)], 1) + next(weights)
    for _ in range(2):
        queries, keys, values = dense(norm(tokens)).view(3, 5, 3, 8, 2).permute(2, 0, 3, 1, 4)
        attended = (queries @ keys.mT / 2**0.5).softmax(3) @ values
        tokens = tokens + dense(attended.transpose(1, 2).flatten(2))
        tokens = tokens + dense(F.gelu(dense(norm(tokens))))
    torch.testing.assert_close(net.body(x), dense(norm(tokens)[:, 0]).tanh())


def plain_backbone(x, weights, strides=(1, 1, 2, 1, 2)):
    kernels = (weight.double() for weight in weights if weight.dim() == 4)
    stem = standardised(F.conv2d(x.double(), next(kernels), stride=2, padding=3)).relu()
    return plain_blocks(F.max_pool2d(stem, 3, stride=2, padding=1), kernels, strides)


def test_the_second_papers_baseline():
    net, x = models.baseline_resnet((3, 64, 64), [5], pretrained()).double(), torch.rand(2, 3, 64, 64)
    maps = plain_backbone(x, pretrained().values(), (1, 1, 2, 1, 2, 1, 2, 1))
    torch.testing.assert_close(net.body(x.double()), maps.mean((2, 3)))


@pytest.mark.parametrize("name", ["tree, CIFAR-100", "tree no pretraining, CIFAR-100"])
def test_the_papers_tree_learns_a_root_and_a_child_as_by_hand(name):
    """At its row's settings, but narrow, in double precision, with no block dropped and a task in one batch."""
    [row] = [row for row in exp_tree.ROWS if row.name == name]
    backbone, nodes = [], []

    class Exact(row.model):
        def new_node(self, classes, parent):
            node = super().new_node(classes, parent).double()
            nodes.append([weight.detach().clone().requires_grad_() for weight in node.parameters()])
            return node

    def model(shape, heads):
        tree = Exact(shape, heads, pretrained() if row.weights else None, inner=(4, 4, 4), drop=0)
        tree.backbone.double().register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        start_from = pretrained().values() if row.weights else tree.backbone.parameters()
        backbone[:] = [weight.detach().double().clone().requires_grad_() for weight in start_from if weight.dim() == 4]
        return tree

    training = replace(row.training, batch_size=18, epochs=3)
    method = start(
        partial(row.method, attach="sequence"), model, training, shape=(3, 64, 64), tasks=2, test_per_class=5
    )
    matrix, run = fit(method), method.run

    def logits(split, t):
        maps = plain_backbone(run.feed.prepare(split.images[split.index]), backbone)
        maps = plain_blocks(maps, iter(nodes[0]), [1] * t)  # the child reads the root's first block
        return F.linear(plain_blocks(maps, iter(nodes[t]), (1, 2, 1)).mean((2, 3)), *nodes[t][-2:])

    for t, task in enumerate(run.tasks):
        learning = nodes[t] if row.weights or t else backbone + nodes[t]
        moments = [[0, 0] for _ in learning]
        for step in (1, 2, 3):
            gradients = torch.autograd.grad(F.cross_entropy(logits(task.train, t), task.train.labels), learning)
            for weight, moment, gradient in zip(learning, moments, gradients, strict=True):
                gradient = gradient + 1e-6 * weight.data
                moment[:] = 0.9 * moment[0] + 0.1 * gradient, 0.999 * moment[1] + 0.001 * gradient**2
                mean, square = moment[0] / (1 - 0.9**step), moment[1] / (1 - 0.999**step)
                weight.data -= 1e-4 * mean / (square.sqrt() + 1e-8)
    right = [(logits(task.test, t).argmax(1) == task.test.labels).sum().item() for t, task in enumerate(run.tasks)]
    assert matrix == [[10 * right[0]], [10 * right[0], 10 * right[1]]]
    torch.testing.assert_close([list(node.parameters()) for node in run.net.nodes], nodes, atol=1e-9, rtol=0)
    ours = list(run.net.backbone.parameters())
    torch.testing.assert_close(ours, backbone[: len(ours)], atol=1e-9, rtol=0)


@pytest.mark.parametrize("mirror", [False, True])
def test_cnn_plus_as_one_set_of_filters_on_the_image_and_on_its_mirror_image(mirror):
    net = models.cnn_plus((3, 32, 32), [5], (4, 6, 8), dropout=0, gain=3, mirror=mirror).double()
    x, read = torch.rand(3, 3, 32, 32).double(), []
    around = F.pad(x, (1, 1, 1, 1), value=torch.nan).unfold(2, 3, 1).unfold(3, 3, 1).nanmean((4, 5))
    edges = x - 0.85 * around
    maps = standardised(edges - 0.7 * edges.mean(1, keepdim=True), (1, 2, 3))
    maps = torch.cat([maps, maps.flip(3)]) if mirror else maps
    for weight in net.body.parameters():
        if weight.shape[1] > maps.shape[1]:  # each side also reads the other's maps
            maps = torch.cat([maps, maps.roll(3, 0).flip(3)], 1)
        maps = F.conv2d(maps, weight, padding=1).unfold(2, 2, 2).unfold(3, 2, 2).amax((4, 5))
        maps = F.gelu(standardised(maps, (0, 2, 3)))
        side = maps.shape[2] // 4
        cells = sum(maps.split(3)).unfold(2, side, side).unfold(3, side, side).mean((4, 5))
        read.append(standardised(cells.movedim(1, 3).flatten(1), 1))
    features = torch.cat(read[1:], 1)
    torch.testing.assert_close(net.body(x), 3 * features / features.shape[1] ** 0.5)
    assert not net(x, 0).any()


@given(st.sampled_from([1, 3]), st.integers(1, 5), st.integers(1, 3), st.booleans())
def test_cnn_plus_cannot_tell_left_from_right(colours, eighths, maps, contrast):
    shape = (colours, 8 * eighths + 8, 8 * eighths + 8)
    body = models.cnn_plus(shape, [2], (2, 6, 4), maps, contrast=contrast).body.double()
    x = torch.rand(2, *shape).double()
    body(x)  # so that BN has statistics of its own
    torch.testing.assert_close(body.eval()(x.flip(3)), body(x))


def test_cnn_plus_keeps_to_the_papers_rules():
    row = exp_cnn_plus.ROWS[0]
    net, training = row.model((3, 32, 32), [5] * 20), row.training
    filters, heads = 9 * (32 * 3 + 32 * 64 + 192 * 64), 100 * (16 * (32 + 192) + 1)
    assert sum(weight.numel() for weight in net.parameters() if weight.requires_grad) == filters + heads == 488_388
    assert (row.benchmark, row.method, row.weights, training.epochs) == (SPLIT_CIFAR100, Method, None, 10)
    assert training.lr in (0.001, 0.005, 0.01, 0.05, 0.1) and training.batch_size in (8, 16, 64, 128)
    assert training.lr_decay in (1, 0.8) and training.momentum in (0, 0.8) and training.weight_decay in (0, 1e-4)
    assert all(step.benchmark.holdout for step in exp_cnn_plus.ROWS[1:])


@pytest.mark.parametrize(
    "keywords, cause", [({"maps": 4}, "4 of 3"), ({"maps": 0}, "0 of 3"), ({"channels": (4, 5)}, "pairs")]
)
def test_cnn_plus_refuses_what_it_cannot_build(keywords, cause):
    with pytest.raises(InputError, match=cause):
        models.cnn_plus((3, 32, 32), [5], **keywords)
