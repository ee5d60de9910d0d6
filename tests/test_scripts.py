"""Every script under --preset smoke, the manual's examples, and the installed project."""

import ast
import importlib
import json
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from helpers import ENVIRONMENT, ROOT, blocks, records, run_table, shades

import figures
import sweep
from common import average_accuracy
from continual_tables.device import launcher
from continual_tables.messages import say_once
from continual_tables.tables import flags, plan

# The rows, those of them too large to train here, and the pictures.
SCRIPTS = {
    "table1": (18, 3, ["fig1b", "fig1c", "fig2a"]),
    "table2": (9, 6, ["fig2b"]),
    "table3": (11, 0, ["tasks"]),
    "table4": (14, 0, ["bars"]),
    "table5": (7, 0, ["bars"]),
    "table6": (4, 2, ["bars"]),
    "table7": (16, 3, ["bars"]),
    "table8": (9, 0, ["fig1a"]),
    "table9": (2, 0, ["tasks"]),
    "table10": (28, 0, ["bars"]),
    "table11": (22, 0, ["tasks"]),
    "bn_stats": (2, 0, ["fig3", "fig4"]),
    "tree": (32, 0, ["fig3", "fig2-tree-cifar-100"]),
    "multidataset": (9, 0, ["tasks"]),
    "defaults": (25, 0, []),
    "why": (5, 0, ["parts"]),
    "cnn_plus": (7, 0, ["bars"]),
    "online": (17, 0, ["bars"]),
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """One folder for all scripts, so that the rows which they share are trained once."""
    return tmp_path_factory.mktemp("smoke")


def test_no_script_is_missing_here():
    assert {path.stem for path in ROOT.glob("exp_*.py")} == {f"exp_{name}" for name in SCRIPTS}


@pytest.mark.parametrize("name", SCRIPTS)
def test_smoke(name, out, tmp_path):
    table, (count, too_large, pictures) = importlib.import_module(f"exp_{name}").TABLE, SCRIPTS[name]
    assert (
        run_table(table, ["--preset", "smoke", "--out", str(out), "--data-dir", str(tmp_path), "--threads", "1"]) == 0
    )
    summary = json.loads((out / f"{name}.json").read_text())
    rows, trained = summary["rows"], [row for row in summary["rows"] if row["runs"]]
    assert summary["format"] == 1 and len(summary["claims"]) == len(table.claims) and not any(tmp_path.iterdir())
    assert len(rows) == count and sum("meta device only" in " ".join(row["notes"]) for row in rows) == too_large
    assert len(trained) == count - too_large
    for row in trained:
        [run] = row["runs"]
        assert [len(after) for after in run["accuracy"]] == list(range(1, run["tasks"] + 1)) and run["tasks"] > 1
        assert row["average_accuracy"] == {"mean": average_accuracy(run["accuracy"]), "std": None}
        assert row["verdict"] is None and any("generated" in departure for departure in row["departures"])
        assert all(row[getattr(column, "name", column)] for column in table.columns)
        if "tree" in run and row["settings"]["scenario"] == "task":
            assert row["forgetting"]["mean"] == 0
    assert all(
        (out / f"{name}-{picture}.{suffix}").stat().st_size > 5000 for picture in pictures for suffix in ("png", "pdf")
    )
    assert flags.select(table.rows, table.quick.get("rows"))


def test_tables_share_their_runs():
    keys = {}
    for name, row in [
        ("table1", "CNN x4"),
        ("table4", "CNN x4"),
        ("table10", "CNN x4"),
        ("table4", "CNN x4 + All"),
        ("table7", "CNN x4 + BN + MaxPool + Skip"),
        ("table1", "ViT-1024/1546"),
        ("table6", "ViT-1024/1536, 8 heads"),
    ]:
        [found] = flags.select(importlib.import_module(f"exp_{name}").ROWS, [row])
        keys.setdefault(plan.identifier()(found).key, []).append(name)
    assert list(keys.values()) == [["table1", "table4", "table10"], ["table4", "table7"], ["table1", "table6"]]


@pytest.mark.parametrize(("features", "warned"), [("avx2", True), ("avx512f", True), ("avx512f avx512_bf16", False)])
def test_emulated_bf16_gets_a_warning(features, warned, monkeypatch, capsys):
    say_once.cache_clear()
    accelerator = sweep.Accelerator()
    monkeypatch.setattr(type(accelerator), "mixed_precision", "bf16")
    monkeypatch.setattr(launcher, "_processor", lambda: f"flags : {features}")
    assert launcher.choose_hardware(accelerator, 1).precision == "bf16"
    assert ("times slower" in capsys.readouterr().err) == warned


@pytest.mark.parametrize(
    ("page", "number"), [*(("edits.md", n) for n in range(4)), *(("methods.md", n) for n in range(2))]
)
def test_the_quick_edits(page, number, tmp_path, monkeypatch):
    edit, script = blocks(page, "python")[number][1], tmp_path / "exp_mine.py"
    script.write_text((ROOT / "exp_table1.py").read_text().replace("\nCLAIMS = [", f"\n{edit}\nCLAIMS = ["))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "write", lambda *_: [])
    size = ["--tasks", "3", "--train-per-class", "10", "--test-per-class", "30", "--threads", "1", "--image-size", "32"]
    monkeypatch.setattr(sys, "argv", ["exp_mine.py", "--preset", "smoke", *size, "--rows", "CNN x1", "my*"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(script), run_name="__main__")
    plain, mine = json.loads((tmp_path / "runs/mine.json").read_text())["rows"]
    assert stopped.value.code == 0 and len(records(tmp_path / "runs")) == 2
    assert len(mine["runs"][0]["accuracy"]) == 3 and mine["runs"][0]["accuracy"] != plain["runs"][0]["accuracy"]


def test_the_manuals_tree(tmp_path, monkeypatch):
    [(_, example)] = blocks("trees.md", "python")
    monkeypatch.chdir(tmp_path)
    shutil.move(shades(tmp_path / "set") / "train", "birds")
    shutil.copy("birds/c2/0.png", "photo.jpg")
    names = {}
    exec(example.replace("trees.new()", 'trees.new("none", inner=(8,))'), names)
    assert names["tree"].classes == [4, 3] and names["tasks"].tolist() == [0] and names["classes"] == ["c2"]


def test_the_manuals_notebook_example_runs_in_a_jupyter_kernel(tmp_path):
    from jupyter_client.manager import start_new_kernel

    [(_, example), _], said = blocks("research.md", "python"), []
    small = "from continual_tables.data import sources; sources.read = lambda *_: sources.generated(100, 2, 1)"
    (tmp_path / "small.py").write_text(f"def shrink():\n    exec({small!r}, {{}})")
    manager, client = start_new_kernel(cwd=str(tmp_path), env=ENVIRONMENT)
    try:
        for cell in ("import small; small.shrink()", example, example):
            reply = client.execute_interactive(cell, output_hook=lambda m: said.append(m["content"].get("text", "")))
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "2 stored, 0 to train" in "".join(said) and len(records(tmp_path / "runs")) == 2


def test_the_wheel_runs_outside_the_checkout_and_writes_nothing_into_itself(tmp_path):
    source, site, elsewhere = (tmp_path / name for name in ("source", "site", "elsewhere"))
    source.mkdir()
    elsewhere.mkdir()
    for path in [
        *ROOT.glob("*.py"),
        *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE")),
    ]:
        shutil.copy(path, source)
    shutil.copytree(ROOT / "continual_tables", source / "continual_tables")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--quiet"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    installed = sorted(site.rglob("*"))
    assert {path.name for path in site.glob("*.py")} == {path.name for path in ROOT.glob("*.py")} - {
        "publish.py",
        "same.py",
    }
    command = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "-m",
        "exp_table1",
        "--preset",
        "smoke",
        "--rows",
        "CNN x1",
    ]
    subprocess.run(command, cwd=elsewhere, env=ENVIRONMENT | {"PYTHONPATH": str(site)}, check=True)
    assert json.loads((elsewhere / "runs/table1.json").read_text())["rows"][0]["params"] == 298_148
    assert sorted(site.rglob("*")) == installed
    table = importlib.import_module("exp_table1").TABLE
    [entry] = plan.entries(table, flags.parse(table, command[-4:]))
    assert [name[:16] for name in records(elsewhere / "runs")] == [entry.identities["runs"].key]
    assert (site / "continual_tables/storage/format-1-keys.json.xz").exists()


