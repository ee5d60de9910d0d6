"""Run records turned into a summary, and the summary into a report's table and files."""

import json
import math
import os
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from tabulate import tabulate

import figures
import history
import store
import variations
import verdicts
from common import (
    Claim,
    Column,
    Measure,
    Summary,
    Table,
    average_accuracy,
    backward_transfer,
    final_accuracy,
    forgetting,
    incremental_accuracy,
    learning_accuracy,
)
from flags import settings
from plan import Entry
from sheets import LATEX, Sheet, as_csv, escape_latex, escape_markdown, latex, markdown, printable, tabulated

_FORMAT = 1
LABELS = {
    "average_accuracy": "Average accuracy",
    "forgetting": "Forgetting",
    "learning_accuracy": "Learning accuracy",
    "joint_accuracy": "Joint accuracy",
    "bn_drift": "BN drift",
    "incremental_accuracy": "Incremental accuracy",
    "final_accuracy": "Final accuracy",
    "backward_transfer": "Backward transfer",
}
_BY_SIZE = {"incremental_accuracy": incremental_accuracy, "final_accuracy": final_accuracy}
_BEST = dict.fromkeys(LABELS, "max") | {"forgetting": "min", "bn_drift": ""}
_RESERVED = (
    *LABELS,
    *("name", "params", "features", "settings", "departures", "notes", "failed", "published", "runs", "joint_runs"),
    *("verdict", "own", "of", "set", "seeds", "loss", "epoch_loss"),
)
OF_MATRIX = {"average_accuracy": average_accuracy, "forgetting": forgetting, "learning_accuracy": learning_accuracy}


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
    if metric not in LABELS:
        values = {run["seed"]: run.get("columns", {}).get(metric) for run in row["runs"]}
        return {seed: value for seed, value in values.items() if value is not None}
    at_the_end = metric in ("average_accuracy", "final_accuracy")  # all that joint training has
    whole = [run for run in row["runs"] if at_the_end or len(run["accuracy"]) == run["tasks"]]
    if metric in _BY_SIZE:
        return {r["seed"]: _BY_SIZE[metric](r["accuracy"], r["test_sizes"]) for r in whole if "test_sizes" in r}
    return {run["seed"]: OF_MATRIX.get(metric, backward_transfer)(run["accuracy"]) for run in whole}


def _own_columns(table: Table) -> list[Column | Measure]:
    return [*(m for m in table.measures if m.reduce), *(c for c in table.columns if not isinstance(c, str))]


def _column_of(run: store.Record, column: Column | Measure) -> float | None:
    if isinstance(column, Column):
        value = column.function(run)
    else:
        values = [value for _, value in run.get("curves", {}).get(column.name, [])]
        value = column.reduce(values) if column.reduce and values and None not in values else None
    return None if value is None or not math.isfinite(value) else float(value)


def mean_and_spread(values: Sequence[float]) -> dict[str, float | None]:
    return {"mean": fmean(values) if values else None, "std": stdev(values) if len(values) > 1 else None}


def notes_on(entry: Entry, records: list[store.Record], quote: bool = True) -> list[str]:
    quoted = quote and entry.own.published and not entry.mine  # a published row's note is about its published numbers
    notes = [
        entry.own.note if quoted or not entry.own.published else "",
        entry.skipped,
        *([] if records else entry.earlier),
    ]
    notes += ["Tested on held-out training images."] if entry.row.benchmark.holdout else entry.remarks
    if entry.row.weights:
        notes.append(f"Pretrained weights: {settings(entry.row)['weights']}.")
    if quoted and entry.own.published and verdicts.impossible(entry.own.published, entry.paper_tasks):
        least = verdicts._least_forgetting(entry.own.published, entry.paper_tasks)
        notes.append(f"The published numbers conflict: their accuracies force a forgetting of at least {least:.1f}.")
    for kind, found in entry.records.items() if records else []:
        notes += [entry.identities[kind].adoption(record, record["id"]) for record in found]
    for record in records:
        notes += record.get("remarks", [])
        notes.append(f"Mixed precision: {record['precision']}." if record["precision"] != "fp32" else "")
        notes.append(f"Data-parallel over {record['processes']} processes." if record["processes"] > 1 else "")
        notes.append(f"Seed {record['seed']} failed: {record['cause']}." if record["status"] != "done" else "")
    return [note for note in dict.fromkeys(notes) if note]


def summarise_row(entry: Entry, metrics: Sequence[str], columns: Sequence[Column | Measure] = ()) -> dict[str, Any]:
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
        "own": entry.mine,
        "of": entry.own.name,
        "set": entry.point,
    }
    for kind, found in entry.records.items():
        row[kind] = [{key: r[key] for key in r if key not in hidden} for r in found if r["status"] == "done"]
    for run in row["runs"]:
        if run["seed"] in entry.test_sizes:  # a record of format 1 has none
            run.setdefault("test_sizes", entry.test_sizes[run["seed"]][: run["tasks"]])
        if columns:
            run["columns"] = {column.name: _column_of(run, column) for column in columns}
    values: dict[str, Sequence[float]] = {metric: list(by_seed(row, metric).values()) for metric in metrics}
    row |= {metric: mean_and_spread(values[metric]) for metric in metrics}
    if published:
        numbers = {metric: value for metric in metrics if (value := published._asdict().get(metric))}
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


