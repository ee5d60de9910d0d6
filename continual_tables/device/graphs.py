"""Whole steps, from picking the batch to the update, recorded once as a CUDA graph and then replayed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from continual_tables.device import company, cuda, guard
from continual_tables.device.batches import Choice, count_steps
from continual_tables.messages import InputError, out_of_memory, say_once
from continual_tables.storage.recording import Event
from continual_tables.storage.syntax import is_shared

_AHEAD = 16  # launches between two looks at the device; a full queue would block inside the driver


@dataclass
class _Graph:
    """It picks its own row of `block` by a counter on the device, so a step costs the host one launch."""

    block: Choice
    row: Tensor
    losses: Tensor
    captured: Any = None


class Repeater:
    """Calls `function` for rows of a block. Once the guard has passed a call, those of its shape are replayed."""

    def __init__(self, method: Any, function: Callable[[Choice], Tensor | None]) -> None:
        self.method, self.function, self.device = method, function, method.run.hardware.device
        self.graphs: dict[object, _Graph] = {}
        self.allowed, self.warm = method.run.hardware.graphs, False

    def take_all(self, block: Choice) -> None:
        done, rows = 0, len(next(iter(block.values())))
        while done < rows:
            done += len(self.take(block, done, rows - done))

    def take(self, block: Choice, start: int, most: int) -> Tensor:
        """At least one row from `start` on, and at most `most`. Returns their losses, with NaN for none."""
        shapes = tuple((name, values.shape) for name, values in block.items())
        if shapes in self.graphs:
            return self._replay(self.graphs[shapes], block, start, most)
        losses: list[Tensor] = []

        def call() -> None:
            losses.append(self._call({name: values[start] for name, values in block.items()}))

        if not (self.allowed and self.warm):  # The first call lets the optimizer, cuDNN and cuBLAS set themselves up.
            call()
        elif reason := guard.why_not(self.method, call):
            self.allowed = False
            say_not_replayed(self.method, f"a step {reason}")
        else:
            self.graphs[shapes] = self._capture(block)
        self.warm = True
        return losses[0]

    def _call(self, choice: Choice) -> Tensor:
        loss = self.function(choice)
        return torch.full((1,), math.nan, device=self.device) if loss is None else loss.float().view(1)

    def _capture(self, block: Choice) -> _Graph:
        """Capturing computes nothing, so no step is taken twice."""
        own = {name: values.clone() for name, values in block.items()}
        losses = torch.zeros(len(next(iter(block.values()))), device=self.device)
        graph = _Graph(own, torch.zeros(1, dtype=torch.long, device=self.device), losses)

        def next_row() -> None:
            loss = self._call({name: values.index_select(0, graph.row)[0] for name, values in own.items()})
            losses.index_copy_(0, graph.row, loss)
            graph.row += 1

        with ExitStack() as flags, company.keeping_the_turn():
            for group in getattr(self.method.run.optimizer, "param_groups", []):
                if group.get("fused") and "capturable" in group:  # A fused Adam has its step count on the device.
                    flags.enter_context(patch.dict(group, capturable=True))
            try:
                graph.captured = cuda.capture(next_row)
            except Exception as error:
                if out_of_memory(error) or out_of_memory(error.__context__ or error):
                    raise torch.OutOfMemoryError from error
                cause = str(error.__context__ or error).partition("\n")[0]
                raise InputError(f"A step could not be captured ({cause}). Run it again with --no-graphs.") from error
        return graph

    def _replay(self, graph: _Graph, block: Choice, start: int, count: int) -> Tensor:
        for name, values in block.items():
            graph.block[name].copy_(values)
        graph.row.fill_(start)
        with company.away():
            earlier = cuda.mark(self.device)
            for launched in range(1, count + 1):
                graph.captured.replay()
                if launched % _AHEAD == 0:
                    earlier()
                    earlier = cuda.mark(self.device)
                    company.stop_if_asked()
            cuda.mark(self.device)()
        self.method.run.replayed = True
        return graph.losses[start : start + count].clone()


def say_not_replayed(method: Any, reason: str) -> None:
    names = f"{type(method).__name__} on {type(method.run.net).__name__}"
    say_once(f"{names} trains without CUDA graphs, which is slower, since {reason}.")


def replaying(step: Callable, step_by_step: Callable, measures: Sequence[Any]) -> Callable[[Any], Iterator[Event]]:
    """What the loop can take in place of `step_by_step`. It pauses wherever one of `measures` is due."""
    repeaters: dict[int, Repeater] = {}  # A task has its own optimizer, head and examples, and so its own graphs.
    images: dict[int, int] = {}  # that a batch has in all, by the number of its new ones

    def take_steps(method: Any) -> Iterator[Event]:
        run = method.run
        if not (run.hardware.graphs and isinstance(run.examples.images, Tensor)):
            return step_by_step(method)
        if not (is_shared(method.batches) and is_shared(method.draw_epoch)):
            say_not_replayed(method, "it makes its own batches")
            return step_by_step(method)
        return in_blocks(method, run)

    def in_blocks(method: Any, run: Any) -> Iterator[Event]:
        def one_step(choice: Choice) -> Tensor | None:
            batch = method.make_batch(run.examples, choice)
            images[len(choice["index"])] = batch.total
            return step(method, batch)

        if run.t not in repeaters:
            repeaters.clear()
            repeaters[run.t] = Repeater(method, one_step)
        done, earlier = 0, run.epoch * count_steps(len(run.examples.labels), run.training.batch_size)
        for block in method.draw_epoch(run.examples):
            first, (rows, size) = done, block["index"].shape
            while done < first + rows:
                pauses = [m.every - (earlier + done) % m.every for m in measures if m.every]
                run.step = done
                losses = repeaters[run.t].take(block, done - first, min([first + rows - done, *pauses]))
                done += len(losses)
                run.step = done - 1
                yield Event("step", losses, images[size])

    return take_steps
