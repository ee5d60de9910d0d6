"""Make docs/results.md, docs/commands.md and the figures from the run records in docs/records.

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
from typing import Any

from matplotlib.figure import Figure
from tabulate import tabulate

import figures
import flags
import keys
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
    ("table1", ["--tasks", "2", "--lr", "0.005", "--rows", "ViT-512/1024"]),
    *((f"table{number}", []) for number in range(2, 8)),
    ("table7", ["--rows", "ResNet-18 w/o GAP", "--lr", "0.01"]),
    *((f"table{number}", []) for number in range(8, 11)),
    ("table10", ["--lr-decay", "0.8"]),
    ("table11", []),
    ("table11", ["--set", "scenario=domain"]),
    ("table11", ["--set", "scenario=task"]),
    ("bn_stats", []),
    ("why", []),
    ("cnn_plus", []),
    ("tree", []),
    ("tree", ["--set", "strength=1000", "--rows", "EWC, CIFAR-100"]),
    ("tree", ["--tasks", "5", "--set", "strength=0", "--rows", "LwF, CIFAR-100"]),
    ("tree", ["--tasks", "5", "--rows", "A-GEM, CIFAR-100"]),
    ("multidataset", []),
    ("defaults", []),
    ("tree", OTHER_WEIGHTS),
    ("tree", [*OTHER_WEIGHTS, "--set", "lda_weight=0.1", "--rows", "tree+ no task label*"]),
    ("multidataset", OTHER_WEIGHTS),
    ("defaults", OTHER_WEIGHTS),
]
INTRODUCTION = """# Results

