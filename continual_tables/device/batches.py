"""From stored images to batches on the device: by index from one uint8 tensor, or streamed from files.

An epoch's random choices are drawn ahead, into blocks of tensors with a row for each step. A batch is a function of
one such row.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import InterpolationMode, v2

from continual_tables.data.images import Ranges, decode, square
from continual_tables.data.sources import Split
from continual_tables.device.hardware import Hardware
from continual_tables.messages import InputError

Transform = Callable[[Tensor], Tensor]
Choice = dict[str, Tensor]  # "index" has the images' positions, and "mirrored" says which to flip, if any may be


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


@dataclass
class Files(Dataset):
    """Images that are decoded or cropped a batch at a time."""

    paths: np.ndarray | Tensor  # or the pixels of a set in memory
    owners: Tensor  # for each image, its place in `transforms` and `ranges`
    transforms: list[Transform | None]
    size: int
    crop: bool
    ranges: Sequence[Ranges] = ()
    interpolation: str = "bilinear"

    def __getitem__(self, job: list[tuple[int, int | None]]) -> Tensor | InputError:
        """`job` has each image's position, and the seed of its random crop or None."""
        pixels = torch.empty(len(job), 3, self.size, self.size, dtype=torch.uint8)
        try:
            for row, (position, seed) in enumerate(job):
                pixels[row] = self.one(position, seed)
        except InputError as error:
            return error  # Raised in a worker, it would come back wrapped in a traceback.
        return pixels

    def one(self, position: int, seed: int | None) -> Tensor:
        image, transform = self._load(position, seed)[None], self.transforms[self.owners[position]]
        return transform(image) if transform else image

    def _load(self, position: int, seed: int | None) -> Tensor:
        if isinstance(self.paths, Tensor):
            image = v2.functional.to_pil_image(self.paths[position]).convert("RGB")
        else:
            ranges = self.ranges[int(self.owners[position])] if self.ranges else None
            image = decode(os.fsdecode(self.paths[position]), None if self.crop else 4 * self.size, ranges).image
        if not self.crop:
            return torch.from_numpy(square(image, self.size, self.interpolation))
        mode = InterpolationMode(self.interpolation)
        if seed is None:
            image = v2.functional.center_crop(v2.functional.resize(image, [self.size * 8 // 7], mode), [self.size])
        else:
            with torch.random.fork_rng([]):  # A crop depends on the image and the epoch, not on the worker.
                torch.default_generator.manual_seed(seed)
                image = v2.RandomResizedCrop(self.size, interpolation=mode)(image)
        return v2.functional.pil_to_tensor(image)


class Examples(NamedTuple):
    """What batches are drawn from: the images of one or more tasks, labelled by the outputs of their heads."""

    images: Tensor | Files
    labels: Tensor
    heads: int | Tensor
    flips: Tensor  # which images may be mirrored in training


class Origin(NamedTuple):
    """Where a batch came from, and its `x` and `y` before any method replaced them."""

    examples: Examples
    choice: Choice
    x: Tensor
    y: Tensor


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    head: int | Tensor  # one for all, or one for each image
    total: int  # images in all processes' parts of this batch
    origin: Origin | None = None


def count_steps(images: int, size: int) -> int:
    """The batches of one epoch. A last batch of one image joins the one before it, since BN cannot take it alone."""
    steps = math.ceil(images / size)
    if 1 < size < images and images % size == 1:
        steps -= 1
    return steps


def rows_of(block: Choice) -> list[Choice]:
    return [dict(zip(block, row, strict=True)) for row in zip(*block.values(), strict=True)]


def with_rows(blocks: list[Choice], name: str, rows: Tensor) -> list[Choice]:
    """The blocks with one more choice, of which `rows` has a row for each step of the epoch."""
    parts = rows.to(blocks[0]["index"].device).split([len(block["index"]) for block in blocks])
    return [block | {name: part} for block, part in zip(blocks, parts, strict=True)]


def _shifted(pixels: Tensor, padding: int) -> Tensor:
    """A random crop of each image, of its own size, after padding it with black."""
    (count, channels, height, width), device = pixels.shape, pixels.device
    down, across = torch.randint(2 * padding + 1, (2, count, 1, 1, 1), device=device)
    rows, columns = down + torch.arange(height, device=device)[:, None], across + torch.arange(width, device=device)
    padded = F.pad(pixels, [padding] * 4).gather(2, rows.expand(count, channels, height, width + 2 * padding))
    return padded.gather(3, columns.expand_as(pixels))


@dataclass
class Feeder:
    """Makes batches as a benchmark asks for them. `rng` is the same in every process that shares the run."""

    benchmark: Any
    hardware: Hardware
    rng: torch.Generator = field(default_factory=torch.Generator)
    layout: torch.memory_format = torch.contiguous_format

    def __post_init__(self) -> None:
        self.shape = tuple(self.benchmark.shape)
        self.shift = 255 * torch.tensor(self.benchmark.mean, device=self.hardware.device).view(-1, 1, 1)
        self.scale = 255 * torch.tensor(self.benchmark.std, device=self.hardware.device).view(-1, 1, 1)

    def examples(self, tasks: Sequence[Task], test: bool = False) -> Examples:
        """Gather tasks when they are needed. Their transforms are applied here, the same for training and testing."""
        device, crop = self.hardware.device, self.benchmark.crop
        files = partial(Files, size=self.shape[1], crop=crop, interpolation=self.benchmark.interpolation)
        splits = [task.test if test else task.train for task in tasks]
        owners = torch.arange(len(tasks)).repeat_interleave(torch.tensor([len(split) for split in splits]))
        streamed = [isinstance(split.images, np.ndarray) for split in splits]
        images: Tensor | Files
        if all(streamed):
            paths = np.concatenate([split.images[split.index.cpu().numpy()] for split in splits])
            images = files(paths, owners, [task.transform for task in tasks], ranges=[split.ranges for split in splits])
        elif any(streamed):
            raise InputError("A streamed set and one in memory cannot be trained on jointly. Merge their folders.")
        else:
            parts = [torch.as_tensor(split.images)[split.index].to(device) for split in splits]
            parts = [task.transform(part) if task.transform else part for task, part in zip(tasks, parts, strict=True)]
            if len({part.shape[1:] for part in parts}) > 1:
                parts = [self.resized(part) for part in parts]
            images = files(torch.cat(parts).cpu(), owners, [None] * len(tasks)) if crop else torch.cat(parts)
        heads = [task.head for task in tasks]
        return Examples(
            images,
            torch.cat([split.labels for split in splits]).to(device),
            heads[0] if len(set(heads)) == 1 else torch.tensor(heads)[owners].to(device),
            torch.tensor([task.flip for task in tasks])[owners],
        )

    def resized(self, pixels: Tensor) -> Tensor:
        """uint8 images at the network's size and number of channels."""
        if pixels.shape[1:] == self.shape:
            return pixels
        if self.shape[0] == 1:
            pixels = v2.functional.rgb_to_grayscale(pixels)
        mode = InterpolationMode(self.benchmark.interpolation)
        return v2.functional.resize(pixels, list(self.shape[1:]), mode).expand(-1, *self.shape)

    def prepare(self, pixels: Tensor, mirrored: Tensor | None = None, training: bool = False) -> Tensor:
        """The network's input for uint8 images, which are augmented if they are for `training`."""
        device = self.hardware.device
        pixels = pixels.to(device, non_blocking=device.type == "cuda")  # On MPS such a copy can read freed memory.
        if mirrored is not None:
            pixels = torch.where(mirrored.view(-1, 1, 1, 1), pixels.flip(3), pixels)
        pixels = self.resized(pixels)
        if training and self.benchmark.crop_padding:
            pixels = _shifted(pixels, self.benchmark.crop_padding)
        if training and self.benchmark.augment and len(pixels):
            pixels = self.benchmark.augment(pixels.clone())  # A copy, or a change in place would reach the memory.
        return pixels.to(torch.float32, memory_format=self.layout).sub_(self.shift).div_(self.scale)

    def _in_blocks(self, by_image: Choice, size: int, steps: int) -> list[Choice]:
        """A block of the full batches, and one of the last batch if that has another size."""
        images = len(by_image["index"])
        cut = images if images == steps * size else (steps - 1) * size
        by_image = {name: values.to(self.hardware.device) for name, values in by_image.items()}
        full = {name: values[:cut].view(cut // size, size) for name, values in by_image.items()}
        last = {name: values[None, cut:] for name, values in by_image.items()}
        return [block for block in (full, last) if block["index"].numel()]

    def draw(self, examples: Examples, size: int) -> list[Choice]:
        """The random choices of one training epoch."""
        images, flips = len(examples.labels), examples.flips.cpu()
        drawn = {"index": torch.randperm(images, generator=self.rng)}
        if flips.any():
            drawn["mirrored"] = (flips & (torch.rand(images, generator=self.rng) < 0.5))[drawn["index"]]
        seed = torch.randint(2**31, (), generator=self.rng)
        if isinstance(examples.images, Files):
            drawn["seeds"] = seed + drawn["index"]
        return self._in_blocks(drawn, size, count_steps(images, size))

    def own_part(self, choice: Choice) -> Choice:
        """A row of choices with only this process's images."""
        by_image = [name for name in ("index", "mirrored", "seeds") if name in choice]
        return choice | {name: self.hardware.shard(choice[name]) for name in by_image}

    def load(self, examples: Examples, blocks: list[Choice], shard: bool = True) -> Iterator[Choice]:
        """Each step's row of choices. For streamed images it gains this process's "pixels", read ahead by workers."""
        choices = [choice for block in blocks for choice in rows_of(block)]
        if isinstance(examples.images, Tensor):
            yield from choices
            return
        jobs = []
        for choice in (choice for block in blocks for choice in rows_of({n: v.cpu() for n, v in block.items()})):
            own = self.own_part(choice) if shard else choice
            seeds = own["seeds"].tolist() if "seeds" in own else [None] * len(own["index"])
            jobs.append(list(zip(own["index"].tolist(), seeds, strict=True)))
        loader = DataLoader(
            examples.images,
            batch_size=None,
            sampler=jobs,
            num_workers=0 if isinstance(examples.images.paths, Tensor) else min(16, torch.get_num_threads()),
            pin_memory=self.hardware.device.type == "cuda",
            generator=torch.Generator(),  # Otherwise it would draw from the generator that dropout uses.
        )
        for choice, pixels in zip(choices, loader, strict=True):
            if isinstance(pixels, InputError):
                raise pixels
            yield choice | {"pixels": pixels}

    def pixels(self, examples: Examples, choice: Choice) -> Tensor:
        """A row's uint8 images, before `prepare`."""
        if isinstance(examples.images, Files):
            return choice["pixels"]
        return examples.images.index_select(0, choice["index"])

    def batch(self, examples: Examples, choice: Choice, training: bool = True, shard: bool = True) -> Batch:
        """This process's part of a batch."""
        total, choice = len(choice["index"]), self.own_part(choice) if shard else choice
        x = self.prepare(self.pixels(examples, choice), choice.get("mirrored"), training)
        y = examples.labels.index_select(0, choice["index"])
        head = examples.heads if isinstance(examples.heads, int) else examples.heads[choice["index"]]
        return Batch(x, y, head, total, Origin(examples, choice, x, y))

    def batches(self, examples: Examples, size: int) -> Iterator[Batch]:
        """One training epoch."""
        return (self.batch(examples, choice) for choice in self.load(examples, self.draw(examples, size)))

    def _in_order(self, examples: Examples, shard: bool = False, mirror: bool = False) -> Iterator[Choice]:
        pixels = 2**17 if self.hardware.device.type == "cpu" else 2**21  # A CPU gains from its cache, a GPU from size.
        images, size = len(examples.labels), max(16, pixels // self.shape[1] ** 2)
        by_image = {"index": torch.arange(images)} | ({"mirrored": examples.flips} if mirror else {})
        return self.load(examples, self._in_blocks(by_image, size, math.ceil(images / size)), shard)

    def in_order(self, examples: Examples, shard: bool = False, mirror: bool = False) -> Iterator[Batch]:
        """Every image once and without augmentation, in batches of a size that suits inference."""
        return (self.batch(examples, choice, False, shard) for choice in self._in_order(examples, shard, mirror))

    def stored(self, examples: Examples) -> Tensor:
        """Every image as uint8 at the network's size, as a test would feed it before standardising it."""
        return torch.cat([self.resized(self.pixels(examples, choice)) for choice in self._in_order(examples)])
