"""From Python, saved networks, sweeps, searches, backbones, trackers, measures and exp_why.py."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import (
    ENVIRONMENT,
    ROOT,
    ROWS,
    SGD,
    TINY,
    blocks,
    logged,
    records,
    run,
    run_table,
    same,
    small_tree,
    start,
    table,
    watch_tasks,
)
from hypothesis import given
from hypothesis import strategies as st

import common
import exp_why
import figures
import methods
import models
from common import Claim, Column, Measure, Row, Table, Training, backbone_row, evaluate, fit, learn, load_network
from continual_tables.data import sources, weights
from continual_tables.messages import InputError, as_text
from continual_tables.tables import preview, variations, workers

MLP = replace(ROWS[0], name="mlp", model=partial(models.mlp, width=4))


def test_learn_gives_the_scripts_matrix_on_standard_input_and_writes_nothing(tmp_path):
    program = "import common, helpers; print(common.learn(helpers.ROWS[1], seed=1, threads=1).accuracy)"
    done = subprocess.run(
        [sys.executable, "-"], input=program, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert "with BN: 100%" in done.stderr and not list(tmp_path.iterdir())
    assert json.loads(done.stdout) == run(tmp_path, "--seeds", 1)[1]["rows"][1]["runs"][0]["accuracy"]


TREE = Row(
    "tree", partial(small_tree, batch_norm=True), Training(1e-3, 8, 1), None, replace(TINY, tasks=2), methods.GrowTree
)


@pytest.mark.parametrize(
    ("row", "given"), [(ROWS[1], ["--tasks", 2]), (MLP, ["--set", "width=6", "scenario=class"]), (TREE, [])]
)
def test_a_stored_run_is_trained_again_for_its_network_which_gives_its_accuracies(row, given, tmp_path, capsys):
    [before] = run(tmp_path, *given, of=table([row]))[1]["rows"][0]["runs"]
    for _ in range(2):
        run(tmp_path, *given, "--save-models", of=table([row]))
    said, path = capsys.readouterr().out, tmp_path / f"models/{before['id']}.safetensors"
    assert said.count("are trained again for it: 1") == said.count("1 stored, 0 to train") == 1
    loaded = load_network(path, row, tmp_path)
    assert loaded.test() == before["accuracy"][-1] and loaded.classes == before["classes"]
    assert same(load_network(path, row).net, loaded.net)
    run(tmp_path, *given, "--rerun", of=table([row]))
    assert same(load_network(path, row).net, load_network(path.with_suffix(".replaced"), row).net)


def test_a_network_of_another_row_or_a_damaged_one_is_refused(tmp_path):
    run(tmp_path, "--save-models", "--rows", "plain")
    [path] = tmp_path.glob("models/*")
    with pytest.raises(InputError, match="cannot be called"):
        load_network(path, replace(MLP, model=models.PNN))
    with pytest.raises(InputError, match="does not fit"):
        load_network(path, MLP)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        load_network(path, ROWS[0])


def test_a_stored_run_is_trained_again_for_its_tree(tmp_path):
    rows = table([replace(TREE, weights="none"), ROWS[0]])
    run(tmp_path, of=rows)
    run(tmp_path, "--save-trees", of=rows)
    assert len(list(tmp_path.glob("trees/*"))) == len(list(tmp_path.glob("records/*.replaced"))) == 1


def test_a_sweep_equals_rows_written_by_hand(tmp_path, capsys):
    two = Table(
        "exp_tiny.py",
        None,
        [MLP, replace(MLP, name="slow", training=replace(SGD, epochs=1))],
        [Claim("So", "forgetting", "mlp", "slow")],
    )
    summary = run(tmp_path, "--set", "width=8,2", "momentum=0.5", "std=[2,2,2]", of=two)[1]
    assert [row["name"] for row in summary["rows"]] == [
        "mlp, width=8",
        "mlp, width=2",
        "slow, width=8",
        "slow, width=2",
    ]
    assert [claim["text"] for claim in summary["claims"]] == ["So, width=8", "So, width=2"]
    assert (tmp_path / "tiny-against-width.png").exists()
    means = [f"{row['average_accuracy']['mean']:.1f}" for row in summary["rows"]]
    grid = ["Average accuracy & width=8 & width=2", f"mlp & {means[0]} & {means[1]}", f"slow & {means[2]} & {means[3]}"]
    assert all(line in (tmp_path / "tiny.tex").read_text() for line in grid)
    by_hand = Row("x", partial(models.mlp, width=2), replace(SGD, momentum=0.5), benchmark=replace(TINY, std=(2, 2, 2)))
    assert run(tmp_path, of=table([by_hand]))[1]["rows"][0]["runs"] == summary["rows"][1]["runs"]
    [panel, _] = figures.against_settings(summary)["against-width"].axes
    means = [row["average_accuracy"]["mean"] for row in summary["rows"]]
    assert panel.lines[0].get_xydata().tolist() == [[2, means[1]], [8, means[0]]]
    assert not (tmp_path / "tiny-against-width.png").exists()  # The second table has replaced the first.


VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(["max", "a/b.c"])


@given(VALUES | st.lists(VALUES, min_size=1, max_size=3).map(tuple))
def test_a_value_is_read_as_it_is_written(value):
    [text] = variations.parse([f"x={as_text(value)}"])["x"]
    assert variations._convert(text, variations.Any) == value


def test_none_is_a_norm_and_no_pool():
    row = replace(MLP, model=partial(models.cnn, width=1, bn=True, pool="max"))
    assert [variations._values(row, name, ["none"]) for name in ("norm", "pool")] == [["none"], [None]]


def test_a_search_of_a_methods_setting_ends_with_the_command_for_its_winner(tmp_path, capsys):
    searched = table([replace(MLP, method=partial(methods.EWC, strength=1, images=4))])
    summary = run(tmp_path, "--search", "--set", "strength=0,5", "epochs=1", "--tasks", 2, of=searched)[1]
    said, scores = capsys.readouterr().out, summary["candidates"]
    assert list(scores) == [f"mlp, strength={strength}" for strength in (1, 0, 5)]
    assert all(r["settings"]["holdout"] and r["settings"]["epochs"] == 1 for r in records(tmp_path).values())
    assert run_table(searched, shlex.split(said.splitlines()[-1])[3:]) == 0
    tested = [r for r in records(tmp_path).values() if not r["settings"]["holdout"]]
    assert {(r["tasks"], r["settings"]["epochs"], r["identity"]["method"]) for r in tested} == {
        (2, 1, f"EWC(images=4, strength={float(max(scores, key=scores.get)[-1])})")
    }


@pytest.mark.parametrize(
    ("norm", "plain"),
    [
        ("batch", lambda x: F.batch_norm(x, None, None, training=True)),
        ("group", lambda x: F.group_norm(x, 8)),
        ("layer", lambda x: F.layer_norm(x, x.shape[1:])),
        ("instance", F.instance_norm),
        ("none", lambda x: x),
    ],
)
def test_each_norm_is_the_one_of_its_name_in_every_family(norm, plain):
    x, net = torch.rand(4, 3, 32, 32), models.cnn((3, 32, 32), [2], 1, bn=True, norm=norm, activation="gelu")
    torch.testing.assert_close(net.body[0](x), F.gelu(plain(net.body[0][0](x))), atol=1e-5, rtol=0)
    for family in (
        partial(models.mlp, width=16),
        partial(models.resnet, depth=18),
        partial(models.wrn, depth=10, width=1),
    ):
        with torch.device("meta"):
            kinds = {type(module).__name__ for module in family((3, 32, 32), [2], norm=norm).modules()}
        assert any("BatchNorm" in kind for kind in kinds) == (norm == "batch")
        assert any("Norm" in kind for kind in kinds) == (norm != "none")


def test_dropout_drops_its_share():
    features = models.mlp((1, 2, 2), [2], 4000, 1, activation="tanh", dropout=0.3).body(torch.ones(1, 1, 2, 2))
    assert (features == 0).float().mean().item() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(
    "name", ["torchvision/squeezenet1_1", "torchvision/shufflenet_v2_x0_5", "timm/test_resnet.r160_in1k"]
)
def test_a_frozen_backbone_keeps_the_weights_that_it_is_given_and_they_count(name, tmp_path):
    library, _, architecture = name.partition("/")
    row = backbone_row(
        "b", name, replace(SGD, epochs=1), frozen=True, benchmark=replace(TINY, tasks=2, test_per_class=2)
    )
    assert row.benchmark.shape[1] == (160 if library == "timm" else 224) and len(row.benchmark.mean) == 3
    for file in "ab":
        source = (timm.create_model if library == "timm" else torchvision.models.get_model)(architecture)
        (tmp_path / file).mkdir()
        torch.save(source.state_dict(), tmp_path / file / "w.pth")
        run(tmp_path, "--weights", tmp_path / file / "w.pth", "--image-size", 32, "--save-models", of=table([row]))
    newest = max(tmp_path.glob("models/*"), key=lambda path: path.stat().st_mtime_ns)
    body = load_network(newest, row).net.body[0].state_dict()
    assert len(records(tmp_path)) == 2 and same(body, {key: source.state_dict()[key] for key in body})


def test_a_backbone_without_timm_or_of_no_name_gets_one_line(monkeypatch):
    with pytest.raises(InputError, match="no backbone"):
        backbone_row("b", "resnet18", SGD)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        backbone_row("b", "timm/resnet18", SGD)


def test_tensorboard_has_each_point_once_after_a_resume(tmp_path, monkeypatch):
    def stop(run):
        if run.t == 2:
            raise KeyboardInterrupt

    given = ["--rows", "plain", "--log-with", "tensorboard"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers, "fit", watch_tasks(stop))
        run(tmp_path, *given)
    [done], [log] = run(tmp_path, *given)[1]["rows"][0]["runs"], logged(tmp_path)
    np.testing.assert_allclose(log["loss"], [[1000 * at, loss] for at, loss in done["curves"]["epoch_loss"]], rtol=1e-6)
    assert log["accuracy/task 1"] == [[1000 * (t + 1), after[0]] for t, after in enumerate(done["accuracy"])]
    assert len(log["loss"]) == 6 and (tmp_path / "tiny-loss.png").exists()


def vandal(method):
    run = method.run
    accuracy = evaluate(method, run.tasks[0])
    run.net.train()(torch.rand(4, 3, 8, 8), 0).sum().backward()
    run.optimizer.step()
    run.net.body[0].requires_grad_(False)
    np.random.rand(), torch.rand(1, generator=run.feed.rng), method.state.clear()
    return accuracy


def test_measuring_never_changes_the_training():
    measured, plain = (start(partial(methods.Replay, budget=5)) for _ in "ab")
    log = fit(measured, measures=[Measure("task", vandal), Measure("step", vandal, every=5)])
    assert log == fit(plain) and same(measured.run.net, plain.run.net)
    assert measured.run.curves["task"] == [[t + 1, after[0]] for t, after in enumerate(log)]
    assert [at for at, _ in measured.run.curves["step"]] == [0.5, 1, 1.5, 2, 2.5, 3]


def test_a_run_is_trained_again_for_a_measure_and_not_for_a_column(tmp_path, capsys):
    def trained(*measures, columns=(), claims=()):
        capsys.readouterr()
        summary = run(
            tmp_path, "--seeds", 0, 1, of=Table("exp_tiny.py", None, ROWS, claims, columns=columns, measures=measures)
        )[1]
        return int(re.search(r"(\d+) to train", capsys.readouterr().out)[1]), summary

    size, double = Measure("size", lambda m: len(m.run.net.body) + m.run.t), Measure("size", lambda m: 2 * m.run.t)
    assert [trained(*measures)[0] for measures in ([], [size], [double], [size], [])] == [4, 4, 4, 0, 0]
    last = Column("last", lambda record: record["curves"]["size"][-1][1])
    count, summary = trained(size, columns=[last], claims=[Claim("BN adds layers", "size", "plain", "with BN")])
    assert count == 0 and [(row["size"]["mean"], row["last"]["mean"]) for row in summary["rows"]] == [(4, 5), (6, 7)]
    assert summary["claims"][0]["verdict"] == "holds" and (tmp_path / "tiny-curve-size.png").exists()


def test_class_incremental_columns_worked_by_hand(tmp_path):
    matrix, sizes = [[80], [60, 90], [50, 70, 100]], [2, 1, 1]
    assert common.final_accuracy(matrix, sizes) == 67.5 and common.backward_transfer(matrix) == -25
    assert common.incremental_accuracy(matrix, sizes) == (80 + 70 + 67.5) / 3
    given = ["--set", "scenario=class", "first_task=4", "class_order=[5,4,3,2,1,0]", "--seeds", 0, 1]
    [row] = run(tmp_path, *given, of=table([MLP], columns=["final_accuracy"]))[1]["rows"]
    assert [each["classes"] for each in row["runs"]] == [[["2", "3", "4", "5"], ["0", "1"]]] * 2
    ends = [each["accuracy"][-1] for each in row["runs"]]
    assert row["final_accuracy"]["mean"] == pytest.approx(np.mean([(2 * first + second) / 3 for first, second in ends]))


def test_the_class_order_of_seed_1993_is_the_usual_one():
    benchmark = replace(common.SPLIT_CIFAR100, class_order=1993)
    assert common.make_tasks(benchmark, [sources.generated(100, 1, 1)], 7)[0].names == ("8", "23", "56", "68", "78")


class Spoiling(common.Method):
    """Learns the first task, and then spoils the network in one known way."""

    def begin(self):
        self.run.net.body.requires_grad_(self.run.t == 0)

    @torch.no_grad()
    def end(self):
        bn, last = self.run.net.body[1], self.run.net.body[-1]
        if self.run.t == 0:
            self.statistics = {name: value.clone() for name, value in bn.state_dict().items()}
            return
        bn.load_state_dict(self.statistics)
        if self.how == "Stale BN":
            bn.running_mean += 1000
        elif self.how == "Misfit head":
            last.weight.copy_(torch.linalg.qr(torch.randn(16, 16))[0] @ last.weight)
            last.bias.zero_()
        else:
            last.weight.zero_()


@pytest.mark.parametrize("how", exp_why.PARTS)
def test_the_split_where_the_answer_is_known(how):
    def net(shape, heads):
        layers = [torch.nn.Flatten(), torch.nn.BatchNorm1d(192), torch.nn.Linear(192, 16)]
        return models.classifier(torch.nn.Sequential(*layers), shape, heads)

    benchmark = replace(TINY, classes=10, classes_per_task=5, train_per_class=200, test_per_class=100)
    row = Row("", net, Training(0.02, 50, 5), None, benchmark, type("Spoilt", (Spoiling,), {"how": how}))
    result = learn(row, measures=exp_why.MEASURES, threads=1)
    parts = {name: exp_why.part(name, vars(result)) for name in exp_why.PARTS}
    lost = result.accuracy[0][0] - result.accuracy[1][0]
    assert lost > 30 and sum(parts.values()) == pytest.approx(lost)
    assert parts == pytest.approx({name: lost if name == how else 0 for name in parts}, abs=5)
    assert how == "Lost features" or parts["Lost features"] == 0


def test_the_manuals_examples(tmp_path, monkeypatch):
    """On a few generated images, in the page's order."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "read", lambda name, *_: sources.generated(10 if name == "mnist" else 100, 2, 1))
    monkeypatch.setattr(weights, "load", lambda *_: None)
    monkeypatch.setattr(figures, "write", lambda *_: [])
    monkeypatch.setattr(preview, "show", lambda *_: None)
    seen = []
    for kind, text in [*blocks("start.md"), *blocks("research.md")]:
        scripts = [(tmp_path / "exp_mine.py", ["--seeds", "0"])]
        (tmp_path / "exp_mine.py").write_text(text.replace("every=50", "every=1"))
        if kind == "sh":
            scripts = [(ROOT / words[2], words[3:]) for words in map(shlex.split, text.splitlines())]
        for script, words in scripts:
            monkeypatch.setattr(sys, "argv", [str(script), *words, "--epochs", "1"])
            try:
                seen.append(runpy.run_path(str(script), run_name="__main__")["result"].accuracy)
            except SystemExit as stopped:
                assert stopped.code == 0, words
    assert [len(accuracy) for accuracy in seen] == [3]
    assert sum("Task 1 at its lowest" in record["curves"] for record in records(tmp_path / "runs").values()) == 2
