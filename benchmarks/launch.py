"""What a launch costs besides its training: the smoke run and a busy core. For Linux.

python -m benchmarks.launch [smoke] [busy]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

REPEATS = 3


def cpu_seconds(*arguments: str) -> float:
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_utime + usage.ru_stime


def smoke() -> str:
    times = []
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as out:
            imports = cpu_seconds("-c", "import torch, torchvision, accelerate")
            times.append((cpu_seconds("exp_table1.py", "--preset", "smoke", "--out", out), imports))
    run, imports = map(statistics.median, zip(*times, strict=True))
    return f"Table 1's smoke run: {run:.1f} s of CPU time, {run / imports:.1f}× the imports' {imports:.1f} s"


def training_seconds(*flags: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        short = ["--rows", "CNN x1", "--dataset", "generated", "--tasks", "2", "--epochs", "5", "--seeds", "0"]
        cpu_seconds("exp_table1.py", *short, "--out", out, *flags)
        return json.loads(next(Path(out).glob("records/*.json")).read_text())["seconds"]


def busy() -> str:
    def ratio() -> float:
        return statistics.median(training_seconds() / training_seconds("--threads", "1") for _ in range(REPEATS))

    idle, other = ratio(), subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        return f"The default threads take {idle:.2f}× the time of one when idle, and {ratio():.2f}× with a core busy"
    finally:
        other.kill()


if __name__ == "__main__":
    for part in (smoke, busy):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(part(), flush=True)
