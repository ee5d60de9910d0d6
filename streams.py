"""Benchmarks: which data, how it is cut into a stream of tasks, and how the network sees it."""

import hashlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2

import sources
from batches import Task, Transform
from errors import InputError
from models import Shape
from sources import Data, subset


@dataclass(frozen=True)
class Benchmark:
    """Data, how it is cut into tasks, and how the network sees it.

    The scenario is "task" (a head a task), "domain" (one head) or "class" (one head over the classes seen).
    """

    datasets: tuple[str, ...]
    classes: int  # of each set: `generated` draws as many, and parameters are counted with them when there is no data
    stream: Callable[[Data, "Benchmark", torch.Generator], list[Task]]
    classes_per_task: int | None = None
    scenario: str = "task"
    shape: Shape = (3, 32, 32)
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    flip: bool = False  # mirror at random in training, but for MNIST and Fashion-MNIST
    crop: bool = False  # random resized crops in training and the centre crop in testing; a folder is streamed
    start_at: int = 0  # the set that comes first; the earlier ones move to the end
    tasks: int | None = None  # at most so many of the stream's tasks
    train_per_class: int | None = None
    test_per_class: int | None = None
    holdout: bool = False  # test on a tenth of the training images, and leave the test split unread
    crop_padding: int = 0  # in training, pad each image by so many black pixels and crop it at random
    augment: Transform | None = None  # of each uint8 training batch, after the flip and the crop
    first_task: int | None = None  # its number of classes, if that is not `classes_per_task`
    class_order: tuple[int, ...] | int | None = None  # for every seed: the labels, or NumPy's seed for shuffling them


def split_classes(data: Data, benchmark: Benchmark, rng: torch.Generator) -> list[Task]:
    """The classes, shuffled, in groups of `classes_per_task`. Those that do not fill a last task are left out."""
    count, fixed = len(data.classes), benchmark.class_order
    size, order = benchmark.classes_per_task or count, torch.randperm(count, generator=rng)
    if fixed is not None:
        order = torch.tensor(np.random.RandomState(fixed).permutation(count) if isinstance(fixed, int) else fixed)
        if sorted(order.tolist()) != list(range(count)):
            raise InputError(f"class_order must have each number from 0 to {count - 1} once. Correct it.")
    if (first := benchmark.first_task or size) > count:
        return []
    groups = [order[:first], *(group for group in order[first:].split(size) if len(group) == size)]
    return [Task(data.train.of(group), data.test.of(group)) for group in groups]


def permute(images: Tensor, seed: int) -> Tensor:
    order = torch.randperm(images.shape[2:].numel(), generator=torch.Generator().manual_seed(seed))
    return images.flatten(2)[:, :, order].view_as(images)


def permuted(data: Data, benchmark: Benchmark, rng: torch.Generator, tasks: int, keep_first: bool) -> list[Task]:
    seeds = torch.randint(2**31, (tasks,), generator=rng).tolist()
    transforms = [None if keep_first and t == 0 else partial(permute, seed=seed) for t, seed in enumerate(seeds)]
    return [Task(data.train, data.test, transform) for transform in transforms]


def rotate(images: Tensor, degrees: float) -> Tensor:
    return torch.cat([v2.functional.rotate(part, degrees, InterpolationMode.BILINEAR) for part in images.split(4096)])


def rotated(data: Data, benchmark: Benchmark, rng: torch.Generator, tasks: int, step: float) -> list[Task]:
    return [Task(data.train, data.test, partial(rotate, degrees=t * step) if t else None) for t in range(tasks)]


IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SPLIT_CIFAR100 = Benchmark(("cifar100",), 100, split_classes, classes_per_task=5)
SPLIT_IMAGENET = Benchmark(("imagenet",), 1000, split_classes, 100, shape=(3, 224, 224), flip=True, crop=True)
PERMUTED_MNIST = Benchmark(
    ("mnist",), 10, partial(permuted, tasks=5, keep_first=True), None, "domain", (1, 28, 28), (0.1307,), (0.3081,)
)
ROTATED_MNIST = replace(PERMUTED_MNIST, stream=partial(rotated, tasks=5, step=22.5))
TREE_CIFAR100 = replace(SPLIT_CIFAR100, shape=(3, 64, 64), mean=IMAGENET_MEAN, std=IMAGENET_STD, flip=True)
TREE_TINY_IMAGENET = replace(TREE_CIFAR100, datasets=("tiny-imagenet",), classes=200, classes_per_task=10)
TREE_MNIST = replace(
    TREE_CIFAR100,
    datasets=("mnist",),
    classes=10,
    stream=partial(permuted, tasks=50, keep_first=False),
    classes_per_task=None,
    flip=False,
)


