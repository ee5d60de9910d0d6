"""A table's summary turned into text for the terminal, and into its files."""

import argparse
import json
import os
import shlex
import textwrap
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tabulate import tabulate

import figures
from common import Benchmark, Summary, Table, Training
from continual_tables.messages import as_words, printable
from continual_tables.storage import keys, store
from continual_tables.storage.identity import Walk
from continual_tables.tables.flags import without
from continual_tables.tables.history import CODE
from continual_tables.tables.plan import Entry
from continual_tables.tables.sheets import Sheet, as_csv, escape_markdown, latex, markdown, tabulated
from continual_tables.tables.summary import LABELS, by_seed, mean_and_spread, summarise, summarise_search

_BEST = dict.fromkeys(LABELS, "max") | {"forgetting": "min", "bn_drift": ""}


def show(value: dict[str, float | None] | None, published: bool = False, percent: bool = True) -> str:
    """Ours to one decimal, published values to the two that some have, and other units to three digits."""
    numbers = [float(number) for number in (value or {}).values() if number is not None]
    if published:
        return " ± ".join(str(round(number, 2)) for number in numbers)
    return " ± ".join(f"{number:z.1f}" if percent else f"{number:z.3g}" for number in numbers)


def row_notes(row: dict[str, Any]) -> list[str]:
    start = "Changed from the script" if row.get("own") else "Departs from the protocol, so it gets no verdict"
    varied = tuple(f"{name.rpartition('.')[2].replace('_', ' ')} " for name in row.get("set", {}))
    # The name of a user's own row says what --set varies, and the title says which data it has.
    left_out = ("data ", *varied) if row.get("own") else ()
    shown = [d for d in row["departures"] if "generated in" in d or not d.replace("_", " ").startswith(left_out)]
    return [f"{start}: {'; '.join(shown)}.", *row["notes"]] if shown else row["notes"]