def summarise_claim(
    claim: Claim, rows: dict[str, dict[str, Any]], entries: dict[str, Entry], percent: bool = True
) -> dict[str, Any]:
    """The seeds that survive are a biased sample, so a failed one leaves the claim undecided."""
    lower, higher = (by_seed(rows[name], claim.metric) for name in (claim.lower, claim.higher))
    differences = [higher[seed] - lower[seed] for seed in lower if seed in higher]
    spreads = [
        verdicts.seed_spread(None if rows[name].get("own") else entries[name].own.published, claim.metric)
        or (stdev(ours.values()) if len(ours) > 1 else 0)
        for name, ours in ((claim.lower, lower), (claim.higher, higher))
    ]
    images = min((run["test_images"] for name in (claim.lower, claim.higher) for run in rows[name]["runs"]), default=1)
    failed = {
        name: [f["seed"] for f in rows[name]["failed"]]
        for name in (claim.lower, claim.higher)
        if rows[name].get("failed")
    }
    if failed or not differences:
        verdict = "undecided" if failed else "not run"
    else:
        verdict = verdicts.judge_claim(differences, max(spreads), images, claim.within, percent)
    verdict += " (one seed)" if len(differences) == 1 else ""
    found = {"seeds": len(differences), "difference": mean_and_spread(differences), "verdict": verdict}
    return claim._asdict() | found | {"failed": failed}


def _claims(table: Table, planned: Sequence[Entry]) -> list[Claim]:
    """Under --set, a claim is made once for each combination."""
    names, found = {entry.row.name for entry in planned}, []
    for suffix in dict.fromkeys(entry.row.name.removeprefix(entry.own.name) for entry in planned):
        found += [
            c._replace(text=c.text + suffix, lower=c.lower + suffix, higher=c.higher + suffix) for c in table.claims
        ]
    return [claim for claim in found if {claim.lower, claim.higher} <= names]


