import copy
import importlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, same
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import convolution
import flags
import instance_norm
import models
import plan
from hardware import Hardware, in_memory_order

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
}


@pytest.mark.parametrize(
    "script", sorted(path.stem for path in ROOT.glob("exp_table*.py") if path.stem != "exp_table9")
)
def test_parameter_counts_are_the_published_ones(script):
    table = importlib.import_module(script).TABLE
    for entry in plan.entries(table, flags.parse(table, [])):
        row, millions = entry.row, entry.size.params / 1e6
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


@given(st.integers(1, 3), st.integers(1, 7), st.integers(1, 7), st.sampled_from([1, 2]), st.booleans())
def test_the_matrix_product_is_the_convolution(images, height, width, stride, bias):
    layer = nn.Conv2d(2, 3, 3, stride, 1, bias=bias).double().to(memory_format=torch.channels_last)
    x = torch.randn(images, 2, height, width, dtype=torch.double, requires_grad=True)
    ours, theirs = (y.relu_() for y in (convolution.convolve(layer, x), layer(x)))
    inputs, weights = [x, *layer.parameters()], torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, weights), torch.autograd.grad(theirs, inputs, weights))


@given(st.integers(1, 7), st.sampled_from([1, 2]), st.booleans(), st.booleans())
def test_the_matrix_product_has_the_convolutions_second_derivatives(size, stride, bias, first_layer):
    layer = nn.Conv2d(2, 3, 3, stride, 1, bias=bias).double().to(memory_format=torch.channels_last)
    x = torch.randn(2, 2, size, size, dtype=torch.double, requires_grad=not first_layer)
    inputs = [*layer.parameters(), *([] if first_layer else [x])]

    def of_a_gradient_penalty(y):
        gradients = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)

    torch.testing.assert_close(of_a_gradient_penalty(convolution.convolve(layer, x)), of_a_gradient_penalty(layer(x)))


@given(st.sampled_from([63, 64, 129, 600]), st.sampled_from([(2, 1), (4, 2), (2, 2), (3, 1)]), st.booleans())
def test_a_large_batch_of_tiny_maps_has_the_convolutions_values_and_derivatives(images, form, bias):
    size, stride = form
    layer = nn.Conv2d(2, 3, 3, stride, 1, bias=bias).double().to(memory_format=torch.channels_last)
    x = torch.randn(images, 2, size, size, dtype=torch.double, requires_grad=True)
    inputs = [x, *layer.parameters()]

    def derivatives(y):
        total = y.relu_().sin().sum()
        plain = torch.autograd.grad(total, inputs, retain_graph=True)
        first = torch.autograd.grad(total, inputs, create_graph=True)
        return y, plain, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    torch.testing.assert_close(derivatives(convolution.convolve(layer, x)), derivatives(layer(x)))


def test_a_large_batch_of_two_by_two_maps_multiplies_no_padding():
    layer, x = nn.Conv2d(2, 3, 3, padding=1), torch.randn(256, 2, 2, 2)
    with FlopCounterMode(display=False) as counter, Hardware(precision="bf16").autocast():
        y = convolution.convolve(layer, x)
    assert counter.get_total_flops() == 2 * 256 * (2 * 4) * (3 * 4)
    assert y.dtype == torch.bfloat16 and y.is_contiguous(memory_format=torch.channels_last)


def test_a_tuned_network_gives_torch_func_each_images_gradient():
    net, x = models.cnn((3, 8, 8), [5], 4), torch.randn(2, 1, 3, 8, 8)
    weights = dict(net.body.named_parameters())
    gradient = torch.func.grad(lambda w, image: torch.func.functional_call(net.body, w, image).sum())
    with Hardware().tuned([net.body]):
        found = torch.func.vmap(gradient, (None, 0))(weights, x)
    for index, image in enumerate(x):
        expected = torch.autograd.grad(net.body(image).sum(), [*weights.values()])
        torch.testing.assert_close([each[index] for each in found.values()], list(expected), atol=1e-4, rtol=1e-4)


