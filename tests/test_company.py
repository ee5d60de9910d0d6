"""Several runs in one process."""

import itertools
import random
import signal
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROWS, SGD, logged, records, results, run, start, table, watch_tasks

import common
import methods
from common import Method
from continual_tables.device import company
from continual_tables.storage import recording
from continual_tables.tables import workers


class Mixup(Method):
    def loss(self, batch):
        share = np.random.beta(1, 1) * random.random()
        return super().loss(batch._replace(x=(1 - share) * batch.x + share * batch.x.flip(0)))


MIXED = table([*ROWS, replace(ROWS[1], name="mixup", method=Mixup)])
MIXED.rows.append(replace(ROWS[1], name="A-GEM", method=partial(methods.AGEM, per_task=4)))


def outcomes(out):
    return {name: (record["accuracy"], record["curves"]) for name, record in records(out).items()}


def test_a_runs_result_does_not_depend_on_its_company(tmp_path, monkeypatch):
    run(tmp_path / "alone", "--seeds", 0, 1, of=MIXED)
    turns = []
    monkeypatch.setattr(workers, "fit", watch_tasks(lambda run: turns.append(threading.get_ident())))
    run(tmp_path / "together", "--seeds", 0, 1, "--runs-at-once", 3, "--log-with", "tensorboard", of=MIXED)
    assert outcomes(tmp_path / "together") == outcomes(tmp_path / "alone")
    assert len(list(itertools.groupby(turns))) > 8  # The eight runs really took turns.
    assert [{r["runs_at_once"] for r in records(tmp_path / out).values()} for out in ("alone", "together")] == [
        {1},
        {3},
    ]
    assert [len(log["loss"]) for log in logged(tmp_path / "together")] == [6] * 8


def test_a_run_that_is_short_of_memory_in_company_is_tried_again_alone(tmp_path, monkeypatch):
    def greedy(run):
        if run.batch_norm and company.size() > 1:
            raise torch.OutOfMemoryError

    run(tmp_path / "alone", "--seeds", 0, 1)
    monkeypatch.setattr(workers, "fit", watch_tasks(greedy))
    assert run(tmp_path / "together", "--seeds", 0, 1, "--runs-at-once", 4)[0] == 0
    assert results(tmp_path / "together") == results(tmp_path / "alone")


def with_a_global():
    anchors = []

    class Anchored(Method):
        def begin(self):
            anchors[:] = [p.detach().clone() for p in self.run.net.body.parameters()]

        def loss(self, batch):
            pairs = zip(self.run.net.body.parameters(), anchors, strict=True)
            return super().loss(batch) + sum((now - then).square().sum() for now, then in pairs)

    return table([replace(ROWS[0], method=Anchored)])


def test_runs_that_keep_their_state_outside_the_method_go_alone(tmp_path):
    run(tmp_path / "alone", "--seeds", 0, 1, of=with_a_global())
    run(tmp_path / "together", "--seeds", 0, 1, "--runs-at-once", 2, of=with_a_global())
    assert outcomes(tmp_path / "together") == outcomes(tmp_path / "alone")


def test_ctrl_c_stops_every_run_and_the_same_command_goes_on(tmp_path, monkeypatch, capsys):
    def interrupt(run):
        if (run.t, run.seed) == (1, 0) and run.batch_norm:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while True:
                company.wait(run.hardware.device)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers, "fit", watch_tasks(interrupt))
        run(tmp_path / "stopped", "--seeds", 0, 1, "--runs-at-once", 4)
    run(tmp_path / "stopped", "--seeds", 0, 1, "--runs-at-once", 4)
    assert "with BN, seed 0: going on at task 2" in capsys.readouterr().out
    run(tmp_path / "unbroken", "--seeds", 0, 1)
    assert outcomes(tmp_path / "stopped") == outcomes(tmp_path / "unbroken")


def test_checkpoints_take_at_most_a_twentieth_of_a_run(monkeypatch):
    """By a clock on which a task takes a second, and so does saving."""
    clock, saved_after = SimpleNamespace(now=0), []
    monkeypatch.setattr(recording, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(recording, "SAVING_SHARE", 0.05)

    def save(state):
        saved_after.append(len(state["accuracy"]))
        clock.now += 1

    def tick(_):
        clock.now += 1

    stream = partial(common.permuted, tasks=45, keep_first=True)
    common.fit(start(stream=stream, training=replace(SGD, epochs=1, batch_size=54), test_per_class=1), None, save, tick)
    assert saved_after == [3, 23, 43]
