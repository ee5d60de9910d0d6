"""Milliseconds a training step: our loop beside Avalanche's `Naive`, on the same model, data, batch size and precision.

pip install avalanche-lib
python -m benchmarks.step [DATA_DIR]
"""

import contextlib
import io
import statistics
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from common import SPLIT_CIFAR100, Method, Run, Training, fit, make_run
from continual_tables.data import sources
from continual_tables.device import launcher
from continual_tables.device.hardware import Hardware
from models import cnn

REPEATS = 3
DATA_DIR = Path(sys.argv[1] if len(sys.argv) > 1 else "data")


def one_task(data: sources.Data, width: int, epochs: int, hardware: Hardware) -> Run:
    training, benchmark = Training(lr=0.05, batch_size=8, epochs=epochs), replace(SPLIT_CIFAR100, tasks=1)
    return make_run(partial(cnn, width=width), benchmark, training, [data], 0, hardware)


def ours(run: Run) -> float:
    """Seconds from the end of the first step to the end of the last, over the steps between."""
    ticks: list[float] = []
    fit(Method(run), progress=lambda fraction: ticks.append(time.perf_counter()))
    return (ticks[-1] - ticks[0]) / (len(ticks) - 1)


def avalanche(run: Run) -> float:
    """Seconds a step of `Naive` at its defaults, with its log thrown away. Its images are already float tensors."""
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as dataset
    from avalanche.training import Naive

    examples = run.feed.examples([run.task])
    images = run.feed.prepare(torch.as_tensor(examples.images)).contiguous().cpu()
    experience = benchmark_from_datasets(train=[dataset(images, examples.labels.cpu(), task_labels=0)]).train_stream[0]
    model = nn.Sequential(run.net.body, run.net.heads[0]).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    settings = run.training
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        strategy = Naive(
            model=model,
            optimizer=torch.optim.SGD(
                model.parameters(), settings.lr, settings.momentum, weight_decay=settings.weight_decay
            ),
            criterion=nn.CrossEntropyLoss(),
            train_mb_size=settings.batch_size,
            device=run.hardware.device,
            train_epochs=settings.epochs,
        )
        start = time.perf_counter()
        strategy.train(experience)
    return (time.perf_counter() - start) / strategy.clock.train_iterations


def read_cifar100() -> sources.Data:
    return sources.read("cifar100", DATA_DIR, DATA_DIR, 32, False, torch.device("cpu"))


def main() -> None:
    data = read_cifar100()
    print(f"{launcher.name_of(Hardware().device)}, torch {torch.__version__}; median (range) of {REPEATS} turns")
    for width, threads, epochs in ((1, 1, 3), (4, 2, 1)):
        torch.set_num_threads(threads)
        contenders = {
            "Avalanche, fp32": (avalanche, Hardware()),
            "ours, fp32": (ours, Hardware()),
            "ours, bf16": (ours, Hardware(precision="bf16")),
            "ours, fp32, compiled": (ours, Hardware(compiler="inductor")),
        }
        times: dict[str, list[float]] = {name: [] for name in contenders}
        ours(one_task(data, width, 1, Hardware(compiler="inductor")))  # compiling is not timed
        for _ in range(REPEATS):  # in turns, so that a busy machine slows all alike
            for name, (measure, hardware) in contenders.items():
                run = one_task(data, width, epochs, hardware)
                times[name].append(1000 * measure(run))
        print(f"CNN x{width}, batch 8, threads: {threads}")
        for name, values in times.items():
            middle = statistics.median(values)
            ratio = statistics.median(times["Avalanche, fp32"]) / middle
            print(f"  {name}: {middle:.2f} ms ({min(values):.2f} to {max(values):.2f}), {ratio:.2f}× Avalanche")


if __name__ == "__main__":
    main()
