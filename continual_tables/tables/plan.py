"""Rows × seeds turned into jobs: what each run is called, what it trains on, and roughly what it costs."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from torch import Tensor

import common
import methods
from common import Benchmark, Measure, Row, Table, Task, head_sizes, make_tasks
from continual_tables import checks
from continual_tables.data import sources, weights
from continual_tables.device.hardware import Hardware
from continual_tables.messages import InputError, as_words
from continual_tables.storage import keys, store
from continual_tables.storage.identity import fingerprint
from continual_tables.storage.syntax import unbind
from continual_tables.tables import costs, variations
from continual_tables.tables.flags import select
from models import Tree

SMOKE_PARAMETERS, SMOKE_FLOPS = 25e6, 25e9  # a larger network is not trained under --preset smoke


@dataclass
class Entry:
    """One row of the report: the script's own, what the flags made of it, and the records found for it."""

    own: Row
    row: Row
    tasks: Sequence[Task]  # an outline of them, until the data is read
    departures: list[str]
    identities: dict[str, keys.Identity]  # of its "runs", and of its "joint_runs" if the table has that column
    given: dict[str, Any]  # the values of --set that all of the row's entries share
    point: dict[str, Any]  # those that tell it from the others
    mine: bool  # it is not a paper's row on that paper's data
    shared: bool  # its runs are data-parallel
    trial: bool  # a smoke run, or on generated images in place of its own: it says nothing of any claim
    skipped: str = ""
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

    @property
    def has_own_files(self) -> bool:
        folders = any(name not in sources.NAMES for name in self.row.benchmark.datasets)
        return folders or weights.short_name(self.row.weights or "none").startswith("file ")

    def bn_parts(self, record: store.Record) -> int:
        """BN sees only one process's part of a batch, so with BN each number of processes is another experiment."""
        return record["processes"] if record["processes"] > 1 and self.network.batch_norm else 1


@dataclass
class Job:
    id: str
    row: Row
    seed: int
    sets: list[sources.Data]
    network: costs.Network
    cost: float
    notes: list[str]
    identity: keys.Identity
    processes: int  # that share the run
    measures: Sequence[Measure]
    keeps: Sequence[str]  # "models" and "trees", if its network is wanted there
    earlier_reads: dict[str, str] = field(default_factory=dict)  # from before it was resumed
    rehearsed: bool = False

    @property
    def in_memory(self) -> bool:
        return not self.row.benchmark.crop and all(isinstance(data.train.images, Tensor) for data in self.sets)

    @property
    def label(self) -> str:
        joint = ", joint" if self.row.method is methods.Joint else ""
        return f"{self.row.name}{joint}, seed {self.seed}"

    def fits(self, about: store.Record, key: str) -> bool:
        """Whether a record or checkpoint that has one of its names is this run."""
        other_parts = self.network.batch_norm and about.get("processes", self.processes) != self.processes
        return not other_parts and self.identity.fits(about, key)


def identifier() -> Callable[..., keys.Identity]:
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


def variants(table: Table, row: Row) -> dict[str, tuple[Row, Sequence[Measure]]]:
    """What is trained and measured for a row of the report."""
    found = {"runs": (row, table.measures)}
    if "joint_accuracy" in table.columns and not row.benchmark.holdout:
        found["joint_runs"] = replace(row, method=methods.Joint), ()
    return found


def entries(table: Table, flags: argparse.Namespace) -> list[Entry]:
    """The rows that the flags ask for, and the keys of their runs. Needs no data."""
    found, identify = [], identifier()
    for own in select(table.rows, flags.rows):
        flagged = variations.override(table, own, flags)
        given, points = variations.points_for(table, own, flagged, flags)
        for point in points:
            row = replace(variations.apply(flagged, given | point), name=", ".join([own.name, *as_words(point)]))
            checks.check_row(row)
            with checks.naming(row):
                row, tasks = _outlined(own, row)
            departures = variations.departures(own, row, given | point)
            identities = {kind: identify(*trained, own.name) for kind, trained in variants(table, row).items()}
            other_data = row.benchmark.datasets != own.benchmark.datasets
            trial = flags.preset == "smoke" or (other_data and "generated" in row.benchmark.datasets)
            mine = not own.published or other_data or trial or bool((given | point) and departures)
            found.append(Entry(own, row, tasks, departures, identities, given, point, mine, flags.data_parallel, trial))
    return found


