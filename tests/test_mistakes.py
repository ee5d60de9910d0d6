"""Each mistake in a script gets one line before any training."""

import sys
from dataclasses import replace
from functools import partial

import pytest
from helpers import ROWS, SGD, TINY, run
from torch import nn

import methods
import models
import sweep
from common import Claim, Measure, Row, Table

CNN = partial(models.cnn, width=1)


def one(**changes):
    return {"rows": [replace(ROWS[0], name="mine", **changes)]}


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        (one(model=nn.Sequential(nn.Flatten())), [], 'Row "mine": its model is a Sequential that is already built'),
        (
            one(model=lambda shape, heads: nn.Sequential()),
            [],
            'Row "mine": its model gives a Sequential, which takes no',
        ),
        (one(model=models.cnn), [], "missing a required argument: 'width'"),
        (one(model=partial(models.cnn, widht=1)), [], "unexpected keyword argument 'widht'). Its keywords are width,"),
        (one(model=partial(CNN, pool="Max")), [], "Row \"mine\": There is no pool 'Max'. Use one of 'max', 'avg'"),
        (one(model=partial(models.wrn, depth=12, width=1)), [], "no WRN of depth 12"),
        (one(model=partial(models.mlp, width=4, depth=0)), [], "mlp's depth is 0"),
        (one(model=models.PNN), [], "Give it the method Grow"),
        ({"rows": [Row("mine", CNN, SGD, TINY)]}, [], "its published is a Benchmark"),
        ({"rows": []}, [], "has no rows"),
        (one() | {"claims": [Claim("so", "accuracy", "mine", "mine")]}, [], "no metric 'accuracy'"),
        (one() | {"columns": ["final"]}, [], "no column 'final'"),
        (one() | {"measures": [Measure("forgetting", len)]}, [], "is taken"),
        (one(method=methods.EWC), [], "missing a required argument: 'strength'"),
        (one(method=partial(methods.Replay, budget=0)), [], "Replay's budget is 0"),
        (one(training=replace(SGD, lr=-0.1)), [], 'Row "mine": lr is -0.1'),
        (one(training=replace(SGD, optimizer="Adam")), [], "no optimizer 'Adam'"),
        (one(), ["--classes-per-task", "1"], "a head of one class is always right"),
        (one(), ["--batch-size", "10000000000000000000"], "--batch-size is"),
        (one(), ["--lr-decay", "1e308"], "--lr-decay is"),
        (one(), ["--lr-decay", "1e25"], "lr_decay is 1e+25"),
        (one(), ["--threads", "10000000000"], "--threads is 10000000000. Make it a whole number from 1 to 1024"),
        (one(), ["--train-per-class", "1000000000"], "generated images are too many"),
        (one(), ["--image-size", "100000"], "two sides of up to"),
        (one(model=CNN), ["--set", "widht=2"], 'widht is nothing of the row "mine". It can set lr, batch_size,'),
        (one(model=CNN), ["--set", "width=1.5"], "needs a whole number, not '1.5'. It can set"),
        (one(model=CNN), ["--set", "bn=1"], "needs true or false"),
        (one(), ["--set", "shape=[3,8]"], "needs a tuple in brackets"),
        (one(model=lambda shape, heads, lr=1: CNN(shape, heads)), ["--set", "lr=1"], "training.lr or model.lr"),
        (one(), ["--set", "tasks=2,4"], "has 3 tasks, not 4"),
        (one(), ["--set", "lr"], "NAME=VALUE"),
        (one(), ["--set", "lr=1", "--lr", "2"], "both --set and --lr"),
        (one(), ["--set", "epochs=-1"], "epochs is -1"),
        (one(), ["--set", "optimizer=adam", "momentum=0.5"], "takes no momentum"),
        (one(), ["--search", "--set", "holdout=false"], "always tests on held-out images"),
        (one(), ["--log-with", "board"], "no tracker 'board'"),
    ],
)
def test_one_line(declared, given, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["x", "--out", str(tmp_path), "--seeds", "0", *given])
    with pytest.raises(SystemExit) as stopped:
        sweep.main(Table("exp_mine.py", None, **declared))
    [line] = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and message in line and not list(tmp_path.glob("records/*"))


def test_an_error_in_the_users_own_function_keeps_its_traceback(tmp_path):
    def broken(shape, heads):
        return int("wide")

    with pytest.raises(ValueError, match="invalid literal") as raised:
        run(tmp_path, of=Table("exp_mine.py", None, **one(model=broken)))
    assert raised.traceback[-1].name == "broken"


def test_a_claim_that_names_no_row_is_told(tmp_path, capsys):
    run(tmp_path, "--report-only", of=Table("exp_mine.py", None, ROWS, [Claim("So", "forgetting", "plain", "with bn")]))
    assert 'no row "with bn". Name a row such as "with BN"' in capsys.readouterr().err
