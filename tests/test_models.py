import copy
import importlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import models
from continual_tables.device.hardware import Hardware
from continual_tables.tables import flags, plan

# Rows whose published count fits no reading of their name, with the count of what the name says.
EXCEPTIONS = {
    ("table1", "WRN-28-2"): 1.48,
    ("table2", "ViT-Base"): 86.57,
    ("table2", "ViT-Large"): 304.33,
    ("table5", "CNN x4 (16x) + GAP"): 20.0,
    ("table7", "CNN x4 + BN + MaxPool + Skip"): 2.37,
    ("table7", "CNN x8 + BN + MaxPool + Skip"): 7.82,
    ("table11", "CNN x4, cumulative"): 1.56,  # not a published row
    ("table11", "CNN x8"): 6.07,
    ("table11", "CNN x8 + MaxPool"): 6.07,
    ("table11", "ViT-512/1024"): 8.74,
    ("table11", "CNN x8, shared head"): 5.94,
    ("table11", "CNN x8 + MaxPool, shared head"): 5.94,
    ("table11", "ViT-512/1024, shared head"): 8.73,
}


@pytest.mark.parametrize(
    "script", sorted(path.stem for path in ROOT.glob("exp_table*.py") if path.stem != "exp_table9")
)
def test_parameter_counts_are_the_published_ones(script):
    table = importlib.import_module(script).TABLE
    for entry in plan.entries(table, flags.parse(table, [])):
        row, millions = entry.row, entry.network.params / 1e6
        if expected := EXCEPTIONS.get((table.name, row.name.removesuffix(", replay"))):
            assert millions == pytest.approx(expected, abs=0.01) and row.note, row.name
        else:
            assert round(millions, 2) == pytest.approx(row.published.params, abs=0.1101), row.name


def test_counts_worked_by_hand():
    def count(net):
        return sum(p.numel() for p in net.parameters())

    assert count(models.cnn((3, 32, 32), [5] * 20, 1)) == 28 * 32 + 289 * 64 + 577 * 128 + 2049 * 100 == 298_148
    assert count(models.mlp((1, 28, 28), [10], 128, bn=True)) == 785 * 128 + 129 * 128 + 129 * 10 + 4 * 128


FAMILIES = [
    partial(models.mlp, width=16, depth=3, bn=True),
    partial(models.cnn, width=1, deep=True, bn=True, pool="max", skip=True),
    partial(models.cnn, width=1, pool="avg", gap=True, widen_last=2),
    partial(models.imagenet_cnn, width=1, bn=True, pool="max", skip=True),
    partial(models.resnet, depth=18, gap=False),
    partial(models.imagenet_resnet, depth=50, wide=True),
    partial(models.wrn, depth=16, width=2),
    partial(models.vit, width=16, hidden=32),
    models.baseline_resnet,
]


@pytest.mark.parametrize("model", FAMILIES)
def test_the_body_and_the_current_head_get_gradients(model):
    side = 64 if model is models.baseline_resnet else 16
    net = model((3, side, side), [2, 3, 2])
    F.cross_entropy(net(torch.rand(3, 3, side, side), 1), torch.arange(3)).backward()
    for name, parameter in net.named_parameters():
        if name.startswith(("heads.0", "heads.2")):
            assert parameter.grad is None, name
        else:
            assert parameter.grad.abs().sum() > 0, name


def test_weights_start_from_a_normal_cut_at_two_scales():
    net = models.cnn((3, 32, 32), [5], 4)
    layer, scale = net.body[2][0], 1 / math.sqrt(256 * 9)
    assert layer.weight.abs().max().item() == pytest.approx(2 * scale, rel=1e-3)
    assert layer.weight.std().item() == pytest.approx(0.8796 * scale, rel=5e-3)
    assert not layer.bias.any() and not net.heads[0].bias.any()


def test_each_image_goes_through_its_own_head():
    net, x, heads = models.mlp((1, 2, 2), [2, 3], 4), torch.rand(3, 1, 2, 2), torch.tensor([1, 0, 1])
    logits = net(x, heads)
    torch.testing.assert_close(logits[[0, 2]], net(x, 1)[[0, 2]])
    torch.testing.assert_close(logits[1], F.pad(net(x, 0)[1], (0, 1), value=-math.inf))


NORMS = ["batch", "group", "layer", "instance"]


def standardised(x, eps=1e-5):
    return (x - x.mean((2, 3), keepdim=True)) / (x.var((2, 3), correction=0, keepdim=True) + eps).sqrt()


