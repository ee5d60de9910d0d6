"""Files of format 1 must open in every later version. Those in tests/format1 are never written again."""

import importlib
import inspect
import json
import lzma
import operator
import re
import runpy
import shutil
from functools import partial

import pytest
import safetensors
import torch
from helpers import CPU, ROOT, run, shades, small_tree, start, watch_tasks

import exp_table9
import methods
import store
import sweep
import trees
from common import train

FOLDER = ROOT / "tests/format1"
SHIPPED = "fc60770433069a56"  # what release 0.1 called the runs of MLP-128 there


@pytest.fixture
def folder(tmp_path):
    """A copy, since a file that is taken for damaged gets renamed."""
    return shutil.copytree(FOLDER, tmp_path / "format1")


def test_a_record_opens_whole(folder):
    assert store.read_record(folder / "record.json") == json.loads((FOLDER / "record.json").read_text())


def test_a_checkpoint_from_within_a_task_goes_on(folder):
    """It is replay with a memory of 7, after one epoch of the last task."""
    saved, method = store.load_checkpoint(folder / "checkpoint", CPU.device), start(partial(methods.Replay, budget=7))
    before, weights = list(saved["log"]["accuracy"]), saved["net"]["heads.2.weight"].clone()
    assert (len(before), saved["epoch"], len(saved["method"]["images"])) == (2, 1, 7)
    accuracy = train(method, saved)["accuracy"]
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
    layout |= {"tree_format": metadata["tree_format"], "options": json.loads(metadata["options"])}
    assert layout == json.loads((FOLDER / "tree-layout.json").read_text())


def test_a_saved_tree_opens_whole(tmp_path):
    """Its weights repeat 1/64 to 7/64, so that the file packs small."""
    (tmp_path / "tree").write_bytes(lzma.decompress((FOLDER / "tree.safetensors.xz").read_bytes()))
    tree = trees.load(tmp_path / "tree")
    assert (tree.classes, tree.parents) == ([2, 3], [-1, 0])
    assert all(torch.equal(p.flatten(), (torch.arange(p.numel()) % 7 + 1) / 64) for p in tree.parameters())


OTHER_START = torch.__version__ < "2.14"  # which wrote the files. Older ones draw another truncated normal


@pytest.fixture
def launch(folder, tmp_path, monkeypatch):
    """Runs a table on the output folder that release 0.1 left. Returns the report's rows and the tasks trained."""
    data = shades(tmp_path / "shades")

    def launch(table, *flags, out=folder / "runs"):
        trained = []
        monkeypatch.setattr(sweep, "train", watch_tasks(lambda run: trained.append((run.seed, run.t, run.epoch))))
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
    assert not mine["runs"] and "the code of release 0.1" in mine["notes"][0] and "--adopt" in mine["notes"][0]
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


def test_every_public_name_of_the_release_is_still_there_and_takes_its_arguments():
    for module, names in json.loads((FOLDER / "names.json").read_text()).items():
        for name, arguments in names.items():
            thing = operator.attrgetter(name)(importlib.import_module(module))
            if arguments is not None:
                assert list(inspect.signature(thing).parameters)[: len(arguments)] == arguments, name
                inspect.signature(thing).bind(*arguments)
