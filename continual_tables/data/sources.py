"""A data set by its name or folder, in one form whatever layout it came in, and the `generated` set."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.datasets import FashionMNIST

from continual_tables.data import readers
from continual_tables.data.folders import Folder, read_folder
from continual_tables.data.images import Ranges
from continual_tables.data.labels import as_number
from continual_tables.data.layouts import named
from continual_tables.messages import InputError

# Classes, training images and test images of the complete sets.
COMPLETE = {
    "cifar100": (100, 50_000, 10_000),
    "cifar10": (10, 50_000, 10_000),
    "mnist": (10, 60_000, 10_000),
    "fashion-mnist": (10, 60_000, 10_000),
    "tiny-imagenet": (200, 100_000, 10_000),
    "imagenet": (1000, 1_281_167, 50_000),
}
NAMES = (*COMPLETE, "generated")
ONE_FORM = (*readers.CIFAR, *readers.IDX)  # the sets that are read in the same way for every benchmark
_HELD_OUT = {"test": 0.2, "search": 0.1}  # of each class


class NoImageNet(InputError):
    """The one set that is never downloaded. A table that has other rows can go on without it."""


@dataclass(frozen=True)
class Split:
    """Part of a data set. `split[mask]` and `split[positions]` select from it without copying images."""

    images: Tensor | np.ndarray  # all of the set's pixels, or its paths
    index: Tensor
    labels: Tensor
    ranges: Ranges = field(default_factory=dict)  # for decoding paths

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: Tensor | slice) -> "Split":
        return replace(self, index=self.index[which], labels=self.labels[which])

    def of(self, classes: Tensor | Sequence[int]) -> "Split":
        return self[torch.isin(self.labels, torch.as_tensor(classes))]


@dataclass(frozen=True)
class Data:
    name: str
    train: Split
    test: Split
    classes: list[str]
    digest: str
    hashes: Tensor  # of the content of each of `train.images`
    as_found: Tensor  # the labels in the order of the files or folder names, which is the order that a seed shuffles
    notes: tuple[str, ...] = ()  # how it departs from the complete set with its official split
    remarks: tuple[str, ...] = ()  # what is worth knowing and is no departure
    tested_on: str = ""
    passed_over: str = ""


def rank_in_group(groups: Tensor) -> Tensor:
    """For each element, how many earlier ones have its value."""
    ordered, positions = groups.sort(stable=True)
    return (torch.arange(len(groups)) - torch.searchsorted(ordered, ordered))[positions.argsort()]


def hold_out(split: Split, hashes: Tensor, purpose: str, classes: list[str]) -> tuple[Split, Split]:
    """The rest, and a share of each class's distinct images with their copies. The seed is 0 for every run."""
    split = split[torch.randperm(len(split), generator=torch.Generator().manual_seed(0))]
    contents = hashes[split.index].unique(return_inverse=True)[1]
    first = rank_in_group(contents) == 0
    labels = split.labels[first]
    counts = labels.bincount(minlength=len(classes))
    if counts.min() < 2:
        raise InputError(f"The class {classes[counts.argmin()]!r} has too few distinct images to split. Add more.")
    chosen = rank_in_group(labels) < (counts * _HELD_OUT[purpose]).round().clamp_min(1)[labels]
    held = torch.isin(contents, contents[first][chosen])
    return split[~held], split[held]


def digest_of(data: Data, holdout: bool) -> str:
    """Copies among a folder's training images change what is held out of them."""
    copies = holdout and data.name.endswith("/") and len(data.hashes[data.train.index].unique()) < len(data.train)
    return f"{data.digest}, copies together" if copies else data.digest


def in_order(names: Iterable[str]) -> list[str]:
    """As numbers if all are numbers, and otherwise as text."""
    names = sorted(names)
    return names if None in map(as_number, names) else sorted(names, key=float)


def assemble(name: str, found: Folder, device: torch.device) -> Data:
    """Order each split by class and content, so that neither file names nor packing change a result."""
    classes = in_order(found.classes) if name.endswith("/") else found.classes
    labels_of = {each: label for label, each in enumerate(classes)}
    as_found = torch.tensor([labels_of[each] for each in found.classes])
    digest, splits, notes, remarks = hashlib.sha256(), [], [], list(found.remarks)
    for images, labels, contents in found.splits:
        order = np.lexsort((contents, labels))
        digest.update(labels[order].astype("<i8").tobytes() + contents[order].astype("<u8").tobytes())
        stored = torch.from_numpy(images).to(device) if images.dtype == np.uint8 else images
        splits.append(Split(stored, torch.from_numpy(order), as_found[labels[order]], found.ranges))
    hashes = torch.from_numpy(found.splits[0].hashes.view(np.int64))
    if len(splits) == 1:
        splits = list(hold_out(splits[0], hashes, "test", classes))
        notes.append(f"{name} has no test split: {_HELD_OUT['test']:.0%} of each class is held out, with seed 0")
        if len(hashes.unique()) < len(hashes):
            digest.update(b"copies together")
    train, test = splits
    leaked = int(np.isin(found.splits[-1].hashes[test.index], found.splits[0].hashes[train.index]).sum())
    if leaked and name not in ONE_FORM:  # CIFAR's own few are part of its protocol.
        remarks.append(f"{leaked:,} of the {len(test):,} test images are also training images")
    if name in COMPLETE and (len(classes), len(train), len(test)) != COMPLETE[name]:
        notes.append(f"{name} is not the complete set: {len(train):,} training and {len(test):,} test images")
    said = tuple(f"In {name}, {remark}." for remark in remarks)
    about = tuple(notes), said, found.tested_on or "a fifth of each class, as it has no test split", found.passed_over
    return Data(name, train, test, classes, digest.hexdigest(), hashes, as_found, *about)


