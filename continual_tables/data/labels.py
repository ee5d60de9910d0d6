"""A file that lists images with their classes, as CSV or as "path label" text, read by column."""

import codecs
import csv
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from continual_tables.data import images
from continual_tables.messages import InputError

Listing = dict[str, list[str]]  # the files of each class
_Lines = list[tuple[int, list[str]]]  # each line's number and fields
_Finder = Callable[[str], list[str]]
_IMAGE_HEADERS = ("filename", "file", "path", "filepath", "imagepath", "imagename", "imageid", "img", "id")
_LABEL_HEADERS = ("class", "classname", "classid", "category", "labels", "target", "predictionstring")


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def finder(root: Path, files: Sequence[str], preferred: Callable[[str], bool]) -> _Finder:
    """The files that a field can mean: by the end of their path, with or without the suffix, or by a longer path."""
    by_end: dict[str, list[str]] = {}
    whole: dict[str, list[str]] = {}
    for file in files:
        parts = _fold(file[len(str(root)) + 1 :]).replace("\\", "/").split("/")
        whole.setdefault("/".join(parts), []).append(file)
        for end in ("/".join(parts[start:]) for start in range(len(parts))):
            for key in (end, end.rpartition(".")[0]):
                by_end.setdefault(key, []).append(file)

    @cache
    def find(field: str) -> list[str]:
        parts = [part for part in _fold(field).replace("\\", "/").split("/") if part not in ("", ".")]
        longer = (whole.get("/".join(parts[start:])) for start in range(len(parts)))
        found = whole.get("/".join(parts)) or by_end.get("/".join(parts)) or next(filter(None, longer), [])
        if len(found) > 1:
            found = list(filter(preferred, found)) or found
            found = [file for file in found if field in file] or found
        return found

    return find


def as_number(label: str) -> float | None:
    return float(label) if re.fullmatch(r"[-+]?[0-9]+(\.[0-9]*)?", label) else None


def _lines(path: Path, find: _Finder) -> _Lines:
    """Split in the way that makes most lines name an image, and then gives the lines the most even width."""
    content = path.read_bytes()
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = [line.strip(" ") for line in content.decode("utf-16" if utf16 else "utf-8-sig", "replace").splitlines()]
    ways: list[_Lines] = []
    for mark in ",;\t| ":
        reader = csv.reader([f"{line}\n" for line in lines], delimiter=mark, skipinitialspace=True)
        with suppress(csv.Error):
            ways.append([(reader.line_num - "".join(fields).count("\n"), fields) for fields in reader])
    for split in (str.rsplit, str.split):  # for paths with spaces, and for labels with spaces
        ways.append(list(enumerate((split(line, maxsplit=1) for line in lines), 1)))
    ways = [[(number, _trimmed(fields)) for number, fields in way if any(_trimmed(fields))] for way in ways]

    def merit(way: _Lines) -> tuple[int, int]:
        rows = [fields for _, fields in way if len(fields) > 1]
        return sum(any(map(find, fields)) for fields in rows), -len(set(map(len, rows)))

    best = max(ways, key=merit) if any(merit(way)[0] for way in ways) else ways[0]
    for number, fields in best:
        inside = [word for field in fields for word in re.findall(r"\n([^,;\t|\n]+)", field)]
        if any(map(find, inside)):
            raise InputError(f"Line {number} of {path} opens a quotation that takes in later images. Close it.")
    return best


def _trimmed(fields: list[str]) -> list[str]:
    return [field.strip().strip("'") for field in fields]


def _named(fields: list[str], settling: str, others: Sequence[str]) -> list[int]:
    names = [re.sub(r"[\W_]", "", field).lower() for field in fields]
    return [names.index(settling)] if settling in names else [n for n, name in enumerate(names) if name in others]


