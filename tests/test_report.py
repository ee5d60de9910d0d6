import csv
import math
import re
from dataclasses import replace
from statistics import stdev
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROWS, records, run, shades, table
from PIL import Image

import figures
from common import Claim, Published, Table
from continual_tables.storage import store
from continual_tables.tables import summary as summary_of
from continual_tables.tables import verdicts
from methods import Joint

PAPER = Published(0.3, (62.2, 1.35), (12.6, 1.14), (74.1, 7.72))


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ({"average_accuracy": [61, 62], "forgetting": [13, 14]}, "matches"),
        ({"average_accuracy": [61, 62], "forgetting": [20, 20.1]}, "differs"),
        ({"average_accuracy": [50, 60]}, "undecided"),
        ({"learning_accuracy": [70, 70.1, 70.2]}, "differs"),  # the published ± 7.72 is not over seeds
        ({"average_accuracy": [62.2]}, "undecided"),
        ({"average_accuracy": [57]}, "undecided"),
        ({"average_accuracy": [56]}, "differs"),
    ],
)
def test_a_rows_verdict(ours, verdict):
    assert verdicts.judge_row(ours, PAPER) == verdict


@pytest.mark.parametrize(
    ("differences", "options", "verdict"),
    [
        ([1, 1.5, 2], {}, "holds"),  # 1.5 ± 1.24, and chance is 1.41
        ([0.01, 0.01], {}, "undecided"),
        ([0.01, 0.01], {"percent": False}, "holds"),
        ([50], {"percent": False}, "undecided"),
        ([0.5, 1, 1.5], {}, "undecided"),
        ([-1, -1.5, -2], {}, "fails"),
        ([10], {"spread": 2.65}, "undecided"),
        ([11], {"spread": 2.65}, "holds"),
        ([11], {"images": 100}, "undecided"),
        ([-0.5, 0, 0.5], {"within": 2}, "holds"),
        ([-4, -4.5, -5], {"within": 2}, "fails"),
    ],
)
def test_a_claims_verdict(differences, options, verdict):
    assert verdicts.judge_claim(differences, **{"spread": None, "images": 10_000} | options) == verdict


@pytest.mark.parametrize(("higher", "verdict"), [([55], "holds"), ([55, 56, 57], "holds"), ([55, 57, 59], "undecided")])
def test_one_shared_seed_must_beat_our_own_spread_where_none_is_published(higher, verdict):
    """The gap is 5 points, and four deviations are 0, 4 and 8."""
    rows = {}
    for name, ends in (("low", [50]), ("high", higher)):
        runs = [{"seed": seed, "accuracy": [[end]], "test_images": 10_000} for seed, end in enumerate(ends)]
        rows[name] = {"runs": runs}
    entries = dict.fromkeys(rows, SimpleNamespace(own=SimpleNamespace(published=None)))
    claim = summary_of.summarise_claim(Claim("", "average_accuracy", "low", "high"), rows, entries)
    assert claim["verdict"] == f"{verdict} (one seed)"


def test_published_rows_that_break_the_definitions():
    assert verdicts.forced_forgetting(Published(23.6, (56.2, 0.88), (9.5, 0.38), (67.8, 5.09)), 20)
    assert not verdicts.forced_forgetting(PAPER, 20)
    assert not verdicts.forced_forgetting(Published(0.1, (70.8, 0.68), (31.4, 0.9), (96.0, 0.9)), 5)  # within rounding


@pytest.mark.parametrize(("forgetting", "noted"), [(14.7, True), (15.0, False)])
def test_a_conflict_in_published_numbers_is_given_its_size(tmp_path, forgetting, noted):
    published = Published(None, (60.0, None), (forgetting, None), (70.1, None))
    [row] = run(tmp_path, "--report-only", of=table([replace(ROWS[0], published=published)]))[1]["rows"]
    # Three tasks, and accuracies that were 10.0 apart at least before rounding: 10.0 × 3/2.
    note = "The published numbers conflict: their accuracies force a forgetting of at least 15.0."
    assert row["notes"] == [note] * noted


def test_the_outputs_agree_with_the_matrices(tmp_path):
    quoted = table([replace(row, published=PAPER) for row in ROWS], columns=["joint_accuracy"], figures=[figures.bars])
    _, summary = run(tmp_path, "--seeds", 0, 1, of=quoted)
    plain, bn = summary["rows"]
    ends = [sum(each["accuracy"][-1]) / 3 for each in plain["runs"]]
    assert plain["average_accuracy"] == pytest.approx({"mean": sum(ends) / 2, "std": stdev(ends)})
    assert plain["joint_accuracy"]["mean"] == pytest.approx(np.mean([each["accuracy"] for each in plain["joint_runs"]]))
    assert plain["published"]["average_accuracy"] == {"mean": 62.2, "std": 1.35} and plain["verdict"]
    assert summary["claims"][0]["difference"]["mean"] == pytest.approx(
        plain["forgetting"]["mean"] - bn["forgetting"]["mean"]
    )
    assert f"{sum(ends) / 2:.1f} ± {stdev(ends):.1f} (62.2 ± 1.35)" in (tmp_path / "tiny.md").read_text()
    with (tmp_path / "tiny.csv").open() as file:
        assert float(next(csv.DictReader(file))["average_accuracy_std"]) == pytest.approx(stdev(ends))
    assert (tmp_path / "tiny-bars.png").read_bytes()[:4] == b"\x89PNG"


