"""What `accelerate launch` chose, read into a `Hardware`, and how a record describes that hardware."""

import itertools
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate import Accelerator

from continual_tables.device.hardware import DTYPES, Hardware
from continual_tables.messages import InputError, say_once


def _own_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cores_for_this_process() -> int:
    return max(1, len(_own_cores()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _free_cores() -> int:
    """This process's cores, less those that other programs keep busy. Threads that share a core wait for each other."""
    cores = cores_for_this_process()
    if cores == 1 or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:  # The other processes are busy starting.
        return cores
    busy = sum(load for core, load in enumerate(psutil.cpu_percent(0.2, percpu=True)) if core in _own_cores()) / 100
    return max(1, cores - int(busy + 0.3))


def _processor() -> str:
    return Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""


def _launcher_option(name: str) -> str | None:
    """From the launcher's own command, since the launcher hands some options to DeepSpeed alone."""
    with suppress(psutil.Error):
        words = psutil.Process(os.getppid()).cmdline()
        if any("accelerate" in word for word in words[:3]):
            command = " ".join(words[: len(words) - len(sys.argv) + 1])
            found = re.search(rf"--{name.replace('_', '.')}[ =](\S+)", command)
            return found[1] if found else None
    return None


def check_launcher() -> None:
    """Refuse what the loop cannot obey."""
    for name in ("DeepSpeed", "FSDP", "Megatron_LM", "parallelism_config"):
        if os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() in ("true", "1"):
            raise InputError(f"The loop does not use {name}. Launch without it; --data-parallel shares a run.")
    configured = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    if (_launcher_option("gradient_accumulation_steps") or configured) != "1":
        raise InputError("The loop takes a step for each batch. Leave out gradient accumulation, and use --batch-size.")
    if clip := _launcher_option("gradient_clipping"):
        raise InputError(f"--gradient_clipping is DeepSpeed's. Give the script --set clip={clip} instead.")


def _compiler(plugin: Any) -> tuple[str | None, tuple[tuple[str, Any], ...]]:
    """The launcher's backend, and its options that are off their defaults."""
    if _launcher_option("dynamo_backend") in ("no", "NO"):  # This overrides all that a config file has.
        return None, ()
    backend, mode = plugin.backend.value.lower(), None if plugin.mode == "default" else plugin.mode
    options = {"mode": mode, "fullgraph": plugin.fullgraph, "dynamic": plugin.dynamic}
    given = {name: value for name, value in options.items() if value}
    if getattr(plugin, "use_regional_compilation", False):
        raise InputError("The loop chooses the parts to compile. Leave out --dynamo_use_regional_compilation.")
    if given and (backend == "no" or (mode and backend != "inductor")):
        raise InputError(f"The launcher's dynamo option {min(given)} needs --dynamo_backend inductor. Add that.")
    return None if backend == "no" else backend, tuple(given.items())


def choose_hardware(
    accelerator: Accelerator, threads: int | None, data_parallel: bool = False, graphs: bool = True
) -> Hardware:
    """Read the launcher's choices, and set the threads, which a bare `accelerate launch` leaves at one."""
    if int(os.environ.get("WORLD_SIZE", 1)) > accelerator.num_processes:
        raise InputError("These processes are not connected. On CPUs, set ACCELERATE_USE_CPU=true before the launcher.")
    from_environment = os.environ.get("OMP_NUM_THREADS", "1")  # The launcher's own 1 cannot be told from a user's.
    asked = int(from_environment) if from_environment.isdigit() else 1
    torch.set_num_threads(threads or (min(asked, cores_for_this_process()) if asked > 1 else _free_cores()))
    torch.backends.cudnn.deterministic = True

    on_cpu = accelerator.device.type == "cpu"
    precision = str(accelerator.mixed_precision).replace("no", "fp32")
    if precision not in DTYPES:
        raise InputError(f"{precision} is not supported. Give the launcher --mixed_precision no, bf16 or fp16.")
    warning = None
    if precision == "fp16" and not accelerator.native_amp:
        precision, warning = "fp32", "Accelerate has no fp16 on this device, so the runs use and record fp32."
    if precision == "bf16" and on_cpu and "bf16" not in _processor():
        warning = "this processor seems to emulate bf16, which is 3 to 10 times slower. Leave out --mixed_precision."
    if warning and accelerator.is_main_process:
        say_once(warning)

    device = torch.device("cpu") if on_cpu else accelerator.device  # torch.load refuses Accelerate's "cpu:0".
    compiler, options = _compiler(accelerator.state.dynamo_plugin)
    rank, processes = (accelerator.process_index, accelerator.num_processes) if data_parallel else (0, 1)
    graphs = graphs and device.type == "cuda" and not compiler and processes == 1
    return Hardware(device, precision, compiler, rank, processes, options, graphs)


def name_of(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    found = re.search(r"model name\s*: (.*)", _processor())
    return f"{found[1] if found else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def _tf32(device: torch.device) -> list[str]:
    """The operations that round fp32 inputs to TF32, which NVIDIA GPUs have from Ampere on."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return []
    convolutions, products = torch.backends.cudnn, torch.backends.cuda.matmul
    if hasattr(convolutions, "conv"):  # From PyTorch 2.9 on, `allow_tf32` raises once a script sets `fp32_precision`.
        allowed = [convolutions.conv.fp32_precision == "tf32", products.fp32_precision == "tf32"]
    else:
        allowed = [convolutions.allow_tf32, products.allow_tf32]
    return list(itertools.compress(("convolutions", "products"), allowed))


def describe(hardware: Hardware) -> dict[str, Any]:
    """What a run's last bits depend on, besides its key."""
    return {
        "precision": hardware.precision,
        "tf32": _tf32(hardware.device),
        "compiler": hardware.compiler,
        "compile_options": dict(hardware.compile_options),
        "hardware": name_of(hardware.device),
        "threads": torch.get_num_threads(),
        "processes": hardware.processes,
        "torch": str(torch.__version__),
    }
