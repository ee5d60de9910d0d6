import shutil
import unicodedata
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ROWS, SGD, TINY, records, run, same, small_net, table
from PIL import Image

import common
import methods
from continual_tables.data import folders, sources
from continual_tables.device.hardware import Hardware
from continual_tables.messages import InputError
from continual_tables.storage import checkpoints, recording

CLASSES = ["n03", "n01", "n04", "n02"]


def picture(label, number):
    return Image.fromarray(
        np.random.default_rng([label, number]).integers(0, 128, (8, 8, 3), dtype=np.uint8) + 40 * label
    )


def build(root, train="train/{c}/{n}.png", test="val/{c}/{n}.png", classes=CLASSES):
    """Five training and two test images a class. Returns the test files' stems with their classes."""
    labels = []
    for label, name in enumerate(classes):
        for number in range(7 if test else 5):
            path = root / (train if number < 5 else test).format(c=name, n=f"im_{label}{number}")
            path.parent.mkdir(parents=True, exist_ok=True)
            picture(label, number).save(path, "PNG")
            labels += [(path.stem, name)] * (number >= 5)
    return labels


def read(root, stream=False):
    return sources.read(str(root), root, root.parent / "cache", 8, stream, torch.device("cpu"))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    build(root := tmp_path_factory.mktemp("clean") / "set")
    return read(root)


def test_the_clean_form(clean):
    assert clean.classes == sorted(CLASSES) and clean.test.labels.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    found = {image.permute(1, 2, 0).numpy().tobytes() for image in clean.test.images[clean.test.of([0]).index]}
    assert found == {picture(1, 5).tobytes(), picture(1, 6).tobytes()}


@pytest.mark.parametrize(
    "layout",
    [("Train/{c}/{n}.PNG", "Valid/{c}/{n}.JPEG"), ("wrap/training/{c}/deep/é {n}.png", "wrap/TEST/{c}/{n}.png")],
)
def test_other_spellings_and_stray_files(layout, clean, tmp_path):
    build(root := tmp_path / "set", *layout)
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        for junk in (".DS_Store", "._x.jpg", "Thumbs.db", "__MACOSX/x.png", ".ipynb_checkpoints/x.png"):
            (folder / junk).parent.mkdir(exist_ok=True)
            (folder / junk).write_text("junk")
    assert read(root).digest == clean.digest


def test_accents_written_two_ways_are_one_class(tmp_path):
    build(root := tmp_path / "set", classes=["café", "train"])
    (root / "val/café").rename(root / "val" / unicodedata.normalize("NFD", "café"))
    assert read(root).classes == read(root / "train").classes == ["café", "train"]


def test_tiny_imagenet_and_its_unlabelled_test_folder(clean, tmp_path):
    labels = build(root := tmp_path / "set", "train/{c}/images/{n}.JPEG", "val/images/{n}.JPEG")
    shutil.copytree(root / "val", root / "test")
    (root / "val/val_annotations.txt").write_text(
        "".join(f"{stem}.JPEG\t{name}\t0\t0\t7\t7\n" for stem, name in labels)
    )
    assert read(root).digest == clean.digest
    shutil.make_archive(tmp_path / "data/tiny-imagenet-200", "zip", tmp_path, "set")
    data = sources.read("tiny-imagenet", tmp_path / "data", tmp_path / "cache", 64, False, torch.device("cpu"))
    assert data.test.labels.tolist() == clean.test.labels.tolist()


def kaggle(root):
    labels = build(root, "ILSVRC/Data/CLS-LOC/train/{c}/{n}.JPEG", "ILSVRC/Data/CLS-LOC/val/{n}.JPEG")
    return "ImageId,PredictionString\n" + "".join(f"{stem},{name} 1 2 3 4 {name} 5 6 7 8\n" for stem, name in labels)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace(",", ";").upper().encode(),
        lambda text: ("Étiquettes, 2012\n\n" + text.replace("\n", "\n\n")).encode("cp1252"),
        lambda text: ('"' + text.replace(",", '", "').replace("\n", '"\n"')[:-1]).encode(),
    ],
)
def test_label_files_as_people_save_them(saved, clean, tmp_path):
    content = saved(kaggle(root := tmp_path / "set"))
    (root / "LOC_val_solution.csv").write_bytes(content)
    assert read(root).digest == clean.digest


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text + "im_05,n01 1 2 3 4\n", "Line 10 .* a second, different class"),
        (lambda text: text.replace("n04", "n99"), "Line 6 .* no class of the training split"),
        (lambda text: text.replace("im_05", "other"), "no line for .*im_05"),
        (None, "have no labels.*LOC_val_solution.csv"),
    ],
)
def test_labels_that_do_not_add_up(change, message, tmp_path):
    text = kaggle(root := tmp_path / "set")
    if change:
        (root / "LOC_val_solution.csv").write_text(change(text))
    with pytest.raises(InputError, match=message):
        read(root)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "train/n09").mkdir(), "n09 has no images"),
        (lambda root: shutil.rmtree(root / "val/n02"), "test split .* lacks the class 'n02'"),
        (lambda root: shutil.copytree(root / "val", root / "valid"), "name the same split"),
        (lambda root: (root / "val").rename(root / "holdout"), "holdout could be a class or a split"),
        (lambda root: (root / "train").rename(root / "fit"), "no training split"),
        (lambda root: (root / "val/n01/x.jpg").write_text("<html>"), r"Cannot decode .*x\.jpg"),
        (lambda root: (p := root / "val/n01/im_15.png").write_bytes(p.read_bytes()[:99]), r"Cannot decode .*im_15"),
        (
            lambda root: Image.new("1", (9000, 9000)).save(root / "val/n01/x.png"),
            "x.png has more than 80,000,000 pixels",
        ),
    ],
)
def test_bad_folders(damage, message, stream, tmp_path):
    build(root := tmp_path / "set")
    damage(root)
    with pytest.raises(InputError, match=message):
        read(root, stream)


