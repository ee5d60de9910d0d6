"""Folders and label lists whose plain reading would give a wrong number."""

import csv
import pickle
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROWS, TINY, run, run_table, table
from PIL import Image

import common
from common import Column
from continual_tables.data import images, sources
from continual_tables.messages import InputError


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def picture(path, *colour):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4), (*colour, 0, 0)[:3]).save(path)


def read(name="set/"):
    return sources.read(name, Path(), None, 4, False, torch.device("cpu"))


def colours(split):
    return [tuple(colour) for colour in split.images[split.index][:, :, 0, 0].tolist()]


def tasks_of(*names, **settings):
    benchmark = replace(TINY, train_per_class=None, test_per_class=None, shape=(3, 4, 4), classes=None, **settings)
    return common.make_tasks(benchmark, [read(name) for name in names], seed=0)


def test_no_split_that_we_make_parts_the_copies_of_an_image():
    for kind in range(2):
        for number in range(20):
            for copy in range(3):
                picture(f"set/c{kind}/{number} ({copy}).png", kind, number)
    data = read()
    searched = sources.subset(data, None, None, True)
    assert (len(data.train), len(data.test), len(searched.train) + len(searched.test)) == (96, 24, 96)
    for each in (data, searched):
        assert len(each.test) and set(colours(each.train)).isdisjoint(colours(each.test))


def domain(name, classes):
    for kind in classes:
        for split, number in (("train", 0), ("train", 1), ("test", 2)):
            picture(f"{name}/{split}/{kind}/{number}.png", ord(kind), number, len(name))
    return f"{name}/"


def test_domains_are_matched_by_name_and_by_position_only_if_they_share_none():
    names = [domain("photo", "abc"), domain("sketches", "acd"), domain("art", "xyz")]
    tasks = tasks_of(*names, scenario="domain", classes_per_task=None)
    outputs = [{chr(c[0]): y for c, y in zip(colours(t.test), t.test.labels.tolist(), strict=True)} for t in tasks]
    assert outputs == [{"a": 0, "b": 1, "c": 2}, {"a": 0, "c": 2, "d": 3}, {"x": 0, "y": 1, "z": 2}]


@pytest.mark.parametrize("listed", [False, True])
def test_labels_that_are_numbers_are_ordered_as_numbers(listed):
    paths = {f"{'all' if listed else kind}/{kind}-{n}.png": (kind, n) for kind in range(12) for n in range(3)}
    for path, colour in paths.items():
        picture(f"set/{path}", *colour)
    if listed:
        Path("set/train.txt").write_text("".join(f"{path} {kind}\n" for path, (kind, _) in paths.items()))
    tasks = tasks_of("set/", classes_per_task=4, class_order=tuple(range(12)))
    assert [task.names for task in tasks] == [("0", "1", "2", "3"), ("4", "5", "6", "7"), ("8", "9", "10", "11")]
    assert {colour[0] for colour in colours(tasks[2].train)} == {8, 9, 10, 11}


def test_cifars_classes_have_the_names_of_its_meta_file_and_the_same_digest():
    (folder := Path("cifar-100-python")).mkdir()
    for split in ("train", "test"):
        pixels = np.random.default_rng(len(split)).integers(0, 256, (100, 3072), np.uint8)
        (folder / split).write_bytes(pickle.dumps({"data": pixels, "fine_labels": list(range(100))}))
    numbered, names = read("cifar100"), [f"thing {99 - n}" for n in range(100)]
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": names}))
    assert (read("cifar100").classes, read("cifar100").digest) == (names, numbered.digest)


def test_one_task_has_no_forgetting_and_the_plan_says_how_to_use_every_class(capsys):
    status, summary = run(Path("runs"), "--dataset", domain("set", "abc"), "--classes-per-task", 2)
    assert status == 0 and summary["rows"][0]["forgetting"]["mean"] is None
    assert summary["claims"][0]["verdict"] == "not measured" and "--classes-per-task 3" in capsys.readouterr().out


