"""Run a table: each process claims whole runs until none is left, and the first one reports."""

import argparse
import itertools
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from filelock import FileLock, Timeout

import flags as command_line
import history
import meter
import plan
import reads
import report
import store
import trees
from common import Table, average_accuracy, make_run, train
from errors import Diverged, InputError
from hardware import Hardware, choose_hardware
from identity import fingerprint
from models import Tree
from plan import Entry, Job

ALL_HELD, NONE_LEFT = -1, -2  # numbers, since they are sent to the other processes in place of a run's


reads._watch()  # from here on, since a script may read and cache a file before it declares its rows


def _locate(job: Job, folder: Path, suffix: str, read: Callable[[Path], store.Record | None]) -> list[Path]:
    """Where a run's record or checkpoint is written, and then where it lies under older keys.

    Runs that share a name and differ in what they read, or in their processes, are numbered ~2, ~3 and so on.
    """
    places: list[Path] = []
    for name in job._names():
        for number in itertools.count(1):
            path = folder / (f"{name}~{number}{suffix}" if number > 1 else f"{name}{suffix}")
            if (about := read(path)) is None or job._fits(about, store.key_in(path)):
                break
        if about is not None or not places:
            places.append(path)
    return places


def _records(out: Path, job: Job) -> list[Path]:
    return _locate(job, out / "records", ".json", store.read_record)


def _checkpoints(out: Path, job: Job) -> list[Path]:
    return _locate(job, out / "work", ".checkpoint", store._read_about)


def record_path(out: Path, job: Job) -> Path:
    places = _records(out, job)
    return next(filter(Path.exists, places), places[0])


def work_path(out: Path, job: Job, kind: str) -> Path:
    """A run's "checkpoint", its "progress", or its "again" mark, which says that its record is to be replaced."""
    return out / "work" / f"{job.id}.{kind}"


def pending(out: Path, job: Job) -> bool:
    return work_path(out, job, "again").exists() or not record_path(out, job).exists()


def clear_work(out: Path, job: Job) -> None:
    for folder in _checkpoints(out, job):
        store.drop_checkpoint(folder)
    work_path(out, job, "progress").unlink(missing_ok=True)


def review(out: Path, job: Job, rerun: bool) -> None:
    """Decide, once for the launch, whether a stored run is trained again. A divergence would only repeat itself."""
    with suppress(Timeout), store.claim(out, job.id):
        record = store.read_record(record_path(out, job))
        if record and (rerun or record["status"] == "failed"):
            work_path(out, job, "again").touch()
        if rerun or not pending(out, job):
            clear_work(out, job)


@cache
def commit() -> str | None:
    here = Path(__file__).parent
    if not (here / ".git").exists():
        return None
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=10"]
        return subprocess.run(command, cwd=here, capture_output=True, text=True, check=True).stdout.strip()
    return None


def _about(job: Job, hardware: Hardware) -> store.Record:
    """What a record or a checkpoint says of its run, so that it can be listed and compared without its script."""
    return {
        "row": job.row.name,
        "seed": job.seed,
        "settings": command_line.settings(job.row),
        "identity": job.identity.about | {"reads": job.earlier_reads | reads._of(job.identity.codes, job.row.name)},
        "data_notes": job.notes,
        "params": job.size.params,
        "precision": hardware.precision,
        "compiler": hardware.compiler,
        "hardware": hardware.name(),
        "threads": torch.get_num_threads(),
        "processes": hardware.processes,
        "torch": str(torch.__version__),
        "commit": commit(),
        "finished": datetime.now(UTC).isoformat(timespec="milliseconds"),
    }


def _resume(job: Job, out: Path, hardware: Hardware) -> dict[str, Any] | None:
    for folder in _checkpoints(out, job):
        about = store._read_about(folder) or {}
        if saved := store.load_checkpoint(folder, hardware.device):
            # What the run read before it stopped may not be read again.
            earlier = {name: reads._now(name) for name in about.get("identity", {}).get("reads", {})}
            remarks = [*saved.get("remarks", []), job.identity.adoption(about, folder.name)]
            return saved | {"reads": earlier, "remarks": list(filter(None, remarks))}
    return None


