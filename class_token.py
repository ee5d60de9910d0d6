"""A ViT's forward pass with less work: only the class token leaves the last layer, and attention copies no tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.vision_transformer import Encoder, EncoderBlock, MLPBlock, VisionTransformer

ATTENTION = (nn.MultiheadAttention, nn.modules.linear.NonDynamicallyQuantizableLinear)
KNOWN = (Encoder, nn.Sequential, EncoderBlock, MLPBlock, nn.LayerNorm, nn.Linear, nn.GELU, nn.Dropout, *ATTENTION)


def is_vit(module: nn.Module) -> bool:
    return type(module) is VisionTransformer


def _is_plain(part: Any) -> bool:
    """A hook or a user's layer may want every token, and dropout would draw other numbers."""
    hooks = part._forward_hooks, part._forward_pre_hooks, part._backward_hooks, part._backward_pre_hooks
    if type(part) not in KNOWN or any(hooks) or "forward" in vars(part):
        return False
    if type(part) is nn.MultiheadAttention:
        usual = part.batch_first and part.in_proj_bias is not None and part.bias_k is None
        return usual and not (part.add_zero_attn or part.dropout)
    return not getattr(part, "p", 0) and len(getattr(part, "normalized_shape", ())) < 2


def _attend(attention: Any, tokens: Tensor) -> Tensor:
    """Each head's result, for every token."""
    pairs = zip(attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3), strict=True)
    heads = [F.linear(tokens, *pair).unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for pair in pairs]
    return F.scaled_dot_product_attention(*heads).transpose(1, 2)


def _attend_first(attention: Any, tokens: Tensor) -> Tensor:
    """`_attend` for the first token, with no keys or values: q·(Kx) is (Kᵀq)·x, and a mean of Vx is V of the mean.

    The keys' bias adds the same to every score, which the softmax ignores.
    """
    weights = attention.in_proj_weight.unflatten(0, (3, attention.num_heads, -1))
    (to_query, to_key, to_value), biases = weights, attention.in_proj_bias.view(weights.shape[:3])
    query = torch.einsum("ni,hoi->nho", tokens[:, 0], to_query) + biases[0]
    scores = torch.einsum("nho,hoi->nhi", query / attention.head_dim**0.5, to_key) @ tokens.mT
    return (torch.einsum("nhi,hoi->nho", scores.softmax(2) @ tokens, to_value) + biases[2])[:, None]


def _layer(block: Any, x: Tensor, attend: Callable[[Any, Tensor], Tensor]) -> Tensor:
    heads = attend(block.self_attention, block.ln_1(x))
    x = x[:, : heads.shape[1]] + block.dropout(block.self_attention.out_proj(heads.flatten(2)))
    return x + block.mlp(block.ln_2(x))


def skip_patches(vit: Any, images: Tensor) -> Tensor:
    """`vit(images)` for a module that `is_vit`."""
    encoder = vit.encoder
    if not all(map(_is_plain, encoder.modules())) or set(map(type, encoder.layers)) != {EncoderBlock}:
        return VisionTransformer.forward(vit, images)
    *blocks, last = encoder.layers
    x = torch.cat([vit.class_token.expand(len(images), -1, -1), vit._process_input(images)], 1) + encoder.pos_embedding
    x = encoder.dropout(x)
    for block in blocks:
        x = _layer(block, x, _attend)
    return vit.heads(encoder.ln(_layer(last, x, _attend_first))[:, 0])
