"""What was read, shown before any training: a few lines for each data set, and a contact sheet."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from matplotlib import font_manager
from PIL import ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms import v2
from torchvision.utils import make_grid

from common import Benchmark
from continual_tables.data.sources import Data, Split, rank_in_group
from continual_tables.device.batches import Feeder, Task
from continual_tables.device.hardware import Hardware
from continual_tables.messages import printable
from continual_tables.storage import store

_SIDE = 48  # of an image, in pixels


def _lines(data: Data) -> list[str]:
    def split(part: Split) -> str:
        counts = part.labels.bincount(minlength=len(data.classes))
        ends = [f"{counts[end]:,} ({data.classes[end]})" for end in (counts.argmin(), counts.argmax())]
        each = f"{counts[0]:,}" if counts.min() == counts.max() else f"from {ends[0]} to {ends[1]}"
        return f"{len(part):,} images, {each} a class"

    names = ", ".join(data.classes[:6]) + (", …" if len(data.classes) > 6 else "")
    lines = [f"Data {data.name}: {len(data.classes)} classes: {names}", f"  training: {split(data.train)}"]
    lines.append(f"  test: {split(data.test)}; from {data.tested_on}")
    if data.passed_over:
        lines.append(f"  files passed over: {data.passed_over}")
    return [printable(line) for line in lines]


def _samples(data: Data, part: Split, count: int, benchmark: Benchmark) -> Tensor:
    """Each class's first images as a test would feed them, before standardising. White squares fill up a short row."""
    part, feed = part[rank_in_group(part.labels) < count], Feeder(benchmark, Hardware())
    pixels = v2.functional.resize(feed.stored(feed.examples([Task(part, part)])), [_SIDE, _SIDE])
    found = torch.full((len(data.classes), count, 3, _SIDE, _SIDE), 255, dtype=torch.uint8)
    found[part.labels, rank_in_group(part.labels)] = pixels
    return found


def _tiles(data: Data, benchmark: Benchmark) -> Iterator[Tensor]:
    """Each class's name, above three training images, a gap and a test image."""
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 12)
    training, testing = _samples(data, data.train, 3, benchmark), _samples(data, data.test, 1, benchmark)
    for name, train, test in zip(data.classes, training, testing, strict=True):
        row = torch.cat([*train, v2.functional.pad(test[0], [6, 0, 0, 0], 255)], 2)
        tile = v2.functional.to_pil_image(v2.functional.pad(row, [0, 16, 0, 0], 255))
        ImageDraw.Draw(tile).text((0, 0), printable(f"{name}, in {data.name}"), "black", font)
        yield v2.functional.pil_to_tensor(tile)


def show(uses: Sequence[tuple[Data, Benchmark]], path: Path) -> None:
    """`uses` may repeat a set. `generated` is no reading of anything, and is left out."""
    sets = list({data.digest: (data, benchmark) for data, benchmark in uses if data.name != "generated"}.values())
    if sets:
        sheet = make_grid([tile for each in sets for tile in _tiles(*each)], nrow=6, padding=10, pad_value=255)
        v2.functional.to_pil_image(sheet).save(content := io.BytesIO(), "PNG")
        store.write(path, content.getvalue(), durable=False)
        print(*(line for data, _ in sets for line in _lines(data)), sep="\n")
        print(f"Three training images and a test image of each class: {path}")
