"""Rows × seeds turned into jobs: what each run is called, what it trains on, and roughly what it costs."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

import common
import methods
from common import Benchmark, Measure, Row, Table, Task, head_sizes, make_tasks
from continual_tables import checks
from continual_tables.data import sources, weights
from continual_tables.data.sources import Data
from continual_tables.device.hardware import Hardware
from continual_tables.messages import InputError, as_words
from continual_tables.storage import keys, store
from continual_tables.storage.identity import fingerprint
from continual_tables.storage.keys import Identity
from continual_tables.storage.syntax import unbind
from continual_tables.tables import costs, variations
from continual_tables.tables.flags import select, without
from models import Tree

SMOKE_PARAMETERS, SMOKE_FLOPS = 25e6, 25e9  # a larger network is not trained under --preset smoke


@dataclass
class Entry:
    """One row of the report: the script's own, what the flags made of it, and the records found for it."""

    own: Row
    row: Row
    tasks: Sequence[Task]  # an outline of them, until the data is read
    departures: list[str]
    identities: dict[str, Identity]  # of its "runs", and of its "joint_runs" if the table has that column
    point: dict[str, Any]  # the values that tell it from the row's other entries
    mine: bool  # it is not a paper's row on that paper's data
    shared: bool  # its runs are data-parallel
    command: list[str]  # in a search, the flags that run it on the test split
    skipped: str = ""
    trial: bool = False  # a smoke run, or on generated images in place of its own: it says nothing of any claim
    records: dict[str, list[store.Record]] = field(default_factory=dict)
    digest: str | None = None  # of its data and weights, once they are read
    earlier: list[str] = field(default_factory=list)  # what the folder holds in place of its runs
    test_sizes: dict[int, list[int]] = field(default_factory=dict)  # by seed, once the data is read
    remarks: list[str] = field(default_factory=list)  # on its data

    @property
    def every_record(self) -> list[store.Record]:
        return [record for kind in self.records.values() for record in kind]

    @property
    def network(self) -> costs.Network:
        heads, classes = tuple(head_sizes(self.tasks)), tuple(task.classes for task in self.tasks)
        with checks.naming(self.row):
            return costs.inspect(self.row.model, self.row.benchmark.shape, heads, classes)

    def bn_parts(self, record: store.Record) -> int:
        """BN sees only one process's part of a batch, so with BN each number of processes is another experiment."""
        return record["processes"] if record["processes"] > 1 and self.network.batch_norm else 1


@dataclass
class Job:
    id: str
    row: Row
    seed: int
    sets: list[Data]
    params: int
    stage_costs: Sequence[float]
    notes: list[str]
    identity: Identity
    processes: int | None  # that share the run, if their number changes the experiment
    measures: Sequence[Measure]
    keeps: Sequence[str]  # "models" and "trees", if its network is wanted there
    earlier_reads: dict[str, str] = field(default_factory=dict)  # from before it was resumed
    rehearsed: bool = False
    checkpoints: bool = True

    @property
    def cost(self) -> float:
        return sum(self.stage_costs)

    @property
    def in_memory(self) -> bool:
        return not self.row.benchmark.crop and all(isinstance(data.train.images, Tensor) for data in self.sets)

    @property
    def label(self) -> str:
        joint = ", joint" if self.row.method is methods.Joint else ""
        return f"{self.row.name}{joint}, seed {self.seed}"

    def fits(self, about: store.Record, key: str) -> bool:
        """Whether a record or checkpoint that has one of its names is this run."""
        same_processes = self.processes is None or about.get("processes", self.processes) == self.processes
        return same_processes and self.identity.fits(about, key)


def identifier() -> Callable[..., Identity]:
    return keys.identifier([common.make_run, common.train, Hardware], [common.Training, Benchmark])


@cache
def outline(benchmark: Benchmark) -> list[Task]:
    """The benchmark's tasks on one generated image a class, for counting them and their classes without the data."""
    data = sources.generated(benchmark.classes, 1, 1)
    sets = [replace(data, name=sources.short_name(name)) for name in benchmark.datasets]
    return make_tasks(replace(benchmark, holdout=False), sets, seed=0)


