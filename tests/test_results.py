import shutil

from helpers import ROOT

import publish
from continual_tables.storage import store


def test_the_results_page_is_what_the_records_give(tmp_path):
    text, used = publish.results_page(tmp_path)
    assert text == (ROOT / "docs/results.md").read_text(encoding="utf-8"), "run python publish.py"
    assert used == {path.stem for path in (ROOT / "docs/records").iterdir()}
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in (ROOT / "docs/figures").iterdir()}


def test_a_section_with_flags_keeps_an_unchanged_row_only_to_compare_it_with_one_that_has_run(tmp_path):
    def unchanged_rows():
        sections = {(table.name, *given): planned for table, given, planned in publish.sections(tmp_path)}
        flagged = [sections["table1", "--lr-decay", "0.8"], sections["tree", *publish.OTHER_WEIGHTS]]
        return [[entry.row.name for entry in planned if not entry.departures] for planned in flagged]

    assert unchanged_rows() == [[], []]
    for _, given, planned in publish.sections(ROOT / "docs/records"):
        chosen = [entry for entry in planned if given and entry.row.name in ("CNN x1", "tree, CIFAR-100")]
        for name in publish.Section(None, given, chosen).records:
            shutil.copy(ROOT / "docs/records" / f"{name}.json", tmp_path)
    assert unchanged_rows() == [["WRN-10-2"], ["PNN, CIFAR-100"]]


def test_publishing_adds_the_records_that_belong_on_the_page_and_no_others(tmp_path, monkeypatch):
    (docs := tmp_path / "docs" / "records").mkdir(parents=True)
    monkeypatch.setattr(publish, "DOCS", docs.parent)
    monkeypatch.setattr(publish, "SECTIONS", [("table9", [])])
    publish.main([str(ROOT / "docs")])
    rows = {store.read_record(path)["row"] for path in docs.iterdir()}
    assert rows == {"MLP-128", "MLP-128 + BN"} and "2 of 2 published rows" in (docs.parent / "results.md").read_text()
