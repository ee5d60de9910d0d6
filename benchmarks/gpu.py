"""Check the loop on a GPU, and time it against plain PyTorch. It downloads nothing.

python -m benchmarks.gpu          # prints two tables for docs/speed.md
python -m benchmarks.gpu --cpu    # the same code, small, on the CPU
"""

import argparse
import copy
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from tabulate import tabulate

import common
import exp_table1
import methods
import models
from common import SPLIT_CIFAR100, Method, Row, Training
from continual_tables.data import sources
from continual_tables.device import launcher
from continual_tables.device.hardware import Hardware
from continual_tables.device.launcher import choose_hardware
from continual_tables.storage import checkpoints, recording
from continual_tables.tables.flags import select

TINY = replace(SPLIT_CIFAR100, tasks=2, classes_per_task=2, train_per_class=8, test_per_class=4, flip=True)
small = partial(
    Row, model=partial(models.cnn, width=1, bn=True), training=Training(0.002, 8, 2, momentum=0.8), benchmark=TINY
)
METHODS = [
    small("fine-tuning"),
    small("joint", method=methods.Joint),
    small("EWC", method=partial(methods.EWC, strength=10, images=4)),
    small("replay", method=partial(methods.Replay, budget=8)),
    small("A-GEM", method=partial(methods.AGEM, per_task=8)),
    small("LwF", method=methods.LwF),
    small("PNN", model=partial(models.PNN, width=16), method=methods.Grow),
    small("tree", model=partial(models.Tree, batch_norm=True, inner=(8,), drop=0), method=methods.GrowTree),
    small("ViT", model=partial(models.vit, width=32, hidden=32, depth=1)),
]
TIMED = ("CNN x1", "CNN x4", "ResNet-18", "ViT-512/1024")


@cache
def data(images: int) -> sources.Data:
    return sources.generated(5, images, 4)


def start(row: Row, hardware: Hardware, images: int = 8) -> Method:
    return row.method(common.make_run(row.model, row.benchmark, row.training, [data(images)], 0, hardware))


def weights(method: Method) -> torch.Tensor:
    return torch.cat([p.detach().flatten().cpu() for p in method.run.net.parameters()])


class Stop(Exception):
    pass


def first_gradient(row: Row, hardware: Hardware) -> torch.Tensor:
    """Of the last task's first step, where every part of a method is at work. At a rate of 0, all get there alike."""
    found: list[torch.Tensor] = []

    def after_step(method: Method, _: object) -> None:
        if method.run.t == 1:
            found.extend(p.grad.flatten().cpu() for p in method.run.parameters if p.grad is not None)
            raise Stop

    method = start(replace(row, training=replace(row.training, lr=0.0, epochs=1)), hardware)
    method.__class__ = type("Watched", (type(method),), {"after_step": after_step})
    scaler = partial(torch.amp.GradScaler, hardware.device.type, 64.0, enabled=hardware.precision == "fp16")
    # A low loss scale from the start, since the usual one skips the first steps while it settles.
    with patch.object(Hardware, "scaler", lambda _: scaler()):
        try:
            common.fit(method)
        except Stop:
            return torch.cat(found)
    raise RuntimeError("every step overflowed")


def gradient_check(row: Row, hardware: Hardware, tolerance: float) -> str:
    torch.compiler.reset()
    found, expected = first_gradient(row, hardware), first_gradient(row, Hardware())
    error = float((found - expected).norm() / expected.norm())
    return f"{'ok' if error < tolerance else 'FAILED'}, {error:.0e}"


def train_until_killed(folder: str, device: str, ready: Any) -> None:
    """Leaves each method's checkpoint from within its last task, and waits to be killed."""
    hardware = hardware_for(device)
    for row in METHODS:
        with patch.object(recording, "SAVE_EVERY", -1):
            common.fit(start(row, hardware), save=partial(checkpoints.save, Path(folder, row.name)))
    ready.set()
    time.sleep(600)


def resume_check(row: Row, hardware: Hardware, folder: str) -> str:
    saved = checkpoints.load(Path(folder, row.name))
    if not saved:
        return "FAILED, no checkpoint"
    common.fit(unbroken := start(row, hardware))
    common.fit(resumed := start(row, hardware), saved)
    gap = float((weights(unbroken) - weights(resumed)).abs().max())
    return "same bits" if gap == 0 else f"{'ok' if gap < 1e-4 else 'FAILED'}, {gap:.0e}"


def attempt(check: Callable[[], str]) -> str:
    try:
        return check()
    except Exception as error:
        return f"FAILED, {type(error).__name__}: {str(error).partition(chr(10))[0][:80]}"


