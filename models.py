"""Every network.

A model is a function of the input shape and the size of each head: `model((3, 32, 32), [5] * 20)`.
The network it returns is called as `net(images, head)`.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torchvision.models.vision_transformer import interpolate_embeddings
from torchvision.ops import stochastic_depth

from continual_tables.data.weights import Weights, extract, find_backbone, import_timm
from continual_tables.messages import InputError, choose

__all__ = [
    "LDA", "PNN", "Discriminant", "Growing", "InstanceNorm", "Net", "Separate", "Tree", "baseline_resnet", "classifier",
    "cnn", "cnn_plus", "imagenet_cnn", "imagenet_resnet", "mlp", "resnet", "vit", "wrn",
]  # fmt: skip

Shape = tuple[int, int, int]
Model = Callable[..., nn.Module]
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

# ---- Layers and heads ----

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}


class _Standardise(torch.autograd.Function):
    """Each map less its mean, over its deviation. Returning 1 / deviation too gives its gradient a gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        centred = x - x.mean((2, 3), keepdim=True)
        scale = (centred.square().mean((2, 3), keepdim=True) + eps).rsqrt()
        return centred * scale, scale

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (y, scale), (of_y, of_scale) = ctx.saved_tensors, gradients
        along = (of_y * y).mean((2, 3), keepdim=True).addcmul(of_scale, scale, value=1 / y.shape[2:].numel())
        return (of_y - of_y.mean((2, 3), keepdim=True)).addcmul(y, along, value=-1) * scale, None


class InstanceNorm(nn.InstanceNorm2d):
    """PyTorch's own is slow on small maps, and on a CPU gives one channels-last image a wrong gradient."""

    def forward(self, x: Tensor) -> Tensor:
        if self.track_running_stats or x.shape[2:].numel() == 1:  # PyTorch refuses a map of one pixel.
            return super().forward(x.contiguous())
        y, _ = _Standardise.apply(x.to(torch.promote_types(x.dtype, torch.float32)), self.eps)
        if self.affine:
            y = y * self.weight[:, None, None] + self.bias[:, None, None]
        return y.to(x.dtype, copy=True)  # An in-place ReLU must not reach what the backward pass has saved.


def _norm(name: str, channels: int, maps: bool = True) -> nn.Module:
    """For feature maps, or for flat features, whose instance norm is a layer norm with no parameters."""
    layers = {
        "batch": nn.BatchNorm2d if maps else nn.BatchNorm1d,
        "group": partial(nn.GroupNorm, math.gcd(8, channels)),
        "layer": partial(nn.GroupNorm, 1) if maps else nn.LayerNorm,
        "instance": partial(InstanceNorm, affine=True) if maps else partial(nn.LayerNorm, elementwise_affine=False),
        "none": nn.Identity,
    }
    return choose("norm", name, layers)(channels)


def _after_layer(channels: int, maps: bool, bn: bool, norm: str, activation: str, dropout: float) -> list[nn.Module]:
    """The norm, the activation and dropout. `bn` is short for norm="batch"."""
    norm = norm or ("batch" if bn else "none")
    layers = [] if norm == "none" else [_norm(norm, channels, maps)]
    layers.append(choose("activation", activation, _ACTIVATIONS)())
    return [*layers, nn.Dropout(dropout)] if dropout else layers


def _average_pool(x: Tensor, size: int) -> Tensor:
    """As with `ceil_mode=True`, whose gradient Inductor gets wrong where the windows do not fit the map."""
    padding = (0, -x.shape[3] % size, 0, -x.shape[2] % size)
    if not any(padding):
        return F.avg_pool2d(x, size)
    sums, counts = (F.avg_pool2d(F.pad(y, padding), size, divisor_override=1) for y in (x, torch.ones_like(x[:1, :1])))
    return sums / counts


class _AveragePool(nn.AvgPool2d):
    def forward(self, x: Tensor) -> Tensor:
        return _average_pool(x, self.kernel_size)  # type: ignore[arg-type]


