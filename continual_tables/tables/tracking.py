"""--log-with: a run's loss, accuracies and measures, sent to Accelerate's trackers by the process that trains it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from common import Run
from continual_tables.messages import InputError

_STEPS_A_TASK = 1000  # trackers count in whole steps
# For a tracker that has projects, its keyword for the name of a run.
_RUN_NAME = {"wandb": "name", "trackio": "name", "swanlab": "experiment_name", "mlflow": "run_name"}
_RUN_NAME |= {"clearml": "task_name"}


def check(names: Sequence[str]) -> None:
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise InputError(f"--log-with has no tracker {name!r}. Use one of {', '.join(LOGGER_TYPE_TO_CLASS)}.")
        if name not in map(str, get_available_trackers()):
            raise InputError(f"--log-with {name} needs that package. Run pip install {name}.")


def _points(run: Run) -> set[tuple[float, str, float]]:
    """Each value so far, with the tasks learned by then and its name."""
    found = {(at, name.replace("epoch_loss", "loss"), value) for name in run.curves for at, value in run.curves[name]}
    for after in run.accuracy:
        found.add((len(after), "accuracy/average", fmean(after)))
        found |= {(len(after), f"accuracy/task {task}", value) for task, value in enumerate(after, 1)}
    return found


def _open(kind: str, project: str, name: str, folder: Path) -> Any:
    base = LOGGER_TYPE_TO_CLASS[kind]
    everywhere = type(base.__name__, (base,), {"main_process_only": False})
    if kind in _RUN_NAME:
        tracker = everywhere(project, **{_RUN_NAME[kind]: name})
    else:
        tracker = everywhere(name, folder) if base.requires_logging_directory else everywhere(name)
    if hasattr(tracker, "start"):  # before Accelerate 1.8, making it starts it
        tracker.start()
    return tracker


@contextmanager
def sending(kinds: Sequence[str], project: str, name: str, folder: Path, run: Run) -> Iterator[Callable[[], None]]:
    """Yields a call that sends whatever is new. A resumed run sends its whole history afresh, so none is doubled."""
    if kinds:
        shutil.rmtree(folder / name, ignore_errors=True)
    trackers, size = [_open(kind, project, name, folder) for kind in kinds], 0
    sent: set[tuple[float, str, float]] = set()

    def send() -> None:
        nonlocal size
        before, size = size, len(run.accuracy) + sum(map(len, run.curves.values()))
        if trackers and size != before:
            for position, key, value in sorted(_points(run) - sent):
                sent.add((position, key, value))
                for tracker in trackers:
                    tracker.log({key: value}, step=round(_STEPS_A_TASK * position))

    try:
        yield send
        send()
    finally:
        for tracker in trackers:
            tracker.finish()
