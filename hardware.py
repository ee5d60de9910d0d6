"""The device, precision and processes that Accelerate chose, and the little that training needs from them."""

import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from class_token import is_vit, skip_patches
from convolution import convolve, overruns, subsample_first, suits
from errors import InputError
from instance_norm import is_instance_norm, standardise

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    """Where one run trains. `processes` counts those that share it, so it is 1 without data parallelism."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009 (a device is immutable)
    precision: str = "fp32"
    compiler: str | None = None
    rank: int = 0
    processes: int = 1
    _compile_options: tuple[tuple[str, Any], ...] = ()  # the launcher's, for `torch.compile`

    @property
    def _layout(self) -> torch.memory_format:
        """On MPS, BN and average pooling have had wrong gradients with channels-last maps."""
        return torch.contiguous_format if self.device.type == "mps" else torch.channels_last

    @property
    def _bf16_cpu(self) -> bool:
        """Here PyTorch's fused attention is slower than its plain formula."""
        return self.device.type == "cpu" and self.precision == "bf16"

    def autocast(self) -> torch.autocast:
        mixed = self.precision != "fp32"
        return torch.autocast(self.device.type, DTYPES[self.precision] if mixed else None, enabled=mixed)

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")

    def place(self, net: nn.Module) -> nn.Module:
        if self.device.type == "cpu":
            for layer in filter(overruns, net.modules()):
                layer.forward = partial(subsample_first, layer)
            for layer in filter(is_instance_norm, net.modules()):
                layer.forward = partial(standardise, layer)
        return net.to(self.device, memory_format=self._layout)  # type: ignore[call-overload]

    @contextmanager
    def tuned(self, parts: list[nn.Module]) -> Iterator[None]:
        """Inside the block, `parts` run compiled or with the CPU's shortcuts. Outside it they are as placed."""
        faster: dict[nn.Module, Callable[..., Tensor]] = {}
        if self.compiler:
            options = {"backend": self.compiler, "dynamic": False} | dict(self._compile_options)
            faster = {part: torch.compile(part.forward, **options) for part in parts}  # type: ignore[call-overload]
        elif self.device.type == "cpu":
            layers = [layer for part in parts for layer in part.modules() if "forward" not in vars(layer)]
            faster = {layer: partial(convolve, layer) for layer in layers if suits(layer)}
            faster |= {layer: partial(skip_patches, layer) for layer in layers if is_vit(layer)}
        own = {module: module.forward for module in faster if "forward" in vars(module)}
        for module, forward in faster.items():
            module.forward = forward
        try:
            with sdpa_kernel(SDPBackend.MATH) if self._bf16_cpu else nullcontext():
                yield
        finally:
            for module in faster:
                del module.forward
            for module, forward in own.items():
                module.forward = forward

    def shard(self, index: Tensor) -> Tensor:
        """This process's part of a batch. A short batch leaves processes idle, since BN needs two images."""
        if self.processes == 1:
            return index
        parts = index.tensor_split(max(1, min(self.processes, len(index) // 2)))
        return parts[self.rank] if self.rank < len(parts) else index[:0]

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
        """One all-reduce. A parameter that no process used keeps `None`, so that the optimiser leaves it alone."""
        if self.processes == 1:
            return
        used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.float32, device=self.device)
        flat = self.sum(torch.cat([flat_gradient(parameters), used]))
        *parts, used = flat.split([p.numel() for p in parameters] + [len(parameters)])
        for parameter, part, count in zip(parameters, parts, used.tolist(), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(part.view_as(parameter)) if count else None

    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        if self.device.type != "cpu":
            return self.device.type
        info = Path("/proc/cpuinfo")
        found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        return f"{found[1] if found else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def flat_gradient(parameters: list[nn.Parameter]) -> Tensor:
    return torch.cat([p.new_zeros(p.numel()) if p.grad is None else p.grad.flatten() for p in parameters])


def _is_stock(optimizer: torch.optim.Optimizer) -> bool:
    """One of PyTorch's fused optimisers, which treat each number alike, with no hook that could look on."""
    known = type(optimizer) in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW) and optimizer.defaults["fused"]
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    everywhere = sys.modules["torch.optim.optimizer"]
    return bool(known) and not (
        hooked or everywhere._global_optimizer_pre_hooks or everywhere._global_optimizer_post_hooks
    )


def _is_bare_sgd(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step is a subtraction and no more. Small networks gain by doing that directly."""
    if type(optimizer) is not torch.optim.SGD or "step" in vars(optimizer) or not _is_stock(optimizer):
        return False
    return not any(group["momentum"] or group["weight_decay"] or group["maximize"] for group in optimizer.param_groups)


@torch.no_grad()
def _subtract(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        if used := [p for p in group["params"] if p.grad is not None]:
            torch._foreach_sub_(used, [p.grad for p in used], alpha=group["lr"])


@contextmanager
def in_memory_order(optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter]) -> Iterator[None]:
    """Show the optimiser channels-last kernels as contiguous. Its fused CPU step would copy each one's gradient."""
    kernels = [p for p in parameters if p.dim() == 4 and p.is_cpu] if _is_stock(optimizer) else []

    def permute(*order: int) -> None:
        for kernel in kernels:
            for tensor in (kernel, kernel.grad, *optimizer.state[kernel].values()):
                if isinstance(tensor, Tensor) and tensor.dim() == 4:
                    tensor.data = tensor.data.permute(order)

    permute(0, 2, 3, 1)
    try:
        yield
    finally:
        permute(0, 3, 1, 2)


def cores_for_this_process() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _free_cores() -> int:
    """This process's cores, less those that other programs keep busy. Threads that share a core wait for each other."""
    cores = cores_for_this_process()
    if cores == 1 or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:  # the others are busy starting
        return cores
    loads = psutil.cpu_percent(0.2, percpu=True)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    return max(1, cores - int(sum(load for core, load in enumerate(loads) if core in own) / 100 + 0.3))


def keep_freed_memory() -> None:
    """Does nothing, and stays for scripts that call it. docs/speed.md says when the allocator matters."""


def bf16_slowdown() -> str | None:
    """For a convolution on a processor that has to emulate bf16, as the first ones with AVX-512 do too."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return None if torch.cpu._is_avx512_bf16_supported() else "three"
    return "ten" if capability in ("AVX2", "DEFAULT", "NO AVX") else None


def _check_launcher() -> None:
    """Refuse what the loop cannot obey. The launcher hands some options to DeepSpeed alone, so its command is read."""
    for name in ("DeepSpeed", "FSDP", "Megatron_LM", "parallelism_config"):
        if os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() in ("true", "1"):
            raise InputError(f"The loop does not use {name}. Launch without it; --data-parallel shares a run.")
    words: list[str] = []
    with suppress(psutil.Error):
        words = psutil.Process(os.getppid()).cmdline()
    launcher = " ".join(words[: len(words) - len(sys.argv) + 1]) if any("accelerate" in w for w in words[:3]) else ""
    given = dict(re.findall(r"--gradient.(accumulation.steps|clipping)[ =](\S+)", launcher.replace("-steps", "_steps")))
    if given.get("accumulation_steps", os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")) != "1":
        raise InputError("The loop takes a step for each batch. Leave out gradient accumulation, and use --batch-size.")
    if "clipping" in given:
        raise InputError(f"--gradient_clipping is DeepSpeed's. Give the script --set clip={given['clipping']} instead.")


def _compiling(plugin: Any) -> tuple[str | None, tuple[tuple[str, Any], ...]]:
    """The launcher's backend, and its options that are off their defaults."""
    backend = plugin.backend.value.lower()
    options = {
        "mode": plugin.mode != "default" and plugin.mode,
        "fullgraph": plugin.fullgraph,
        "dynamic": plugin.dynamic,
    }
    given = tuple((name, value) for name, value in options.items() if value)
    if getattr(plugin, "use_regional_compilation", False):
        raise InputError("The loop chooses the parts to compile. Leave out --dynamo_use_regional_compilation.")
    if given and (backend == "no" or (options["mode"] and backend != "inductor")):
        raise InputError(f"The launcher's dynamo option {given[0][0]} needs --dynamo_backend inductor. Add that.")
    return None if backend == "no" else backend, given


def _tf32(device: torch.device) -> list[str]:
    """The operations that round fp32 inputs to TF32, which NVIDIA GPUs have from Ampere on."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return []
    allowed = {"convolutions": torch.backends.cudnn.allow_tf32, "products": torch.backends.cuda.matmul.allow_tf32}
    return [name for name, on in allowed.items() if on]


def choose_hardware(accelerator: Accelerator, threads: int | None, data_parallel: bool) -> Hardware:
    """Read the launcher's choices, and set the threads, which a bare `accelerate launch` leaves at one."""
    if int(os.environ.get("WORLD_SIZE", 1)) > accelerator.num_processes:
        raise InputError("These processes are not connected. On CPUs, set ACCELERATE_USE_CPU=true before the launcher.")
    from_environment = os.environ.get("OMP_NUM_THREADS", "1")  # the launcher's own 1 cannot be told from a user's
    asked = int(from_environment) if from_environment.isdigit() else 1
    torch.set_num_threads(threads or (asked if asked > 1 else _free_cores()))
    torch.backends.cudnn.deterministic = True

    on_cpu = accelerator.device.type == "cpu"
    precision = str(accelerator.mixed_precision).replace("no", "fp32")
    if precision not in DTYPES:
        raise InputError(f"{precision} is not supported. Give the launcher --mixed_precision no, bf16 or fp16.")
    warning = None
    if precision == "fp16" and not accelerator.native_amp:
        precision, warning = "fp32", "Accelerate has no fp16 on this device, so the runs use and record fp32."
    if precision == "bf16" and on_cpu and (slower := bf16_slowdown()):
        warning = f"on this processor, bf16 is about {slower} times slower than fp32. Leave out --mixed_precision."
    if warning and accelerator.is_main_process:
        print(f"Warning: {warning}", file=sys.stderr)

    compiler, options = _compiling(accelerator.state.dynamo_plugin)
    return Hardware(
        torch.device("cpu") if on_cpu else accelerator.device,  # Accelerate's "cpu:0" is refused by torch.load
        precision,
        compiler,
        accelerator.process_index if data_parallel else 0,
        accelerator.num_processes if data_parallel else 1,
        options,
    )
