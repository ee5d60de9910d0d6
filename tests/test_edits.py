"""Quick edits: which runs a row keeps, what is said of the others, and what a report may replace."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial, wraps
from pathlib import Path

import pytest
import torch
from helpers import ENVIRONMENT, ROOT, ROWS, records, results, run, run_table, shades, smooth_net, table, watch_tasks

import common
import exp_table1
import same
from common import Method, Published
from continual_tables.messages import InputError
from continual_tables.storage import keys, store
from continual_tables.tables import plan, workers


def scaled(factor):
    class Scaled(Method):
        scale = factor

        def loss(self, batch):
            return self.scale * super().loss(batch)

    return Scaled


def only(method=Method, **changes):
    return table([replace(ROWS[0], method=method, **changes)])


def stop(run):
    if run.t == 1:
        raise KeyboardInterrupt


def test_twins_get_runs_of_their_own(tmp_path):
    @wraps(smooth_net.func)
    def dropped(shape, heads):
        net = smooth_net(shape, heads)
        net.body.append(torch.nn.Dropout(0.9))
        return net

    rows = [replace(ROWS[0], name=f"scale {factor}", method=scaled(factor)) for factor in (0, 2)]
    run(tmp_path, of=table([*ROWS, replace(ROWS[0], name="dropout", model=dropped), *rows]))
    assert len({str(accuracy) for accuracy, _ in results(tmp_path).values()}) == 5


EDITS = {
    "ten times the rate": ("common.py", "settings.lr * settings", "10 * settings.lr * settings", False),
    "batching": ("continual_tables/device/batches.py", "generator=self.rng) < 0.5", "generator=self.rng) < 0.1", False),
    "the held-out share": ("continual_tables/data/sources.py", '"test": 0.2', '"test": 0.3', False),
    "how often it saves": ("continual_tables/storage/recording.py", "= 120.0", "= 60.0", True),
    "a default": ("common.py", "lr_decay: float = 1.0", "lr_decay: float = 0.5", False),
    "an unused field": ("common.py", "    epochs: int\n", "    epochs: int\n    unused: int = 3\n", True),
    "a new model": ("models.py", "\ndef mlp(", "\n# Words.\ndef tiny():\n    pass\n\n\ndef mlp(", True),
}


def test_edits_to_the_shared_modules(tmp_path):
    """Each edit in its own copy of the modules, all imported by one process in turn."""
    for number, (file, old, new, _) in enumerate(EDITS.values()):
        shutil.copytree(ROOT / "continual_tables", tmp_path / str(number) / "continual_tables")
        for path in ROOT.glob("*.py"):
            shutil.copy(path, tmp_path / str(number))
        text = (ROOT / file).read_text(encoding="utf-8")
        assert text.count(old) == 1
        (tmp_path / str(number) / file).write_text(text.replace(old, new), "utf-8")
    program = f"""
import pathlib, sys
for folder in sorted(pathlib.Path().resolve().iterdir()):
    sys.path.insert(0, str(folder))
    import exp_table1
    from continual_tables.tables import plan
    found = plan.identifier()(exp_table1.ROWS[0])
    print(found.key, *found.older)
    for name in list(sys.modules):
        if name.partition(".")[0] in {["continual_tables", *(path.stem for path in ROOT.glob("*.py"))]}:
            del sys.modules[name]
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True
    )
    unedited = plan.identifier()(exp_table1.ROWS[0])
    found = [line.split() for line in done.stdout.splitlines()]
    assert [each == [unedited.key, *unedited.older] for each in found] == [e[-1] for e in EDITS.values()], done.stderr
    assert [len(each) for each in found] == [1 + e[-1] for e in EDITS.values()]  # nor does it get the runs of format 1


def from_variable():
    return float(os.environ.get("SCALE", 1))


def from_file():
    return json.loads(Path("scale.json").read_text())


def from_script():
    return runpy.run_path("scale.py")["scale"]


def reading(read):
    class Reading(Method):
        def loss(self, batch):
            return read() * super().loss(batch)

    return only(Reading)


def put(value, monkeypatch):
    monkeypatch.setenv("SCALE", value)
    Path("scale.json").write_text(value)
    Path("scale.py").write_text(f"scale = {value}")


