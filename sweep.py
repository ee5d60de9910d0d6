"""Run a table: each process claims whole runs until none is left, and the first one reports."""

import argparse
import gc
import io
import os
import subprocess
import sys
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from filelock import FileLock, Timeout

import checks
import figures
import flags as command_line
import history
import meter
import networks
import plan
import preview
import reads
import rehearsal
import report
import store
import tracking
import trees
from claims import (
    ALL_HELD,
    NONE_LEFT,
    _checkpoints,
    _kept_path,
    _lacking,
    _records,
    _review_all,
    claim_next,
    clear_work,
    pending,
    record_path,
    work_path,
)
from claims import review as review
from common import Method, Run, Table, _model_of, average_accuracy, head_sizes, make_run, make_tasks, train
from errors import Diverged, InputError, _say_once
from hardware import Hardware, _check_launcher, _tf32, choose_hardware, cores_for_this_process
from identity import fingerprint
from models import Tree
from plan import Entry, Job
from snapshots import _as_json, _Unholdable

_NO_MEMORY = "out of memory; try a lower --batch-size, or --data-parallel"
_FIELDS = (
    *("format", "id", "row", "seed", "settings", "identity", "data_notes", "params", "status", "cause", "remarks"),
    *("precision", "tf32", "compiler", "compile_options", "hardware", "threads", "processes", "torch", "commit"),
    *("seconds", "finished", "batch_norm", "tree", "log", "columns", "key", "digest"),
)
_HOOKS = [name for name, hook in vars(Method).items() if callable(hook) and not name.startswith("_")]
_STARVED_AFTER = 3  # rows that run out of memory before any run has fitted


reads._watch()  # from here on, since a script may read and cache a file before it declares its rows


@cache
def commit() -> str | None:
    here = Path(__file__).parent
    if not (here / ".git").exists():
        return None
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=10"]
        return subprocess.run(command, cwd=here, capture_output=True, text=True, check=True).stdout.strip()
    return None


def _how(hardware: Hardware) -> dict[str, Any]:
    """What a run's last bits depend on, besides its key."""
    return {
        "precision": hardware.precision,
        "tf32": _tf32(hardware.device),
        "compiler": hardware.compiler,
        "compile_options": dict(hardware._compile_options),
        "hardware": hardware.name(),
        "threads": torch.get_num_threads(),
        "processes": hardware.processes,
        "torch": str(torch.__version__),
    }


