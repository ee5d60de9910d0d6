"""One process's work: lock a run, train it from its last checkpoint, record it, and take the next."""

import argparse
import math
import subprocess
import time
import traceback
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path

import torch

import figures
import trees
from common import Run, fit, head_sizes, make_run, make_tasks, model_of
from continual_tables.device import company, launcher
from continual_tables.device.hardware import Hardware
from continual_tables.messages import Diverged, InputError, out_of_memory, printable, say_once
from continual_tables.storage import checkpoints, keys, networks, reads, store
from continual_tables.storage.identity import fingerprint
from continual_tables.storage.snapshots import Unholdable
from continual_tables.storage.store import Record
from continual_tables.tables import locks, progress, rehearsal, tracking
from continual_tables.tables.plan import Job
from models import Tree

_NO_MEMORY = "out of memory; try a lower --batch-size, or --data-parallel"
_NOT_ALONE = "it changes something outside its method, which the runs beside it would see"
_ON_A_GPU = 8  # runs at once; more gain nothing
_ADDED_LATER = {"format", "id", "cause", "remarks", "seconds", "graphs", "runs_at_once", "batch_norm", "log"}
_ADDED_LATER |= {"columns", "key", "digest"}  # to a record


@cache
def commit() -> str | None:
    root = Path(trees.__file__).parent
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=10"]
            return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    return None


def _about(job: Job, hardware: Hardware) -> Record:
    """What a record or a checkpoint says of its run, so that it can be listed and compared without its script."""
    return {
        "row": job.row.name,
        "seed": job.seed,
        "settings": store.as_json(keys.settings_of(job.row)),
        "identity": job.identity.about | {"reads": job.earlier_reads | reads.by(job.identity.codes, job.row.name)},
        "data_notes": job.notes,
        "params": job.network.params,
        **launcher.describe(hardware),
        "commit": commit(),
        "finished": datetime.now(UTC).isoformat(timespec="milliseconds"),
    }


def _resume(job: Job, flags: argparse.Namespace, hardware: Hardware) -> checkpoints.Checkpoint | None:
    """The run's last checkpoint. Its "remarks" gain what has changed since."""
    for folder in locks.checkpoint_paths(flags.out, job):
        before, saved = checkpoints.read_about(folder), checkpoints.load(folder)
        if before and saved:
            break
    else:
        return None
    job.earlier_reads = {name: reads.at_launch(name) for name in before["identity"]["reads"]}
    # The default number of threads depends on the machine's load, and the bits depend on that number.
    if not flags.threads and 0 < before.get("threads", 0) <= launcher.cores_for_this_process():
        torch.set_num_threads(before["threads"])
    place = f"task {len(saved['accuracy']) + 1}, epoch {saved['epochs_done'] + 1}"
    if hardware.rank == 0:
        print(printable(f"{job.label}: going on at {place}"))
    remarks = [*saved.get("remarks", []), job.identity.adoption(before, folder.name)]
    now = launcher.describe(hardware)
    if changes := [f"{key} from {before[key]} to {new}" for key, new in now.items() if before.get(key, new) != new]:
        remarks.append(f"Seed {job.seed} went on at {place}, with a change of {', and of '.join(changes)}.")
    return saved | {"remarks": list(filter(None, remarks))}


def _train(job: Job, flags: argparse.Namespace, hardware: Hardware) -> Record:
    """Train one run from its last checkpoint, and return its part of the record."""
    row, out, first, at_once = job.row, flags.out, hardware.rank == 0, company.size()
    if job.rehearsed and (fault := rehearsal.rehearse(job, hardware)):
        return {"status": "failed", "cause": fault}
    if hardware.compiler:
        torch.compiler.reset()  # Earlier runs would use up the number of recompilations allowed.
    run = make_run(model_of(row), row.benchmark, row.training, job.sets, job.seed, hardware)
    folder, saved = locks.checkpoint_paths(out, job)[0], _resume(job, flags, hardware)
    remarks, start = (saved["remarks"], time.monotonic() - saved["seconds"]) if saved else ([], time.monotonic())
    tell = progress.reporter(locks.work_path(out, job, "progress"))
    name = f"{figures.slug(row.name)}-seed{job.seed}-{fingerprint(job.id)[:6]}"

    def save(state: checkpoints.Checkpoint) -> None:
        if outside := job.identity.changed_state():
            raise Unholdable(f"it changes {outside}, which is outside the method and lasts into the next seed's run")
        if first:
            state |= {"seconds": time.monotonic() - start, "remarks": remarks}
            checkpoints.save(folder, state, _about(job, hardware))

    def report(share: float) -> None:
        if at_once > 1 and run.step == 0 and job.identity.changed_state():
            raise RuntimeError(_NOT_ALONE)
        if first:
            tell(share)
            send()

    try:
        with tracking.sending(flags.log_with if first else [], flags.table_name, name, out / "logs", run) as send:
            fit(row.method(run), saved, save, report, job.measures)
        result = _outcome(job, run)
    except Diverged as error:
        result = {"status": "diverged", "cause": str(error), "accuracy_so_far": run.accuracy}
    except Unholdable as error:
        if hardware.processes > 1 or not saved:
            raise
        say_once(f"{job.label} starts over, since its checkpoint is of no use: {error}.")
        locks.clear_work(out, job)
        return _train(job, flags, hardware)
    if outside := job.identity.changed_state():
        if at_once > 1:
            return {"status": "failed", "cause": _NOT_ALONE}
        remarks.append(f"Training changes {outside}, so a run may depend on those before it in the same process.")
    if first and result["status"] == "done":
        _keep(job, out, run)
    seconds = round(time.monotonic() - start, 1)
    return {"remarks": remarks, "seconds": seconds, "graphs": run.replayed, "runs_at_once": at_once} | result


