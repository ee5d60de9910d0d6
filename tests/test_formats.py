"""Files of older formats must open in every later version. Those in tests/format1 and format2 stay as they are."""

import importlib
import json
import lzma
import re
import runpy
import shutil
import tarfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, ROWS, TINY, records, run, same, shades, small_tree, start, table, watch_tasks

import exp_table9
import figures
import methods
import trees
from common import Method, fit, load_network
from continual_tables.storage import checkpoints, store
from continual_tables.tables import plan, workers
from continual_tables.tables.flags import parse

FOLDER = ROOT / "tests/format1"
SHIPPED = "fc60770433069a56"  # what commit 1ed90fa called the runs of MLP-128 there


@pytest.fixture
def folder(tmp_path):
    """A copy, since a file that is taken for damaged gets renamed."""
    return shutil.copytree(FOLDER, tmp_path / "format1")


def test_a_record_opens_whole(folder):
    found, stored = store.read_record(folder / "record.json"), json.loads((FOLDER / "record.json").read_text())
    assert stored.pop("settings").items() <= found["settings"].items() and stored.items() <= found.items()


def test_a_checkpoint_from_within_a_task_goes_on(folder):
    """It is replay with a memory of 7, after one epoch of the last task."""
    saved, method = checkpoints.load(folder / "checkpoint"), start(partial(methods.Replay, budget=7))
    before, weights = list(saved["log"]["accuracy"]), saved["net"]["heads.2.weight"].clone()
    assert (len(before), saved["epoch"], len(saved["method"]["images"])) == (2, 1, 7)
    accuracy = fit(method, saved)
    assert accuracy[:2] == before and len(accuracy[2]) == 3
    assert torch.cosine_similarity(method.run.net.heads[2].weight.flatten(), weights.flatten(), 0) > 0.8


def test_a_saved_tree_keeps_its_layout(tmp_path):
    """The smallest tree is 10 MB, so its options and its tensors' names and shapes stand in for the file."""
    tree = small_tree((3, 64, 64), [], batch_norm=True)
    tree.grow(2)
    trees.save(tree, tmp_path / "tree")
    with safetensors.safe_open(tmp_path / "tree", "pt") as file:
        names, metadata = file.keys(), file.metadata()
        layout = {name: file.get_slice(name).get_shape() for name in names}
    first = json.loads((FOLDER / "tree-layout.json").read_text())
    assert (first.pop("tree_format"), metadata["tree_format"]) == ("1", "2")
    assert json.loads(metadata["options"]) == first.pop("options") | {"names": [], "lda_weight": 1.0}
    assert layout == first


def test_a_saved_tree_opens_whole(tmp_path):
    """Its weights repeat 1/64 to 7/64, so that the file packs small."""
    (tmp_path / "tree").write_bytes(lzma.decompress((FOLDER / "tree.safetensors.xz").read_bytes()))
    tree = trees.load(tmp_path / "tree")
    assert (tree.classes, tree.parents) == ([2, 3], [-1, 0])
    assert all(torch.equal(p.flatten(), (torch.arange(p.numel()) % 7 + 1) / 64) for p in tree.parameters())


OTHER_START = torch.__version__ < "2.14"  # which wrote the files. Older ones draw another truncated normal


@pytest.fixture
def launch(folder, tmp_path, monkeypatch):
    """Runs a table on the output folder that commit 1ed90fa left. Returns the report's rows and the tasks trained."""
    data = shades(tmp_path / "shades")

    def launch(table, *flags, out=folder / "runs"):
        trained = []
        monkeypatch.setattr(workers, "fit", watch_tasks(lambda run: trained.append((run.seed, run.t, run.epoch))))
        return run(out, "--dataset", data, "--image-size", 4, *flags, of=table)[1]["rows"], trained

    return launch


def test_a_shipped_rows_record_and_checkpoint_are_taken_up_unasked(launch, folder, tmp_path):
    flags = ["--rows", "MLP-128", "--tasks", 2, "--epochs", 2, "--seeds", 0, 1]
    [row], trained = launch(exp_table9.TABLE, *flags)
    [unbroken], _ = launch(exp_table9.TABLE, *flags, out=tmp_path / "new")
    assert trained == [(1, 1, 1)] and not any("adopt" in note for note in row["notes"])
    assert OTHER_START or [each["accuracy"] for each in row["runs"]] == [each["accuracy"] for each in unbroken["runs"]]
    assert not list(folder.rglob("*.damaged-*"))


def test_a_users_own_record_and_checkpoint_are_offered(launch, tmp_path, capsys):
    table, flags = runpy.run_path(str(FOLDER / "exp_own.py"))["TABLE"], ["--classes-per-task", 2]
    [mine, lwf], _ = launch(table, *flags, "--report-only")
    assert not mine["runs"] and "the code of an earlier version" in mine["notes"][0] and "--adopt" in mine["notes"][0]
    [mine], trained = launch(table, *flags, "--rows", "mine", "--adopt")
    assert len(mine["runs"]) == 1 and not trained and mine["notes"][0].startswith("Taken up by --adopt")

    [key] = [key for key in re.findall(r"--adopt (\w+) goes on", " ".join(lwf["notes"])) if key != SHIPPED]
    [lwf], trained = launch(table, *flags, "--rows", "my LwF", "--adopt", key)
    [unbroken], _ = launch(table, *flags, "--rows", "my LwF", out=tmp_path / "new")
    assert trained == [(0, 1, 1)] and lwf["notes"][0].startswith("Taken up by --adopt")
    assert OTHER_START or lwf["runs"][0]["accuracy"] == unbroken["runs"][0]["accuracy"]


