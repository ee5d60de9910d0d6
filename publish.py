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
from typing import NamedTuple
from unittest.mock import patch

from matplotlib.figure import Figure
from tabulate import tabulate

import figures
from common import Summary, Table
from continual_tables.storage import identity, store
from continual_tables.tables import flags, history, plan, report
from continual_tables.tables.sheets import escape_markdown
from continual_tables.tables.summary import LABELS, summarise

DOCS = Path(__file__).parent / "docs"
OTHER_WEIGHTS = ["--weights", "timm/resnet18.a1_in1k"]
VERSIONS = {"timm": "1.0.29"}  # A key has this version, and the page must not depend on the installed one.

# Each section is a script and its flags. One with flags departs from the protocol, and is shown if it has records.
SECTIONS = [
    ("table1", []),
    ("table1", ["--lr-decay", "0.8"]),
    ("table1", ["--tasks", "2", "--lr", "0.005", "--rows", "ViT-512/1024"]),
    *((f"table{number}", []) for number in range(2, 8)),
    ("table7", ["--rows", "ResNet-18 w/o GAP", "--lr", "0.01"]),
    ("table8", []),
    ("table8", ["--rows", "ResNet-18, A-GEM", "--set", "reference_size=none"]),
    ("table9", []),
    ("table10", []),
    ("table10", ["--rows", "MLP*", "--lr-decay", "1"]),
    ("table11", []),
    ("table11", ["--rows", "CNN x4", "ResNet-18", "--set", "scenario=task"]),
    ("bn_stats", []),
    ("why", []),
    ("cnn_plus", []),
    ("online", []),
    ("tree", []),
    ("tree", ["--set", "strength=1000", "--rows", "EWC, CIFAR-100"]),
    ("tree", ["--tasks", "5", "--set", "strength=0", "--rows", "LwF, CIFAR-100"]),
    ("tree", ["--tasks", "5", "--rows", "A-GEM, CIFAR-100"]),
    ("multidataset", []),
    ("defaults", []),
    ("tree", OTHER_WEIGHTS),
    ("multidataset", OTHER_WEIGHTS),
]
INTRODUCTION = """# Results

{rows} published rows and {claims} claims have run. `python publish.py` makes this page from the {count} run records in
[records](records), and `python publish.py runs` adds yours. The manual explains the [verdicts](runs.md#verdicts),
[our readings of the papers](protocol.md) and [the rows that miss](misses.md).

Each table has the command that trains its rows. A row whose notes say bf16 also needs `--mixed_precision bf16` after
`accelerate launch`. A record names its threads. Joint accuracy takes a second run, and is a dash without it.

## Every claim

The size is in points, as the mean ± standard deviation of the difference between two rows, seed by seed."""


class Section(NamedTuple):
    table: Table
    given: list[str]  # its flags
    planned: list[plan.Entry]

    @property
    def records(self) -> set[str]:
        return {record["id"] for entry in self.planned for record in entry.every_record}


def sections(records: Path) -> list[Section]:
    """Every section's rows, each seed with its newest record in any precision. Incomplete data sets are left out."""
    paths = [path for path in sorted(records.glob("*.json")) if (r := store.read_record(path)) and not r["data_notes"]]
    found = []
    for name, given in SECTIONS:
        table = importlib.import_module(f"exp_{name}").TABLE
        with patch.dict(identity.ASSUMED, VERSIONS):
            planned = plan.entries(table, flags.parse(table, given))
        history.collect(planned, paths)
        found.append(Section(table, given, changed_rows(table, planned) if given else planned))
    return found


def changed_rows(table: Table, planned: list[plan.Entry]) -> list[plan.Entry]:
    """The rows that a section's flags change, and those that a claim sets against one of them that has run."""
    ran = {entry.row.name for entry in planned if entry.departures and entry.every_record}
    pairs = [{claim.lower, claim.higher} for claim in table.claims]
    compared = {name for pair in pairs if pair & ran for name in pair}
    return [entry for entry in planned if entry.departures or entry.row.name in compared]


def _claims(section: Section, summary: Summary) -> list[list[str]]:
    """Every claim at the protocol, and those that have run off it."""
    where, lines = f"`{shlex.join([section.table.name, *section.given[:2]])}`", []
    for claim in summary["claims"]:
        if claim["seeds"] or not section.given:
            size = f"{report.show(claim['difference'])} in {LABELS.get(claim['metric'], claim['metric']).lower()}"
            verdict, seeds = claim["verdict"].removesuffix(" (one seed)"), claim["seeds"]
            lines.append([escape_markdown(claim["text"]), where, verdict, size if seeds else "-", str(seeds)])
    return lines


