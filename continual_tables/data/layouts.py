"""Which file of a folder has which class and split. What could be misread is refused, with the command to give."""

import os
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from continual_tables.data import images, labels
from continual_tables.data.labels import Listing
from continual_tables.messages import InputError

LABEL_FILES = ("val_annotations.txt", "loc_val_solution.csv")
TRAIN, TEST, VAL = ("train", "training"), ("test", "testing"), ("val", "valid", "validation")
_ARCHIVES = (".tar", ".tgz", ".gz", ".zip")
_DEEPEST = 64  # folders inside one another


@dataclass
class Layout:
    splits: list[Listing]  # the training split and, if there is one, the test split
    tested_on: str = ""
    lists: list[Path] = field(default_factory=list)  # the label files that were read
    warnings: list[str] = field(default_factory=list)


def visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        found = [Path(entry) for entry in entries if entry.is_dir() and visible(entry.name)]
    leading_up = [child for child in found if child.is_symlink() and folder.resolve().is_relative_to(child.resolve())]
    return sorted(set(found) - set(leading_up))


def named(folder: Path, names: tuple[str, ...]) -> Path | None:
    """The one subfolder with one of these names, in any letter case."""
    return _only([child for child in subfolders(folder) if child.name.casefold() in names])


def _only(found: list[Path]) -> Path | None:
    if len(found) > 1:
        raise InputError(f"{found[0]} and {found[1]} name the same split. Rename or remove one.")
    return found[0] if found else None


def _walk(folder: Path, home: Path, seen: set[Path]) -> Iterator[str]:
    """Every visible file. A link is passed over if it leads up, or to what a walk of `home` reaches anyway."""
    real_home, waiting = home.resolve(), [folder]
    while waiting:
        if (real := (current := waiting.pop()).resolve()) in seen:
            continue
        seen.add(real)
        if len(current.parts) - len(folder.parts) > _DEEPEST:
            raise InputError(f"{folder} has folders more than {_DEEPEST} deep. Move the images nearer the top.")
        with os.scandir(current) as entries:
            for entry in sorted((entry for entry in entries if visible(entry.name)), key=lambda entry: entry.name):
                if entry.is_symlink():
                    target = Path(os.path.realpath(entry))
                    inside = target.is_relative_to(real_home) and all(map(visible, target.relative_to(real_home).parts))
                    reached = inside and (target.is_dir() or (target.is_file() and target.suffix == Path(entry).suffix))
                    if reached or real.is_relative_to(target) or real_home.is_relative_to(target):
                        continue
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    waiting.append(Path(entry))
                else:
                    yield entry.path


def _images(folder: Path, home: Path, seen: set[Path]) -> Iterator[str]:
    suffixes = images.suffixes()
    return (file for file in _walk(folder, home, seen) if file.lower().endswith(suffixes))


def image_files(folder: Path) -> list[str]:
    return sorted(_images(folder, folder, set()))


def passed_over(top: Path, layout: Layout) -> Counter[str]:
    """The files that no split has, by suffix."""
    real = cache(os.path.realpath)

    def place(file: str) -> tuple[str, str]:
        return real(os.path.dirname(file)), os.path.basename(file)

    used = {place(file) for listing in layout.splits for files in listing.values() for file in files}
    used |= {place(str(path)) for path in layout.lists}
    unused = [file for file in _walk(top, top, set()) if place(file) not in used]
    return Counter(os.path.splitext(file)[1].lower() or "no suffix" for file in unused)


def _refuse_archives(folder: Path) -> None:
    if parquet := sorted([*folder.glob("*.parquet"), *folder.glob("*/*.parquet")]):
        raise InputError(f"{parquet[0]} is a Parquet file, which is not read. Save its images in class folders.")
    if packed := sorted(path for path in folder.iterdir() if path.suffix.lower() in _ARCHIVES and path.is_file()):
        raise InputError(f"{packed[0]} is still packed. Unpack each archive in {folder} into a folder of its own.")


def _command(*folders: Path) -> str:
    return shlex.join(["--dataset", *map(str, folders)])


