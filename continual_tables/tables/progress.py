"""The progress of every process, which each leaves in a small file and one of them prints."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from continual_tables.storage import store
from continual_tables.tables.plan import Job

DAY = 86_400
PLAIN_LINE_EVERY = 30  # seconds, when the output is no terminal
SETTLED_AFTER = 20  # seconds of training, after which the speed is known well enough to warn of days
ASSUMED_FLOPS = 1e11  # a second, until the first step is done


def reporter(path: Path, stage_costs: Sequence[float] = (1,)) -> Callable[[float], None]:
    """A callback, cheap enough for every step, that takes the share of stages done and writes that of the work."""
    due, spent = 0.0, np.cumsum([0, *stage_costs])

    def report(fraction: float) -> None:
        nonlocal due
        if (now := time.monotonic()) > due:
            due = now + 1
            share = np.interp(fraction, np.linspace(0, 1, len(spent)), spent / spent[-1])
            store.write(path, str(share).encode(), durable=False)

    return report


def fraction_done(path: Path) -> float:
    try:
        return float(path.read_text())
    except (OSError, ValueError):
        return 0.0


def duration(seconds: float) -> str:
    for unit, size in (("days", DAY), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def time_left(costs: list[float], before: list[float], now: list[float], elapsed: float) -> float:
    """The work that remains, at the speed seen between `before` and `now`."""
    done = sum(cost * max(0.0, new - old) for cost, old, new in zip(costs, before, now, strict=True))
    return sum(cost * (1 - new) for cost, new in zip(costs, now, strict=True)) / (done / elapsed or ASSUMED_FLOPS)


def estimator(costs: list[float], before: list[float]) -> Callable[[list[float], float], tuple[float, float]]:
    """From the fractions done and the clock: the time left, and for how long the speed has been measured.

    Measuring begins at the first step. Minutes of caching features or compiling may precede it.
    """
    since: float | None = None

    def estimate(now: list[float], clock: float) -> tuple[float, float]:
        nonlocal before, since
        if since is None and now != before:
            before, since = now, clock
        measured = 0.0 if since is None else clock - since
        return time_left(costs, before, now, measured or 1), measured

    return estimate


@contextlib.contextmanager
def showing(
    jobs: list[Job], work: Path, pending: Callable[[Job], bool], finished: Callable[[Job], str]
) -> Iterator[None]:
    """Print from a thread while the block trains. `finished` gives a run's line, whichever process trained it."""
    stop, start = threading.Event(), time.monotonic()
    costs, before = [job.cost for job in jobs], [fraction_done(work / f"{job.id}.progress") for job in jobs]
    estimate = estimator(costs, before)

    def watch(bar: tqdm) -> None:
        done: set[str] = set()
        warned, next_line, last = False, SETTLED_AFTER, False
        while not last:
            last = stop.wait(1)
            for job in jobs:
                if job.id not in done and not pending(job):
                    done.add(job.id)
                    bar.write(f"[{len(done)}/{len(jobs)}] {finished(job)}")
            now = [1.0 if job.id in done else fraction_done(work / f"{job.id}.progress") for job in jobs]
            elapsed = time.monotonic() - start
            left, measured = estimate(now, elapsed)
            moved = zip(jobs, before, now, strict=True)
            running = [f"{job.label} at {new:.0%}" for job, old, new in moved if old != new and new < 1]
            line = "; ".join([f"{len(done)}/{len(jobs)} runs", f"about {duration(left)} left", *running[:4]])
            bar.n = sum(cost * new for cost, new in zip(costs, now, strict=True)) / max(1, sum(costs))
            bar.set_description_str(line)
            if measured > SETTLED_AFTER and left > DAY and not warned:
                warned = True
                bar.write(
                    f"This will take days on this hardware: about {duration(left)}. "
                    "--preset quick takes minutes, and --rows and --seeds choose less. What is finished is kept."
                )
            if bar.disable and elapsed > next_line and not last:
                next_line += PLAIN_LINE_EVERY
                bar.write(line)
            sys.stdout.flush()

    form = "{percentage:3.0f}%|{bar:20}| {desc}"
    with tqdm(total=1, bar_format=form, disable=None, leave=False, file=sys.stdout) as bar:
        thread = threading.Thread(target=watch, args=(bar,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
