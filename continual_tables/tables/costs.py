"""A row's network without its data: its size, and roughly what training it costs."""

import itertools
import math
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
from continual_tables.storage.syntax import is_library_file, is_shared_file, unbind
from methods import Cumulative, Joint, Memory
from models import BATCH_NORMS, Growing, Model, Shape, Tree


class Network(NamedTuple):
    kind: type
    params: int
    trained: int  # parameters that one step changes
    features: int | None  # the width before the classifier
    flops: int  # of one image, forward and backward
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
        logits = net(torch.zeros(2, *shape), last)
        # Where every layer trains, the backward pass is twice the forward one, and slow to simulate.
        passes = 3 if all(p.requires_grad for p in net.parameters()) else 1
        trained = sum(p.numel() for p in _leaves(logits))
        if trained and passes == 1:
            logits.sum().backward()
    params, flops = sum(p.numel() for p in net.parameters()), passes * counter.get_total_flops() // 2
    by_batch = any(isinstance(m, BATCH_NORMS) and m.training for m in net.train().modules())
    return Network(type(net), params, trained, getattr(net, "features", None), flops, by_batch)


def _leaves(output: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that would get a gradient from it."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def of_stages(row: Row, network: Network, tasks: Sequence[Task]) -> list[float]:
    """In FLOPs, with a step's update and overhead counted as the FLOPs that take as long."""
    images, batch = [len(task.train) for task in tasks[: row.benchmark.tasks]], row.training.batch_size
    method, _, options = unbind(row.method)
    kinds, overhead, costs = getattr(method, "__mro__", ()), 6e7 + 200 * network.trained, []
    passes = max(1, row.training.epochs) if network.trained else 1
    for t, count in enumerate(itertools.accumulate(images) if Cumulative in kinds else images):
        recalled = 0.0  # images from a memory, in each step
        if Memory in kinds:
            offered = sum(min(n, options.get("per_task") or n) for n in images[:t])
            recalled = min(offered, options.get("budget") or math.inf, options.get("reference_size") or batch)
        costs.append(passes * count / batch * ((batch + recalled) * network.flops + overhead))
    return costs[-1:] if Joint in kinds else costs
