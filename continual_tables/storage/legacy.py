"""Older file formats, each turned into the newest before any other code sees it.

Records and checkpoints of format 1 come from commit 1ed90fa, and those of format 2 from 3fcb2d4.
"""

import copy
import hashlib
import json
import lzma
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from continual_tables.data import sources, weights
from continual_tables.storage.syntax import unbind
from continual_tables.storage.vouching import UsersWalk

# ---- Records ----

_IN_FORMAT_1 = (
    *("lr", "batch_size", "epochs", "lr_decay", "momentum", "weight_decay", "optimizer", "datasets", "classes"),
    *("classes_per_task", "scenario", "shape", "mean", "std", "flip", "crop", "start_at", "tasks"),
    *("train_per_class", "test_per_class", "holdout", "weights"),
)
# Later settings, at the values that the older formats ran with.
_ADDED_SINCE = {"clip": None, "crop_padding": 0, "first_task": None, "class_order": None, "interpolation": "bilinear"}


def upgrade_record(record: dict[str, Any]) -> dict[str, Any]:
    """The record with every field of the newest format. Its "format" still says which one wrote it."""
    if record["format"] == 1:
        joint = len(record.get("accuracy", [])) == 1 < record.get("tasks", 0)
        named = {"model": "", "method": "Joint" if joint else "", "stream": ""}
        record = {"identity": named | {"recipe": "", "code": {}, "reads": {}}, "remarks": [], "curves": {}} | record
    if record["format"] < 3 and "settings" in record:
        record["settings"] = _ADDED_SINCE | record["settings"]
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
    if recipe not in _shipped_in_format_1() or any(settings[name] != usual for name, usual in _ADDED_SINCE.items()):
        return []
    if settings["crop"] and any(name in (*sources.ONE_FORM, "generated") for name in settings["datasets"]):
        return []  # That version left images in memory uncropped.
    then = {name: settings[name] for name in _IN_FORMAT_1}
    names = [then["weights"], weights.PAPER_ON_HUB] if then["weights"] == weights.PAPER else [then["weights"]]
    codes = _shipped_in_format_1()[recipe]["texts"]
    texts = [f"[{_canonical(then | {'weights': name})!r}, {code[1:]}" for name in names for code in codes]
    return [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts]


# ---- Runs that the older formats may have got wrong ----

_LOOKS_AT_FOLDERS = {"exists", "isfile", "isdir", "is_file", "stat", "glob", "rglob", "listdir", "scandir"}
_LOOKS_AT_FOLDERS |= {"iterdir", "walk"}


def doubt(record: dict[str, Any], key: str, identity: Any) -> str:
    """What speaks against showing an older record for the row that has its key."""
    if record["format"] >= 3:
        return ""
    shipped = _shipped_in_format_1().get(identity.about["recipe"], {}).get("rows", [])
    if key in identity.older and "row" in record and record["row"] not in (*shipped, *identity.names):
        return f'the key that format 1 gave this row, but the name "{record["row"]}"'
    settings, code, classes = record.get("settings", {}), identity.about["code"], record.get("classes", [])
    model, _, keywords = unbind(identity.roots[0])
    with_bn = keywords.get("batch_norm") or "batch_norm" in UsersWalk([model]).words
    if "GrowTree" in code and (with_bn or settings.get("scenario") == "class"):
        return "a tree's stale BN statistics, or its former lda_weight"
    if settings.get("crop") and "Buffer" in code:
        return "a memory that was never cropped at random"
    places = {(name, place) for task in classes for place, name in enumerate(task)}
    names, domain = {name for name, _ in places}, settings.get("scenario") == "domain"
    if domain and len(places) > len(names):
        return "classes that were matched by position, not by name"
    from_folder = any(name.endswith("/") for name in settings.get("datasets", ()))
    by_number = from_folder and sources.in_order(names) != sorted(names)
    if by_number and (domain or settings["class_order"] is not None or identity.about["stream"] != "split_classes"):
        return "numbers as labels that were ordered as text"
    return _doubt_of_own_code(identity) if identity.own_parts else ""


def _doubt_of_own_code(identity: Any) -> str:
    """By the names that the code mentions, since the record does not say what it did."""
    everything, method = UsersWalk(identity.roots), UsersWalk(identity.roots[1:2])
    kinds = [thing if isinstance(thing, type) else type(thing) for thing, _ in method.seen.values()]
    names_layers = any(isinstance(getattr(nn, word, None), type) for word in method.words)
    holds_layers = any(issubclass(kind, nn.Module | nn.Parameter) for kind in kinds)
    if names_layers or holds_layers or "requires_grad" in method.words:
        return "a version that did not train the layers which a method holds"
    if "Buffer" in identity.about["code"] and any(name.endswith(".batches") for name in method.parts):
        return "a version whose Buffer could store another batch's images"
    if _LOOKS_AT_FOLDERS & (everything.words | everything.parts.keys()):
        return "a version that did not watch which files there are"
    return ""


# ---- Saved networks and trees ----


def upgrade_network(about: dict[str, Any]) -> None:
    about["benchmark"].setdefault("interpolation", _ADDED_SINCE["interpolation"])


def upgrade_tree(options: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no class names."""
    return {"names": []} | options


def as_when_saved(tasks: list[Any], sets: list[Any], saved: list[list[str]]) -> list[Any] | None:
    """The tasks with their outputs in the order of a saved network's, or None if it was trained on other classes.

    Older versions named the classes of CIFAR and Fashion-MNIST by number, and ordered a folder's numbers as text.
    """
    found = []
    for task, names in zip(tasks, saved, strict=False):
        classes: list[str] = next((data.classes for data in sets if data.train.images is task.train.images), [])
        by_number = {str(label): name for label, name in enumerate(classes)}
        names = [name if name in classes else by_number.get(name, name) for name in names]
        if not {task.names[label - task.offset] for label in task.train.labels.unique().tolist()} <= set(names):
            return None
        outputs = torch.tensor([names.index(name) if name in names else -1 for name in task.names]) + task.offset
        train, test = (replace(split, labels=outputs[split.labels - task.offset]) for split in (task.train, task.test))
        found.append(replace(task, train=train, test=test, names=tuple(names)))
    return found if len(tasks) == len(saved) else None


# ---- Checkpoints ----


def upgrade_place(saved: dict[str, Any]) -> dict[str, Any]:
    """Say where the run stands as the newest format does. The rest has to wait for the run's objects."""
    if saved["format"] < 3:
        saved |= {"accuracy": saved["log"]["accuracy"], "epochs_done": saved["epoch"]}
    return saved


def upgrade_checkpoint(saved: dict[str, Any], objects: Any) -> None:
    """In place. `objects` are those of the run that is to go on."""
    if saved["format"] < 3:
        saved |= _from_format_1(saved, objects) if saved["format"] == 1 else _from_format_2(saved["objects"]["nodes"])
        saved["scaler"] = saved["within"]["scaler"] if saved["within"] else {}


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
