"""Is a step safe to replay? It is if it needs nothing from the host and leaves no trace in Python.

Such a step finds Python as it left it, so the next one would take the same path with the same numbers.
"""

import io
import pickle
import random
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from continual_tables.device import company, cuda
from continual_tables.storage.identity import is_own
from continual_tables.storage.keys import differing
from continual_tables.storage.vouching import UsersWalk

_aten = torch.ops.aten


class _Watch(TorchDispatchMode):
    """Notes each operator that involves the host."""

    def __init__(self, device: torch.device, reasons: list[str]) -> None:
        super().__init__()
        self.device, self.reasons = device, reasons

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        on_host = [tensor for tensor in tensors if tensor.device.type != self.device.type and tensor.numel()]
        # A scalar on the host is a constant, unless the step computes it. Attention returns its seed as one.
        uses_host = any(tensor.dim() for tensor in on_host) or 0 < len(on_host) == len(tensors)
        if op in (_aten.index.Tensor, _aten.index_put_.default, _aten.index_put.default):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
        if uses_host or waits or op is _aten.lift_fresh.default:  # The last is `torch.tensor([…])`.
            self.reasons.append(f"needs the host for {op}")
        return result


class _Snapshot(pickle.Pickler):
    """Plain values by content, and tensors and code by identity. It keeps those alive, so that no id is used twice."""

    def __init__(self, method: Any) -> None:
        super().__init__(file := io.BytesIO())
        self.held: dict[int, Any] = {}
        self.content = None
        host_generator = None if method.run.hardware.device.type == "cpu" else torch.default_generator
        with suppress(Exception):  # An object may refuse to be pickled in any way.
            self.dump((method, random.getstate(), np.random.get_state(), host_generator))
            self.content = file.getvalue()

    def persistent_id(self, thing: Any) -> Any:
        if isinstance(thing, torch.Generator):
            return bytes(thing.get_state().numpy())
        if isinstance(thing, torch.optim.Optimizer):  # Pickling would leave out its hooks.
            return list(vars(thing).items())
        # The loss scaler renews its bookkeeping at each step, and keeps the scale itself on the device.
        if isinstance(thing, (Tensor, type, FunctionType, ModuleType, torch.memory_format, torch.amp.GradScaler)):
            self.held[id(thing)] = thing
            return id(thing), thing.data_ptr() if isinstance(thing, Tensor) else 0
        return None


def why_not(method: Any, step: Callable[[], object]) -> str:
    """Take the step, and say why it must not be replayed. It must not be a task's first, which may set things up."""
    run, device, reasons = method.run, method.run.hardware.device, list[str]()

    def counter(name: str) -> property:
        return property(lambda run: reasons.append(f"reads run.{name}") or vars(run)[name])  # type: ignore[func-returns-value]

    before = _Snapshot(method)
    code = [thing for thing in before.held.values() if is_own(thing)]
    outside, kind = UsersWalk(code).parts, type(run)
    run.__class__ = type(kind.__name__, (kind,), {name: counter(name) for name in ("step", "epoch", "epochs_done")})
    try:
        with company.keeping_the_turn(), cuda.noting_waits(device, lambda: reasons.append("waits for the device")):  # noqa: SIM117
            with _Watch(device, reasons):
                step()
    finally:
        run.__class__ = kind
    if before.content is None:
        reasons.append("holds an object that cannot be looked into")
    elif before.content != _Snapshot(method).content:
        reasons.append("changes an attribute, a learning rate or a random generator of the host")
    if changed := differing(outside, UsersWalk(code).parts):
        reasons.append(f"changes {changed}")
    return reasons[0] if reasons else ""
