import json
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers import ROWS, SGD, records, results, run, small_net, table, watch_tasks

import common
import models
import sweep
from continual_tables.data import sources
from continual_tables.messages import InputError
from continual_tables.storage import checkpoints
from continual_tables.tables import flags, progress, variations, workers


@pytest.fixture
def tasks_trained(monkeypatch):
    """A list that gains the number of each task whose training starts."""
    started = []
    monkeypatch.setattr(workers, "fit", watch_tasks(lambda run: started.append(run.t)))
    return started


def interrupt_after_a_task(out, monkeypatch, *more):
    save = checkpoints.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(checkpoints, "save", save_and_stop)
        patch.setattr(sys, "argv", ["x", "--out", str(out), "--seeds", "0", "--threads", "1", "--rows", "plain", *more])
        sweep.main(table())
    assert stopped.value.code == 130
    return next(out.glob("work/*.checkpoint"))


def test_a_row_alone_equals_the_row_in_a_sweep_and_leaves_no_checkpoint(tmp_path, capsys):
    _, together = run(tmp_path / "a", "--seeds", 1, 0)
    assert "4 runs, 0 stored, 4 to train. Device: cpu" in capsys.readouterr().out
    run(tmp_path / "b", "--rows", "WITHbn")
    assert len(results(tmp_path / "b")) == 1 and results(tmp_path / "b").items() <= results(tmp_path / "a").items()
    assert [[r["seed"] for r in row["runs"]] for row in together["rows"]] == [[0, 1], [0, 1]]
    assert {path.suffix for path in (tmp_path / "a/work").iterdir()} <= {".lock"}


def test_runs_are_shared_between_tables_and_never_stale(tmp_path, tasks_trained):
    run(tmp_path, "--rows", "plain")
    first = records(tmp_path)
    run(tmp_path, "--tasks", 3, of=replace(table([replace(ROWS[0], name="renamed")]), script="exp_other.py"))
    assert records(tmp_path) == first and tasks_trained == [0, 1, 2]
    run(tmp_path, "--rows", "plain", "--lr", 0.01)
    run(tmp_path, of=table([replace(ROWS[0], model=partial(models.mlp, width=3))]))
    assert len(records(tmp_path)) == 3 and first.items() <= records(tmp_path).items()


def test_other_data_under_one_name_is_another_run_and_report_only_takes_the_newest(tmp_path, monkeypatch):
    run(tmp_path, "--rows", "plain")
    generated = sources.generated
    monkeypatch.setattr(sources, "generated", lambda classes, train, test, *_: generated(classes, train, test, 7))
    _, newer = run(tmp_path, "--rows", "plain")
    _, stored = run(tmp_path, "--report-only")
    assert len(records(tmp_path)) == 2 and stored["rows"][0] == newer["rows"][0]
    assert (stored["rows"][1]["verdict"], stored["rows"][1]["params"]) == ("not run", 112 + 8 + 3 * 74)


def test_ctrl_c_says_how_to_go_on_and_the_same_command_does(tmp_path, monkeypatch, capsys, tasks_trained):
    interrupt_after_a_task(tmp_path / "a", monkeypatch)
    assert capsys.readouterr().err.strip().endswith("run the same command to go on.")
    run(tmp_path / "a", "--rows", "plain")
    assert tasks_trained == [0, 1, 2]
    run(tmp_path / "b", "--rows", "plain")
    assert results(tmp_path / "a") == results(tmp_path / "b")


def test_a_run_that_goes_on_in_another_way_says_so(tmp_path, monkeypatch):
    interrupt_after_a_task(tmp_path, monkeypatch)
    interrupt_after_a_task(tmp_path, monkeypatch)  # the same way, which needs no note
    before = str(torch.__version__)
    monkeypatch.setattr(torch, "__version__", "9.0")
    [row] = run(tmp_path, "--rows", "plain", "--threads", 2)[1]["rows"]
    assert row["notes"] == [
        f"Seed 0 went on at task 3, epoch 1, with a change of threads from 1 to 2, and of torch from {before} to 9.0."
    ]


@pytest.mark.parametrize("again", [[], ["--rerun"]])
def test_a_stopped_rerun_goes_on_and_keeps_the_old_record_until_then(again, tmp_path, monkeypatch, tasks_trained):
    run(tmp_path, "--rows", "plain")
    before, values = records(tmp_path), results(tmp_path)
    interrupt_after_a_task(tmp_path, monkeypatch, "--rerun")
    assert records(tmp_path) == before
    run(tmp_path, "--rows", "plain", *again)
    assert tasks_trained == [0, 1, 2] * 2 and records(tmp_path) != before and results(tmp_path) == values
    run(tmp_path, "--rows", "plain", "--rerun")
    assert tasks_trained == [0, 1, 2] * 3