def train_job(job: Job, flags: argparse.Namespace, hardware: Hardware) -> dict[str, Any]:
    """Train one run from its last checkpoint, and return its part of the record."""
    row, folder, first = job.row, _checkpoints(flags.out, job)[0], hardware.rank == 0
    model = partial(row.model, pretrained=plan.load_weights(row.weights)) if row.weights else row.model
    if hardware.compiler:
        torch.compiler.reset()  # or earlier runs would use up the number of recompilations allowed
    run = make_run(model, row.benchmark, row.training, job.sets, job.seed, hardware)
    saved = _resume(job, flags.out, hardware)
    job.earlier_reads, remarks = (saved["reads"], saved["remarks"]) if saved else ({}, [])
    start = time.monotonic() - (saved["seconds"] if saved else 0)
    if saved and first:
        print(
            f"{job.label}: going on at task {len(saved['log']['accuracy']) + 1}, epoch {saved['epoch'] + 1}", flush=True
        )

    def save(state: dict[str, Any]) -> None:
        if first:
            more = {"seconds": time.monotonic() - start, "remarks": remarks}
            store.save_checkpoint(folder, state | more, _about(job, hardware))

    tell = meter.reporter(work_path(flags.out, job, "progress")) if first else lambda fraction: None
    log = train(row.method(run), saved, save, tell)
    if flags.save_trees and first and isinstance(run.net, Tree):
        trees.save(run.net, flags.out / "trees" / f"{_records(flags.out, job)[0].stem}.safetensors")
    names = [list(task.names) for task in run.tasks]
    counts = {"tasks": len(names), "test_images": sum(len(task.test) for task in run.tasks)}
    return (
        {"status": "done", "seconds": round(time.monotonic() - start, 1)}
        | counts
        | {"classes": names, "remarks": remarks}
        | log
    )


def attempt(job: Job, flags: argparse.Namespace, hardware: Hardware) -> dict[str, Any]:
    """One run's failure does not stop the others. Bad input and a failing disk do."""
    try:
        return train_job(job, flags, hardware)
    except Diverged as error:
        return {"status": "diverged", "cause": str(error)}
    except (InputError, OSError):
        raise
    except Exception as error:
        if hardware.processes > 1:  # the others wait in a collective, and only the launcher can release them
            raise
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
            return {"status": "failed", "cause": "out of memory; try a lower --batch-size, or --data-parallel"}
        traceback.print_exc()
        return {"status": "failed", "cause": traceback.format_exception_only(error)[0].splitlines()[0]}


def finish(job: Job, out: Path, hardware: Hardware, result: dict[str, Any]) -> None:
    path = _records(out, job)[0]
    if (old := store.read_record(path)) and old["status"] == "done":
        store.write(path.with_suffix(".replaced"), path.read_bytes())
    store.write_record(path, _about(job, hardware) | result)
    work_path(out, job, "again").unlink(missing_ok=True)
    if result["status"] != "failed":
        clear_work(out, job)


def claim_next(jobs: list[Job], out: Path, held: ExitStack) -> int:
    """The place in `jobs` of a run that this process now holds, or the reason why there is none."""
    waiting = [place for place, job in enumerate(jobs) if pending(out, job)]
    for place in waiting:
        with suppress(Timeout), ExitStack() as trying:
            trying.enter_context(store.claim(out, jobs[place].id))
            if pending(out, jobs[place]):
                held.push(trying.pop_all())
                return place
    return ALL_HELD if waiting else NONE_LEFT


def work(jobs: list[Job], flags: argparse.Namespace, hardware: Hardware) -> None:
    """An idle process stays until all is done: it takes over from one that dies, and no launcher is left waiting."""
    while True:
        with ExitStack() as held:
            choice = claim_next(jobs, flags.out, held) if hardware.rank == 0 else 0
            place = int(hardware.agree(torch.tensor(choice, device=hardware.device)))
            if place == NONE_LEFT:
                return
            if place == ALL_HELD:
                time.sleep(0.5)
                continue
            result = attempt(jobs[place], flags, hardware)
            if hardware.rank == 0:
                finish(jobs[place], flags.out, hardware, result)


def stored_paths(out: Path, flags: argparse.Namespace, precision: str) -> list[Path]:
    seeds = flags.seeds if "seeds" in flags.given else ["*"]
    return [path for seed in seeds for path in (out / "records").glob(store.run_id("*", seed, precision, "*.json"))]


def announce(table: Table, planned: list[Entry], jobs: list[Job], left: int, search: bool, device: str) -> None:
    what = f"Search of {len(planned)} settings" if search else "Plan"
    print(f"{table.title}\n{what}: {len(jobs)} runs, {len(jobs) - left} stored, {left} to train. Device: {device}.")
    lines = [*(entry.skipped for entry in planned if entry.skipped), *(note for job in jobs for note in job.notes)]
    rows_of: dict[str, list[str]] = {}
    for entry in planned:
        for line in [] if entry.every_record else entry.earlier:
            rows_of.setdefault(line, []).append(f'"{entry.row.name}"')
    for line in dict.fromkeys([*lines, *(f"{', '.join(names)}: {line}" for line, names in rows_of.items())]):
        print(report.printable(f"Note: {line}"))
    sys.stdout.flush()


