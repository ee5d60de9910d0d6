"""A tree outside a table: make one, grow it by a task, predict with it, save it and load it.

Images are uint8 tensors or arrays of shape (N, 3, H, W) or (N, 1, H, W), at any size. Tasks count from 0.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import TREE_CIFAR100, Run, Training, derive_seed, fit
from continual_tables.data import weights as pretrained_weights
from continual_tables.data.sources import Split
from continual_tables.device.batches import Feeder, Task
from continual_tables.device.hardware import Hardware
from continual_tables.messages import InputError
from continual_tables.storage import networks
from continual_tables.storage.snapshots import same_draws
from methods import GrowAnnealed
from models import Tree, resnet18

__all__ = ["grow", "load", "new", "predict", "save"]

FORMAT = 1
OPTIONS = ("shape", "batch_norm", "inner", "drop", "lda_weight")
TRAINING = Training(lr=0.01, batch_size=128, epochs=4, weight_decay=1e-6, optimizer="adam")


def new(weights: str = pretrained_weights.PAPER, **options: Any) -> Tree:
    """A `tree+` with no tasks. `weights` is as for --weights, and `options` are those of `models.Tree`."""
    options = {"batch_norm": True, "drop": 0.0} | options
    return Tree(TREE_CIFAR100.shape, [], pretrained_weights.load(weights), **options).eval()


def as_images(images: Tensor | np.ndarray) -> Tensor:
    pixels = torch.from_numpy(images.copy()) if isinstance(images, np.ndarray) else images
    if not isinstance(pixels, Tensor):
        raise InputError(f"Images must be one tensor or array, not a {type(images).__name__}. Stack them.")
    if pixels.dtype != torch.uint8 or pixels.dim() != 4 or pixels.shape[1] not in (1, 3) or not pixels.numel():
        raise InputError(
            "Images must be uint8 of shape (N, 3, H, W) or (N, 1, H, W), "
            f"not {pixels.dtype} of shape {tuple(pixels.shape)}. "
            "Use images[None] for one image, and permute(0, 3, 1, 2) if the channels come last."
        )
    return pixels


def hardware_of(tree: Tree) -> Hardware:
    return Hardware(tree.lda.scatter.device, graphs=tree.lda.scatter.is_cuda)


def grow(
    tree: Tree,
    images: Tensor | np.ndarray,
    labels: Tensor | np.ndarray | Sequence[int],
    training: Training = TRAINING,
    flip: bool = True,
    seed: int = 0,
    attach: str = "parallel",
    **rule: Any,
) -> int:
    """Learn one more task, whose labels count from 0, and return its number. The last options are `GrowTree`'s."""
    pixels, targets, number = as_images(images), torch.as_tensor(labels).cpu(), len(tree.nodes)
    classes = targets.unique().tolist()
    if targets.shape != (len(pixels),) or len(classes) < 2 or classes != list(range(len(classes))):
        raise InputError("Give one label for each image, using every number from 0 up, and at least two classes.")
    split = Split(pixels, torch.arange(len(pixels)), targets.long())
    task = Task(split, split[:1], names=tuple(map(str, classes)), head=number, flip=flip)
    run = Run(
        tree, [task], replace(TREE_CIFAR100, shape=tree.shape), training, derive_seed(seed, number), hardware_of(tree)
    )
    before = {name: value.clone() for name, value in tree.lda.state_dict().items()}
    backbone = {name: value.clone() for name, value in tree.backbone.state_dict().items()}
    try:
        with same_draws(run.hardware.device):
            fit(GrowAnnealed(run, attach, **rule))
    except BaseException:  # Ctrl-C or a divergence leaves the tree with the tasks that it had
        del tree.nodes[number:], tree.classes[number:], tree.parents[number:]
        for name, value in before.items():
            setattr(tree.lda, name, value)
        tree.backbone.load_state_dict(backbone)  # with no pretraining, it learns the first task too
        tree.zero_grad()
        tree.eval()
        raise
    return number


@torch.no_grad()
def predict(tree: Tree, images: Tensor | np.ndarray, task: int | None = None) -> tuple[Tensor, Tensor]:
    """Each image's task and its label within that task. With no `task`, the tree picks it."""
    pixels, count = as_images(images), len(tree.nodes)
    if not count:
        raise InputError("This tree has no tasks yet. Grow it first.")
    if task is not None and task not in range(count):
        raise InputError(f"There is no task {task!r}. Give one from 0 to {count - 1}, or none.")
    hardware = hardware_of(tree)
    feed = Feeder(replace(TREE_CIFAR100, shape=tree.shape), hardware, layout=hardware.layout(tree))
    hardware.place(tree).eval()
    inputs = (feed.prepare(part) for part in pixels.split(64))
    if task is not None:
        labels = torch.cat([tree(x, int(task)).argmax(1) for x in inputs]).cpu()
        return torch.full_like(labels, task), labels
    best = torch.cat([tree.logits_without_task(x).argmax(1) for x in inputs]).cpu()
    starts = torch.tensor([0, *tree.classes]).cumsum(0)
    tasks = torch.searchsorted(starts, best, right=True) - 1
    return tasks, best - starts[tasks]


def checksum(tensors: dict[str, Tensor], options: str) -> str:
    digest = hashlib.sha256(options.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def save(tree: Tree, path: str | Path) -> None:
    """One safetensors file, which holds all that loading and growing need."""
    tensors = {name: value.cpu().contiguous() for name, value in tree.state_dict().items()}
    more = {"shrinkage": tree.lda.shrinkage, "pretrained": tree.pretrained}
    options = json.dumps({name: getattr(tree, name) for name in OPTIONS} | more)
    networks.write(
        Path(path), tensors, {"tree_format": str(FORMAT), "options": options, "sha256": checksum(tensors, options)}
    )


def load(path: str | Path) -> Tree:
    """The tree, on the CPU. `tree.to(device)` moves it."""
    with networks.opened(Path(path), "tree", FORMAT) as (tensors, metadata):
        if checksum(tensors, metadata["options"]) != metadata["sha256"]:
            raise ValueError("its checksum is wrong")
        options = json.loads(metadata["options"])
        stand_in = resnet18(None, batch_norm=True).state_dict() if options.pop("pretrained") else None
        tree = Tree(tuple(options.pop("shape")), [], stand_in, **options)
        tree.load_state_dict(tensors)
    return tree.eval()
