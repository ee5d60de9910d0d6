"""The device, precision and processes of a run, and the little that training needs from them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CHECKED_CHANNELS_LAST = {  # the layers of models.py that tests/test_models.py checks in that layout
    *("Net", "InstanceNorm", "_AveragePool", "_Frozen", "SkipLayers", "PooledShortcut", "WideBlock", "MirrorLayer"),
    *("PlusBody", "Separate", "PNN", "LateralLayer", "LDA", "Discriminant", "Block", "Node", "Tree"),
}


def _right_in_channels_last(layer: Any) -> bool:
    """On a CPU, PyTorch has two faults in that layout, and a layer that we do not know could meet either."""
    kind = type(layer)
    if "InstanceNorm" in kind.__name__ and kind.__module__.startswith("torch."):
        return False  # A single image gets a wrong gradient.
    strided_1x1 = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.stride != (1, 1)
    if strided_1x1 and layer.in_channels < 16:
        return False  # oneDNN's backward pass corrupts memory.
    ours = kind.__module__ == "models" and kind.__name__ in _CHECKED_CHANNELS_LAST
    return ours or kind.__module__.startswith(("torch.nn.", "torchvision."))


@dataclass(frozen=True)
class Hardware:
    """Where one run trains. `processes` counts those that share it, so it is 1 without data parallelism."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009 (a device is immutable)
    precision: str = "fp32"
    compiler: str | None = None
    rank: int = 0
    processes: int = 1
    compile_options: tuple[tuple[str, Any], ...] = ()  # the launcher's, for `torch.compile`
    graphs: bool = False  # whether steps may be replayed

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, DTYPES[self.precision])

    def scaler(self) -> torch.amp.GradScaler:
        scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        scaler.scale(torch.zeros((), device=self.device))  # This sets it up, also in a process that gets no images.
        return scaler

    def layout(self, net: nn.Module) -> torch.memory_format:
        """Channels-last is faster. On MPS, BN and average pooling have had wrong gradients with it."""
        unchecked = self.device.type == "cpu" and not all(map(_right_in_channels_last, net.modules()))
        return torch.contiguous_format if unchecked or self.device.type == "mps" else torch.channels_last

    def place(self, net: Any, optimizer: torch.optim.Optimizer | None = None) -> Any:
        """A fused optimizer needs its state in the layout of the parameters, so the state follows them."""
        net.to(self.device, memory_format=self.layout(net))
        if optimizer:
            for parameter, state in optimizer.state.items():
                for value in state.values():
                    if isinstance(value, Tensor) and value.dim() == 4 and value.shape == parameter.shape:
                        value.data = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        return net

    @contextmanager
    def compiling(self, parts: list[nn.Module]) -> Iterator[None]:
        """Inside the block `parts` run compiled, if the launcher asks for it. They leave it as they came."""
        added = []
        if self.compiler:
            for part in parts:
                before = set(vars(part))
                part.compile(**{"backend": self.compiler, "dynamic": False, **dict(self.compile_options)})
                added += [(part, name) for name in vars(part) if name not in before]
        try:
            yield
        finally:
            for part, name in added:
                delattr(part, name)

    def shard(self, values: Tensor) -> Tensor:
        """This process's part of a batch. A short batch leaves processes idle, since BN needs two images."""
        if self.processes == 1:
            return values
        parts = values.tensor_split(max(1, min(self.processes, len(values) // 2)))
        return parts[self.rank] if self.rank < len(parts) else values[:0]

    def sum(self, values: Tensor) -> Tensor:
        if self.processes > 1:
            dist.all_reduce(values)
        return values

    def agree(self, values: Tensor) -> Tensor:
        """Overwrite `values` with the first process's."""
        if self.processes > 1:
            shared = values.contiguous()
            dist.broadcast(shared, 0)
            values.copy_(shared)
        return values

    def sum_gradients(self, parameters: list[nn.Parameter]) -> None:
        """One all-reduce. A parameter that no process used keeps `None`, so that the optimizer leaves it alone."""
        if self.processes > 1:
            used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.float32, device=self.device)
            flat = self.sum(torch.cat([flat_gradient(parameters), used]))
            set_gradient(parameters, flat[: -len(used)], flat[-len(used) :].tolist())


def flat_gradient(parameters: list[nn.Parameter]) -> Tensor:
    return torch.cat([p.new_zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in parameters])


def set_gradient(parameters: list[nn.Parameter], flat: Tensor, used: list[Any]) -> None:
    """The reverse of `flat_gradient`, for the parameters that are `used`."""
    for parameter, part, is_used in zip(parameters, flat.split([p.numel() for p in parameters]), used, strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(part.view_as(parameter)) if is_used else None


@contextmanager
def sparing_idle(heads: list[list[nn.Parameter]], optimizer: Any, usual: bool) -> Iterator[None]:
    """Keep an optimizer step off the heads whose gradient is all zero, which no image of a mixed batch has used.

    The `usual` optimizer keeps all its state on the device. There the step is undone for such heads, since asking
    which they are would wait for the device.
    """
    settings = optimizer.defaults
    if len(heads) < 2 or (usual and settings.get("momentum") == 0 and not settings["weight_decay"]):
        yield
        return
    held = [[part for p in head for part in (p.data, *optimizer.state.get(p, {}).values())] for head in heads]
    if not usual or len({sum(part.numel() for part in parts) for parts in held}) > 1:
        for head in heads:
            if not flat_gradient(head).any():
                for parameter in head:
                    parameter.grad = None
        yield
        return
    parts = [part.view(-1) for each in held for part in each]
    used = flat_gradient([p for head in heads for p in head]).view(len(heads), -1).any(1, keepdim=True)
    before = torch.cat(parts).view(len(heads), -1)
    yield
    after = torch.where(used, torch.cat(parts).view_as(before), before)
    torch._foreach_copy_(parts, after.view(-1).split([len(part) for part in parts]))
