"""A folder of image files as labelled splits: decoded once into a cache, or listed for streaming."""

import hashlib
import os
import tempfile
import warnings
import zipfile
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import images
import layouts
from errors import InputError
from images import MAX_PIXELS, decode, square
from labels import Listing
from layouts import (
    LABEL_FILES,
    TEST,
    TRAIN,
    VAL,
    image_files,
    is_flat,
    list_by_label_file,
    list_classes,
    list_splits,
    list_test_split,
    named,
    subfolders,
    visible,
)
from readers import Labelled, content_hash, creating

FORMATS, EXTENSIONS = tuple(images._formats()), images._suffixes()
MAX_DECODED_BYTES = 2_000_000_000  # a larger set is streamed


class _Files(NamedTuple):
    hashes: np.ndarray
    pixels: np.ndarray
    values: np.ndarray  # of an image with more than 8 bits: their kind, least and greatest


class _Folder(NamedTuple):
    classes: list[str]
    splits: list[Labelled]
    tested_on: str = "its own test split"
    passed_over: str = ""
    remarks: tuple[str, ...] = ()


class _Damaged(InputError):
    """Its `faults` has a message for each file."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__(faults[0])
        self.faults = faults


def _inspect(path: str, size: int | None) -> tuple[int, np.ndarray | None, tuple[float, ...]]:
    image = decode(path, at_least=4 * size if size else 1)
    if size is None:
        file, _, scale = path.partition("\0")
        return content_hash(Path(file).read_bytes() + scale.encode()), None, image.info["values"]
    pixels = square(image, size)
    return content_hash(pixels.tobytes()), pixels, image.info["values"]


def inspect_file(path: str, size: int | None) -> tuple[int, np.ndarray | None]:
    """A file's hash and pixels. With no `size` it will be streamed, and is decoded only to find damage early."""
    return _inspect(path, size)[:2]


def _inspect_files(files: list[str], size: int | None) -> _Files:
    def attempt(path: str) -> tuple[int, np.ndarray | None, tuple[float, ...]] | str:
        try:
            return _inspect(path, size)
        except InputError as error:
            return str(error)

    pixels, faults = np.empty((len(files), 3, size or 0, size or 0), np.uint8), []
    found = _Files(np.empty(len(files), np.uint64), pixels, np.empty((len(files), 3)))
    with ThreadPool() as pool, warnings.catch_warnings(action="ignore"):
        for i, result in enumerate(tqdm(pool.imap(attempt, files, 64), "Reading images", len(files), disable=None)):
            if isinstance(result, str):
                faults.append(result)
            else:
                found.hashes[i], image, found.values[i] = result
                pixels[i] = 0 if image is None else image
    if faults:
        raise _Damaged(faults)
    return found


def _cached(files: list[str], size: int | None, cache: Path | None) -> _Files:
    if cache is None:
        return _inspect_files(files, size)
    key = hashlib.sha256(f"2 {size}".encode())
    for file in files:
        key.update(os.fsencode(file))
        with suppress(FileNotFoundError):  # a broken link is told with the damaged files
            status = os.stat(file.partition("\0")[0])
            key.update(f" {status.st_size} {status.st_mtime_ns}".encode())
    target = cache / f"{key.hexdigest()[:20]}.npz"
    with creating(target) as temporary:
        if temporary:
            found = _inspect_files(files, size)
            with temporary.open("wb") as output:
                np.savez(output, hashes=found.hashes, pixels=found.pixels, values=found.values)
            return found
    try:
        with target.open("rb") as packed, np.load(packed) as stored:
            return _Files(*(stored[name] for name in _Files._fields))
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
        target.unlink()
        return _cached(files, size, cache)


def read_files(files: list[str], size: int | None, cache: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """The hashes and pixels of `files`, read again only when a name, size or modification time has changed."""
    return _cached(files, size, cache)[:2]


def _read_all(splits: list[list[str]], size: int | None, cache: Path | None) -> list[_Files]:
    """Or one refusal for all the damaged files."""
    found, faults = [], []
    for files in splits:
        try:
            found.append(_cached(files, size, cache))
        except _Damaged as error:
            faults += error.faults
    if len(faults) > 1:
        causes = [fault.removeprefix("Cannot decode ").rpartition(". ")[0] for fault in faults]
        listed = (cache.parent if cache else Path(tempfile.mkdtemp())) / "damaged-images.txt"
        listed.write_bytes(os.fsencode("\n".join(causes) + "\n"))
        raise InputError(
            f"Cannot decode {len(faults):,} images, among them {'; '.join(causes[:3])}. "
            f"Replace or remove them: {listed} lists them all."
        )
    if faults:
        raise InputError(faults[0])
    return found


def _rescale(splits: list[list[str]], found: list[_Files], size: int | None, cache: Path | None) -> list[str]:
    """Read the images of more than 8 bits again, if the whole set's range is not the usual one. Returns remarks."""
    values, remarks = np.concatenate([part.values for part in found]), []
    for kind, name in ((images._WHOLE, "more than 8 bits"), (images._FLOAT, "floating-point values")):
        if not len(chosen := values[values[:, 0] == kind]):
            continue
        least, greatest = float(chosen[:, 1].min()), float(chosen[:, 2].max())
        ends = images._ends(kind, least, greatest)
        remarks.append(
            f"{len(chosen):,} images have {name}, from {least:g} to {greatest:g}, "
            f"and all are scaled so that {ends[0]:g} is black and {ends[1]:g} is white"
        )
        for files, part in zip(splits, found, strict=True) if ends != images._USUAL[kind] else ():
            places = np.flatnonzero(part.values[:, 0] == kind)
            for place in places:
                files[place] = images._scaled(files[place], ends)
            part.hashes[places], part.pixels[places], _ = _cached([files[place] for place in places], size, cache)
    return remarks


def _read(top: Path, size: int, cache: Path | None, stream: bool = False) -> _Folder:
    layout = layouts._layout(top := top.resolve())
    classes = sorted(layout.splits[0])
    splits = [[file for name in classes for file in listing[name]] for listing in layout.splits]
    stream = stream or sum(map(len, splits)) * 3 * size * size > MAX_DECODED_BYTES
    found = _read_all(splits, None if stream else size, cache)
    remarks = [*layout.warnings, *_rescale(splits, found, None if stream else size, cache)]
    parts = []
    for listing, files, part in zip(layout.splits, splits, found, strict=True):
        labels = np.repeat(np.arange(len(classes)), [len(listing[name]) for name in classes])
        # An array of bytes, unlike a list of strings, is not copied page by page into each worker process.
        stored = np.array([os.fsencode(file) for file in files]) if stream else part.pixels
        parts.append(Labelled(stored, labels, part.hashes))
    unused = layouts._passed_over(top, layout).most_common()
    passed_over = ", ".join(f"{count:,} {suffix}" for suffix, count in unused)
    return _Folder(classes, parts, layout.tested_on, passed_over, tuple(remarks))


def read_folder(top: Path, size: int, cache: Path | None, stream: bool = False) -> tuple[list[str], list[Labelled]]:
    """The class names, and one or two splits: as pixels of side `size`, or as paths if they are to be streamed."""
    return _read(top, size, cache, stream)[:2]
