"""What an output folder holds for a row: its runs, and earlier ones that differ from it and may be taken up."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from continual_tables.messages import InputError
from continual_tables.storage import checkpoints, keys, legacy, reads, store
from continual_tables.storage.keys import Identity
from continual_tables.storage.store import Record
from continual_tables.tables.plan import Entry
from continual_tables.tables.variations import differences

CODE = ("model", "method", "stream")


@dataclass
class _Earlier:
    """A group of runs that a user would take for a row's."""

    key: str
    runs: list[Record]  # none, for a checkpoint that does not say what it is
    conditions: list[str]  # the differences that no edit can make harmless
    edits: list[str]  # how the code and what it read differ
    alike: bool  # the row still names the same things with the same arguments


def collect(planned: list[Entry], paths: Sequence[Path]) -> None:
    """Give each entry the newest record of each seed among `paths`, all of one experiment on the same data."""
    by_key: dict[str, list[Record]] = {}
    wanted = {key for entry in planned for identity in entry.identities.values() for key in identity.accepted}
    for path in paths:
        if store.key_in(path) in wanted and (record := store.read_record(path)):
            by_key.setdefault(store.key_in(path), []).append(record | {"id": path.stem})
    for entry in planned:
        _collect(entry, by_key)


def _collect(entry: Entry, by_key: dict[str, list[Record]]) -> None:
    def experiment(record: Record) -> tuple[str, int]:
        return store.digest_in(record["id"]), entry.bn_parts(record)

    for kind, identity in entry.identities.items():
        fitting = [record for key in identity.accepted for record in by_key.get(key, []) if identity.fits(record, key)]
        same_data = [record for record in fitting if entry.digest in (None, store.digest_in(record["id"]))]
        entry.records[kind] = [record for record in same_data if entry.shared or entry.bn_parts(record) == 1]
    newest = max(entry.every_record, key=lambda record: record["finished"], default={})
    for kind, records in entry.records.items():
        # Of a seed's records, the one with the fewest measures is shown, and then the newest.
        records.sort(key=lambda record: (-len(record["identity"].get("measures", {})), record["finished"]))
        by_seed = {record["seed"]: record for record in records if experiment(record) == experiment(newest)}
        entry.records[kind] = [by_seed[seed] for seed in sorted(by_seed)]


def groups_in(out: Path) -> list[list[Record]]:
    """Every run in the folder, finished or not, in groups that differ only in their seed. The newest is first."""
    found = {path.stem: checkpoints.read_about(path) for path in out.glob("work/*.checkpoint")}
    found = {name: about | {"status": "unfinished"} for name, about in found.items() if about}
    found |= {path.stem: store.read_record(path) for path in out.glob("records/*.json")}
    groups: dict[str, list[Record]] = {}
    for name, record in sorted(found.items()):
        if record and "settings" in record:
            record |= {"key": name.partition("-")[0], "digest": store.digest_in(name)}
            experiment = [record[field] for field in ("key", "digest", "precision", "processes")]
            experiment += [record["identity"].get(field) for field in ("reads", "measures")]
            groups.setdefault(json.dumps(experiment), []).append(record)
    by_seed = [sorted(group, key=lambda record: record["seed"]) for group in groups.values()]
    return sorted(by_seed, key=lambda group: max(record["finished"] for record in group), reverse=True)


def _other_conditions(entry: Entry, record: Record, precision: str) -> list[str]:
    now = store.as_json(keys.settings_of(entry.row))
    found = differences(now | {"precision": precision}, record["settings"] | {"precision": record["precision"]})
    if not found and entry.digest not in (None, record["digest"]):
        found.append("other images or weights under the same name")
    if entry.shared != (record["processes"] > 1) and entry.network.batch_norm:
        found.append("one process" if entry.shared else f"--data-parallel over {record['processes']} processes")
    if not found and (lacking := entry.identities["runs"].lacking_measures(record)):
        found.append(f"no measure {lacking[0]!r} by its present code")
    return found


def _edits(identity: Identity, record: Record) -> tuple[list[str], bool]:
    then, now, key = record["identity"], identity.about, record["key"]
    if key in identity.accepted and (doubt := identity.doubts(record, key)):
        return [doubt], False
    found = [f"another {name}" for name in identity.changed_reads(record)]
    same_code = identity.accepted + legacy.older_keys(now["recipe"], record["settings"])
    if then["recipe"] == now["recipe"] or key in same_code:
        return found, True
    renamed = [f"{name} {then[name]} in place of {now[name]}" for name in CODE if then[name] not in ("", now[name])]
    return [*(renamed or [identity.changed_code(record)]), *found], not renamed