def checks(hardware: Hardware) -> list[list[str]]:
    context, on_cpu = multiprocessing.get_context("spawn"), hardware.device.type == "cpu"
    ways = [(hardware, 0.05), (replace(hardware, precision="bf16"), 0.4), (replace(hardware, precision="fp16"), 0.2)]
    ways.append((replace(hardware, compiler="aot_eager" if on_cpu else "inductor"), 0.05))
    with tempfile.TemporaryDirectory() as folder:
        victim = context.Process(
            target=train_until_killed, args=(folder, hardware.device.type, ready := context.Event())
        )
        victim.start()
        while victim.is_alive() and not ready.wait(0.2):
            pass
        victim.kill()
        return [
            [
                row.name,
                *(attempt(partial(gradient_check, row, *way)) for way in ways),
                attempt(partial(resume_check, row, hardware, folder)),
            ]
            for row in METHODS
        ]


def wait_for(device: torch.device) -> float:
    torch.zeros((), device=device).item()
    return time.perf_counter()


def ours(method: Method, together: Callable[[], object]) -> float:
    """Steps a second in the second epoch."""
    ticks, steps = [], len(method.run.task.train) // method.run.training.batch_size

    def tick(done: float) -> None:
        if done == 0.5:
            together()
        if done in (0.5, 1):
            ticks.append(wait_for(method.run.hardware.device))

    common.fit(method, progress=tick)
    return steps / (ticks[1] - ticks[0])


def plain(method: Method, together: Callable[[], object]) -> float:
    """The usual loop, with a DataLoader over float images on the host."""
    run, device = method.run, method.run.hardware.device
    net, split, settings = (
        copy.deepcopy(run.net).to(memory_format=torch.contiguous_format),
        run.task.train,
        run.training,
    )
    images = torch.utils.data.TensorDataset(torch.as_tensor(split.images)[split.index] / 255, split.labels)
    loader = torch.utils.data.DataLoader(images, settings.batch_size, shuffle=True)
    optimizer = torch.optim.SGD(net.parameters(), settings.lr, settings.momentum, weight_decay=settings.weight_decay)
    for _ in range(2):
        together()
        began = wait_for(device)
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(net(x.to(device), 0), y.to(device)).backward()
            optimizer.step()
    return len(loader) / (wait_for(device) - began)


def rates(device: str, together: Callable[[], object], results: Any) -> None:
    """Each network's steps a second, in the plain loop and in ours."""
    hardware, found = hardware_for(device), []
    for row in select(exp_table1.ROWS, TIMED[:1] if device == "cpu" else TIMED):
        row = replace(row, benchmark=replace(row.benchmark, tasks=1), training=replace(row.training, epochs=2, lr=1e-3))
        found.append([loop(start(row, hardware, 8 if device == "cpu" else 512), together) for loop in (plain, ours)])
    results.put(found)


def rates_of(processes: int, device: str) -> torch.Tensor:
    """Summed over the processes, which start each timed epoch together."""
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(processes), context.Queue()
    for _ in range(processes):
        context.Process(target=rates, args=(device, barrier.wait, results), daemon=True).start()
    return torch.tensor([results.get(timeout=300) for _ in range(processes)]).sum(0)


def hardware_for(device: str) -> Hardware:
    return choose_hardware(Accelerator(cpu=device == "cpu"), threads=1, data_parallel=False)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="run small, on the CPU")
    on_cpu = parser.parse_args().cpu
    hardware = hardware_for("cpu" if on_cpu else "any")
    if hardware.device.type == "cpu" and not on_cpu:
        print("Error: PyTorch sees no GPU. --cpu runs the same code small, which says nothing of one.", file=sys.stderr)
        return 2
    print(f"{launcher.name_of(hardware.device)}, torch {torch.__version__}. Gradients are set against the CPU's.\n")
    found = checks(hardware)
    print(tabulate(found, ["Method", "fp32", "bf16", "fp16", "Compiled", "Killed and resumed"], "github"), flush=True)
    several = 2 if on_cpu else 4
    alone, shared = (rates_of(count, hardware.device.type).tolist() for count in (1, several))
    lines = [
        [name, f"{usual:.0f}", *(f"{rate:.0f} ({rate / usual:.1f}×)" for rate in (one, many))]
        for name, (usual, one), (_, many) in zip(TIMED, alone, shared, strict=False)
    ]
    print(f"\n{tabulate(lines, ['Steps a second', 'Plain loop', 'Ours', f'Ours, {several} runs at once'], 'github')}")
    return int("FAILED" in str(found))


if __name__ == "__main__":
    sys.exit(main())
