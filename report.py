"""Run records turned into a summary, and the summary into the terminal's table, JSON, Markdown, CSV and LaTeX."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

import figures
import history
import store
import verdicts
from common import Claim, Summary, Table, average_accuracy, forgetting, learning_accuracy
from flags import settings
from plan import Entry

_FORMAT = 1
LABELS = {
    "average_accuracy": "Average accuracy",
    "forgetting": "Forgetting",
    "learning_accuracy": "Learning accuracy",
    "joint_accuracy": "Joint accuracy",
    "bn_drift": "BN drift",
}
OF_MATRIX = {"average_accuracy": average_accuracy, "forgetting": forgetting, "learning_accuracy": learning_accuracy}
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "×": r"$\times$", "−": "$-$", "λ": r"$\lambda$"}
LATEX |= {c: "\\" + c for c in "&%$#_{}"} | {c: "{" + c + "}" for c in "[]*"}


class Sheet(NamedTuple):
    """A table as text, and the lines below it."""

    headers: list[str]
    cells: list[list[str]]
    lines: list[str]


def bn_drift(layers: Sequence[dict[str, list[float]]]) -> float:
    """How far a channel's running mean moves from one task to the next, in percent of its standard deviation."""
    means, variances = (np.array([layer[name] for layer in layers]) for name in ("mean", "variance"))
    deviation = np.sqrt((variances[1:] + variances[:-1]) / 2 + 1e-5)
    return float(100 * np.mean(np.abs(np.diff(means, axis=0)) / deviation)) if len(layers) > 1 else 0.0


def by_seed(row: dict[str, Any], metric: str) -> dict[int, float]:
    if metric == "joint_accuracy":
        return {run["seed"]: average_accuracy(run["accuracy"]) for run in row.get("joint_runs", [])}
    if metric == "bn_drift":
        return {run["seed"]: bn_drift(run["batch_norm"]) for run in row["runs"] if "batch_norm" in run}
    whole = [run for run in row["runs"] if metric == "average_accuracy" or len(run["accuracy"]) == run["tasks"]]
    return {run["seed"]: OF_MATRIX[metric](run["accuracy"]) for run in whole}


def mean_and_spread(values: Sequence[float]) -> dict[str, float | None]:
    return {"mean": fmean(values) if values else None, "std": stdev(values) if len(values) > 1 else None}


def notes_on(entry: Entry, records: list[store.Record]) -> list[str]:
    notes = [entry.own.note, entry.skipped, *([] if records else entry.earlier)]
    if entry.row.benchmark.holdout:
        notes.append("Tested on held-out training images.")
    if entry.row.weights:
        notes.append(f"Pretrained weights: {settings(entry.row)['weights']}.")
    if entry.own.published and verdicts.impossible(entry.own.published, entry.paper_tasks):
        notes.append("No run can match all three published numbers: the forgetting is less than the other two force.")
    for kind, found in entry.records.items() if records else []:
        notes += [entry.identities[kind].adoption(record, record["id"]) for record in found]
    for record in records:
        notes += record.get("remarks", [])
        notes.append(f"Mixed precision: {record['precision']}." if record["precision"] != "fp32" else "")
        notes.append(f"Data-parallel over {record['processes']} processes." if record["processes"] > 1 else "")
        notes.append(f"Seed {record['seed']} failed: {record['cause']}." if record["status"] != "done" else "")
    return [note for note in dict.fromkeys(notes) if note]