def test_scripts_and_the_manual_import_by_the_front_door():
    ours = {path.stem for path in ROOT.glob("*.py") if not path.stem.startswith("exp_")}
    for path in [*ROOT.glob("exp_*.py"), *ROOT.glob("docs/*.md")]:
        imported = set(re.findall(r"^(?:from|import) (\w+)", path.read_text(encoding="utf-8"), re.M)) & ours
        assert imported <= {"common", "models", "methods", "figures", "sweep", "trees"}, path.name


ORDER = [
    ("exp_", "publish", "same"),
    ("sweep",),
    ("continual_tables.tables",),
    ("figures", "trees"),
    ("methods",),
    ("common",),
    ("models",),
    ("continual_tables",),
]


def test_imports_run_one_way_and_no_private_name_crosses_a_module():
    def level(module):
        return next((n for n, names in enumerate(ORDER) if module.startswith(names)), None)

    shared = {path.name for path in ROOT.glob("*.py") if not path.name.startswith("exp_")}
    assert shared == {f"{name}.py" for names in ORDER for name in names if not name.startswith(("exp_", "continual_"))}
    for path in [*ROOT.glob("*.py"), *ROOT.glob("continual_tables/**/*.py")]:
        own, bound = ".".join(path.relative_to(ROOT).with_suffix("").parts), set()
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if level(name) is not None:
                    assert level(name) >= level(own) and "._" not in name, (own, name)
                    bound.add(alias.asname or alias.name)
        taken = [n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") in bound]
        assert not [name for name in taken if name.startswith("_") and not name.endswith("__")], own
