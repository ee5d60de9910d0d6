"""From stored images to batches on the device: by index from one uint8 tensor, or streamed from files."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from errors import InputError
from hardware import Hardware
from images import decode, square

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Split:
    """Part of a data set. `split[mask]` and `split[positions]` select from it without copying images."""

    images: Tensor | np.ndarray  # all of the set's pixels, or its paths
    index: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: Tensor | slice) -> "Split":
        return Split(self.images, self.index[which], self.labels[which])

    def of(self, classes: Tensor | Sequence[int]) -> "Split":
        return self[torch.isin(self.labels, torch.as_tensor(classes))]


@dataclass(frozen=True)
class Task:
    """A stream gives `train`, `test` and a `transform` from uint8 batches to uint8 batches. The rest is filled in."""

    train: Split
    test: Split
    transform: Transform | None = None
    names: tuple[str, ...] = ()  # of its classes, in the order of the outputs
    head: int = 0
    offset: int = 0  # the head's output for the task's first class
    flip: bool = False

    @property
    def classes(self) -> int:
        return len(self.names)


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    head: int | Tensor  # one for all, or one for each image
    total: int  # images in all processes' parts of this batch


@dataclass
class Files(Dataset):
    """Images that are decoded or cropped a batch at a time."""

    paths: np.ndarray | Tensor  # or the pixels of a set in memory
    owners: Tensor  # for each image, its place in `transforms`
    transforms: list[Transform | None]
    size: int
    crop: bool

    def __getitem__(self, job: tuple[list[int], int | None]) -> Tensor | InputError:
        index, seed = job
        pixels = torch.empty(len(index), 3, self.size, self.size, dtype=torch.uint8)
        try:
            for row, i in enumerate(index):
                source = self.paths[i] if isinstance(self.paths, Tensor) else os.fsdecode(self.paths[i])
                image = self.load(source, None if seed is None else seed + i)[None]
                transform = self.transforms[self.owners[i]]
                pixels[row] = transform(image) if transform else image
        except InputError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        return pixels

    def load(self, path: str | Tensor, seed: int | None) -> Tensor:
        if not self.crop:
            return torch.from_numpy(square(self._open(path, at_least=4 * self.size), self.size))
        if seed is None:
            image = v2.functional.center_crop(v2.functional.resize(self._open(path), [self.size * 8 // 7]), [self.size])
        else:
            with torch.random.fork_rng([]):  # a crop depends on the image and the epoch, not on the worker
                torch.default_generator.manual_seed(seed)
                image = v2.RandomResizedCrop(self.size)(self._open(path))
        return v2.functional.pil_to_tensor(image)

    def _open(self, path: str | Tensor, at_least: int | None = None) -> Image.Image:
        return v2.functional.to_pil_image(path).convert("RGB") if isinstance(path, Tensor) else decode(path, at_least)


class Examples(NamedTuple):
    """What batches are drawn from: the images of one or more tasks, labelled by the outputs of their heads."""

    images: Tensor | Files
    labels: Tensor
    heads: int | Tensor
    flips: Tensor  # which images may be mirrored in training


def _steps(images: int, size: int) -> int:
    """The batches of one epoch. A last batch of one image joins the one before it."""
    return -(-images // size) - (1 < size < images and images % size == 1)


def _on_host(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """In one transfer."""
    return torch.cat(list(parts)).cpu().split([len(part) for part in parts]) if parts else []


def _marked(heads: Tensor, used: Iterable[int]) -> Tensor:
    """Tell `models.Net` which values `heads` has, so that it need not wait for the device to find out."""
    heads._used = sorted(set(used))  # type: ignore[attr-defined]
    return heads


def _shifted(pixels: Tensor, padding: int) -> Tensor:
    """A random crop of each image, of its own size, after padding it with black."""
    (count, channels, height, width), device = pixels.shape, pixels.device
    down, across = torch.randint(2 * padding + 1, (2, count, 1, 1, 1), device=device)
    rows, columns = down + torch.arange(height, device=device)[:, None], across + torch.arange(width, device=device)
    padded = F.pad(pixels, [padding] * 4).gather(2, rows.expand(count, channels, height, width + 2 * padding))
    return padded.gather(3, columns.expand_as(pixels))


@dataclass
class Feeder:
    """Makes batches of one shape and standardisation. `rng` is the same in every process that shares the run."""

    shape: tuple[int, int, int]
    mean: Sequence[float]
    std: Sequence[float]
    crop: bool
    hardware: Hardware
    rng: torch.Generator = field(default_factory=torch.Generator)
    crop_padding: int = 0
    augment: Transform | None = None
    _latest: Tensor | None = None  # the last training batch as stored, for a memory to keep

    def __post_init__(self) -> None:
        self.shift, self.scale = (
            255 * torch.tensor(v).view(-1, 1, 1).to(self.hardware.device) for v in (self.mean, self.std)
        )

    def examples(self, tasks: Sequence[Task], test: bool = False) -> Examples:
        """Gather tasks when they are needed. Their transforms are applied here, the same for training and testing."""
        device, splits = self.hardware.device, [task.test if test else task.train for task in tasks]
        owners = torch.arange(len(tasks)).repeat_interleave(torch.tensor([len(split) for split in splits]))
        images: Tensor | Files
        if all(isinstance(split.images, np.ndarray) for split in splits):
            paths = np.concatenate([split.images[split.index.numpy()] for split in splits])
            images = Files(paths, owners, [task.transform for task in tasks], self.shape[1], self.crop)
        elif any(isinstance(split.images, np.ndarray) for split in splits):
            raise InputError(
                "A streamed set and one in memory cannot be trained on jointly. Merge them into one folder."
            )
        else:
            parts = [torch.as_tensor(split.images)[split.index].to(device) for split in splits]
            parts = [task.transform(part) if task.transform else part for task, part in zip(tasks, parts, strict=True)]
            images = torch.cat(parts if len({part.shape[1:] for part in parts}) == 1 else [self.fit(p) for p in parts])
            if self.crop:
                images = Files(images.cpu(), owners, [None] * len(tasks), self.shape[1], crop=True)
        heads = torch.tensor([task.head for task in tasks])
        return Examples(
            images,
            torch.cat([split.labels for split in splits]).to(device),
            tasks[0].head if len(heads.unique()) == 1 else heads[owners].to(device),
            torch.tensor([task.flip for task in tasks])[owners],
        )

    def fit(self, pixels: Tensor) -> Tensor:
        """uint8 images at the network's size and number of channels."""
        if pixels.shape[1:] == self.shape:
            return pixels
        if self.shape[0] == 1:
            pixels = v2.functional.rgb_to_grayscale(pixels)
        return v2.functional.resize(pixels, list(self.shape[1:])).expand(-1, *self.shape)

    def prepare(self, pixels: Tensor, mirrored: Tensor | None = None, training: bool = False) -> Tensor:
        """The network's input for uint8 images, which are augmented if they are for `training`."""
        device = self.hardware.device
        pixels = pixels.to(device, non_blocking=device.type == "cuda")  # on MPS such a copy can read freed memory
        if mirrored is not None:
            pixels = torch.where(mirrored.view(-1, 1, 1, 1), pixels.flip(3), pixels)
        pixels = self.fit(pixels)
        if training and self.crop_padding:
            pixels = _shifted(pixels, self.crop_padding)
        if training and self.augment and len(pixels):
            pixels = self.augment(pixels.clone())  # a copy, or a change in place would reach the memory
        return pixels.to(torch.float32, memory_format=self.hardware._layout).sub_(self.shift).div_(self.scale)

    def pixels(self, examples: Examples, groups: Sequence[Tensor], seed: int | None = None) -> Iterator[Tensor]:
        """The uint8 images of each group of positions. Given a `seed`, streamed images are cropped at random."""
        if isinstance(examples.images, Tensor):
            yield from (examples.images.index_select(0, index) for index in groups)
            return
        loader = DataLoader(
            examples.images,
            batch_size=None,
            sampler=((index.tolist(), seed) for index in _on_host(groups)),
            num_workers=0 if isinstance(examples.images.paths, Tensor) else min(16, torch.get_num_threads()),
            pin_memory=self.hardware.device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the generator that dropout uses
        )
        for result in loader:
            if isinstance(result, InputError):
                raise result
            yield result

    def shuffle(self, examples: Examples, size: int) -> tuple[list[Tensor], Tensor | None]:
        """One epoch: the positions of each batch, and which images are mirrored."""
        groups = list(torch.randperm(len(examples.labels), generator=self.rng).to(self.hardware.device).split(size))
        if size > 1 and len(groups) > 1 and len(groups[-1]) == 1:  # BN cannot take one image, and none is dropped
            groups[-2:] = [torch.cat(groups[-2:])]
        if not examples.flips.any():
            return groups, None
        mirrored = examples.flips & (torch.rand(len(examples.flips), generator=self.rng) < 0.5)
        return groups, mirrored.to(self.hardware.device)

    def _epoch(self, examples: Examples, size: int) -> tuple[list[Tensor], Tensor | None, int]:
        """The random choices that `load` needs for one training epoch."""
        return *self.shuffle(examples, size), int(torch.randint(2**31, (), generator=self.rng))

    def batches(self, examples: Examples, size: int) -> Iterator[Batch]:
        """This process's part of each batch of one training epoch."""
        return self.load(examples, *self._epoch(examples, size))

    def in_order(self, examples: Examples, shard: bool = False, mirror: bool = False) -> Iterator[Batch]:
        """Every image once and without augmentation, in batches of a size that suits inference."""
        device, size = self.hardware.device, max(16, 2**17 // self.shape[1] ** 2)
        groups = torch.arange(len(examples.labels), device=device).split(size)
        return self.load(examples, groups, examples.flips.to(device) if mirror else None, shard=shard)

    def load(
        self,
        examples: Examples,
        groups: Sequence[Tensor],
        mirrored: Tensor | None,
        seed: int | None = None,
        shard: bool = True,
    ) -> Iterator[Batch]:
        parts = [self.hardware.shard(group) for group in groups] if shard else groups
        heads, training = examples.heads, seed is not None
        used = [] if isinstance(heads, int) else _on_host(heads[torch.cat(list(parts))].split(list(map(len, parts))))
        for step, (index, pixels) in enumerate(zip(parts, self.pixels(examples, parts, seed), strict=True)):
            if training:
                self._latest = pixels
            x = self.prepare(pixels, None if mirrored is None else mirrored[index], training)
            head = heads if isinstance(heads, int) else _marked(heads[index], used[step].tolist())
            yield Batch(x, examples.labels.index_select(0, index), head, groups[step].shape[0])
