import importlib
import re
import shlex
import shutil
from types import SimpleNamespace

from helpers import ROOT

import publish
from continual_tables.storage import identity, store
from continual_tables.tables import flags, plan


def test_the_results_page_is_what_the_records_give(tmp_path):
    text, used = publish.results_page(publish.shown_sections(), tmp_path)
    assert text == (ROOT / "docs/results.md").read_text(encoding="utf-8"), "run python publish.py"
    assert used == {path.stem for path in (ROOT / "docs/records").iterdir()}
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in (ROOT / "docs/figures").iterdir()}


def test_the_pages_commands_name_its_records_and_no_others(monkeypatch):
    monkeypatch.setattr(identity, "ASSUMED", publish.VERSIONS)
    page, named = (ROOT / "docs/commands.md").read_text(encoding="utf-8"), set()
    assert page == publish.commands_page(publish.shown_sections()), "run python publish.py"
    records = {path.stem.rpartition("-")[0]: store.read_record(path) for path in (ROOT / "docs/records").iterdir()}
    command = r"^accelerate launch (?:--mixed_precision (\w+) )?(?:--dynamo_backend \w+ )?(exp_\w+)\.py (.*)"
    for precision, script, words in re.findall(command, page, re.M):
        table = importlib.import_module(script).TABLE
        given = flags.parse(table, shlex.split(words))
        for entry in plan.entries(table, given):
            for seed in given.seeds:
                names = {f"{key}-seed{seed}-{precision or 'fp32'}" for key in entry.identities["runs"].accepted}
                assert names & records.keys()
                named |= names & records.keys()
    joint = {name for name, record in records.items() if len(record.get("accuracy", [])) == 1}
    assert named == records.keys() - joint


def test_a_compiled_run_gets_a_command_of_its_own():
    records = [{"precision": "bf16", "compiler": c, "threads": 1, "seed": s} for s, c in enumerate([None, "inductor"])]
    entry = SimpleNamespace(every_record=records, row=SimpleNamespace(name="ViT"))
    assert publish.commands(SimpleNamespace(script="exp_x.py"), [], [entry]) == [
        "accelerate launch --mixed_precision bf16 exp_x.py --threads 1 --seeds 0 --rows ViT",
        "accelerate launch --mixed_precision bf16 --dynamo_backend inductor exp_x.py --threads 1 --seeds 1 --rows ViT",
    ]


def test_a_section_with_flags_keeps_an_unchanged_row_only_to_compare_it_with_one_that_has_run(tmp_path):
    def unchanged_rows():
        sections = {(table.name, *given): planned for table, given, planned in publish.sections(tmp_path)}
        flagged = [sections["table1", "--lr-decay", "0.8"], sections["tree", *publish.OTHER_WEIGHTS]]
        return [[entry.row.name for entry in planned if not entry.departures] for planned in flagged]

    assert unchanged_rows() == [[], []]
    for _, given, planned in publish.sections(ROOT / "docs/records"):
        chosen = [entry for entry in planned if given and entry.row.name in ("CNN x1", "tree, CIFAR-100")]
        for record in publish.Section(None, given, chosen).records:
            shutil.copy(ROOT / "docs/records" / f"{record['id']}.json", tmp_path)
    assert unchanged_rows() == [["WRN-10-2"], ["PNN, CIFAR-100"]]


def test_publishing_says_that_it_leaves_out_adopted_runs(tmp_path, monkeypatch, capsys):
    (tmp_path / "records").mkdir()
    monkeypatch.setattr(publish, "DOCS", tmp_path)
    monkeypatch.setattr(publish, "SECTIONS", [])
    publish.main([str(tmp_path)])
    assert "--adopt" not in capsys.readouterr().out
    (tmp_path / "same.txt").write_text("0123456789abcdef fedcba9876543210  # an adoption\n")
    publish.main([str(tmp_path)])
    assert "taken up by --adopt stay off the page" in capsys.readouterr().out