@pytest.mark.parametrize("pattern", ["*.pt", "index.json"])
def test_a_damaged_checkpoint_is_set_aside(pattern, tmp_path, monkeypatch, capsys, tasks_trained):
    path = next(interrupt_after_a_task(tmp_path, monkeypatch).glob(pattern))
    path.write_bytes(path.read_bytes()[:-2] + b"!!")
    assert run(tmp_path, "--rows", "plain")[0] == 0 and tasks_trained == [0, 0, 1, 2]
    assert "is damaged" in capsys.readouterr().err and len(list(tmp_path.glob("work/*.damaged-*"))) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: "",
        lambda record: "[]",
        lambda record: json.dumps(record | {"accuracy": record["accuracy"][:2]}),
        lambda record: json.dumps(record | {"accuracy": [[1], [2, "x"], [3, 4, 5]]}),
        lambda record: json.dumps({key: value for key, value in record.items() if key != "processes"}),
    ],
)
def test_a_damaged_record_is_set_aside(damage, tmp_path, capsys):
    run(tmp_path, "--rows", "plain")
    before, [(name, record)] = results(tmp_path), records(tmp_path).items()
    (tmp_path / "records" / name).write_text(damage(record))
    run(tmp_path, "--rows", "plain")
    assert results(tmp_path) == before and "is damaged" in capsys.readouterr().err
    assert next(tmp_path.glob("records/*.damaged-*")).read_text() == damage(record)


def test_a_newer_record_is_left_alone(tmp_path):
    run(tmp_path, "--rows", "plain")
    [(name, record)] = records(tmp_path).items()
    (tmp_path / "records" / name).write_text(json.dumps(record | {"format": 4}))
    with pytest.raises(InputError, match=r"format 4.*Update"):
        run(tmp_path, "--rows", "plain")
    assert records(tmp_path)[name]["format"] == 4


def test_failed_runs_are_recorded_and_the_others_go_on(tmp_path, monkeypatch, tasks_trained):
    wild = replace(ROWS[0], name="wild", model=partial(models.mlp, width=8), training=replace(SGD, lr=1e30))
    mixed = table([wild, *ROWS])

    def greedy(run):
        if run.t == 1 and run.batch_norm:
            torch.empty(2**60, dtype=torch.uint8)

    with monkeypatch.context() as patch:
        patch.setattr(workers, "fit", watch_tasks(greedy))
        status, summary = run(tmp_path, of=mixed)
    causes = [[failure["cause"][:13] for failure in row["failed"]] for row in summary["rows"]]
    assert status == 1 and causes == [["diverged in e"], [], ["out of memory"]] and len(summary["rows"][1]["runs"]) == 1
    tasks_trained.clear()
    status, summary = run(tmp_path, of=mixed)  # memory may be free now, but a divergence would repeat itself
    assert status == 1 and tasks_trained == [1, 2] and [len(row["runs"]) for row in summary["rows"]] == [0, 1, 1]


def test_a_diverged_run_keeps_its_finished_tasks_out_of_the_means(tmp_path, monkeypatch):
    def spoil(run):
        if run.t == 2:
            run.parameters[0].data.fill_(torch.nan)

    run(tmp_path / "whole", "--rows", "plain")
    monkeypatch.setattr(workers, "fit", watch_tasks(spoil))
    [row] = run(tmp_path / "spoilt", "--rows", "plain")[1]["rows"]
    [whole], [spoilt] = (records(tmp_path / name).values() for name in ("whole", "spoilt"))
    assert spoilt["status"] == "diverged" and spoilt["accuracy_so_far"] == whole["accuracy"][:2] and "seconds" in spoilt
    assert not row["runs"] and row["average_accuracy"]["mean"] is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["--rows", "with B"], 'Did you mean "with BN"'),
        (["--epochs", "0"], "--epochs is 0. Make it a whole number from 1"),
        (["--lr", "-1"], "--lr is -1.0. Make it a number from"),
        (["--lr", "nan"], "--lr is nan"),
        (["--seeds", "-1"], "a seed is -1. Make it a whole number from 0"),
        (["--tasks", "4"], "has 3 tasks, not 4"),
        (["--classes-per-task", "7"], "6 classes, too few for a task"),
        (["--image-size", "2"], "does not take 3×2×2 images"),
        (["--dataset", "cifar1000"], "neither a folder nor one of"),
        (["--out", "file/below"], "Cannot write to file/below"),
    ],
)
def test_bad_input_gets_one_line_before_any_training(given, message, tmp_path, monkeypatch, capsys, tasks_trained):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["x", *given])
    with pytest.raises(SystemExit) as stopped:
        sweep.main(table())
    [line] = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2 and message in line and not tasks_trained


