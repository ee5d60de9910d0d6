"""Make docs/results.md and its figures from the run records in docs/records.

python publish.py         # from the records that are there
python publish.py runs    # after adding those in runs/ that belong on the page
"""

import importlib
import re
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import figures
import flags
import plan
import report
import store
from common import Summary, Table
from plan import Entry

ROOT = Path(__file__).parent
DOCS = ROOT / "docs"
OTHER_WEIGHTS = ["--weights", "timm/resnet18.a1_in1k"]

# Each section is a script and its flags. One with flags departs from the protocol, and is shown if it has records.
SECTIONS = [
    ("table1", []),
    ("table1", ["--lr-decay", "0.8"]),
    *((f"table{number}", []) for number in range(2, 12)),
    ("bn_stats", []),
    ("tree", []),
    ("tree", OTHER_WEIGHTS),
    ("multidataset", []),
    ("multidataset", OTHER_WEIGHTS),
    ("defaults", OTHER_WEIGHTS),
]
INTRODUCTION = """# Results

`python publish.py` makes this page from the {count} run records in [records](records), which hold each run's accuracy
matrix, commit, hardware, precision and time. To add yours, run a command below and then `python publish.py runs`.
The manual explains the [verdicts](runs.md#verdicts), [our readings of the papers](protocol.md) and
[the rows that miss](misses.md). Times are by the clock, often with other work on the same core.
Joint accuracy takes a second run, which the commands of Tables 4 and 5 also train; a dash stands where it has not run.
"""


def sections(records: Path) -> list[tuple[Table, list[str], list[Entry]]]:
    """Every section's rows, each seed with its newest record in any precision. Incomplete data sets are left out."""
    paths = [path for path in sorted(records.glob("*.json")) if (r := store.read_record(path)) and not r["data_notes"]]
    found = []
    for name, given in SECTIONS:
        table = importlib.import_module(f"exp_{name}").TABLE
        planned = plan.entries(table, flags.parse(table, given))
        plan.collect(planned, paths)
        found.append((table, given, changed_rows(table, planned) if given and name != "defaults" else planned))
    return found


def changed_rows(table: Table, planned: list[Entry]) -> list[Entry]:
    """The rows that a section's flags change, and those that a claim sets against one of them that has run."""
    ran = {entry.row.name for entry in planned if entry.departures and entry.every_record}
    pairs = [{claim.lower, claim.higher} for claim in table.claims]
    compared = {name for pair in pairs if pair & ran for name in pair}
    return [entry for entry in planned if entry.departures or entry.row.name in compared]


def records_of(planned: Sequence[Entry]) -> list[store.Record]:
    return [record for entry in planned for record in entry.every_record]


def seed_by_seed(summary: Summary) -> list[str]:
    values = {row["name"]: report.by_seed(row, "average_accuracy").values() for row in summary["rows"]}
    each = [
        f"{name}: {', '.join(f'{value:.1f}' for value in seeds)}." for name, seeds in values.items() if len(seeds) > 1
    ]
    return [report.escape_markdown(" ".join(["Average accuracy, seed by seed.", *each]))] if each else []


def launch(table: Table, given: Sequence[str], precision: str = "fp32") -> str:
    mixed = ["--mixed_precision", precision] * (precision != "fp32")
    return shlex.join(["accelerate", "launch", *mixed, Path(table.script).name, *given])


def commands(table: Table, given: list[str], ran: list[Entry]) -> list[str]:
    """What trains these very runs: a command for each precision, thread count and set of seeds."""
    rows: dict[tuple[str, int, tuple[str, ...]], list[str]] = {}
    for entry in ran:
        for how in sorted({(r["precision"], r["threads"]) for r in entry.every_record}):
            seeds = sorted({r["seed"] for r in entry.every_record if (r["precision"], r["threads"]) == how})
            rows.setdefault((*how, tuple(map(str, seeds))), []).append(entry.row.name)
    return [
        launch(table, [*given, "--threads", str(threads), "--seeds", *seeds, "--rows", *names], precision)
        for (precision, threads, seeds), names in rows.items()
    ]