def test_a_departure_is_in_every_output_and_takes_the_verdict_away(tmp_path, capsys):
    _, summary = run(tmp_path, "--epochs", 1, of=table([replace(ROWS[0], published=PAPER)]))
    assert summary["rows"][0]["verdict"] is None and summary["rows"][0]["average_accuracy"]["std"] is None
    texts = [(tmp_path / f"tiny.{suffix}").read_text() for suffix in ("json", "md", "csv")]
    drawn = figures.over_tasks(summary)["tasks"].get_supxlabel()
    assert all("epochs 1 in place of 2" in text for text in [*texts, drawn, capsys.readouterr().out])


def test_a_figures_foot_names_the_rows_of_a_remark_that_is_not_true_of_all():
    rows = [
        {"name": "a", "departures": ["2 tasks"], "notes": ["Mixed precision: bf16.", "Ours."]},
        {"name": "b", "departures": ["2 tasks", "other weights"], "notes": []},
    ]
    foot = figures.canvas(rows, 9, 3)[0].get_supxlabel()
    assert foot == "Departs from the protocol: 2 tasks; other weights (b). Mixed precision: bf16 (a)."


def test_names_stay_text(tmp_path):
    name = "=a|b_$\\x$ & <i>/..%"
    makers = [figures.bars, figures.over_tasks, figures.against_parameters, lambda s: figures.batch_norm(s, {})]
    _, summary = run(
        tmp_path, of=table([replace(ROWS[1], name=name), replace(ROWS[0], name="_hidden")], figures=makers)
    )
    assert summary["rows"][0]["name"] == name and (tmp_path / "tiny-a-b_-x-i.png").exists()
    assert (tmp_path / "tiny.csv").read_text().splitlines()[1].startswith(f"'{name},")
    assert r"| =a\|b\_\$\\x\$ \& \<i\>/..% " in (tmp_path / "tiny.md").read_text()
    assert (
        r"=a\textbar{}b\_\$\textbackslash{}x\$ \& \textless{}i\textgreater{}/..\%"
        in (tmp_path / "tiny.tex").read_text()
    )
    legend = figures.over_tasks(summary)["tasks"].axes[0].get_legend()
    assert [text.get_text().strip() for text in legend.get_texts()] == [name, "_hidden"]


@pytest.mark.parametrize("name", ["tree sequential no pretraining, CIFAR-100", "i" * 43, "a" * 43, "r" * 43])
def test_a_long_name_in_a_legend_is_not_cut_off(tmp_path, name):
    run(tmp_path, of=table([replace(ROWS[0], name=name)], figures=[figures.over_tasks]))
    assert np.asarray(Image.open(tmp_path / "tiny-tasks.png"))[:, -8:].min() == 255


def test_a_tree_that_was_not_grown_by_entropy_promises_no_ratios():
    nodes = [{"parent": -1, "entropy_ratios": []}, {"parent": 0, "entropy_ratios": []}]
    row = {"name": "chain", "departures": [], "notes": [], "runs": [{"seed": 0, "tree": nodes}]}
    assert figures.grown_trees({"rows": [row]})["fig2-chain"].axes[0].get_title() == "chain, seed 0"


def test_a_tree_is_drawn_with_each_node_below_its_parent():
    ratios = [[], [0.9], [0.25, 0.5]]
    nodes = [{"parent": parent, "entropy_ratios": each} for parent, each in zip([-1, -1, 0], ratios, strict=True)]
    row = {"name": "a", "departures": [], "notes": [], "runs": [{"seed": 0, "tree": nodes}]}
    labels = {text.get_text(): text.xy for text in figures.grown_trees({"rows": [row]})["fig2-a"].axes[0].texts}
    assert labels == {"backbone": (0, 0), "task 1": (1, 1), "task 3 (0.25)": (2, 2), "task 2 (lowest 0.90)": (1, 3)}


def test_a_curve_is_the_mean_over_seeds_in_a_band_of_their_deviation():
    runs = [{"accuracy": [[80], [40, 60]]}, {"accuracy": [[90], [60, 80]]}]
    row = {"name": "a", "departures": [], "notes": [], "runs": runs, "settings": {"datasets": ["mnist"]}}
    [axes] = figures.over_tasks({"rows": [row]})["tasks"].axes
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert axes.lines[0].get_xydata().tolist() == [[1, 85], [2, 60]]
    assert (band.min(), band.max()) == pytest.approx((60 - stdev([50, 70]), 85 + stdev([80, 90])))