def generated(classes: int, train: int, test: int, seed: int = 0, device: torch.device | None = None) -> Data:
    """32×32 images of soft coloured shapes. A class is one arrangement; an image adds a shift, clutter and noise."""
    parts = []
    for split, count in enumerate((train, test)):
        images = torch.empty(classes, count, 3, 32, 32, dtype=torch.uint8)
        for label in range(classes):
            rng = torch.Generator().manual_seed(seed * 100_003 + label)
            pattern = torch.randn(1, 3, 4, 4, generator=rng)
            rng.manual_seed(int(torch.randint(2**31, (2,), generator=rng)[split]))
            coarse = pattern + 1.2 * torch.randn(count, 3, 4, 4, generator=rng)
            place = torch.cat([torch.eye(2).expand(count, 2, 2), 0.25 * torch.randn(count, 2, 1, generator=rng)], 2)
            grid = F.affine_grid(place, [count, 3, 32, 32], align_corners=False)
            drawn = F.grid_sample(coarse, grid, padding_mode="reflection", align_corners=False)
            images[label] = (128 + 48 * drawn + 8 * torch.randn(drawn.shape, generator=rng)).clamp(0, 255)
        parts.append(readers.labelled(images.flatten(0, 1).numpy(), np.arange(classes).repeat(count)))
    return assemble("generated", Folder([str(label) for label in range(classes)], parts), device or torch.device("cpu"))


def find_folder(root: Path, *names: str) -> Path | None:
    """`root` or its subfolder, whichever has one of these names, letter case and punctuation aside."""
    places = [*sorted(root.glob("*")), root]
    found = [p for p in places if p.is_dir() and any(readers.names_match(p.resolve().name, name) for name in names)]
    return found[0] if found else None


def find_imagenet(root: Path) -> Path:
    if folder := find_folder(root, "imagenet", "imagenet-1k", "ilsvrc2012", "ilsvrc"):
        return folder
    train = named(root, ("train",)) if root.is_dir() else None
    if train and any(train.glob("n[0-9]*")):
        return root
    if packed := sorted(root.glob("ILSVRC*.tar")):
        raise NoImageNet(
            f"{packed[0]} is still packed. Unpack the training tar, and each tar in it, into "
            f"{root / 'imagenet/train/<wnid>'}, and put the validation images in {root / 'imagenet/val/<wnid>'}."
        )
    raise NoImageNet(
        f"ImageNet-1K is not in {root} and is never downloaded. Put its train and val folders, or Kaggle's ILSVRC and "
        f"LOC_val_solution.csv, in {root / 'imagenet'}, {readers.OFFLINE}."
    )


def read(
    name: str,
    root: Path,
    cache: Path | None,
    size: int,
    stream: bool,
    device: torch.device,
    interpolation: str = "bilinear",
) -> Data:
    """A set of `COMPLETE` from under `root`, or the folder `name`. `ONE_FORM` ignores `size` and `stream`."""
    if name in readers.IDX:
        classes = list(map(str, range(10))) if name == "mnist" else FashionMNIST.classes
        found = Folder(classes, readers.read_mnist(name, root))
    elif name in readers.CIFAR:
        folder = None if readers.cifar_places(name, root) else find_folder(root, name)
        if folder and named(folder, ("train",)):
            found = read_folder(folder, 32, cache)
        else:
            found = Folder(*readers.read_cifar(name, root))
    elif name == "tiny-imagenet":
        folder = find_folder(root, name, "tiny-imagenet-200") or readers.unzip(
            readers.download(readers.TINY_IMAGENET, root / "tiny-imagenet-200.zip"), root / "tiny-imagenet-200"
        )
        found = read_folder(folder, 64, cache, stream)
    elif name == "imagenet":
        found = read_folder(find_imagenet(root), size, cache, stream, interpolation)
        if len(found.splits) == 1:
            raise InputError(f"ImageNet's val folder is missing from {find_imagenet(root)}. Put it beside train.")
    else:
        found = read_folder(Path(name), size, cache, stream, interpolation)
    return assemble(short_name(name), found, device)


def reader(root: Path, cache_folder: Path | None, device: torch.device) -> Callable[[Any], list[Data]]:
    """Gives a benchmark's data sets, and reads each once however many benchmarks use it."""
    read_once, generate_once = cache(read), cache(generated)

    def one_set(benchmark: Any, place: int, name: str) -> Data:
        if name == "generated":
            counts = max(2, benchmark.train_per_class or 200), benchmark.test_per_class or 50
            return generate_once(benchmark.classes, *counts, place, device)
        if name not in NAMES and not Path(name).is_dir():
            raise InputError(f"{name} is neither a folder nor one of {', '.join(NAMES)}. Check --dataset.")
        if name in ONE_FORM:
            return read_once(name, root, cache_folder, 0, False, device)
        return read_once(name, root, cache_folder, benchmark.shape[1], benchmark.crop, device, benchmark.interpolation)

    return lambda benchmark: [one_set(benchmark, place, name) for place, name in enumerate(benchmark.datasets)]


def short_name(name: str) -> str:
    """What records call a set. A folder keeps its runs when it is moved, and cannot pass for a standard set."""
    return name if name in NAMES else Path(name).resolve().name + "/"


def subset(data: Data, train_per_class: int | None, test_per_class: int | None, holdout: bool) -> Data:
    """Fewer images, and with `holdout` a tenth of the training images in place of the test split."""
    train, test = hold_out(data.train, data.hashes, "search", data.classes) if holdout else (data.train, data.test)
    train = train[rank_in_group(train.labels) < (train_per_class or len(train))]
    return replace(data, train=train, test=test[rank_in_group(test.labels) < (test_per_class or len(test))])
