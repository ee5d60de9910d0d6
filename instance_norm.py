"""Instance norm for a CPU in bf16. The results are PyTorch's up to rounding.

PyTorch's own copies each map out of channels-last order, and the next convolution copies it back.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _mean(maps: Tensor) -> Tensor:
    return maps.mean((-2, -1), keepdim=True)


class _Standardise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        y = x.float()
        y -= _mean(y)
        scale = (_mean(y * y) + eps).rsqrt()
        ctx.save_for_backward(x, y.mul_(scale), scale)
        ctx.eps = eps
        return y.bfloat16()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        x, y, scale = ctx.saved_tensors
        if torch.is_grad_enabled():  # under `create_graph`, which cannot follow `y` and `scale` to their source
            return torch.autograd.grad(F.instance_norm(x, eps=ctx.eps), x, gradients, create_graph=True)[0], None
        of_x = gradients[0].float()
        along = _mean(of_x * y)
        return of_x.sub_(_mean(of_x)).addcmul_(y, along, value=-1).mul_(scale).bfloat16(), None


def only_standardises(layer: nn.Module) -> bool:
    stock = type(layer) is nn.InstanceNorm2d and "forward" not in vars(layer)
    return stock and not (layer.affine or layer.track_running_stats)


def standardise(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)` for a layer that `only_standardises`. PyTorch refuses a map of one pixel, and still does."""
    usual = x.dtype == torch.bfloat16 and x.dim() == 4 and x.shape[2] * x.shape[3] > 1
    if not usual or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return nn.InstanceNorm2d.forward(layer, x)
    return _Standardise.apply(x, layer.eps)
