"""A trained network's file: its state as safetensors, and in the metadata what builds it again."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

import store
from errors import InputError
from identity import _unbind

_FORMAT = 1


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def _save(path: Path, row: Any, run: Any, heads: list[int]) -> None:
    """`heads` are those of the whole stream. Flags may have changed the row, so its plain values are kept too."""
    values = {"training": vars(row.training), "benchmark": vars(row.benchmark)}
    values |= {"model": _unbind(row.model)[2], "method": _unbind(row.method)[2]}
    about: dict[str, Any] = {
        part: {name: value for name, value in given.items() if _is_plain(value)} for part, given in values.items()
    }
    about |= {"row": row.name, "seed": run.seed, "heads": heads, "precision": run.hardware.precision}
    about |= {"accuracy": run._results["accuracy"], "weights": row.weights}
    metadata = {"network_format": str(_FORMAT), "run": json.dumps(about)}
    metadata["classes"] = json.dumps([task.names for task in run.tasks])
    state = run.net.state_dict()
    state |= {f"buffer:{name}": value for name, value in run.net.named_buffers() if name not in state}  # non-persistent
    state = {name: value.detach().cpu().contiguous().clone() for name, value in state.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    store.write(path, safetensors.torch.save(state, metadata))


def _read(path: Path, row: Any) -> tuple[Any, dict[str, Any], dict[str, Tensor]]:
    """The row as it was trained, the rest of the metadata, and the state."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        store.check_format(int(metadata["network_format"]), path, _FORMAT)
        about = json.loads(metadata["run"]) | {"classes": json.loads(metadata["classes"])}
        changes = {part: replace(getattr(row, part), **_tuples(about[part])) for part in ("training", "benchmark")}
        changes |= {part: partial(getattr(row, part), **_tuples(about[part])) for part in ("model", "method")}
        return replace(row, weights=about["weights"], **changes), about, safetensors.torch.load_file(path)
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"There is no saved network at {path}. Check the path.") from None
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged or is not from --save-models. Delete it, and save it again.") from error


def _fill(net: Any, state: dict[str, Tensor], path: Path) -> None:
    try:
        net.load_state_dict({name: value for name, value in state.items() if not name.startswith("buffer:")})
        for name, buffer in net.named_buffers():
            buffer.data = state.get(f"buffer:{name}", buffer).to(buffer.device)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()[:100]
        raise InputError(f"{path} does not fit this row's network ({cause}). Give the row that trained it.") from None
