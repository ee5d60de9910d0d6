"""Pretrained weights, from a torchvision name, a Hugging Face repository or a file, and what they belong to."""

import argparse
import hashlib
import pickle
import re
import shlex
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import torchvision
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError
from torch import Tensor

from continual_tables.data.readers import Source, download
from continual_tables.messages import InputError

Weights = dict[str, Tensor]
PAPER = "IMAGENET1K_V1"
PAPER_ON_HUB = "timm/resnet18.tv_in1k"  # the same weights
ALTERNATIVES = "or give --weights timm/resnet18.a1_in1k, a file, or none"
UNREADABLE = (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.PickleError, safetensors.SafetensorError)


def torchvision_name(name: str) -> str | None:
    member = name.removeprefix("ResNet18_Weights.").upper()
    known = torchvision.models.ResNet18_Weights.__members__
    return known[member].name if member in known else None


def is_repository(name: str) -> bool:
    looks_so = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.endswith((".pt", ".pth", ".bin", ".safetensors"))
    return bool(looks_so) and not Path(name).is_file()


def short_name(name: str) -> str:
    """What records call the weights. A file keeps its runs when it is moved, and cannot pass for the paper's."""
    if name == PAPER_ON_HUB:
        return PAPER
    return torchvision_name(name) or (name if name == "none" or is_repository(name) else f"file {Path(name).name}")


def _cause(error: BaseException) -> str:
    """Of a failed download, with its remedy. Libraries wrap the hub's errors in their own."""
    if isinstance(error, GatedRepoError):
        return "the repository is gated. Accept its terms on the hub and log in"
    offline = isinstance(error, LocalEntryNotFoundError)
    if isinstance(error, RepositoryNotFoundError | EntryNotFoundError) and not offline:
        return "the hub does not know that name. Check it"
    if error.__cause__ and not offline:
        return _cause(error.__cause__)
    return f"the host could not be reached ({type(error).__name__}). Check the connection"


def locate(name: str) -> Path:
    if member := torchvision_name(name):
        url = torchvision.models.ResNet18_Weights[member].url
        target = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
        try:
            return download(Source([url], "sha256:" + target.stem.rpartition("-")[2]), target, ALTERNATIVES)
        except InputError:  # ResNet-18 has no torchvision weights but the paper's
            with suppress(InputError):
                path = locate(PAPER_ON_HUB)
                print(f"Note: {url} cannot be had, so the same weights come from {PAPER_ON_HUB}.", file=sys.stderr)
                return path
            raise
    if is_repository(name):
        try:
            return Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
        except Exception as error:  # which classes are raised depends on the hub's version and its HTTP library
            raise InputError(f"Could not get model.safetensors of {name}: {_cause(error)}, {ALTERNATIVES}.") from error
    if not Path(name).is_file():
        raise InputError(f"There are no weights at {name}. Check the path, {ALTERNATIVES}.")
    return Path(name)


def _flatten(found: Any, prefix: str = "", depth: int = 4) -> Weights:
    """The tensors in nested dictionaries, as {"state_dict": {"conv1.weight": …}} gives "state_dict.conv1.weight"."""
    if isinstance(found, Tensor):
        return {prefix.removesuffix("."): found.detach()}
    items = found.items() if isinstance(found, dict) and depth else []
    return {name: v for key, part in items for name, v in _flatten(part, f"{prefix}{key}.", depth - 1).items()}


def _read(name: str) -> Weights:
    """Every tensor of the file, or with FILE#PREFIX those under that prefix."""
    source, _, prefix = name.rpartition("#") if "#" in name and not Path(name).is_file() else (name, "", "")
    path = locate(source)
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts keep their flags in one
            found = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except UNREADABLE as error:
        raise InputError(f"{path} is damaged or holds more than tensors. Replace it, {ALTERNATIVES}.") from error
    start = f"{prefix.removesuffix('.')}." if prefix else ""
    return {key: value for key, value in _flatten(found).items() if key.startswith(start)}


