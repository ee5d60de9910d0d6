"""Downloads and the file formats of the standard data sets: bytes on disk turned into images and labels."""

import gzip
import hashlib
import http.client
import io
import math
import os
import pickle
import shutil
import socket
import struct
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from torchvision import datasets
from torchvision.datasets.utils import download_url

from continual_tables.messages import InputError

TIMEOUT = 30  # seconds of silence from a server
OFFLINE = "or run without data by --dataset generated"


class Labelled(NamedTuple):
    images: np.ndarray  # uint8 of shape (N, C, H, W), or the paths of images that are streamed
    labels: np.ndarray
    hashes: np.ndarray  # one for each image's content


class Source(NamedTuple):
    urls: list[str]  # mirrors of one file
    checksum: str  # its MD5, or the start of its SHA-256 as "sha256:…"


CIFAR = {
    "cifar10": Source([datasets.CIFAR10.url], datasets.CIFAR10.tgz_md5),
    "cifar100": Source([datasets.CIFAR100.url], datasets.CIFAR100.tgz_md5),
}
IDX = {
    name: {file: Source([mirror + file for mirror in kind.mirrors], md5) for file, md5 in kind.resources}
    for name, kind in (("mnist", datasets.MNIST), ("fashion-mnist", datasets.FashionMNIST))
}
TINY_IMAGENET = Source(["https://cs231n.stanford.edu/tiny-imagenet-200.zip"], "90528d7ca1a48142e341f4ef8d21d0de")


def content_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def labelled(images: np.ndarray, labels: np.ndarray) -> Labelled:
    hashes = np.array([content_hash(image.tobytes()) for image in images], dtype=np.uint64)
    return Labelled(images, labels.astype(np.int64), hashes)


@contextmanager
def creating(target: Path) -> Iterator[Path | None]:
    """Yield a temporary name that becomes `target` on success, or None if another process has made `target`."""
    temporary = target.with_name(target.name + ".part")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(target.name + ".lock")):
        if target.exists():
            yield None
            return
        try:
            if temporary.is_file():  # A process was killed while it wrote this.
                temporary.unlink()
            yield temporary
            temporary.replace(target)
        finally:
            if temporary.is_dir():
                shutil.rmtree(temporary)
            temporary.unlink(missing_ok=True)


def _fetch(url: str, checksum: str, path: Path) -> None:
    print(f"Downloading {url}", file=sys.stderr)
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT)  # torchvision's downloader has no time-out of its own.
    try:
        download_url(url, path.parent, path.name)
    finally:
        socket.setdefaulttimeout(before)
    algorithm, _, expected = checksum.rpartition(":")
    if not hashlib.new(algorithm or "md5", path.read_bytes(), usedforsecurity=False).hexdigest().startswith(expected):
        raise OSError("the file is cut or altered: its checksum is wrong")


