"""A run's state between two epochs: taking it, putting it back, and its folder on disk."""

import hashlib
import io
import json
import pickle
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import recursively_apply

from continual_tables.messages import InputError
from continual_tables.storage import legacy, store
from continual_tables.storage.snapshots import Objects
from continual_tables.storage.syntax import is_shared

Checkpoint = dict[str, Any]
LOOP_STATE = ("t", "epoch", "step", "epochs_done", "accuracy", "batch_norm", "curves")  # attributes of `common.Run`
_OWN_FILE_BYTES = 1 << 18  # a tensor of this size gets a file to itself


def index_objects(method: Any) -> Objects:
    """Index the objects before training, so that a resumed run finds them at the same paths."""
    run = method.run
    constant = [run.benchmark, run.hardware, *(split.images for task in run.tasks for split in (task.train, task.test))]
    left_out = {id(run): [*LOOP_STATE, "scaler"], id(run.feed): ["layout", "shift", "scale"]}
    if is_shared(type(method).examples):  # Ours is called again after a resume. A user's may draw or change things.
        left_out[id(run)].append("examples")
        left_out[id(method)] = list(method.left_out_of_checkpoints)
    return Objects(method, constant, left_out, run.hardware.device)


def capture(objects: Objects) -> Checkpoint:
    """The loop's own state by name, and as "objects" all that the method and its network hold."""
    run = objects.root.run
    state = {name: getattr(run, name) for name in LOOP_STATE}
    return state | {"format": store.FORMAT, "scaler": run.scaler.state_dict(), "objects": objects.capture()}


def restore(objects: Objects, saved: Checkpoint) -> None:
    """The objects are taken out of `saved`, so that no second copy of the weights stays in memory."""
    method, run = objects.root, objects.root.run
    legacy.upgrade_checkpoint(saved, objects)
    objects.revive(saved.pop("objects"))
    for name in LOOP_STATE:
        setattr(run, name, saved[name])
    run.hardware.place(run.net, run.optimizer)
    run.feed.layout = run.hardware.layout(run.net)
    if run.epochs_done:
        run.scaler.load_state_dict(saved["scaler"])
        run.examples = run.examples or method.examples()


def _map_leaves(function: Callable[[Any], Any], state: Any) -> Any:
    return recursively_apply(function, state, test_type=lambda leaf: isinstance(leaf, torch.Tensor | str))


def save(folder: Path, state: Checkpoint, about: store.Record | None = None) -> None:
    """Files are named by their content: what has not changed, such as a frozen node, is not written again."""
    folder.mkdir(exist_ok=True)
    files = {"index.json"}

    def keep(value: Any) -> str:
        torch.save(value, buffer := io.BytesIO())
        name = hashlib.sha256(buffer.getbuffer()).hexdigest() + ".pt"
        files.add(name)
        if not (folder / name).exists():
            store.write(folder / name, buffer.getvalue())
        return name

    def stand_in(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.detach().to("cpu", copy=True)  # A view would drag its whole storage along.
            return f"file:{keep(value)}" if value.nbytes >= _OWN_FILE_BYTES else value
        return f"text:{value}" if isinstance(value, str) and value.startswith(("file:", "text:")) else value

    index = {"format": store.FORMAT, "state": keep(_map_leaves(stand_in, state)), "about": about or {}}
    store.write(folder / "index.json", json.dumps(index).encode())
    for path in folder.iterdir():
        if path.name not in files:
            path.unlink()


def load(folder: Path) -> Checkpoint | None:
    """The last state saved, on the host. None if there is none or it is damaged."""

    def fetch(name: str) -> Any:
        content = (folder / Path(name).name).read_bytes()
        if hashlib.sha256(content).hexdigest() + ".pt" != name:
            raise ValueError(f"{name[:8]}… has changed")
        return torch.load(io.BytesIO(content), "cpu", weights_only=True)

    def real(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return fetch(value.removeprefix("file:")) if value.startswith("file:") else value.removeprefix("text:")

    if not (folder / "index.json").exists():
        return None
    try:
        index = json.loads((folder / "index.json").read_bytes())
        store.check_format(index["format"], folder)
        return legacy.upgrade_place(_map_leaves(real, fetch(index["state"])) | {"format": index["format"]})
    except InputError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, pickle.UnpicklingError) as error:
        store.set_aside(folder, error)
        return None


def read_about(folder: Path) -> store.Record | None:
    """What a checkpoint says of its run, in the fields of a record. None if there is no checkpoint."""
    try:
        index = json.loads((folder / "index.json").read_bytes())
        return legacy.upgrade_record({"format": index["format"]} | index["about"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):  # It says nothing. Loading it tells of any damage.
        return legacy.upgrade_record({"format": 1})


def drop(folder: Path) -> None:
    (folder / "index.json").unlink(missing_ok=True)  # First, so that a half-removed checkpoint is no checkpoint.
    shutil.rmtree(folder, ignore_errors=True)
