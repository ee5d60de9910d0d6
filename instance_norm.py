"""Instance norm for a CPU, where PyTorch's is slow and can give a single image a wrong gradient.

PyTorch's own copies each map out of channels-last order, and the next convolution copies it back.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _mean(maps: Tensor) -> Tensor:
    return maps.mean((-2, -1), keepdim=True)


def _guarded(y: Tensor) -> Tensor:
    """`y`, whose gradient is made contiguous. For one image, PyTorch's instance norm misreads a channels-last one."""
    return y.flatten().view_as(y)


class _Standardise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        y = x.to(torch.promote_types(x.dtype, torch.float32))
        y = y - _mean(y)
        scale = (_mean(y * y) + eps).rsqrt()
        ctx.save_for_backward(x, y.mul_(scale), scale)
        ctx.eps = eps
        return y.to(x.dtype, copy=True)  # an in-place ReLU must not reach the saved `y`

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        x, y, scale = ctx.saved_tensors
        if torch.is_grad_enabled():  # under `create_graph`, which cannot follow `y` and `scale` to their source
            again = _guarded(F.instance_norm(x, eps=ctx.eps))
            return torch.autograd.grad(again, x, gradients, create_graph=True)[0], None
        of_x = gradients[0].to(y.dtype)
        along = _mean(of_x * y)
        return (of_x - _mean(of_x)).addcmul_(y, along, value=-1).mul_(scale).to(x.dtype), None


def is_instance_norm(layer: nn.Module) -> bool:
    return type(layer) is nn.InstanceNorm2d and "forward" not in vars(layer)


def standardise(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)` for a layer that `is_instance_norm`. PyTorch refuses a map of one pixel, and still does."""
    plain = not (layer.affine or layer.track_running_stats) and x.dim() == 4 and x.shape[2] * x.shape[3] > 1
    faster = x.dtype == torch.bfloat16 or layer.training
    if plain and faster and not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()):
        return _Standardise.apply(x, layer.eps)
    return _guarded(nn.InstanceNorm2d.forward(layer, x))
