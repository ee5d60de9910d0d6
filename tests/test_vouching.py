"""A stored run is shown only if all that it depends on is known to be the same."""

import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import ROWS, records, run, shades, table
from PIL import Image

import common
import figures
from common import Method
from continual_tables.data import sources
from continual_tables.tables import plan


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "write", lambda *_: [])


def scaled_by(read):
    class Scaled(Method):
        def loss(self, batch):
            return super().loss(batch) / (1 + float(read()))

    return table([replace(ROWS[0], method=Scaled)])


def losses(out, of, *flags):
    return run(Path(out), *flags, of=of)[1]["rows"][0]["runs"][0]["curves"]["epoch_loss"]


def save(value):
    safetensors.torch.save_file({"scale": torch.tensor(value)}, "scale.bin")


UNSEEN = {
    "compiled code": (lambda: safetensors.torch.load_file("scale.bin")["scale"], lambda: save(4.0)),
    "a listing": (lambda: len(os.listdir("extra")), lambda: Path("extra/a").touch()),
    "a glob": (lambda: len(list(Path("extra").glob("*.npy"))), lambda: Path("extra/a.npy").touch()),
    "a file's being there": (lambda: Path("extra/flag").exists(), lambda: Path("extra/flag").touch()),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_the_same_command_follows_a_change_of(name):
    (read, change), _ = UNSEEN[name], (save(0.0), Path("extra").mkdir())
    before = losses("runs", scaled_by(read))
    change()
    assert losses("runs", scaled_by(read)) == losses("new", scaled_by(read)) != before


def test_a_run_that_cannot_be_vouched_for_is_kept_by_adopt():
    save(0.0)
    before = losses("runs", of := scaled_by(UNSEEN["compiled code"][0]))
    save(4.0)
    assert losses("runs", of, "--adopt") == before


def test_a_line_that_patches_pytorch_is_part_of_the_key(monkeypatch):
    def key(line):
        Path("mine.py").write_text(f"import functools, torch\nimport torch.nn.functional as F\n{line}\n")
        module = ModuleType("mine")
        with monkeypatch.context() as patched:
            patched.setattr(F, "cross_entropy", F.cross_entropy)
            vars(module).update(runpy.run_path(str(Path("mine.py").resolve())))
            patched.setitem(sys.modules, "mine", module)
            return plan.identifier()(ROWS[0]).key

    smoothing = "F.cross_entropy = functools.partial(F.cross_entropy, label_smoothing={})"
    assert key("") == key("x = torch.ones(1)") == plan.identifier()(ROWS[0]).key
    assert key(f"if __name__ == '__main__':\n    {smoothing.format(0.1)}") == key("")  # It has not run.
    assert len({key(""), key(smoothing.format(0.1)), key(smoothing.format(0.25))}) == 3
    mocking = "from unittest import mock\nmock.patch.object(F, 'cross_entropy', F.{}).start()"
    assert len({key(""), key(mocking.format("nll_loss")), key(mocking.format("multi_margin_loss"))}) == 3


def test_the_pixel_cache_notices_other_content_of_the_same_size_and_time():
    def read(shade):
        for path in Path("set").rglob("*.png"):
            Image.new("RGB", (4, 4), (shade, int(path.stem), int(path.parent.name[1]))).save(path, "BMP")
            os.utime(path, (0, 0))
        return sources.read("set/", Path(), Path("cache"), 4, False, torch.device("cpu")).train.images[:, 0].unique()

    shades(Path("set"))
    assert [read(10).tolist(), read(200).tolist()] == [[10], [200]]


def test_a_loop_that_writes_an_unexpected_record_fails_once():
    class Peeking(Method):
        def begin(self):
            if self.run.accuracy:
                self.run.accuracy[-1].append(common.evaluate(self, self.run.task))

    status, _ = run(Path("runs"), of=table([replace(ROWS[0], method=Peeking)]))
    [record] = records(Path("runs")).values()
    assert status == 1 and "the tasks so far" in record["cause"] and not list(Path().rglob("*.damaged-*"))


def test_a_report_says_that_its_runs_differ_in_pytorchs_version(capsys):
    run(Path("runs"))
    path = next(Path("runs/records").iterdir())
    path.write_text(path.read_text().replace(f'"{torch.__version__}"', '"2.0"'))
    run(Path("runs"))
    assert capsys.readouterr().out.count("The runs differ in their version of PyTorch: 2.0; ") == 1