def list_classes(folder: Path) -> Listing:
    listing: Listing = {}
    seen: set[Path] = set()
    for child in subfolders(folder):
        name = unicodedata.normalize("NFC", child.name)  # macOS writes accents decomposed
        if name in listing:
            raise InputError(f"Two folders in {folder} are both named {name!r}. Merge them or rename one.")
        if child.resolve() in seen:
            raise InputError(f"{child} and another class are links to the same images. Remove one.")
        listing[name] = sorted(_images(child, folder, seen))
    if len(listing) < 2:
        _refuse_archives(folder)
        raise InputError(f"{folder} needs at least two class folders. Put each class's images in a folder of its own.")
    full = [child for child, files in zip(subfolders(folder), listing.values(), strict=True) if files]
    deep = [child for child in full if len(subfolders(child)) > 1]
    # One folder that is sorted into classes, beside a few of notes or of examples.
    if len(deep) == 1 and (len(full) == 1 or len(subfolders(deep[0])) > len(listing) <= 3):
        others = ", ".join(name for name in listing if name != deep[0].name)
        raise InputError(
            f"The classes seem to be in {deep[0]}, beside {others}. Give `{_command(deep[0])}`. "
            f"If {deep[0].name} is one class, move its images out of their subfolders."
        )
    if empty := [child for child in subfolders(folder) if child not in full]:
        _refuse_archives(empty[0])
        raise InputError(f"The class folder {empty[0]} has no images. Add some or remove it.")
    return listing


def _domain_warning(folder: Path) -> list[str]:
    """Nothing tells site1/cat from cat/indoor, so the top folders stay the classes."""
    tops = subfolders(folder)
    below = [{child.name for child in subfolders(top)} for top in tops]
    shared = sorted(set.intersection(*below))
    if len(shared) < 2 or 2 * len(shared) < min(map(len, below)):
        return []
    return [
        f"there are both {tops[0].name}/{shared[0]} and {tops[1].name}/{shared[0]}, so the folders that are read as "
        f"classes may be domains. For a task of each, run `accelerate launch exp_multidataset.py {_command(*tops)}`"
    ]