def _outlined(own: Row, row: Row) -> tuple[Row, list[Task]]:
    """A limit of as many tasks as the stream has is no limit. A folder's classes are not known before it is read."""
    if not all(name in sources.NAMES for name in row.benchmark.datasets):
        size, first = own.benchmark.classes_per_task, own.benchmark.first_task
        return row, outline(replace(row.benchmark, classes_per_task=size, first_task=first, class_order=None))
    tasks = outline(row.benchmark)
    if row.benchmark.tasks == len(tasks):
        row = replace(row, benchmark=replace(row.benchmark, tasks=None))
    return row, tasks


def variants(table: Table, row: Row) -> dict[str, Row]:
    joint = "joint_accuracy" in table.columns and not row.benchmark.holdout
    return {"runs": row} | ({"joint_runs": replace(row, method=methods.Joint)} if joint else {})


def entries(table: Table, flags: argparse.Namespace) -> list[Entry]:
    """The rows that the flags ask for, and the keys of their runs. Needs no data."""
    found, identify = [], identifier()
    for own in select(table.rows, flags.rows):
        flagged = variations.override(own, flags)
        for given, point in variations.points_for(table, own, flagged, flags):
            row = replace(variations.apply(flagged, given | point), name=", ".join([own.name, *as_words(point)]))
            if flags.search:
                tasks_searched = row.benchmark.tasks or table.search_tasks
                row = replace(row, benchmark=replace(row.benchmark, holdout=True, tasks=tasks_searched))
            checks.check_row(row)
            with checks.naming(row):
                row, tasks = _outlined(own, row)
            pinned = given if flags.search else given | point
            departures = variations.departures(own, _outlined(own, variations.apply(flagged, pinned))[0], pinned)
            identities = {
                k: identify(v, table.measures if k == "runs" else ()) for k, v in variants(table, row).items()
            }
            identities["runs"].names.append(own.name)
            other_data = row.benchmark.datasets != own.benchmark.datasets
            trial = flags.preset == "smoke" or (other_data and "generated" in row.benchmark.datasets)
            mine = not own.published or other_data or trial or bool(pinned and departures)
            command = [*without(flags.words, ["--search", "--set", "--rows", "--seeds"]), "--rows", own.name]
            if given | point:
                command += ["--set", *as_words(given | point)]
            found.append(
                Entry(own, row, tasks, departures, identities, point, mine, flags.data_parallel, command, trial=trial)
            )
    return found


def _data_notes(benchmark: Benchmark, sets: list[Data], tasks: Sequence[Task], seed: int) -> list[str]:
    notes = [note for data in sets for note in data.notes]
    for data in sets:
        used = {name for task in tasks if task.train.images is data.train.images for name in task.names}
        left = [name for name in data.classes if name not in used]
        if left and benchmark.classes_per_task:
            notes.append(f"seed {seed} leaves out the classes that do not fill a last task: {', '.join(left)}")
    return notes


def _ways_to_use_every_class(benchmark: Benchmark, data: Data) -> list[str]:
    count = len(data.classes) - (benchmark.first_task or 0)
    if benchmark.stream is not common.split_classes or count < 2 or not count % (benchmark.classes_per_task or count):
        return []
    sizes = [size for size in range(2, count + 1) if count % size == 0]
    return [f"To use all classes of {data.name}, give --classes-per-task {' or '.join(map(str, sizes))}."]