def route(logits_of: Callable[[Tensor, int], Tensor], x: Tensor, head: int | Tensor) -> Tensor:
    """Send each row of `x` through its own head. Smaller heads are padded with -inf."""
    if isinstance(head, int):
        return logits_of(x, head)
    parts = {h: logits_of(x[head == h], h) for h in head.unique().tolist()}
    widest = max(parts.values(), key=lambda part: part.shape[1])
    logits = widest.new_full((len(x), widest.shape[1]), -math.inf)
    for h, part in parts.items():
        logits[head == h, : part.shape[1]] = part
    return logits


def _route_at_once(layers: Any, features: Tensor, head: Tensor) -> Tensor:
    """`route` through all heads in one product, so that the shapes do not depend on which heads a batch has."""
    width = max(layer.out_features for layer in layers)
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    if any(layer.out_features < width for layer in layers):
        weights = [F.pad(weight, (0, 0, 0, width - len(weight))) for weight in weights]
        biases = [F.pad(bias, (0, width - len(bias)), value=-math.inf) for bias in biases]
    logits = F.linear(features, torch.cat(weights), torch.cat(biases)).unflatten(1, (len(layers), width))
    return logits.gather(1, head.view(-1, 1, 1).expand(-1, 1, width)).squeeze(1)


def _is_bare(layer: nn.Module) -> bool:
    hooked = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return type(layer) is nn.Linear and layer.bias is not None and not hooked


class Net(nn.Module):
    """A body that turns images into flat features, and linear heads on those features."""

    def __init__(self, body: nn.Module, shape: Shape, heads: Sequence[int]) -> None:
        super().__init__()
        with torch.no_grad():
            self.features = body.eval()(torch.zeros(1, *shape)).shape[1]
        self.body = body.train()
        self.heads = nn.ModuleList(nn.Linear(self.features, classes) for classes in heads)

    def forward(self, x: Tensor, head: int | Tensor) -> Tensor:
        if isinstance(head, Tensor) and all(map(_is_bare, self.heads)):
            return _route_at_once(self.heads, self.body(x), head)
        return route(lambda features, h: self.heads[h](features), self.body(x), head)


def heads_with_gradients(net: nn.Module) -> list[list[nn.Parameter]]:
    """The parameters of each head that the last backward pass has reached."""
    if not isinstance(net, Net):
        return []
    heads = [[p for p in head.parameters() if p.grad is not None] for head in net.heads]
    return [head for head in heads if head]


def changing_parts(net: nn.Module) -> list[nn.Module]:
    """What is worth compiling. A whole multi-head network would be compiled again for every head."""
    part = net.nodes[-1] if isinstance(net, Growing) else net
    if isinstance(part, Net):
        return [part.body]
    return list(part) if isinstance(part, nn.ModuleList) else [part]


def classifier(body: nn.Module, shape: Shape, heads: Sequence[int]) -> Net:
    """A `Net` started as in Architecture Matters: a truncated normal of scale 1/√fan-in, and zero biases."""
    net = Net(body, shape, heads)
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            weight, bias = module.weight, module.bias
        elif isinstance(module, nn.MultiheadAttention):
            weight, bias = module.in_proj_weight, module.in_proj_bias
        else:
            continue
        scale = weight.shape[1:].numel() ** -0.5
        nn.init.trunc_normal_(weight, std=scale, a=-2 * scale, b=2 * scale)
        if bias is not None:
            nn.init.zeros_(bias)
    return net


# ---- Architecture Matters in Continual Learning ----


def mlp(
    shape: Shape,
    heads: Sequence[int],
    width: int,
    depth: int = 2,
    bn: bool = False,
    norm: str = "",
    activation: str = "relu",
    dropout: float = 0.0,
) -> Net:
    body = nn.Sequential(nn.Flatten())
    for inputs in [math.prod(shape)] + [width] * (depth - 1):
        body.extend([nn.Linear(inputs, width), *_after_layer(width, False, bn, norm, activation, dropout)])
    return classifier(body, shape, heads)