@given(st.integers(1, 15), st.integers(1, 33), st.sampled_from([2, 4, (1, 3)]), st.booleans())
def test_a_narrow_strided_projection_avoids_onednns_faulty_kernel(channels, size, stride, bias):
    plain = nn.Conv2d(channels, 16, 1, stride, bias=bias)
    placed = copy.deepcopy(Hardware().place(copy.deepcopy(plain)))  # a method may copy the network
    assert placed.forward.func is convolution.subsample_first
    x = torch.randn(2, channels, size, 32).to(memory_format=torch.channels_last).requires_grad_()
    ours, theirs = placed(x), plain.double()(x.double())
    weights = torch.randn_like(ours)
    found = [ours, *torch.autograd.grad(ours, [x, *placed.parameters()], weights)]
    expected = [theirs, *torch.autograd.grad(theirs, [x, *plain.parameters()], weights.double())]
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-3, rtol=1e-4)


def standardised(x, eps=1e-5):
    return (x - x.mean((2, 3), keepdim=True)) / (x.var((2, 3), correction=0, keepdim=True) + eps).sqrt()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("graph", [False, True])
def test_instance_norm_gives_one_image_the_right_gradient(graph, affine, training):
    layer = Hardware().place(nn.InstanceNorm2d(3, affine=affine)).train(training)
    x, weights = (torch.randn(1, 3, 4, 4).to(memory_format=torch.channels_last) for _ in range(2))
    found = torch.autograd.grad(layer(x.requires_grad_()), [x, *layer.parameters()], weights, create_graph=graph)
    of_parameters = [(standardised(x) * weights).sum((0, 2, 3)), weights.sum((0, 2, 3))] if affine else []
    torch.testing.assert_close(list(found), [*torch.autograd.grad(standardised(x), x, weights), *of_parameters])


@pytest.mark.parametrize("training", [False, True])
def test_instance_norm_gives_one_image_the_right_second_derivative(training):
    x = torch.randn(1, 3, 4, 4, dtype=torch.double).to(memory_format=torch.channels_last).requires_grad_()
    weights = torch.randn_like(x)

    def of_a_gradient_penalty(norm):
        [gradient] = torch.autograd.grad((weights * norm(x)).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    layer = Hardware().place(nn.InstanceNorm2d(3)).train(training)
    torch.testing.assert_close(of_a_gradient_penalty(layer), of_a_gradient_penalty(standardised))


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("norm", ["batch", "group", "layer", "instance"])
def test_placing_a_network_keeps_one_images_gradient(norm, activation):
    """As EWC's Fisher takes it."""
    net, x = models.cnn((3, 32, 32), [5], 1, norm=norm, activation=activation).eval(), torch.randn(1, 3, 32, 32)
    placed, exact = Hardware().place(copy.deepcopy(net)), net.double()
    found = torch.autograd.grad(placed(x.to(memory_format=torch.channels_last), 0)[0, 1], [*placed.parameters()])
    expected = torch.autograd.grad(exact(x.double(), 0)[0, 1], [*exact.parameters()])
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-4, rtol=1e-3)


def bf16_maps(*shape):
    return (3 * torch.randn(shape) + 2).bfloat16().to(memory_format=torch.channels_last).requires_grad_()


@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 6), st.integers(2, 6), st.sampled_from([1e-5, 0.5]))
def test_instance_norm_in_bf16_is_the_exact_one_rounded_once(images, channels, height, width, eps):
    plain, x = nn.InstanceNorm2d(channels, eps), bf16_maps(images, channels, height, width)
    placed = copy.deepcopy(Hardware(precision="bf16").place(copy.deepcopy(plain)))  # as LwF copies its teacher
    assert placed.forward.func is instance_norm.standardise
    exact, weights = x.detach().double().requires_grad_(), torch.randn_like(x)
    ours, theirs = placed(x).relu_(), plain(exact).relu_()
    found = [ours, *torch.autograd.grad(ours, x, weights)]
    expected = [theirs, *torch.autograd.grad(theirs, exact, weights.double())]
    assert ours.dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-4, rtol=2**-8)


