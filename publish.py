"""Make docs/results.md, docs/commands.md and the figures from the run records in docs/records.

python publish.py         # from the records that are there
python publish.py runs    # after adding those in runs/ that belong on the page
"""

import importlib
import re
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
from continual_tables.storage import identity, keys, store
from continual_tables.tables import flags, plan, report
from continual_tables.tables.plan import Entry
from continual_tables.tables.sheets import escape_markdown
from continual_tables.tables.summary import LABELS, by_seed, summarise

ROOT = Path(__file__).parent
DOCS = ROOT / "docs"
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
[records](records). The manual has [the commands and the rows not run](commands.md), and explains the
[verdicts](runs.md#verdicts), [our readings of the papers](protocol.md) and [the rows that miss](misses.md).
"""
COMMANDS = """# Commands

What made each of the [results](results.md), and the rows that have not run. To add yours, run a command and then
`python publish.py runs`. Times are by the clock, and leave out failed runs. Runs on a GPU shared it with up to thirty
others, and runs on a CPU often shared a core, so a run alone is faster.
Joint accuracy takes a second run, which the commands of Tables 4 and 5 also train; the results have a dash where it has
not run.
"""


class Section(NamedTuple):
    table: Table
    given: list[str]  # its flags
    planned: list[Entry]

    @property
    def ran(self) -> list[Entry]:
        return [entry for entry in self.planned if entry.every_record]

    @property
    def records(self) -> list[store.Record]:
        return [record for entry in self.planned for record in entry.every_record]

    @property
    def heading(self) -> str:
        title = escape_markdown(self.table.title.rstrip("."))
        return f"{title} (`{shlex.join(self.given)}`)" if self.given else title


def sections(records: Path) -> list[Section]:
    """Every section's rows, each seed with its newest record in any precision. Incomplete data sets are left out."""
    paths = [path for path in sorted(records.glob("*.json")) if (r := store.read_record(path)) and not r["data_notes"]]
    found = []
    for name, given in SECTIONS:
        table = importlib.import_module(f"exp_{name}").TABLE
        with patch.dict(identity.ASSUMED, VERSIONS):
            planned = plan.entries(table, flags.parse(table, given))
        plan.collect(planned, paths)
        found.append(Section(table, given, changed_rows(table, planned) if given else planned))
    return found


def changed_rows(table: Table, planned: list[Entry]) -> list[Entry]:
    """The rows that a section's flags change, and those that a claim sets against one of them that has run."""
    ran = {entry.row.name for entry in planned if entry.departures and entry.every_record}
    pairs = [{claim.lower, claim.higher} for claim in table.claims]
    compared = {name for pair in pairs if pair & ran for name in pair}
    return [entry for entry in planned if entry.departures or entry.row.name in compared]


def launch(table: Table, given: Sequence[str], precision: str = "fp32", compiler: str = "") -> str:
    mixed = [] if precision == "fp32" else ["--mixed_precision", precision]
    compiled = ["--dynamo_backend", compiler] if compiler else []
    return shlex.join(["accelerate", "launch", *mixed, *compiled, Path(table.script).name, *given])


def commands(table: Table, given: list[str], ran: list[Entry]) -> list[str]:
    """What trains these very runs: a command for each precision, compiler, thread count and set of seeds."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for entry in ran:
        runs = [((r["precision"], r["compiler"] or "", str(r["threads"])), r["seed"]) for r in entry.every_record]
        for how in sorted({how for how, _ in runs}):
            seeds = sorted({seed for its, seed in runs if its == how})
            rows.setdefault((*how, *map(str, seeds)), []).append(entry.row.name)
    kept = flags.without(given, ["--rows"])
    return [
        launch(table, [*kept, "--threads", threads, "--seeds", *seeds, "--rows", *names], precision, compiler)
        for (precision, compiler, threads, *seeds), names in rows.items()
    ]


def _claims(section: Section, summary: Summary) -> list[list[str]]:
    """Every claim at the protocol, and those that have run off it."""
    anchor = re.sub(r"[^\w -]", "", section.heading).lower().replace(" ", "-")  # GitHub's rule
    name = f"`{shlex.join([section.table.name, *section.given[:2]])}`"
    where, lines = f"[{name}](#{anchor})" if section.ran else name, []
    for claim in summary["claims"]:
        if claim["seeds"] or not section.given:
            metric = LABELS.get(claim["metric"], claim["metric"]).lower()
            size = f"{report.show(claim['difference'])} in {metric}" if claim["seeds"] else "-"
            verdict = claim["verdict"].removesuffix(" (one seed)")
            lines.append([escape_markdown(claim["text"]), where, verdict, size, str(claim["seeds"])])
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
    summary = summarise(section.table, section.ran)
    stem = "-".join([section.table.name, *map(figures.slug, section.given[-1:])])
    makers = section.table.figures if len(section.ran) > 1 else []  # One row leaves nothing to compare.
    drawn = figures.write(makers, summary | {"name": stem}, pictures, ["png"])
    parts = [f"## {section.heading}", report.as_markdown(summary, report.sheet(summary))]
    values = {row["name"]: by_seed(row, "average_accuracy").values() for row in summary["rows"]}
    if each := [f"{name}: {', '.join(f'{v:.1f}' for v in seeds)}." for name, seeds in values.items() if len(seeds) > 1]:
        parts.append(escape_markdown(" ".join(["Average accuracy, seed by seed.", *each])))
    return [*parts, *(f"![{name}](figures/{name})" for name in drawn if name.endswith(".png"))]


def commands_page(shown: list[Section]) -> str:
    parts = [COMMANDS.strip()]
    for section in shown:
        parts.append(f"## {section.heading}")
        if section.records:
            machines = escape_markdown("; ".join(sorted({record["hardware"] for record in section.records})))
            minutes = sum(record["seconds"] for record in section.records if record["status"] == "done") / 60
            parts.append(f"These runs took {minutes:.0f} min on {machines}:" if minutes else f"On {machines}:")
            parts.append("\n".join(["```sh", *commands(section.table, section.given, section.ran), "```"]))
        waiting = [f"`{shlex.quote(entry.row.name)}`" for entry in section.planned if not entry.every_record]
        if waiting and not section.given:
            parts.append(f"Not run. Put a name after `{launch(section.table, ['--rows'])}`: {', '.join(waiting)}.")
    return "\n\n".join(parts) + "\n"


def shown_sections() -> list[Section]:
    return [section for section in sections(DOCS / "records") if section.ran or not section.given]


def results_page(shown: list[Section], pictures: Path) -> tuple[str, set[str]]:
    """The page, and the names of the records behind it."""
    found = [(section, summarise(section.table, section.planned)) for section in shown]
    used = {record["id"] for section in shown for record in section.records}
    plain = [summary for section, summary in found if not section.given]
    published = [row | {"where": summary["name"]} for summary in plain for row in summary["rows"] if row["published"]]
    distinct = {row["runs"][0]["id"]: row for row in reversed(published) if row["runs"]}  # Tables share runs.
    [picture] = figures.write([_against_published], {"name": "all", "rows": list(distinct.values())}, pictures, ["png"])
    claims = [claim for summary in plain for claim in summary["claims"]]
    rows_run = f"{sum(bool(row['runs']) for row in published)} of {len(published)}"
    claims_run = f"{sum(bool(claim['seeds']) for claim in claims)} of {len(claims)}"
    run_first = sorted((line for each in found for line in _claims(*each)), key=lambda line: line[-1] == "0")
    parts = [
        INTRODUCTION.format(count=len(used), rows=rows_run, claims=claims_run).strip(),
        "## Every claim",
        "The size is in points, as the mean ± standard deviation of the difference between two rows, seed by seed.",
        tabulate(run_first, ["Claim", "Table", "Verdict", "Size", "Seeds"], "github", disable_numparse=True),
        "## Ours against the published accuracy",
        f"![Ours and the published average accuracy, for every row that has run](figures/{picture})",
    ]
    for section in shown:
        if section.ran:
            parts += _paragraphs(section, pictures)
    return "\n\n".join(parts) + "\n", used


def main(outs: Sequence[str]) -> None:
    for out in outs:
        if not (records := Path(out) / "records").is_dir():
            sys.exit(f"Error: {records} is not a folder. Name the folder that a script was given as --out.")
        for record in (record for section in sections(records) for record in section.records):
            shutil.copy(records / f"{record['id']}.json", DOCS / "records")
        if keys.read_pairs(adopted := Path(out) / "same.txt"):
            print(f"Note: the runs that {adopted} lists as taken up by --adopt stay off the page. See docs/edits.md.")
    shutil.rmtree(DOCS / "figures", ignore_errors=True)
    (DOCS / "figures").mkdir()
    shown = shown_sections()
    text, used = results_page(shown, DOCS / "figures")
    (DOCS / "results.md").write_text(text, encoding="utf-8")
    (DOCS / "commands.md").write_text(commands_page(shown), encoding="utf-8")
    print(f"Wrote {DOCS / 'results.md'} and commands.md from {len(used)} records.")
    for path in sorted((DOCS / "records").glob("*.json")):
        if path.stem not in used:
            print(f"Not on the page, as its code has changed or a newer record replaces it: {path}")


if __name__ == "__main__":
    main(sys.argv[1:])
