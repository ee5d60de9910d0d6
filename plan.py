"""Rows × seeds turned into jobs: what each run is called, what it trains on, and roughly what it costs."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import flags as command_line
import sources
import store
import weights
from batches import Task
from common import Benchmark, head_sizes, make_tasks
from errors import InputError
from hardware import Hardware
from identity import fingerprint
from methods import Cumulative, Joint, Memory
from models import Growing, Shape
from sources import Data
from tables import Row, Table

SMOKE_PARAMETERS, SMOKE_FLOPS = 25e6, 25e9  # a larger network is not trained under --preset smoke


class Size(NamedTuple):
    params: int
    trained: int  # parameters that one step changes
    features: int | None  # the width before the classifier
    flops: int  # of one image, forward and backward


@dataclass
class Entry:
    """One row of the report: the script's own, what the flags made of it, and the records found for it."""

    own: Row
    row: Row
    tasks: Sequence[Task]  # an outline of them, until the data is read
    departures: list[str]
    paper_tasks: int
    keys: dict[str, str]  # of its "runs", and of its "joint_runs" if the table has that column
    skipped: str = ""
    records: dict[str, list[store.Record]] = field(default_factory=dict)

    @property
    def every_record(self) -> list[store.Record]:
        return [record for kind in self.records.values() for record in kind]

    @property
    def size(self) -> Size:
        classes = tuple(task.classes for task in self.tasks)
        try:
            return measure(self.row.model, self.row.benchmark.shape, tuple(head_sizes(self.tasks)), classes)
        except InputError as error:
            raise InputError(f'The network of "{self.row.name}" {error}') from None


@dataclass
class Job:
    id: str
    row: Row
    seed: int
    sets: list[Data]
    size: Size
    cost: float
    notes: list[str]

    @property
    def label(self) -> str:
        return f"{self.row.name}{', joint' * (self.row.method is Joint)}, seed {self.seed}"


@cache
def outline(benchmark: Benchmark) -> list[Task]:
    """The benchmark's tasks on one generated image a class, for counting them and their classes without the data."""
    data = sources.generated(benchmark.classes, 1, 1)
    sets = [replace(data, name=sources.short_name(name)) for name in benchmark.datasets]
    return make_tasks(replace(benchmark, holdout=False), sets, seed=0)