def test_lists_beside_class_folders_choose_the_images():
    for split in ("train", "val"):
        for kind in range(4):
            for number in range(3):
                picture(f"set/{split}/n{kind}/{number}.png", kind, number, len(split))
        Path(f"set/{split}.txt").write_text("".join(f"{split}/n{k}/{n}.png {k - 1}\n" for k in (1, 2) for n in (0, 2)))
    data = read()
    assert sorted(colours(data.train)) == [(kind, number, 5) for kind in (1, 2) for number in (0, 2)]
    assert sorted(colours(data.test)) == [(kind, number, 3) for kind in (1, 2) for number in (0, 2)]


def listed(header, line, labels, name="train.csv"):
    for number in range(8):
        picture(f"set/images/{number}.png", number)
    lines = [line.format(f"images/{number}.png", label) for number, label in enumerate(labels)]
    Path("set", name).write_text("\n".join([header, *lines]))
    return read().classes


def test_a_label_may_hold_spaces_and_a_quoted_field_a_line_break():
    assert listed("image label", "{} {}", ["sea lion", "polar bear"] * 4, "train.txt") == ["polar bear", "sea lion"]
    Path("set/train.txt").unlink()
    assert listed("image,remark,label", '{},"seen\ntwice",{}', "abababab") == ["a", "b"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["owl", "owl", "owl, barn", "jay"] * 2, "Line 4 .* more fields than its header"),
        (["1", "2", "1", "2", "1.0", "2", "1", "2"], "Line 6 .* '1.0', after '1'"),
        ([*"abababab", "c", "c"], "Line 10 .* no such image"),
    ],
)
def test_an_ambiguous_list_is_refused_by_its_line(labels, message):
    with pytest.raises(InputError, match=message):
        listed("image,label", "{},{}", labels)


def test_parquet_and_a_very_deep_folder_are_refused():
    Path("set/data").mkdir(parents=True)
    Path("set/data/train-0.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="is a Parquet file"):
        read()
    picture("deep/a/" + "d/" * 70 + "0.png", 1), picture("deep/b/0.png", 2)
    with pytest.raises(InputError, match="more than 64 deep"):
        read("deep/")


def test_a_jpeg_with_a_malformed_exif_field_is_turned_upright():
    turned, resolution_as_text = struct.pack("<HHIHH", 274, 3, 1, 6, 0), struct.pack("<HHI4s", 283, 2, 4, b"300")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    pixels = np.zeros((16, 32, 3), np.uint8)
    pixels[:, :16] = 255
    Image.fromarray(pixels).save("photo.jpg", exif=exif)
    upright = np.asarray(images.decode("photo.jpg", 64).image)
    assert upright.shape == (32, 16, 3) and upright[:12].min() > 240 and upright[20:].max() < 15


def test_too_many_runs_are_refused(capsys):
    values = ",".join(str(k / 100) for k in range(1, 100))
    with pytest.raises((InputError, SystemExit)) as refusal:
        run_table(table(), ["--set", f"lr={values}", f"momentum={values}", f"weight_decay={values}"])
    assert "at most 50,000" in f"{refusal.value} {capsys.readouterr().err}" and not Path("runs").exists()


def test_a_csv_header_is_no_formula():
    run(Path("runs"), of=table(ROWS[:1], columns=[Column("=1+1", lambda record: 2.0)]))
    with open("runs/tiny.csv", encoding="utf-8-sig") as file:
        headers = next(csv.reader(file))
    assert any(header.startswith("'=1+1") for header in headers) and not any(h.startswith("=") for h in headers)


@pytest.mark.parametrize(("name", "mirrored"), [("cifar10", True), ("mnist", False), ("fashion-mnist", False)])
def test_a_benchmark_that_mirrors_leaves_the_two_mnists_alone(name, mirrored):
    data = replace(sources.generated(6, 2, 1), name=name)
    assert {task.flip for task in common.make_tasks(replace(TINY, flip=True), [data], seed=0)} == {mirrored}
