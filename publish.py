"""Make docs/results.md and its figures from the run records in docs/records.

python publish.py         # from the records that are there
python publish.py runs    # after adding those in runs/ that belong on the page
"""

import importlib
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import figures
import flags
import plan
import report
import store
from plan import Entry
from tables import Summary, Table

ROOT = Path(__file__).parent
DOCS = ROOT / "docs"
OTHER_WEIGHTS = ["--weights", "timm/resnet18.a1_in1k"]

# Each section is a script and its flags. One with flags departs from the protocol, and is shown if it has records.
SECTIONS = [
    ("table1", []),
    ("table1", ["--rows", "CNN*", "--lr-decay", "0.8"]),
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
[Verdicts](runs.md#verdicts) and [our readings of the papers](protocol.md) are explained in the manual.
"""


def sections(records: Path) -> list[tuple[Table, list[str], list[Entry]]]:
    """Every section's rows, each seed with its newest record in any precision. Incomplete data sets are left out."""
    paths = [path for path in sorted(records.glob("*.json")) if (r := store.read_record(path)) and not r["data_notes"]]
    found = []
    for name, given in SECTIONS:
        table = importlib.import_module(f"exp_{name}").TABLE
        planned = plan.entries(table, flags.parse(table, given))
        plan.collect(planned, paths)
        if "--weights" in given and name != "defaults":  # the rows without pretraining stand in the section before
            planned = [entry for entry in planned if entry.row.weights]
        found.append((table, given, planned))
    return found


def records_of(planned: Sequence[Entry]) -> list[store.Record]:
    return [record for entry in planned for record in entry.every_record]


def seed_by_seed(summary: Summary) -> list[str]:
    values = {row["name"]: report.by_seed(row, "average_accuracy").values() for row in summary["rows"]}
    each = [
        f"{name}: {', '.join(f'{value:.1f}' for value in seeds)}." for name, seeds in values.items() if len(seeds) > 1
    ]
    return [report.escape_markdown(" ".join(["Average accuracy, seed by seed.", *each]))] if each else []


def section(table: Table, given: list[str], planned: list[Entry], pictures: Path) -> list[str]:
    ran = [entry for entry in planned if entry.every_record]
    if given and not ran:
        return []
    command = shlex.join(["accelerate", "launch", Path(table.script).name, *given])
    lines = [f"## {report.escape_markdown(table.title.rstrip('.'))}" + f" (`{shlex.join(given)}`)" * bool(given)]
    lines.append(f"```sh\n{command}\n```")
    if ran:
        summary, records = report.summarise(table, ran), records_of(ran)
        machines = sorted({f"{r['hardware']}, {r['precision']}, threads: {r['threads']}" for r in records})
        minutes = sum(record.get("seconds", 0) for record in records) / 60
        lines += [
            report.markdown(report.sheet(summary)),
            f"These runs took {minutes:.0f} min on {'; '.join(machines)}.",
        ]
        lines += seed_by_seed(summary)
        stem = "-".join([table.name, *map(figures.slug, given[-1:])])
        drawn = figures.write(table.figures, summary | {"name": stem}, pictures, ["png"])
        lines += [f"![{name}](figures/{name})" for name in drawn]
    names = {entry.row.name for entry in ran}
    if waiting := [entry.row.name for entry in planned if entry.row.name not in names]:
        lines.append(
            "Not run; add `--rows` and a name to the command: " + ", ".join(f'`"{name}"`' for name in waiting) + "."
        )
    if undecided := [claim.text for claim in table.claims if not {claim.lower, claim.higher} <= names]:
        lines.append("Claims that wait for those rows: " + report.escape_markdown("; ".join(undecided)) + ".")
    return lines


def page(pictures: Path) -> tuple[str, set[str]]:
    """The page, and the names of the records behind it."""
    found = sections(DOCS / "records")
    used = {record["id"] for _, _, planned in found for record in records_of(planned)}
    parts = [part for table, given, planned in found for part in section(table, given, planned, pictures)]
    return "\n\n".join([INTRODUCTION.format(count=len(used)).strip(), *parts]) + "\n", used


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
