"""Folders, label lists, deep images and checkpoints, as people have them."""

import argparse
import re
import shlex
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ROWS, pretrained, run, same, table
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image, features

from common import Published
from continual_tables.data import images, sources, weights
from continual_tables.device.batches import Feeder, Task
from continual_tables.device.hardware import Hardware
from continual_tables.messages import InputError

SHADES = {"dark": 20, "light": 200}


def put(path, shade, dtype="uint8", scale=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((8, 8), shade * scale).astype(dtype)).save(path)


def classes(root, numbers=range(5), suffix="png", names=SHADES, **how):
    for name, shade in zip(names, SHADES.values(), strict=True):
        for number in numbers:
            put(root / name / f"{shade + number}.{suffix}", shade + number, **how)
    return root


def read(root, stream=False):
    return sources.read(str(root), root, root.parent / "out/cache", 8, stream, torch.device("cpu"))


def shades(data):
    """Of each split, by class."""
    feed, found = Feeder(ROWS[0].benchmark, Hardware()), []
    for split in (data.train, data.test):
        pixels = feed.stored(feed.examples([Task(split, split)]))
        found.append({n: sorted(pixels[split.labels == c, 0, 0, 0].tolist()) for c, n in enumerate(data.classes)})
    return found


RIGHT = [{"dark": [20, 21, 22], "light": [200, 201, 202]}, {"dark": [23, 24], "light": [203, 204]}]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("train/train", "test/test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainImages", "ValidationImages"),
        ("cars/trainset", "cars/testset"),
        ("train2017", "val2017"),
        ("train", "my test"),
    ],
)
def test_splits_are_not_classes(train, test, tmp_path):
    classes(tmp_path / "set" / train, range(3)), classes(tmp_path / "set" / test, range(3, 5))
    assert shades(read(tmp_path / "set")) == RIGHT


@pytest.mark.parametrize("names", [("bullet_train", "test_tube"), ("train", "plane"), ("images", "drawings")])
def test_classes_are_not_splits(names, tmp_path):
    assert read(classes(tmp_path / "set", names=names)).classes == sorted(names)


@pytest.mark.parametrize("beside", ["meta/classes.txt", "Examples/one.png"])
def test_classes_beside_other_folders_get_a_command_that_works(beside, tmp_path):
    root = tmp_path / "my set"
    classes(root / "images"), put(root / "images/grey/0.png", 99), put(root / "images/grey/1.png", 98)
    put(root / "x.png", 0), (root / beside).parent.mkdir(), (root / "x.png").rename(root / beside)
    with pytest.raises(InputError) as refusal:
        read(root)
    flag, folder = shlex.split(re.search("`(.*)`", str(refusal.value))[1])
    assert flag == "--dataset" and read(root / folder).classes == ["dark", "grey", "light"]


def test_domains_get_the_command_for_a_task_of_each(tmp_path):
    sites = [classes(tmp_path / "set/site1"), classes(tmp_path / "set/site2", range(5, 10))]
    [remark] = read(tmp_path / "set").remarks
    assert "site1/dark and site2/dark" in remark and f"exp_multidataset.py --dataset {sites[0]} {sites[1]}`" in remark


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["cars_train/0.png", "cars_test/1.png"], "splits cars_train, cars_test have no labels"),
        (["train/train/0.png", "test/test/1.png"], "have no labels"),
        (["train/n01.tar", "train/n02.tar"], "n01.tar is still packed"),
        (["ILSVRC2012_img_train.tar"], "still packed"),
    ],
)
def test_what_has_no_classes_is_refused(files, message, tmp_path):
    for file in files:
        (tmp_path / "set" / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / file).touch()
    with pytest.raises(InputError, match=message):
        read(tmp_path / "set")
    if "ILSVRC" in files[0]:
        with pytest.raises(sources.NoImageNet, match=message):
            sources.find_imagenet(tmp_path / "set")


def listed(root, line, head="", suffix="csv", folder="images"):
    for split, numbers in (("train", range(3)), ("test", range(3, 5))):
        rows = [(shade + number, name) for name, shade in SHADES.items() for number in numbers]
        for shade, _ in rows:
            put(root / folder / f"{shade}.png", shade)
        lines = [line.format(n=shade, label=name, row=row) for row, (shade, name) in enumerate(rows)]
        (root / f"{split}.{suffix}").write_text(head + "\n".join(lines) + "\n", "utf-8")
    return root


