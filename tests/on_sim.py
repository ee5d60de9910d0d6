"""Every method on the simulated device, beside the CPU. It prints what `test_devices.py` asserts."""

import json
import math
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import simdevice
import torch
from helpers import SGD, small_tree, smooth_net, start

import common
import methods
import models
import trees
from continual_tables.device.hardware import Hardware
from continual_tables.storage import checkpoints, recording

SIM = Hardware(simdevice.SIM)
TREE = {"model": partial(small_tree, drop=0, batch_norm=True), "tasks": 2, "test_per_class": 2}
CASES = {
    "fine-tuning": {"training": replace(SGD, momentum=0, weight_decay=0, clip=1.0), "crop_padding": 1},
    "joint": {"method": methods.Joint},
    "cumulative": {"method": methods.Cumulative},
    "EWC": {"method": partial(methods.EWC, strength=1, images=4)},
    "replay": {"method": partial(methods.Replay, budget=6)},
    "replay, no task label": {"method": partial(methods.Replay, budget=6), "scenario": "class"},
    "A-GEM": {"method": partial(methods.AGEM, per_task=4)},
    "A-GEM, Adam": {"method": partial(methods.AGEM, per_task=4), "training": replace(SGD, lr=1e-3, optimizer="adam")},
    "LwF": {"method": methods.LwF},
    "skips": {"model": partial(models.cnn, width=1, skip=True), "training": replace(SGD, lr=1e-3)},
    "tree, instance norm": TREE
    | {
        "model": partial(small_tree, drop=0),
        "method": methods.GrowTree,
        "shape": (3, 96, 96),
        "training": replace(SGD, lr=1e-4),
        "train_per_class": 4,
    },
    "PNN": {"method": methods.Grow, "model": partial(models.PNN, width=8)},
    "tree": TREE | {"method": methods.GrowAnnealed, "training": replace(SGD, lr=1e-3), "train_per_class": 6},
}


def weights(method):
    return torch.cat([p.detach().flatten().cpu() for p in method.run.net.parameters()])


def outcome(options):
    make, waits = partial(start, **{"model": smooth_net, "flip": True, "shape": (3, 32, 32)} | options), []
    method = make(hardware=SIM)

    def step(_):
        if method.run.step:  # an epoch's first step comes after its draws have been sent
            waits.extend(f"{kind} {name} {line}" for kind, name, line in simdevice.events if kind in ("sync", "h2d"))
        simdevice.events.clear()

    with tempfile.TemporaryDirectory() as there, tempfile.TemporaryDirectory() as here:
        common.fit(method, save=partial(checkpoints.save, Path(there)), progress=step)
        common.fit(on_cpu := make(), save=partial(checkpoints.save, Path(here)))
        common.fit(resumed := make(hardware=SIM), checkpoints.load(Path(there)))
        common.fit(to_cpu := make(), checkpoints.load(Path(there)))
        common.fit(from_cpu := make(hardware=SIM), checkpoints.load(Path(here)))
    gaps = [float((weights(method) - weights(other)).abs().max()) for other in (resumed, on_cpu, to_cpu, from_cpu)]
    return {"waits": sorted(set(waits)), "from the CPU": max(gaps[1:]), "from the resumed run": gaps[0]}


if __name__ == "__main__":
    torch.set_num_threads(1)
    recording.SAVE_EVERY, recording.SAVING_SHARE = -1, math.inf
    found = {name: outcome(options) for name, options in CASES.items()}
    tree = small_tree((3, 32, 32), [], batch_norm=True).to(SIM.device)
    pixels = torch.cat([torch.randint(60, (4, 3, 8, 8)), 195 + torch.randint(60, (4, 3, 8, 8))]).byte()
    trees.grow(tree, pixels, [0] * 4 + [1] * 4)
    print(json.dumps({"methods": found, "predicted": trees.predict(tree, pixels)[1].tolist()}))
