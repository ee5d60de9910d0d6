"""For maintainers: keep every stored run after a harmless change to the shared code.

python same.py COMMIT "why no result can change"

It trains a few steps of every kind of shipped row with COMMIT and with the files as they are. If the weights agree, it
adds each changed definition to continual_tables/storage/same.txt. So few steps miss what acts late, such as clipping
or a larger memory, which is why it also wants your reason. A change that can alter a result must get new runs.
"""

import importlib
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import common
import methods
import models
from continual_tables.data import sources
from continual_tables.device.hardware import Hardware
from continual_tables.storage import identity, keys
from continual_tables.tables import costs, plan

ROOT = Path(__file__).parent
ROUNDING = 1e-3  # of the distance that the weights move


class Naming(identity.Walk):
    """Notes the digest of each top-level definition, and counts it as the one that `known` has for its name."""

    def __init__(self, known: dict[str, str], found: dict[str, str]) -> None:
        super().__init__(dict(keys.read_pairs(keys.SAME)), [common.Training, common.Benchmark])
        self.known, self.found = known, found

    def first_digest(self, definition: Any, digest: str) -> str:
        digest, name = super().first_digest(definition, digest), definition.__qualname__
        if name.isidentifier():
            self.found[name] = digest
        return self.known.get(name, digest)


def digests(known: dict[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for module in (common, models, methods):
        for thing in filter(identity.is_own, vars(module).values()):
            if thing.__name__ not in ("fit", "learn", "load_network", "_start", "choose_hardware"):  # No key has these.
                Naming(known, found).describe(thing)
    return found


def shipped_rows() -> dict[str, common.Row]:
    tables = [importlib.import_module(script.stem).TABLE for script in sorted(Path.cwd().glob("exp_*.py"))]
    rows = [(table.name, plan.variants(table, own)) for table in tables for own in table.rows]
    return {f"{script}: {row.name}, {kind}": row for script, variants in rows for kind, (row, _) in variants.items()}


def kinds_of_row() -> list[str]:
    """The cheapest shipped row of each model's variant, and of each method in each scenario and with each optimiser."""
    found: dict[str, tuple[float, str]] = {}
    for name, row in shipped_rows().items():
        model, method, stream = (getattr(x, "func", x).__name__ for x in (row.model, row.method, row.benchmark.stream))
        options = sorted((n, v) for n, v in getattr(row.model, "keywords", {}).items() if isinstance(v, bool | str))
        size = costs.inspect(row.model, row.benchmark.shape, (2,), (2,))
        for kind in (f"{model} {options} {stream}", f"{method} {row.benchmark.scenario} {row.training.optimizer}"):
            if kind not in found or size.flops < found[kind][0]:
                found[kind] = size.flops, name
    return sorted({name for _, name in found.values()})


def trial(row: common.Row, data: sources.Data, pretrained: models.Weights) -> list[list[float]]:
    """A sample of the weights at their start and at the end. A low rate keeps rounding from being magnified."""
    small = replace(row.benchmark, classes_per_task=2, tasks=3, holdout=False, train_per_class=2, test_per_class=1)
    side = min(row.benchmark.shape[1], 64)
    training = replace(row.training, lr=row.training.lr / 100, batch_size=2, epochs=1)
    given = {"pretrained": pretrained} if row.weights and not common.backbone_of(row) else {}
    small = replace(small, shape=(small.shape[0], side, side))
    run = common.make_run(lambda *a: row.model(*a, **given), small, training, [data], 0, Hardware())
    prepare = run.feed.prepare
    vars(run.feed)["prepare"] = lambda *given, **named: prepare(*given, **named).double()
    samples: list[dict[str, torch.Tensor]] = []

    def sample(_: object = None) -> None:
        samples.append({name: p.detach().flatten()[:64].clone() for name, p in run.net.named_parameters()})

    sample()
    common.fit(row.method(run), progress=sample)
    sample()
    first = {name: value for each in reversed(samples) for name, value in each.items()}
    return [torch.cat([each[name] for name in samples[-1]]).tolist() for each in (first, samples[-1])]


def _discriminant_in_fp32(layer: torch.nn.Module, _: object) -> None:
    if isinstance(layer, models.LDA):
        layer.float()  # It rounds its input to that.


def probe(names: list[str]) -> dict[str, Any]:
    """Runs in the folder of either version."""
    with tempfile.TemporaryDirectory() as folder:
        for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (24, 40, 40, 3), dtype=np.uint8)):
            (place := Path(folder, "set", str(number % 6))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(place / f"{number}.png")
        data = {s: sources.read(f"{folder}/set", ROOT, Path(folder), 32, s, torch.device("cpu")) for s in (False, True)}
        torch.manual_seed(0)
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float64)  # Adam, and norms over few values, magnify the rounding of fp32.
        torch.nn.modules.module.register_module_forward_pre_hook(_discriminant_in_fp32)
        rows, pretrained = shipped_rows(), models.resnet18(None, batch_norm=True).state_dict()
        moves = {name: trial(rows[name], data[rows[name].benchmark.crop], pretrained) for name in names}
    return {"moves": moves, "digests": digests({})}


def differing(old: dict[str, list[list[float]]], new: dict[str, list[list[float]]]) -> list[str]:
    found = []
    for kind, (start, end) in old.items():
        _, now = new.get(kind, [[], []])
        allowed = ROUNDING * np.linalg.norm(np.subtract(end, start))
        if len(now) != len(end) or not np.linalg.norm(np.subtract(now, end)) <= allowed:
            found.append(kind)
    return found


def ask(folder: str, names: list[str] | None) -> Any:
    """`kinds_of_row` or `probe` of the version in `folder`, by its own copy of this file."""
    command, text = [sys.executable, "same.py", "--probe"], json.dumps(names).encode()
    return json.loads(subprocess.check_output(command, input=text, cwd=folder))


def main(commit: str, reason: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        names = ask(folder, None)
        with ThreadPool(2) as pool:
            old, new = pool.map(lambda place: ask(place, names), [folder, str(ROOT)])
    if kinds := differing(old["moves"], new["moves"]):
        sys.exit(f"Error: these train differently, so nothing was added: {'; '.join(kinds)}.")
    changed = {name: d for name, d in digests(old["digests"]).items() if old["digests"].get(name, d) != d}
    lines = [f"{digest} {old['digests'][name]} {name}" for name, digest in changed.items()]
    if lines:
        with keys.SAME.open("a", encoding="utf-8") as file:
            print("", f"# {' '.join(reason.split())}", *lines, sep="\n", file=file)
    print(f"{len(old['moves'])} kinds of row train alike. Definitions added: {', '.join(changed) or 'none'}.")


if __name__ == "__main__":
    if sys.argv[1:] == ["--probe"]:
        asked = json.load(sys.stdin)
        print(json.dumps(probe(asked) if asked else kinds_of_row()))
    elif len(sys.argv) == 3 and sys.argv[2].strip():
        main(*sys.argv[1:])
    else:
        sys.exit(__doc__)