def jobs(table: Table, planned: list[Entry], flags: argparse.Namespace, hardware: Hardware) -> list[Job]:
    """Read the data and the weights, check every stream, and list each distinct run once, the cheapest first."""
    sets_of = sources.reader(
        flags.data_dir, flags.out / "cache" if store.writable(flags.out) else None, hardware.device
    )
    weights_digest = cache(lambda name, backbone: weights.digest(weights.load(name, backbone)) if name else "")
    stream = cache(lambda benchmark, seed: make_tasks(benchmark, sets_of(benchmark), seed))
    found: dict[str, Job] = {}
    for entry in planned:
        benchmark = entry.row.benchmark
        try:
            sets = sets_of(benchmark)
        except sources.NoImageNet as error:
            if "rows" in flags.given or all("imagenet" in other.row.benchmark.datasets for other in planned):
                raise
            entry.skipped = str(error)
            continue
        entry.remarks = [remark for data in sets for remark in data.remarks]
        entry.remarks += [remark for data in sets for remark in _ways_to_use_every_class(benchmark, data)]
        of_weights = weights_digest(entry.row.weights, common.backbone_of(entry.row))
        entry.digest = keys.data_digest([sources.digest_of(data, benchmark.holdout) for data in sets], of_weights)
        for seed in flags.seeds:
            entry.tasks = tasks = stream(benchmark, seed)
            entry.test_sizes[seed], network = [len(task.test) for task in tasks], entry.network
            if "tasks" in {*flags.given, *flags.axes} and (benchmark.tasks or 0) > len(tasks):
                remedy = "--tasks or --classes-per-task" if benchmark.classes_per_task else "--tasks"
                raise InputError(
                    f"The stream has {len(tasks)} tasks, and {benchmark.tasks} were asked for. Lower {remedy}."
                )
            with checks.naming(entry.row):
                checks.check_stream(entry.row, len(tasks[: benchmark.tasks]), head_sizes(tasks))
                method, _, options = unbind(entry.row.method)
                checks.check_pairing(method, options, network.kind, benchmark.scenario)
            if flags.preset == "smoke" and (network.trained > SMOKE_PARAMETERS or network.flops > SMOKE_FLOPS):
                entry.skipped = "Too large for --preset smoke: checked on the meta device only."
                break
            wanted = {"models": flags.save_models, "trees": flags.save_trees and issubclass(network.kind, Tree)}
            job = partial(
                Job, seed=seed, sets=sets, params=network.params, notes=_data_notes(benchmark, sets, tasks, seed)
            )
            for kind, row in variants(table, entry.row).items():
                name = store.run_id(entry.identities[kind].key, seed, hardware.precision, entry.digest)
                found[name] = found.get(name) or job(
                    id=name,
                    row=row,
                    stage_costs=costs.of_stages(row, network, tasks),
                    identity=entry.identities[kind],
                    processes=hardware.processes if network.batch_norm else None,
                    measures=table.measures if kind == "runs" else (),
                    keeps=[folder for folder in wanted if wanted[folder]],
                )
    cheapest_first = sorted(found.values(), key=lambda job: job.cost)
    if flags.preset == "smoke":
        _mark_for_smoke(cheapest_first, flags)
    return cheapest_first


def _mark_for_smoke(cheapest_first: list[Job], flags: argparse.Namespace) -> None:
    """A user's own code is rehearsed, at one size of each model. Our runs are over in a moment, and save nothing."""
    kinds = set()
    for job in cheapest_first:
        method = unbind(job.row.method)[0]
        if job.identity.has_own_code or getattr(method, "__name__", "") not in (*methods.__all__, "Method"):
            kind = fingerprint(
                [unbind(job.row.model)[0], job.row.method, job.row.benchmark.stream, job.row.benchmark.augment]
            )
            job.rehearsed = kind not in kinds
            kinds.add(kind)
        else:
            job.checkpoints = bool(flags.given & {"epochs", "train_per_class"})


def collect(planned: list[Entry], paths: Sequence[Path]) -> None:
    """Give each entry the newest record of each seed among `paths`, all of one experiment on the same data."""
    by_key: dict[str, list[store.Record]] = {}
    wanted = {key for entry in planned for identity in entry.identities.values() for key in identity.accepted}
    for path in paths:
        if store.key_in(path) in wanted and (record := store.read_record(path)):
            by_key.setdefault(store.key_in(path), []).append(record | {"id": path.stem})
    for entry in planned:
        _collect(entry, by_key)


def _collect(entry: Entry, by_key: dict[str, list[store.Record]]) -> None:
    def experiment(record: store.Record) -> tuple[str, int]:
        return store.digest_in(record["id"]), entry.bn_parts(record)

    for kind, identity in entry.identities.items():
        fitting = [record for key in identity.accepted for record in by_key.get(key, []) if identity.fits(record, key)]
        same_data = [record for record in fitting if entry.digest in (None, store.digest_in(record["id"]))]
        entry.records[kind] = [record for record in same_data if entry.shared or entry.bn_parts(record) == 1]
    newest = max(entry.every_record, key=lambda record: record["finished"], default={})
    for kind, records in entry.records.items():
        # Of a seed's records, the one with the fewest measures is shown, and then the newest.
        records.sort(key=lambda record: (-len(record["identity"].get("measures", {})), record["finished"]))
        by_seed = {record["seed"]: record for record in records if experiment(record) == experiment(newest)}
        entry.records[kind] = [by_seed[seed] for seed in sorted(by_seed)]
