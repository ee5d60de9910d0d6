"""A tree outside a table: make one, grow it by a task, predict with it, save it and load it.

Images are paths, PIL images, or uint8 tensors or arrays of shape (N, 3, H, W) or (N, 1, H, W), at any size.
Tasks count from 0.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common import TREE_CIFAR100, Run, Training, derive_seed, fit
from continual_tables.data import weights as pretrained_weights
from continual_tables.data.folders import read_folder
from continual_tables.data.images import as_rgb, decode, square
from continual_tables.data.sources import Split, in_order
from continual_tables.device.batches import Feeder, Task
from continual_tables.device.hardware import Hardware
from continual_tables.messages import InputError
from continual_tables.storage import legacy, networks
from continual_tables.storage.snapshots import same_draws
from methods import GrowAnnealed
from models import Tree, resnet18

__all__ = ["grow", "load", "new", "predict", "save"]

FORMAT = 2
OPTIONS = ("shape", "batch_norm", "inner", "drop", "lda_weight", "names")
TRAINING = Training(lr=0.01, batch_size=128, epochs=4, weight_decay=1e-6, optimizer="adam")


def new(weights: str = pretrained_weights.PAPER, **options: Any) -> Tree:
    """A `tree+` with no tasks. `weights` is as for --weights, and `options` are those of `models.Tree`."""
    options = {"batch_norm": True, "drop": 0.0} | options
    return Tree(TREE_CIFAR100.shape, [], pretrained_weights.load(weights), **options).eval()


def _as_pixels(images: Any, side: int) -> Tensor:
    """Files and PIL images are cut to their central square, as a folder's are."""
    if not isinstance(images, Tensor | np.ndarray):
        pictures = [images] if isinstance(images, str | Path | Image.Image) else list(images)
        if not pictures or not all(isinstance(each, str | Path | Image.Image) for each in pictures):
            raise InputError("Images must be paths, PIL images, or one tensor or array. Stack tensors into one.")
        decoded = (as_rgb(each) if isinstance(each, Image.Image) else decode(str(each), 4 * side) for each in pictures)
        images = np.stack([square(each.image, side) for each in decoded])
    pixels = torch.from_numpy(images.copy()) if isinstance(images, np.ndarray) else images
    if pixels.dtype != torch.uint8 or pixels.dim() != 4 or pixels.shape[1] not in (1, 3) or not pixels.numel():
        raise InputError(
            "Images must be uint8 of shape (N, 3, H, W) or (N, 1, H, W), "
            f"not {pixels.dtype} of shape {tuple(pixels.shape)}. "
            "Use images[None] for one image, and permute(0, 3, 1, 2) if the channels come last."
        )
    return pixels


def _hardware_of(tree: Tree) -> Hardware:
    return Hardware(tree.lda.scatter.device, graphs=tree.lda.scatter.is_cuda)


def _task_of(images: Any, labels: Any, side: int) -> tuple[Split, list[str]]:
    if labels is None:
        if not (isinstance(images, str | Path) and Path(images).is_dir()):
            raise InputError("Give either a folder of class folders, or images and a label for each.")
        folder = read_folder(Path(images), side, None)
        names, (stored, found, hashes) = in_order(folder.classes), folder.splits[0]
        order = torch.from_numpy(np.lexsort((hashes, found)))  # File names change no result.
        targets = torch.tensor([names.index(name) for name in folder.classes])[found]
        images = torch.from_numpy(stored) if stored.ndim > 1 else stored
        return Split(images, order, targets[order], folder.ranges), names
    pixels, targets = _as_pixels(images, side), torch.as_tensor(labels).cpu()
    classes = targets.unique().tolist()
    if targets.shape != (len(pixels),) or len(classes) < 2 or classes != list(range(len(classes))):
        raise InputError("Give one label for each image, using every number from 0 up, and at least two classes.")
    return Split(pixels, torch.arange(len(pixels)), targets.long()), list(map(str, range(len(classes))))


def _names(tree: Tree) -> list[list[str]]:
    """Numbers stand in where a task has none."""
    return [*tree.names, *(list(map(str, range(count))) for count in tree.classes[len(tree.names) :])]


def grow(
    tree: Tree,
    images: Any,
    labels: Tensor | np.ndarray | Sequence[int] | None = None,
    training: Training = TRAINING,
    flip: bool = True,
    seed: int = 0,
    attach: str = "parallel",
    **rule: Any,
) -> int:
    """Learn one more task, from a folder of class folders or from images with labels from 0. Returns its number."""
    (split, names), number, earlier = _task_of(images, labels, tree.shape[1]), len(tree.nodes), _names(tree)
    task = Task(split, split[:1], names=tuple(names), head=number, flip=flip)
    benchmark = replace(TREE_CIFAR100, shape=tree.shape)
    run = Run(tree, [task], benchmark, training, derive_seed(seed, number), _hardware_of(tree))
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
    tree.names = [*earlier, names]
    return number


@torch.no_grad()
def predict(tree: Tree, images: Any, task: int | None = None, names: bool = False) -> tuple[Tensor, Any]:
    """Each image's task, and its label in that task, or its class name with `names`. With no `task`, the tree picks."""
    pixels, count = _as_pixels(images, tree.shape[1]), len(tree.nodes)
    if not count:
        raise InputError("This tree has no tasks yet. Grow it first.")
    if task is not None and task not in range(count):
        raise InputError(f"There is no task {task!r}. Give one from 0 to {count - 1}, or none.")
    hardware = _hardware_of(tree)
    feed = Feeder(replace(TREE_CIFAR100, shape=tree.shape), hardware, layout=hardware.layout(tree))
    hardware.place(tree).eval()
    inputs = (feed.prepare(part) for part in pixels.split(64))
    if task is not None:
        labels = torch.cat([tree(x, int(task)).argmax(1) for x in inputs]).cpu()
        tasks = torch.full_like(labels, task)
    else:
        best = torch.cat([tree.logits_without_task(x).argmax(1) for x in inputs]).cpu()
        starts = torch.tensor([0, *tree.classes]).cumsum(0)
        tasks = torch.searchsorted(starts, best, right=True) - 1
        labels = best - starts[tasks]
    known = _names(tree)
    return tasks, [known[t][label] for t, label in zip(tasks, labels, strict=True)] if names else labels


def _checksum(tensors: dict[str, Tensor], options: str) -> str:
    digest = hashlib.sha256(options.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def save(tree: Tree, path: str | Path) -> None:
    """One safetensors file, which holds all that loading and growing need."""
    tensors = {name: value.cpu().contiguous() for name, value in tree.state_dict().items()}
    more = {"shrinkage": tree.lda.shrinkage, "pretrained": tree.pretrained}
    options = json.dumps({name: getattr(tree, name) for name in OPTIONS} | more)
    metadata = {"tree_format": str(FORMAT), "options": options, "sha256": _checksum(tensors, options)}
    networks.write(Path(path), tensors, metadata)


def load(path: str | Path) -> Tree:
    """The tree, on the CPU. `tree.to(device)` moves it."""
    with networks.opened(Path(path), "tree", FORMAT) as (tensors, metadata):
        if _checksum(tensors, metadata["options"]) != metadata["sha256"]:
            raise ValueError("its checksum is wrong")
        options = legacy.upgrade_tree(json.loads(metadata["options"]))
        names = options.pop("names")
        stand_in = resnet18(None, batch_norm=True).state_dict() if options.pop("pretrained") else None
        tree = Tree(tuple(options.pop("shape")), [], stand_in, **options)
        tree.load_state_dict(tensors)
        tree.names = names
    return tree.eval()
