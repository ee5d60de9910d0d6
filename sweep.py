"""Run a table: plan its runs, let each process take whole runs until none is left, and report."""

import argparse
import gc
import io
import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from accelerate import Accelerator

from common import Method, Summary, Table, average_accuracy
from continual_tables import checks
from continual_tables.device import launcher
from continual_tables.device.hardware import Hardware
from continual_tables.messages import InputError, as_text, out_of_memory, printable, say_once
from continual_tables.storage import identity, reads, snapshots, store
from continual_tables.tables import history, locks, plan, preview, progress, report, summary, tracking, workers
from continual_tables.tables.flags import parse
from continual_tables.tables.plan import Entry, Job

__all__ = ["main", "run"]

reads.watch()  # From here on, since a script may read and cache a file before it declares its rows.


def _notes(planned: list[Entry], to_do: list[Job], flags: argparse.Namespace) -> list[str]:
    """On the data, and on why a row that seems to have runs is trained."""
    rows_of = defaultdict(list)
    for entry in planned:
        lines = [] if entry.every_record else list(entry.earlier)
        if (unvouched := " and ".join(entry.identities["runs"].unvouched)) and flags.adopt is None:
            lines.append(f"We cannot see what {unvouched} reads, so each launch trains it again, unless given --adopt.")
        for line in lines:
            rows_of[line].append(f'"{entry.row.name}"')
    notes = [remark for entry in planned for remark in entry.remarks]
    notes += [f"{', '.join(names)}: {line}" for line, names in rows_of.items()]
    for folder, count in Counter(folder for job in to_do for folder in locks.lacking(flags.out, job)).items():
        notes.append(f"stored runs that have no file in {flags.out / folder} are trained again for it: {count}.")
    return list(dict.fromkeys(notes))


def _plan(table: Table, flags: argparse.Namespace, hardware: Hardware, first: bool) -> tuple[list[Entry], list[Job]]:
    planned, jobs = plan.entries(table, flags), []
    if flags.report_only:
        # Two folders or weight files may have one name. Only their content tells them apart.
        with suppress(InputError):
            plan.jobs(table, [entry for entry in planned if entry.has_own_files], flags, hardware)
    else:
        store.make_folders(flags.out)
        store.check_locks(flags.out)
        if flags.rerun:
            for cached in (flags.out / "cache").glob("*.npz"):
                cached.unlink(missing_ok=True)
        workers.commit()  # Now, and not after hours in which the checkout may have moved on.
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
    rerun_mark, published_at = out / "work" / f"{identity.fingerprint({job.id for job in jobs})}.rerun", 0.0

    def publish(final: bool = False) -> tuple[list[str], Summary]:
        paths = [locks.record_path(out, job) for job in jobs]
        if flags.report_only:
            seeds = flags.seeds if "seeds" in flags.given else ["*"]
            patterns = [store.run_id("*", seed, hardware.precision, "*.json") for seed in seeds]
            paths = [path for pattern in patterns for path in (out / "records").glob(pattern)]
        history.collect(planned, paths)
        return report.write(table, planned, flags, final)

    def finished(job: Job) -> str:
        nonlocal published_at
        if time.monotonic() - published_at > 0.02 * len(jobs):  # A search has thousands of records to read.
            publish()
            published_at = time.monotonic()
        record = store.read_record(locks.record_path(out, job)) or {}
        done = record.get("status") == "done"
        outcome = f"average accuracy {average_accuracy(record['accuracy']):.1f}" if done else record.get("cause")
        return printable(f"{job.label}: {outcome}")

    to_do, notes = [], []
    if first:
        for entry in planned:
            warnings += checks.never_called(entry.own, entry.identities["runs"].words, Method)
        for warning in warnings:
            say_once(warning)
    if first and not flags.report_only:
        locks.review(jobs, out, rerun_mark, flags.rerun, flags.adopt is not None)
        publish()  # This builds every network once, which the thread beside training must not do.
        to_do = [job for job in jobs if locks.pending(out, job)]
        notes = _notes(planned, to_do, flags)
        runs = f"Plan: {len(jobs)} runs, {len(jobs) - len(to_do)} stored, {len(to_do)} to train."
        device = f"Device: {hardware.device.type}, {launcher.name_of(hardware.device)}, {hardware.precision};"
        spread = f"processes × threads: {accelerator.num_processes} × {torch.get_num_threads()}."
        print(table.title, f"{runs} {device} {spread}", *(printable(f"Note: {note}") for note in notes), sep="\n")
        preview.show([(data, job.row.benchmark) for job in jobs for data in job.sets], out / f"{table.name}-data.png")
    accelerator.wait_for_everyone()
    history.read_adoptions(planned, out)  # The first process may have added to them meanwhile.
    with progress.showing(to_do, out, finished) if to_do else nullcontext():
        workers.work(jobs, flags, hardware, accelerator.num_processes)
    if hardware.processes > 1:
        time.sleep(0.5)  # PyTorch 2.6 can deadlock if gloo is still freeing its last tensor when the group ends.
    accelerator.end_training()
    if not first:
        return 0, {}
    unfinished = any(locks.pending(out, job) for job in jobs)
    if jobs and not unfinished:
        rerun_mark.unlink(missing_ok=True)
    lines, shown = publish(final=True)
    print(*(line for line in lines if line not in notes), sep="\n")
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
    with snapshots.same_draws(Accelerator().device):
        return _launch(table, words)[1]


def main(table: Table) -> None:
    """Run a table as its script's command line asks, and exit."""
    first = os.environ.get("RANK", "0") == "0"
    gc.freeze()  # Otherwise each collection, and the exit, would go through all that importing PyTorch has made.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        sys.exit(_launch(table, None)[0])
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        sys.exit("Error: there is no memory left for the data. Free some, and run the same command.")
    except (InputError, OSError) as error:
        time.sleep(0 if first else 5)  # The first process usually meets the same error, and one message is enough.
        remedy = "" if isinstance(error, InputError) else ". Put that right and run the same command to go on."
        print(printable(f"Error: {error}{remedy}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        if first:
            print("\nStopped. Each run has its last checkpoint: run the same command to go on.", file=sys.stderr)
        sys.exit(130)
