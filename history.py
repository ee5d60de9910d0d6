"""What else an output folder holds: a row's earlier runs, how they differ from it, and taking them up."""

import json
from datetime import date
from pathlib import Path

import flags
import keys
import reads
import store
import weights
from errors import InputError
from keys import _Identity
from plan import Entry
from store import Record
from variations import _text

_Group = list[Record]  # runs that differ only in their seed


def _groups(out: Path) -> list[_Group]:
    """Every run in the folder, finished or not, the newest group first."""
    found = {path.stem: store._read_about(path) for path in out.glob("work/*.checkpoint")}
    found = {name: about | {"status": "unfinished"} for name, about in found.items() if about}
    found |= {path.stem: store.read_record(path) for path in out.glob("records/*.json")}
    groups: dict[str, _Group] = {}
    for name, record in sorted(found.items()):
        if record and "settings" in record:
            record |= {"key": name.partition("-")[0], "digest": store._digest_in(name)}
            experiment = [record[field] for field in ("key", "digest", "precision", "processes")]
            experiment += [record.get("identity", {}).get(field) for field in ("reads", "measures")]
            groups.setdefault(json.dumps(experiment), []).append(record)
    by_seed = [sorted(group, key=lambda record: record["seed"]) for group in groups.values()]
    return sorted(by_seed, key=lambda group: max(record["finished"] for record in group), reverse=True)


def _off_default(record: Record) -> list[str]:
    usual = {"method": "Method", "stream": "split_classes", "precision": "fp32", "processes": 1}
    code = {name: record["identity"][name] for name in ("model", "method", "stream") if "identity" in record}
    settings = {name: v for name, v in keys._off_default(record["settings"]).items() if name != "classes"}
    shown = code | settings | {name: record[name] for name in ("precision", "processes")}
    shown |= {"measures": list(record["identity"]["measures"])} if "measures" in record.get("identity", {}) else {}
    return [f"{name}={_text(value)}" for name, value in shown.items() if value != usual.get(name, "")]


def _other_conditions(entry: Entry, record: Record, precision: str) -> list[str]:
    """The differences that no edit can make harmless."""
    now, then = (json.loads(json.dumps(keys._defaults() | s)) for s in (flags.settings(entry.row), record["settings"]))
    if then["weights"] == weights._PAPER_ON_HUB:
        then["weights"] = weights.PAPER
    found = flags._changes(now | {"precision": precision}, then | {"precision": record["precision"]})
    if not found and entry.digest not in (None, record["digest"]):
        found.append("other images or weights under the same name")
    if entry.shared != (record["processes"] > 1) and entry._network.batch_norm:
        found.append(f"--data-parallel over {record['processes']} processes" if not entry.shared else "one process")
    if not found and (lacking := entry.identities["runs"].lacking_measures(record)):
        found.append(f"no measure {lacking[0]!r} by its present code")
    return found


def _edits(identity: _Identity, record: Record) -> tuple[list[str], bool]:
    """How the code and what it read differ, and whether the row still names the same things with the same arguments."""
    then, now = record.get("identity", {}), identity.about
    found = [f"another {name}" for name in identity.changed_reads(record)]
    if identity.doubts(record, record["key"]):
        return [f'the key that release 0.1 gave this row, but the name "{record["row"]}"'], False
    same_code = then.get("recipe") == now["recipe"] or record["key"] in identity.accepted
    if same_code or record["key"] in keys._keys_of_0_1(now["recipe"], keys._defaults() | record["settings"]):
        return found, True
    renamed = [name for name in ("model", "method", "stream") if then.get(name, now[name]) != now[name]]
    changes = [f"{name} {then[name]} in place of {now[name]}" for name in renamed]
    return [*(changes or [identity.changed_code(record)]), *found], not renamed


def _concerns(entry: Entry, identity: _Identity, record: Record) -> bool:
    """Whether a user would take this for a run of the row. Tables may name one row differently."""
    if record["settings"]["datasets"][0] == "generated" and entry.row.benchmark.datasets[0] != "generated":
        return False
    then, now = record.get("identity", {}), identity.about
    joint = then["method"] == "Joint" if then else len(record.get("accuracy", [])) == 1 < record["tasks"]
    texts = [now[name] for name in ("model", "method", "stream")]
    alike = texts == [then.get(name) for name in ("model", "method", "stream")] and "<" not in "".join(texts)
    alike = alike and record["settings"]["datasets"] == flags.settings(entry.row)["datasets"]
    named = record["row"] == entry.row.name and joint == (now["method"] == "Joint")
    return named or alike or record["key"] in identity.accepted


