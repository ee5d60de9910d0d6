"""Rows × seeds turned into jobs: what each run is called, what it trains on, and roughly what it costs."""

import argparse
import itertools
import math
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.flop_counter import FlopCounterMode

import checks
import flags as command_line
import keys
import sources
import store
import variations
import weights
from batches import Task
from common import Benchmark, Measure, Row, Table, _weights_of, head_sizes, make_tasks
from errors import InputError
from hardware import Hardware
from identity import _PLUMBING, _SHARED, _is_library_file, _unbind, fingerprint
from keys import _Identity
from methods import Cumulative, Joint, Memory
from models import Growing, Shape, Tree
from sources import Data
from streams import _reader

SMOKE_PARAMETERS, SMOKE_FLOPS = 25e6, 25e9  # a larger network is not trained under --preset smoke
_OUR_METHODS = (
    "Method",
    "Cumulative",
    "Joint",
    "EWC",
    "Replay",
    "AGEM",
    "LwF",
    "Grow",
    "FitDiscriminant",
    "GrowTree",
    "GrowAnnealed",
)


class Size(NamedTuple):
    params: int
    trained: int  # parameters that one step changes
    features: int | None  # the width before the classifier
    flops: int  # of one image, forward and backward


class _Network(NamedTuple):
    size: Size
    batch_norm: bool  # it normalises by the batch in training
    kind: type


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
    point: dict[str, Any] = field(default_factory=dict)  # the values that tell it from the row's other entries
    mine: bool = False  # it is not a paper's row on that paper's data
    command: list[str] = field(default_factory=list)  # in a search, the flags that run it on the test split
    test_sizes: dict[int, list[int]] = field(default_factory=dict)  # by seed, once the data is read
    remarks: list[str] = field(default_factory=list)  # on its data

    @property
    def every_record(self) -> list[store.Record]:
        return [record for kind in self.records.values() for record in kind]

    @property
    def size(self) -> Size:
        return self._network.size

    @property
    def _network(self) -> _Network:
        classes = tuple(task.classes for task in self.tasks)
        with checks._naming(self.row):
            return _inspect(self.row.model, self.row.benchmark.shape, tuple(head_sizes(self.tasks)), classes)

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
    measures: Sequence[Measure] = ()
    keeps: Sequence[str] = ()  # "models" and "trees", if its network is wanted there
    rehearsed: bool = False
    checkpoints: bool = True
    stage_costs: Sequence[float] = (1,)

    def _names(self) -> list[str]:
        """What its record or checkpoint may be called."""
        return [f"{key}-{self.id.partition('-')[2]}" for key in self.identity.accepted] or [self.id]

    def _fits(self, about: store.Record, key: str) -> bool:
        """Whether a record or checkpoint of such a name is this run."""
        same_processes = self.processes is None or about.get("processes", self.processes) == self.processes
        return same_processes and self.identity.fits(about, key)

    @property
    def label(self) -> str:
        joint = ", joint" if self.row.method is Joint else ""
        return f"{self.row.name}{joint}, seed {self.seed}"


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
    """Build the network and count one step on the meta device, or on the CPU if it needs real values."""
    for device in ("meta", "cpu"):
        try:
            with torch.device(device), warnings.catch_warnings(action="ignore"):
                checks._check_network(net := model(shape, list(heads)))
                if isinstance(net, Growing):
                    for count in classes:
                        net.grow(count)
                last = len(classes if isinstance(net, Tree) else heads) - 1  # a node for each task, in any scenario
                with FlopCounterMode(display=False) as counter:
                    logits = net(torch.zeros(2, *shape), last)
                    # Where every layer trains, the backward pass is twice the forward one, and slow to simulate.
                    passes = 3 if all(p.requires_grad for p in net.parameters()) else 1
                    trained = sum(p.numel() for p in _leaves(logits))
                    if trained and passes == 1:
                        logits.sum().backward()
            params = sum(p.numel() for p in net.parameters())
            size = Size(params, trained, getattr(net, "features", None), passes * counter.get_total_flops() // 2)
            by_batch = any(isinstance(m, _BatchNorm) and m.training for m in net.train().modules())
            return _Network(size, by_batch, type(net))
        except InputError:
            raise
        except (RuntimeError, ValueError, AssertionError, TypeError, ZeroDivisionError) as error:
            if device == "cpu" and _is_the_users(error):
                raise
            cause = str(error).partition("\n")[0]
    size_text = "×".join(map(str, shape))
    raise InputError(f"its network does not take {size_text} images ({cause}). Change the model or --image-size.")


def _leaves(output: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that would get a gradient from it."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def _is_the_users(error: Exception) -> bool:
    """Whether the last code that is no library's is not ours either, so that a traceback is the best help."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = [frame for frame in frames if not _is_library_file(frame.f_code.co_filename)][-1:]
    return any(frame.f_globals.get("__name__") not in (*_SHARED, "plan", "checks") for frame in last)


def cost_of(row: Row, size: Size, tasks: Sequence[Task]) -> float:
    """In FLOPs, with a step's update and overhead counted as the FLOPs that take as long."""
    return sum(_stage_costs(row, size, tasks))


def _stage_costs(row: Row, size: Size, tasks: Sequence[Task]) -> list[float]:
    images, batch = [len(task.train) for task in tasks[: row.benchmark.tasks]], row.training.batch_size
    method, _, options = _unbind(row.method)
    kinds, step, costs = getattr(method, "__mro__", ()), 6e7 + 200 * size.trained, []
    passes = max(1, row.training.epochs) if size.trained else 1
    for t, count in enumerate(itertools.accumulate(images) if Cumulative in kinds else images):
        recalled = 0.0  # images from a memory, in each step
        if Memory in kinds:
            offered = sum(min(n, options.get("per_task") or n) for n in images[:t])
            recalled = min(offered, options.get("budget") or math.inf, options.get("reference_size") or batch)
        costs.append(passes * count / batch * ((batch + recalled) * size.flops + step))
    return costs[-1:] if Joint in kinds else costs


def key_of(row: Row) -> str:
    """The row's part of a run's identity. Its name is left out, so tables share runs."""
    return keys._identifier()(row).key


def variants(table: Table, row: Row) -> dict[str, Row]:
    joint = "joint_accuracy" in table.columns and not row.benchmark.holdout
    return {"runs": row} | ({"joint_runs": replace(row, method=Joint)} if joint else {})


def _variations(table: Table, own: Row, flags: argparse.Namespace) -> list[tuple[Row, dict[str, Any], dict[str, Any]]]:
    """Each row that --set and --search make of `own`, with all that --set gave it, and the values that vary."""
    row = command_line.override(own, flags)
    points = variations._points(row, flags.axes)
    varying = [name for name, values in flags.axes.items() if len(values) > 1]
    if flags.search and not varying:
        found = command_line.candidates(table, own, variations._apply(row, points[0]), flags)
        axes = [name for name in vars(row.training) if len({getattr(each.training, name) for each in found}) > 1]
        return [(each, points[0], {name: getattr(each.training, name) for name in axes}) for each in found]
    if flags.search:
        first = points[0] | {name: variations._value(row, name) for name in varying}
        points = [first, *(point for point in points if variations._words(point) != variations._words(first))]
    rows = [variations._apply(row, point) for point in points]
    rows = [command_line._held_out(table, each) for each in rows] if flags.search else rows
    return [(each, point, {name: point[name] for name in varying}) for each, point in zip(rows, points, strict=True)]


def _outlined(own: Row, row: Row) -> tuple[Row, list[Task]]:
    """A limit of as many tasks as the stream has is no limit. A folder's classes are not known before it is read."""
    if not all(name in sources.NAMES for name in row.benchmark.datasets):
        size, first = own.benchmark.classes_per_task, own.benchmark.first_task
        return row, outline(replace(row.benchmark, classes_per_task=size, first_task=first, class_order=None))
    tasks = outline(row.benchmark)
    if row.benchmark.tasks == len(tasks):
        row = replace(row, benchmark=replace(row.benchmark, tasks=None))
    return row, tasks


def entries(table: Table, flags: argparse.Namespace) -> list[Entry]:
    """The rows that the flags ask for, and the keys of their runs. Needs no data."""
    found, identify = [], keys._identifier()
    for own in command_line.select(table.rows, flags.rows):
        for row, given, point in _variations(table, own, flags):
            checks._check_row(row := replace(row, name=", ".join([own.name, *variations._words(point)])))
            with checks._naming(row):
                row, tasks = _outlined(own, row)
            pinned = {name: value for name, value in given.items() if not (flags.search and name in point)}
            asked, _ = _outlined(own, variations._apply(command_line.override(own, flags), pinned))
            departures = command_line.departures(own, asked) + variations._keyword_changes(own, pinned)
            if asked.benchmark.holdout and not own.benchmark.holdout:
                departures.append("held-out images in place of the test split")
            measures = {"runs": table.measures, "joint_runs": ()}
            identities = {kind: identify(each, measures[kind]) for kind, each in variants(table, row).items()}
            identities["runs"].rows.append(own.name)
            own_keys = {kind: identity.key for kind, identity in identities.items()}
            entry = Entry(own, row, tasks, departures, len(outline(own.benchmark)), own_keys, identities=identities)
            entry.shared, entry.point = flags.data_parallel, point
            other_data = row.benchmark.datasets != own.benchmark.datasets and "generated" not in row.benchmark.datasets
            entry.mine = not own.published or other_data or bool(pinned and departures)
            kept = command_line._without(flags.words, ["--search", "--set", "--rows", "--seeds"])
            values = variations._words(given | point)
            entry.command = [*kept, "--rows", own.name, *(["--set", *values] if values else [])]
            found.append(entry)
    return found


def data_notes(benchmark: Benchmark, sets: list[Data], tasks: Sequence[Task], seed: int) -> list[str]:
    notes = [note for data in sets for note in data.notes]
    for data in sets if benchmark.classes_per_task else []:
        used = {name for task in tasks if task.train.images is data.train.images for name in task.names}
        if left := [name for name in data.classes if name not in used]:
            notes.append(f"seed {seed} leaves out the classes that do not fill a last task: {', '.join(left)}")
    return notes


def _has_own_code(job: Job) -> bool:
    """From outside the shared modules, or as a method that has been added to them."""
    files = {Path(code.co_filename).stem for code in job.identity.codes}
    return not files <= _SHARED | _PLUMBING or getattr(_unbind(job.row.method)[0], "__name__", "") not in _OUR_METHODS


load_weights = cache(weights.load)  # for users' programs


def jobs(table: Table, planned: list[Entry], flags: argparse.Namespace, hardware: Hardware) -> list[Job]:
    """Read the data and the weights, check every stream, and list each distinct run once, the cheapest first."""
    sets_of = _reader(flags.data_dir, flags.out / "cache" if store._writable(flags.out) else None, hardware.device)
    weight_digests: dict[int, str] = {}  # by the id of the weights, which are loaded once

    @cache
    def stream(benchmark: Benchmark, seed: int) -> tuple[list[Data], list[Task]]:
        sets = sets_of(benchmark)
        tasks = make_tasks(benchmark, sets, seed)
        if "tasks" in {*flags.given, *flags.axes} and (benchmark.tasks or 0) > len(tasks):
            remedy = "--tasks or --classes-per-task" if benchmark.classes_per_task else "--tasks"
            raise InputError(
                f"The stream has {len(tasks)} tasks, and {benchmark.tasks} were asked for. Lower {remedy}."
            )
        return sets, tasks

    found: dict[str, Job] = {}
    for entry in planned:
        weights_digest = ""
        if entry.row.weights:
            if id(loaded := _weights_of(entry.row)) not in weight_digests:
                weight_digests[id(loaded)] = weights.digest(loaded)
            weights_digest = weight_digests[id(loaded)]
        for seed in flags.seeds:
            try:
                sets, tasks = stream(entry.row.benchmark, seed)
            except sources.NoImageNet as error:
                if "rows" in flags.given or all("imagenet" in other.row.benchmark.datasets for other in planned):
                    raise
                entry.skipped = str(error)
                break
            entry.tasks, entry.test_sizes[seed] = tasks, [len(task.test) for task in tasks]
            entry.remarks = [remark for data in sets for remark in data.remarks]
            checks._check_tasks(entry.row, tasks, head_sizes(tasks))
            checks._check_pairing(entry.row, entry._network.kind)
            if flags.preset == "smoke" and (entry.size.trained > SMOKE_PARAMETERS or entry.size.flops > SMOKE_FLOPS):
                entry.skipped = "Too large for --preset smoke: checked on the meta device only."
                break
            entry.digest = keys._short([[data.digest for data in sets], weights_digest])[:8]
            notes = data_notes(entry.row.benchmark, sets, tasks, seed)
            processes = hardware.processes if entry._network.batch_norm else None
            for kind, row in variants(table, entry.row).items():
                name = store.run_id(entry.keys[kind], seed, hardware.precision, entry.digest)
                costs = _stage_costs(row, entry.size, tasks)
                job = Job(name, row, seed, sets, entry.size, sum(costs), notes, entry.identities[kind], processes)
                job.stage_costs = costs
                job.measures = table.measures if kind == "runs" else ()
                wanted = {
                    "models": flags.save_models,
                    "trees": flags.save_trees and issubclass(entry._network.kind, Tree),
                }
                job.keeps = [folder for folder in wanted if wanted[folder]]
                found.setdefault(name, job)
    cheapest_first, kinds = sorted(found.values(), key=lambda job: job.cost), set()
    for job in cheapest_first if flags.preset == "smoke" else []:
        if not _has_own_code(job):
            job.checkpoints = bool(flags.given & {"epochs", "train_per_class"})  # otherwise it is over in a moment
            continue
        code = [_unbind(job.row.model)[0], job.row.method, job.row.benchmark.stream, job.row.benchmark.augment]
        job.rehearsed = (kind := fingerprint(code)) not in kinds  # one size of a model stands for the others
        kinds.add(kind)
    return cheapest_first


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
        latest = found and found[-1][2]
        found.sort(key=lambda item: -len(item[1].get("identity", {}).get("measures", {})))  # the plainest wins
        for kind in entry.identities:
            newest = {r["seed"]: r for k, r, experiment in found if k == kind and experiment == latest}
            entry.records[kind] = [record for _, record in sorted(newest.items())]
