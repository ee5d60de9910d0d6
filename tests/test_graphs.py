"""Replayed steps, on a stand-in for a CUDA graph, and on a real GPU if there is one."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import habits
import pytest
import simgraph
from helpers import CPU, ENVIRONMENT, ROOT, SGD, run_table, same, start, table
from test_loop import EVERY_METHOD

import common
import methods
from common import Measure, evaluate, fit
from continual_tables.device import cuda, launcher
from continual_tables.messages import InputError
from continual_tables.storage import checkpoints, recording

REPLAYING = replace(CPU, graphs=True)


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setattr(cuda, "capture", simgraph.Graph)


@pytest.mark.parametrize("name", habits.HABITS)
def test_a_habit_trains_to_the_same_bits_and_is_replayed_only_if_that_is_safe(name, capsys):
    fit(replayed := habits.start(*habits.HABITS[name], REPLAYING))
    fit(plain := habits.start(*habits.HABITS[name], CPU))
    assert same(replayed.run.net, plain.run.net) and replayed.run.curves == plain.run.curves
    if name not in ("HostScalar", "Printing", "HostCounter"):  # Only a second device tells these from the fast ones.
        assert replayed.run.replayed == (name in habits.FAST)
        assert capsys.readouterr().err.count("without CUDA graphs") == (name not in habits.FAST)


ALL = EVERY_METHOD | {"A-GEM, Adam": EVERY_METHOD["A-GEM"] | {"training": replace(SGD, lr=1e-3, optimizer="adam")}}


@pytest.mark.parametrize("name", ALL)
def test_every_shipped_method_replays_its_steps_and_resumes(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(recording, "SAVE_EVERY", -1)
    options = ALL[name] | {"training": replace(ALL[name].get("training", SGD), epochs=3)}
    fit(replayed := start(hardware=REPLAYING, **options), save=partial(checkpoints.save, tmp_path))
    fit(plain := start(**options))
    fit(resumed := start(hardware=REPLAYING, **options), checkpoints.load(tmp_path))
    assert replayed.run.replayed and "without CUDA graphs" not in capsys.readouterr().err
    assert same(replayed.run.net, plain.run.net) and same(resumed.run.net, plain.run.net)
    assert replayed.run.curves == plain.run.curves


def test_after_its_first_steps_a_task_costs_one_launch_a_step_and_a_few_waits_an_epoch(monkeypatch):
    counts = Counter()

    def counting(name, function):
        return lambda *arguments: counts.update([name]) or function(*arguments)

    monkeypatch.setattr(common, "step", counting("step", common.step))
    monkeypatch.setattr(simgraph.Graph, "replay", counting("launch", simgraph.Graph.replay))
    monkeypatch.setattr(cuda, "mark", lambda device: counting("wait", lambda: None))
    fit(start(partial(methods.Replay, budget=8), training=replace(SGD, epochs=10), hardware=REPLAYING))
    # A task has 10 × (4 full batches and a short one). Three steps are taken as usual, and two are captured.
    assert counts == {"step": 3 * (3 + 2), "launch": 3 * (50 - 3), "wait": 3 * (19 + 10) + 6}


def test_the_fisher_is_replayed():
    both = [start(hardware=hardware) for hardware in (REPLAYING, CPU)]
    for method in both:
        method.run.reseed("end")
        method.run.net.eval()
    assert same(*(methods.fisher(method, 10) for method in both)) and both[0].run.replayed


def test_a_measure_is_taken_between_replayed_steps():
    measures = [Measure("first", lambda method: evaluate(method, method.run.tasks[0]), every=3)]
    for method in (both := [start(hardware=hardware) for hardware in (REPLAYING, CPU)]):
        fit(method, measures=measures)
    assert both[0].run.curves == both[1].run.curves and len(both[0].run.curves["first"]) == 9 and both[0].run.replayed


def test_a_failed_capture_stops_with_the_flag_and_loses_no_checkpoint(tmp_path, monkeypatch, capsys):
    def capture(function):
        if list(tmp_path.glob("work/*.checkpoint")):
            raise RuntimeError("operation not permitted when stream is capturing\nMore lines.")
        return simgraph.Graph(function)

    monkeypatch.setattr(cuda, "capture", capture)
    monkeypatch.setattr(launcher, "choose_hardware", lambda *given: replace(CPU, graphs=given[-1]))
    given = ["--out", str(tmp_path), "--seeds", "0", "--rows", "plain"]
    with pytest.raises(InputError, match=r"^[^\n]*is capturing\).*--no-graphs.$"):
        run_table(table(), given)
    assert run_table(table(), [*given, "--no-graphs"]) == 0 and "going on at task 2" in capsys.readouterr().out


def on_the_gpu(*arguments):
    environment = ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": os.environ["TEST_GPUS"], "ACCELERATE_USE_CPU": "false"}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.gpu
def test_on_a_gpu_every_habit_has_the_same_bits_and_only_the_fast_ones_are_replayed():
    found = json.loads(on_the_gpu(ROOT / "tests/on_gpu.py"))
    fast = [*habits.FAST, "bf16", "fp16"]
    assert found == {name: {"same bits": True, "replayed": name in fast} for name in [*habits.HABITS, *fast]}


@pytest.mark.gpu
def test_on_a_gpu_graphs_and_company_change_no_bits_of_a_shipped_method(tmp_path):
    program = f"import json, pathlib, benchmarks.gpu as g; print(json.dumps(g.check(pathlib.Path({str(tmp_path)!r}))))"
    lines = json.loads(on_the_gpu("-c", program))
    assert len(lines) == 9 and all(line[1:] == ["True", "same bits", "same bits"] for line in lines), lines