@given(st.integers(1, 3), st.integers(1, 20), st.integers(2, 6), st.sampled_from([1e-5, 0.5]), st.booleans())
def test_instance_norm_has_the_formulas_values_and_derivatives(images, channels, size, eps, affine):
    layer = models.InstanceNorm(channels, eps, affine=affine).double()
    scale, shift = (nn.init.normal_(p)[:, None, None] for p in layer.parameters()) if affine else (1, 0)
    x = torch.randn(images, channels, size, size).double().to(memory_format=torch.channels_last).requires_grad_()
    inputs, weights = [x, *layer.parameters()], torch.randn_like(x)

    def derivatives(y):
        first = torch.autograd.grad((weights * y.mul_(2)).sin().sum(), inputs, create_graph=True)
        return y, first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    torch.testing.assert_close(derivatives(layer(x)), derivatives(standardised(x, eps) * scale + shift))


def test_instance_norm_serves_torch_func():
    x, weights = torch.randn(2, 1, 3, 4, 4), torch.randn(3, 4, 4)

    def by_image(norm):
        return torch.func.vmap(torch.func.grad(lambda image: (norm(image) * weights).sum()))(x)

    torch.testing.assert_close(by_image(models.InstanceNorm(3)), by_image(standardised))


def test_instance_norm_in_bf16_is_the_exact_one_rounded_once_and_refuses_one_pixel():
    x = (3 * torch.randn(2, 5, 3, 3) + 2).bfloat16()
    found = models.InstanceNorm(5)(x)
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.double(), standardised(x.double()), atol=1e-4, rtol=2**-8)
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        models.InstanceNorm(5)(x[:, :, :1, :1])


class Subclass(nn.InstanceNorm2d):
    pass


class Functional(nn.Module):
    def forward(self, x):
        return F.instance_norm(x)


def around(norm):
    layers = [nn.Conv2d(3, 4, 3, 2), norm, nn.GELU(), nn.Conv2d(4, 4, 3, 2), nn.Flatten()]
    return partial(models.classifier, nn.Sequential(*layers))


ONE_IMAGE = {  # and whether a CPU keeps its maps channels-last
    **{f"CNN, {n} norm": (partial(models.cnn, width=1, norm=n, activation="gelu"), True) for n in NORMS},
    "skips": (partial(models.cnn, width=1, skip=True), False),
    "pooled shortcuts": (partial(models.imagenet_cnn, width=1, skip=True, pool="avg"), True),
    "WRN": (partial(models.wrn, depth=10, width=1), True),
    "CNN+": (lambda shape, heads: models.Net(models.cnn_plus(shape, heads).body, shape, heads), True),
    "ViT": (partial(models.vit, width=16, hidden=16, depth=1), True),
    "tree": (partial(models.Tree, inner=(4, 4)), True),
    "PNN": (partial(models.PNN, width=8), True),
    "PyTorch's instance norm": (around(nn.InstanceNorm2d(4)), False),
    "a subclass of it": (around(Subclass(4)), False),
    "its function": (around(Functional()), False),
}


@pytest.mark.parametrize("name", ONE_IMAGE)
def test_placing_a_network_keeps_one_images_gradient_and_patches_no_layer(name):
    """As EWC's Fisher takes it."""
    model, channels_last = ONE_IMAGE[name]
    net, x = model((3, 96, 96), [5]), torch.randn(1, 3, 96, 96)
    if isinstance(net, models.Growing):
        net.grow(5)
    placed, exact = Hardware().place(copy.deepcopy(net.eval())), net.double()
    layout = Hardware().layout(placed)
    assert (layout == torch.channels_last) == channels_last
    assert not any("forward" in vars(layer) for layer in placed.modules())
    found, expected = (
        torch.cat([g.flatten() for g in torch.autograd.grad(each(images, 0)[0, 1], [*each.parameters()])])
        for each, images in ((placed, x.to(memory_format=layout)), (exact, x.double()))
    )
    assert (found - expected).norm() < 5e-3 * expected.norm()


def test_a_mixed_batch_goes_through_heads_that_are_not_plain_layers():
    net = models.mlp((1, 2, 2), [2, 3], width=4)
    net.heads[0].register_forward_hook(lambda _, inputs, logits: 2 * logits)
    x = torch.rand(3, 1, 2, 2)
    padded = torch.cat([net(x, 0), torch.full((3, 1), -torch.inf)], 1)
    torch.testing.assert_close(net(x, torch.tensor([1, 0, 1])), torch.stack([net(x, 1)[0], padded[1], net(x, 1)[2]]))
