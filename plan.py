"""Rows × seeds turned into jobs: what each run is called, what it trains on, and roughly what it costs."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.flop_counter import FlopCounterMode

import flags as command_line
import keys
import sources
import store
import weights
from batches import Task
from common import Benchmark, Row, Table, head_sizes, make_tasks
from errors import InputError
from hardware import Hardware
from keys import _Identity
from methods import Cumulative, Joint, Memory
from models import Growing, Shape
from sources import Data
from streams import _reader

SMOKE_PARAMETERS, SMOKE_FLOPS = 25e6, 25e9  # a larger network is not trained under --preset smoke


class Size(NamedTuple):
    params: int
    trained: int  # parameters that one step changes
    features: int | None  # the width before the classifier
    flops: int  # of one image, forward and backward


class _Network(NamedTuple):
    size: Size
    batch_norm: bool  # it normalises by the batch in training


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
    identities: dict[str, _Identity] = field(default_factory=dict)  # by kind, as `keys`
    digest: str | None = None  # of its data and weights, once they are read
    shared: bool = False  # its runs are data-parallel
    earlier: list[str] = field(default_factory=list)  # what the folder holds in place of its runs

    @property
    def every_record(self) -> list[store.Record]:
        return [record for kind in self.records.values() for record in kind]

    @property
    def size(self) -> Size:
        return self._network.size

    @property
    def _network(self) -> _Network:
        classes = tuple(task.classes for task in self.tasks)
        try:
            return _inspect(self.row.model, self.row.benchmark.shape, tuple(head_sizes(self.tasks)), classes)
        except InputError as error:
            raise InputError(f'The network of "{self.row.name}" {error}') from None

    def _experiment(self, processes: int) -> int:
        """BN sees only one process's part of a batch, so with BN each number of processes is another experiment."""
        return processes if processes > 1 and self._network.batch_norm else 1


@dataclass
class Job:
    id: str
    row: Row
    seed: int
    sets: list[Data]
    size: Size
    cost: float
    notes: list[str]
    identity: _Identity = field(default_factory=_Identity)
    processes: int | None = None  # that share the run, if their number changes the experiment
    earlier_reads: dict[str, str] = field(default_factory=dict)  # from before it was resumed

    def _names(self) -> list[str]:
        """What its record or checkpoint may be called."""
        return [f"{key}-{self.id.partition('-')[2]}" for key in self.identity.accepted] or [self.id]

    def _fits(self, about: store.Record, key: str) -> bool:
        """Whether a record or checkpoint of such a name is this run."""
        same_processes = self.processes is None or about.get("processes", self.processes) == self.processes
        return same_processes and self.identity.fits(about, key)

    @property
    def label(self) -> str:
        return f"{self.row.name}{', joint' * (self.row.method is Joint)}, seed {self.seed}"


@cache
def outline(benchmark: Benchmark) -> list[Task]:
    """The benchmark's tasks on one generated image a class, for counting them and their classes without the data."""
    data = sources.generated(benchmark.classes, 1, 1)
    sets = [replace(data, name=sources.short_name(name)) for name in benchmark.datasets]
    return make_tasks(replace(benchmark, holdout=False), sets, seed=0)


def measure(model: Callable[..., nn.Module], shape: Shape, heads: tuple[int, ...], classes: tuple[int, ...]) -> Size:
    return _inspect(model, shape, heads, classes).size


@cache
def _inspect(
    model: Callable[..., nn.Module], shape: Shape, heads: tuple[int, ...], classes: tuple[int, ...]
) -> _Network:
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
            size = Size(params, trained, getattr(net, "features", None), counter.get_total_flops() // 2)
            return _Network(size, any(isinstance(m, _BatchNorm) and m.training for m in net.train().modules()))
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
    return keys._identifier()(row).key


def variants(table: Table, row: Row) -> dict[str, Row]:
    joint = "joint_accuracy" in table.columns and not row.benchmark.holdout
    return {"runs": row} | ({"joint_runs": replace(row, method=Joint)} if joint else {})


def entries(table: Table, flags: argparse.Namespace) -> list[Entry]:
    """The rows that the flags ask for, and the keys of their runs. Needs no data."""
    found, identify = [], keys._identifier()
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
            identities = {kind: identify(variant) for kind, variant in variants(table, each).items()}
            own_keys = {kind: identity.key for kind, identity in identities.items()}
            entry = Entry(own, each, tasks, departures, paper_tasks, own_keys, identities=identities)
            entry.shared = flags.data_parallel
            found.append(entry)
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
    sets_of = _reader(flags.data_dir, flags.out / "cache" if store._writable(flags.out) else None, hardware.device)
    digest_weights = cache(lambda name: weights.digest(load_weights(name)) if name else "")

    @cache
    def stream(benchmark: Benchmark, seed: int) -> tuple[list[Data], list[Task]]:
        sets = sets_of(benchmark)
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
            entry.digest = keys._short([[data.digest for data in sets], weights_digest])[:8]
            notes = data_notes(entry.row.benchmark, sets, tasks, seed)
            processes = hardware.processes if entry._network.batch_norm else None
            for kind, row in variants(table, entry.row).items():
                name = store.run_id(entry.keys[kind], seed, hardware.precision, entry.digest)
                cost = cost_of(row, entry.size, tasks)
                job = Job(name, row, seed, sets, entry.size, cost, notes, entry.identities[kind], processes)
                found.setdefault(name, job)
    return sorted(found.values(), key=lambda job: job.cost)


def collect(planned: list[Entry], paths: Sequence[Path]) -> None:
    """Give each entry the newest record of each seed among `paths`, all of one experiment on the same data."""
    by_key: dict[str, list[store.Record]] = {}
    wanted = {key for entry in planned for identity in entry.identities.values() for key in identity.accepted}
    for path in paths:
        if store.key_in(path) in wanted and (record := store.read_record(path)):
            by_key.setdefault(store.key_in(path), []).append(record | {"id": path.stem})
    for entry in planned:
        found = [
            (kind, record, (store._digest_in(record["id"]), entry._experiment(record["processes"])))
            for kind, identity in entry.identities.items()
            for key in identity.accepted
            for record in by_key.get(key, [])
            if identity.fits(record, key)
            and entry.digest in (None, store._digest_in(record["id"]))
            and (entry.shared or entry._experiment(record["processes"]) == 1)
        ]
        found.sort(key=lambda item: item[1]["finished"])
        for kind in entry.identities:
            newest = {r["seed"]: r for k, r, experiment in found if k == kind and experiment == found[-1][2]}
            entry.records[kind] = [record for _, record in sorted(newest.items())]
