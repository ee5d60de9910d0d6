"""How the time to read a folder grows with its size, as class folders and by a label list.

python -m benchmarks.reading
"""

import tempfile
import time
from pathlib import Path

import torch

from benchmarks.memory import make_folder
from continual_tables.data import sources


def seconds(folder: Path, cache: Path) -> float:
    start = time.perf_counter()
    sources.read(str(folder), folder, cache, 32, False, torch.device("cpu"))
    return time.perf_counter() - start


def main() -> None:
    for images in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as root:
            folder, cache = make_folder(Path(root), images), Path(root, "cache")
            first, again = seconds(folder, cache), seconds(folder, cache)
            (folder / "train.csv").write_text("".join(f"{n % 10}/{n}.jpg,{n % 10}\n" for n in range(images)))
            listed = seconds(folder, cache)
            print(f"{images:,} JPEGs: {first:.1f} s, {again:.1f} s from the cache, and so by a list {listed:.1f} s")


if __name__ == "__main__":
    main()
