"""The output folder and its run records."""

import json
import math
import os
import sys
import tempfile
import uuid
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from continual_tables.messages import InputError
from continual_tables.storage import legacy

if sys.platform != "win32":
    import fcntl

FORMAT = 3  # of records and checkpoints
_FIELDS = {"seed": int, "status": str, "finished": str, "precision": str, "params": int, "processes": int}
_FIELDS |= {"data_notes": list}

Record = dict[str, Any]


def run_id(key: str, seed: int | str, precision: str, digest: str) -> str:
    """What a run's record, checkpoint and lock are called. With "*" for a part, it is a glob."""
    return f"{key}-seed{seed}-{precision}-{digest}"


def key_in(path: Path) -> str:
    return path.name.partition("-")[0]


def digest_in(name: str) -> str:
    """The part of a run's name that stands for its data and weights."""
    return name.rpartition("-")[2].partition("~")[0]


def writable(out: Path) -> bool:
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


def check_locks(out: Path) -> None:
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


def is_whole(accuracy: Any, tasks: int) -> bool:
    """It has a row for each task with the tasks so far, or for joint training one row of all."""
    shaped = [len(row) for row in accuracy] in ([tasks], list(range(1, tasks + 1)))
    return shaped and all(0 <= value <= 100 for row in accuracy for value in row)


def read_record(path: Path) -> Record | None:
    """The record in the newest format, or None if there is none or it is damaged."""
    try:
        record = json.loads(path.read_bytes())
        check_format(record["format"], path)
        outcome = {"test_images": int} if record["status"] == "done" else {"cause": str}
        if not all(isinstance(record[name], kind) for name, kind in (_FIELDS | outcome).items()):
            raise ValueError("a field has the wrong type")
        if record["status"] == "done" and not is_whole(record["accuracy"], record["tasks"]):
            raise ValueError("its accuracy matrix is not whole")
        return legacy.upgrade_record(record)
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


def as_json(value: Any, depth: int = 20) -> Any:
    """Whatever a method has logged, as JSON's values."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if depth and isinstance(value, dict):
        return {str(key): as_json(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple | set | deque | range):
        return [as_json(item, depth - 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if type(value) in (type(None), bool, int, float, str) else str(value)
