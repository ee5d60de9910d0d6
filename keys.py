"""Which run is this? A row's key, what its records say of its code, and the older keys that mean the same."""

import dataclasses
import hashlib
import json
import lzma
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

import common
import flags
import reads
import sources
from common import Benchmark, Row, Training
from identity import _digest, _equal, _unbind, _Walk
from store import Record
from syntax import _nested

_HISTORY = Path(__file__).with_name("key_history")
_SETTINGS_OF_0_1 = (
    *("lr", "batch_size", "epochs", "lr_decay", "momentum", "weight_decay", "optimizer", "datasets", "classes"),
    *("classes_per_task", "scenario", "shape", "mean", "std", "flip", "crop", "start_at", "tasks"),
    *("train_per_class", "test_per_class", "holdout", "weights"),
)


def _pairs(path: Path) -> list[tuple[str, str]]:
    """A list that says "this digest is that one": two a line, and then any remark."""
    lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
    words = [line.partition("#")[0].split() for line in lines]
    return [(pair[0], pair[1]) for pair in words if len(pair) > 1]


def _follow(start: Sequence[str], pairs: Sequence[tuple[str, str]]) -> list[str]:
    found = list(start)
    for digest in found:  # which grows meanwhile
        found += [old for new, old in pairs if new == digest and old not in found]
    return found


@dataclass
class _Identity:
    key: str = ""
    older: list[str] = field(default_factory=list)  # the keys that release 0.1 gave the very same runs
    about: dict[str, Any] = field(default_factory=dict)  # for the record
    codes: set[CodeType] = field(default_factory=set)  # whose reads count
    words: set[str] = field(default_factory=set)  # every attribute that its code mentions
    adopted: list[tuple[str, str]] = field(default_factory=list)  # the output folder's list
    rows: list[str] = field(default_factory=list)  # the names that a record of release 0.1 may have
    changed_state: Callable[[], str] = str  # names the class attributes and globals that have changed since

    def lacking_measures(self, record: Record) -> list[str]:
        then = record.get("identity", {}).get("measures", {})
        return [name for name, digest in self.about.get("measures", {}).items() if then.get(name) != digest]

    @property
    def accepted(self) -> list[str]:
        return _follow([self.key, *self.older], self.adopted) if self.key else []

    def changed_reads(self, record: Record, adopted: bool = True) -> list[str]:
        then, pairs = record.get("identity", {}).get("reads", {}), self.adopted if adopted else []
        return [name for name, digest in then.items() if digest not in _follow([reads._now(name)], pairs)]

    def doubts(self, record: Record, key: str) -> bool:
        """Release 0.1 could give a user's row the key of one of ours. Only the record's row name tells of that."""
        foreign = key in self.older and "row" in record and record["row"] not in self.rows
        return foreign and (self.key, key) not in self.adopted

    def fits(self, record: Record, key: str) -> bool:
        return not (self.changed_reads(record) or self.doubts(record, key) or self.lacking_measures(record))

    def changed_code(self, record: Record) -> str:
        """Which definitions and values differ, the row's own first."""
        if "identity" not in record:
            return "the code of release 0.1, which cannot be compared with yours"
        now, then = self.about["code"], record["identity"]["code"]
        names = [name for name in now if then.get(name, now[name]) != now[name]] or sorted(now.keys() ^ then.keys())
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        return (
            f"other code ({', '.join(names[:4])}{more})"
            if names
            else "other arguments, or another version of a package"
        )

    def adoption(self, record: Record, name: str) -> str:
        """What the report says of a record that is this row's only on the user's word."""
        changes = [f"another {read}" for read in self.changed_reads(record, adopted=False)]
        if self.key and name.partition("-")[0] not in (self.key, *self.older):
            changes.insert(0, self.changed_code(record))
        return f"Taken up by --adopt, from runs with {' and '.join(changes)}." if changes else ""


def _text(thing: Any) -> str:
    """As a script would write it."""
    if type(thing) is partial:
        function, arguments, keywords = _unbind(thing)
        given = [*map(_text, arguments), *(f"{name}={_text(value)}" for name, value in sorted(keywords.items()))]
        return f"{_text(function)}({', '.join(given)})"
    if isinstance(thing, list | tuple):
        return f"[{', '.join(map(_text, thing))}]"
    if isinstance(thing, bool | int | float | str | None):
        return repr(thing)
    if hasattr(thing, "__code__"):
        return thing.__code__.co_qualname  # not the name that a wrapper has borrowed
    return getattr(thing, "__qualname__", f"<{type(thing).__name__}>")