def _keep(job: Job, out: Path, run: Run) -> None:
    """Write the network wherever it is wanted, and wherever that of a record that is being replaced lies."""
    for folder in ("models", "trees"):
        path = locks.kept_path(out, folder, locks.record_paths(out, job)[0])
        if path.exists():
            path.replace(path.with_suffix(".replaced"))
        elif folder not in job.keeps:
            continue
        if folder == "trees":
            run.net.names = [list(task.names) for task in run.tasks]
            trees.save(run.net, path)
        else:
            networks.save(path, job.row, run, head_sizes(make_tasks(run.benchmark, job.sets, job.seed)))


def _outcome(job: Job, run: Run) -> Record:
    """The results, and the method's log. An entry that has the name of a record's own field goes under "log"."""
    if not store.is_whole(run.accuracy, len(run.tasks)):
        cause = "the loop must test the tasks so far after each task, in percent; use a Measure for other tests"
        return {"status": "failed", "cause": cause}
    sizes, curves = [len(task.test) for task in run.tasks], ["epoch_loss", *(m.name for m in job.measures)]
    own: Record = {"status": "done", "tasks": len(sizes), "test_images": sum(sizes), "test_sizes": sizes}
    own |= {"classes": [task.names for task in run.tasks], "accuracy": run.accuracy}
    if run.batch_norm:
        own["batch_norm"] = run.batch_norm
    own["curves"] = store.as_json({name: points for name, points in run.curves.items() if name in curves})
    log = store.as_json(run.log) if isinstance(run.log, dict) else {}
    taken = {*own, *_about(job, run.hardware), *_ADDED_LATER} | (set() if isinstance(run.net, Tree) else {"tree"})
    aside = {name: log.pop(name) for name in list(log) if name in taken}
    return own | log | ({"log": aside} if aside else {})


def _attempt(job: Job, flags: argparse.Namespace, hardware: Hardware) -> Record:
    """One run's failure does not stop the others. Bad input and a failing disk do."""
    in_company = company.size() > 1
    try:
        return _train(job, flags, hardware)
    except (InputError, OSError):
        raise
    except Exception as error:
        if hardware.processes > 1:  # The others wait in a collective, and only the launcher can release them.
            raise
        if in_company and job.identity.changed_state():
            return {"status": "failed", "cause": _NOT_ALONE}
        if out_of_memory(error):
            return {"status": "failed", "cause": _NO_MEMORY}
        traceback.print_exc()
        return {"status": "failed", "cause": traceback.format_exception_only(error)[0].splitlines()[0]}


def _finish(job: Job, out: Path, hardware: Hardware, result: Record) -> None:
    path = locks.record_paths(out, job)[0]
    if (old := store.read_record(path)) and old["status"] == "done":
        store.write(path.with_suffix(".replaced"), path.read_bytes())
    store.write_record(path, _about(job, hardware) | result)
    locks.work_path(out, job, "again").unlink(missing_ok=True)
    if result["status"] != "failed":
        locks.clear_work(out, job)


def _take_runs(left: list[Job], flags: argparse.Namespace, hardware: Hardware, threads: int, wait: bool) -> None:
    """A row that lacks memory, or cannot have company, is taken out of `left` and gets no record here.

    With `wait`, an idle process stays until all is done. It takes over from one that dies, and no launcher times out.
    """
    place = 0
    while True:
        with ExitStack() as held:
            place = locks.lock_next(left, flags.out, held, max(0, place)) if hardware.rank == 0 else 0
            if hardware.processes > 1:
                place = int(hardware.agree(torch.tensor(place, device=hardware.device)))
            if place == locks.ALL_HELD and wait:
                time.sleep(0.5)
                continue
            if place < 0:
                return
            job = left[place]
            torch.set_num_threads(threads)  # A resumed run may have taken its own number.
            result = _attempt(job, flags, hardware)
            if result.get("cause") in (_NO_MEMORY, _NOT_ALONE):
                left[:] = [other for other in left if other.identity.key != job.identity.key]
            elif hardware.rank == 0:
                _finish(job, flags.out, hardware, result)


def work(jobs: list[Job], flags: argparse.Namespace, hardware: Hardware, processes: int = 1) -> None:
    """First several runs at once, where that is possible, and then one by one whatever is left."""
    take = partial(_take_runs, flags=flags, hardware=hardware, threads=torch.get_num_threads())
    sociable = [job for job in jobs if job.in_memory and not job.rehearsed and locks.pending(flags.out, job)]
    wanted = flags.runs_at_once or (_ON_A_GPU if hardware.device.type == "cuda" else 1)
    count = min(wanted, math.ceil(len(sociable) / processes))  # The other processes get their share.
    # The compiler and most trackers keep state for the whole process.
    if count > 1 and hardware.processes == 1 and not hardware.compiler and set(flags.log_with) <= {"tensorboard"}:
        company.side_by_side(partial(take, sociable, wait=False), count, hardware.device)
    take(fitting := list(jobs), wait=True)
    # A run that does not fit here may fit elsewhere, so it stays open to other processes.
    fitted = {job.id for job in fitting}
    for job in (job for job in jobs if job.id not in fitted):
        with locks.lock(flags.out, job, blocking=True):
            if locks.pending(flags.out, job):
                if not locks.record_path(flags.out, job).exists():
                    _finish(job, flags.out, hardware, {"status": "failed", "cause": _NO_MEMORY})
                locks.work_path(flags.out, job, "again").touch()