def test_a_users_run_that_collided_with_a_shipped_row_is_only_offered(launch, folder):
    [path] = folder.glob(f"runs/records/{SHIPPED}*")
    path.write_text(path.read_text().replace('"MLP-128"', '"dropout 0.9"'))
    flags = ["--rows", "MLP-128", "--tasks", 2, "--epochs", 2, "--report-only"]
    [row], _ = launch(exp_table9.TABLE, *flags)
    assert not row["runs"] and f'"dropout 0.9". If that changes no result, --adopt {SHIPPED}' in row["notes"][0]
    assert len(launch(exp_table9.TABLE, *flags, "--adopt", SHIPPED)[0][0]["runs"]) == 1


FORMAT_2 = ROOT / "tests/format2"


def test_every_shipped_row_keeps_its_keys():
    found = {}
    for script in sorted(ROOT.glob("exp_*.py")):
        table = importlib.import_module(script.stem).TABLE
        for entry in plan.entries(table, parse(table, [])):
            found |= {f"{table.name}: {entry.row.name}, {kind}": i.accepted for kind, i in entry.identities.items()}
    frozen = json.loads((FORMAT_2 / "keys.json").read_text())
    changed = [name for name in frozen if found[name] != frozen[name]]
    # These have other settings now: a decay, a larger reference batch and another default of `lda_weight`.
    others = ("table10: MLP", "tree: tree+ no task", *(f"defaults: tree+ no task label, weight {w}" for w in (0.1, 1)))
    others += ("table8: ResNet-18, A-GEM", "table8: ResNet-18 w/o GAP, A-GEM")
    assert changed == [name for name in frozen if name.startswith(others)]


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The user's table, with the folders that it wrote in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "write", lambda *_: [])
    shades(tmp_path / "shades")
    with tarfile.open(FORMAT_2 / "runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return runpy.run_path(str(FORMAT_2 / "exp_own.py"))["TABLE"]


@pytest.mark.parametrize(("out", "place"), [("within", "task 2, epoch 2"), ("between", "task 3, epoch 1")])
def test_checkpoints_of_format_2_end_as_the_unbroken_runs_did(out, place, own, tmp_path, capsys):
    status, _ = run(tmp_path / out, of=own)
    assert status == 0 and capsys.readouterr().out.count(f"going on at {place}") == 6
    unbroken = records(tmp_path / "finished")
    for name, record in records(tmp_path / out).items():
        assert record["accuracy"] == unbroken[name]["accuracy"] and "log" not in record, record["row"]
        assert record["curves"]["first task"] == unbroken[name]["curves"]["first task"]
        np.testing.assert_allclose(record["curves"]["epoch_loss"], unbroken[name]["curves"]["epoch_loss"], rtol=2e-3)


def test_records_of_format_2_are_shown_for_their_rows(own, tmp_path, capsys):
    before = records(tmp_path / "finished")
    run(tmp_path / "finished", of=own)
    run(tmp_path / "finished", "--rows", "A-GEM", "--set", "per_task=3", "width=5", of=own)
    [row] = run(tmp_path / "adopted", "--rows", "SI", of=own)[1]["rows"]
    assert capsys.readouterr().out.count(" 0 to train") == 3 and records(tmp_path / "finished") == before
    assert row["notes"][0].startswith("Taken up by --adopt, from runs with other code (SI.after_step")


def test_a_saved_network_gives_its_accuracies(own, tmp_path):
    [path] = tmp_path.glob("finished/models/*")
    loaded = load_network(path, own.rows[0], tmp_path)
    assert loaded.test() == records(tmp_path / "finished")[f"{path.stem}.json"]["accuracy"][-1]
    assert same(loaded.net, safetensors.torch.load_file(path))


class Prompted(Method):
    def __post_init__(self):
        self.prompt = torch.zeros(3, requires_grad=True)


class Reordering(methods.Replay):
    def batches(self, examples):
        return reversed(list(super().batches(examples)))


class Looking(Method):
    def begin(self):
        self.warm = Path("warm").exists()


@pytest.mark.parametrize(
    ("changes", "doubt"),
    [
        ({}, None),
        ({"method": partial(methods.Replay, budget=4)}, None),
        ({"method": Prompted}, "did not train the layers"),
        ({"method": partial(Reordering, budget=4)}, "another batch's images"),
        ({"method": Looking}, "which files there are"),
        ({"method": partial(methods.Replay, budget=4), "benchmark": replace(TINY, crop=True)}, "never cropped"),
        ({"model": partial(small_tree, batch_norm=True), "method": methods.GrowTree}, "stale BN"),
    ],
)
def test_a_record_of_format_2_that_may_be_wrong_is_only_offered(changes, doubt, tmp_path):
    mine = table([replace(ROWS[0], **changes)])
    run(tmp_path, "--tasks", 2, of=mine)
    [path] = tmp_path.glob("records/*")
    path.write_text(path.read_text().replace('"format": 3', '"format": 2'))
    [row] = run(tmp_path, "--tasks", 2, "--report-only", of=mine)[1]["rows"]
    assert (not row["runs"] and doubt in row["notes"][0]) if doubt else row["runs"]
    assert run(tmp_path, "--tasks", 2, "--report-only", "--adopt", *[path.name[:16]] * bool(doubt), of=mine)[1]["rows"][
        0
    ]["runs"]