def _review_all(jobs: list[Job], out: Path, mark: Path, rerun: bool) -> None:
    """`mark` exists while a --rerun of these very runs is under way, so that repeating its command goes on with it."""
    with FileLock(mark.with_suffix(".lock")):
        afresh = rerun and not (mark.exists() and any(pending(out, job) for job in jobs))
        for job in jobs:
            review(out, job, afresh)
        if afresh:
            mark.touch()


def _read_own_files(table: Table, planned: list[Entry], flags: argparse.Namespace, hardware: Hardware) -> None:
    """For a report alone. Two folders or weight files may have one name, and only their content tells them apart."""
    own = [entry for entry in planned if command_line._has_own_files(entry.row)]
    with suppress(InputError):
        plan.jobs(table, own, flags, hardware)


def run_table(table: Table, argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if a run has failed."""
    flags = command_line.parse(table, argv)
    reads._begin_launch()
    accelerator, out = Accelerator(), flags.out
    first = accelerator.is_main_process
    if flags.list:
        if first:
            print(report._listing(history._groups(out)))
        return 0
    hardware = choose_hardware(accelerator, flags.threads, flags.data_parallel)
    planned = plan.entries(table, flags)
    if flags.report_only and (out / "records").is_dir():
        _read_own_files(table, planned, flags, hardware)
    else:
        store.make_folders(out)
    commit()  # now, and not after hours in which the checkout may have moved on
    jobs = [] if flags.report_only else plan.jobs(table, planned, flags, hardware)
    mark = out / "work" / f"{fingerprint({job.id for job in jobs})}.rerun"
    purpose = "smoke" if flags.preset == "smoke" else "report" if flags.report_only else "training"

    def publish(figures: bool) -> tuple[str, bool]:
        paths = [record_path(out, job) for job in jobs]
        plan.collect(planned, stored_paths(out, flags, hardware.precision) if flags.report_only else paths)
        return report.write(table, planned, out, flags.search, figures, purpose)

    published_at = 0.0

    def finished(job: Job) -> str:
        nonlocal published_at
        if time.monotonic() - published_at > 0.02 * len(jobs):  # a search has thousands of records to read
            publish(figures=False)
            published_at = time.monotonic()
        record = store.read_record(record_path(out, job)) or {}
        done = record.get("status") == "done"
        outcome = f"average accuracy {average_accuracy(record['accuracy']):.1f}" if done else record.get("cause")
        return report.printable(f"{job.label}: {outcome}")

    history._take_up(planned, out)
    if first and not flags.search:
        history._look_back(planned, out, hardware.precision, flags.adopt)
    if first and jobs:
        _review_all(jobs, out, mark, flags.rerun)
    to_do = [job for job in jobs if pending(out, job)]
    if first and not flags.report_only:
        publish(figures=False)  # builds every network once, which must not happen in the thread beside training
        device = f"{hardware.device.type}, {hardware.name()}, {hardware.precision}"
        spread = f"processes × threads: {accelerator.num_processes} × {torch.get_num_threads()}"
        announce(table, planned, jobs, len(to_do), flags.search, f"{device}; {spread}")
    accelerator.wait_for_everyone()
    history._take_up(planned, out)  # what the first process has adopted meanwhile
    with meter.showing(to_do, out / "work", partial(pending, out), finished) if first and to_do else nullcontext():
        work(jobs, flags, hardware)
    accelerator.end_training()
    if not first:
        return 0
    if jobs:
        mark.unlink(missing_ok=True)
    text, failed = publish(figures=True)
    print(text)
    return int(failed and not flags.report_only)


def main(table: Table) -> None:
    first = os.environ.get("RANK", "0") == "0"
    try:
        sys.exit(run_table(table))
    except (InputError, OSError) as error:
        time.sleep(0 if first else 5)  # the first process usually meets the same error, and one message is enough
        remedy = "" if isinstance(error, InputError) else ". Put that right and run the same command to go on."
        print(report.printable(f"Error: {error}{remedy}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        if first:
            print("\nStopped. Finished tasks are saved: run the same command to go on.", file=sys.stderr)
        sys.exit(130)