def extract(found: Weights, expected: Weights, network: str, source: str) -> Weights:
    """The state that `expected` is an example of, from under the one prefix where `found` has all of it."""
    counters = {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")}
    needed = [key for key in expected if key not in counters]
    parts = {key.partition(".")[0] for key in needed}

    def misfits(prefix: str) -> list[str]:
        wrong = [key for key in needed if getattr(found.get(prefix + key), "shape", None) != expected[key].shape]
        # A ResNet-34 has all that a ResNet-18 has, and more blocks among it. A classifier lies elsewhere or is flat.
        below = [key.removeprefix(prefix) for key in found if key.startswith(prefix) and found[key].dim() == 4]
        return wrong + [key for key in below if key.partition(".")[0] in parts and key not in expected]

    prefixes = [key.removesuffix(needed[0]) for key in found if f".{key}".endswith(f".{needed[0]}")] or [""]
    fitting = [prefix for prefix in prefixes if not misfits(prefix)]
    if not fitting:
        key = min(map(misfits, prefixes), key=len)[0]
        raise InputError(f"{source} is not {network}: {key} does not fit. Use that architecture, {ALTERNATIVES}.")
    if len(fitting) > 1 and not source.endswith("#"):
        names = [prefix.removesuffix(".") for prefix in fitting]
        choice = shlex.quote(f"{source.partition('#')[0]}#{names[0]}")
        raise InputError(f"{source} holds {network} under {' and '.join(map(repr, names))}. Try --weights {choice}.")
    return {key: found.get(min(fitting) + key, counters.get(key)) for key in expected}  # type: ignore[misc]


def import_timm() -> Any:
    try:
        import timm
    except ImportError:
        raise InputError("A backbone of timm needs that package. Run pip install timm.") from None
    return timm


def find_backbone(name: str) -> tuple[str, Any]:
    """The architecture, and timm's configuration or torchvision's weights, with no download."""
    library, _, full = name.partition("/")
    architecture, _, tag = full.partition(".")
    with suppress(KeyError, RuntimeError):
        if library == "timm" and import_timm().is_model(architecture):
            return architecture, import_timm().get_pretrained_cfg(full) or import_timm().models.PretrainedCfg()
        if library == "torchvision" and architecture in torchvision.models.list_models(torchvision.models):
            return architecture, torchvision.models.get_model_weights(architecture)[tag or "DEFAULT"]
    raise InputError(
        f'There is no backbone {name!r}. Name one as in "torchvision/resnet50" or "timm/resnet50.a1_in1k".'
    )


def input_of(name: str) -> dict[str, Any]:
    """The settings of a benchmark that prepare images as a backbone's weights were trained on them."""
    _, found = find_backbone(name)
    if name.startswith("timm/"):
        shape, form, interpolation = tuple(found.input_size), found, found.interpolation
    else:
        form = found.transforms()
        shape, interpolation = (3, form.crop_size[0], form.crop_size[0]), form.interpolation.value
    return {"shape": shape, "mean": tuple(form.mean), "std": tuple(form.std), "interpolation": interpolation}


def resolve(name: str, backbone: str | None) -> tuple[str, dict[str, Any]]:
    """What --weights means for a row: the whole name, and the settings that those weights come with."""
    if backbone is None or name == "none" or Path(name.partition("#")[0]).is_file():
        return name, {}
    architecture = backbone.partition(".")[0]
    if architecture == "torchvision/resnet18" and torchvision_name(name):
        return name, {}
    if re.fullmatch(r"(\w+_Weights\.)?\w+", name):  # such as IMAGENET1K_V2
        name = f"{architecture}.{name.rpartition('.')[2]}"
    return name, input_of(name) if name.startswith(("timm/", "torchvision/")) else {}


@cache
def load(name: str, backbone: str | None = None) -> Weights | None:
    """The state of `backbone`, or else of torchvision's ResNet-18 without its classifier. None for "none"."""
    if name == "none":
        return None
    if backbone is None or backbone.partition(".")[0] == "torchvision/resnet18":
        with torch.device("meta"):
            expected = {key: v for key, v in torchvision.models.resnet18().state_dict().items() if "fc." not in key}
        found = _read(PAPER if name.partition(".")[0] == "torchvision/resnet18" else name)
        return extract(found, expected, "a ResNet-18", name)
    if not is_repository(name):
        return _read(name)
    architecture, member = find_backbone(name)
    try:
        if name.startswith("timm/"):
            return import_timm().create_model(name.removeprefix("timm/"), pretrained=True).state_dict()
        return torchvision.models.get_model(architecture, weights=member).state_dict()
    except Exception as error:  # Which classes are raised depends on the library that downloads.
        raise InputError(f"Could not get {name}: {_cause(error)}, or give --weights a file or none.") from error


def digest(weights: Weights | None) -> str:
    total = hashlib.sha256()
    for value in (weights or {}).values():
        total.update(value.detach().float().numpy().tobytes())
    return total.hexdigest()
