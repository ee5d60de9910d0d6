"""The papers' figures, drawn from a table's summary. Each function returns its figures by name."""

import hashlib
import io
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from common import Summary
from continual_tables.messages import as_text, as_words
from continual_tables.storage import store

__all__ = ["COLOURS", "against_parameters", "bars", "batch_norm", "canvas", "finished", "grown_trees", "over_tasks"]

Rows = list[dict[str, Any]]
Points = list[Any]  # pairs of a place and a value, of which each seed may give one there
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # a $ in a name stays a $
}
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")  # Okabe and Ito
MARKERS = "osD^vPX*"
DATA_TITLES = {"cifar100": "CIFAR-100", "cifar10": "CIFAR-10", "mnist": "MNIST", "fashion-mnist": "Fashion-MNIST"}
DATA_TITLES |= {"tiny-imagenet": "Tiny ImageNet", "imagenet": "ImageNet-1K"}


def finished(summary: Summary) -> Rows:
    return [row for row in summary["rows"] if row["runs"]]


def grouped(rows: Rows, key: Callable[[dict[str, Any]], str]) -> dict[str, Rows]:
    groups: dict[str, Rows] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def axis_label(metric: str) -> str:
    return f"{metric.replace('_', ' ').capitalize()} (%)"


def family(row: dict[str, Any]) -> str:
    """The first word, less a size such as the 18 of ResNet-18."""
    return re.split(r"[\s,]|-(?=\d)", row["name"].strip())[0]


def published(row: dict[str, Any], metric: str) -> float | None:
    """The published mean, if the row has one and keeps to the protocol."""
    compared = row["verdict"] and row["published"] and not row["departures"]
    return row["published"].get(metric, {}).get("mean") if compared else None


def canvas(rows: Rows, width: float, height: float, down: int = 1, across: int = 1) -> tuple[Figure, Any]:
    """A figure whose foot says how a paper's rows depart from its protocol, and which seeds have failed."""

    def said(remarks: list[list[str]]) -> list[str]:
        """Each remark once, with the names of its rows unless it is true of all."""
        whose = {x: [r["name"] for r, own in zip(rows, remarks, strict=True) if x in own] for xs in remarks for x in xs}
        return [x if len(names) == len(rows) else f"{x} ({'; '.join(names)})" for x, names in whose.items()]

    departures = said([[] if row.get("own") else row["departures"] for row in rows])
    lines = [f"Departs from the protocol: {'; '.join(departures)}."] if departures else []
    mixed = said([[note.rstrip(".") for note in row["notes"] if note.startswith("Mixed precision")] for row in rows])
    lines += [f"{note}." for note in mixed]
    for row in (row for row in rows if row.get("failed")):
        lines.append(f"Failed seeds of {row['name']}, left out: {', '.join(str(f['seed']) for f in row['failed'])}.")
    foot = textwrap.fill(" ".join(lines), int(width * 19))
    figure = Figure(figsize=(width, height + 0.11 * foot.count("\n")), layout="constrained")
    if foot:
        figure.supxlabel(foot, fontsize=6.5, color="0.35")
    return figure, figure.subplots(down, across, squeeze=False)


