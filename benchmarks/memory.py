"""Peak memory of sweeps, and how that of streaming a folder grows with its size. For Linux.

python -m benchmarks.memory [DATA_DIR]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.step import DATA_DIR


def peak(script: str, *flags: str) -> str:
    """The largest resident size of a script's process, or of any one of its workers."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, script, "--data-dir", str(DATA_DIR), "--out", out, "--seeds", "0", *flags]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{script} failed")
    return f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def make_folder(root: Path, images: int) -> Path:
    rng = np.random.default_rng(0)
    for number in range(images):
        (folder := root / str(images) / str(number % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (64, 64, 3), dtype=np.uint8)).save(folder / f"{number}.jpg")
    return root / str(images)


def main() -> None:
    for runs in (1, 20):
        flags = ["--rows", "CNN x1", "--tasks", "2", "--epochs", "1", "--seeds", *map(str, range(runs))]
        print(f"CNN x1 on CIFAR-100, runs: {runs}, {peak('exp_table1.py', *flags)}", flush=True)
    with tempfile.TemporaryDirectory() as root:
        for images in (2_000, 20_000):
            folder = make_folder(Path(root), images)
            flags = ["--rows", "CNN x3", "--dataset", str(folder), "--classes-per-task", "10", "--image-size", "16"]
            streamed = peak("exp_table2.py", *flags, "--epochs", "1", "--lr", "0.001")
            print(f"{images:,} JPEGs: a streamed run peaks at {streamed}", flush=True)


if __name__ == "__main__":
    main()
