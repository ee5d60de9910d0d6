"""Older file formats, each turned into the newest before any other code sees it.

Records and checkpoints of format 1 come from commit 1ed90fa, and those of format 2 from 3fcb2d4.
"""

import copy
import hashlib
import json
import lzma
from functools import cache
from pathlib import Path
from typing import Any

from continual_tables.data import sources, weights

# ---- Records ----

_IN_FORMAT_1 = (
    *("lr", "batch_size", "epochs", "lr_decay", "momentum", "weight_decay", "optimizer", "datasets", "classes"),
    *("classes_per_task", "scenario", "shape", "mean", "std", "flip", "crop", "start_at", "tasks"),
    *("train_per_class", "test_per_class", "holdout", "weights"),
)
_SINCE_FORMAT_2 = {"clip": None, "crop_padding": 0, "first_task": None, "class_order": None}  # with their defaults


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """The record with every field of the newest format. Its "format" still says which one wrote it."""
    if record["format"] == 1:
        joint = len(record.get("accuracy", [])) == 1 < record.get("tasks", 0)
        identity: dict[str, Any] = {
            "model": "",
            "method": "Joint" if joint else "",
            "stream": "",
            "recipe": "",
            "code": {},
            "reads": {},
        }
        record = {"identity": identity, "remarks": [], "curves": {}} | record
        if "settings" in record:
            record["settings"] |= _SINCE_FORMAT_2
            if record["settings"]["weights"] == weights.PAPER_ON_HUB:
                record["settings"]["weights"] = weights.PAPER
    return {"graphs": False, "runs_at_once": 1} | record


# ---- The keys of format 1 ----


@cache
def _shipped_in_format_1() -> dict[str, dict[str, list[str]]]:
    """By the digest of a shipped row's code: the rows' names, and the texts that their keys were made from."""
    return json.loads(lzma.decompress(Path(__file__).with_name("format-1-keys.json.xz").read_bytes()))


def _canonical(value: Any) -> object:
    if isinstance(value, dict):
        return _canonical(sorted(value.items(), key=lambda item: repr(item[0])))
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, bool | str | None):
        return str(value)
    return int(value) if float(value).is_integer() else float(value)


def older_keys(recipe: str, settings: dict[str, Any]) -> list[str]:
    """What format 1 called the very same runs."""
    if recipe not in _shipped_in_format_1() or any(settings[name] != usual for name, usual in _SINCE_FORMAT_2.items()):
        return []
    if settings["crop"] and any(name in (*sources.ONE_FORM, "generated") for name in settings["datasets"]):
        return []  # That version left images in memory uncropped.
    then = {name: settings[name] for name in _IN_FORMAT_1}
    names = [then["weights"], weights.PAPER_ON_HUB] if then["weights"] == weights.PAPER else [then["weights"]]
    codes = _shipped_in_format_1()[recipe]["texts"]
    texts = [f"[{_canonical(then | {'weights': name})!r}, {code[1:]}" for name in names for code in codes]
    return [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts]


def is_of_another_row(record: dict[str, Any], recipe: str, names: list[str]) -> bool:
    """Format 1 could give a user's row the key of one of ours. Only the row's name in the record tells of that."""
    shipped = _shipped_in_format_1().get(recipe, {}).get("rows", [])
    return record["format"] == 1 and "row" in record and record["row"] not in (*shipped, *names)


# ---- Checkpoints ----


def place_of(saved: dict[str, Any]) -> tuple[int, int] | None:
    return (len(saved["log"]["accuracy"]), saved["epoch"]) if saved["format"] < 3 else None


def upgrade_checkpoint(saved: dict[str, Any], objects: Any) -> None:
    """In place. `objects` are those of the run that is to go on."""
    if saved["format"] < 3:
        state = _from_format_1(saved, objects) if saved["format"] == 1 else _from_format_2(saved["objects"]["nodes"])
        within = saved.pop("within") or {"scaler": {}}
        saved |= {"epochs_done": saved["epoch"], "scaler": within["scaler"]} | state


def _from_format_1(saved: dict[str, Any], objects: Any) -> dict[str, Any]:
    """It holds states by name, so they are loaded into the new objects, which are then captured."""
    method, run, log = objects.root, objects.root.run, saved.pop("log")
    state = {"accuracy": log.pop("accuracy"), "batch_norm": log.pop("batch_norm", []), "curves": {}, "step": 0}
    run.net.load_state_dict(saved.pop("net"))
    run.hardware.place(run.net)
    method.state, run.log, done = saved.pop("method"), log, len(state["accuracy"])
    if hasattr(method, "teacher") and method.state.keys() == run.net.state_dict().keys():  # LwF's
        method.teacher = copy.deepcopy(run.net).eval().requires_grad_(False)
        method.teacher.load_state_dict(method.state)
        method.state = {}
    if saved["within"]:
        run.parameters = [p for p in run.net.parameters() if p.requires_grad]
        run.optimizer = run.task_optimizer = method.make_optimizer(list(run.parameters), run.training.lr)
        run.optimizer.load_state_dict(saved["within"]["optimizer"])
    return state | {"t": method.stages()[done], "objects": objects.capture()}


def _from_format_2(nodes: list[dict[str, Any]]) -> dict[str, Any]:
    """It holds the loop's state among the objects, under private names, and a CPU's patches of `forward`."""

    def parts(node: dict[str, Any]) -> dict[Any, Any]:
        return {label: part for label, part in node.get("parts", []) if not isinstance(label, list)}

    def plain(part: Any) -> Any:
        if not isinstance(part, list):
            return part
        values = {label: plain(inner) for label, inner in parts(nodes[part[0]]).items()}
        return values if nodes[part[0]]["kind"] == "builtins:dict" else list(values.values())

    def drop(node: dict[str, Any], *labels: str) -> None:
        node["parts"] = [[label, part] for label, part in node.get("parts", []) if label not in labels]

    run_node = nodes[parts(nodes[0])["run"][0]]
    run = parts(run_node)
    state = {"batch_norm": [], "curves": plain(run["_curves"])} | plain(run["_results"])
    renamed = {"_schedule": "schedule", "_tasks_optimizer": "task_optimizer", "_examples": "examples"}
    run_node["parts"] = [[renamed.get(label, label), part] for label, part in run.items()]
    drop(run_node, "_loss", "_after_update", "_results", "_curves")
    drop(nodes[run["log"][0]], "accuracy", "batch_norm")
    drop(nodes[0], "_ahead", "_looked_up")
    nodes[run["feed"][0]]["parts"] = []
    for node in nodes:
        if str(node.get("kind")).endswith((":Conv2d", ":InstanceNorm2d")):
            drop(node, "forward")
        if node.get("kind") == "Batch 1":
            node["parts"].append([4, None])  # its origin
    return state | {name: run[name] for name in ("t", "epoch", "step")}
