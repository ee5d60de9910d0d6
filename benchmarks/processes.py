"""Seeds of CNN x1 on two cores: two processes, one single-threaded process, and Avalanche as it ships.

pip install avalanche-lib
python -m benchmarks.processes [DATA_DIR]

Our times run from the first run's start to the last one's record, with tests, checkpoints and any compiling.
Avalanche's is its training steps alone.
"""

import json
import os
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import torch

from benchmarks.step import DATA_DIR, avalanche, one_task, read_cifar100
from continual_tables.device import launcher
from continual_tables.device.hardware import Hardware

SEEDS, TASKS, EPOCHS, STEPS_AN_EPOCH = 2, 3, 10, 313


def sweep_seconds(*launcher: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        script = ["exp_table1.py", "--rows", "CNN x1", "--tasks", str(TASKS), "--seeds", *map(str, range(SEEDS))]
        script += ["--threads", "1", "--data-dir", str(DATA_DIR), "--out", out]
        command = [sys.executable, "-m", "accelerate.commands.launch", *launcher, *script]
        subprocess.run(command, env=os.environ | {"ACCELERATE_USE_CPU": "true"}, check=True, capture_output=True)
        records = [json.loads(path.read_text()) for path in Path(out).glob("records/*.json")]
    ends = [datetime.fromisoformat(record["finished"]).timestamp() for record in records]
    return max(ends) - min(end - record["seconds"] for end, record in zip(ends, records, strict=True))


def main() -> None:
    shipped = avalanche(one_task(read_cifar100(), 1, EPOCHS, Hardware())) * SEEDS * TASKS * EPOCHS * STEPS_AN_EPOCH
    print(f"{launcher.name_of(Hardware().device)}, torch {torch.__version__}; {SEEDS} seeds of {TASKS} tasks")
    print(f"Avalanche, {torch.get_num_threads()} threads, scaled up from one task: {shipped:.1f} s")
    one, two = sweep_seconds("--cpu"), ["--multi_gpu", "--num_processes", "2", "--main_process_port", "0"]
    print(f"one process, one thread: {one:.1f} s")
    for name, more in (
        ("fp32", []),
        ("bf16", ["--mixed_precision", "bf16"]),
        ("compiled", ["--dynamo_backend", "inductor"]),
    ):
        seconds = sweep_seconds(*two, *more)
        ratios = f"{one / seconds:.2f}× one process, {shipped / seconds:.2f}× Avalanche"
        print(f"two processes, {name}: {seconds:.1f} s, {ratios}")


if __name__ == "__main__":
    main()