def _split_in(name: str) -> tuple[tuple[str, ...] | None, list[str]]:
    """The split that a name such as "cars_test" or "TrainingSet" mentions, and its other words."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z]|(?:set|data|images)\b)", " ", name).casefold())
    splits = [split for split in (TRAIN, TEST, VAL) if not set(words).isdisjoint(split)]
    return splits[0] if len(splits) == 1 else None, [word for word in words if word not in TRAIN + TEST + VAL]


def _unwrapped(folder: Path) -> Path:
    """Past the folders that an archive wraps around its content, as in train/train."""
    for _ in range(8):
        if len(children := subfolders(folder)) != 1 or not subfolders(children[0]):
            break
        folder = children[0]
    return folder


def is_flat(folder: Path) -> bool:
    names = [child.name.casefold() for child in subfolders(folder)]
    doubled = names == [folder.name.casefold()] and is_flat(subfolders(folder)[0])
    return names in ([], ["images"]) or doubled


def _split_folders(root: Path) -> list[Path | None]:
    """Training, test and validation. "bullet_train" may be a class, so such a name needs a partner."""
    exact = [named(root, names) for names in (TRAIN, TEST, VAL)]
    mentions = {child: _split_in(child.name) for child in subfolders(root)}
    trains = [child for child, (split, _) in mentions.items() if split == TRAIN]

    def partners(train: Path, other: Path) -> bool:
        alike = mentions[train][1] == mentions[other][1]
        sorted_alike = {c.name for c in subfolders(_unwrapped(train))} & {c.name for c in subfolders(_unwrapped(other))}
        return mentions[other][0] in (TEST, VAL) and (alike or len(sorted_alike) > 1)

    if exact[0] and (exact[1] or exact[2]):
        return exact
    pairs = [(train, other) for train in trains for other in mentions if partners(train, other)]
    paired = sorted({child for pair in pairs for child in pair})
    if not paired or (len(mentions) > 2 * len(paired) and all(map(is_flat, paired))):
        return exact
    return [_only([child for child in paired if mentions[child][0] == split]) for split in (TRAIN, TEST, VAL)]


def _lists(folder: Path, split: tuple[str, ...]) -> list[Path]:
    """Files such as train.csv or val_labels.txt."""
    files = sorted(p for p in folder.iterdir() if p.suffix.lower() in (".csv", ".tsv", ".txt") and visible(p.name))
    of_split = [path for path in files if _split_in(path.stem)[0] == split]
    return [path for path in of_split if set(_split_in(path.stem)[1]) <= {"labels", "label", "list"}]


def list_by_label_file(folder: Path, label_file: Path, classes: list[str]) -> Listing:
    """Label every image of a flat folder."""
    files = image_files(folder)
    listing = labels.read(label_file, labels.finder(folder.parent, files, bool), classes) or {}
    if unlisted := set(files).difference(*listing.values()):
        raise InputError(f"{label_file} has no line for {min(unlisted)}. Add one, or remove the image.")
    return listing


def _by_lists(root: Path) -> Layout | None:
    if not _lists(root, TRAIN):
        return None
    files = image_files(root)

    def read(split: tuple[str, ...]) -> tuple[Listing, str] | None:
        def in_its_folder(file: str) -> bool:
            return any(_split_in(part)[0] == split for part in Path(file).relative_to(root).parts[:-1])

        find = labels.finder(root, files, in_its_folder) if _lists(root, split) else None
        found = {path: listing for path in _lists(root, split) if find and (listing := labels.read(path, find))}
        return (found[path], path.name) if (path := _only(list(found))) else None

    if not (train := read(TRAIN)):
        return None
    if len(train[0]) < 2:
        raise InputError(f"{root / train[1]} has only one class. Check that its labels are in a column named label.")
    test = read(TEST) or read(VAL)
    found = [train, test] if test else [train]
    return Layout([listing for listing, _ in found], test[1] if test else "", [root / name for _, name in found])


def _test_split(root: Path, classes: list[str]) -> Layout | None:
    train, test, val = _split_folders(root)
    for folder, split in ((test, TEST), (val, VAL)):
        if folder and not is_flat(_unwrapped(folder)):
            return Layout([list_classes(_unwrapped(folder))], f"{folder.name}/")
        if not folder:
            continue
        places = [folder, root, *root.parents[:3]] if split == VAL else []  # Kaggle's file lies three levels up
        known = [file for place in places for file in sorted(place.glob("*")) if file.name.casefold() in LABEL_FILES]
        if val and split == TEST and not is_flat(_unwrapped(val)):
            continue  # Class folders come before any list.
        for file in [*known, *_lists(root, split)]:
            find = labels.finder(root, image_files(folder), bool)
            if file in known or labels.read(file, find, classes):
                return Layout([list_by_label_file(folder, file, classes)], f"{folder.name}/, by {file.name}", [file])
    if val or test:
        raise InputError(
            f"The images in {val or test} have no labels. Sort them into class folders, or put a list in {root}: "
            'test.csv or val.csv with the columns "image,label", val_annotations.txt or LOC_val_solution.csv.'
        )
    if others := [child for child in subfolders(root) if child != train]:
        raise InputError(f"{others[0]} could be a class or a split. Name it test, or move it out of {root}.")
    return None


def _same_images(first: list[Listing], second: list[Listing]) -> bool:
    """Whether two layouts group the same files, whatever they call the classes."""
    return [sorted(listing.values()) for listing in first] == [sorted(listing.values()) for listing in second]


def _by_folders(root: Path, training: Listing, listed: Layout) -> Layout:
    """Lists that only repeat the class folders leave the classes their names, and the set its stored runs."""
    with suppress(InputError):
        found = _test_split(root, list(training)) or Layout([])
        if _same_images(listed.splits, [training, *found.splits]):
            return replace(found, splits=[training, *found.splits], lists=listed.lists)
    return listed


def _find_layout(top: Path) -> Layout:
    start = next((top / inner for inner in ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC") if (top / inner).is_dir()), top)
    root = _unwrapped(start)
    train, test, val = _split_folders(root)
    if train and not is_flat(_unwrapped(train)):
        training = list_classes(_unwrapped(train))
        listed = _by_lists(root)
        if listed and len(listed.splits) == 1 and (test or val) and not _same_images(listed.splits, [training]):
            raise InputError(f"{listed.lists[0]} lists training images. Add a list for {test or val}, or remove it.")
        if listed and (len(listed.splits) > 1 or not (test or val)):
            return _by_folders(root, training, listed)
        found = _test_split(root, list(training)) or Layout([])
        return replace(found, splits=[training, *found.splits])
    only = subfolders(root) if len(subfolders(root)) == 1 else []
    for place in [*only, root, *(parent for parent in root.parents if parent.is_relative_to(start))]:
        if layout := _by_lists(place):
            return layout
    if len(subfolders(root)) < 2 and (lists := _lists(root, TRAIN)):
        raise InputError(f'{lists[0]} names no image with a class. Give it the columns "image,label".')
    splits = [folder for folder in (train, test, val) if folder]
    others = [child for child in subfolders(root) if child not in splits and any(_images(child, child, set()))]
    if train and (not others or train.name.casefold() not in TRAIN):  # a class may be called "train"
        _refuse_archives(train)
        raise InputError(
            f"{train} has no class folders: the splits {', '.join(folder.name for folder in splits)} have no labels. "
            f'Sort their images into class folders, or put train.csv and test.csv with "image,label" in {root}.'
        )
    if any(not is_flat(folder) for folder in splits):
        raise InputError(f"{root} has a test or validation split and no training split. Name that folder train.")
    return Layout([list_classes(root)], warnings=_domain_warning(root))


def layout_of(top: Path) -> Layout:
    layout = _find_layout(top)
    training, test = layout.splits[0], layout.splits[-1]
    if unshared := training.keys() ^ test.keys():
        name = min(unshared)
        lacking = "test" if name in training else "training"
        raise InputError(f"The {lacking} split of {top} lacks the class {name!r}. Add its images or remove the class.")
    return layout
