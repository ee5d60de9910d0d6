"""Each habit on a real GPU, with and without graphs. It prints what `test_graphs.py` asserts."""

import json
from dataclasses import replace

import habits
from accelerate import Accelerator
from helpers import same

import common
from continual_tables.device.launcher import choose_hardware


def outcome(model, method, precision):
    hardware = replace(choose_hardware(Accelerator(), 1), precision=precision)
    both = [habits.start(model, method, replace(hardware, graphs=graphs)) for graphs in (True, False)]
    for each in both:
        common.fit(each)
    return {"same bits": same(both[0].run.net, both[1].run.net), "replayed": both[0].run.replayed}


if __name__ == "__main__":
    found = {name: outcome(*habit, "fp32") for name, habit in habits.HABITS.items()}
    print(json.dumps(found | {name: outcome(*habits.HABITS["plain"], name) for name in ("bf16", "fp16")}))
