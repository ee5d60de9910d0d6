"""Check that graphs and company change no bits, and time whole runs beside Avalanche. It downloads nothing.

pip install avalanche-lib         # optional
python -m benchmarks.gpu          # on an idle GPU
python -m benchmarks.gpu --cpu    # the same code, small, on the CPU
"""

import argparse
import contextlib
import importlib.util
import io
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch
from accelerate import Accelerator
from tabulate import tabulate

import common
import exp_table1
import methods
import models
import sweep
from benchmarks.step import avalanche
from common import SPLIT_CIFAR100, Row, Table, Training
from continual_tables.data import sources
from continual_tables.device import launcher
from continual_tables.device.hardware import Hardware
from continual_tables.storage import store
from continual_tables.tables import workers
from continual_tables.tables.flags import select

TINY = replace(SPLIT_CIFAR100, datasets=("generated",), classes=15, train_per_class=9, test_per_class=4, flip=True)
SGD, ADAM = Training(0.01, 8, 3, momentum=0.8, weight_decay=1e-4), Training(1e-3, 8, 3, optimizer="adam")
small = partial(Row, model=partial(models.cnn, width=1, bn=True, dropout=0.1), training=SGD, benchmark=TINY)
tree = partial(small, training=ADAM, benchmark=replace(TINY, shape=(3, 64, 64), tasks=2))
CHECKED = [
    small("fine-tuning, crops", benchmark=replace(TINY, crop_padding=2)),
    small("joint", method=methods.Joint),
    small("EWC", method=partial(methods.EWC, strength=10, images=8)),
    small("replay", method=partial(methods.Replay, budget=20)),
    small("A-GEM", method=partial(methods.AGEM, per_task=8), training=ADAM),
    small("LwF", method=methods.LwF),
    small("PNN", model=partial(models.PNN, width=16), method=methods.Grow),
    tree("tree", model=partial(models.Tree, inner=(8, 8)), method=methods.GrowTree),
    tree("tree+", model=partial(models.Tree, batch_norm=True, inner=(8,), drop=0), method=methods.GrowAnnealed),
]
TIMED = {"CNN x1": 5, "CNN x4": 5, "ResNet-18": 2}  # and how many of their 20 tasks


def launch(rows: Sequence[Row], out: Path, **flags: Any) -> float:
    """Seconds from the start of the first run to the last record, with tests and checkpoints."""
    seconds, work = [], workers.work

    def timed(*arguments: object) -> None:
        start = time.perf_counter()
        work(*arguments)  # type: ignore[arg-type]
        seconds.append(time.perf_counter() - start)

    no_figures, quiet = patch("figures.write", return_value=[]), contextlib.redirect_stdout(io.StringIO())
    with patch.object(workers, "work", timed), no_figures, quiet:
        summary = sweep.run(Table("benchmark", None, rows), out=out, **flags)
    if any(row["failed"] for row in summary["rows"]):
        sys.exit("Error: a run has failed.")
    return seconds[0]


def check(folder: Path) -> list[list[str]]:
    """Each method's weights alone and without graphs, against those with graphs and then in company too."""
    ways = ("plain", "graphs", "company")
    for way in ways:
        how = {"no_graphs": way == "plain", "runs_at_once": 8 if way == "company" else 1}
        # The default number of threads follows the machine's load, and a CPU's bits follow that number.
        launch(CHECKED, folder / way, seeds=0, threads=1, save_models=True, **how)
    lines = []
    for path in sorted((folder / "company/records").iterdir()):
        plain, *others = (safetensors.torch.load_file(folder / way / f"models/{path.stem}.safetensors") for way in ways)
        same = [all(torch.equal(plain[name], other[name]) for name in plain) for other in others]
        record = store.read_record(path) or {}
        lines.append([record["row"], str(record["graphs"]), *("same bits" if ok else "FAILED" for ok in same)])
    return sorted(lines)


def timings(row: Row, hardware: Hardware, folder: Path) -> list[str]:
    """Milliseconds a step."""
    benchmark, count = row.benchmark, row.benchmark.train_per_class or 0
    each_epoch = common.count_steps(5 * count, row.training.batch_size)
    steps = benchmark.classes // 5 * row.training.epochs * each_epoch
    launch([row], folder, seeds=0, tasks=1, epochs=1)  # This loads the kernels.
    plain = launch([row], folder, seeds=0, tasks=1, epochs=2, no_graphs=True) / (2 * each_epoch)
    ours = [launch([row], folder, seeds=seeds) / steps / len(seeds) for seeds in ([0], range(1, 6))]
    if not importlib.util.find_spec("avalanche"):
        return [row.name, "-", *(f"{1000 * seconds:.3f}" for seconds in (plain, *ours))]
    short, data = replace(row.training, epochs=3), [sources.generated(5, count, 1)]
    theirs = min(avalanche(common.make_run(row.model, benchmark, short, data, 0, hardware)) for _ in range(2))
    return [row.name, f"{1000 * theirs:.2f}", *(f"{1000 * s:.3f} ({theirs / s:.1f}×)" for s in (plain, *ours))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="run small, on the CPU")
    on_cpu = parser.parse_args().cpu
    hardware = launcher.choose_hardware(Accelerator(cpu=on_cpu), None)
    if hardware.device.type == "cpu" and not on_cpu:
        print("Error: PyTorch sees no GPU. --cpu runs the same code small, which says nothing of one.", file=sys.stderr)
        return 2
    print(f"{launcher.name_of(hardware.device)}, torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as folder:
        found = check(Path(folder))
        print(tabulate(found, ["Method", "Replayed", "With graphs", "And in company"], "github"), flush=True)
        print("\n| Milliseconds a step | Avalanche | --no-graphs | One run | Five seeds |\n|---|---|---|---|---|")
        for row in select(exp_table1.ROWS, ["CNN x1"] if on_cpu else list(TIMED)):
            tasks, trained, tested = (2, 4, 4) if on_cpu else (TIMED[row.name], 500, 100)
            benchmark = replace(row.benchmark, datasets=("generated",), classes=5 * tasks)
            benchmark = replace(benchmark, train_per_class=trained, test_per_class=tested)
            cells = timings(replace(row, benchmark=benchmark), hardware, Path(folder, "timed"))
            print(f"| {' | '.join(cells)} |", flush=True)
    return int("FAILED" in str(found))


if __name__ == "__main__":
    sys.exit(main())
