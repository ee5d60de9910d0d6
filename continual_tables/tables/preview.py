"""What was read, shown before any training: a few lines for each data set, and a contact sheet."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from common import Benchmark
from continual_tables.data.sources import Data, Split, rank_in_group
from continual_tables.device.batches import Feeder, Task
from continual_tables.device.hardware import Hardware
from continual_tables.messages import printable
from continual_tables.storage import store

_SIDE, _GAP, _TEXT, _WIDTH = 48, 10, 16, 1280  # in pixels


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


def _samples(data: Data, part: Split, count: int, benchmark: Benchmark) -> list[list[Image.Image]]:
    """Each class's first images, as a test would feed them to the network before standardising them."""
    part = part[rank_in_group(part.labels) < count]
    feed = Feeder(benchmark, Hardware())
    found: list[list[Image.Image]] = [[] for _ in data.classes]
    for label, pixels in zip(part.labels.tolist(), feed.stored(feed.examples([Task(part, part)])), strict=True):
        found[label].append(Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).numpy()).resize((_SIDE, _SIDE)))
    return found


def _contact_sheet(sets: Sequence[tuple[Data, Benchmark]], path: Path) -> None:
    font, parts = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 12), []
    for data, benchmark in sets:
        trained, tested = (4, 2) if len(data.classes) <= 40 else (2, 1)
        width, height = (trained + tested) * _SIDE + 3 * _GAP, _TEXT + _SIDE + _GAP
        across = min(_WIDTH // width, max(2, len(data.classes)))
        down = math.ceil(len(data.classes) / across)
        sheet = Image.new("RGB", (max(600, across * width), 2 * _TEXT + down * height), "white")
        draw = ImageDraw.Draw(sheet)
        draw.text((_GAP, 6), printable(f"{data.name}: training images, and after the gap test images"), "black", font)
        training, testing = _samples(data, data.train, trained, benchmark), _samples(data, data.test, tested, benchmark)
        for number, (train, test) in enumerate(zip(training, testing, strict=True)):
            x, y = _GAP + number % across * width, 2 * _TEXT + number // across * height
            draw.text((x, y), printable(data.classes[number])[: width // 8], "black", font)
            for start, pictures in ((x, train), (x + trained * _SIDE + _GAP // 2, test)):
                for place, picture in enumerate(pictures):
                    sheet.paste(picture, (start + place * _SIDE, y + _TEXT))
        parts.append(sheet)
    whole = Image.new("RGB", (max(part.width for part in parts), sum(part.height for part in parts)), "white")
    for number, part in enumerate(parts):
        whole.paste(part, (0, sum(above.height for above in parts[:number])))
    whole.save(content := io.BytesIO(), "PNG")
    store.write(path, content.getvalue(), durable=False)


def show(uses: Sequence[tuple[Data, Benchmark]], path: Path) -> None:
    """`uses` may repeat a set. `generated` is no reading of anything, and is left out."""
    sets = list({data.digest: (data, benchmark) for data, benchmark in uses if data.name != "generated"}.values())
    if sets:
        _contact_sheet(sets, path)
        print(*(line for data, _ in sets for line in _lines(data)), f"A few images of each class: {path}", sep="\n")