def test_every_kind_of_image_decodes_to_the_same_pixels(tmp_path):
    values = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    grey, exif = Image.fromarray(values), Image.Exif()
    exif[0x112] = 6  # to be turned a quarter clockwise
    kinds = {f"{mode}.png": grey.convert(mode) for mode in ("L", "LA", "P", "RGBA")}
    kinds |= {"16.png": Image.fromarray(values.astype(np.uint16) * 257), "cmyk.tif": grey.convert("CMYK")}
    for name, image in kinds.items():
        image.save(tmp_path / name)
    grey.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    for path in tmp_path.iterdir():
        assert np.array_equal(folders.decode(str(path)).image, np.stack([values] * 3, 2)), path.name
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert folders.decode(str(tmp_path / "clear.png")).image.getpixel((0, 0)) == (255, 255, 255)
    assert np.array_equal(folders.square(grey.convert("RGB"), 4)[0], values[:, 1:5])


def test_a_small_set_is_decoded_once_until_it_changes(clean, tmp_path, monkeypatch):
    build(root := tmp_path / "set")
    decoded, decode = [], folders.decode
    monkeypatch.setattr(folders, "decode", lambda path, *_: decoded.append(path) or decode(path))
    assert read(root).digest == read(root).digest and len(decoded) == 28
    for cached in (tmp_path / "cache").glob("*.npz"):
        cached.write_bytes(cached.read_bytes()[:-30])
    assert read(root).digest == clean.digest
    Image.new("RGB", (8, 8)).save(root / "train/n01/im_10.png")
    assert read(root).digest != clean.digest


def test_a_folder_with_no_split_and_a_class_left_over(tmp_path):
    build(tmp_path / "mine", "{c}/{n}.png", None, [*CLASSES, "=n05"])
    _, summary = run(tmp_path / "out", "--dataset", tmp_path / "mine", "--rows", "plain")
    row = summary["rows"][0]
    [left_out] = {*CLASSES, "=n05"} - {name for task in row["runs"][0]["classes"] for name in task}
    assert row["runs"][0]["test_images"] == 4
    assert row["departures"] == [
        "data mine/ in place of generated",
        "mine/ has no test split: 20% of each class is held out, with seed 0",
        f"seed 0 leaves out the classes that do not fill a last task: {left_out}",
    ]
    (tmp_path / "elsewhere").mkdir()
    before, moved = records(tmp_path / "out"), shutil.move(tmp_path / "mine", tmp_path / "elsewhere")
    run(tmp_path / "out", "--dataset", moved, "--rows", "plain")
    assert records(tmp_path / "out") == before


def test_a_large_set_is_streamed_with_the_same_pixels(clean, tmp_path, monkeypatch):
    build(tmp_path / "set")
    monkeypatch.setattr(folders, "MAX_DECODED_BYTES", 100)
    seen = []
    for data in (clean, streamed := read(tmp_path / "set")):
        started = common.make_run(
            small_net, replace(TINY, stream=partial(common.rotated, tasks=2, step=90)), SGD, [data], 0, Hardware()
        )
        batches = started.feed.batches(started.feed.examples(started.tasks), 7)
        seen.append(sorted((x.tolist(), y.item(), h.item()) for b in batches for x, y, h in zip(*b[:3], strict=True)))
    assert isinstance(streamed.train.images, np.ndarray) and len(seen[0]) == 40 and seen[0] == seen[1]


def test_a_streamed_run_with_random_crops_resumes_within_a_task(tmp_path, monkeypatch):
    build(tmp_path / "set")
    monkeypatch.setattr(recording, "SAVE_EVERY", -1)
    data, benchmark = read(tmp_path / "set", stream=True), replace(TINY, crop=True, flip=True)
    unbroken, resumed = (
        methods.Replay(common.make_run(small_net, benchmark, SGD, [data], 0, Hardware()), 6) for _ in "ab"
    )
    examples = unbroken.examples()
    crops = [examples.images[[(n, seed + n) for n in range(8)]] for seed in (0, 0, 100)]
    assert torch.equal(crops[0], crops[1]) and not torch.equal(crops[0], crops[2])
    log = common.fit(unbroken, save=partial(checkpoints.save, tmp_path / "checkpoint"))
    saved = checkpoints.load(tmp_path / "checkpoint")
    assert (len(saved["accuracy"]), saved["epochs_done"]) == (1, 1)
    assert common.fit(resumed, saved) == log and same(resumed.run.net, unbroken.run.net)


def test_without_imagenet_the_other_rows_run(tmp_path):
    mixed = table([ROWS[0], replace(ROWS[1], benchmark=replace(TINY, datasets=("imagenet",), crop=True))])
    status, summary = run(tmp_path / "out", "--data-dir", tmp_path, of=mixed)
    assert status == 0 and [len(row["runs"]) for row in summary["rows"]] == [1, 0]
    assert "ImageNet-1K is not in" in summary["rows"][1]["notes"][0]
    with pytest.raises(InputError, match="never downloaded"):
        run(tmp_path / "out", "--data-dir", tmp_path, "--rows", "with BN", of=mixed)
    build(tmp_path / "ImageNet")
    _, summary = run(tmp_path / "out", "--data-dir", tmp_path, of=mixed)
    assert summary["rows"][1]["departures"] == ["imagenet is not the complete set: 20 training and 8 test images"]
