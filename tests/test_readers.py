import contextlib
import gzip
import hashlib
import io
import os
import pickle
import struct
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

from continual_tables.data import readers, sources, weights
from continual_tables.messages import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 3072), dtype=np.uint8)
LABELS = [3, 1, 4, 1, 5, 9, 2, 6, 0, 7, 8, 0, 2, 3, 4, 5, 6, 7, 8, 9]


def read(name, root):
    return sources.read(name, root, root / "cache", 32, False, torch.device("cpu"))


def assert_holds(split, pixels):
    found = zip(split.labels.tolist(), (image.numpy().tobytes() for image in split.images[split.index]), strict=True)
    assert sorted(found) == sorted(zip(LABELS, (image.tobytes() for image in pixels), strict=True))


def python2_pickle(pixels, labels, key):
    """As the official files are written: byte strings for text, and `numpy.core`."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"u1")
        + b"K\0K\1\x87R(K\3"
        + text(b"|")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    )
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    array += b"(K\1K" + bytes([len(pixels)]) + b"M\0\x0c\x86" + dtype + b"\x89" + text(pixels.tobytes()) + b"tb"
    return (
        b"\x80\2}(" + text(b"data") + array + text(key) + b"](" + b"".join(b"K" + bytes([n]) for n in labels) + b"eu."
    )


def cifar_files(name, form):
    hundred, key = name == "cifar100", "fine_labels" if name == "cifar100" else "labels"
    parts = {"train": slice(20)} if hundred else {f"data_batch_{n + 1}": slice(4 * n, 4 * n + 4) for n in range(5)}
    files = {}
    for file, rows in (parts | {"test" if hundred else "test_batch": slice(20)}).items():
        pixels, labels = PIXELS[rows], LABELS[rows]
        if form == "binary":
            content = b"".join(
                bytes([19] * hundred + [n]) + row.tobytes() for n, row in zip(labels, pixels, strict=True)
            )
            files[f"cifar-{'100-binary' if hundred else '10-batches-bin'}/{file}.bin"] = content
        else:
            old = form == "python2"
            content = (
                python2_pickle(pixels, labels, key.encode())
                if old
                else pickle.dumps({"data": pixels, key: labels}, form)
            )
            files[f"cifar-{'100-python' if hundred else '10-batches-py'}/{file}"] = content
    return files


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def tar(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", ["python2", 2, 4, 5, "binary"])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_every_form_of_cifar(name, form, packed, tmp_path):
    files, archive = cifar_files(name, form), f"cifar-{name[5:]}-{'binary' if form == 'binary' else 'python'}.tar.gz"
    put(tmp_path, {archive: tar(files)} if packed else files)
    data = read(name, tmp_path)
    assert_holds(data.train, PIXELS)
    assert_holds(data.test, PIXELS)
    assert "not the complete set: 20 training" in data.notes[0]


def test_class_folders_of_cifar_are_the_same_data_as_its_pickles(tmp_path):
    put(tmp_path / "a", cifar_files("cifar10", 4))
    for split in ("train", "test"):
        for n, (label, pixels) in enumerate(zip(LABELS, PIXELS, strict=True)):
            (folder := tmp_path / "b" / "CIFAR-10" / split / f"class {label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.reshape(3, 32, 32).transpose(1, 2, 0)).save(folder / f"{99 - n}.png")
    assert read("cifar10", tmp_path / "a").digest == read("cifar10", tmp_path / "b").digest


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    put(tmp_path, cifar_files("cifar100", 4) | {"cifar-100-python/train": pickle.dumps(MakesAFolder())})
    with pytest.raises(InputError, match=r"train \(it names \w+.mkdir"):
        read("cifar100", tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"cifar-100-python.tar.gz": tar(cifar_files("cifar100", 4))[:-9]}, "Cannot read .*tar.gz"),
        ({"cifar-100-python.tar.gz": tar({"../train": b""})}, "outside its folder"),
        ({"cifar-100-python/train": pickle.dumps({"data": PIXELS})[:999]}, "Cannot read .*train"),
        ({"cifar-100-python/train": pickle.dumps([])}, "Cannot read .*train"),
        ({"cifar-100-python/meta": b""}, "lacks the file train"),
    ],
    ids=["cut archive", "escape", "cut pickle", "other pickle", "missing"],
)
def test_damaged_cifar_is_named_and_kept(files, message, tmp_path):
    put(tmp_path, files)
    with pytest.raises(InputError, match=message):
        read("cifar100", tmp_path)
    assert all((tmp_path / name).read_bytes() == content for name, content in files.items())


def idx_files(folder, dot="-", suffix=""):
    images = struct.pack(">4I", 0x803, 20, 28, 28) + PIXELS[:, :784].tobytes()
    kinds = {f"images{dot}idx3": images, f"labels{dot}idx1": struct.pack(">2I", 0x801, 20) + bytes(LABELS)}
    pack = gzip.compress if suffix else bytes
    return {
        f"{folder}/{s}-{kind}-ubyte{suffix}": pack(content)
        for s in ("train", "t10k")
        for kind, content in kinds.items()
    }


@pytest.mark.parametrize("layout", [("FashionMNIST/raw",), ("fashion-mnist", "-", ".gz"), ("Fashion_MNIST", ".")])
def test_every_form_of_idx(layout, tmp_path):
    put(tmp_path, idx_files(*layout) | dict.fromkeys(idx_files("MNIST/raw"), b"the other set's files"))
    assert_holds(read("fashion-mnist", tmp_path).train, PIXELS[:, :784])


@pytest.mark.parametrize(("suffix", "keep"), [("", 5), ("", -1), (".gz", -20)])
def test_a_cut_idx_file_is_named(suffix, keep, tmp_path):
    put(tmp_path, {name: content[:keep] for name, content in idx_files("MNIST/raw", suffix=suffix).items()})
    with pytest.raises(InputError, match=r"Cannot read .*train-images"):
        read("mnist", tmp_path)


def test_loose_idx_files_are_ambiguous(tmp_path):
    put(tmp_path, idx_files("downloads"))
    with pytest.raises(InputError, match="could be MNIST or Fashion-MNIST"):
        read("mnist", tmp_path / "downloads")


@pytest.mark.parametrize("name", ["../outside.txt", "/outside.txt", "a\\..\\..\\outside.txt"])
def test_a_zip_stays_in_its_folder(name, tmp_path):
    with zipfile.ZipFile(tmp_path / "tiny-imagenet-200.zip", "w") as archive:
        archive.writestr(name, "text")
    with pytest.raises(InputError, match="outside its folder"):
        read("tiny-imagenet", tmp_path)
    assert not (tmp_path / "tiny-imagenet-200").exists()


ARCHIVE = tar(cifar_files("cifar100", "python2"))
MD5 = hashlib.md5(ARCHIVE).hexdigest()


@pytest.fixture
def server(monkeypatch):
    """On loopback: /whole, /cut, /silent, and 404 for the rest."""
    asked, release = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            known = "urllib" not in self.headers["User-Agent"]  # Some hosts refuse Python's own.
            if self.path == "/silent":
                release.wait()
            with contextlib.suppress(OSError):
                self.send_response(200 if self.path in ("/whole", "/cut") and known else 404)
                self.send_header("Content-Length", str(len(ARCHIVE)))
                self.end_headers()
                self.wfile.write(ARCHIVE[:-50] if self.path == "/cut" else ARCHIVE)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        release.set()
        running.shutdown()


def test_many_readers_download_once_from_the_first_mirror_that_works(server, tmp_path, monkeypatch):
    address, asked = server
    monkeypatch.setitem(readers.CIFAR, "cifar100", readers.Source([f"{address}/gone", f"{address}/whole"], MD5))
    with ThreadPoolExecutor(4) as pool:
        for data in pool.map(read, ["cifar100"] * 4, [tmp_path] * 4):
            assert_holds(data.train, PIXELS)
    assert asked.count("/whole") == 2  # torchvision first looks for a redirect


@pytest.mark.parametrize(("path", "cause"), [("/cut", "checksum"), ("/silent", "timed out"), ("/gone", "404")])
def test_a_failed_download_leaves_no_file_and_says_what_to_do(path, cause, server, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "TIMEOUT", 0.2 if path == "/silent" else 30)
    monkeypatch.setitem(readers.CIFAR, "cifar100", readers.Source([server[0] + path], MD5))
    with pytest.raises(InputError, match=f"{cause}.*Put that file at .*cifar-100-python.tar.gz.*--dataset generated"):
        read("cifar100", tmp_path)
    assert [file.name for file in tmp_path.iterdir() if file.suffix != ".lock"] == []


def test_weights_that_cannot_be_had_are_never_replaced_by_random_ones(server, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(weights, "Source", lambda urls, checksum: readers.Source([f"{server[0]}/whole"], checksum))
    monkeypatch.setattr(weights.huggingface_hub, "hf_hub_download", lambda *_: open(tmp_path / "offline"))  # noqa: SIM115
    with pytest.raises(InputError, match=r"checksum.*resnet18-f37072fd.pth.*timm/resnet18.a1_in1k, a file, or none"):
        weights.load("default")
