"""A folder of image files as labelled splits: decoded once into a cache, or listed for streaming."""

import hashlib
import os
import tempfile
import warnings
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from continual_tables.data import images, layouts
from continual_tables.data.images import Ranges, decode, square
from continual_tables.data.readers import Labelled, content_hash, creating
from continual_tables.device.launcher import cores_for_this_process
from continual_tables.messages import InputError

MAX_DECODED_BYTES = 2_000_000_000  # a larger set is streamed


@dataclass
class Folder:
    classes: list[str]
    splits: list[Labelled]
    tested_on: str = "its own test split"
    passed_over: str = ""
    remarks: list[str] = field(default_factory=list)
    ranges: Ranges = field(default_factory=dict)  # those that are not the usual ones


class _Files(NamedTuple):
    hashes: np.ndarray
    pixels: np.ndarray
    values: np.ndarray  # of an image with more than 8 bits: their kind, least and greatest


def _inspect(files: list[str], size: int | None, interpolation: str, ranges: Ranges, reports_in: Path | None) -> _Files:
    """With no `size` the files will be streamed, and are decoded only to find damage early."""
    count, side = len(files), size or 0
    found = _Files(np.empty(count, np.uint64), np.empty((count, 3, side, side), np.uint8), np.empty((count, 3)))

    def inspect(place: int) -> str | None:
        try:
            decoded = decode(files[place], 4 * size if size else 1, ranges)
        except InputError as error:
            return str(error)
        found.values[place] = decoded.kind, decoded.least, decoded.greatest
        if size:
            found.pixels[place] = square(decoded.image, size, interpolation)
            found.hashes[place] = content_hash(found.pixels[place].tobytes())
        else:
            scale = " ".join(map(repr, ranges.get(decoded.kind, ())))
            found.hashes[place] = content_hash(Path(files[place]).read_bytes() + scale.encode())
        return None

    with ThreadPool(cores_for_this_process()) as pool, warnings.catch_warnings(action="ignore"):
        faults = list(filter(None, tqdm(pool.imap(inspect, range(count), 64), "Reading images", count, disable=None)))
    if len(faults) > 1:
        listed = (reports_in or Path(tempfile.mkdtemp())) / "damaged-images.txt"
        listed.write_bytes(os.fsencode("\n".join(faults) + "\n"))
        raise InputError(f"{faults[0]} There are {len(faults):,} such images, and {listed} lists them all.")
    if faults:
        raise InputError(faults[0])
    return found


def _cached(files: list[str], size: int | None, interpolation: str, ranges: Ranges, cache: Path | None) -> _Files:
    if cache is None:
        return _inspect(files, size, interpolation, ranges, None)
    key = hashlib.sha256(f"3 {size} {interpolation} {ranges}".encode())
    for file in files:
        key.update(os.fsencode(file))
        with suppress(FileNotFoundError):  # A broken link is told with the damaged files.
            status = os.stat(file)
            # No program can put back the time of a file's last change, as it can the time of its modification.
            key.update(f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}".encode())
    target = cache / f"{key.hexdigest()[:20]}.npz"
    with creating(target) as temporary:
        if temporary:
            found = _inspect(files, size, interpolation, ranges, cache.parent)
            with temporary.open("wb") as output:
                np.savez(output, hashes=found.hashes, pixels=found.pixels, values=found.values)
            return found
    try:
        with target.open("rb") as packed, np.load(packed) as stored:
            return _Files(*(stored[name] for name in _Files._fields))
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError, FileNotFoundError):
        target.unlink(missing_ok=True)
        return _cached(files, size, interpolation, ranges, cache)


def read_folder(
    top: Path, size: int, cache: Path | None, stream: bool = False, interpolation: str = "bilinear"
) -> Folder:
    """One or two splits: as pixels of side `size`, or as paths if they are to be streamed."""
    top = top.resolve()
    layout = layouts.layout_of(top)
    classes = sorted(layout.splits[0])
    unused = ", ".join(f"{count:,} {suffix}" for suffix, count in layouts.passed_over(top, layout).most_common())
    folder = Folder(classes, [], layout.tested_on, unused, layout.warnings)
    files = [file for listing in layout.splits for name in classes for file in listing[name]]
    stream = stream or len(files) * 3 * size * size > MAX_DECODED_BYTES
    side = None if stream else size
    found = _cached(files, side, interpolation, {}, cache)

    for kind, name in ((images.WHOLE, "more than 8 bits"), (images.FLOAT, "floating-point values")):
        deep = np.flatnonzero(found.values[:, 0] == kind)
        if not len(deep):
            continue
        least, greatest = float(found.values[deep, 1].min()), float(found.values[deep, 2].max())
        black, white = images.range_for(kind, least, greatest)
        folder.remarks.append(
            f"{len(deep):,} images have {name}, from {least:g} to {greatest:g}, "
            f"and all are scaled so that {black:g} is black and {white:g} is white"
        )
        if (black, white) != images.USUAL_RANGES[kind]:
            folder.ranges[kind] = black, white
            again = _cached([files[place] for place in deep], side, interpolation, folder.ranges, cache)
            found.hashes[deep], found.pixels[deep] = again.hashes, again.pixels

    # An array of bytes, unlike a list of strings, is not copied page by page into each worker process.
    stored, start = np.array([os.fsencode(file) for file in files]) if stream else found.pixels, 0
    for listing in layout.splits:
        labels = np.repeat(np.arange(len(classes)), [len(listing[name]) for name in classes])
        own = slice(start, start + len(labels))
        folder.splits.append(Labelled(stored[own], labels, found.hashes[own]))
        start = own.stop
    return folder
