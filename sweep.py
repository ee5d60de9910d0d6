"""Run a table: plan its runs, let each process take whole runs until none is left, and report."""

import argparse
import gc
import io
import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from filelock import FileLock

from common import Method, Summary, Table, average_accuracy
from continual_tables import checks
from continual_tables.device import launcher
from continual_tables.device.hardware import Hardware
from continual_tables.messages import InputError, as_text, out_of_memory, printable, say_once
from continual_tables.storage import reads, store
from continual_tables.storage.identity import fingerprint
from continual_tables.storage.snapshots import same_draws
from continual_tables.tables import history, locks, plan, preview, progress, report, summary, tracking, workers
from continual_tables.tables.flags import parse
from continual_tables.tables.plan import Entry, Job
from continual_tables.tables.variations import has_own_files

__all__ = ["main", "run"]

reads.watch()  # From here on, since a script may read and cache a file before it declares its rows.


def _announce(table: Table, planned: list[Entry], jobs: list[Job], flags: argparse.Namespace, device: str) -> list[str]:
    """Returns its notes, which the report then leaves out."""
    to_do = [job for job in jobs if locks.pending(flags.out, job)]
    what = f"Search of {len(planned)} settings" if flags.search else "Plan"
    print(f"{table.title}\n{what}: {len(jobs)} runs, {len(jobs) - len(to_do)} stored, {len(to_do)} to train. {device}")
    notes = [remark for entry in planned for remark in entry.remarks]
    rows_of: dict[str, list[str]] = {}
    for entry in (entry for entry in planned if not entry.every_record):
        for line in entry.earlier:
            rows_of.setdefault(line, []).append(f'"{entry.row.name}"')
    for entry in planned:
        if unvouched := " and ".join(entry.identities["runs"].unvouched):
            what = (
                "as --adopt asks, its stored runs are shown"
                if flags.adopt is not None
                else "each launch trains it again; --adopt keeps its stored runs"
            )
            rows_of.setdefault(f"Its code uses {unvouched}, whose inputs we cannot see: {what}.", []).append(
                f'"{entry.row.name}"'
            )
    notes += [f"{', '.join(names)}: {line}" for line, names in rows_of.items()]
    for folder, count in Counter(folder for job in to_do for folder in locks.lacking(flags.out, job)).items():
        notes.append(f"stored runs that have no file in {flags.out / folder} are trained again for it: {count}.")
    for note in dict.fromkeys(notes):
        print(printable(f"Note: {note}"))
    preview.show([(data, job.row.benchmark) for job in jobs for data in job.sets], flags.out / f"{table.name}-data.png")
    sys.stdout.flush()
    return notes


@contextmanager
def _together(accelerator: Accelerator, out: Path) -> Iterator[None]:
    """The processes start the block together, and the first outlasts the others. A last barrier would time out."""
    [launch] = broadcast_object_list([uuid.uuid4().hex])
    paths = [out / "work" / f"{launch}-{rank}.lock" for rank in range(accelerator.num_processes)]
    with FileLock(paths[accelerator.process_index]):
        accelerator.wait_for_everyone()
        yield
    if accelerator.is_main_process:
        for path in paths:
            with FileLock(path):
                pass
            path.unlink(missing_ok=True)


def _plan(table: Table, flags: argparse.Namespace, hardware: Hardware, first: bool) -> tuple[list[Entry], list[Job]]:
    planned = plan.entries(table, flags)
    if not (flags.report_only and (flags.out / "records").is_dir()):
        store.make_folders(flags.out)
        store.check_locks(flags.out)
    if flags.rerun:
        for cached in (flags.out / "cache").glob("*.npz"):
            cached.unlink(missing_ok=True)
    workers.commit()  # Now, and not after hours in which the checkout may have moved on.
    jobs = []
    if flags.report_only:
        with suppress(
            InputError
        ):  # Two folders or weight files may have one name. Only their content tells them apart.
            plan.jobs(table, [entry for entry in planned if has_own_files(entry.row)], flags, hardware)
    else:
        jobs = plan.jobs(table, planned, flags, hardware)
    history.read_adoptions(planned, flags.out)
    if first and not flags.search:
        history.look_back(planned, flags.out, hardware.precision, flags.adopt)
    return planned, jobs


