"""Stored images that a method holds, with any fields of its own."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from batches import Batch, Split, _marked
from errors import InputError
from sources import rank_in_group

_Draw = tuple[Tensor, Tensor, list[int], int]  # this process's positions, flips and heads, and the whole batch's size


def spread(groups: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """`count` random positions, as evenly over the values of `groups` as their sizes allow."""
    order = torch.randperm(len(groups), generator=rng)
    return order[rank_in_group(groups.cpu()[order]).argsort(stable=True)[:count]]


@dataclass
class Buffer:
    """`buffer["labels"]` is a field, with a row for each image. So are "images", "heads", "tasks" and your own."""

    run: Any
    fields: dict[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.fields.get("labels", ()))

    def __getitem__(self, name: str) -> Tensor:
        return self.fields[name]

    def _names(self) -> list[str]:
        """`fields` may be a method's whole state."""
        return [
            name for name, value in self.fields.items() if isinstance(value, Tensor) and value.shape[:1] == (len(self),)
        ]

    def add(self, images: Batch | Split, **own: Tensor) -> None:
        """Store this step's batch, or a part of `run.task.train`, as it was before any augmentation."""
        run, feed, device = self.run, self.run.feed, self.run.hardware.device
        if isinstance(images, Split):
            examples = feed.examples([replace(run.task, train=images)])
            groups = torch.arange(len(images), device=device).split(256)
            pixels, labels = torch.cat([feed.fit(part) for part in feed.pixels(examples, groups)]), examples.labels
        elif run.hardware.processes > 1:
            raise InputError(
                "Each process sees only a part of a batch, so none can store it. Leave out --data-parallel."
            )
        elif feed._latest is None or len(feed._latest) != len(images.y):
            raise InputError("A buffer can store only the batch that `Method.batches` gave last. Add that one.")
        else:
            pixels, labels = feed.fit(feed._latest), images.y
        head = run.task.head if isinstance(images, Split) else images.head
        new = {"images": pixels, "labels": labels, "heads": torch.zeros_like(labels) + head}
        new |= {
            "tasks": torch.full_like(labels, run.t),
            "flips": torch.full_like(labels, run.task.flip, dtype=torch.bool),
        }
        new = {name: value.detach().to(device) for name, value in (new | own).items()}
        self.fields.update({name: torch.cat([self[name], v]) for name, v in new.items()} if len(self) else new)

    def keep(self, positions: Tensor) -> None:
        """Drop every other image."""
        self.fields.update({name: self[name][positions] for name in self._names()})

    def sample(self, count: int) -> tuple[Batch, dict[str, Tensor]]:
        """At most `count` random images as a training batch, augmented as any other, and their fields."""
        chosen = torch.randperm(len(self), generator=self.run.feed.rng)[:count]
        [draw] = self._draw(lambda: chosen, 1)
        return self._batch(draw), {name: self[name][draw[0]] for name in self._names()}

    def _draw(self, choose: Callable[[], Tensor], steps: int) -> list[_Draw]:
        """The random choices of so many steps, sent to the device together."""
        hardware, heads = self.run.hardware, self["heads"].cpu()
        chosen, mirrored, totals = [], [], []
        for _ in range(steps):
            totals.append(len(positions := choose().cpu()))
            chosen.append(hardware.shard(positions))
            mirrored.append(hardware.shard(torch.rand(len(positions), generator=self.run.feed.rng) < 0.5))
        sent = (torch.cat(parts).to(hardware.device).split(list(map(len, chosen))) for parts in (chosen, mirrored))
        return list(zip(*sent, (heads[part].tolist() for part in chosen), totals, strict=True))

    def _batch(self, draw: _Draw) -> Batch:
        index, mirrored, heads, total = draw
        x = self.run.feed.prepare(self["images"].index_select(0, index), mirrored & self["flips"][index], training=True)
        return Batch(x, self["labels"][index], _marked(self["heads"][index], heads), total)