def conv_layer(
    inputs: int,
    outputs: int,
    stride: int = 2,
    bn: bool = False,
    pool: str | None = None,
    norm: str = "",
    activation: str = "relu",
    dropout: float = 0.0,
) -> nn.Sequential:
    """Convolution, norm and activation. With `pool` ("max" or "avg"), pooling takes the place of the stride."""
    convolution = nn.Conv2d(inputs, outputs, 3, stride=1 if pool else stride, padding=1)
    layer = nn.Sequential(convolution, *_after_layer(outputs, True, bn, norm, activation, dropout))
    if pool and stride > 1:
        layer.append(choose("pool", pool, {"max": nn.MaxPool2d, "avg": _AveragePool})(stride, ceil_mode=True))
    return layer


class SkipLayers(nn.Module):
    """Three layers, with projections from the image to layer 2's output and from layer 1's to layer 3's."""

    def __init__(self, layers: Sequence[nn.Module], channels: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.skips = nn.ModuleList(nn.Conv2d(channels[i], channels[i + 2], 1, stride=4) for i in range(2))

    def forward(self, x: Tensor) -> Tensor:
        first = self.layers[0](x)
        second = self.layers[1](first) + self.skips[0](x)
        return self.layers[2](second) + self.skips[1](first)


def cnn(
    shape: Shape,
    heads: Sequence[int],
    width: int,
    deep: bool = False,
    bn: bool = False,
    pool: str | None = None,
    skip: bool = False,
    gap: bool = False,
    widen_last: int = 1,
    norm: str = "",
    activation: str = "relu",
    dropout: float = 0.0,
) -> Net:
    """CNN xN for CIFAR: three layers that each halve the map. `deep` follows each with a stride-1 layer."""
    channels = [shape[0], 32 * width, 64 * width, 128 * width * widen_last]
    convolve = partial(conv_layer, bn=bn, norm=norm, activation=activation, dropout=dropout)
    layers = [convolve(channels[i], channels[i + 1], pool=pool) for i in range(3)]
    if deep:
        for layer, size in zip(layers, channels[1:], strict=True):
            layer.extend(convolve(size, size, stride=1))
    body = nn.Sequential(SkipLayers(layers, channels)) if skip else nn.Sequential(*layers)
    if gap:
        body.append(nn.AdaptiveAvgPool2d(1))
    return classifier(body.append(nn.Flatten()), shape, heads)


class PooledShortcut(nn.Module):
    """A layer that halves the map and keeps the width, with a parameter-free shortcut around it."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + _average_pool(x, 2)


def imagenet_cnn(
    shape: Shape,
    heads: Sequence[int],
    width: int,
    bn: bool = False,
    pool: str | None = None,
    skip: bool = False,
    norm: str = "",
    activation: str = "relu",
    dropout: float = 0.0,
) -> Net:
    """CNN xN for ImageNet: three pairs of layers, each of which halves the map."""
    body, inputs = nn.Sequential(), shape[0]
    convolve = partial(conv_layer, bn=bn, pool=pool, norm=norm, activation=activation, dropout=dropout)
    for outputs in (64 * width, 64 * width, 128 * width):
        body.append(convolve(inputs, outputs))
        second = convolve(outputs, outputs)
        body.append(PooledShortcut(second) if skip else second)
        inputs = outputs
    return classifier(body.append(nn.Flatten()), shape, heads)


def resnet_body(net: torchvision.models.ResNet, pool: nn.Module) -> nn.Sequential:
    stem = [net.conv1, net.bn1, net.relu, net.maxpool]
    return nn.Sequential(*stem, net.layer1, net.layer2, net.layer3, net.layer4, pool, nn.Flatten())


def _torchvision_resnet(depth: int, norm: str, wide: bool = False) -> torchvision.models.ResNet:
    names = {d: f"wide_resnet{d}_2" for d in (50, 101)} if wide else {d: f"resnet{d}" for d in (18, 34, 50, 101, 152)}
    return torchvision.models.get_model(choose("ResNet of depth", depth, names), norm_layer=partial(_norm, norm))


def resnet(shape: Shape, heads: Sequence[int], depth: int, gap: bool = True, norm: str = "batch") -> Net:
    """A ResNet for CIFAR: a 3×3 stride-1 stem and no max-pool."""
    net = _torchvision_resnet(depth, norm)
    net.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
    net.maxpool = nn.Identity()
    return classifier(resnet_body(net, net.avgpool if gap else nn.Identity()), shape, heads)


def imagenet_resnet(
    shape: Shape, heads: Sequence[int], depth: int, gap: bool = True, wide: bool = False, norm: str = "batch"
) -> Net:
    """The standard ResNet, or WRN-depth-2. Without `gap`, 4×4 average pooling takes its place."""
    net = _torchvision_resnet(depth, norm, wide)
    if wide:
        for block in [*net.layer1, *net.layer2, *net.layer3, *net.layer4]:
            block.conv3 = nn.Sequential(nn.Dropout(0.1), block.conv3)
    return classifier(resnet_body(net, net.avgpool if gap else _AveragePool(4, ceil_mode=True)), shape, heads)


class WideBlock(nn.Module):
    """The pre-activation block of Wide Residual Networks."""

    def __init__(self, inputs: int, outputs: int, stride: int, norm: str = "batch") -> None:
        super().__init__()
        self.activate = nn.Sequential(_norm(norm, inputs), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            _norm(norm, outputs),
            nn.ReLU(inplace=True),
            nn.Dropout(0.1),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        )
        self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.residual(activated) + (x if self.project is None else self.project(activated))


def wrn(shape: Shape, heads: Sequence[int], depth: int, width: int, norm: str = "batch") -> Net:
    if depth < 10 or (depth - 4) % 6:
        raise InputError(f"There is no WRN of depth {depth}. Use 10, 16, 22 or another of the form 6n + 4.")
    inputs = 16 * width
    body = nn.Sequential(nn.Conv2d(shape[0], inputs, 3, padding=1, bias=False))
    for outputs in (16 * width, 32 * width, 64 * width):
        for _ in range((depth - 4) // 6):
            body.append(WideBlock(inputs, outputs, stride=outputs // inputs, norm=norm))
            inputs = outputs
    body.extend(nn.Sequential(_norm(norm, inputs), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    return classifier(body, shape, heads)


def vit(
    shape: Shape,
    heads: Sequence[int],
    width: int,
    hidden: int,
    depth: int = 4,
    attention_heads: int = 8,
    patch: int = 4,
    pre_logits: bool = True,
) -> Net:
    if width % attention_heads:
        raise InputError(f"{attention_heads} attention heads do not divide a width of {width}. Change either.")
    body = torchvision.models.VisionTransformer(
        shape[1], patch, depth, attention_heads, width, hidden, representation_size=width if pre_logits else None
    )
    body.heads.head = nn.Identity()
    return classifier(body, shape, heads)


# ---- Ours, under that paper's rules ----


class MirrorLayer(nn.Module):
    """Convolution, max pooling, BN with no scale or shift, and GELU.

    With `mirror`, the second half of the filters is the first half flipped, and the halves share their BN. Flipping the
    image then flips the maps and swaps their halves. `halves` says that the input has such halves too.
    """

    def __init__(self, inputs: int, outputs: int, mirror: bool, halves: bool) -> None:
        super().__init__()
        self.mirror, self.swap, filters = mirror, inputs // 2 if halves else 0, outputs // 2 if mirror else outputs
        self.filters = nn.Conv2d(inputs, filters, 3, bias=False)
        self.bn = nn.BatchNorm1d(filters, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.filters.weight
        if self.mirror:
            weight = torch.cat([weight, weight.roll(self.swap, 1).flip(3)])
        pixels = F.max_pool2d(F.conv2d(x, weight, padding=1), 2).permute(0, 2, 3, 1)
        return F.gelu(self.bn(pixels.reshape(-1, self.bn.num_features))).view(pixels.shape).permute(0, 3, 1, 2)


def local_contrast(x: Tensor) -> Tensor:
    """A rough whitening: each value loses most of its 3×3 neighbourhood's mean, and then of its pixel's grey."""
    x = x - 0.85 * F.avg_pool2d(x.contiguous(), 3, stride=1, padding=1, count_include_pad=False)
    x = x - 0.7 * x.mean(1, keepdim=True)
    return F.layer_norm(x, x.shape[1:]).contiguous(memory_format=torch.channels_last)


class PlusBody(nn.Module):
    def __init__(
        self, channels: Sequence[int], maps: int, dropout: float, gain: float, mirror: bool, contrast: bool
    ) -> None:
        super().__init__()
        self.maps, self.dropout, self.gain, self.mirror, self.contrast = maps, dropout, gain, mirror, contrast
        self.layers = nn.ModuleList(
            MirrorLayer(inputs, outputs, mirror, halves=k > 0) for k, (inputs, outputs) in enumerate(pairwise(channels))
        )

    def read(self, x: Tensor) -> Tensor:
        x = F.adaptive_avg_pool2d(x, 4)
        if self.mirror:
            plain, flipped = x.chunk(2, 1)
            x = plain + flipped.flip(3)
        x = x.permute(0, 2, 3, 1).flatten(1)
        return F.layer_norm(x, x.shape[1:])

    def forward(self, x: Tensor) -> Tensor:
        outputs = [local_contrast(x) if self.contrast else x]
        for layer in self.layers:
            outputs.append(layer(outputs[-1]))
        features = torch.cat([self.read(maps) for maps in outputs[-self.maps :]], 1)
        return F.dropout(features, self.dropout, self.training) * (self.gain / math.sqrt(features.shape[1]))


def cnn_plus(
    shape: Shape,
    heads: Sequence[int],
    channels: Sequence[int] = (64, 64, 384),
    maps: int = 2,
    dropout: float = 0.5,
    gain: float = 40.0,
    mirror: bool = True,
    contrast: bool = True,
) -> Net:
    """CNN+. The heads start at zero, and read the last `maps` layers at 4×4, scaled to a vector of length `gain`."""
    if not 1 <= maps <= len(channels):
        raise InputError(f"The heads cannot read {maps} of {len(channels)} layers. Change maps or channels.")
    if mirror and any(width % 2 for width in channels):
        raise InputError(f"Mirrored filters come in pairs. Make each of the channels {tuple(channels)} even.")
    net = classifier(PlusBody([shape[0], *channels], maps, dropout, gain, mirror, contrast), shape, heads)
    for weight in net.heads.parameters():
        nn.init.zeros_(weight)
    return net


# ---- Any classifier of torchvision or timm as the body ----


class _Frozen(nn.Sequential):
    """A fixed function: it learns nothing, and neither do its BN statistics."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def _at_size(pretrained: Weights, body: Any) -> Weights:
    """A ViT's position embedding, interpolated to the body's number of patches."""
    if "encoder.pos_embedding" in pretrained and isinstance(body, torchvision.models.VisionTransformer):
        return interpolate_embeddings(body.image_size, body.patch_size, OrderedDict(pretrained))
    if "pos_embed" in pretrained and hasattr(body, "num_prefix_tokens"):
        tokens = 0 if getattr(body, "no_embed_class", False) else body.num_prefix_tokens
        resample = import_timm().layers.resample_abs_pos_embed
        return pretrained | {"pos_embed": resample(pretrained["pos_embed"], body.patch_embed.grid_size, None, tokens)}
    return pretrained


def backbone_net(
    shape: Shape, heads: Sequence[int], name: str, frozen: bool = False, pretrained: Weights | None = None
) -> Net:
    architecture, found = find_backbone(name)
    options: dict[str, Any] = {}
    if name.startswith("timm/"):
        if found.fixed_input_size:
            options = {"img_size": shape[1:]}
        body = import_timm().create_model(name.removeprefix("timm/"), num_classes=0, **options)
    else:
        if architecture in ("googlenet", "inception_v3"):  # These have side heads.
            options = {"aux_logits": False, "init_weights": not pretrained, "transform_input": bool(pretrained)}
        if architecture.startswith("vit_"):
            options = {"image_size": shape[1]}
        body = torchvision.models.get_model(architecture, **options)
        layers = [path for path, layer in body.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        body.set_submodule(layers[-1], nn.Identity())
    if pretrained is not None:
        state = body.state_dict()  # It is filled in place, since it carries the versions of its layers.
        state.update(extract(_at_size(pretrained, body), state, f"{name} at this size", "--weights"))
        body.load_state_dict(state)
    return Net(_Frozen(body).requires_grad_(False) if frozen else body, shape, heads)


# ---- Increasing Depth of Neural Networks for Life-long Learning ----


def resnet18(pretrained: Weights | None, batch_norm: bool) -> torchvision.models.ResNet:
    """torchvision's ResNet-18. With instance norm, which has no parameters, it takes the convolutions only."""
    net = torchvision.models.resnet18(norm_layer=nn.BatchNorm2d if batch_norm else InstanceNorm)
    net.fc = nn.Identity()
    if pretrained is not None:
        net.load_state_dict({name: pretrained[name] for name in net.state_dict()})
    return net


def baseline_resnet(shape: Shape, heads: Sequence[int], pretrained: Weights | None = None) -> Net:
    net = resnet18(pretrained, batch_norm=False)
    return Net(resnet_body(net, net.avgpool), shape, heads)


class Growing(nn.Module):
    """A network that gains a node for each task and freezes the earlier ones. Loading a state regrows it."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes = nn.ModuleList()
        self.classes: list[int] = []
        self.parents: list[int] = []  # -1 stands for the backbone, or for no parent

    def new_node(self, classes: int, parent: int) -> nn.Module:
        raise NotImplementedError

    def logits(self, x: Tensor, node: int) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, head: int | Tensor) -> Tensor:
        return route(self.logits, x, head)

    def grow(self, classes: int, parent: int = -1) -> None:
        self.nodes.requires_grad_(False)
        self.nodes.append(self.new_node(classes, parent))
        self.classes.append(classes)
        self.parents.append(parent)
        self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        """Frozen parts stay in evaluation mode, so that they are fixed functions."""
        self.training = mode
        for part in [*self.children(), *self.nodes]:
            part.train(mode and any(p.requires_grad for p in part.parameters()))
        return self

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.classes, self.parents], dtype=torch.long)

    def set_extra_state(self, state: Tensor) -> None:
        for classes, parent in state.T.tolist()[len(self.nodes) :]:
            self.grow(classes, parent)


class Separate(Growing):
    """A whole new ResNet-18 for each task."""

    def __init__(self, shape: Shape, heads: Sequence[int], pretrained: Weights | None = None) -> None:
        super().__init__()
        self.build = partial(baseline_resnet, shape, pretrained=pretrained)

    def new_node(self, classes: int, parent: int) -> nn.Module:
        return self.build([classes])

    def logits(self, x: Tensor, node: int) -> Tensor:
        return self.nodes[node](x, 0)


class LateralLayer(nn.Module):
    """One layer of a PNN column, with an adapter on the earlier columns' inputs to that layer."""

    def __init__(self, inputs: int, width: int, earlier: int) -> None:
        super().__init__()
        self.own = nn.Linear(inputs, width)
        if earlier:
            self.scales = nn.Parameter(torch.ones(earlier, 1))
            self.adapter = nn.Sequential(nn.Linear(earlier * inputs, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x: Tensor, earlier: list[Tensor]) -> Tensor:
        if not earlier:
            return F.relu(self.own(x))
        return F.relu(self.own(x) + self.adapter((torch.stack(earlier, 1) * self.scales).flatten(1)))


class PNN(Growing):
    """A progressive network: a column of fully connected layers for each task."""

    def __init__(self, shape: Shape, heads: Sequence[int], width: int = 256, depth: int = 4) -> None:
        super().__init__()
        self.inputs, self.width = [math.prod(shape)] + [width] * (depth - 1), width

    def new_node(self, classes: int, parent: int) -> nn.Module:
        layers = [LateralLayer(inputs, self.width, len(self.nodes)) for inputs in self.inputs]
        return nn.ModuleList([*layers, nn.Linear(self.width, classes)])

    def logits(self, x: Tensor, node: int) -> Tensor:
        columns: Any = list(self.nodes)[: node + 1]
        hidden = [x.flatten(1)] * len(columns)
        for depth in range(len(self.inputs)):
            hidden = [column[depth](hidden[c], hidden[:c]) for c, column in enumerate(columns)]
        return columns[-1][-1](hidden[-1])


def _flat(features: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(features.float(), 2).flatten(1) if features.dim() == 4 else features.float()


class LDA(nn.Module):
    """A linear discriminant of class means and one shared, shrunk covariance. Maps are pooled to 2×2 first."""

    means: Tensor
    scatter: Tensor
    images: Tensor
    weight: Tensor

    def __init__(self, size: int, shrinkage: float) -> None:
        super().__init__()
        self.shrinkage = shrinkage
        self.register_buffer("means", torch.zeros(0, size))
        self.register_buffer("weight", torch.zeros(0, size))
        self.register_buffer("scatter", torch.zeros(size, size))
        self.register_buffer("images", torch.tensor(0))

    def grow(self, classes: int) -> None:
        self.means, self.weight = F.pad(self.means, (0, 0, 0, classes)), F.pad(self.weight, (0, 0, 0, classes))

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]], classes: int) -> None:
        """Take in the (features, labels from 0) of the last `classes` classes."""
        moment = torch.zeros_like(self.scatter, dtype=torch.double, device="cpu" if self.scatter.is_mps else None)
        counts, sums = moment.new_zeros(classes), moment.new_zeros(classes, len(moment))
        for maps, labels in batches:
            x, members = _flat(maps).to(moment), F.one_hot(labels, classes).to(moment)
            counts += members.sum(0)
            sums += members.T @ x
            moment += x.T @ x
        means = sums / counts.clamp_min(1)[:, None]
        self.means[-classes:] = means.to(self.means)
        self.scatter += (moment - means.T @ sums).to(self.scatter)
        self.images += int(counts.sum())
        covariance = self.scatter.to(moment) / int(self.images)
        shrunk = (1 - self.shrinkage) * covariance
        shrunk.diagonal().add_(self.shrinkage * covariance.diagonal().mean().clamp_min(1e-12))
        self.weight.copy_(torch.linalg.solve(shrunk, self.means.to(moment).T).T)

    def forward(self, maps: Tensor) -> Tensor:
        with torch.autocast(maps.device.type, enabled=False):  # the scores are large and their differences small
            return F.linear(_flat(maps), self.weight, -(self.weight * self.means).sum(1) / 2)


def backbone(net: torchvision.models.ResNet) -> nn.Sequential:
    return nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool, net.layer1, net.layer2, net.layer3[0])