@pytest.mark.parametrize(
    "form",
    [
        {"line": "images/{n}.png,{label}", "head": "filename,label\n"},
        {"line": "{label};{n}", "head": "\ufeffMy images\n\n"},
        {"line": "my images/{n}.png {label}", "suffix": "txt", "folder": "my images"},
        {"line": '{row},"C:\\data\\images\\{n}.PNG", {label} ', "head": ",0,1\n"},
        {"line": "{n}\tsite\t{label}", "head": "image\tclass\tlabel\n", "suffix": "tsv"},
    ],
)
def test_label_lists(form, tmp_path):
    data = read(listed(tmp_path / "set", **form))
    assert shades(data) == RIGHT and not data.passed_over


@pytest.mark.parametrize(
    ("line", "more", "message"),
    [
        ("{n},site,{label}", "", 'more than one way.*"image,label"'),
        ("{n},{label}", "7,dark\n", "Line 7 .* names '7', and there is no such image"),
        ("{n},{label}", "20,light\n", "Line 7 .* a second, different class"),
        ("{n},{label}", "23,\n", "Line 7 .* no class"),
        ("{n},{label}", "23,Dark\n", "'Dark'.*Spell them alike"),
        ("{n},{label}", "23,ｄａｒｋ.\n", "Spell them alike"),
        ("{n}.png", "", "names no image with a class"),
        ("gone/{n}.png,{label}", "", "None of the images"),
    ],
)
def test_lists_that_do_not_add_up(line, more, message, tmp_path):
    root = listed(tmp_path / "set", line)
    (root / "train.csv").write_text((root / "train.csv").read_text() + more)
    with pytest.raises(InputError, match=message):
        read(root)


@pytest.mark.parametrize(
    ("text", "tested"),
    [
        ("0,1\n1,2\n2,0\n", None),
        ("image,label\n0,1\n1,2\n2,0\n", [[2], [0], [1]]),
        ("label,image\n0,1\n1,2\n2,0\n", [[1], [2], [0]]),
        ("0,1\n1,0\n2,2\n", [[1], [0], [2]]),
    ],
)
def test_numbers_that_could_be_images_or_classes(text, tested, tmp_path):
    for number in range(3):
        put(tmp_path / f"set/train/{number}/a.png", 9 + number), put(tmp_path / f"set/val/{number}.png", number)
    (tmp_path / "set/val_annotations.txt").write_text(text)
    if tested:
        assert list(shades(read(tmp_path / "set"))[1].values()) == tested
    else:
        with pytest.raises(InputError, match="more than one way"):
            read(tmp_path / "set")


def test_every_format_that_pillow_reads_but_none_that_starts_a_program(tmp_path):
    suffixes = ["tga", "pcx", "sgi", *(["avif"] if "avif" in features.get_supported() else [])]
    for suffix in [*suffixes, "eps"]:
        classes(tmp_path / "set", suffix=suffix)
    (tmp_path / "set/dark/phone.heic").touch()
    data = read(tmp_path / "set")
    assert len(data.train) + len(data.test) == 10 * len(suffixes) and data.passed_over == "10 .eps, 1 .heic"
    with pytest.raises(InputError, match="not an image"):
        images.decode(str(tmp_path / "set/dark/20.eps"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scale", "white"),
    [("uint16", 1, 256), ("uint16", 16, 4096), ("uint16", 257, 65536), ("float32", 1 / 256, 1), ("float32", 1, 256)],
)
def test_deep_images_are_scaled_by_one_rule(dtype, scale, white, stream, tmp_path):
    for split, numbers in (("train", range(3)), ("test", range(3, 5))):
        classes(tmp_path / "set" / split, numbers, "tif", dtype=dtype, scale=scale)
    data = read(tmp_path / "set", stream)
    assert shades(data) == RIGHT and f"0 is black and {white} is white" in data.remarks[0] and not data.notes
    if stream:  # what format 1 made its digest from is kept only where it read the pixels rightly
        file_hashes = [sources.readers.content_hash(p.read_bytes()) for p in sorted(tmp_path.glob("set/train/*/*"))]
        hashes = sources.read_folder(tmp_path / "set", 8, None, True).splits[0].hashes.tolist()
        assert (hashes == file_hashes) == ((dtype, white) in [("uint16", 65536), ("float32", 256)])


def test_twelve_bits_of_colour_in_sixteen(tmp_path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    for path in (classes(tmp_path / "set/train", range(3)), classes(tmp_path / "set/test", range(3, 5)))[
        0
    ].parent.rglob("*.png"):
        header, pixel = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), struct.pack(">B3H", 0, 16 * int(path.stem), 0, 7)
        path.write_bytes(
            b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(pixel)) + chunk(b"IEND", b"")
        )
    assert shades(read(tmp_path / "set")) == RIGHT


