"""Any classifier of torchvision or timm as a network's body, by names such as "torchvision/resnet50"."""

from collections.abc import Sequence
from typing import Any, Self

import torchvision
from torch import nn

import weights as _weights
from errors import InputError
from models import Net, Shape, Weights

_WITH_SIDE_HEADS = ("googlenet", "inception_v3")


class _Frozen(nn.Sequential):
    """A fixed function: it learns nothing, and neither do its BN statistics."""

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def _timm() -> Any:
    try:
        import timm
    except ImportError:
        raise InputError("A backbone of timm needs that package. Run pip install timm.") from None
    return timm


def _find(name: str) -> tuple[str, Any]:
    """The architecture, and timm's configuration or torchvision's weights, with no download."""
    library, _, full = name.partition("/")
    architecture, _, tag = full.partition(".")
    try:
        if library == "timm" and _timm().is_model(architecture):
            return architecture, _timm().get_pretrained_cfg(full) or _timm().models.PretrainedCfg()
        if library == "torchvision" and architecture in torchvision.models.list_models(torchvision.models):
            return architecture, torchvision.models.get_model_weights(architecture)[tag or "DEFAULT"]
    except (KeyError, RuntimeError):
        pass
    raise InputError(
        f'There is no backbone {name!r}. Name one as in "torchvision/resnet50" or "timm/resnet50.a1_in1k".'
    )


def _input_of(name: str) -> dict[str, Any]:
    """The shape and the standardisation that its weights were trained with."""
    _, found = _find(name)
    if name.startswith("timm/"):
        return {"shape": tuple(found.input_size), "mean": tuple(found.mean), "std": tuple(found.std)}
    form = found.transforms()
    return {"shape": (3, form.crop_size[0], form.crop_size[0]), "mean": tuple(form.mean), "std": tuple(form.std)}


def _load(name: str, source: str) -> Weights | None:
    """The state of backbone `name`, from a backbone's name, a file or "none"."""
    if source == "none" or name.partition(".")[0] == "torchvision/resnet18":
        return _weights.load(_weights.PAPER if source == name else source)
    if not _weights.is_repository(source):
        return _weights._read(source)
    architecture, found = _find(source)
    try:
        if source.startswith("timm/"):
            return _timm().create_model(source.removeprefix("timm/"), pretrained=True).state_dict()
        return torchvision.models.get_model(architecture, weights=found).state_dict()
    except Exception as error:  # which classes are raised depends on the library that downloads
        remedy = "Check the name and the connection, or give --weights a file or none."
        raise InputError(f"Could not get the weights of {source} ({type(error).__name__}). {remedy}") from error


def _network(
    shape: Shape, heads: Sequence[int], name: str, frozen: bool = False, pretrained: Weights | None = None
) -> Net:
    architecture, found = _find(name)
    if name.startswith("timm/"):
        size = {"img_size": shape[1:]} if found.fixed_input_size else {}
        body = _timm().create_model(name.removeprefix("timm/"), num_classes=0, **size)
    else:
        plain = {"aux_logits": False, "init_weights": pretrained is None, "transform_input": pretrained is not None}
        body = torchvision.models.get_model(architecture, **(plain if architecture in _WITH_SIDE_HEADS else {}))
        layers = [path for path, layer in body.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        parent, _, last = layers[-1].rpartition(".")
        setattr(body.get_submodule(parent), last, nn.Identity())
    if pretrained is not None:
        body.load_state_dict(_weights._extract(pretrained, body.state_dict(), f"{name} at this size", "--weights"))
    return Net(_Frozen(body).requires_grad_(False) if frozen else body, shape, heads)
