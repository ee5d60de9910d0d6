"""Every method on networks without BN. As a script, the launcher's processes share each run and save the outcome."""

from functools import partial

import torch
from accelerate import Accelerator
from helpers import small_tree, smooth_net, start

import methods
import models
from common import Method, Training, fit
from continual_tables.device.launcher import choose_hardware

TREE = {"model": partial(small_tree, drop=0), "shape": (3, 64, 64), "tasks": 2, "test_per_class": 3}
CASES = {
    "fine-tuning": {"method": Method, "test_per_class": 19, "shape": (3, 96, 96)},
    "joint": {"method": methods.Joint},
    "EWC": {"method": partial(methods.EWC, strength=1, images=7)},
    "replay": {"method": partial(methods.Replay, budget=6)},
    "A-GEM": {"method": partial(methods.AGEM, per_task=4, reference_size=3)},
    "LwF": {"method": methods.LwF},
    "PNN": {"method": methods.Grow, "model": partial(models.PNN, width=8)},
    "tree": TREE | {"method": methods.GrowTree},
}


def outcomes(hardware):
    """Batches of 5, 5, 5 and 3: the parts are unequal, and the last batch leaves a process idle."""
    found = {}
    for name, options in CASES.items():
        training = Training(0.002, 5, 1, momentum=0.8, weight_decay=0.1)
        method = start(**{"model": smooth_net, "training": training, "hardware": hardware, "flip": True} | options)
        found[name] = (fit(method), dict(method.run.net.named_parameters()))
    return found


if __name__ == "__main__":
    accelerator = Accelerator()
    shared = choose_hardware(accelerator, threads=1, data_parallel=True)
    torch.save((shared.processes, outcomes(shared)), f"rank{shared.rank}.pt")
    accelerator.end_training()