def _concerns(entry: Entry, identity: Identity, record: Record) -> bool:
    """Whether a user would take this for a run of the row. Tables may name one row differently."""
    datasets, its_datasets = keys.settings_of(entry.row)["datasets"], record["settings"]["datasets"]
    if its_datasets[0] == "generated" and datasets[0] != "generated":
        return False
    then, now = ([about[name] for name in CODE] for about in (record["identity"], identity.about))
    alike = then == now and "<" not in "".join(now) and its_datasets == datasets
    named = record["row"] == entry.row.name and ("Joint" in then) == ("Joint" in now)
    return named or alike or record["key"] in identity.accepted


def read_adoptions(planned: list[Entry], out: Path) -> None:
    pairs = keys.read_pairs(out / "same.txt")
    for entry in planned:
        for identity in entry.identities.values():
            identity.adopted = pairs


def _adopt(entry: Entry, identity: Identity, earlier: _Earlier, out: Path) -> None:
    pairs, doubted = [], ""
    if earlier.runs:
        record = earlier.runs[0]
        pairs = [(reads.at_launch(name), record["identity"]["reads"][name]) for name in identity.changed_reads(record)]
        doubted = identity.doubts(record, earlier.key)
    if doubted or earlier.key not in identity.accepted:
        pairs.append((identity.key, earlier.key))
    with (out / "same.txt").open("a", encoding="utf-8") as file:
        file.writelines(f"{new} {old}  # {date.today()}, {entry.row.name!r}\n" for new, old in pairs)
    print(f'Took up the runs of {earlier.key} for "{entry.row.name}". To undo that, delete its line in {out}/same.txt.')


def _note(earlier: _Earlier) -> str:
    if not earlier.runs:
        return f"An unfinished run names no row. If it is this row's, --adopt {earlier.key} goes on with it."
    seeds, day = ", ".join(str(run["seed"]) for run in earlier.runs), max(run["finished"] for run in earlier.runs)[:10]
    note = f"Earlier runs (seeds {seeds}; {day}) have {'; '.join(earlier.edits + earlier.conditions)}."
    flag = "--adopt" if earlier.alike else f"--adopt {earlier.key}"
    return note if earlier.conditions else f"{note} If that changes no result, {flag} takes them up."


def look_back(planned: list[Entry], out: Path, precision: str, adopt: list[str] | None) -> None:
    """Tell each entry what the folder holds in place of its runs. With --adopt, take up those of its earlier code."""
    if adopt and len(planned) > 1:
        raise InputError("A key can be the earlier runs of one row only. Name that row with --rows.")
    groups, adopted = groups_in(out), False
    nameless = [path for path in out.glob("work/*.checkpoint") if "row" not in (checkpoints.read_about(path) or {})]
    current = {key for entry in planned for identity in entry.identities.values() for key in identity.accepted}
    for entry in planned:
        for kind, identity in entry.identities.items():
            found, of_other_rows = [], current - set(identity.accepted)
            for group in groups:
                record = group[0]
                key = record["key"]
                if key in (adopt or []) or (key not in of_other_rows and _concerns(entry, identity, record)):
                    conditions = _other_conditions(entry, record, precision)
                    found.append(_Earlier(key, group, conditions, *_edits(identity, record)))
            lacking = all(earlier.conditions or earlier.edits for earlier in found)
            unknown = {store.key_in(path) for path in nameless if path.stem.endswith(f"-{precision}-{entry.digest}")}
            unnamed = [_Earlier(key, [], [], ["?"], False) for key in sorted(unknown - current) if not identity.older]
            offers = [earlier for earlier in found + unnamed if earlier.edits and not earlier.conditions]
            chosen = [earlier for earlier in offers if kind == "runs" and earlier.key in (adopt or [])]
            if adopt == [] and lacking:
                chosen = [earlier for earlier in offers if earlier.alike]
            if chosen:
                _adopt(entry, identity, chosen[0], out)
                adopted = True
            elif kind == "runs" and lacking:
                nearest = sorted(found, key=lambda earlier: len(earlier.conditions))[:2]
                entry.earlier = [_note(earlier) for earlier in nearest + unnamed]
    if adopt and not adopted:
        raise InputError(f"{out} has no runs {adopt[0]} with this row's settings and data to take up. See --list.")
    read_adoptions(planned, out)