def _shared_seeds(rows: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """The means over the seeds that every finished row has, if the rows differ in their seeds."""
    seeds = {row["name"]: {run["seed"] for run in row["runs"]} for row in rows if row["runs"]}
    if len(set(map(frozenset, seeds.values()))) < 2:
        return None
    shared, means = set.intersection(*seeds.values()), {}
    for row in (row for row in rows if row["runs"] and shared):
        part = {"runs": [run for run in row["runs"] if run["seed"] in shared]}
        means[row["name"]] = {m: mean_and_spread(list(by_seed(part, m).values()))["mean"] for m in OF_MATRIX}
    return {"seeds": sorted(shared), "means": means}


def _title(table: Table, planned: Sequence[Entry]) -> str:
    """The script's own names its data, so it does not suit other data."""
    other = [e for e in planned if e.row.benchmark.datasets != e.own.benchmark.datasets and e.mine]
    if not other or "generated" in other[0].row.benchmark.datasets:
        return table.title
    return f"{table.name} on {figures.data_title({'settings': settings(other[0].row)})}"


def summarise(table: Table, planned: Sequence[Entry]) -> Summary:
    columns = _own_columns(table)
    named = [column for column in table.columns if isinstance(column, str)]
    metrics = list(dict.fromkeys([*OF_MATRIX, *(c for c in named if c in LABELS), *(c.name for c in columns)]))
    rows = {entry.row.name: summarise_row(entry, metrics, columns) for entry in planned}
    entries, plain = {entry.row.name: entry for entry in planned}, [c.name for c in columns if not c.percent]
    return {
        "format": _FORMAT,
        "name": table.name,
        "title": _title(table, planned),
        "metrics": metrics,
        "not_percent": plain,
        "best": {column.name: getattr(column.best, "__name__", "") for column in columns},
        "columns": named,
        "rows": list(rows.values()),
        "shared_seeds": _shared_seeds(list(rows.values())),
        "claims": [summarise_claim(c, rows, entries, c.metric not in plain) for c in _claims(table, planned)],
    }


def summarise_search(table: Table, planned: Sequence[Entry]) -> Summary:
    """For each row, every candidate's held-out accuracy, the script's own first, and the best."""
    rows: dict[str, dict[str, Any]] = {}
    for entry in planned:
        found = summarise_row(entry, ["average_accuracy"])
        about = {"name": entry.own.name, "departures": found["departures"], "own": found["own"], "candidates": []}
        row = rows.setdefault(entry.own.name, about)
        row["notes"], row["failed"] = notes_on(entry, [], quote=False), []
        mixed = [
            word
            for r in entry.every_record[:1]
            if r["precision"] != "fp32"
            for word in ("--mixed_precision", r["precision"])
        ]
        script = Path(table.script)
        start = [os.path.relpath(script)] if "site-packages" not in script.parts else ["-m", script.stem]
        candidate = {key: found[key] for key in ("average_accuracy", "failed", "set")}
        candidate["command"] = shlex.join(["accelerate", "launch", *mixed, *start, *entry.command])
        row["candidates"].append({"settings": asdict(entry.row.training) | entry.point} | candidate)
    for row in rows.values():
        done = [c for c in row["candidates"] if not c["failed"] and c["average_accuracy"]["mean"] is not None]
        row["paper"] = row["candidates"][0]
        row["chosen"] = max(done, key=lambda candidate: candidate["average_accuracy"]["mean"], default=None)
        row["failed"] = [] if done else row["paper"]["failed"]  # that some rates diverge is what a search finds out
    title = f"Search on held-out training images. {_title(table, planned)}"
    return {"format": _FORMAT, "name": f"{table.name}-search", "title": title, "rows": list(rows.values())}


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
    shown = [
        d for d in row["departures"] if not (row.get("own") and d.replace("_", " ").startswith(("data ", *varied)))
    ]
    return [f"{start}: {'; '.join(shown)}.", *row["notes"]] if shown else row["notes"]


def footnotes(rows: Sequence[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """Each row's marks, and the numbered notes. A note on every row needs no mark."""
    notes = [row_notes(row) for row in rows]
    everywhere = [note for note in notes[0] if all(note in others for others in notes)]
    numbers = {
        note: n for n, note in enumerate(dict.fromkeys(n for some in notes for n in some if n not in everywhere), 1)
    }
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


def _seeds_line(shared: dict[str, Any]) -> str:
    line = "The rows have different seeds, and so different class orders."
    if not shared["seeds"]:
        return f"{line} No seed is common to all."
    means = [
        f"{name} {' / '.join(show({'': v}) or '-' for v in each.values())}" for name, each in shared["means"].items()
    ]
    return f"{line} Over the seeds that all have ({', '.join(map(str, shared['seeds']))}): {'; '.join(means)}."


def _quoted(row: dict[str, Any]) -> dict[str, Any]:
    return {} if row.get("own") else row["published"] or {}


def sheet(summary: Summary) -> Sheet:
    rows, metrics, plain = summary["rows"], summary["metrics"], summary.get("not_percent", [])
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
        if (best := {"max": max, "min": min}.get((_BEST | summary.get("best", {}))[metric])) and len(means) > 1:
            bold |= {(line, len(headers)) for line, mean in means.items() if mean == best(means.values())}
        headers.append(LABELS.get(metric, metric))
        cells.append(
            [cell(text, show(_quoted(r).get(metric), published=True)) for text, r in zip(ours, rows, strict=True)]
        )
    last = {"Seeds": [str(len(row["runs"])) for row in rows], "Verdict": [row["verdict"] or "-" for row in rows]}
    if not any(_quoted(row) for row in rows):
        del last["Verdict"]
    legend = f"{'Accuracies in percent' if plain else 'Percent'}, as mean ± standard deviation over seeds."
    lines.insert(0, f"{legend} Published values are in brackets." if "Verdict" in last else legend)
    if summary.get("shared_seeds"):
        lines.append(_seeds_line(summary["shared_seeds"]))
    lines += [claim_line(claim, claim["metric"] not in plain) for claim in summary["claims"]]
    by_line = [list(line) for line in zip(*cells, *last.values(), marks, strict=True)]
    return Sheet([*headers, *last, "Notes"], by_line, lines, frozenset(bold))


def search_sheet(summary: Summary) -> Sheet:
    marks, lines = footnotes(summary["rows"])
    cells = []
    for row, mark in zip(summary["rows"], marks, strict=True):
        cells.append([row["name"]])
        for candidate in (row["chosen"], row["paper"]):
            values = [f"{name} {variations._text(value)}" for name, value in (candidate or {}).get("set", {}).items()]
            cells[-1] += [", ".join(values), show(candidate["average_accuracy"])] if candidate else ["not run", ""]
        tried = row["candidates"]
        done = sum(c["average_accuracy"]["mean"] is not None for c in tried)
        cells[-1] += [f"{done}, {sum(bool(c['failed']) for c in tried)}, {len(tried)}", mark]
    whose = "The script's" if any(row.get("own") for row in summary["rows"]) else "The paper's"
    return Sheet(["Row", "Chosen", "Its accuracy", whose, "Its accuracy", "Done, failed, all", "Notes"], cells, lines)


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
        makers = [*table.figures, figures._against_settings, figures._curves]
        drawn = figures.write(makers, summary | {"name": name}, out) if with_figures and not search else []
        wrote = f"Wrote {', '.join([f'{out / name}.json, .md, .csv and .tex', *drawn])}."
        if name != summary["name"]:
            wrote += f" {out / summary['name']}.* show other runs, and stay as they are."
    else:
        wrote = f"{out} is read-only, so no file was written."
    lines = [*shown.lines, wrote]
    if winners := [row["chosen"]["command"] for row in summary["rows"] if row.get("chosen")]:
        lines += ["", "To run each winner on the test split:", *winners]
    text = "\n".join(["", tabulated(shown, "simple", printable), "", *map(printable, lines)])
    return text, any(row["failed"] for row in summary["rows"])