def summarise_row(entry: Entry, metrics: Sequence[str]) -> dict[str, Any]:
    records, published = entry.every_record, entry.own.published
    hidden = ("format", "row", "settings", "status", "params", "data_notes", "identity", "remarks")
    departures = [*entry.departures, *(note for record in records for note in record["data_notes"])]
    if records and (processes := entry._experiment(records[0]["processes"])) > 1:
        departures.append(f"each of {processes} processes has BN statistics of its own")
    row: dict[str, Any] = {
        "name": entry.row.name,
        "params": records[0]["params"] if records else entry.size.params,
        "features": entry.size.features,
        "settings": settings(entry.row),
        "departures": list(dict.fromkeys(departures)),
        "notes": notes_on(entry, records),
        "failed": [{"seed": r["seed"], "cause": r["cause"]} for r in records if r["status"] != "done"],
        "published": None,
    }
    for kind, found in entry.records.items():
        row[kind] = [{key: r[key] for key in r if key not in hidden} for r in found if r["status"] == "done"]
    values: dict[str, Sequence[float]] = {metric: list(by_seed(row, metric).values()) for metric in metrics}
    row |= {metric: mean_and_spread(values[metric]) for metric in metrics}
    if published:
        numbers = {metric: value for metric in metrics if (value := getattr(published, metric, None))}
        row["published"] = {metric: {"mean": mean, "std": std} for metric, (mean, std) in numbers.items()}
        row["published"] |= {
            "params": published.params,
            "impossible": verdicts.impossible(published, entry.paper_tasks),
        }
    if row["failed"] or not row["runs"]:
        row["verdict"] = "failed" if row["failed"] else "not run"
    elif row["departures"] or not published:
        row["verdict"] = None
    else:
        row["verdict"] = verdicts.judge_row(values, published) + " (one seed)" * (len(row["runs"]) == 1)
    return row


def summarise_claim(claim: Claim, rows: dict[str, dict[str, Any]], entries: dict[str, Entry]) -> dict[str, Any]:
    lower, higher = (by_seed(rows[name], claim.metric) for name in (claim.lower, claim.higher))
    differences = [higher[seed] - lower[seed] for seed in lower if seed in higher]
    spreads = [
        verdicts.seed_spread(entries[name].own.published, claim.metric)
        or (stdev(ours.values()) if len(ours) > 1 else 0)
        for name, ours in ((claim.lower, lower), (claim.higher, higher))
    ]
    images = min((run["test_images"] for run in rows[claim.lower]["runs"]), default=1)
    verdict = verdicts.judge_claim(differences, max(spreads), images, claim.within) if differences else "not run"
    verdict += " (one seed)" * (len(differences) == 1)
    return claim._asdict() | {"seeds": len(differences), "difference": mean_and_spread(differences), "verdict": verdict}


def summarise(table: Table, planned: Sequence[Entry]) -> Summary:
    metrics = [*OF_MATRIX, *(column for column in table.columns if column in LABELS)]
    rows = {entry.row.name: summarise_row(entry, metrics) for entry in planned}
    entries = {entry.row.name: entry for entry in planned}
    claims = [
        summarise_claim(claim, rows, entries) for claim in table.claims if {claim.lower, claim.higher} <= set(rows)
    ]
    about = {"format": _FORMAT, "name": table.name, "title": table.title, "metrics": metrics}
    return about | {"columns": list(table.columns), "rows": list(rows.values()), "claims": claims}


def summarise_search(table: Table, planned: Sequence[Entry]) -> Summary:
    """For each row, every candidate's held-out accuracy, the script's own first, and the best."""
    rows: dict[str, dict[str, Any]] = {}
    for entry in planned:
        found = summarise_row(entry, ["average_accuracy"])
        row = rows.setdefault(found["name"], {key: found[key] for key in ("name", "departures")} | {"candidates": []})
        row["notes"], row["failed"] = notes_on(entry, []), []
        kept = {key: found[key] for key in ("average_accuracy", "failed")}
        row["candidates"].append({"settings": asdict(entry.row.training)} | kept)
    for row in rows.values():
        done = [c for c in row["candidates"] if not c["failed"] and c["average_accuracy"]["mean"] is not None]
        row["paper"] = row["candidates"][0]
        row["chosen"] = max(done, key=lambda candidate: candidate["average_accuracy"]["mean"], default=None)
        row["failed"] = [] if done else row["paper"]["failed"]  # that some rates diverge is what a search finds out
    title = f"Search on held-out training images. {table.title}"
    return {"format": _FORMAT, "name": f"{table.name}-search", "title": title, "rows": list(rows.values())}


