"""Folders of image files: which file has which class and split, and how a file becomes pixels."""

import codecs
import hashlib
import io
import os
import re
import unicodedata
import warnings
import zipfile
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from errors import InputError
from readers import Labelled, content_hash, creating

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
LABEL_FILES = ("val_annotations.txt", "loc_val_solution.csv")
TRAIN, TEST, VAL = ("train", "training"), ("test", "testing"), ("val", "valid", "validation")
MAX_PIXELS = 80_000_000
MAX_DECODED_BYTES = 2_000_000_000  # a larger set is streamed

Listing = dict[str, list[str]]  # the files of each class


def visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and visible(entry.name))


def named(folder: Path, names: tuple[str, ...]) -> Path | None:
    """The one subfolder with one of these names, in any letter case."""
    found = [child for child in subfolders(folder) if child.name.casefold() in names]
    if len(found) > 1:
        raise InputError(f"{found[0]} and {found[1]} name the same split. Rename or remove one.")
    return found[0] if found else None


def image_files(folder: Path) -> list[str]:
    files = []
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = filter(visible, children)
        files += [os.path.join(parent, name) for name in names if visible(name) and name.lower().endswith(EXTENSIONS)]
    return sorted(files)


def list_classes(folder: Path) -> Listing:
    listing: Listing = {}
    for child in subfolders(folder):
        name = unicodedata.normalize("NFC", child.name)  # macOS writes accents decomposed
        if name in listing:
            raise InputError(f"Two folders in {folder} are both named {name!r}. Merge them or rename one.")
        listing[name] = image_files(child)
        if not listing[name]:
            raise InputError(f"The class folder {child} has no images. Add some or remove it.")
    if len(listing) < 2:
        raise InputError(f"{folder} needs at least two class folders. Put each class's images in a folder of its own.")
    return listing


def is_flat(folder: Path) -> bool:
    return [child.name.casefold() for child in subfolders(folder)] in ([], ["images"])


def list_by_label_file(folder: Path, label_file: Path, classes: list[str]) -> Listing:
    """Label a flat folder. A line counts when it names one of its images, so titles and headers are passed over."""
    content = label_file.read_bytes()
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = unicodedata.normalize("NFC", content.decode("utf-16" if utf16 else "utf-8-sig", errors="replace"))
    files = image_files(folder)
    by_name = {unicodedata.normalize("NFC", name).casefold(): f for f in files for name in (Path(f).stem, Path(f).name)}
    class_named = {name.casefold(): name for name in classes}
    labels: dict[str, str] = {}
    for number, line in enumerate(text.casefold().splitlines(), 1):
        fields = [field.strip().strip("\"'") for field in re.split(r"[,;|\t]", line)]
        words = fields + [word.strip("\"'") for field in fields for word in field.split()]
        if file := next((by_name[word] for word in words if word in by_name), None):
            label = next((class_named[word] for word in words if word in class_named), None)
            if label is None or labels.setdefault(file, label) != label:
                problem = "a second, different class" if label else "no class of the training split"
                raise InputError(f"Line {number} of {label_file} gives {Path(file).name} {problem}. Correct that line.")
    listing: Listing = {}
    for file in files:
        if file not in labels:
            raise InputError(f"{label_file} has no line for {file}. Add one, or remove the image.")
        listing.setdefault(labels[file], []).append(file)
    return listing


def list_test_split(root: Path, classes: list[str]) -> Listing | None:
    """The test folder if it has labels, else the validation folder. None if there is neither."""
    test, val = named(root, TEST), named(root, VAL)
    for folder in (test, val):
        if folder and not is_flat(folder):
            return list_classes(folder)
    if val:
        for place in (val, root, *root.parents[:3]):  # Kaggle's file lies three levels up
            for file in sorted(place.glob("*")):
                if file.name.casefold() in LABEL_FILES:
                    return list_by_label_file(val, file, classes)
    if val or test:
        raise InputError(
            f"The images in {val or test} have no labels. Sort them into class folders, "
            f"or put val_annotations.txt or LOC_val_solution.csv in {root}, beside a folder named val."
        )
    if others := [child for child in subfolders(root) if child != named(root, TRAIN)]:
        raise InputError(f"{others[0]} could be a class or a split. Name it test, or move it out of {root}.")
    return None


