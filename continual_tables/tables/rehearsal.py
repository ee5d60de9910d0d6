"""What a smoke run adds for a user's own row: several steps a task, and a stop and resume beside the unbroken run."""

import math
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

import common
from continual_tables.device.hardware import Hardware
from continual_tables.messages import Diverged
from continual_tables.storage import checkpoints, recording
from continual_tables.tables.plan import Job


def _outcome(method: common.Method) -> dict[str, torch.Tensor]:
    state = {name: value.cpu() for name, value in method.run.net.state_dict().items() if torch.is_tensor(value)}
    if method.run.hardware.device.type != "cpu":
        return state
    return state | {"accuracy": torch.tensor([value for row in method.run.accuracy for value in row])}


def rehearse(job: Job, hardware: Hardware) -> str | None:
    """Three tasks of two epochs, resumed from within the second and from its end. Returns what went wrong, if any."""
    row = job.row
    benchmark = replace(row.benchmark, tasks=3, train_per_class=2, test_per_class=1)
    images = len(common.make_tasks(benchmark, job.sets, job.seed)[0].train)
    training = replace(row.training, epochs=2, batch_size=max(2, images // 3), lr=row.training.lr / 10)
    eager = replace(hardware, compiler=None)

    def alike(first: torch.Tensor, second: torch.Tensor) -> bool:
        slack = 0 if hardware.device.type == "cpu" else 1e-2  # a GPU need not repeat its bits
        return first.shape == second.shape and torch.allclose(first.double(), second.double(), slack, slack / 10, True)

    def start() -> common.Method:
        return row.method(common.make_run(common.model_of(row), benchmark, training, job.sets, job.seed, eager))

    always_saving = patch.multiple(recording, SAVE_EVERY=-1, SAVING_SHARE=math.inf)
    with tempfile.TemporaryDirectory() as folder, always_saving, suppress(Diverged):
        stops: dict[str, Path] = {}

        def save(state: dict) -> None:
            if len(state["accuracy"]) + bool(state["epochs_done"]) <= 2:
                place = "within a task" if state["epochs_done"] else "between tasks"
                checkpoints.save(stops.setdefault(place, Path(folder, place)), state)

        common.fit(unbroken := start(), save=save, measures=job.measures)
        if job.identity.changed_state():
            return None  # such a run is never resumed, and says so itself
        expected = _outcome(unbroken)
        for place, checkpoint in stops.items():
            common.fit(resumed := start(), checkpoints.load(checkpoint))
            found = _outcome(resumed)
            if differing := [n for n in expected if n not in found or not alike(found[n], expected[n])]:
                return (
                    f"stopped {place} and resumed, it ends with another {differing[0]}. Keep all state in the method's "
                    "attributes, and draw random numbers from torch, NumPy or random, or from a generator that you seed"
                )
    return None
