import importlib
import re
import shlex

from helpers import ROOT

import flags
import plan
import publish
import store


def test_the_results_page_is_what_the_records_give(tmp_path):
    text, used = publish.page(tmp_path)
    assert text == (ROOT / "docs/results.md").read_text(encoding="utf-8"), "run python publish.py"
    assert used == {path.stem for path in (ROOT / "docs/records").iterdir()}
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in (ROOT / "docs/figures").iterdir()}


def test_the_pages_commands_name_its_records_and_no_others():
    page, named = (ROOT / "docs/results.md").read_text(encoding="utf-8"), set()
    for precision, script, words in re.findall(r"^accelerate launch (?:\S+ (\w+) )?(exp_\w+)\.py (.*)", page, re.M):
        table = importlib.import_module(script).TABLE
        given = flags.parse(table, shlex.split(words))
        for entry in plan.entries(table, given):
            named |= {f"{entry.keys['runs']}-seed{seed}-{precision or 'fp32'}" for seed in given.seeds}
    records = {path.stem.rpartition("-")[0]: store.read_record(path) for path in (ROOT / "docs/records").iterdir()}
    joint = {name for name, record in records.items() if len(record.get("accuracy", [])) == 1}
    assert named == records.keys() - joint


def test_a_section_with_other_weights_keeps_the_rows_without_weights_that_its_claims_need(tmp_path):
    def rows_without_weights(records):
        sections = {(table.name, *given): planned for table, given, planned in publish.sections(records)}
        return [entry.row.name for entry in sections["tree", *publish.OTHER_WEIGHTS] if not entry.departures]

    assert rows_without_weights(ROOT / "docs/records") == ["PNN, CIFAR-100", "tree no pretraining, CIFAR-100"]
    assert rows_without_weights(tmp_path) == []
