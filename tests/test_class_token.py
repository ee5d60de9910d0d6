import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import models
from hardware import Hardware


def small_vit(depth=2, attention_heads=4, pre_logits=True):
    torch.manual_seed(0)
    body = models.vit((3, 8, 8), [5], 16, 24, depth, attention_heads, pre_logits=pre_logits).body.double()
    for weight in body.parameters():
        weight.data.normal_(std=0.3)  # the class token and the biases start at zero, which would hide them
    return body


def output_and_gradients(body, x):
    torch.manual_seed(1)
    y = body(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, *body.parameters()])


def images(count=3):
    return torch.rand(count, 3, 8, 8, dtype=torch.double, requires_grad=True)


@given(st.integers(1, 4), st.integers(1, 3), st.sampled_from([1, 2, 16]), st.booleans())
def test_the_shortcut_has_torchvisions_output_and_gradients(count, depth, attention_heads, pre_logits):
    body, x = small_vit(depth, attention_heads, pre_logits), images(count)
    with Hardware().tuned([body]):
        found = output_and_gradients(body, x)
    torch.testing.assert_close(found, output_and_gradients(body, x), atol=1e-11, rtol=1e-9)


def test_the_last_layer_multiplies_one_token_by_its_weights():
    body = small_vit(depth=1, pre_logits=False)
    with Hardware().tuned([body]), FlopCounterMode(display=False) as counter:
        body(images(1))
    patches, attention, scores_and_means, mlp = 4 * 48 * 16, 4 * 16 * 16, 2 * 4 * 5 * 16, 2 * 16 * 24
    assert counter.get_total_flops() == 2 * (patches + attention + scores_and_means + mlp)


def test_the_shortcut_in_bf16_is_near_the_exact_output():
    body, x, hardware = small_vit(), images(), Hardware(precision="bf16")
    exact = body(x)
    with hardware.tuned([body.float()]), hardware.autocast():
        torch.testing.assert_close(body(x.float()), exact, check_dtype=False, atol=0.02, rtol=0)


def test_a_copy_made_in_training_keeps_its_own_weights():
    body, x = small_vit(), images()
    expected = body(x)
    with Hardware().tuned([body]):
        teacher = copy.deepcopy(body)
    body.class_token.data.zero_()
    torch.testing.assert_close(teacher(x), expected)


def attention(**options):
    return nn.MultiheadAttention(16, 4, **{"batch_first": True} | options).double()


def mix(_, inputs, tokens):
    return tokens + tokens.mean(1, keepdim=True)


EDITS = {
    "a hook": lambda encoder: encoder.register_forward_hook(mix),
    "a hook on a layer": lambda encoder: encoder.layers[-1].mlp.register_forward_hook(mix),
    "a forward": lambda encoder: setattr(encoder.layers[-1].dropout, "forward", lambda x: x.flip(1)),
    "a layer that mixes tokens": lambda encoder: setattr(encoder, "ln", nn.Softmax(1)),
    "a norm over all tokens": lambda encoder: setattr(encoder, "ln", nn.LayerNorm((5, 16)).double()),
    "an added layer": lambda encoder: encoder.layers.append(nn.GELU()),
    "dropout": lambda encoder: setattr(encoder.dropout, "p", 0.5),
    "a layer in place of dropout": lambda encoder: setattr(encoder, "dropout", nn.LayerNorm(16).double()),
    "a layer after attention": lambda encoder: setattr(encoder.layers[0], "dropout", nn.GELU()),
} | {
    f"attention with {options}": lambda e, options=options: setattr(e.layers[0], "self_attention", attention(**options))
    for options in [{"dropout": 0.5}, {"bias": False}, {"add_bias_kv": True}, {"add_zero_attn": True}]
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_vit_computes_what_its_author_wrote(edit):
    body, x = small_vit(), images()
    with Hardware().tuned([body]):
        EDITS[edit](body.encoder)
        found = output_and_gradients(body, x)
    torch.testing.assert_close(found, output_and_gradients(body, x))
