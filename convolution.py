"""Convolutions for a CPU, where oneDNN's are slow or unsafe. The results are the same up to rounding.

oneDNN repacks the weights on every call, which is slow for a wide layer on a small map. A channels-last weight
already is the matrix that one product needs.
"""

from typing import Any

import torch
import torch.nn.functional as F
import torch.nn.grad
from torch import Tensor, nn

MIN_WEIGHTS = 2**18  # a smaller layer is repacked faster than Python gets through the steps below
MAX_POSITIONS = 512  # output positions in a batch, above which repacking pays for itself
MIN_IMAGES = 64  # in a batch, from which `dense` saves more than it spends on its matrix
VECTOR = 16  # floats in the widest register


class Product(torch.autograd.Function):
    """A 3×3 convolution with padding 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        patches = padded.unfold(1, 3, stride).unfold(2, 3, stride).permute(0, 1, 2, 4, 5, 3).flatten(3)
        matrix = weight.permute(0, 2, 3, 1).flatten(1)
        ctx.save_for_backward(x, weight, patches, matrix)
        ctx.stride, ctx.padded = stride, padded.shape
        return F.linear(patches, matrix, bias).permute(0, 3, 1, 2).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None, None]:
        (x, weight, patches, matrix), stride = ctx.saved_tensors, ctx.stride
        rows, channels = gradients[0].permute(0, 2, 3, 1).flatten(0, 2), ctx.padded[3]
        of_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        if torch.is_grad_enabled():  # under `create_graph`, which cannot follow `patches` and `matrix` to their sources
            of_x = torch.nn.grad.conv2d_input(x.shape, weight, gradients[0], stride, 1)
            return of_x, torch.nn.grad.conv2d_weight(x, weight.shape, gradients[0], stride, 1), of_bias, None
        of_weight = (rows.T @ patches.flatten(0, 2)).view(-1, 3, 3, channels).permute(0, 3, 1, 2)
        if not ctx.needs_input_grad[0]:
            return None, of_weight, of_bias, None
        of_padded = rows.new_zeros(ctx.padded)
        places = of_padded.unfold(1, 3, stride).unfold(2, 3, stride).movedim((4, 5), (0, 1))
        of_patches = (rows @ matrix).view(*patches.shape[:3], 9, channels).unbind(3)
        for place, part in zip((place for line in places for place in line), of_patches, strict=True):
            place.add_(part)  # one kernel position at a time, since the patches overlap
        return of_padded[:, 1:-1, 1:-1].permute(0, 3, 1, 2), of_weight, of_bias, None


def dense(layer: Any, x: Tensor) -> Tensor:
    """A 3×3 convolution with padding 1 of a 2×2 map, as a linear layer. Five of a kernel's nine taps meet padding."""
    pixels = [(0, 0), (0, 1), (1, 0), (1, 1)]
    taps = torch.tensor([3 * (1 + i - a) + 1 + j - b for a, b in pixels for i, j in pixels])  # from (i, j) to (a, b)
    matrix = layer.weight.permute(0, 2, 3, 1).flatten(1, 2).index_select(1, taps).view(-1, 4 * layer.in_channels)
    bias = None if layer.bias is None else layer.bias.repeat_interleave(4)
    y = F.linear(x.permute(0, 2, 3, 1).flatten(1), matrix, bias)
    return y.unflatten(1, (-1, 2, 2)).contiguous(memory_format=torch.channels_last)


def suits(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or layer.weight.numel() < MIN_WEIGHTS or layer.stride not in ((1, 1), (2, 2)):
        return False
    form = (layer.kernel_size, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
    return form == ((3, 3), (1, 1), (1, 1), 1, "zeros")


def convolve(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)` for a layer that `suits`."""
    stride = layer.stride[0]
    tiny = x.shape[2:] == (2 * stride, 2 * stride)  # oneDNN is slow for a 2×2 output at any batch size
    many = x.numel() // layer.in_channels > MAX_POSITIONS * stride**2
    if (many and not tiny) or torch._C._are_functorch_transforms_active():
        return nn.Conv2d.forward(layer, x)
    if tiny and stride == 1 and len(x) >= MIN_IMAGES:
        return dense(layer, x)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return Product.apply(x.to(dtype), layer.weight.to(dtype), bias, stride)


def overruns(layer: nn.Module) -> bool:
    """oneDNN's backward pass corrupts memory for a strided 1×1 layer whose channels-last inputs fill no register."""
    if type(layer) is not nn.Conv2d or layer.in_channels >= VECTOR:
        return False
    return layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.padding in ((0, 0), "valid")


def subsample_first(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)` for a layer that `overruns`."""
    down, across = layer.stride
    return F.conv2d(x[..., ::down, ::across], layer.weight, layer.bias, groups=layer.groups)
