from helpers import ROOT

import publish


def test_the_results_page_is_what_the_records_give(tmp_path):
    text, used = publish.page(tmp_path)
    assert text == (ROOT / "docs/results.md").read_text(encoding="utf-8"), "run python publish.py"
    assert used == {path.stem for path in (ROOT / "docs/records").iterdir()}
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in (ROOT / "docs/figures").iterdir()}