def _about(job: Job, hardware: Hardware) -> store.Record:
    """What a record or a checkpoint says of its run, so that it can be listed and compared without its script."""
    return {
        "row": job.row.name,
        "seed": job.seed,
        "settings": command_line.settings(job.row),
        "identity": job.identity.about | {"reads": job.earlier_reads | reads._of(job.identity.codes, job.row.name)},
        "data_notes": job.notes,
        "params": job.size.params,
        **_how(hardware),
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
            return saved | {"reads": earlier, "remarks": list(filter(None, remarks)), "about": about}
    return None


def train_job(job: Job, flags: argparse.Namespace, hardware: Hardware) -> dict[str, Any]:
    """Train one run from its last checkpoint, and return its part of the record."""
    row, folder, first = job.row, _checkpoints(flags.out, job)[0], hardware.rank == 0
    if job.rehearsed and (fault := rehearsal._rehearse(job, hardware)):
        return {"status": "failed", "cause": fault}
    if hardware.compiler:
        torch.compiler.reset()  # or earlier runs would use up the number of recompilations allowed
    run = make_run(_model_of(row), row.benchmark, row.training, job.sets, job.seed, hardware)
    saved = _resume(job, flags.out, hardware)
    job.earlier_reads, remarks = (saved["reads"], saved["remarks"]) if saved else ({}, [])
    start = time.monotonic() - (saved["seconds"] if saved else 0)
    if saved and not flags.threads and 0 < (threads := saved["about"].get("threads") or 0) <= cores_for_this_process():
        torch.set_num_threads(threads)  # the default depends on the machine's load, and the bits on it
    if saved and first:
        place = f"task {len(saved['log']['accuracy']) + 1}, epoch {saved['epoch'] + 1}"
        print(report.printable(f"{job.label}: going on at {place}"), flush=True)
        before, now = saved["about"], _how(hardware)
        if changes := [f"{key} from {before[key]} to {new}" for key, new in now.items() if before.get(key, new) != new]:
            remarks.append(f"Seed {job.seed} went on at {place}, with a change of {', and of '.join(changes)}.")

    def save(state: dict[str, Any]) -> None:
        if outside := job.identity.changed_state():
            raise _Unholdable(f"it changes {outside}, which is outside the method and lasts into the next seed's run")
        if first:
            more = {"seconds": time.monotonic() - start, "remarks": remarks}
            store.save_checkpoint(folder, state | more, _about(job, hardware))

    tell = meter.reporter(work_path(flags.out, job, "progress"), job.stage_costs) if first else lambda fraction: None
    name = f"{figures.slug(row.name)}-seed{job.seed}-{fingerprint(job.id)[:6]}"
    with tracking._sending(flags.log_with if first else [], name, flags.out / "logs", run) as send:

        def progress(fraction: float) -> None:
            tell(fraction)
            send()

        try:
            train(row.method(run), saved, save if job.checkpoints else None, progress, job.measures)
        except Diverged as error:  # its checkpoint will go, so the record takes what it had reached
            seconds = round(time.monotonic() - start, 1)
            vars(error)["reached"] = {"seconds": seconds, "accuracy_so_far": run._results["accuracy"]}
            raise
        except _Unholdable as error:
            if hardware.processes > 1 or not saved:
                raise
            _say_once(f"{job.label} starts over, since its checkpoint is of no use: {error}.")
            clear_work(flags.out, job)
            return train_job(job, flags, hardware)
    if outside := job.identity.changed_state():
        remarks.append(f"Training changes {outside}, so a run may depend on those before it in the same process.")
    if first:
        _keep(job, flags.out, run)
    return {"status": "done", "seconds": round(time.monotonic() - start, 1), "remarks": remarks} | _outcome(job, run)


def _keep(job: Job, out: Path, run: Run) -> None:
    """Write the network wherever it is wanted, and wherever that of a record that is being replaced lies."""
    for folder in ("models", "trees"):
        path = _kept_path(out, folder, _records(out, job)[0])
        if path.exists():
            path.replace(path.with_suffix(".replaced"))
        elif folder not in job.keeps:
            continue
        if folder == "trees":
            trees.save(run.net, path)
        else:
            networks._save(path, job.row, run, head_sizes(make_tasks(run.benchmark, job.sets, job.seed)))


def _outcome(job: Job, run: Run) -> dict[str, Any]:
    """The results, and the method's log. An entry that has the name of a record's own field goes under "log"."""
    sizes, curves = [len(task.test) for task in run.tasks], ["epoch_loss", *(m.name for m in job.measures)]
    own = {"tasks": len(sizes), "test_images": sum(sizes), "test_sizes": sizes}
    own |= {"classes": [task.names for task in run.tasks]} | run._results
    own["curves"] = _as_json({name: points for name, points in run._curves.items() if name in curves})
    log = (
        {name: v for name, v in _as_json(run.log).items() if v != own.get(name, ())}
        if isinstance(run.log, dict)
        else {}
    )
    taken = {*own, *_FIELDS} - ({"tree"} if isinstance(run.net, Tree) else set())
    aside = {name: log.pop(name) for name in list(log) if name in taken}
    return own | log | ({"log": aside} if aside else {})


def attempt(job: Job, flags: argparse.Namespace, hardware: Hardware) -> dict[str, Any]:
    """One run's failure does not stop the others. Bad input and a failing disk do."""
    try:
        return train_job(job, flags, hardware)
    except Diverged as error:
        return {"status": "diverged", "cause": str(error)} | getattr(error, "reached", {})
    except (InputError, OSError):
        raise
    except Exception as error:
        if hardware.processes > 1:  # the others wait in a collective, and only the launcher can release them
            raise
        if _out_of_memory(error):
            return {"status": "failed", "cause": _NO_MEMORY}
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


def _out_of_memory(error: BaseException) -> bool:
    signs = ("allocate memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def work(jobs: list[Job], flags: argparse.Namespace, hardware: Hardware) -> None:
    """An idle process stays until all is done: it takes over from one that dies, and no launcher is left waiting.

    A run that does not fit here may fit elsewhere, so it stays open to other processes.
    """
    too_large: set[str] = set()  # the keys of the runs that ran out of memory
    left, place, any_fitted, threads = list(jobs), 0, False, torch.get_num_threads()
    while any_fitted or len(too_large) < _STARVED_AFTER:
        with ExitStack() as held:
            choice = claim_next(left, flags.out, held, place) if hardware.rank == 0 else 0
            if (choice := int(hardware.agree(torch.tensor(choice, device=hardware.device)))) == NONE_LEFT:
                break
            if choice == ALL_HELD:
                time.sleep(0.5)
                continue
            job, place = left[choice], choice
            torch.set_num_threads(threads)  # a resumed run may have taken its own
            result = attempt(job, flags, hardware)
            if result.get("cause") == _NO_MEMORY:
                too_large.add(job.identity.key)
                left = [other for other in left if other.identity.key not in too_large]
                continue
            any_fitted = True
            if hardware.rank == 0:
                finish(job, flags.out, hardware, result)
    if too_large and not any_fitted:
        print(
            f"Error: {hardware.device} ran out of memory in every run that it tried, so it leaves them all to other "
            "launches. Free its memory, or try a lower --batch-size or --data-parallel.",
            file=sys.stderr,
        )
        return
    for job in (job for job in jobs if job.identity.key in too_large):
        with suppress(Timeout), store.claim(flags.out, job.id):
            if pending(flags.out, job):
                if not record_path(flags.out, job).exists():
                    finish(job, flags.out, hardware, {"status": "failed", "cause": _NO_MEMORY})
                work_path(flags.out, job, "again").touch()


def stored_paths(out: Path, flags: argparse.Namespace, precision: str) -> list[Path]:
    seeds = flags.seeds if "seeds" in flags.given else ["*"]
    return [path for seed in seeds for path in (out / "records").glob(store.run_id("*", seed, precision, "*.json"))]


def announce(table: Table, planned: list[Entry], jobs: list[Job], left: int, search: bool, device: str) -> None:
    what = f"Search of {len(planned)} settings" if search else "Plan"
    print(f"{table.title}\n{what}: {len(jobs)} runs, {len(jobs) - left} stored, {left} to train. Device: {device}.")
    lines = [*(entry.skipped for entry in planned if entry.skipped), *(note for job in jobs for note in job.notes)]
    lines += [remark for entry in planned for remark in entry.remarks]
    rows_of: dict[str, list[str]] = {}
    for entry in planned:
        for line in [] if entry.every_record else entry.earlier:
            rows_of.setdefault(line, []).append(f'"{entry.row.name}"')
    for line in dict.fromkeys([*lines, *(f"{', '.join(names)}: {line}" for line, names in rows_of.items())]):
        print(report.printable(f"Note: {line}"))
    sys.stdout.flush()


def _say_lacking(to_do: list[Job], out: Path) -> None:
    for folder, count in Counter(folder for job in to_do for folder in _lacking(out, job)).items():
        print(f"Note: stored runs that have no file in {out / folder} are trained again for it: {count}.", flush=True)


@contextmanager
def _together(accelerator: Accelerator, out: Path) -> Iterator[None]:
    """The processes start the block together, and the first outlasts the others. A last barrier would time out."""
    if accelerator.num_processes == 1:
        yield
        return
    [launch] = broadcast_object_list([uuid.uuid4().hex])
    paths = [out / "work" / f"{launch}-{rank}.lock" for rank in range(accelerator.num_processes)]
    with FileLock(paths[accelerator.process_index]):
        accelerator.wait_for_everyone()
        yield
    for path in paths if accelerator.is_main_process else []:
        with FileLock(path):
            pass
        path.unlink(missing_ok=True)


def _read_own_files(table: Table, planned: list[Entry], flags: argparse.Namespace, hardware: Hardware) -> None:
    """For a report alone. Two folders or weight files may have one name, and only their content tells them apart."""
    own = [entry for entry in planned if command_line._has_own_files(entry.row)]
    with suppress(InputError):
        plan.jobs(table, own, flags, hardware)


def run_table(table: Table, argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if a run has failed."""
    flags = command_line.parse(table, argv)
    reads._begin_launch()
    _say_once.cache_clear()
    _check_launcher()
    tracking._check(flags.log_with)
    warnings = checks._check_table(table, report.LABELS, report._RESERVED)
    accelerator, out = Accelerator(), flags.out
    first = accelerator.is_main_process
    if flags.list:
        if first:
            print(report._listing(history._groups(out)))
        return 0
    hardware = choose_hardware(accelerator, flags.threads, flags.data_parallel)
    planned = plan.entries(table, flags)
    for entry in planned:
        warnings += checks._never_called(entry.own, entry.identities["runs"].words, _HOOKS)
    for warning in warnings if first else []:
        _say_once(report.printable(warning))
    if flags.report_only and (out / "records").is_dir():
        _read_own_files(table, planned, flags, hardware)
    else:
        store.make_folders(out)
        store._check_locks(out)
    commit()  # now, and not after hours in which the checkout may have moved on
    jobs = [] if flags.report_only else plan.jobs(table, planned, flags, hardware)
    mark = out / "work" / f"{fingerprint({job.id for job in jobs})}.rerun"
    purpose = "smoke" if flags.preset == "smoke" else "report" if flags.report_only else "training"

    def publish(with_figures: bool) -> tuple[str, bool]:
        paths = [record_path(out, job) for job in jobs]
        plan.collect(planned, stored_paths(out, flags, hardware.precision) if flags.report_only else paths)
        return report.write(table, planned, out, flags.search, with_figures, purpose)

    published_at = 0.0

    def finished(job: Job) -> str:
        nonlocal published_at
        if time.monotonic() - published_at > 0.02 * len(jobs):  # a search has thousands of records to read
            publish(with_figures=False)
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
        publish(with_figures=False)  # builds every network once, which must not happen in the thread beside training
        device = f"{hardware.device.type}, {hardware.name()}, {hardware.precision}"
        spread = f"processes × threads: {accelerator.num_processes} × {torch.get_num_threads()}"
        announce(table, planned, jobs, len(to_do), flags.search, f"{device}; {spread}")
        _say_lacking(to_do, out)
        preview._show([(data, job.row.benchmark) for job in jobs for data in job.sets], out / f"{table.name}-data.png")
    with _together(accelerator, out) if jobs else nullcontext():
        history._take_up(planned, out)  # what the first process has adopted meanwhile
        with meter.showing(to_do, out / "work", partial(pending, out), finished) if first and to_do else nullcontext():
            work(jobs, flags, hardware)
    if hardware.processes > 1:
        time.sleep(0.5)  # PyTorch 2.6 can deadlock if gloo is still freeing its last tensor when the group ends
    accelerator.end_training()
    if not first:
        return 0
    unfinished = any(pending(out, job) for job in jobs)
    if jobs and not unfinished:
        mark.unlink(missing_ok=True)
    text, failed = publish(with_figures=True)
    print(text)
    return int(unfinished or (failed and not flags.report_only))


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
    first = os.environ.get("RANK", "0") == "0"
    gc.freeze()  # or each collection, and the exit, would go through all that importing PyTorch has made
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with redirect_stdout(_Unbreakable(sys.stdout)):  # type: ignore[type-var]
            sys.exit(run_table(table))
    except (MemoryError, RuntimeError) as error:
        if not _out_of_memory(error):
            raise
        print("Error: there is no memory left for the data. Free some, and run the same command.", file=sys.stderr)
        sys.exit(1)
    except (InputError, OSError) as error:
        time.sleep(0 if first else 5)  # the first process usually meets the same error, and one message is enough
        remedy = "" if isinstance(error, InputError) else ". Put that right and run the same command to go on."
        print(report.printable(f"Error: {error}{remedy}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        if first:
            print("\nStopped. Finished tasks are saved: run the same command to go on.", file=sys.stderr)
        sys.exit(130)