def _listing(path: Path, lines: _Lines, columns: tuple[int, int], find: _Finder, classes: Sequence[str]) -> Listing:
    """With `classes`, the file may also list images that are not there, as ImageNet's does beside a part of it."""
    known = {_fold(name): name for name in classes} | {name: name for name in classes}
    padding = [""] * (max(columns) + 1)
    pairs = [(number, (fields + padding)[columns[0]], (fields + padding)[columns[1]]) for number, fields in lines]
    first = next((number for number, image, _ in pairs if find(image)), 0)
    uses, suffixes = Counter(label for _, image, label in pairs if label and image), images.suffixes()
    labels: dict[str, str] = {}
    spellings: dict[object, str] = {}
    for number, image, label in pairs:
        where, files = f"Line {number} of {path}", find(image)
        is_data = image.lower().endswith(suffixes) or (label and number > first) or uses[label] > 1
        if not files and not classes and is_data and not image.startswith("#"):
            raise InputError(f"{where} names {image!r}, and there is no such image. Correct that line.")
        if len(files) > 1:
            raise InputError(f"{where} could mean {files[0]} or {files[1]}. Give the path from {path.parent}.")
        if not files:
            continue  # a title, a header or a remark
        if "\ufffd" in label:
            raise InputError(f"{where} has a class that is not in UTF-8. Save the file as UTF-8.")
        name: str | None = unicodedata.normalize("NFC", label)
        if classes:  # Kaggle's field goes on after the class
            name = next((known[key] for key in (name, _fold(label), *_fold(label).split()[:1]) if key in known), None)
        if not name or labels.setdefault(files[0], name) != name:
            lacking = "no class of the training split" if classes else "no class"
            problem = "a second, different class" if name else lacking
            raise InputError(f"{where} gives {os.path.basename(files[0])} {problem}. Correct that line.")
        folded = unicodedata.normalize("NFKC", name).casefold().strip(".\0")
        meaning = folded if as_number(name) is None else float(name)
        if not classes and spellings.setdefault(meaning, name) != name:
            raise InputError(f"{where} has {name!r}, after {spellings[meaning]!r}. Spell them alike, or apart.")
    listing: Listing = {}
    for file in sorted(labels):
        listing.setdefault(labels[file], []).append(file)
    return listing


def _by_folder(path: Path, lines: _Lines, find: _Finder, classes: Sequence[str]) -> Listing | None:
    """A list of images alone chooses them, and their folders are their classes."""
    named = [(number, [image, *(Path(file).parent.name for file in find(image)[:1])]) for number, (image, *_) in lines]
    if len({fields[1] for _, fields in named if fields[1:]}) < 2:
        return None
    return _listing(path, named, (0, 1), find, classes)


def read(path: Path, find: _Finder, classes: Sequence[str] = ()) -> Listing | None:
    """None if the file gives no classes. Unless a header settles the columns, only one reading may fit."""
    lines = _lines(path, find)
    data = [(number, fields) for number, fields in lines if len(fields) > 1 and any(map(find, fields))]
    if not data:
        words = [field.lower() for _, fields in lines if len(fields) > 1 for field in fields]
        if any(word.endswith(images.suffixes()) for word in words):
            raise InputError(f"None of the images that {path} names is there. Put them beside it, or mend its paths.")
        return _by_folder(path, lines, find, classes)
    width = max(len(fields) for _, fields in data)
    if width == 6 and path.name.casefold() == "val_annotations.txt":
        width = 2  # Tiny ImageNet's boxes follow
    values = [[fields[column] for _, fields in data if column < len(fields)] for column in range(width)]
    hits = [sum(bool(find(value)) for value in column) for column in values]
    of_images = [column for column in range(width) if 2 * hits[column] > max(hits)]
    of_labels = [column for column in range(width) if any(values[column])]
    if width > 2 and not classes:  # a column that counts the lines, as pandas writes, is no class
        of_labels = [c for c in of_labels if values[c] != [str(number) for number in range(len(data))]]
    first, _ = data[0]
    for fields in (fields for number, fields in lines if number < first and len(fields) > 1):
        of_images = [c for c in _named(fields, "image", _IMAGE_HEADERS) if c in of_images] or of_images
        of_labels = _named(fields, "label", _LABEL_HEADERS) or of_labels
        is_header = _named(fields, "image", _IMAGE_HEADERS) or _named(fields, "label", _LABEL_HEADERS)
        if is_header and (longer := [number for number, more in data if any(more[len(fields) :])]):
            raise InputError(f"Line {longer[0]} of {path} has more fields than its header. Put its label in quotes.")
    readings, errors = [], []
    for columns in ((i, j) for i in sorted(of_images, key=lambda c: -hits[c]) for j in of_labels if i != j):
        try:
            readings.append(_listing(path, lines, columns, find, classes))
        except InputError as error:
            errors.append(error)
    # With no classes to check by, a column that fails is no proof that another is the one that was meant.
    undecided = not classes and len(of_labels) - bool(set(of_labels) & set(of_images)) > 1
    if undecided or any(other != readings[0] for other in readings):
        raise InputError(f'The columns of {path} can be read in more than one way. Name two, as in "image,label".')
    if errors and not readings:
        raise errors[0]
    return readings[0] if readings else None