def show(value: dict[str, float | None] | None, published: bool = False) -> str:
    """Ours to one decimal, and published values to the two that some have."""
    numbers = [number for number in (value or {}).values() if number is not None]
    return " ± ".join(str(round(float(number), 2)) if published else f"{number:.1f}" for number in numbers)


def row_notes(row: dict[str, Any]) -> list[str]:
    departs = f"Departs from the protocol, so it gets no verdict: {'; '.join(row['departures'])}."
    return [departs] * bool(row["departures"]) + row["notes"]


def footnotes(rows: Sequence[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """Each row's marks, and the numbered notes. A note on every row needs no mark."""
    notes = [row_notes(row) for row in rows]
    everywhere = [note for note in notes[0] if all(note in others for others in notes)]
    numbers = {
        note: n for n, note in enumerate(dict.fromkeys(n for some in notes for n in some if n not in everywhere), 1)
    }
    marks = [", ".join(str(numbers[note]) for note in some if note in numbers) for some in notes]
    return marks, everywhere + [f"Note {number}: {note}" for note, number in numbers.items()]


def claim_line(claim: dict[str, Any]) -> str:
    line = f"{claim['verdict'].capitalize()}: {claim['text']}."
    gap = f"{LABELS[claim['metric']]} of {claim['higher']} less that of {claim['lower']}: {show(claim['difference'])}."
    return f"{line} {gap}" if claim["seeds"] else line


def sheet(summary: Summary) -> Sheet:
    rows, metrics, features = summary["rows"], summary["metrics"], "features" in summary["columns"]
    marks, lines = footnotes(rows)
    cells = []
    for row, mark in zip(rows, marks, strict=True):
        paper = row["published"] or {}
        pairs = [(f"{row['params'] / 1e6:.2f}", str(paper.get("params") or ""))]
        pairs += [(show(row[metric]), show(paper.get(metric), published=True)) for metric in metrics]
        params, *values = (f"{ours or '-'} ({theirs})" if theirs else ours or "-" for ours, theirs in pairs)
        width = [str(row["features"])] * features
        cells.append([row["name"], params, *width, *values, str(len(row["runs"])), row["verdict"] or "-", mark])
    headers = ["Row", "Params, M", *["Features"] * features, *(LABELS[m] for m in metrics), "Seeds", "Verdict", "Notes"]
    legend = "Percent, as mean ± standard deviation over seeds. Published values are in brackets."
    return Sheet(headers, cells, [legend, *lines, *map(claim_line, summary["claims"])])


def search_sheet(summary: Summary) -> Sheet:
    marks, lines = footnotes(summary["rows"])
    cells = []
    for row, mark in zip(summary["rows"], marks, strict=True):
        tried = [candidate["settings"] for candidate in row["candidates"]]
        axes = [name for name in tried[0] if any(other[name] != tried[0][name] for other in tried)]
        cells.append([row["name"]])
        for candidate in (row["chosen"], row["paper"]):
            values = ", ".join(f"{name} {candidate['settings'][name]:g}" for name in axes) if candidate else "not run"
            cells[-1] += [values, show(candidate["average_accuracy"]) if candidate else ""]
        done = sum(c["average_accuracy"]["mean"] is not None for c in row["candidates"])
        cells[-1] += [f"{done}, {sum(bool(c['failed']) for c in row['candidates'])}, {len(tried)}", mark]
    headers = ["Row", "Chosen", "Its accuracy", "The paper's", "Its accuracy", "Done, failed, all", "Notes"]
    return Sheet(headers, cells, lines)


def number_sheet(summary: Summary) -> tuple[list[str], list[list[Any]]]:
    """One number a cell, for CSV."""
    columns = [(metric, part) for metric in summary["metrics"] for part in ("mean", "std")]
    names = [f"{prefix}{metric}_{part}" for prefix in ("", "published_") for metric, part in columns]
    cells = []
    for row in summary["rows"]:
        values = [
            source.get(metric, {}).get(part) for source in (row, row["published"] or {}) for metric, part in columns
        ]
        notes = " ".join(row_notes(row))
        cells.append([row["name"], row["params"], row["features"], len(row["runs"]), *values, row["verdict"], notes])
    return ["name", "params", "features", "seeds", *names, "verdict", "notes"], cells


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", printable(text))


def escape_latex(text: str) -> str:
    return "".join(LATEX.get(c, c) for c in printable(text))


def tabulated(table: Sheet, form: str, escape: Callable[[str], str]) -> str:
    keep = len(table.headers) - (not any(row[-1] for row in table.cells))  # the last column holds the notes' marks
    cells = [[escape(cell) for cell in row[:keep]] for row in table.cells]
    return tabulate(cells, [escape(header) for header in table.headers[:keep]], form, disable_numparse=True)


def markdown(table: Sheet) -> str:
    return "\n".join(
        [tabulated(table, "github", escape_markdown), "", *(f"- {escape_markdown(x)}" for x in table.lines)]
    )


def latex(table: Sheet) -> str:
    lines = [rf"\par {{\footnotesize {escape_latex(line)}}}" for line in table.lines]
    return "\n".join([tabulated(table, "latex_raw", escape_latex), *lines])


def as_csv(headers: list[str], cells: Sequence[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    safe = [["'" + c if isinstance(c, str) and re.match(r"\s*[=+\-@]", c) else c for c in row] for row in cells]
    csv.writer(text).writerows([headers, *safe])
    return text.getvalue()


def _listing(groups: Sequence[list[store.Record]]) -> str:
    """A line for each group of runs that differ only in their seed."""
    cells = []
    for group in groups:
        record, done = group[-1], [run for run in group if run["status"] == "done"]
        seeds = [str(r["seed"]) if r["status"] == "done" else f"{r['seed']} ({r['status']})" for r in group]
        results = [show(mean_and_spread([of(r["accuracy"]) for r in done])) for of in (average_accuracy, forgetting)]
        date = max(run["finished"] for run in group)[:10]
        what = textwrap.fill(printable(", ".join(history._off_default(record))), 60)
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


def write(
    table: Table, planned: Sequence[Entry], out: Path, search: bool, with_figures: bool, purpose: str = "training"
) -> tuple[str, bool]:
    """Write every output. Returns the text for the terminal, and whether a run has failed.

    `purpose` is "training", "smoke" or "report".
    """
    summary = summarise_search(table, planned) if search else summarise(table, planned)
    summary |= {"smoke": purpose == "smoke", "records": [r["id"] for entry in planned for r in entry.every_record]}
    name = _file_name(summary, out, purpose)
    shown = search_sheet(summary) if search else sheet(summary)
    texts = {
        "json": json.dumps(summary),
        "md": f"# {escape_markdown(summary['title'])}\n\n{markdown(shown)}",
        "tex": latex(shown),
    }
    with_notes = [[*c[:-1], " ".join(row_notes(row))] for c, row in zip(shown.cells, summary["rows"], strict=True)]
    texts["csv"] = (as_csv(shown.headers, with_notes) if search else as_csv(*number_sheet(summary))).removesuffix("\n")
    if store._writable(out):
        for suffix, text in texts.items():
            store.write(out / f"{name}.{suffix}", f"{text}\n".encode(errors="replace"), durable=False)
        drawn = figures.write(table.figures, summary | {"name": name}, out) if with_figures and not search else []
        wrote = f"Wrote {', '.join([f'{out / name}.json, .md, .csv and .tex', *drawn])}."
        if name != summary["name"]:
            wrote += f" {out / summary['name']}.* show other runs, and stay as they are."
    else:
        wrote = f"{out} is read-only, so no file was written."
    text = "\n".join(["", tabulated(shown, "simple", printable), "", *map(printable, [*shown.lines, wrote])])
    return text, any(row["failed"] for row in summary["rows"])