{rows} published rows and {claims} claims have run. `python publish.py` makes this page from the {count} run records in
[records](records). The manual has [the commands and the rows not run](commands.md), and explains the
[verdicts](runs.md#verdicts), [our readings of the papers](protocol.md) and [the rows that miss](misses.md).
"""
COMMANDS = """# Commands

What made each of the [results](results.md), and the rows that have not run. To add yours, run a command and then
`python publish.py runs`. Times are by the clock, often with other work on the same core, and leave out failed runs.
Joint accuracy takes a second run, which the commands of Tables 4 and 5 also train; the results have a dash where it has
not run.
"""
_Section = tuple[Table, list[str], list[Entry]]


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


def launch(table: Table, given: Sequence[str], precision: str = "fp32", compiler: str = "") -> str:
    mixed = [] if precision == "fp32" else ["--mixed_precision", precision]
    compiled = ["--dynamo_backend", compiler] if compiler else []
    return shlex.join(["accelerate", "launch", *mixed, *compiled, Path(table.script).name, *given])


def commands(table: Table, given: list[str], ran: list[Entry]) -> list[str]:
    """What trains these very runs: a command for each precision, compiler, thread count and set of seeds."""
    rows: dict[tuple[str, str, int, tuple[str, ...]], list[str]] = {}
    for entry in ran:
        runs = [((r["precision"], r["compiler"] or "", r["threads"]), r["seed"]) for r in entry.every_record]
        for how in sorted({how for how, _ in runs}):
            seeds = sorted({seed for its, seed in runs if its == how})
            rows.setdefault((*how, tuple(map(str, seeds))), []).append(entry.row.name)
    return [
        launch(
            table,
            [*flags._without(given, ["--rows"]), "--threads", str(threads), "--seeds", *seeds, "--rows", *names],
            precision,
            compiler,
        )
        for (precision, compiler, threads, seeds), names in rows.items()
    ]


def heading(table: Table, given: list[str]) -> str:
    title = report.escape_markdown(table.title.rstrip("."))
    return f"{title} (`{shlex.join(given)}`)" if given else title


def _ran(planned: list[Entry]) -> list[Entry]:
    return [entry for entry in planned if entry.every_record]


def _link(table: Table, given: list[str]) -> str:
    title = "Other pretrained weights" if "--weights" in given else heading(table, given)
    anchor = re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")  # GitHub's rule
    return f"[`{shlex.join([table.name, *given[:2]])}`](#{anchor})"


def _claims(found: list[tuple[_Section, Summary]]) -> list[list[str]]:
    """Every claim at the protocol, and those that have run off it. Those that have run come first."""
    lines = []
    for (table, given, planned), summary in found:
        for claim in (claim for claim in summary["claims"] if claim["seeds"] or not given):
            metric = report.LABELS.get(claim["metric"], claim["metric"]).lower()
            size = f"{report.show(claim['difference'])} in {metric}" if claim["seeds"] else "-"
            where = _link(table, given) if _ran(planned) else f"`{table.name}`"
            verdict = claim["verdict"].removesuffix(" (one seed)")
            lines.append([report.escape_markdown(claim["text"]), where, verdict, size, str(claim["seeds"])])
    return sorted(lines, key=lambda line: line[-1] == "0")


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


def section(table: Table, given: list[str], planned: list[Entry], pictures: Path) -> list[str]:
    summary = report.summarise(table, ran := _ran(planned))
    stem = "-".join([table.name, *map(figures.slug, given[-1:])])
    makers = table.figures if len(ran) > 1 else []  # one row leaves nothing to compare
    drawn = figures.write(makers, summary | {"name": stem}, pictures, ["png"])
    parts = [f"## {heading(table, given)}", report.markdown(report.sheet(summary)), *seed_by_seed(summary)]
    return [*parts, *(f"![{name}](figures/{name})" for name in drawn)]


def _weights_section(found: list[tuple[_Section, Summary]]) -> list[str]:
    def accuracy(row: dict[str, Any] | None) -> str:
        return "diverged" if row and row["failed"] else report.show(row and row["average_accuracy"]) or "-"

    usual = {(t.name, row["name"]): row for (t, given, _), summary in found if not given for row in summary["rows"]}
    lines = []
    for (table, given, _), summary in found:
        for row in summary["rows"] if "--weights" in given else []:
            if row["settings"]["weights"] and (row["runs"] or row["failed"]):
                published = report.show((row["published"] or {}).get("average_accuracy"), published=True) or "-"
                name, other = map(report.escape_markdown, (row["name"], " with ".join([accuracy(row), *given[3:4]])))
                lines.append([name, other, accuracy(usual[table.name, row["name"]]), published])
    about = (
        "Average accuracy of one seed. `timm/resnet18.a1_in1k` comes from another recipe, and has much larger weights. "
        "Its runs are in bf16, but for C-M-F. The candidates of `exp_defaults.py` are tested on held-out images."
    )
    headers = ["Row", "`a1_in1k`", "The paper's weights", "Published"]
    return ["## Other pretrained weights", about, tabulate(lines, headers, "github", disable_numparse=True)]


def _commands_page(found: list[_Section]) -> str:
    parts = [COMMANDS.strip()]
    for table, given, planned in found:
        parts.append(f"## {heading(table, given)}")
        if records := records_of(planned):
            machines = report.escape_markdown("; ".join(sorted({record["hardware"] for record in records})))
            minutes = sum(record["seconds"] for record in records if record["status"] == "done") / 60
            parts.append(f"These runs took {minutes:.0f} min on {machines}:" if minutes else f"On {machines}:")
            parts.append("\n".join(["```sh", *commands(table, given, _ran(planned)), "```"]))
        if not given and (waiting := [entry.row.name for entry in planned if not entry.every_record]):
            listed = ", ".join(f"`{shlex.quote(name)}`" for name in waiting)
            parts.append(f"Not run. Put a name after `{launch(table, ['--rows'])}`: {listed}.")
    return "\n\n".join(parts) + "\n"


def _shown() -> list[_Section]:
    return [(t, given, planned) for t, given, planned in sections(DOCS / "records") if not given or records_of(planned)]


def page(pictures: Path) -> tuple[str, set[str]]:
    """The results page, and the names of the records behind it."""
    found = [(each, report.summarise(each[0], each[2])) for each in _shown()]
    used = {record["id"] for (_, _, planned), _ in found for record in records_of(planned)}
    plain = [(table, summary) for (table, given, _), summary in found if not given]
    published = [row | {"where": table.name} for table, summary in plain for row in summary["rows"] if row["published"]]
    distinct = {row["runs"][0]["id"]: row for row in reversed(published) if row["runs"]}  # tables share runs
    [picture] = figures.write([_against_published], {"name": "all", "rows": list(distinct.values())}, pictures, ["png"])
    claims = [claim for _, summary in plain for claim in summary["claims"]]
    counts = {
        "rows": f"{sum(bool(row['runs']) for row in published)} of {len(published)}",
        "claims": f"{sum(bool(claim['seeds']) for claim in claims)} of {len(claims)}",
    }
    parts = [
        INTRODUCTION.format(count=len(used), **counts).strip(),
        "## Every claim",
        "The size is in points, as the mean ± standard deviation of the difference between two rows, seed by seed.",
        tabulate(_claims(found), ["Claim", "Table", "Verdict", "Size", "Seeds"], "github", disable_numparse=True),
        "## Ours against the published accuracy",
        f"![Ours and the published average accuracy, for every row that has run](figures/{picture})",
    ]
    for (table, given, planned), _ in found:
        parts += section(table, given, planned, pictures) if _ran(planned) and "--weights" not in given else []
    return "\n\n".join([*parts, *_weights_section(found)]) + "\n", used


def tally(verdicts: Iterable[str | None]) -> str:
    return ", ".join(f"{verdict}: {count}" for verdict, count in Counter(filter(None, verdicts)).items()) or "-"


def overview(table: Table, given: list[str], planned: list[Entry]) -> str:
    """A section's line in what `main` prints."""
    summary = report.summarise(table, ran := _ran(planned))
    rows, claims = (tally(item["verdict"] for item in summary[kind]) for kind in ("rows", "claims"))
    return f"{shlex.join([table.name, *given])}: {len(ran)} of {len(planned)} rows ({rows}); claims: {claims}"


def main(outs: Sequence[str]) -> None:
    for out in outs:
        if not (records := Path(out) / "records").is_dir():
            sys.exit(f"Error: {records} is not a folder. Name the folder that a script was given as --out.")
        for record in (record for _, _, planned in sections(records) for record in records_of(planned)):
            shutil.copy(records / f"{record['id']}.json", DOCS / "records")
        if keys._pairs(adopted := Path(out) / "same.txt"):
            print(f"Note: the runs that {adopted} lists as taken up by --adopt stay off the page. See docs/edits.md.")
    shutil.rmtree(DOCS / "figures", ignore_errors=True)
    (DOCS / "figures").mkdir()
    text, used = page(DOCS / "figures")
    (DOCS / "results.md").write_text(text, encoding="utf-8")
    (DOCS / "commands.md").write_text(_commands_page(shown := _shown()), encoding="utf-8")
    print(*(overview(*each) for each in shown if records_of(each[2])), sep="\n")
    print(f"Wrote {DOCS / 'results.md'} and commands.md from {len(used)} records.")
    for path in sorted((DOCS / "records").glob("*.json")):
        if path.stem not in used:
            print(f"Not on the page, as its code has changed or a newer record replaces it: {path}")


if __name__ == "__main__":
    main(sys.argv[1:])