def _take_up(planned: list[Entry], out: Path) -> None:
    pairs = keys._pairs(out / "same.txt")
    for entry in planned:
        for identity in entry.identities.values():
            identity.adopted = pairs


def _adopt(entry: Entry, identity: _Identity, key: str, record: Record, out: Path) -> None:
    pairs = [(reads._now(name), record["identity"]["reads"][name]) for name in identity.changed_reads(record)]
    pairs += [] if key in identity.accepted and not identity.doubts(record, key) else [(identity.key, key)]
    with (out / "same.txt").open("a", encoding="utf-8") as file:
        file.writelines(f"{new} {old}  # {date.today()}, {entry.row.name!r}\n" for new, old in pairs)
    print(f'Took up the runs of {key} for "{entry.row.name}". To undo that, delete its line in {out / "same.txt"}.')


def _look_back(planned: list[Entry], out: Path, precision: str, adopt: list[str] | None) -> None:
    """Tell each entry what the folder holds in place of its runs. With --adopt, take up those of its earlier code."""
    groups = _groups(out)
    # A checkpoint of release 0.1 says nothing of its row, so only its name can be offered.
    nameless = {path.stem for path in out.glob("work/*.checkpoint") if store._read_about(path) == {}}
    current = {key for entry in planned for identity in entry.identities.values() for key in identity.accepted}
    adopted = False
    for entry in planned:
        for kind, identity in entry.identities.items():
            others = current - set(identity.accepted)
            found = []
            for group in groups:
                record = group[0]
                if record["key"] in (adopt or []) or (
                    record["key"] not in others and _concerns(entry, identity, record)
                ):
                    found.append((group, _other_conditions(entry, record, precision), *_edits(identity, record)))
            lacking = all(conditions or edits for _, conditions, edits, _ in found)
            offers = {g[0]["key"]: (g[0], alike) for g, other, edits, alike in reversed(found) if edits and not other}
            for name in sorted(nameless):
                key, _, its_precision, digest = name.split("-")
                if key not in current and (its_precision, digest) == (precision, entry.digest) and not identity.older:
                    offers.setdefault(key, ({}, False))
            if adopt is not None:
                chosen = [key for key in offers if key in adopt]
                if not adopt and lacking:
                    chosen = [g[0]["key"] for g, other, edits, alike in found if edits and alike and not other][:1]
                if adopt and len(planned) > 1:
                    raise InputError("A key can be the earlier runs of one row only. Name that row with --rows.")
                for key in chosen if kind == "runs" or not adopt else []:
                    _adopt(entry, identity, key, offers[key][0], out)
                    adopted = True
                if chosen:
                    continue
            if kind == "runs" and lacking:
                entry.earlier = _notes(found, [key for key, (record, _) in offers.items() if not record])
    if adopt and not adopted:
        raise InputError(f"{out} has no runs {adopt[0]} with this row's settings and data to take up. See --list.")
    _take_up(planned, out)


def _notes(found: list[tuple[_Group, list[str], list[str], bool]], nameless: list[str]) -> list[str]:
    """Of the two nearest groups."""
    notes = []
    for group, conditions, edits, alike in sorted(found, key=lambda item: len(item[1]))[:2]:
        seeds, day = ", ".join(str(record["seed"]) for record in group), max(r["finished"] for r in group)[:10]
        note = f"Earlier runs (seeds {seeds}; {day}) have {'; '.join([*edits, *conditions])}."
        if not conditions:
            flag = "--adopt" if alike else f"--adopt {group[0]['key']}"
            note += f" If that changes no result, {flag} takes them up."
        notes.append(note)
    unfinished = (
        "Release 0.1 left an unfinished run that names no row. If it is this row's, --adopt {} goes on with it."
    )
    return notes + [unfinished.format(key) for key in nameless]
