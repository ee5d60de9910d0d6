"""A row's network without its data: its size, and roughly what training it costs."""

import itertools
import traceback
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from common import Row, Task
from continual_tables import checks
from continual_tables.messages import InputError
from continual_tables.storage.syntax import is_library_file, is_shared_file
from models import BATCH_NORMS, Growing, Model, Net, Shape, Tree


class Network(NamedTuple):
    kind: type
    params: int
    trained: int  # parameters that one step changes
    features: int | None  # the width before the classifier
    flops: float  # of one image, forward and backward
    batch_norm: bool  # it normalises by the batch in training


@cache
def inspect(model: Model, shape: Shape, heads: tuple[int, ...], classes: tuple[int, ...]) -> Network:
    """Build the network and count one step on the meta device, or on the CPU if it needs real values."""
    for device in ("meta", "cpu"):
        try:
            with torch.device(device), warnings.catch_warnings(action="ignore"):
                return _count(model(shape, list(heads)), shape, len(heads), classes)
        except InputError:
            raise
        except (RuntimeError, ValueError, AssertionError, TypeError, ZeroDivisionError) as error:
            files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
            *_, last = itertools.filterfalse(is_library_file, files)
            if device == "cpu" and not is_shared_file(last):  # For the user's own code, a traceback is the best help.
                raise
            cause = str(error).partition("\n")[0]
    size = "×".join(map(str, shape))
    raise InputError(f"its network does not take {size} images ({cause}). Change the model or --image-size.")


def _count(net: Any, shape: Shape, heads: int, classes: tuple[int, ...]) -> Network:
    checks.check_network(net)
    if isinstance(net, Growing):
        for count in classes:
            net.grow(count)
    last = (len(classes) if isinstance(net, Tree) else heads) - 1  # A tree has a node for each task, in any scenario.
    with FlopCounterMode(display=False) as counter:
        net(torch.zeros(2, *shape), last)
    params = sum(p.numel() for p in net.parameters())
    used = [*net.body.parameters(), *net.heads[-1].parameters()] if type(net) is Net else net.parameters()
    trained = sum(p.numel() for p in used if p.requires_grad)
    frozen = sum(p.numel() for p in net.parameters() if not p.requires_grad)
    # Where a layer trains, its backward pass costs twice its forward one.
    flops = counter.get_total_flops() / 2 * (1 + 2 * trained / max(1, trained + frozen))
    by_batch = any(isinstance(m, BATCH_NORMS) and m.training for m in net.train().modules())
    return Network(type(net), params, trained, getattr(net, "features", None), flops, by_batch)


def of_run(row: Row, network: Network, tasks: Sequence[Task]) -> float:
    """In FLOPs, for ordering runs and weighing their progress. A step's overhead counts as FLOPs that take as long."""
    images = sum(len(task.train) for task in tasks[: row.benchmark.tasks])
    passes = max(1, row.training.epochs) if network.trained else 1
    return passes * images * (network.flops + (6e7 + 200 * network.trained) / row.training.batch_size)