@pytest.mark.parametrize(
    ("read", "name"), [(from_variable, "$SCALE"), (from_file, "scale.json"), (from_script, "scale.py")]
)
def test_what_a_run_reads_counts_and_each_version_keeps_its_runs(read, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    found = []
    for value in ("1.2345", "0", "1.2345"):
        put(value, monkeypatch)
        found.append(run(tmp_path, of=reading(read))[1]["rows"][0]["runs"])
    assert found[0] == found[2] and found[0][0]["accuracy"] != found[1][0]["accuracy"] and len(records(tmp_path)) == 2
    assert re.search(rf"have another \S*{re.escape(name)}", capsys.readouterr().out)
    assert "1.2345" not in json.dumps([record["identity"] for record in records(tmp_path).values()])


def test_a_cached_read_counts_for_every_run_that_uses_it_and_for_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put("2", monkeypatch)
    run(tmp_path, "--seeds", 0, 1, of=table([*reading(cache(from_file)).rows, ROWS[1]]))
    read = sorted((record["row"], list(record["identity"]["reads"])) for record in records(tmp_path).values())
    assert read == [("plain", ["scale.json"])] * 2 + [("with BN", [])] * 2


def test_a_checkpoint_of_other_reads_is_neither_resumed_nor_lost(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    put("2", monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers, "fit", watch_tasks(stop))
        run(tmp_path, of=reading(from_variable))
    for value, resumed in (("3", False), ("2", True)):
        put(value, monkeypatch)
        run(tmp_path, of=reading(from_variable))
        assert ("going on at task 2" in capsys.readouterr().out) == resumed


def test_a_file_that_changes_under_a_run_stops_it(tmp_path, monkeypatch):
    def edit(run):
        subprocess.run([sys.executable, "-c", f"open('scale.json', 'w').write('{run.t}.5')"], check=True)

    monkeypatch.chdir(tmp_path)
    put("2", monkeypatch)
    monkeypatch.setattr(workers, "fit", watch_tasks(edit))
    with pytest.raises(InputError, match=r'"plain" reads scale.json, which changed .* again'):
        run(tmp_path, of=reading(from_file))


def test_earlier_runs_stay_in_sight_and_can_be_taken_up(tmp_path, capsys):
    [before] = run(tmp_path, "--seeds", 0, 1, of=only(scaled(1)))[1]["rows"]
    [row] = run(tmp_path, "--report-only", "--lr", 0.1, "--adopt", of=only(scaled(1)))[1]["rows"]
    assert not row["runs"] and row["notes"][0].endswith("have lr 0.05 in place of 0.1.")
    [row] = run(tmp_path, "--report-only", of=only(scaled(2)))[1]["rows"]
    assert not row["runs"] and "other code (Scaled.scale). If that changes no result, --adopt" in row["notes"][0]

    run(tmp_path, "--adopt", "--report-only", of=only(scaled(2)))
    [row] = run(tmp_path, "--seeds", 0, 1, 2, of=only(scaled(2)))[1]["rows"]
    assert "3 runs, 2 stored, 1 to train" in capsys.readouterr().out and row["runs"][:2] == before["runs"]
    assert row["notes"] == ["Taken up by --adopt, from runs with other code (Scaled.scale)."]

    [row] = run(tmp_path, of=only(scaled(3)))[1]["rows"]
    assert 'Note: "plain": Earlier runs (seeds 2; ' in capsys.readouterr().out and not row["notes"]
    with pytest.raises(InputError, match="no runs beef"):
        run(tmp_path, "--adopt", "beef", of=only(scaled(3)))


def test_other_arguments_are_taken_up_only_by_their_key(tmp_path):
    run(tmp_path, of=only())
    [key], edited = [name[:16] for name in records(tmp_path)], only(model=partial(smooth_net, bn=True))
    [row] = run(tmp_path, "--adopt", "--report-only", of=edited)[1]["rows"]
    assert not row["runs"] and "model small_net(bn=False) in place of small_net(bn=True)" in row["notes"][0]
    assert run(tmp_path, "--adopt", key, "--report-only", of=edited)[1]["rows"][0]["runs"]


@pytest.mark.parametrize(
    ("name", "datasets", "named"),
    [("plain", ["mnist"], True), ("renamed", None, True), ("another row", ["mnist"], False)],
)
def test_earlier_runs_share_the_name_or_the_data(tmp_path, name, datasets, named):
    run(tmp_path, of=only())
    [(file, record)] = records(tmp_path).items()
    (tmp_path / "records" / file).unlink()
    settings = record["settings"] | {"lr": 0.5, "datasets": datasets or record["settings"]["datasets"]}
    store.write_record(tmp_path / "records" / ("0" * 16 + file[16:]), record | {"row": name, "settings": settings})
    notes = run(tmp_path, "--report-only", of=only())[1]["rows"][0]["notes"]
    assert ["lr 0.5 in place of 0.05" in note for note in notes] == [True] * named


def test_runs_in_another_precision_are_named(tmp_path):
    run(tmp_path, of=only())
    [(name, record)] = records(tmp_path).items()
    (tmp_path / "records" / name).unlink()
    store.write_record(tmp_path / "records" / name.replace("fp32", "bf16"), record | {"precision": "bf16"})
    assert "precision bf16 in place of fp32" in run(tmp_path, "--report-only", of=only())[1]["rows"][0]["notes"][0]


def test_a_folder_is_listed_from_its_records_alone(tmp_path, capsys):
    [row] = run(tmp_path, "--seeds", 0, 3, "--rows", "with BN", "--epochs", 1)[1]["rows"]
    capsys.readouterr()
    assert run_table(only(name="unrelated"), ["--list", "--out", str(tmp_path)]) == 0
    listed, mean = capsys.readouterr().out, f"{row['average_accuracy']['mean']:.1f} ±"
    wanted = ["with BN", "model=small_net", "epochs=1", "momentum=0.8", "0, 3", mean, row["runs"][0]["finished"][:10]]
    assert all(part in listed for part in wanted) and "scenario" not in listed


def test_two_folders_of_one_name_are_never_mixed(tmp_path):
    first, second = shades(tmp_path / "a/images"), shades(tmp_path / "b/images")
    (second / "train/c0/0.png").unlink()
    run(tmp_path, "--dataset", first, "--seeds", 0, of=only())
    run(tmp_path, "--dataset", second, "--seeds", 1, of=only())
    for folder, seeds in ((first, [0]), (second, [1]), (tmp_path / "gone/images", [1])):
        [row] = run(tmp_path, "--dataset", folder, "--seeds", 0, 1, "--report-only", of=only())[1]["rows"]
        assert [each["seed"] for each in row["runs"]] == seeds


def test_a_real_report_is_replaced_by_neither_a_smoke_run_nor_a_forgotten_flag(tmp_path):
    def reports():
        return {path.name: path.read_bytes() for path in tmp_path.glob("*.md")}

    run(tmp_path, "--preset", "smoke")
    run(tmp_path, "--epochs", 1)
    real = reports()
    run(tmp_path, "--epochs", 1, "--report-only")
    assert reports() == real and list(real) == ["tiny.md"]
    run(tmp_path, "--preset", "smoke")
    run(tmp_path, "--report-only")
    assert reports().keys() == {"tiny.md", "tiny-smoke.md", "tiny-report.md"} and real.items() <= reports().items()


def test_a_read_only_folder_is_reported_on(tmp_path, monkeypatch, capsys):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    given = ["--dataset", shades(tmp_path / "images"), "--rows", "plain"]
    [row] = run(out := tmp_path / "out", *given)[1]["rows"]
    shutil.rmtree(out / "cache")
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    monkeypatch.setattr(store.tempfile, "TemporaryFile", refuse)  # permissions would not hold for root
    capsys.readouterr()
    assert run(out, *given, "--report-only")[0] == 0
    assert f"{row['average_accuracy']['mean']:.1f}" in (said := capsys.readouterr().out) and "read-only" in said
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before


def test_data_parallel_runs_with_bn_are_another_experiment(tmp_path):
    quoted = table([replace(row, published=Published(1, (50, 1))) for row in ROWS])
    run(tmp_path, "--seeds", 1, of=quoted)
    for path in tmp_path.glob("records/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"processes": 2}))
    plain, bn = run(tmp_path, "--seeds", 1, "--report-only", "--data-parallel", of=quoted)[1]["rows"]
    assert plain["verdict"] and bn["verdict"] is None and "2 processes" in bn["departures"][0]
    run(tmp_path, "--seeds", 0, of=quoted)
    plain, bn = run(tmp_path, "--seeds", 0, 1, "--report-only", of=quoted)[1]["rows"]
    assert (len(plain["runs"]), len(bn["runs"])) == (2, 1)
    plain, bn = run(tmp_path, "--seeds", 0, 1, of=quoted)[1]["rows"]
    assert [each["processes"] for each in plain["runs"] + bn["runs"]] == [1, 2, 1, 1] and len(records(tmp_path)) == 5


def test_a_listed_definition_counts_by_its_first_digest_wherever_it_is_reached(monkeypatch):
    row, known = replace(ROWS[0], method=scaled(2)), same.digests({})
    before = plan.identifier()(row).key
    monkeypatch.setattr(common.Method, "new_hook", lambda self: None, raising=False)
    assert plan.identifier()(row).key != before
    added = [(digest, known[name]) for name, digest in same.digests(known).items() if digest != known[name]]
    pairs = keys.read_pairs
    monkeypatch.setattr(keys, "read_pairs", lambda path: pairs(path) + added)
    assert len(added) == 1 and plan.identifier()(row).key == before


def test_versions_agree_within_a_thousandth_of_how_far_the_weights_move():
    old = {kind: [[0, 0], [3, 4]] for kind in ("same", "rounded", "other", "broken", "gone")}
    new = {
        "same": [[], [3, 4]],
        "rounded": [[], [3, 4.004]],
        "other": [[], [3, 4.006]],
        "broken": [[], [3, float("nan")]],
    }
    assert same.differing(old, new) == ["other", "broken", "gone"]


def test_the_trials_of_same_py_train_rows_with_either_kind_of_pretrained_weights():
    names = ["online: frozen ViT-S with a discriminant, runs", "tree: small tree, CIFAR-100, runs"]
    frozen, tree = same.ask(str(ROOT), names)["moves"].values()
    assert frozen[0] == frozen[1] and tree[0] != tree[1]
