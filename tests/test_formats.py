"""Files of format 1 must open in every later version. Those in tests/format1 are never written again."""

import json
import shutil
from functools import partial

import pytest
import safetensors
import torch
from helpers import CPU, ROOT, small_tree, start

import methods
import store
import trees
from common import train

FOLDER = ROOT / "tests/format1"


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
