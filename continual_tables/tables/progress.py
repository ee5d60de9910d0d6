"""The progress of every process, which each leaves in a small file and one of them prints."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from tqdm import tqdm

from continual_tables.storage import store
from continual_tables.tables import locks
from continual_tables.tables.plan import Job

PLAIN_LINE_EVERY = 30  # seconds, when the output is no terminal


def reporter(path: Path) -> Callable[[float], None]:
    """A callback for the share of a run that is done. It is cheap enough for every step."""
    due = 0.0

    def report(share: float) -> None:
        nonlocal due
        if (now := time.monotonic()) > due:
            due = now + 1
            store.write(path, str(share).encode(), durable=False)

    return report


def _share_done(out: Path, job: Job) -> float:
    try:
        return float(locks.work_path(out, job, "progress").read_text())
    except (OSError, ValueError):
        return 0.0


def status(jobs: list[Job], before: list[float], now: list[float], elapsed: float) -> str:
    """The time left at the speed seen so far, and the runs under way. The lists have each job's share that is done."""
    shares = list(zip(jobs, before, now, strict=True))
    gained = sum(job.cost * max(0, new - old) for job, old, new in shares)
    left = sum(job.cost * (1 - new) for job, _, new in shares)
    estimate = f"about {timedelta(seconds=round(elapsed * left / gained))} left" if gained else "starting"
    running = [f"{job.label} at {new:.0%}" for job, old, new in shares if old != new and new < 1]
    return "; ".join([f"{now.count(1)}/{len(jobs)} runs", estimate, *running[:4]])


@contextmanager
def showing(jobs: list[Job], out: Path, finished: Callable[[Job], str]) -> Iterator[None]:
    """Print from a thread while the block trains. `finished` gives a run's line, whichever process trained it."""
    stop, start, before = threading.Event(), time.monotonic(), [_share_done(out, job) for job in jobs]

    def watch() -> None:
        done: set[str] = set()
        next_line, last = PLAIN_LINE_EVERY, False
        while not last:
            last = stop.wait(1)
            for job in jobs:
                if job.id not in done and not locks.pending(out, job):
                    done.add(job.id)
                    bar.write(f"[{len(done)}/{len(jobs)}] {finished(job)}")
            now, elapsed = [1 if job.id in done else _share_done(out, job) for job in jobs], time.monotonic() - start
            bar.n = sum(job.cost * share for job, share in zip(jobs, now, strict=True)) / sum(job.cost for job in jobs)
            bar.set_description_str(line := status(jobs, before, now, elapsed))
            if bar.disable and elapsed > next_line and not last:
                next_line += PLAIN_LINE_EVERY
                bar.write(line)

    with tqdm(total=1, bar_format="{percentage:3.0f}%|{bar:20}| {desc}", disable=None, leave=False) as bar:
        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
