"""Pretrained ResNet-18 weights, from a torchvision name, a Hugging Face repository or a file."""

import hashlib
import pickle
import re
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
import torchvision
from torch import Tensor

from errors import InputError
from models import Weights
from readers import Source, download

PAPER = "IMAGENET1K_V1"
_PAPER_ON_HUB = "timm/resnet18.tv_in1k"  # the same weights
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
    if name == _PAPER_ON_HUB:
        return PAPER
    return torchvision_name(name) or (name if name == "none" or is_repository(name) else f"file {Path(name).name}")


def locate(name: str) -> Path:
    if member := torchvision_name(name):
        url = torchvision.models.ResNet18_Weights[member].url
        target = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
        try:
            return download(Source([url], "sha256:" + target.stem.rpartition("-")[2]), target, ALTERNATIVES)
        except InputError:  # ResNet-18 has no torchvision weights but the paper's
            print(f"Note: {url} cannot be had, so the same weights come from {_PAPER_ON_HUB}.", file=sys.stderr)
            name = _PAPER_ON_HUB
    if is_repository(name):
        try:
            return Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
        except Exception as error:  # which classes are raised depends on the hub's version and its HTTP library
            cause = type(error).__name__
            raise InputError(
                f"Could not get model.safetensors of {name} ({cause}). Check the name, {ALTERNATIVES}."
            ) from error
    if not Path(name).is_file():
        raise InputError(f"There are no weights at {name}. Check the path, {ALTERNATIVES}.")
    return Path(name)


def load(name: str) -> Weights | None:
    """A state of torchvision's ResNet-18 without its classifier, or None for "none"."""
    if name == "none":
        return None
    path = locate(name)
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        found: Any = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except UNREADABLE as error:
        raise InputError(f"{path} is damaged or holds more than tensors. Replace it, {ALTERNATIVES}.") from error
    found = found.get("state_dict", found) if isinstance(found, dict) else {}
    found = {str(key).removeprefix("module."): value for key, value in found.items()}
    with torch.device("meta"):
        expected = {key: v.shape for key, v in torchvision.models.resnet18().state_dict().items() if "fc." not in key}
    found = {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")} | found
    shapes = {
        key: value.shape if isinstance(value, Tensor) else None for key, value in found.items() if "fc." not in key
    }
    for key in sorted(expected | shapes):
        if expected.get(key) != shapes.get(key):
            raise InputError(f"{name} is not a ResNet-18: {key} does not fit. Use that architecture, {ALTERNATIVES}.")
    return {key: found[key] for key in expected}


def digest(weights: Weights | None) -> str:
    total = hashlib.sha256()
    for value in (weights or {}).values():
        total.update(value.float().numpy().tobytes())
    return total.hexdigest()