def test_rows_by_name_and_glob_and_flags_over_presets():
    rows = [replace(ROWS[0], name=name) for name in ("CNN x1", "CNN x16", "CNN x4 [a]", "ViT")]
    assert [row.name for row in flags.select(rows, ["vit", "cnn×1"])] == ["CNN x1", "ViT"]
    assert [row.name for row in flags.select(rows, ["CNN x1*", "CNN x4 [a]"])] == ["CNN x1", "CNN x16", "CNN x4 [a]"]
    given = flags.parse(table(quick={"epochs": 3, "tasks": 2}), ["--preset", "quick", "--epochs", "7"])
    assert (given.epochs, given.tasks, given.seeds, flags.parse(table(), []).seeds) == (7, 2, [0], [0, 1, 2, 3, 4])


def test_a_search_picks_the_best_on_held_out_images_and_resumes(tmp_path, capsys, tasks_trained):
    searched = table(
        [replace(ROWS[0], model=partial(models.mlp, width=8))], grid={"lr": (1e-6, 0.01, 1e30), "epochs": (1, 9)}
    )
    status, summary = run(tmp_path, "--search", "--epochs", 4, of=searched)
    done, said = (
        [record for record in records(tmp_path).values() if record["status"] == "done"],
        capsys.readouterr().out,
    )
    best_first = sorted(done, key=lambda record: -common.average_accuracy(record["accuracy"]))
    scores = {record["row"]: common.average_accuracy(record["accuracy"]) for record in done}
    assert status == 0 and summary["candidates"] == scores | {"plain, lr=1e+30": None}
    assert list(summary["candidates"]) == [f"plain, lr={lr}" for lr in (0.05, 1e-6, 0.01, 1e30)]
    assert [row["average_accuracy"]["mean"] for row in summary["rows"]] == [scores[r["row"]] for r in best_first]
    assert said.endswith(f"--rows plain --set {summary['rows'][0]['name'].removeprefix('plain, ')}\n")
    assert [record["test_images"] for record in done] == [6] * 3  # one of each class's nine training images
    tasks_trained.clear()
    assert run(tmp_path, "--search", "--epochs", 4, of=searched)[1] == summary and not tasks_trained


def test_a_search_whose_every_axis_is_fixed_gives_a_command_without_values(tmp_path, capsys):
    run(tmp_path, "--search", "--lr", 0.01, "--rows", "plain", of=table(grid={"lr": (0.1, 0.2)}))
    assert capsys.readouterr().out.endswith("--lr 0.01 --rows plain\n")


def test_a_search_has_no_notes_on_published_numbers(tmp_path):
    impossible = common.Published(None, (10, None), (0, None), (90, None))
    rows = [replace(ROWS[0], published=impossible, note="A misprint."), replace(ROWS[1], note="Ours.")]
    _, summary = run(tmp_path, "--search", "--epochs", 1, of=table(rows, grid={"lr": (0.05,)}))
    held_out = "Tested on held-out training images."
    assert [row["notes"] for row in summary["rows"]] == [[held_out], ["Ours.", held_out]]


def test_the_papers_grids_have_their_sizes():
    import exp_table3
    import exp_table7
    import exp_tree

    for script, name, size in [
        (exp_table3, "MLP-128", 48),
        (exp_table7, "CNN x4", 160),
        (exp_table7, "CNN x3", 64),
        (exp_tree, "replay, CIFAR-100", 36),
    ]:
        [row], given = flags.select(script.ROWS, [name]), flags.parse(script.TABLE, ["--search"])
        assert len(variations.points_for(script.TABLE, row, row, given)[1]) == size


def test_cheap_runs_go_first(tmp_path):
    run(tmp_path, of=table([replace(ROWS[0], model=small_net, training=replace(SGD, epochs=9), name="long"), ROWS[0]]))
    assert [r["row"] for r in sorted(records(tmp_path).values(), key=lambda r: r["finished"])] == ["plain", "long"]


def test_the_time_left_weighs_each_run_by_its_cost():
    jobs = [
        SimpleNamespace(cost=100, label="a"),
        SimpleNamespace(cost=900, label="b"),
        SimpleNamespace(cost=50, label="c"),
    ]
    assert progress.status(jobs, [0.25, 0, 0], [0.25, 0, 0], elapsed=10) == "0/3 runs; starting"
    # 50 + 50 in 10 s, and 25 + 900 to go.
    assert progress.status(jobs, [0.25, 0, 0], [0.75, 0, 1], elapsed=10) == "1/3 runs; about 0:01:32 left; a at 75%"
    assert "about 3 days, 0:00:00 left" in progress.status(jobs[:1], [0], [0.25], elapsed=86_400)