@given(st.floats(-1e6, 1e6, width=32), st.floats(2**-10, 1e6, width=32))
def test_no_range_of_floats_comes_out_black(least, span):
    values = np.array([least, least + span, np.nan], np.float32).astype(float)
    assume(values[0] < values[1])
    ends = images.range_for(images.FLOAT, values[0], values[1])
    decoded = images._to_8_bits(Image.fromarray(values[None].astype(np.float32)), None, {images.FLOAT: ends})
    [pixels] = np.asarray(decoded.image)
    assert pixels[0] <= pixels[1] >= 16 and pixels[2] == 0


def test_links_that_lead_up_or_across_add_nothing(tmp_path):
    digest = read(root := classes(tmp_path / "set")).digest
    for link, target in {
        "dark/up": "..",
        "dark/top": "../..",
        "light/other": "../dark",
        "self": ".",
        "dark/again.png": "20.png",
    }.items():
        (root / link).symlink_to(target)
    assert read(root).digest == digest


def test_all_damaged_files_in_one_refusal(tmp_path):
    damaged = [*classes(tmp_path / "set/train").glob("dark/*"), classes(tmp_path / "set/test") / "light/200.png"]
    for path in damaged:
        path.write_bytes(path.read_bytes()[:45])
    (link := tmp_path / "set/test/dark/link.png").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"Cannot decode .*20\.png.* 7 such images, and .*damaged-images\.txt"):
        read(tmp_path / "set")
    lines = (tmp_path / "out/damaged-images.txt").read_text().splitlines()
    assert {line.split()[2] for line in lines} == set(map(str, [*damaged, link]))


def test_what_was_read_is_said_and_shown_and_a_leak_keeps_the_verdict(tmp_path, capsys):
    root = classes(tmp_path / "set/train", range(4)).parent
    classes(root / "test", range(3, 5)), put(root / "train/light/more.png", 250), (root / "notes.txt").touch()
    row = replace(ROWS[0], published=Published(1, (50, 1)), benchmark=replace(ROWS[0].benchmark, datasets=(str(root),)))
    [found] = run(tmp_path, of=table([row]))[1]["rows"]
    assert found["verdict"] and found["notes"] == ["In set/, 2 of the 4 test images are also training images."]
    assert (
        "Data set/: 2 classes: dark, light\n  training: 9 images, from 4 (dark) to 5 (light) a class\n"
        "  test: 4 images, 2 a class; from test/\n  files passed over: 1 .txt\n"
    ) in capsys.readouterr().out
    counts = np.bincount(np.asarray(Image.open(tmp_path / "tiny-data.png"))[..., 0].flatten())
    squares = counts // 48**2
    assert (squares[20:25].sum(), squares[200:205].sum() + squares[250]) == (3 + 1, 3 + 1)


@pytest.mark.parametrize(
    "saved",
    [
        lambda state: {f"_orig_mod.module.{key}": value for key, value in state.items()},
        lambda state: {key: value.clone().requires_grad_(value.is_floating_point()) for key, value in state.items()},
        lambda state: {
            "epoch": 9,
            "args": argparse.Namespace(lr=1),
            "model": state | {"fc.0.weight": torch.ones(2, 2)},
        },
        lambda state: {"state_dict": {f"backbone.{k}": v for k, v in state.items()} | {"head.weight": torch.ones(2)}},
    ],
)
def test_checkpoints_as_people_save_them(saved, tmp_path):
    torch.save(saved(pretrained()), tmp_path / "saved.pth")
    found = weights.load(str(tmp_path / "saved.pth"))
    assert same(found, pretrained()) and weights.digest(found) == weights.digest(pretrained())


def test_two_encoders_are_both_named_and_either_can_be_chosen(tmp_path):
    other = pretrained() | {"conv1.weight": torch.zeros(64, 3, 7, 7)}
    torch.save({"query": pretrained(), "key": other}, path := tmp_path / "moco.pth")
    with pytest.raises(InputError, match=r"under 'query' and 'key'.*moco\.pth#query"):
        weights.load(str(path))
    assert same(weights.load(f"{path}#query"), pretrained()) and same(weights.load(f"{path}#key"), other)


def test_two_classes_that_link_to_the_same_images_are_refused(tmp_path):
    pool, root = classes(tmp_path / "pool"), tmp_path / "set"
    root.mkdir()
    for name in SHADES:
        (root / name).symlink_to(pool / name)
    assert read(root).digest == read(pool).digest
    (root / "night").symlink_to(pool / "dark")
    with pytest.raises(InputError, match="night and another class are links to the same images"):
        read(root)
