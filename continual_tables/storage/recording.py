"""What wraps the loop from outside: its curves, measures, progress and checkpoints."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from continual_tables.device import company
from continual_tables.device.batches import count_steps
from continual_tables.messages import InputError, say_once
from continual_tables.storage import checkpoints
from continual_tables.storage.snapshots import Objects, Unholdable, testing

SAVE_EVERY = 120.0  # seconds after which the end of an epoch is saved, besides the end of a task
SAVING_SHARE = 0.05  # of a run's time, at most


class Event(NamedTuple):
    """What the loop has just finished: a "step", an "epoch" or a "task"."""

    kind: str
    losses: Any = None  # of the step, or of each of several that were replayed
    images: int = 0  # of each step


def follow(
    method: Any,
    loop: Generator[Event, None, None],
    saved: checkpoints.Checkpoint | None,
    save: Callable[[checkpoints.Checkpoint], None] | None,
    progress: Callable[[float], object] | None,
    measures: Sequence[Any],
) -> None:
    """Take `loop`, which has not started, to its end. `progress` is told the share of the run that is done."""
    run, stages, saved_at = method.run, len(method.stages()), time.monotonic()
    objects: Any = checkpoints.index_objects(method) if saved or save or measures else None
    if saved:
        checkpoints.restore(objects, saved)
    steps: list[Event] = []
    saving_takes = 0.1 + sum(p.nbytes for p in run.net.parameters()) / 1e8  # seconds, until it has been timed

    def position(share_of_task: float) -> float:
        """In tasks learned. Joint training has all its tasks in one stage."""
        before = run.t if stages > 1 else 0
        return round(before + (run.t + 1 - before) * share_of_task, 6)

    with closing(loop):
        for event in loop:
            company.stop_if_asked()
            if event.kind == "step":
                steps.append(event)
                each_epoch = count_steps(len(run.examples.labels), run.training.batch_size)
                taken = run.epoch * each_epoch + run.step + 1
                share = taken / (run.training.epochs * each_epoch)
                _measure(objects, [m for m in measures if m.every and taken % m.every == 0], position(share))
                if progress:
                    progress((len(run.accuracy) + min(1.0, share)) / stages)
                continue
            if event.kind == "epoch":
                _log_loss(run, steps, position(run.epochs_done / run.training.epochs))
                steps.clear()
                due = run.epochs_done < run.training.epochs and time.monotonic() - saved_at > SAVE_EVERY
            else:
                _log_batch_norm(run)
                _measure(objects, [measure for measure in measures if not measure.every], run.t + 1)
                if progress and not (run.parameters and run.training.epochs):  # No step has told of this task.
                    progress(len(run.accuracy) / stages)
                due = len(run.accuracy) < stages
            # Saving holds up every run in the process.
            if save and due and saving_takes * company.size() <= SAVING_SHARE * (time.monotonic() - saved_at):
                began = time.monotonic()
                _save(objects, save)
                saved_at = time.monotonic()
                saving_takes = saved_at - began


def _measure(objects: Objects, measures: Sequence[Any], position: float) -> None:
    for measure in measures:
        with objects.undone(), testing(objects.root):
            value = measure.function(objects.root)
        curve = objects.root.run.curves.setdefault(measure.name, [])
        try:
            if value is not None:
                curve.append([position, float(value.detach() if isinstance(value, Tensor) else value)])
        except (TypeError, ValueError, RuntimeError):
            kind = type(value).__name__
            raise InputError(f"The measure {measure.name!r} gave a {kind}. Return one number, or None.") from None


def _log_loss(run: Any, steps: list[Event], position: float) -> None:
    """The epoch's mean over images. A method whose `backward` returns no loss has none."""
    known = [step for step in steps if step.losses is not None]
    losses = torch.cat([step.losses.float().view(-1) for step in known]).tolist() if known else []
    sizes = [step.images for step in known for _ in range(step.losses.numel())]
    weighted = [loss * size for loss, size in zip(losses, sizes, strict=True) if not math.isnan(loss)]
    own = torch.tensor([math.fsum(weighted), len(weighted)], device=run.hardware.device)
    total, count = run.hardware.sum(own).tolist()
    if count:
        images = sum(sizes) + sum(step.images for step in steps if step.losses is None)
        run.curves.setdefault("epoch_loss", []).append([position, float(f"{total / images:.5g}")])


def _log_batch_norm(run: Any) -> None:
    """Keep the first BN layer after each task, so that its figures need no run of their own."""
    layer = next((m for m in run.net.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)), None)
    if layer is not None and hasattr(run.net, "body") and layer.affine and layer.track_running_stats:
        names = {"mean": "running_mean", "variance": "running_var", "scale": "weight", "shift": "bias"}
        values = {name: getattr(layer, key).tolist() for name, key in names.items()}
        run.batch_norm.append({name: [float(f"{value:.4g}") for value in values[name]] for name in names})


def _save(objects: Objects, save: Callable[[checkpoints.Checkpoint], None]) -> None:
    try:
        save(checkpoints.capture(objects))
    except Unholdable as error:
        say_once(
            f"{type(objects.root).__name__}: {error}. Meanwhile nothing is saved, and a stopped run starts over. "
            "Keep tensors, numbers, layers and optimizers in the method's attributes."
        )