def _against_published(summary: Summary) -> dict[str, Figure]:
    rows = sorted(summary["rows"], key=lambda row: row["published"]["average_accuracy"]["mean"])
    figure = Figure(figsize=(7, 1.2 + 0.2 * len(rows)), layout="constrained")
    axes, lines = figure.subplots(), range(len(rows))
    ours = [row["average_accuracy"]["mean"] for row in rows]
    theirs = [row["published"]["average_accuracy"]["mean"] for row in rows]
    axes.hlines(lines, ours, theirs, color="0.75", zorder=0)
    axes.plot(theirs, lines, "kd", markerfacecolor="white", label="published")
    axes.plot(ours, lines, "o", color=figures.COLOURS[0], markersize=5, label="ours")
    axes.set_yticks(lines, [f"{row['name']} ({row['where']})" for row in rows], fontsize=8)
    axes.set(xlabel="Average accuracy (%)", ylim=(-0.7, len(rows) - 0.3))
    axes.grid(axis="x", color="0.92")
    figure.legend(loc="outside upper right", ncols=2)
    return {"published": figure}


def _paragraphs(section: Section, pictures: Path) -> list[str]:
    table, given, planned = section
    parts = [f"## {escape_markdown(table.title.rstrip('.'))}" + (f" (`{shlex.join(given)}`)" if given else "")]
    parts.append(f"```sh\n{shlex.join(['accelerate', 'launch', Path(table.script).name, *given])}\n```")
    if ran := [entry for entry in planned if entry.every_record]:
        summary = summarise(table, ran) | {"name": "-".join([table.name, *map(figures.slug, given[-1:])])}
        machines = sorted({record["hardware"] for entry in ran for record in entry.every_record})
        parts += [report.as_markdown(summary | {"differing": {}}), escape_markdown(f"Run on: {'; '.join(machines)}.")]
        drawn = figures.write(table.figures if len(ran) > 1 else [], summary, pictures, ["png"])
        parts += [f"![{name}](figures/{name})" for name in drawn if name.endswith(".png")]
    if not given and (waiting := [entry.row.name for entry in planned if not entry.every_record]):
        parts.append(escape_markdown(f"Not run: {'; '.join(waiting)}."))
    return parts


def results_page(pictures: Path) -> tuple[str, set[str]]:
    """The page, and the names of the records behind it."""
    shown = [section for section in sections(DOCS / "records") if section.records or not section.given]
    found = [(section, summarise(section.table, section.planned)) for section in shown]
    used = {name for section in shown for name in section.records}
    plain = [summary for section, summary in found if not section.given]
    published = [row | {"where": summary["name"]} for summary in plain for row in summary["rows"] if row["published"]]
    distinct = {row["runs"][0]["id"]: row for row in reversed(published) if row["runs"]}  # Tables share runs.
    [picture] = figures.write([_against_published], {"name": "all", "rows": list(distinct.values())}, pictures, ["png"])
    claims = [claim for summary in plain for claim in summary["claims"]]
    rows_run = f"{sum(bool(row['runs']) for row in published)} of {len(published)}"
    claims_run = f"{sum(bool(claim['seeds']) for claim in claims)} of {len(claims)}"
    run_first = sorted((line for each in found for line in _claims(*each)), key=lambda line: line[-1] == "0")
    parts = [
        INTRODUCTION.format(count=len(used), rows=rows_run, claims=claims_run),
        tabulate(run_first, ["Claim", "Table", "Verdict", "Size", "Seeds"], "github", disable_numparse=True),
        "## Ours against the published accuracy",
        f"![Ours and the published average accuracy, for every row that has run](figures/{picture})",
        *(paragraph for section in shown for paragraph in _paragraphs(section, pictures)),
    ]
    return "\n\n".join(parts) + "\n", used


def main(outs: Sequence[str]) -> None:
    for out in outs:
        if not (records := Path(out) / "records").is_dir():
            sys.exit(f"Error: {records} is not a folder. Name the folder that a script was given as --out.")
        for name in {name for section in sections(records) for name in section.records}:
            shutil.copy(records / f"{name}.json", DOCS / "records")
    shutil.rmtree(DOCS / "figures", ignore_errors=True)
    (DOCS / "figures").mkdir()
    text, used = results_page(DOCS / "figures")
    (DOCS / "results.md").write_text(text, encoding="utf-8")
    print(f"Wrote {DOCS / 'results.md'} from {len(used)} records. Runs that were taken up by --adopt stay off it.")
    for path in sorted((DOCS / "records").glob("*.json")):
        if path.stem not in used:
            print(f"Not on the page, as its code has changed or a newer record replaces it: {path}")


if __name__ == "__main__":
    main(sys.argv[1:])
