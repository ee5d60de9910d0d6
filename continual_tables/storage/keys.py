"""Which run is this? A row's key, what its records say of its code, and the other keys that mean the same."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from continual_tables.data import sources, weights
from continual_tables.storage import legacy, reads
from continual_tables.storage.identity import Walk, digest_of, off_default
from continual_tables.storage.store import Record
from continual_tables.storage.syntax import nested, unbind
from continual_tables.storage.vouching import UsersWalk, side_effects

SAME = Path(__file__).with_name("same.txt")  # which `same.py` adds to


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """A list that says "this digest is that one": two a line, and then any remark."""
    lines = path.read_text(encoding="utf-8-sig").splitlines() if path.exists() else []
    words = [line.partition("#")[0].split() for line in lines]
    return [(pair[0], pair[1]) for pair in words if len(pair) > 1]


def _follow(start: Sequence[str], pairs: Sequence[tuple[str, str]]) -> list[str]:
    found = list(start)
    for digest in found:  # The list grows meanwhile.
        found += [old for new, old in pairs if new == digest and old not in found]
    return found


def settings_of(row: Any) -> dict[str, Any]:
    """A row's settings as plain values."""
    benchmark = {name: value for name, value in vars(row.benchmark).items() if name not in ("stream", "augment")}
    benchmark["datasets"] = [sources.short_name(name) for name in row.benchmark.datasets]
    return dataclasses.asdict(row.training) | benchmark | {"weights": row.weights and weights.short_name(row.weights)}


def changed_settings(settings: dict[str, Any], walk: Walk) -> dict[str, Any]:
    """Those that are off the defaults of the classes that `walk` was given."""
    plain = {name: tuple(value) if isinstance(value, list) else value for name, value in sorted(settings.items())}
    return off_default(plain, walk.defaults | {"weights": None})


def data_digest(of_sets: list[str], of_weights: str) -> str:
    """The part of a run's name that stands for its data and weights."""
    return hashlib.sha256(repr([of_sets, of_weights]).encode()).hexdigest()[:8]


@dataclass
class Identity:
    key: str
    older: list[str]  # the keys that an older format gave the very same runs
    about: dict[str, Any]  # for the record
    codes: set[CodeType]  # whose reads count
    words: set[str]  # every attribute that its code mentions
    names: list[str]  # of the row
    roots: list[Any]  # its model, method and stream
    own_parts: dict[str, str]  # the digests of the user's definitions and values, at the launch
    unvouched: list[str]  # what its code could read through without our seeing it
    adopted: list[tuple[str, str]] = field(default_factory=list)  # the output folder's list

    @property
    def accepted(self) -> list[str]:
        return _follow([self.key, *self.older], self.adopted)

    def changed_state(self) -> str:
        """Names the globals, closures and class attributes that have changed since the launch."""
        return differing(self.own_parts, UsersWalk(self.roots).parts)

    def lacking_measures(self, record: Record) -> list[str]:
        then = record["identity"].get("measures", {})
        return [name for name, digest in self.about.get("measures", {}).items() if then.get(name) != digest]

    def changed_reads(self, record: Record, adopted: bool = True) -> list[str]:
        then, pairs = record["identity"]["reads"], self.adopted if adopted else []
        return [name for name, digest in then.items() if digest not in _follow([reads.at_launch(name)], pairs)]

    def doubts(self, record: Record, key: str) -> str:
        """Why a record of an older format may not be this run, although it has the key. --adopt overrules that."""
        return "" if (self.key, key) in self.adopted else legacy.doubt(record, key, self)

    def fits(self, record: Record, key: str) -> bool:
        return not (self.changed_reads(record) or self.doubts(record, key) or self.lacking_measures(record))

    def changed_code(self, record: Record) -> str:
        """Which definitions and values differ: the user's own, or else ours."""
        if not record["identity"]["code"]:
            return "the code of an earlier version, which cannot be compared with yours"
        now, then = self.about["code"], record["identity"]["code"]
        own = {name: now[name] for name in now if name in self.own_parts and then.get(name, now[name]) != now[name]}
        names = differing(own or now, then)
        return f"other code ({names})" if names else "other arguments, or another version of a package"

    def adoption(self, record: Record, name: str) -> str:
        """What the report says of a record that is this row's only on the user's word."""
        changes = [f"another {read}" for read in self.changed_reads(record, adopted=False)]
        if name.partition("-")[0] not in (self.key, *self.older):
            changes.insert(0, self.changed_code(record))
        elif doubt := legacy.doubt(record, name.partition("-")[0], self):
            changes.insert(0, doubt)
        return f"Taken up by --adopt, from runs with {' and '.join(changes)}." if changes else ""


def differing(now: dict[str, str], then: dict[str, str]) -> str:
    """The first few names whose digests differ."""
    names = [name for name in now if then.get(name, now[name]) != now[name]] or sorted(now.keys() ^ then.keys())
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _as_written(thing: Any) -> str:
    if type(thing) is partial:
        function, arguments, keywords = unbind(thing)
        named = [f"{name}={_as_written(value)}" for name, value in sorted(keywords.items())]
        return f"{_as_written(function)}({', '.join([*map(_as_written, arguments), *named])})"
    if isinstance(thing, list | tuple):
        return f"[{', '.join(map(_as_written, thing))}]"
    if isinstance(thing, bool | int | float | str | None):
        return repr(thing)
    if hasattr(thing, "__code__"):
        return thing.__code__.co_qualname  # Not the name that a wrapper has borrowed.
    return getattr(thing, "__qualname__", f"<{type(thing).__name__}>")


def identifier(loop: Sequence[Any], settings: Sequence[type]) -> Callable[..., Identity]:
    """Identifies rows by the code as it is now. The definitions of `loop` count for every row."""
    new_walk = partial(Walk, dict(read_pairs(SAME)), settings)
    of_loop = new_walk()
    loop_digest = digest_of(of_loop.each(loop))
    if effects := side_effects(of_loop):
        of_loop.parts["the script's top level"] = digest_of(effects)[:8]
        loop_digest = digest_of([loop_digest, effects])
    walks: dict[tuple[int, ...], tuple[Walk, str, UsersWalk]] = {}  # rows often share their code

    def identify(row: Any, measures: Sequence[Any] = (), own_name: str = "") -> Identity:
        named = {"model": row.model, "method": row.method, "stream": row.benchmark.stream}
        if row.benchmark.augment:
            named["augment"] = row.benchmark.augment
        roots = [*named.values(), type(row.training), type(row.benchmark)]
        ids = tuple(map(id, roots))
        if ids not in walks:
            walk = new_walk()
            walks[ids] = walk, digest_of([loop_digest, *walk.each(roots)]), UsersWalk(roots)
        walk, recipe, own = walks[ids]
        values, of_measures = settings_of(row), new_walk()
        about: dict[str, Any] = {name: _as_written(thing) for name, thing in named.items()}
        about |= {"recipe": recipe, "code": walk.parts | of_loop.parts}
        if measures:
            about["measures"] = {m.name: digest_of(of_measures.each([m.function, m.every])) for m in measures}
        functions = [*walk.functions, *of_loop.functions, *of_measures.functions]
        return Identity(
            key=digest_of([recipe, Walk().pairs(changed_settings(values, walk))]),
            older=legacy.older_keys(recipe, values),
            about=about,
            codes={code for function in functions for code in nested(function.__code__)},
            words=walk.words | of_loop.words | of_measures.words,
            names=[row.name, own_name],
            roots=roots,
            own_parts=own.parts,
            unvouched=sorted({*own.unvouched(), *UsersWalk([m.function for m in measures]).unvouched()}),
        )

    return identify