def derive_seed(*keys: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:4])


def _seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _is_random(task: Task, side: int) -> bool:
    """Whether its transform draws from a global generator, or gives another result the second time."""

    def states() -> object:
        return torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()  # type: ignore[index]

    if task.transform is None:
        return False
    images = task.train.images
    sample = images[:8] if isinstance(images, Tensor) else torch.arange(3 * side**2).view(1, 3, side, side).byte()
    before, first, second = states(), task.transform(sample.clone()), task.transform(sample.clone())
    return states() != before or not torch.equal(first, second)


def make_tasks(benchmark: Benchmark, sets: Sequence[Data], seed: int) -> list[Task]:
    """The whole stream, one set after another, with labels turned into the outputs of each task's head."""
    if benchmark.scenario not in ("task", "domain", "class"):
        raise InputError(f'There is no scenario {benchmark.scenario!r}. Use "task", "domain" or "class".')
    rng, first = torch.Generator().manual_seed(derive_seed(seed, "stream")), benchmark.start_at % len(sets)
    _seed_all(derive_seed(seed, "stream's own draws"))
    tasks: list[Task] = []
    for data in [*sets[first:], *sets[:first]]:
        data = subset(data, benchmark.train_per_class, benchmark.test_per_class, benchmark.holdout)
        for task in benchmark.stream(data, benchmark, rng):
            classes = task.train.labels.unique()
            if not len(task.test) or not torch.isin(task.test.labels, classes).all():
                raise InputError(
                    f"Task {len(tasks) + 1} needs test images, all of classes that it trains on. Add them."
                )
            if _is_random(task, benchmark.shape[1]):
                raise InputError(
                    f"The transform of task {len(tasks) + 1} is random, but it is applied only once, and to the test "
                    "images too. To augment each training batch, use the benchmark's flip, crop_padding or augment."
                )
            offset = sum(earlier.classes for earlier in tasks) if benchmark.scenario == "class" else 0
            train, test = (
                replace(s, labels=torch.searchsorted(classes, s.labels) + offset) for s in (task.train, task.test)
            )
            head = len(tasks) if benchmark.scenario == "task" else 0
            flip = benchmark.flip and data.name not in ("mnist", "fashion-mnist")
            names = tuple(data.classes[label] for label in classes.tolist())
            tasks.append(Task(train, test, task.transform, names, head, offset, flip))
    if not tasks:
        remedy = "first_task" if benchmark.first_task else "--classes-per-task"
        raise InputError(f"{sets[0].name} has {len(sets[0].classes)} classes, too few for a task. Lower {remedy}.")
    return tasks


def head_sizes(tasks: Sequence[Task]) -> list[int]:
    heads = range(tasks[-1].head + 1)
    return [max(task.offset + task.classes for task in tasks if task.head == head) for head in heads]


def _reader(root: Path, cache_folder: Path | None, device: torch.device) -> Callable[[Benchmark], list[Data]]:
    """Gives a benchmark's data sets, and reads each once however many benchmarks use it."""
    read, generate = cache(sources.read), cache(sources.generated)

    def sets_of(benchmark: Benchmark) -> list[Data]:
        sets = []
        for place, name in enumerate(benchmark.datasets):
            if name == "generated":
                counts = max(2, benchmark.train_per_class or 200), benchmark.test_per_class or 50
                sets.append(generate(benchmark.classes, *counts, place, device))
            elif name in sources.NAMES or Path(name).is_dir():
                form = (0, False) if name in sources.ONE_FORM else (benchmark.shape[1], benchmark.crop)
                sets.append(read(name, root, cache_folder, *form, device))
            else:
                raise InputError(f"{name} is neither a folder nor one of {', '.join(sources.NAMES)}. Check --dataset.")
        return sets

    return sets_of