class Discriminant(Growing):
    """The frozen backbone and a linear discriminant. A task adds class means and no parameters."""

    def __init__(
        self,
        shape: Shape,
        heads: Sequence[int],
        pretrained: Weights | None = None,
        batch_norm: bool = True,
        shrinkage: float = 0.3,
    ) -> None:
        super().__init__()
        self.backbone = backbone(resnet18(pretrained, batch_norm)).requires_grad_(False)
        self.lda = LDA(4 * 256, shrinkage)

    def new_node(self, classes: int, parent: int) -> nn.Module:
        return nn.Identity()

    def grow(self, classes: int, parent: int = -1) -> None:
        self.lda.grow(classes)
        super().grow(classes, parent)

    def logits(self, x: Tensor, node: int) -> Tensor:
        return self.lda(self.backbone(x)).split(self.classes, 1)[node]

    def logits_without_task(self, x: Tensor) -> Tensor:
        """One score for every class seen, in the order of the tasks."""
        return self.lda(self.backbone(x))


class Block(nn.Module):
    """ResNet's basic block under torchvision's names, with a free inner width and a chance `drop` of being skipped."""

    def __init__(self, inputs: int, inner: int, outputs: int, norm: Callable[[int], nn.Module], drop: float) -> None:
        super().__init__()
        stride, self.drop = outputs // inputs, drop
        self.conv1, self.bn1 = nn.Conv2d(inputs, inner, 3, stride, padding=1, bias=False), norm(inner)
        self.conv2, self.bn2 = nn.Conv2d(inner, outputs, 3, padding=1, bias=False), norm(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), norm(outputs))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def start_from(self, weights: Weights) -> None:
        """Copy a full block's weights, keeping the inner channels that add most to its output."""
        strength = weights["bn1.weight"].abs() * weights["conv2.weight"].square().sum((0, 2, 3)).sqrt()
        kept = strength.topk(self.conv1.out_channels).indices.sort().values
        inner = {name: w[kept] for name, w in weights.items() if name.startswith(("conv1", "bn1")) and w.dim()}
        self.load_state_dict(weights | inner | {"conv2.weight": weights["conv2.weight"][:, kept]})

    def forward(self, x: Tensor) -> Tensor:
        scale = stochastic_depth(torch.ones((), dtype=x.dtype, device=x.device), self.drop, "batch", self.training)
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(residual * scale + self.downsample(x))


