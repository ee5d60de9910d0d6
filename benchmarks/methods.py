"""EWC, replay and A-GEM on CNN x1 beside Avalanche's own, with the same data, batch size and memory, on one thread.

pip install avalanche-lib
python -m benchmarks.methods [DATA_DIR]

Each time is that of the third task of Split CIFAR-100, for two epochs and with the method's work after it, less tests.
"""

import contextlib
import io
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import common
from benchmarks.step import read_cifar100
from common import SPLIT_CIFAR100, Method, Run, Training, fit, make_run
from continual_tables.device import launcher
from continual_tables.device.hardware import Hardware
from continual_tables.storage import recording
from methods import AGEM, EWC, Replay
from models import cnn

TASKS, MEMORY, REPEATS = 3, 1000, 3
SETTINGS = Training(lr=0.01, batch_size=8, epochs=2)
OURS: dict[str, Callable[[Run], Method]] = {
    "EWC": partial(EWC, strength=1),
    "replay": partial(Replay, budget=MEMORY),
    "A-GEM": partial(AGEM, per_task=MEMORY // TASKS),
}


def ours(name: str, run: Run) -> float:
    """The run has more tasks than it learns, or EWC would leave out the Fisher of the timed one."""
    method, ends = OURS[name](run), []
    run.training = replace(SETTINGS, epochs=1)

    def end(_: Run) -> None:
        run.training = replace(SETTINGS, epochs=SETTINGS.epochs if run.t == TASKS - 2 else 1)
        ends.append(time.perf_counter())

    with (
        patch.object(recording, "_log_batch_norm", end),
        patch.object(common, "evaluate", lambda *_: 0.0),
        patch.object(Method, "stages", lambda _: range(TASKS)),
    ):
        fit(method)
    return ends[-1] - ends[-2]


def avalanche(name: str, run: Run) -> float:
    from avalanche import training
    from avalanche.benchmarks import benchmark_from_datasets, task_incremental_benchmark
    from avalanche.benchmarks.utils import _make_taskaware_tensor_classification_dataset as dataset
    from avalanche.models import MultiTaskModule

    class Heads(MultiTaskModule):
        """One pass through the body, as in Avalanche's own multi-head networks."""

        def __init__(self) -> None:
            super().__init__()
            self.max_class_label = run.task.classes
            self.body, self.heads = run.net.body.to(memory_format=torch.contiguous_format), run.net.heads[:TASKS]

        def adaptation(self, experience: object) -> None:
            """Every head is there from the start."""

        def forward(self, x: Tensor, task_labels: Tensor) -> Tensor:
            return super().forward(self.body(x), task_labels)

        def forward_single_task(self, x: Tensor, task_label: int) -> Tensor:
            return self.heads[task_label](x)

    sets = []
    for task in run.tasks[:TASKS]:
        examples = run.feed.examples([task])
        images = run.feed.prepare(torch.as_tensor(examples.images)).contiguous()
        sets.append(dataset(images, examples.labels))
    stream = task_incremental_benchmark(benchmark_from_datasets(train=sets), reset_task_labels=True).train_stream
    kinds: dict[str, Any] = {
        "EWC": partial(training.EWC, ewc_lambda=1),
        "replay": partial(training.Replay, mem_size=MEMORY),
        "A-GEM": partial(training.AGEM, patterns_per_exp=MEMORY // TASKS, sample_size=SETTINGS.batch_size),
    }
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        model = Heads()
        optimizer, loss = torch.optim.SGD(model.parameters(), lr=SETTINGS.lr), torch.nn.CrossEntropyLoss()
        strategy = kinds[name](model=model, optimizer=optimizer, criterion=loss, train_mb_size=SETTINGS.batch_size)
        for number, experience in enumerate(stream, 1):
            strategy.train_epochs, start = SETTINGS.epochs if number == TASKS else 1, time.perf_counter()
            strategy.train(experience)
    return time.perf_counter() - start


def main() -> None:
    data = read_cifar100()
    torch.set_num_threads(1)
    print(f"{launcher.name_of(Hardware().device)}, torch {torch.__version__}; median seconds of {REPEATS} turns each")
    for name in OURS:
        times: list[list[float]] = [[], []]
        for _ in range(REPEATS):
            for found, measure in zip(times, (avalanche, ours), strict=True):
                run = make_run(partial(cnn, width=1), SPLIT_CIFAR100, SETTINGS, [data], 0, Hardware())
                found.append(measure(name, run))
        theirs, own = map(statistics.median, times)
        print(f"{name}: Avalanche {theirs:.1f}, ours {own:.1f}, {theirs / own:.2f}× as fast", flush=True)


if __name__ == "__main__":
    main()
