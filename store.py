"""The output folder: run records, checkpoints, and the claims that keep processes off each other's runs."""

import hashlib
import io
import json
import os
import pickle
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from errors import InputError

if sys.platform != "win32":
    import fcntl

FORMAT = 2
OWN_FILE_BYTES = 1 << 18  # a tensor of this size gets a file to itself
RECORD_FIELDS = {"seed": int, "status": str, "finished": str, "precision": str, "params": int, "processes": int}
RECORD_FIELDS |= {"data_notes": list}

Record = dict[str, Any]


def run_id(key: str, seed: int | str, precision: str, digest: str) -> str:
    """What a run's record, checkpoint and lock are called. With "*" for a part, it is a glob."""
    return f"{key}-seed{seed}-{precision}-{digest}"


def key_in(path: Path) -> str:
    return path.name.partition("-")[0]


def _digest_in(name: str) -> str:
    """The part of a run's name that stands for its data and weights."""
    return name.rpartition("-")[2].partition("~")[0]


def _writable(out: Path) -> bool:
    try:
        make_folders(out)
    except InputError:
        return False
    return True


def make_folders(out: Path) -> None:
    try:
        for folder in (out, out / "records", out / "work"):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder} ({error.strerror}). Choose another folder with --out.") from error


def _check_locks(out: Path) -> None:
    """filelock would raise, or fall back to a marker file that a killed process leaves behind for good."""
    if sys.platform != "win32":
        try:
            with tempfile.TemporaryFile(dir=out / "work") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            raise InputError(
                f"{out} does not support flock ({error.strerror}), which keeps launches off each other's runs. "
                "Mount it with that option, or choose another folder with --out."
            ) from None


def write(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace a file in one step, so that a reader or a crash finds the old one or the new one."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def check_format(version: object, path: Path, newest: int = FORMAT) -> None:
    if isinstance(version, int) and version > newest:
        raise InputError(f"{path} has format {version}, and this version reads {newest}. Update the code.")
    if version not in range(1, newest + 1):
        raise ValueError("it has no format version")


def set_aside(path: Path, cause: Exception) -> None:
    aside = path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:6]}")
    try:
        path.rename(aside)
    except OSError:  # another process was first, or the folder is read-only
        return
    reason = str(cause).partition("\n")[0][:80]
    print(f"Warning: {path} is damaged ({reason}). It is now {aside.name}, and its run starts again.", file=sys.stderr)


def read_record(path: Path) -> Record | None:
    """The record, or None if there is none or it is damaged."""
    try:
        record = json.loads(path.read_bytes())
        check_format(record["format"], path)
        outcome = {"test_images": int} if record["status"] == "done" else {"cause": str}
        if not all(isinstance(record[name], kind) for name, kind in (RECORD_FIELDS | outcome).items()):
            raise ValueError("a field has the wrong type")
        if record["status"] == "done":
            accuracy, tasks = record["accuracy"], record["tasks"]
            shaped = [len(row) for row in accuracy] in ([tasks], list(range(1, tasks + 1)))
            if not shaped or not all(0 <= value <= 100 for row in accuracy for value in row):
                raise ValueError("its accuracy matrix is not whole")
        return record
    except FileNotFoundError:
        return None
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        set_aside(path, error)
        return None


def write_record(path: Path, record: Record) -> None:
    fields = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in ({"format": FORMAT} | record).items()]
    write(path, ("{\n" + ",\n".join(fields) + "\n}\n").encode())


def claim(out: Path, run_id: str) -> FileLock:
    """A lock that the operating system drops when its process dies, so a dead process's run can be taken over."""
    return FileLock(out / "work" / f"{run_id}.lock", blocking=False)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map_leaves(function, value) for value in tree)
    return function(tree)


def save_checkpoint(folder: Path, state: dict[str, Any], about: Record | None = None) -> None:
    """Files are named by their content: what has not changed, such as a frozen node, is not written again.

    `about` says which run this is, in the fields of a record.
    """
    folder.mkdir(exist_ok=True)
    files = set()
    stand_ins: dict[object, Any] = {}  # a tensor that the state holds twice is copied and hashed once

    def keep(value: Any) -> str:
        buffer = io.BytesIO()
        torch.save(value, buffer)
        files.add(name := hashlib.sha256(buffer.getbuffer()).hexdigest() + ".pt")
        if not (folder / name).exists():
            write(folder / name, buffer.getvalue())
        return name

    def stand_in(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            if not isinstance(value, str | int | float | None):
                raise InputError(
                    f"A method's state holds a {type(value).__name__}. Keep tensors, numbers and text there."
                )
            return f"text:{value}" if isinstance(value, str) and value.startswith(("file:", "text:")) else value
        if (place := (value.data_ptr(), value.shape, value.stride(), value.dtype)) not in stand_ins:
            value = value.detach().to("cpu", copy=True)  # a view would drag its whole storage along
            stand_ins[place] = f"file:{keep(value)}" if value.nbytes >= OWN_FILE_BYTES else value
        return stand_ins[place]

    index = {"format": FORMAT, "state": keep(map_leaves(stand_in, state)), "about": about or {}}
    write(folder / "index.json", json.dumps(index).encode())
    for path in folder.iterdir():
        if path.name not in {*files, "index.json"}:
            path.unlink()


def load_checkpoint(folder: Path, device: torch.device) -> dict[str, Any] | None:
    """The last state saved, or None if there is none or it is damaged."""

    def fetch(name: str) -> Any:
        content = (folder / Path(name).name).read_bytes()
        if hashlib.sha256(content).hexdigest() + ".pt" != name:
            raise ValueError(f"{name[:8]}… has changed")
        return torch.load(io.BytesIO(content), device, weights_only=True)

    def real(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.startswith("file:"):
            return fetch(value[5:])
        return value.removeprefix("text:") if index["format"] > 1 else value

    if not (folder / "index.json").exists():
        return None
    try:
        index = json.loads((folder / "index.json").read_bytes())
        check_format(index["format"], folder)
        return map_leaves(real, fetch(index["state"]))
    except InputError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, pickle.UnpicklingError) as error:
        set_aside(folder, error)
        return None


def _read_about(folder: Path) -> Record | None:
    """What a checkpoint says of its run, which in format 1 is nothing. None if there is no checkpoint."""
    try:
        return dict(json.loads((folder / "index.json").read_bytes())["about"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):  # loading it tells of any damage
        return {}


def drop_checkpoint(folder: Path) -> None:
    (folder / "index.json").unlink(missing_ok=True)  # first, so that a half-removed checkpoint is no checkpoint
    shutil.rmtree(folder, ignore_errors=True)