class Node(nn.Module):
    """A shared block, whose output children read, and the task's own blocks and head."""

    def __init__(self, blocks: Sequence[Block], classes: int) -> None:
        super().__init__()
        head = nn.Linear(blocks[-1].conv2.out_channels, classes)
        self.shared = blocks[0]
        self.own = nn.Sequential(*blocks[1:], nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)

    def forward(self, x: Tensor) -> Tensor:
        return self.own(self.shared(x))


class Tree(Discriminant):
    """A frozen backbone and a tree of nodes. The defaults are the paper's.

    `batch_norm` keeps the pretrained BN and starts nodes from the pretrained blocks. `inner` is the inner width of each
    of a node's one to three blocks. `drop` is the stochastic depth of a path's last block. With no task label, a class
    scores its node's log-probability plus `lda_weight` times the discriminant's score.
    """

    def __init__(
        self,
        shape: Shape,
        heads: Sequence[int],
        pretrained: Weights | None = None,
        batch_norm: bool = False,
        inner: Sequence[int] = (256, 512, 512),
        drop: float = 0.5,
        shrinkage: float = 0.3,
        lda_weight: float = 1.0,
    ) -> None:
        super().__init__(shape, heads, pretrained, batch_norm, shrinkage)
        self.shape, self.batch_norm, self.inner, self.drop = shape, batch_norm, inner, drop
        self.lda_weight, self.pretrained = lda_weight, pretrained is not None
        self.names: list[list[str]] = []  # of each task's classes, if they are known
        # The templates are buffers, so that a saved tree can go on growing and counts no more parameters.
        self.templates = nn.ModuleList()
        if batch_norm and pretrained is not None:
            net = resnet18(pretrained, batch_norm)
            for block in [net.layer3[1], *net.layer4][: len(inner)]:
                self.templates.append(nn.Module())
                for name, weight in block.state_dict().items():
                    self.templates[-1].register_buffer(name.replace(".", "/"), weight)

    def path(self, node: int) -> list[int]:
        """The nodes from the backbone down to `node`."""
        return [*self.path(self.parents[node]), node] if node >= 0 else []

    def new_node(self, classes: int, parent: int) -> nn.Module:
        norm = nn.BatchNorm2d if self.batch_norm else InstanceNorm
        first = 4 + 3 * len(self.path(parent))  # this node's blocks are numbers first to first + 2 of its path
        channels = (256, 256, 512, 512)
        blocks = [
            Block(channels[k], inner, channels[k + 1], norm, self.drop * (first + k) / (first + 2))
            for k, inner in enumerate(self.inner)
        ]
        for block, template in zip(blocks, self.templates, strict=False):
            block.start_from({name.replace("/", "."): weight for name, weight in template.named_buffers()})
        return Node(blocks, classes)

    def grow(self, classes: int, parent: int = -1) -> None:
        self.backbone.requires_grad_(not self.pretrained and not self.nodes)
        super().grow(classes, parent)

    def descend(self, maps: Tensor, node: int) -> Tensor:
        """From the backbone's output to the input of `node`."""
        for ancestor in self.path(self.parents[node]):
            maps = self.nodes[ancestor].get_submodule("shared")(maps)
        return maps

    def logits(self, x: Tensor, node: int) -> Tensor:
        return self.nodes[node](self.descend(self.backbone(x), node))

    def every_head(self, maps: Tensor) -> Iterator[Tensor]:
        """Each node's logits from the backbone's output, passing through each shared block once."""
        shared = {-1: maps}
        for index, node in enumerate(self.nodes):
            shared[index] = node.shared(shared[self.parents[index]])  # type: ignore[operator]
            yield node.own(shared[index])  # type: ignore[operator]

    def logits_without_task(self, x: Tensor) -> Tensor:
        maps = self.backbone(x)
        nodes = torch.cat([logits.float().log_softmax(1) for logits in self.every_head(maps)], 1)
        return nodes + self.lda_weight * self.lda(maps)
