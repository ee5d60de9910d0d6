"""The command line of every script."""

import argparse
import difflib
import math
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NoReturn

from common import Row, Table
from continual_tables import checks
from continual_tables.data import sources
from continual_tables.messages import InputError
from continual_tables.tables import variations

SMOKE = {"dataset": ["generated"], "weights": "none", "tasks": 2, "epochs": 1}
SMOKE |= {"train_per_class": 1, "test_per_class": 1, "threads": 1}
_MOST_RUNS = 50_000  # of one launch; a search of all of Table 1 has 2,880 for each seed


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def dataset(text: str) -> str:
    if text.lower() in sources.NAMES:
        return text.lower()
    if not text or Path(text).expanduser().is_file():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder; unpack an archive and name its folder")
    return str(Path(text).expanduser())


def parse(table: Table, argv: Sequence[str] | None = None) -> argparse.Namespace:
    """The flags, with the preset's values wherever none was given."""
    parser = Parser(description=table.doc, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False)
    add = parser.add_argument
    add("--preset", choices=("paper", "quick", "smoke"), default="paper", help="the protocol, minutes, or seconds")
    add("--rows", nargs="+", metavar="NAME", help="names or globs; case and spaces do not matter")
    add("--seeds", nargs="+", type=int, metavar="N", help="default: 0 to 4; 0 for a trial or search")
    add("--dataset", nargs="+", type=dataset, metavar="NAME", help=f"{', '.join(sources.NAMES)}, or class folders")
    add("--data-dir", type=lambda text: Path(text).expanduser(), default="data", metavar="DIR", help="default: data")
    add("--out", type=lambda text: Path(text).expanduser(), default="runs", metavar="DIR", help="default: runs")
    add("--tasks", type=int, metavar="N", help="only the first N tasks")
    add("--epochs", type=int, metavar="N", help="epochs a task")
    add("--lr", type=float, metavar="X", help="the learning rate")
    add("--lr-decay", type=float, metavar="X", help="multiplies the rate after each task")
    add("--batch-size", type=int, metavar="N", help="images a step, over all processes")
    add("--train-per-class", type=int, metavar="N", help="at most N training images a class")
    add("--test-per-class", type=int, metavar="N", help="at most N test images a class")
    add("--classes-per-task", type=int, metavar="N", help="for streams that split the classes")
    add("--image-size", type=int, metavar="N", help="the side of the network's input")
    add("--set", nargs="+", action="extend", metavar="NAME=V[,V]", help="any setting or keyword; a row for each value")
    add("--threads", type=int, metavar="N", help="for each process; default: its share of the cores")
    add("--runs-at-once", type=int, metavar="N", help="for each process; default: up to 8 on a GPU, and 1 on a CPU")
    add("--no-graphs", action="store_true", help="do not replay steps from CUDA graphs")
    add("--report-only", action="store_true", help="print what is stored, with no training and no data")
    add("--rerun", action="store_true", help="train stored runs again")
    add("--list", action="store_true", help="list every run in --out, whichever script made it")
    add("--adopt", nargs="*", metavar="KEY", help="after a harmless edit, take up the runs of the earlier code")
    add("--search", action="store_true", help="try --set's values, or the paper's grid, on held-out images")
    add("--save-models", action="store_true", help="keep each trained network, in OUT/models")
    add("--log-with", nargs="+", default=[], metavar="TRACKER", help="such as tensorboard, which writes to OUT/logs")
    add("--data-parallel", action="store_true", help="share each run between the processes")
    if any(row.weights for row in table.rows):
        add("--weights", help="a torchvision name, a Hugging Face repository, a file, or none")
        add("--save-trees", action="store_true", help="keep each tree that is trained, in OUT/trees")
    parser.set_defaults(weights=None, save_trees=False, table_name=table.name)
    flags = parser.parse_args(argv)

    if flags.report_only and flags.rerun:
        parser.error("--report-only trains nothing, so leave out either it or --rerun")
    if flags.adopt is not None and (flags.rerun or flags.search):
        parser.error("--adopt goes with neither --rerun nor --search, so leave one out")
    if flags.classes_per_task and not any(row.benchmark.classes_per_task for row in table.rows):
        parser.error("no row here splits classes into tasks, so leave out --classes-per-task")
    # PyTorch has 32 streams. A run that processes share has no company.
    limits = {"threads": 1024, "runs_at_once": 1 if flags.data_parallel else 32}
    for name, value in vars(flags).items():
        if type(value) in (int, float):
            whole = type(value) is int
            checks.check_number(f"--{name.replace('_', '-')}", value, whole, 1 if whole else 1e-30, limits.get(name))
    for seed in flags.seeds or []:
        checks.check_number("a seed", seed, True, 0, 1e38)
    flags.words, flags.axes = list(sys.argv[1:] if argv is None else argv), variations.parse(flags.set or [])
    for name in flags.axes:
        if flags.search and name in ("holdout", "benchmark.holdout"):
            parser.error("--search always tests on held-out images, so leave holdout out of --set")
        if type(getattr(flags, name, None)) in (int, float):
            parser.error(f"both --set and --{name.replace('_', '-')} give {name}, so leave one out")
    flags.given = {name for name, value in vars(flags).items() if value is not None}
    for name, value in {"paper": {}, "quick": table.quick, "smoke": SMOKE}[flags.preset].items():
        if name not in flags.given:
            setattr(flags, name, value)
    default_seeds = range(5 if flags.preset == "paper" and not flags.search else 1)
    flags.seeds = list(dict.fromkeys(flags.seeds or default_seeds))
    runs = len(select(table.rows, flags.rows)) * len(flags.seeds) * math.prod(map(len, flags.axes.values()))
    if runs > _MOST_RUNS:
        parser.error(f"that makes {runs:,} runs, and a launch has at most {_MOST_RUNS:,}; ask for fewer")
    return flags


def squash(name: str) -> str:
    return "".join(name.casefold().split()).replace("×", "x")


def select(rows: Sequence[Row], patterns: Sequence[str] | None) -> list[Row]:
    """The rows named, in the table's order."""
    by_name: dict[str, Row] = {}
    for row in rows:
        if by_name.setdefault(squash(row.name), row) is not row:
            raise InputError(f"Two rows are named {row.name!r}, case and spaces aside. Rename one.")
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        wanted = squash(pattern)
        matches = [wanted] if wanted in by_name else [name for name in by_name if fnmatchcase(name, wanted)]
        if not matches:
            nearest = by_name[difflib.get_close_matches(wanted, by_name, n=1, cutoff=0)[0]].name
            raise InputError(f'There is no row "{pattern}". Did you mean "{nearest}"? --report-only lists them all.')
        chosen.update(matches)
    return [row for name, row in by_name.items() if name in chosen]


def without(words: Sequence[str], names: Sequence[str]) -> list[str]:
    """A command line less these flags and their values."""
    kept, dropping = [], False
    for word in words:
        dropping = word.partition("=")[0] in names if word.startswith("--") else dropping
        if not dropping:
            kept.append(word)
    return kept