def list_splits(top: Path) -> list[Listing]:
    """The training split and, if there is one, the test split."""
    root = next((top / inner for inner in ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC") if (top / inner).is_dir()), top)
    while len(children := subfolders(root)) == 1 and subfolders(children[0]):  # an archive's wrapping folder
        root = children[0]
    train = named(root, TRAIN)
    if train is None or is_flat(train):  # a class may be called "train"
        if train and all(child.name.casefold() in TRAIN + TEST + VAL for child in children):
            raise InputError(f"{train} has no class folders. Put each class's images in a folder of its own.")
        if any(child.name.casefold() in TEST + VAL and not is_flat(child) for child in children):
            raise InputError(f"{root} has a test or validation split and no training split. Name that folder train.")
        return [list_classes(root)]
    training = list_classes(train)
    test = list_test_split(root, list(training))
    if test is None:
        return [training]
    for name in sorted(training.keys() ^ test.keys()):
        lacking = "test" if name in training else "training"
        raise InputError(f"The {lacking} split of {top} lacks the class {name!r}. Add its images or remove the class.")
    return [training, test]


def decode(path: str, at_least: int | None = None) -> Image.Image:
    """An upright RGB image, transparency shown over white. A JPEG may come reduced, to no less than `at_least`."""
    try:
        image: Image.Image = Image.open(io.BytesIO(Path(path).read_bytes()), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if at_least:
            image.draft(None, (at_least, at_least))
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits in place of scaling them
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it or remove it.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"Cannot decode {path} ({cause}). Replace it or remove it.") from error


def square(image: Image.Image, size: int) -> np.ndarray:
    """The central square, as (3, size, size)."""
    return np.array(ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)).transpose(2, 0, 1)


def inspect_file(path: str, size: int | None) -> tuple[int, np.ndarray | None]:
    """A file's hash and pixels. With no `size` it will be streamed, and is decoded only to find damage early."""
    if size is None:
        decode(path, at_least=1)
        return content_hash(Path(path).read_bytes()), None
    pixels = square(decode(path, at_least=4 * size), size)
    return content_hash(pixels.tobytes()), pixels


def _inspect_files(files: list[str], size: int | None) -> tuple[np.ndarray, np.ndarray]:
    hashes = np.empty(len(files), np.uint64)
    pixels = np.empty((len(files), 3, size or 0, size or 0), np.uint8)
    with ThreadPool() as pool, warnings.catch_warnings(action="ignore"):
        results = pool.imap(partial(inspect_file, size=size), files, chunksize=64)
        for i, (digest, image) in enumerate(tqdm(results, "Reading images", len(files), disable=None)):
            hashes[i], pixels[i] = digest, 0 if image is None else image
    return hashes, pixels


def read_files(files: list[str], size: int | None, cache: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """The hashes and pixels of `files`, read again only when a name, size or modification time has changed."""
    if cache is None:
        return _inspect_files(files, size)
    key = hashlib.sha256(f"1 {size}".encode())
    for file in files:
        status = os.stat(file)
        key.update(os.fsencode(f"{file} {status.st_size} {status.st_mtime_ns}"))
    target = cache / f"{key.hexdigest()[:20]}.npz"
    with creating(target) as temporary:
        if temporary:
            hashes, pixels = _inspect_files(files, size)
            with temporary.open("wb") as output:
                np.savez(output, hashes=hashes, pixels=pixels)
            return hashes, pixels
    try:
        with target.open("rb") as packed, np.load(packed) as stored:
            return stored["hashes"], stored["pixels"]
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
        target.unlink()
        return read_files(files, size, cache)


def read_folder(top: Path, size: int, cache: Path | None, stream: bool = False) -> tuple[list[str], list[Labelled]]:
    """The class names, and one or two splits: as pixels of side `size`, or as paths if they are to be streamed."""
    listings = list_splits(top.resolve())
    classes = sorted(listings[0])
    count = sum(len(files) for listing in listings for files in listing.values())
    stream = stream or count * 3 * size * size > MAX_DECODED_BYTES
    splits = []
    for listing in listings:
        files = [file for name in classes for file in listing[name]]
        labels = np.repeat(np.arange(len(classes)), [len(listing[name]) for name in classes])
        hashes, pixels = read_files(files, None if stream else size, cache)
        # An array of bytes, unlike a list of strings, is not copied page by page into each worker process.
        splits.append(Labelled(np.array([os.fsencode(file) for file in files]) if stream else pixels, labels, hashes))
    return classes, splits