@given(st.integers(1, 3), st.integers(1, 20), st.integers(2, 6), st.sampled_from([1e-5, 0.5]))
def test_instance_norm_in_fp32_training_is_the_exact_one_and_changes_no_input(images, channels, size, eps):
    layer, x = nn.InstanceNorm2d(channels, eps), bf16_maps(images, channels, size, size).detach().float()
    exact, weights = x.double().requires_grad_(), torch.randn_like(x)
    exact_weights = weights.double()
    ours = Hardware().place(layer)(x.requires_grad_()).mul_(2)
    theirs = standardised(exact, eps) * 2
    found = [ours, *torch.autograd.grad(ours, x, weights), x, weights]
    expected = [theirs, *torch.autograd.grad(theirs, exact, exact_weights), exact, exact_weights]
    assert ours.dtype == torch.float32
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-4, rtol=1e-4)


def test_instance_norm_in_bf16_serves_second_derivatives_and_torch_func():
    plain, x, weights = nn.InstanceNorm2d(3), bf16_maps(2, 3, 4, 4), torch.randn(2, 3, 4, 4)

    def derivatives(layer):
        [first] = torch.autograd.grad((layer(x) * weights).sum(), x, create_graph=True)
        [second] = torch.autograd.grad(first.float().square().sum(), x)
        return first, second, torch.func.grad(lambda x: (layer(x) * weights).sum())(x.detach())

    torch.testing.assert_close(derivatives(Hardware(precision="bf16").place(copy.deepcopy(plain))), derivatives(plain))


@pytest.mark.parametrize("options", [{"affine": True}, {"track_running_stats": True}])
def test_any_other_instance_norm_gives_pytorchs_values_and_statistics(options):
    plain, x = nn.InstanceNorm2d(3, **options), torch.randn(2, 3, 4, 4)
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    placed = Hardware().place(copy.deepcopy(plain))
    torch.testing.assert_close([placed(x), placed.state_dict()], [plain(x), plain.state_dict()], atol=0, rtol=0)


def test_instance_norm_in_bf16_refuses_one_pixel_and_leaves_a_tests_fp32_input_alone():
    placed, x = Hardware(precision="bf16").place(nn.InstanceNorm2d(3)).eval(), torch.randn(2, 3, 4, 4)
    assert torch.equal(placed(x), F.instance_norm(x.clone()))
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        placed(bf16_maps(2, 3, 1, 1))


def test_plain_attention_in_bf16_is_as_near_fp32_as_the_fused_one():
    net, x, weights = models.vit((3, 8, 8), [5], 16, 32, depth=2), torch.randn(4, 3, 8, 8), torch.randn(4, 5)
    hardware = Hardware(precision="bf16")

    def gradient(bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            total = (net(x, 0) * weights).sum()
        return torch.cat([part.flatten() for part in torch.autograd.grad(total, [*net.parameters()])])

    with hardware.tuned([net.body]):
        assert not torch.backends.cuda.flash_sdp_enabled()  # the CPU's switch too
        plain = gradient(True)
    assert torch.backends.cuda.flash_sdp_enabled()
    fused, exact = gradient(True), gradient(False)
    assert (plain - exact).norm() < 1.5 * (fused - exact).norm() < 0.1 * exact.norm()


def test_tuning_takes_the_wide_layers_and_leaves_the_model_plain():
    net = models.cnn((3, 32, 32), [5], 4)
    with Hardware().tuned([net.body]):
        assert ["forward" in vars(layer[0]) for layer in net.body[:3]] == [False, True, True]
    assert not any("forward" in vars(module) for module in net.modules())


@pytest.mark.parametrize("kind", [torch.optim.Adam, partial(torch.optim.SGD, momentum=0.8)])
def test_an_update_in_memory_order_leaves_the_same_weights_and_state(kind):
    net = Hardware().place(models.cnn((3, 8, 8), [2], 1, skip=True))
    plain = copy.deepcopy(net)
    ours, theirs = (kind(each.parameters(), lr=0.01, weight_decay=0.1, fused=True) for each in (net, plain))
    for x in torch.rand(3, 2, 3, 8, 8):
        for each in (net, plain):
            each.zero_grad()
            each(x, 0).square().sum().backward()
        with in_memory_order(ours, list(net.parameters())):
            assert all(p.grad.is_contiguous() for p in net.parameters())
            ours.step()
        theirs.step()
    assert same(net, plain)
    assert all(same(ours.state[p], theirs.state[q]) for p, q in zip(net.parameters(), plain.parameters(), strict=True))
