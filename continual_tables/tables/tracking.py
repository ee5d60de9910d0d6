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
_RUN_NAME = {
    "wandb": "name",
    "trackio": "name",
    "swanlab": "experiment_name",
    "mlflow": "run_name",
    "clearml": "task_name",
}


def check(names: Sequence[str]) -> None:
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise InputError(f"--log-with has no tracker {name!r}. Use one of {', '.join(LOGGER_TYPE_TO_CLASS)}.")
        if name not in map(str, get_available_trackers()):
            raise InputError(f"--log-with {name} needs that package. Run pip install {name}.")


def _curves(run: Run) -> dict[str, list[list[float]]]:
    found = {name.replace("epoch_loss", "loss"): points for name, points in run.curves.items()}
    for after in run.accuracy:
        found.setdefault("accuracy/average", []).append([len(after), fmean(after)])
        for task, value in enumerate(after, 1):
            found.setdefault(f"accuracy/task {task}", []).append([len(after), value])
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
    sent: dict[str, int] = {}

    def send() -> None:
        nonlocal size
        before, size = size, len(run.accuracy) + sum(map(len, run.curves.values()))
        if trackers and size != before:
            curves = _curves(run)
            new = [(at, key, value) for key, points in curves.items() for at, value in points[sent.get(key, 0) :]]
            sent.update({key: len(points) for key, points in curves.items()})
            for position, key, value in sorted(new):
                for tracker in trackers:
                    tracker.log({key: value}, step=round(_STEPS_A_TASK * position))

    try:
        yield send
        send()
    finally:
        for tracker in trackers:
            tracker.finish()