def heading(table: Table, given: list[str]) -> str:
    return report.escape_markdown(table.title.rstrip(".")) + f" (`{shlex.join(given)}`)" * bool(given)


def tally(verdicts: Iterable[str | None]) -> str:
    return ", ".join(f"{verdict}: {count}" for verdict, count in Counter(filter(None, verdicts)).items()) or "-"


def overview(table: Table, given: list[str], planned: list[Entry]) -> str:
    """A section's line in the table of contents."""
    ran = [entry for entry in planned if entry.every_record]
    summary, title = report.summarise(table, ran), heading(table, given)
    anchor = re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")  # GitHub's rule
    name = " ".join([Path(table.script).name, *given])
    counts = [tally(item["verdict"] for item in summary[kind]) for kind in ("rows", "claims")]
    return f"| [`{name}`](#{anchor}) | {len(ran)} of {len(planned)} | {' | '.join(counts)} |"


def section(table: Table, given: list[str], planned: list[Entry], pictures: Path) -> list[str]:
    ran = [entry for entry in planned if entry.every_record]
    lines = [f"## {heading(table, given)}"]
    if ran:
        summary, records = report.summarise(table, ran), records_of(ran)
        machines = sorted({record["hardware"] for record in records})
        minutes = sum(record.get("seconds", 0) for record in records) / 60
        lines += [report.markdown(report.sheet(summary)), *seed_by_seed(summary)]
        lines.append(f"These runs took {minutes:.0f} min on {report.escape_markdown('; '.join(machines))}:")
        lines.append("\n".join(["```sh", *commands(table, given, ran), "```"]))
        stem = "-".join([table.name, *map(figures.slug, given[-1:])])
        makers = table.figures if len(ran) > 1 else []  # one row leaves nothing to compare
        drawn = figures.write(makers, summary | {"name": stem}, pictures, ["png"])
        lines += [f"![{name}](figures/{name})" for name in drawn]
    names = {entry.row.name for entry in ran}
    if waiting := [entry.row.name for entry in planned if entry.row.name not in names]:
        listed = ", ".join(f"`{shlex.quote(name)}`" for name in waiting)
        lines.append(f"Not run. Put a name after `{launch(table, [*given, '--rows'])}`: {listed}.")
    if undecided := [claim.text for claim in table.claims if claim.lower in waiting or claim.higher in waiting]:
        lines.append("Claims that wait for those rows: " + report.escape_markdown("; ".join(undecided)) + ".")
    return lines


def page(pictures: Path) -> tuple[str, set[str]]:
    """The page, and the names of the records behind it."""
    found = [
        (t, given, planned) for t, given, planned in sections(DOCS / "records") if not given or records_of(planned)
    ]
    contents = ["| Section | Rows run | Their verdicts | Claims |", "|---|---|---|---|", *(overview(*x) for x in found)]
    used = {record["id"] for _, _, planned in found for record in records_of(planned)}
    parts = [part for table, given, planned in found for part in section(table, given, planned, pictures)]
    return "\n\n".join([INTRODUCTION.format(count=len(used)).strip(), "\n".join(contents), *parts]) + "\n", used


def main(outs: Sequence[str]) -> None:
    for out in outs:
        if not (records := Path(out) / "records").is_dir():
            sys.exit(f"Error: {records} is not a folder. Name the folder that a script was given as --out.")
        for record in (record for _, _, planned in sections(records) for record in records_of(planned)):
            shutil.copy(records / f"{record['id']}.json", DOCS / "records")
    shutil.rmtree(DOCS / "figures", ignore_errors=True)
    (DOCS / "figures").mkdir()
    text, used = page(DOCS / "figures")
    (DOCS / "results.md").write_text(text, encoding="utf-8")
    print(f"Wrote {DOCS / 'results.md'} from {len(used)} records.")
    for path in sorted((DOCS / "records").glob("*.json")):
        if path.stem not in used:
            print(f"Not on the page, as its code has changed or a newer record replaces it: {path}")


if __name__ == "__main__":
    main(sys.argv[1:])