def test_a_seed_without_a_finite_value_leaves_a_gap_in_the_curve():
    runs = [{"curves": {"size": [[1, 2], [2, last]]}} for last in (4, None)]
    row = {"name": "a", "departures": [], "notes": [], "runs": runs}
    [line] = figures.curves({"rows": [row]})["curve-size"].axes[0].lines
    np.testing.assert_array_equal(line.get_ydata(), [2, np.nan])


def test_bn_drift_and_density_worked_by_hand():
    layers = [{"mean": [0, 0], "variance": [1, 3]}, {"mean": [1, -1], "variance": [1, 5]}]
    assert summary_of.bn_drift(layers) == pytest.approx(75, abs=0.01)
    width = 2**-0.2
    assert figures.density(np.array([-1.0, 1.0]), np.zeros(1))[0] == pytest.approx(
        math.exp(-0.5 / width**2) / width / math.sqrt(2 * math.pi)
    )


@pytest.mark.parametrize(("freedom", "point"), [(1, 12.706), (2, 4.303), (10, 2.228), (30, 2.042), (1000, 1.962)])
def test_students_t_as_the_tables_give_it(freedom, point):
    assert verdicts._student(freedom) == pytest.approx(point, abs=1e-3)


def test_failed_and_unshared_seeds_are_said(tmp_path, capsys):
    run(tmp_path, "--seeds", 0, 1, 2)
    for name, record in records(tmp_path).items():
        if (record["row"], record["seed"]) == ("plain", 1):
            store.write_record(tmp_path / "records" / name, record | {"status": "diverged", "cause": "diverged"})
    capsys.readouterr()
    summary = run(tmp_path, "--seeds", 0, 1, 2)[1]
    said = capsys.readouterr().out
    assert "Undecided: BN helps." in said and "Failed seeds of plain: 1." in said
    assert "Failed seeds of plain, left out: 1." in figures.bars(summary)["bars"].get_supxlabel()
    assert "The rows have different seeds" in said and summary["claims"][0]["seeds"] == 2


def test_a_joint_row_is_drawn_without_its_forgetting(tmp_path):
    makers = [figures.against_parameters, figures.bars, figures.over_tasks]
    summary = run(tmp_path, of=table([ROWS[0], replace(ROWS[1], method=Joint)], figures=makers))[1]
    drawn = figures.against_parameters(summary)
    assert [len(drawn[name].axes[0].containers) for name in ("fig1b", "fig1c")] == [2, 1]


def test_own_data_gets_nothing_of_the_papers(tmp_path):
    quoted = Table("exp_tiny.py", "Table 1 on CIFAR-100.", [replace(ROWS[0], published=PAPER, note="Misprinted.")])
    summary = run(tmp_path, "--dataset", shades(tmp_path / "leaves"), "--epochs", 1, of=quoted)[1]
    texts = [(tmp_path / f"tiny.{suffix}").read_text() for suffix in ("md", "tex")]
    texts += [(tmp_path / "tiny.csv").read_text().splitlines()[1], figures.bars(summary)["bars"].get_supxlabel()]
    assert not re.search(r"62\.2|CIFAR|erdict|protocol|ublished|Misprinted", "".join(texts))
    assert texts[0].startswith("# tiny on leaves/") and "epochs 1 in place of 2" in texts[0]


def test_latex_has_booktabs_greek_and_the_best_in_bold(tmp_path):
    rows = run(tmp_path, of=table([replace(ROWS[0], name="α=Δ"), ROWS[1]]))[1]["rows"]
    text = (tmp_path / "tiny.tex").read_text()
    best = [pick(row[m]["mean"] for row in rows) for m, pick in zip(summary_of.OF_MATRIX, (max, min, max), strict=True)]
    assert set(re.findall(r"textbf{(.*?)}", text)) == {f"{value:.1f}".replace("-", "$-$") for value in best}
    assert re.findall(r"\\(\w+rule|hline)", text) == ["toprule", "midrule", "bottomrule"]
    assert r"$\alpha$=$\Delta$" in text and text.isascii()


def test_figures_keep_names_whole_and_apart(tmp_path):
    names = ("bn 0.1", "bn 0-1", "Fine-tuning")
    makers = [lambda summary: figures.batch_norm(summary, {})]
    summary = run(tmp_path, of=table([replace(ROWS[1], name=name) for name in names], figures=makers))[1]
    legend = figures.against_parameters(summary)["fig1b"].axes[0].get_legend()
    assert [text.get_text().strip() for text in legend.get_texts()] == ["bn", "Fine-tuning"]
    assert len(list(tmp_path.glob("tiny-bn-0-1-*.png"))) == 2