def _launch(table: Table, argv: Sequence[str] | None) -> tuple[int, Summary]:
    """The exit status, which is 1 if a run has failed, and in the first process the summary."""
    warnings = checks.check_table(table, summary.LABELS, summary.RESERVED)
    flags = parse(table, argv)
    reads.begin_launch()
    say_once.cache_clear()
    launcher.check_launcher()
    tracking.check(flags.log_with)
    accelerator, out = Accelerator(), flags.out
    first = accelerator.is_main_process
    if flags.list:
        accelerator.print(report.listing(history.groups_in(out)))
        return 0, {}
    hardware = launcher.choose_hardware(accelerator, flags.threads, flags.data_parallel, not flags.no_graphs)
    planned, jobs = _plan(table, flags, hardware, first)
    for entry in planned:
        warnings += checks.never_called(entry.own, entry.identities["runs"].words, Method)
    if first:
        for warning in warnings:
            say_once(warning)
    rerun_mark, pending = out / "work" / f"{fingerprint({job.id for job in jobs})}.rerun", partial(locks.pending, out)
    published_at, said = 0.0, []

    def publish(with_figures: bool) -> tuple[list[str], Summary]:
        paths = [locks.record_path(out, job) for job in jobs]
        if flags.report_only:
            seeds = flags.seeds if "seeds" in flags.given else ["*"]
            paths = [
                p
                for seed in seeds
                for p in (out / "records").glob(store.run_id("*", seed, hardware.precision, "*.json"))
            ]
        plan.collect(planned, paths)
        return report.write(table, planned, flags, with_figures)

    def finished(job: Job) -> str:
        nonlocal published_at
        if time.monotonic() - published_at > 0.02 * len(jobs):  # A search has thousands of records to read.
            publish(with_figures=False)
            published_at = time.monotonic()
        record = store.read_record(locks.record_path(out, job)) or {}
        done = record.get("status") == "done"
        outcome = f"average accuracy {average_accuracy(record['accuracy']):.1f}" if done else record.get("cause")
        return printable(f"{job.label}: {outcome}")

    if first and not flags.report_only:
        locks.review(jobs, out, rerun_mark, flags.rerun, flags.adopt is not None)
        publish(with_figures=False)  # This builds every network once, which the thread beside training must not do.
        device = f"Device: {hardware.device.type}, {launcher.name_of(hardware.device)}, {hardware.precision}"
        spread = f"processes × threads: {accelerator.num_processes} × {torch.get_num_threads()}"
        said = _announce(table, planned, jobs, flags, f"{device}; {spread}.")
    to_do = list(filter(pending, jobs))
    with _together(accelerator, out) if jobs and accelerator.num_processes > 1 else nullcontext():
        history.read_adoptions(planned, out)  # The first process may have added to them meanwhile.
        with progress.showing(to_do, out / "work", pending, finished) if first and to_do else nullcontext():
            workers.work(jobs, flags, hardware, accelerator.num_processes)
    if hardware.processes > 1:
        time.sleep(0.5)  # PyTorch 2.6 can deadlock if gloo is still freeing its last tensor when the group ends.
    accelerator.end_training()
    if not first:
        return 0, {}
    unfinished = any(map(pending, jobs))
    if jobs and not unfinished:
        rerun_mark.unlink(missing_ok=True)
    lines, shown = publish(with_figures=True)
    print(*(line for line in lines if line not in said), sep="\n")
    failed = any(row["failed"] for row in shown["rows"]) and not flags.report_only
    return int(unfinished or failed), shown


def run(table: Table, **flags: Any) -> Summary:
    """Run a table from Python, and return what OUT/<name>.json holds. `rows=["a"]` is `--rows a`, and so on.

    `set` takes a dictionary, in which a list gives several values: `set={"width": [1, 2], "norm": "batch"}`.
    """
    words = []
    for name, value in flags.items():
        if isinstance(value, dict):
            lists = {key: each if isinstance(each, list | range) else [each] for key, each in value.items()}
            value = [f"{key}={','.join(map(as_text, each))}" for key, each in lists.items()]
        if value is not None and value is not False:
            values = value if isinstance(value, list | tuple | range) else [value]
            words += [f"--{name.replace('_', '-')}", *(str(each) for each in values if each is not True)]
    with same_draws(Accelerator().device):
        return _launch(table, words)[1]


class _Unbreakable:
    """Standard output whose reader may go, as `head` does. Training then goes on unseen."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)


def main(table: Table) -> None:
    """Run a table as its script's command line asks, and exit."""
    first = os.environ.get("RANK", "0") == "0"
    gc.freeze()  # Otherwise each collection, and the exit, would go through all that importing PyTorch has made.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with redirect_stdout(_Unbreakable(sys.stdout)):  # type: ignore[type-var]
            sys.exit(_launch(table, None)[0])
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        print("Error: there is no memory left for the data. Free some, and run the same command.", file=sys.stderr)
        sys.exit(1)
    except (InputError, OSError) as error:
        time.sleep(0 if first else 5)  # The first process usually meets the same error, and one message is enough.
        remedy = "" if isinstance(error, InputError) else ". Put that right and run the same command to go on."
        print(printable(f"Error: {error}{remedy}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        if first:
            print("\nStopped. Each run has its last checkpoint: run the same command to go on.", file=sys.stderr)
        sys.exit(130)