def download(source: Source, target: Path, otherwise: str = OFFLINE) -> Path:
    """Fetch a file once, however many processes ask. `target` is whole and checked, or absent."""
    if target.exists():
        return target
    for url in source.urls:
        try:
            with creating(target) as temporary:
                if temporary:
                    _fetch(url, source.checksum, temporary)
            return target
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            cause = error
    raise InputError(f"Could not download {url} ({cause}). Put that file at {target}, {otherwise}.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file raises into one line."""
    try:
        yield
    except InputError:
        raise
    except (
        *(OSError, EOFError, ValueError, LookupError, TypeError, AttributeError),
        *(zlib.error, struct.error, tarfile.TarError, zipfile.BadZipFile, pickle.UnpicklingError),
    ) as error:
        raise InputError(f"Cannot read {path} ({error}). Replace it, or delete it to download it again.") from error


def refuse_escapes(archive: Path, names: Iterable[str]) -> None:
    for name in names:
        if any(path.anchor or ".." in path.parts for path in (PurePosixPath(name), PureWindowsPath(name))):
            raise InputError(f"{archive} holds a path outside its folder, {name!r}. Replace it with the official file.")


def unzip(archive: Path, target: Path) -> Path:
    with reading(archive), zipfile.ZipFile(archive) as packed, creating(target) as temporary:
        refuse_escapes(archive, packed.namelist())
        if temporary:
            packed.extractall(temporary)
    return target


class ArraysOnly(pickle.Unpickler):
    """An unpickler that builds NumPy arrays and plain containers, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy.core.multiarray", "scalar"): np.uint8(0).__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): np.empty(1).__reduce_ex__(5)[0],
            ("_codecs", "encode"): str.encode,  # how protocol 2 writes bytes
        }
        try:
            return allowed[module.replace("numpy._core", "numpy.core"), name]
        except KeyError:
            raise pickle.UnpicklingError(f"it names {module}.{name}, and only NumPy arrays are allowed") from None


def _unpickle(content: bytes) -> dict[str, Any]:
    found = ArraysOnly(io.BytesIO(content), encoding="latin1").load()
    return {os.fsdecode(key): value for key, value in found.items()}


def _cifar_names(content: bytes, binary: bool, classes: int) -> list[str]:
    names = content.split() if binary else _unpickle(content)["fine_label_names" if classes == 100 else "label_names"]
    if len(set(names)) != classes:
        raise ValueError(f"it does not name {classes} classes")
    return list(map(os.fsdecode, names))


def cifar_batch(content: bytes, binary: bool, classes: int) -> tuple[np.ndarray, np.ndarray]:
    if binary:
        rows = np.frombuffer(content, np.uint8).reshape(-1, 3072 + (2 if classes == 100 else 1))
        pixels, labels = rows[:, -3072:], rows[:, -3073]
    else:
        batch = _unpickle(content)
        pixels, labels = batch["data"], np.array(batch["fine_labels" if classes == 100 else "labels"])
    whole = pixels.dtype == np.uint8 and pixels.shape == (len(labels), 3072)
    if not whole or not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError("its images or labels are not CIFAR's")
    return pixels.reshape(-1, 3, 32, 32), labels


def untar(archive: Path) -> dict[str, bytes]:
    """The files of a .tar.gz by their base names. Nothing is written, so the folder may be read-only."""
    with reading(archive), tarfile.open(fileobj=io.BytesIO(gzip.decompress(archive.read_bytes()))) as packed:
        refuse_escapes(archive, packed.getnames())
        files = {PurePosixPath(member.name).name: packed.extractfile(member) for member in packed if member.isfile()}
        return {name: file.read() for name, file in files.items() if file}


def cifar_places(name: str, root: Path) -> list[Path]:
    """The pickles, the binary version and their archives, as far as they exist under `root`."""
    stem = name.replace("cifar", "cifar-")
    folders = [f"{stem}-{form}" for form in ("python", "batches-py", "binary", "batches-bin")]
    archives = [f"{stem}-python.tar.gz", f"{stem}-binary.tar.gz"]
    places = [parent / child for child in folders + archives for parent in (root, root / name)]
    return [place for place in places if place.exists()] or ([root] if root.name in folders else [])


def read_cifar(name: str, root: Path) -> tuple[list[str], list[Labelled]]:
    """The class names and the training and test splits of "cifar10" or "cifar100"."""
    classes = int(name.removeprefix("cifar"))
    place = (cifar_places(name, root) or [download(CIFAR[name], root / f"cifar-{classes}-python.tar.gz")])[0]
    packed, binary = untar(place) if place.is_file() else {}, "bin" in place.name

    def batch(stem: str) -> tuple[np.ndarray, np.ndarray]:
        file = f"{stem}.bin" if binary else stem
        if file not in packed and not (place / file).exists():
            raise InputError(f"{place} lacks the file {file}. Restore it, or delete {place} to download it again.")
        with reading(place if packed else place / file):
            return cifar_batch(packed.pop(file) if packed else (place / file).read_bytes(), binary, classes)

    stems = [["train"], ["test"]] if classes == 100 else [[f"data_batch_{n}" for n in range(1, 6)], ["test_batch"]]
    splits = [labelled(*map(np.concatenate, zip(*map(batch, split), strict=True))) for split in stems]
    names = [str(label) for label in range(classes)]
    for file in ("meta", "batches.meta", "fine_label_names.txt", "batches.meta.txt"):
        if file in packed or (place / file).is_file():
            with reading(place / file):
                names = _cifar_names(packed.get(file) or (place / file).read_bytes(), binary, classes)
    return names, splits


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    with reading(path):
        content = path.read_bytes()
        if content[:2] == b"\x1f\x8b":
            content = gzip.decompress(content)
        magic, *shape = struct.unpack_from(f">{dimensions + 1}I", content)
        values = np.frombuffer(content, np.uint8, offset=4 * dimensions + 4)
        if magic != 0x800 + dimensions:
            raise ValueError("it is not an IDX file of the right kind")
        if len(values) != math.prod(shape):
            raise ValueError(f"it is cut or padded: {len(values):,} values in place of {math.prod(shape):,}")
        return values.reshape(shape).copy()


def find_idx(name: str, root: Path, file: str) -> Path:
    """MNIST and Fashion-MNIST share their file names, so only the name of the folder tells them apart."""
    plain = file.removesuffix(".gz")
    forms = [form + suffix for form in (plain, plain.replace("-idx", ".idx")) for suffix in ("", ".gz")]
    own = [folder for folder in (root, *sorted(root.glob("*"))) if names_match(folder.resolve().name, name)]
    for path in (place / form for folder in own for place in (folder / "raw", folder) for form in forms):
        if path.is_file():
            return path
    target = root / ("MNIST" if name == "mnist" else "FashionMNIST") / "raw" / file
    if any((root / form).is_file() for form in forms):
        raise InputError(f"The IDX files in {root} could be MNIST or Fashion-MNIST. Move {name}'s to {target.parent}.")
    return download(IDX[name][file], target)


def names_match(first: str, second: str) -> bool:
    return [c for c in first.casefold() if c.isalnum()] == [c for c in second.casefold() if c.isalnum()]


def read_mnist(name: str, root: Path) -> list[Labelled]:
    """The training and test splits of "mnist" or "fashion-mnist"."""
    splits = []
    for split in ("train", "t10k"):
        images = read_idx(find_idx(name, root, f"{split}-images-idx3-ubyte.gz"), 3)
        labels = read_idx(path := find_idx(name, root, f"{split}-labels-idx1-ubyte.gz"), 1)
        if len(labels) != len(images) or labels.max() > 9:
            raise InputError(f"{path} does not fit its images. Replace it, or delete it to download it again.")
        splits.append(labelled(images[:, None], labels))
    return splits
