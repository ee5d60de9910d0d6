"""Where each run's files lie, which runs are still to train, and taking the lock on one of them."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from continual_tables.storage import checkpoints, store
from continual_tables.tables.plan import Job

ALL_HELD, NONE_LEFT = -1, -2  # numbers, since they are sent to the other processes in place of a run's


def _locate(job: Job, folder: Path, suffix: str, read: Callable[[Path], store.Record | None]) -> list[Path]:
    """Where a run's record or checkpoint is written, and then where it lies under older keys.

    Runs that share a name and differ in what they read, or in their processes, are numbered ~2, ~3 and so on.
    """
    places: list[Path] = []
    for key in job.identity.accepted:
        name = f"{key}-{job.id.partition('-')[2]}"
        for number in itertools.count(1):
            path = folder / (f"{name}~{number}{suffix}" if number > 1 else f"{name}{suffix}")
            if (about := read(path)) is None or job.fits(about, key):
                break
        if about is not None or not places:
            places.append(path)
    return places


def record_paths(out: Path, job: Job) -> list[Path]:
    return _locate(job, out / "records", ".json", store.read_record)


def checkpoint_paths(out: Path, job: Job) -> list[Path]:
    return _locate(job, out / "work", ".checkpoint", checkpoints.read_about)


def record_path(out: Path, job: Job) -> Path:
    places = record_paths(out, job)
    return next(filter(Path.exists, places), places[0])


def work_path(out: Path, job: Job, kind: str) -> Path:
    """A run's "checkpoint", its "progress", or its "again" mark, which says that its record is to be replaced."""
    return out / "work" / f"{job.id}.{kind}"


def kept_path(out: Path, folder: str, record: Path) -> Path:
    return out / folder / f"{record.stem}.safetensors"


def lacking(out: Path, job: Job) -> list[str]:
    """The folders in which a finished run should have its network, and has none."""
    folders = [folder for folder in job.keeps if not kept_path(out, folder, record_path(out, job)).exists()]
    return folders if folders and (store.read_record(record_path(out, job)) or {}).get("status") == "done" else []


def pending(out: Path, job: Job) -> bool:
    return work_path(out, job, "again").exists() or not record_path(out, job).exists() or bool(lacking(out, job))


def clear_work(out: Path, job: Job) -> None:
    for folder in checkpoint_paths(out, job):
        checkpoints.drop(folder)
    work_path(out, job, "progress").unlink(missing_ok=True)


def lock(out: Path, job: Job, blocking: bool = False) -> FileLock:
    """The operating system drops it when its process dies, so a dead process's run can be taken over."""
    return FileLock(work_path(out, job, "lock"), blocking=blocking)


def review(jobs: list[Job], out: Path, mark: Path, rerun: bool, adopt: bool) -> None:
    """Decide, once for the launch, which stored runs are trained again. A divergence would only repeat itself.

    `mark` exists while a launch that trains these very runs again is under way, so that its command goes on with it.
    """
    with FileLock(mark.with_suffix(".lock")):
        new_launch = not (mark.exists() and any(pending(out, job) for job in jobs))
        afresh, unvouched = rerun and new_launch, [job.id for job in jobs if job.identity.unvouched and not adopt]
        for job in jobs:
            with suppress(Timeout), lock(out, job):
                record = store.read_record(record_path(out, job))
                if record and (afresh or record["status"] == "failed" or (new_launch and job.id in unvouched)):
                    work_path(out, job, "again").touch()
                # A stored run's checkpoint is left over from a crash, or is newer, from a launch that keeps networks.
                begun = (checkpoints.read_about(checkpoint_paths(out, job)[0]) or {}).get("finished", "")
                if afresh or (record and not pending(out, job) and begun <= record["finished"]):
                    clear_work(out, job)
        if afresh or unvouched:
            mark.touch()


def lock_next(jobs: list[Job], out: Path, held: ExitStack, start: int = 0) -> int:
    """The place in `jobs` of a run that this process now holds, or the reason why there is none.

    It looks from `start` on and then wraps around, so a process passes each finished run once and not at every claim.
    """
    reason = NONE_LEFT
    for place in itertools.chain(range(start, len(jobs)), range(min(start, len(jobs)))):
        if pending(out, job := jobs[place]):
            try:
                held.enter_context(lock(out, job))
            except Timeout:
                reason = ALL_HELD
                continue
            if pending(out, job):
                return place
            held.close()
    return reason
