"""Run records turned into a table's summary, which is what OUT/<table>.json holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import fmean, stdev
from typing import Any

import numpy as np

import common
import figures
from common import Claim, Column, Measure, Summary, Table, average_accuracy, forgetting, learning_accuracy
from continual_tables.storage import store
from continual_tables.storage.keys import settings_of
from continual_tables.tables import verdicts
from continual_tables.tables.plan import Entry, outline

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
_BY_SIZE = {"incremental_accuracy": common.incremental_accuracy, "final_accuracy": common.final_accuracy}
RESERVED = (
    *LABELS,
    *("name", "params", "features", "settings", "departures", "notes", "failed", "published", "runs", "joint_runs"),
    *("verdict", "own", "of", "set", "seeds", "loss", "epoch_loss"),
)
OF_MATRIX: dict[str, Callable[..., float | None]] = {
    "average_accuracy": average_accuracy,
    "forgetting": forgetting,
    "learning_accuracy": learning_accuracy,
}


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
    values = {run["seed"]: OF_MATRIX.get(metric, common.backward_transfer)(run["accuracy"]) for run in whole}
    return {seed: value for seed, value in values.items() if value is not None}


def _own_columns(table: Table) -> list[Column | Measure]:
    return [*(m for m in table.measures if m.reduce), *(c for c in table.columns if not isinstance(c, str))]


def _column_of(run: store.Record, column: Column | Measure) -> float | None:
    if isinstance(column, Column):
        value = column.function(run)
    else:
        values = [value for _, value in run["curves"].get(column.name, [])]
        value = column.reduce(values) if column.reduce and values and None not in values else None
    return None if value is None or not math.isfinite(value) else float(value)


def mean_and_spread(values: Sequence[float]) -> dict[str, float | None]:
    return {"mean": fmean(values) if values else None, "std": stdev(values) if len(values) > 1 else None}


def _notes(entry: Entry) -> list[str]:
    records = entry.every_record
    quoted = entry.own.published and not entry.mine  # a published row's note is about its published numbers
    notes = [entry.own.note if quoted or not entry.own.published else "", entry.skipped]
    notes += [] if records else entry.earlier
    notes += ["Tested on held-out training images."] if entry.row.benchmark.holdout else entry.remarks
    if entry.row.weights:
        notes.append(f"Pretrained weights: {settings_of(entry.row)['weights']}.")
    if quoted and (least := verdicts.forced_forgetting(entry.own.published, len(outline(entry.own.benchmark)))):
        notes.append(f"The published numbers conflict: their accuracies force a forgetting of at least {least:.1f}.")
    for kind, found in entry.records.items():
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
    if records and (processes := entry.bn_parts(records[0])) > 1:
        departures.append(f"each of {processes} processes has BN statistics of its own")
    row: dict[str, Any] = {
        "name": entry.row.name,
        "params": records[0]["params"] if records else entry.network.params,
        "features": entry.network.features,
        "settings": settings_of(entry.row),
        "departures": list(dict.fromkeys(departures)),
        "notes": _notes(entry),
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
        row["published"]["params"] = published.params
    if row["failed"] or not row["runs"]:
        row["verdict"] = "failed" if row["failed"] else "not run"
    elif row["departures"] or not published:
        row["verdict"] = None
    else:
        row["verdict"] = verdicts.judge_row(values, published) + (" (one seed)" if len(row["runs"]) == 1 else "")
    return row


def summarise_claim(
    claim: Claim, rows: dict[str, dict[str, Any]], entries: dict[str, Entry], percent: bool = True
) -> dict[str, Any]:
    """The seeds that survive are a biased sample, so a failed one leaves the claim undecided."""
    pair = claim.lower, claim.higher
    lower, higher = (by_seed(rows[name], claim.metric) for name in pair)
    differences = [higher[seed] - lower[seed] for seed in lower if seed in higher]
    spreads = [
        verdicts.seed_spread(None if rows[name].get("own") else entries[name].own.published, claim.metric)
        or (stdev(ours.values()) if len(ours) > 1 else 0)
        for name, ours in ((claim.lower, lower), (claim.higher, higher))
    ]
    images = min((run["test_images"] for name in pair for run in rows[name]["runs"]), default=1)
    failed = {name: [f["seed"] for f in rows[name]["failed"]] for name in pair if rows[name].get("failed")}
    if failed or not differences:
        one_task = any(run.get("tasks") == 1 for name in pair for run in rows[name]["runs"])
        verdict = "undecided" if failed else "not measured" if one_task else "not run"
    else:
        verdict = verdicts.judge_claim(differences, max(spreads), images, claim.within, percent)
    verdict += " (one seed)" if len(differences) == 1 else ""
    found = {"seeds": len(differences), "difference": mean_and_spread(differences), "verdict": verdict}
    return claim._asdict() | found | {"failed": failed}


def _claims(table: Table, planned: Sequence[Entry]) -> list[Claim]:
    """Under --set, a claim is made once for each combination."""
    names, found = {entry.row.name for entry in planned}, []
    for suffix in dict.fromkeys(entry.row.name.removeprefix(entry.own.name) for entry in planned):
        for text, metric, lower, higher, within in table.claims:
            found.append(Claim(text + suffix, metric, lower + suffix, higher + suffix, within))
    return [claim for claim in found if {claim.lower, claim.higher} <= names]


def _differing(planned: Sequence[Entry]) -> dict[str, list[str]]:
    """What no key has, if the runs differ in it."""
    found = {name: sorted({r[name] for entry in planned for r in entry.every_record}) for name in ("torch", "hardware")}
    return {name: values for name, values in found.items() if len(values) > 1}


def _title(table: Table, planned: Sequence[Entry]) -> str:
    """The script's own names its data, so it does not suit other data."""
    other = [e for e in planned if e.row.benchmark.datasets != e.own.benchmark.datasets and e.mine]
    if not other or "generated" in other[0].row.benchmark.datasets:
        return table.title
    return f"{table.name} on {figures.data_title({'settings': settings_of(other[0].row)})}"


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
        "trial": any(entry.trial for entry in planned),
        "differing": _differing(planned),
        "claims": [summarise_claim(c, rows, entries, c.metric not in plain) for c in _claims(table, planned)],
    }


def _held_out_accuracy(entry: Entry) -> float | None:
    """None unless all its runs have finished."""
    if entry.every_record and all(record["status"] == "done" for record in entry.every_record):
        return fmean(average_accuracy(record["accuracy"]) for record in entry.every_record)
    return None


def summarise_search(table: Table, planned: Sequence[Entry]) -> tuple[Summary, list[Entry]]:
    """A table of each row's best candidates and its own setting, and the winners."""
    scores = {entry.row.name: _held_out_accuracy(entry) for entry in planned}
    shown, winners = [], []
    for _, group in groupby(planned, key=lambda entry: entry.own.name):
        candidates = list(group)  # The first has the row's own setting.
        done = [entry for entry in candidates if scores[entry.row.name] is not None]
        done.sort(key=lambda entry: -(scores[entry.row.name] or 0))
        shown += [entry for place, entry in enumerate(done) if place < 5 or entry is candidates[0]] or candidates[:1]
        winners += done[:1]
    summary = summarise(replace(table, claims=()), shown)
    title = f"Search on held-out training images. {summary['title']}"
    return summary | {"name": f"{table.name}-search", "title": title, "candidates": scores}, winners