def _left_out(entry: Entry, data: sources.Data, seed: int) -> list[str]:
    """A note for the record on the classes that no task has. The entry gains a remark on how to use them all."""
    benchmark = entry.row.benchmark
    used = {name for task in entry.tasks if task.train.images is data.train.images for name in task.names}
    left = [name for name in data.classes if name not in used]
    if not (left and benchmark.classes_per_task):
        return []
    count = len(data.classes) - (benchmark.first_task or 0)
    sizes = " or ".join(str(size) for size in range(2, count + 1) if count % size == 0)
    if sizes and benchmark.stream is common.split_classes:
        entry.remarks.append(f"To use all classes of {data.name}, give --classes-per-task {sizes}.")
    return [f"seed {seed} leaves out the classes that do not fill a last task: {', '.join(left)}"]


def jobs(table: Table, planned: list[Entry], flags: argparse.Namespace, hardware: Hardware) -> list[Job]:
    """Read the data and the weights, check every stream, and list each distinct run once, the cheapest first."""
    cache_folder = flags.out / "cache" if store.writable(flags.out) else None
    sets_of = sources.reader(flags.data_dir, cache_folder, hardware.device)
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
        of_weights = weights_digest(entry.row.weights, common.backbone_of(entry.row))
        entry.digest = keys.data_digest([sources.digest_of(data, benchmark.holdout) for data in sets], of_weights)
        for seed in flags.seeds:
            entry.tasks = tasks = stream(benchmark, seed)
            entry.test_sizes[seed], network = [len(task.test) for task in tasks], entry.network
            if "tasks" in {*flags.given, *flags.axes} and (benchmark.tasks or 0) > len(tasks):
                raise InputError(f"The stream has {len(tasks)} tasks, not {benchmark.tasks}. Lower --tasks.")
            with checks.naming(entry.row):
                checks.check_heads(benchmark.scenario, head_sizes(tasks))
                method, _, options = unbind(entry.row.method)
                checks.check_pairing(method, options, network.kind, benchmark.scenario)
            if flags.preset == "smoke" and (network.trained > SMOKE_PARAMETERS or network.flops > SMOKE_FLOPS):
                entry.skipped = "Too large for --preset smoke: checked on the meta device only."
                break
            wanted = {"models": flags.save_models, "trees": flags.save_trees and issubclass(network.kind, Tree)}
            keeps = [folder for folder in wanted if wanted[folder]]
            notes = [note for data in sets for note in (*data.notes, *_left_out(entry, data, seed))]
            for kind, (row, measures) in variants(table, entry.row).items():
                identity, cost = entry.identities[kind], costs.of_run(row, network, tasks)
                name = store.run_id(identity.key, seed, hardware.precision, entry.digest)
                job = Job(name, row, seed, sets, network, cost, notes, identity, hardware.processes, measures, keeps)
                found.setdefault(name, job)
    cheapest_first = sorted(found.values(), key=lambda job: job.cost)
    if flags.preset == "smoke":
        _mark_for_rehearsal(cheapest_first)
    return cheapest_first


def _mark_for_rehearsal(cheapest_first: list[Job]) -> None:
    """A user's own code is rehearsed, at one size of each model."""
    kinds = set()
    for job in cheapest_first:
        kind = fingerprint([unbind(job.row.model)[0], *job.identity.roots[1:]]) if job.identity.own_parts else None
        job.rehearsed = kind is not None and kind not in kinds
        kinds.add(kind)