def _defaults() -> dict[str, Any]:
    fields = [*dataclasses.fields(Training), *dataclasses.fields(Benchmark)]
    return {f.name: f.default for f in fields if f.default is not dataclasses.MISSING and f.name != "augment"} | {
        "weights": None
    }


def _off_default(settings: dict[str, Any]) -> dict[str, Any]:
    defaults, plain = _defaults(), {n: tuple(v) if isinstance(v, list) else v for n, v in sorted(settings.items())}
    return {name: value for name, value in plain.items() if name not in defaults or not _equal(value, defaults[name])}


@cache
def _frozen() -> dict[str, dict[str, list[str]]]:
    """For the code of each row that release 0.1 shipped, the rows' names and the texts that it made keys from."""
    return json.loads(lzma.decompress((_HISTORY / "release-0.1.json.xz").read_bytes()))


def _as_in_0_1(value: Any) -> object:
    if isinstance(value, dict):
        return _as_in_0_1(sorted(value.items(), key=lambda item: repr(item[0])))
    if isinstance(value, list | tuple):
        return [_as_in_0_1(item) for item in value]
    if isinstance(value, bool | str | None):
        return str(value)
    return int(value) if float(value).is_integer() else float(value)


def _short(value: Any) -> str:
    """A digest of plain values, which is part of every run's name and so never changes."""
    return hashlib.sha256(repr(_as_in_0_1(value)).encode()).hexdigest()[:16]


def _keys_of_0_1(recipe: str, settings: dict[str, Any]) -> list[str]:
    if recipe not in _frozen() or not _off_default(settings).keys() <= set(_SETTINGS_OF_0_1):
        return []
    if settings["crop"] and any(name in (*sources.ONE_FORM, "generated") for name in settings["datasets"]):
        return []  # it left images in memory uncropped
    codes = _frozen()[recipe]["texts"]
    then = {name: settings[name] for name in _SETTINGS_OF_0_1}
    names = [then["weights"], "timm/resnet18.tv_in1k"] if then["weights"] == common.PAPER else [then["weights"]]
    texts = [f"[{_as_in_0_1(then | {'weights': name})!r}, {code[1:]}" for name in names for code in codes]
    return [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts]


def _new_walk() -> _Walk:
    return _Walk(dict(_pairs(_HISTORY / "same.txt")), [Training, Benchmark])


def _codes(walk: _Walk) -> set[CodeType]:
    return {code for function in walk.functions for code in _nested(function.__code__)}


def _identifier(new_walk: Callable[[], _Walk] = _new_walk) -> Callable[..., _Identity]:
    """Identifies rows by the code as it is now. The loop, and what rows share, is described once."""
    loop = new_walk()
    loop_digest = _digest(loop.each([common.make_run, common.train, common.Hardware]))
    walks: dict[tuple[int, ...], tuple[_Walk, str, object]] = {}

    def identify(row: Row, measures: Sequence[common.Measure] = ()) -> _Identity:
        named = {"model": row.model, "method": row.method, "stream": row.benchmark.stream}
        if row.benchmark.augment:
            named["augment"] = row.benchmark.augment
        roots = [*named.values(), type(row.training), type(row.benchmark)]
        if (ids := tuple(map(id, roots))) not in walks:
            walk = new_walk()
            walks[ids] = walk, _digest([loop_digest, *walk.each(roots)]), roots
        walk, recipe, _ = walks[ids]
        settings = flags.settings(row)
        key = _digest([recipe, _Walk().pairs(_off_default(settings))])
        about = {name: _text(thing) for name, thing in named.items()}
        about |= {"recipe": recipe, "code": walk.parts | loop.parts}  # type: ignore[dict-item]
        older, rows = _keys_of_0_1(recipe, settings), [row.name, *_frozen().get(recipe, {}).get("rows", [])]
        measuring = new_walk()
        if measures:
            about["measures"] = {m.name: _digest(measuring.each([m.function, m.every])) for m in measures}  # type: ignore[assignment]
        codes, words = _codes(walk) | _codes(loop) | _codes(measuring), walk.words | loop.words | measuring.words

        def changed_state() -> str:
            if recipe in _frozen():
                return ""
            (now := new_walk()).each(roots)
            return ", ".join([name for name, digest in now.parts.items() if walk.parts.get(name) != digest][:3])

        return _Identity(key, older, about, codes, words, rows=rows, changed_state=changed_state)

    return identify