def _style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % 8], "marker": MARKERS[number % 8], "linestyle": ("-", "--", ":")[number // 8 % 3]}


def _legend(axes: Axes, lines: Sequence[Any], names: Sequence[str]) -> None:
    """Beside the axes. The space keeps a name that starts with an underscore."""
    names = [textwrap.fill(f" {name}", 44, subsequent_indent=" ", break_on_hyphens=False) for name in names]
    axes.legend(lines, names, loc="upper left", bbox_to_anchor=(1, 1), fontsize=7.5, handlelength=4)  # to show dashes


def against_parameters(summary: Summary) -> dict[str, Figure]:
    """Figures 1b and 1c: accuracy and forgetting against size, by family, with the published values hollow."""
    figures = {}
    for name, metric in (("fig1b", "average_accuracy"), ("fig1c", "forgetting")):
        if not (rows := [row for row in finished(summary) if row[metric]["mean"] is not None]):
            continue  # joint training has no forgetting
        figure, [[axes]] = canvas(rows, 6.2, 3.5)
        for n, (kind, members) in enumerate(grouped(rows, family).items()):
            style = {"color": COLOURS[n % 8], "marker": MARKERS[n % 8], "linestyle": "none"}
            for row in members:
                x, ours = row["params"] / 1e6, row[metric]
                axes.errorbar(x, ours["mean"], ours["std"], capsize=2, **style)
                short = row["name"].removeprefix(kind).strip(" ,-")
                axes.annotate(short, (x, ours["mean"]), (5, 3), textcoords="offset points", fontsize=7)
                if (theirs := published(row, metric)) is not None:
                    axes.plot(x, theirs, markerfacecolor="none", **style)
            axes.plot([], [], label=f" {kind}", **style)
        if any(published(row, metric) is not None for row in rows):
            axes.plot([], [], "o", color="0.4", markerfacecolor="none", label="published")
        axes.set(xscale="log", xlabel="Parameters (millions)", ylabel=axis_label(metric))
        axes.margins(0.12)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        _legend(axes, *axes.get_legend_handles_labels())
        figures[name] = figure
    return figures


def _across_tasks(axes: Axes, lines: dict[str, Points], label: str) -> None:
    """The mean of the values at each place, in a band of one standard deviation. A value of None leaves a gap."""
    for number, points in enumerate(lines.values()):
        values = defaultdict(list)
        for place, value in sorted(points, key=lambda point: point[0]):
            values[place].append(np.nan if value is None else value)
        mean = np.array([np.mean(each) for each in values.values()])
        spread = np.array([np.std(each, ddof=1) if len(each) > 1 else 0 for each in values.values()])
        axes.plot(list(values), mean, linewidth=1, markersize=4 if len(values) < 40 else 0, **_style(number))
        axes.fill_between(list(values), mean - spread, mean + spread, color=COLOURS[number % 8], alpha=0.15, lw=0)
    _legend(axes, axes.lines, list(lines))
    axes.set(xlabel="Tasks learned", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def data_title(row: dict[str, Any]) -> str:
    names = [DATA_TITLES.get(name, name) for name in row["settings"]["datasets"]]
    return f"generated, {row['settings']['classes']} classes" if "generated" in names else " + ".join(names)


def over_tasks(summary: Summary, name: str = "tasks") -> dict[str, Figure]:
    """Average accuracy after each task, in a panel for each data set."""
    panels = grouped(finished(summary), data_title)
    if not panels:
        return {}
    height = max(3.4, 0.8 + 0.18 * max(map(len, panels.values())))  # room for the longest legend
    figure, axes = canvas(finished(summary), 7.5, 0.3 + height * len(panels), down=len(panels))
    for [panel], (data, rows) in zip(axes, panels.items(), strict=True):
        after_each = {row["name"]: [after for run in row["runs"] for after in run["accuracy"]] for row in rows}
        lines = {name: [(len(after), np.mean(after)) for after in tests] for name, tests in after_each.items()}
        _across_tasks(panel, lines, "Average accuracy so far (%)")
        panel.set_title(data)
    return {name: figure}


def bars(summary: Summary, name: str = "bars") -> dict[str, Figure]:
    """Each row's average accuracy and forgetting, with a tick at the published value."""
    if not (rows := finished(summary)):
        return {}
    figure, [axes] = canvas(rows, 7.5, 1.4 + 0.3 * len(rows), across=2)
    for panel, metric, colour in zip(axes, ("average_accuracy", "forgetting"), COLOURS, strict=False):
        spreads = [row[metric]["std"] or np.nan for row in rows]
        errors = None if np.isnan(spreads).all() else spreads
        means = [np.nan if row[metric]["mean"] is None else row[metric]["mean"] for row in rows]
        panel.barh(range(len(rows)), means, 0.6, xerr=errors, color=colour, alpha=0.8)
        if compared := [(x, y) for y, row in enumerate(rows) if (x := published(row, metric)) is not None]:
            ticks = panel.plot(*zip(*compared, strict=True), "kd", markerfacecolor="white")
            figure.legends = []
            figure.legend(ticks, ["published"], loc="outside upper right")
        panel.set_yticks(range(len(rows)), [row["name"] if panel is axes[0] else "" for row in rows])
        panel.set(xlabel=axis_label(metric), ylim=(len(rows) - 0.4, -0.6))
    return {name: figure}


def against_settings(summary: Summary) -> dict[str, Figure]:
    """Accuracy and forgetting against each name that --set varies, with a line for each choice of the rest."""
    rows, figures = finished(summary), {}
    for axis in dict.fromkeys(name for row in rows for name in row["set"]):
        values = list(dict.fromkeys(as_text(row["set"][axis]) for row in rows))
        numeric = all(type(row["set"][axis]) in (int, float) for row in rows)
        place = {value: float(value) if numeric else number for number, value in enumerate(values)}
        lines: dict[str, Rows] = {}
        for row in sorted(rows, key=lambda row: place[as_text(row["set"][axis])]):
            rest = {name: value for name, value in row["set"].items() if name != axis}
            lines.setdefault(", ".join([row["of"], *as_words(rest)]), []).append(row)
        figure, [axes] = canvas(rows, 8.5, max(3.2, 0.8 + 0.18 * len(lines)), across=2)
        for panel, metric in zip(axes, ("average_accuracy", "forgetting"), strict=True):
            drawn = []
            for n, members in enumerate(lines.values()):
                x = [place[as_text(row["set"][axis])] for row in members]
                mean, spread = (np.array([row[metric][part] for row in members], float) for part in ("mean", "std"))
                drawn.append(panel.errorbar(x, mean, np.nan_to_num(spread), **_style(n))[0])
            if numeric and 0 < 4 * min(place.values()) <= max(place.values()):
                panel.set_xscale("log")
                panel.minorticks_off()
            panel.set_xticks(list(place.values()), values)
            panel.set(xlabel=axis, ylabel=axis_label(metric))
        _legend(axes[1], drawn, list(lines))
        figures[f"against-{slug(axis)}"] = figure
    return figures


def curves(summary: Summary) -> dict[str, Figure]:
    """The training loss and each measure across the tasks, as the mean over a row's seeds."""
    rows, figures = finished(summary), {}
    names = list(dict.fromkeys(name for row in rows for run in row["runs"] for name in run["curves"]))
    for name in names:
        lines = {row["name"]: [point for run in row["runs"] for point in run["curves"].get(name, [])] for row in rows}
        lines = {row: points for row, points in lines.items() if len({place for place, _ in points}) > 1}
        if lines:
            shown, loss = [row for row in rows if row["name"] in lines], name == "epoch_loss"
            figure, [[axes]] = canvas(shown, 7.5, max(3.4, 0.8 + 0.18 * len(lines)))
            _across_tasks(axes, lines, "Mean training loss of an epoch" if loss else name)
            figures["loss" if loss else f"curve-{_file_part(name, names)}"] = figure
    return figures


def density(values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A Gaussian kernel density estimate, with Scott's bandwidth."""
    width = max(values.std() * len(values) ** -0.2, 1e-4)
    return np.exp(-0.5 * ((points[:, None] - values) / width) ** 2).mean(1) / (width * np.sqrt(2 * np.pi))


def batch_norm(summary: Summary, names: dict[str, str]) -> dict[str, Figure]:
    """The first BN layer over its channels, after four tasks of the first seed. `names` maps rows to figures."""
    figures = {}
    for row in finished(summary):
        if not (layers := row["runs"][0].get("batch_norm")):
            continue
        figure, [axes] = canvas([row], 9, 2.9, across=4)
        tasks = np.unique(np.linspace(0, len(layers) - 1, 4).round().astype(int))
        for panel, key in zip(axes, ("mean", "variance", "scale", "shift"), strict=True):
            values = np.array([layers[t][key] for t in tasks])
            room = 0.2 * np.ptp(values) + 1e-3
            points = np.linspace(values.min() - room, values.max() + room, 300)
            for t, channels, colour in zip(tasks, values, COLOURS, strict=False):
                panel.plot(points, density(channels, points), color=colour, label=f"after task {t + 1}")
            panel.set_xlabel(("Running " if key in ("mean", "variance") else "Learned ") + key)
            panel.locator_params(nbins=4)
        axes[0].set_ylabel("Density over channels")
        title = f"{row['name']}, seed {row['runs'][0]['seed']}"
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, title=title)
        figures[names.get(row["name"]) or _file_part(row["name"], [r["name"] for r in summary["rows"]])] = figure
    return figures


def slug(name: str) -> str:
    return re.sub(r"\W+", "-", name.replace("+", " plus ")).strip("-").lower()[:80]


def _file_part(name: str, others: Sequence[str]) -> str:
    """The slug, and a digest if another name has the same."""
    shared = any(slug(other) == slug(name) for other in others if other != name)
    return f"{slug(name)}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}" if shared else slug(name)


def walk(nodes: Rows, node: int = -1, depth: int = 0) -> list[tuple[int, int]]:
    """Each node with its depth, parents first. The backbone is -1."""
    children = [child for child, entry in enumerate(nodes) if entry["parent"] == node]
    return [(node, depth), *(item for child in children for item in walk(nodes, child, depth + 1))]


def describe_node(nodes: Rows, node: int) -> str:
    if node < 0:
        return "backbone"
    parent, ratios = nodes[node]["parent"], nodes[node]["entropy_ratios"]
    if not ratios:
        return f"task {node + 1}"
    return f"task {node + 1} ({ratios[parent]:.2f})" if parent >= 0 else f"task {node + 1} (lowest {min(ratios):.2f})"


def grown_trees(summary: Summary) -> dict[str, Figure]:
    """Figure 2: the tree of each row's first seed."""
    figures: dict[str, Figure] = {}
    for row in finished(summary):
        if not (nodes := row["runs"][0].get("tree")):
            continue
        place = {node: (depth, line) for line, (node, depth) in enumerate(walk(nodes))}
        figure, [[axes]] = canvas([row], 5.5, 1.5 + 0.24 * len(place))
        for node, (x, y) in place.items():
            if node >= 0:
                from_x, from_y = place[nodes[node]["parent"]]
                axes.plot([from_x, from_x, x], [from_y, y, y], color="0.6", linewidth=1, zorder=0)
            axes.plot(x, y, "s" if node < 0 else "o", color=COLOURS[node < 0])
            axes.annotate(describe_node(nodes, node), (x, y), (7, 0), textcoords="offset points", va="center")
        axes.set(xlim=(-0.5, 1.3 * max(x for x, _ in place.values()) + 4), ylim=(len(place) - 0.5, -0.7))
        key = "\nIn brackets: the parent's entropy ratio" if any(node["entropy_ratios"] for node in nodes) else ""
        axes.set_title(f"{row['name']}, seed {row['runs'][0]['seed']}{key}", fontsize=9)
        axes.set_axis_off()
        figures["fig2-" + _file_part(row["name"], [other["name"] for other in summary["rows"]])] = figure
    return figures


def write(makers: Sequence[Any], summary: Summary, out: Path, formats: Sequence[str] = ("png", "pdf")) -> list[str]:
    """Save each figure in every format. Returns the names of the files."""
    names, stems = [], set()
    with matplotlib.rc_context(STYLE):
        for name, figure in (item for make in makers for item in make(summary).items()):
            stem = f"{summary['name']}-{name}"
            while stem.casefold() in stems:  # two makers may give one name
                stem += "-2"
            stems.add(stem.casefold())
            figure.set_dpi(160)  # before it is measured, since the width of text depends on it
            figure.draw_without_rendering()  # laid out once for all formats, with room for whatever sticks out
            figure.set_layout_engine(None)
            box = figure.get_tightbbox().padded(0.08)
            for suffix in formats:
                content = io.BytesIO()
                figure.savefig(content, format=suffix, dpi=figure.dpi, bbox_inches=box)
                store.write(out / f"{stem}.{suffix}", content.getvalue(), durable=False)
                names.append(f"{stem}.{suffix}")
    return names