@cache
def measure(model: Callable[..., nn.Module], shape: Shape, heads: tuple[int, ...], classes: tuple[int, ...]) -> Size:
    """Build the network and take one step's gradient on the meta device, or on the CPU if it needs real values."""
    for device in ("meta", "cpu"):
        try:
            with torch.device(device):
                net = model(shape, list(heads))
                if isinstance(net, Growing):
                    for count in classes:
                        net.grow(count)
                with FlopCounterMode(display=False) as counter:
                    if (logits := net(torch.zeros(2, *shape), len(heads) - 1)).requires_grad:
                        logits.sum().backward()
            trained = sum(p.numel() for p in net.parameters() if p.grad is not None)
            params = sum(p.numel() for p in net.parameters())
            return Size(params, trained, getattr(net, "features", None), counter.get_total_flops() // 2)
        except (RuntimeError, ValueError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
    raise InputError(f"does not take {'×'.join(map(str, shape))} images ({cause}). Change the model or --image-size.")


def cost_of(row: Row, size: Size, tasks: Sequence[Task]) -> float:
    """In FLOPs, with a step's update and overhead counted as the FLOPs that take as long."""
    images = [len(task.train) for task in tasks[: row.benchmark.tasks]]
    method = row.method.func if isinstance(row.method, partial) else row.method
    passes = (len(images) + 1) / 2 if method is Cumulative else 1 + (Memory in getattr(method, "__mro__", ()))
    step = 6e7 + 200 * size.trained
    return passes * max(1, row.training.epochs) * sum(images) * (size.flops + step / row.training.batch_size)


def key_of(row: Row) -> str:
    """The row's part of a run's identity. Its name is left out, so tables share runs."""
    return fingerprint([command_line.settings(row), row.model, row.method, row.benchmark.stream])


def variants(table: Table, row: Row) -> dict[str, Row]:
    joint = "joint_accuracy" in table.columns and not row.benchmark.holdout
    return {"runs": row} | ({"joint_runs": replace(row, method=Joint)} if joint else {})


def entries(table: Table, flags: argparse.Namespace) -> list[Entry]:
    """The rows that the flags ask for, and the keys of their runs. Needs no data."""
    found = []
    for own in command_line.select(table.rows, flags.rows):
        row, paper_tasks = command_line.override(own, flags), len(outline(own.benchmark))
        if all(name in sources.NAMES for name in row.benchmark.datasets):
            tasks = outline(row.benchmark)
            if row.benchmark.tasks == len(tasks):
                row = replace(row, benchmark=replace(row.benchmark, tasks=None))
        else:
            tasks = outline(replace(row.benchmark, classes_per_task=own.benchmark.classes_per_task))
        departures = command_line.departures(own, row)
        for each in command_line.candidates(table, own, row, flags) if flags.search else [row]:
            keys = {kind: key_of(variant) for kind, variant in variants(table, each).items()}
            found.append(Entry(own, each, tasks, departures, paper_tasks, keys))
    return found


def data_notes(benchmark: Benchmark, sets: list[Data], tasks: Sequence[Task], seed: int) -> list[str]:
    notes = [note for data in sets for note in data.notes]
    for data in sets if benchmark.classes_per_task else []:
        used = {name for task in tasks if task.train.images is data.train.images for name in task.names}
        if left := [name for name in data.classes if name not in used]:
            notes.append(f"seed {seed} leaves out the classes that do not fill a last task: {', '.join(left)}")
    return notes


load_weights = cache(weights.load)


def jobs(table: Table, planned: list[Entry], flags: argparse.Namespace, hardware: Hardware) -> list[Job]:
    """Read the data and the weights, check every stream, and list each distinct run once, the cheapest first."""
    read, generate = cache(sources.read), cache(sources.generated)
    digest_weights = cache(lambda name: weights.digest(load_weights(name)) if name else "")

    @cache
    def stream(benchmark: Benchmark, seed: int) -> tuple[list[Data], list[Task]]:
        sets = []
        for place, name in enumerate(benchmark.datasets):
            if name == "generated":
                counts = max(2, benchmark.train_per_class or 200), benchmark.test_per_class or 50
                sets.append(generate(benchmark.classes, *counts, place, hardware.device))
            elif name in sources.NAMES or Path(name).is_dir():
                form = (0, False) if name in sources.ONE_FORM else (benchmark.shape[1], benchmark.crop)
                sets.append(read(name, flags.data_dir, flags.out / "cache", *form, hardware.device))
            else:
                raise InputError(f"{name} is neither a folder nor one of {', '.join(sources.NAMES)}. Check --dataset.")
        tasks = make_tasks(benchmark, sets, seed)
        if "tasks" in flags.given and flags.tasks > len(tasks):
            remedy = "--tasks or --classes-per-task" if benchmark.classes_per_task else "--tasks"
            raise InputError(f"The stream has {len(tasks)} tasks, and {flags.tasks} were asked for. Lower {remedy}.")
        return sets, tasks

    found: dict[str, Job] = {}
    for entry in planned:
        weights_digest = digest_weights(entry.row.weights)
        for seed in flags.seeds:
            try:
                sets, tasks = stream(entry.row.benchmark, seed)
            except sources.NoImageNet as error:
                if "rows" in flags.given or all("imagenet" in other.row.benchmark.datasets for other in planned):
                    raise
                entry.skipped = str(error)
                break
            entry.tasks = tasks
            if flags.preset == "smoke" and (entry.size.trained > SMOKE_PARAMETERS or entry.size.flops > SMOKE_FLOPS):
                entry.skipped = "Too large for --preset smoke: checked on the meta device only."
                break
            digest = fingerprint([[data.digest for data in sets], weights_digest])[:8]
            notes = data_notes(entry.row.benchmark, sets, tasks, seed)
            for kind, row in variants(table, entry.row).items():
                name = store.run_id(entry.keys[kind], seed, hardware.precision, digest)
                found.setdefault(name, Job(name, row, seed, sets, entry.size, cost_of(row, entry.size, tasks), notes))
    return sorted(found.values(), key=lambda job: job.cost)


def collect(planned: list[Entry], paths: Sequence[Path]) -> None:
    """Give each entry the newest record of each seed among `paths`."""
    by_key: dict[str, dict[int, store.Record]] = {}
    wanted = {key for entry in planned for key in entry.keys.values()}
    records = [(path, store.read_record(path)) for path in paths if store.key_in(path) in wanted]
    for path, record in sorted(((p, r) for p, r in records if r), key=lambda pair: pair[1]["finished"]):
        by_key.setdefault(store.key_in(path), {})[record["seed"]] = record | {"id": path.stem}
    for entry in planned:
        entry.records = {kind: [r for _, r in sorted(by_key.get(key, {}).items())] for kind, key in entry.keys.items()}