def footnotes(rows: Sequence[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """Each row's marks, and the numbered notes. A note on every row needs no mark."""
    notes = [row_notes(row) for row in rows]
    everywhere = [note for note in notes[0] if all(note in others for others in notes)]
    marked = dict.fromkeys(note for some in notes for note in some if note not in everywhere)
    numbers = {note: number for number, note in enumerate(marked, 1)}
    marks = [", ".join(str(numbers[note]) for note in some if note in numbers) for some in notes]
    return marks, everywhere + [f"Note {number}: {note}" for note, number in numbers.items()]


def claim_line(claim: dict[str, Any], percent: bool = True) -> str:
    parts = [f"{claim['verdict'].capitalize()}: {claim['text']}."]
    if claim["seeds"]:
        label, gap = LABELS.get(claim["metric"], claim["metric"]), show(claim["difference"], percent=percent)
        parts.append(f"{label} of {claim['higher']} less that of {claim['lower']}: {gap}.")
    for name, seeds in claim.get("failed", {}).items():
        parts.append(f"Failed seeds of {name}: {', '.join(map(str, seeds))}.")
    return " ".join(parts)


def _quoted(row: dict[str, Any]) -> dict[str, Any]:
    return {} if row.get("own") else row["published"] or {}


def sheet(summary: Summary) -> Sheet:
    rows, metrics, plain = summary["rows"], summary["metrics"], summary["not_percent"]
    marks, lines = footnotes(rows)

    def cell(ours: str, theirs: object) -> str:
        return f"{ours or '-'} ({theirs})" if theirs else ours or "-"

    columns = {"Row": [row["name"] for row in rows]}
    columns["Params, M"] = [cell(f"{row['params'] / 1e6:.2f}", _quoted(row).get("params")) for row in rows]
    if "features" in summary["columns"]:
        columns["Features"] = [str(row["features"]) for row in rows]
    headers, cells, bold = list(columns), list(columns.values()), set()
    for metric in metrics:
        ours = [show(row[metric], percent=metric not in plain) for row in rows]
        means = {line: float(text.split()[0]) for line, text in enumerate(ours) if text and not rows[line]["failed"]}
        if (best := {"max": max, "min": min}.get((_BEST | summary["best"])[metric])) and len(means) > 1:
            bold |= {(line, len(headers)) for line, mean in means.items() if mean == best(means.values())}
        headers.append(LABELS.get(metric, metric))
        theirs = [show(_quoted(row).get(metric), published=True) for row in rows]
        cells.append(list(map(cell, ours, theirs)))
    last = {"Seeds": [str(len(row["runs"])) for row in rows], "Verdict": [row["verdict"] or "-" for row in rows]}
    if not any(_quoted(row) for row in rows):
        del last["Verdict"]
    legend = f"{'Accuracies in percent' if plain else 'Percent'}, as mean ± standard deviation over seeds."
    lines.insert(0, f"{legend} Published values are in brackets." if "Verdict" in last else legend)
    for name, values in summary["differing"].items():
        lines.append(f"The runs differ in their {name.replace('torch', 'version of PyTorch')}: {'; '.join(values)}.")
    if len({tuple(run["seed"] for run in row["runs"]) for row in rows if row["runs"]}) > 1:
        lines.append("The rows have different seeds, and so different class orders. Claims compare seed by seed.")
    if not summary["trial"]:
        decided = [c for c in summary["claims"] if c["verdict"].startswith(("holds", "fails")) or c["failed"]]
        lines += [claim_line(claim, claim["metric"] not in plain) for claim in decided]
        for verdict in ("undecided", "not measured", "not run"):
            texts = [c["text"] for c in summary["claims"] if c["verdict"].startswith(verdict) and c not in decided]
            if texts:
                lines.append(f"{verdict.capitalize()}: {'; '.join(texts)}.")
    by_line = [list(line) for line in zip(*cells, *last.values(), marks, strict=True)]
    return Sheet([*headers, *last, "Notes"], by_line, lines, frozenset(bold))


def crossed(summary: Summary) -> list[Sheet]:
    """Average accuracy as a grid, where the rows' names are "A, B" and at least two of each recur."""
    pairs = {tuple(row["name"].rsplit(", ", 1)): row for row in summary["rows"] if ", " in row["name"]}
    counts = Counter(name for pair in pairs for name in enumerate(pair))
    lines = [line for (side, line), count in counts.items() if side == 0 and count > 1]
    columns = list(dict.fromkeys(column for line, column in pairs if line in lines))
    if len(lines) < 2 or sum(counts[1, column] > 1 for column in columns) < 2:
        return []
    values = {pair: show(row["average_accuracy"]) for pair, row in pairs.items()}
    cells = [[line, *(values.get((line, column)) or "-" for column in columns), ""] for line in lines]
    return [Sheet(["Average accuracy", *columns, ""], cells, [])]


def as_markdown(summary: Summary) -> str:
    return "\n\n".join(map(markdown, [sheet(summary), *crossed(summary)]))


def number_sheet(summary: Summary) -> tuple[list[str], list[list[Any]]]:
    """One number a cell, for CSV."""
    columns = [(metric, part) for metric in summary["metrics"] for part in ("mean", "std")]
    names = [f"{prefix}{metric}_{part}" for prefix in ("", "published_") for metric, part in columns]
    cells = []
    for row in summary["rows"]:
        values = [source.get(metric, {}).get(part) for source in (row, _quoted(row)) for metric, part in columns]
        notes = " ".join(row_notes(row))
        cells.append([row["name"], row["params"], row["features"], len(row["runs"]), *values, row["verdict"], notes])
    return ["name", "params", "features", "seeds", *names, "verdict", "notes"], cells


def _unusual(record: store.Record) -> list[str]:
    """Its code and those of its settings that are off their defaults."""
    usual = {"method": "Method", "stream": "split_classes", "precision": "fp32", "processes": 1, "measures": []}
    shown = {name: record["identity"][name] for name in CODE if record["identity"][name]}
    shown |= keys.changed_settings(record["settings"], Walk(settings=[Training, Benchmark]))
    shown |= {name: record[name] for name in ("precision", "processes")}
    shown["measures"] = list(record["identity"].get("measures", {}))
    shown.pop("classes", None)
    return as_words({name: value for name, value in shown.items() if value != usual.get(name, "")})


def listing(groups: Sequence[list[store.Record]]) -> str:
    """A line for each group of runs that differ only in their seed."""
    cells, newest_of = [], dict[str, Any]()
    for group in groups:  # The newest comes first.
        record, done = group[-1], [run for run in group if run["status"] == "done"]
        seeds = [str(r["seed"]) if r["status"] == "done" else f"{r['seed']} ({r['status']})" for r in group]
        by_metric = [list(by_seed({"runs": done}, metric).values()) for metric in ("average_accuracy", "forgetting")]
        results = [show(mean_and_spread(values)) or "-" for values in by_metric]
        date = max(run["finished"] for run in group)[:10]
        what, its = ", ".join(_unusual(record)), record["identity"]
        newest = newest_of.setdefault(record["row"], its)
        changed = keys.differing(its["code"], newest["code"])
        if changed and its["code"] and newest["recipe"] != its["recipe"]:
            what += f"; differs from this row's newest runs in {changed}"
        what = textwrap.fill(printable(what), 60)
        cells.append([printable(record["row"]), what, ", ".join(seeds), *results, date, record["key"]])
    headers = ["Row", "Settings off the default", "Seeds", "Average accuracy", "Forgetting", "Date", "Key"]
    return tabulate(sorted(cells), headers, disable_numparse=True) if cells else "There are no runs here. Check --out."


def _file_name(summary: Summary, out: Path, purpose: str) -> str:
    """The table's own name, unless a smoke run or a mere report would replace a report that shows other runs."""
    try:
        old = json.loads((out / f"{summary['name']}.json").read_bytes())
        runs = [run["id"] for row in old["rows"] for run in row.get("runs", [])]
        shown = set(old.get("records", runs))
        smoke = old.get("smoke", all(row.get("settings", {}).get("train_per_class") == 1 for row in old["rows"]))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return summary["name"]
    if purpose == "training" or smoke or shown <= set(summary["records"]):
        return summary["name"]
    return f"{summary['name']}-{purpose}"


def _command(table: Table, winner: Entry, flags: argparse.Namespace) -> str:
    """What runs a search's winner on the test split."""
    precision, script = winner.every_record[0]["precision"], Path(table.script)
    words = ["accelerate", "launch"] + ([] if precision == "fp32" else ["--mixed_precision", precision])
    words += ["-m", script.stem] if "site-packages" in script.parts else [os.path.relpath(script)]
    words += [*without(flags.words, ["--search", "--set", "--rows", "--seeds"]), "--rows", winner.own.name]
    values = as_words(winner.given | winner.point)
    return shlex.join([*words, "--set", *values] if values else words)


def _save(table: Table, summary: Summary, name: str, out: Path, with_figures: bool) -> str:
    """Write every file, in place of the last report's. Returns a line that names them."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        for earlier in json.loads((out / f"{name}.json").read_bytes())["figures"]:
            (out / Path(earlier).name).unlink(missing_ok=True)
    makers = [*table.figures, figures.against_settings, figures.curves] if with_figures else []
    summary["figures"] = figures.write(makers, summary | {"name": name}, out)
    ours = summary | {"rows": [row | {"own": True} for row in summary["rows"]]}  # without the published numbers
    texts = {
        "md": f"# {escape_markdown(summary['title'])}\n\n{as_markdown(summary)}\n",
        "tex": latex([sheet(ours), *crossed(summary)]),
        "csv": as_csv(*number_sheet(summary)),
        "json": json.dumps(summary) + "\n",
    }
    for suffix, text in texts.items():
        store.write(out / f"{name}.{suffix}", text.encode(errors="replace"), durable=False)
    drawn = [file for file in summary["figures"] if file.endswith(".png")]
    return f"Wrote {', '.join([f'{out / name}.json, .md, .csv and .tex', *drawn])}."


def write(table: Table, planned: list[Entry], flags: argparse.Namespace, final: bool) -> tuple[list[str], Summary]:
    """Returns the lines for the terminal, and the summary. Only the `final` report of a launch has figures."""
    purpose = "smoke" if flags.preset == "smoke" else "report" if flags.report_only else "training"
    summary, winners = summarise_search(table, planned) if flags.search else (summarise(table, planned), [])
    summary |= {"smoke": purpose == "smoke", "records": [r["id"] for entry in planned for r in entry.every_record]}
    name, shown = _file_name(summary, flags.out, purpose), sheet(summary)
    lines = [*shown.lines, f"{flags.out} is read-only, so no file was written."]
    if store.writable(flags.out):
        lines[-1] = _save(table, summary, name, flags.out, final and not flags.search)
    if name != summary["name"]:
        lines.append(f"{flags.out / summary['name']}.* show other runs, and stay as they are.")
    if winners:
        lines += ["", "To run each winner on the test split:", *(_command(table, each, flags) for each in winners)]
    return ["", tabulated(shown, "simple", printable), "", *map(printable, lines)], summary
