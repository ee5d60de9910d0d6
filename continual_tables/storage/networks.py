"""A trained network's file: its state as safetensors, and in the metadata what builds it again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from continual_tables.messages import InputError
from continual_tables.storage import legacy, store
from continual_tables.storage.syntax import unbind

_FORMAT = 1


def write(path: Path, state: dict[str, Tensor], metadata: dict[str, str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    copies = {name: value.detach().cpu().contiguous().clone() for name, value in state.items()}
    store.write(path, safetensors.torch.save(copies, metadata))


@contextmanager
def opened(path: Path, kind: str, newest: int) -> Iterator[tuple[dict[str, Tensor], dict[str, str]]]:
    """The state and the metadata of a saved "network" or "tree". Whatever damage the block meets becomes one line."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        store.check_format(int(metadata[f"{kind}_format"]), path, newest)
        yield safetensors.torch.load_file(path), metadata
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"There is no saved {kind} at {path}. Check the path.") from None
    except (safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is damaged or is not a saved {kind}. Restore it, or save it again.") from error


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def save(path: Path, row: Any, run: Any, heads: list[int]) -> None:
    """`heads` are those of the whole stream. Flags may have changed the row, so its plain values are kept too."""
    values = {"training": vars(row.training), "benchmark": vars(row.benchmark)}
    values |= {"model": unbind(row.model)[2], "method": unbind(row.method)[2]}
    about: dict[str, Any] = {part: {n: v for n, v in given.items() if _is_plain(v)} for part, given in values.items()}
    about |= {"row": row.name, "seed": run.seed, "heads": heads, "precision": run.hardware.precision}
    about |= {"accuracy": run.accuracy, "weights": row.weights}
    state = run.net.state_dict()
    state |= {f"buffer:{name}": value for name, value in run.net.named_buffers() if name not in state}  # non-persistent
    classes = json.dumps([task.names for task in run.tasks])
    write(path, state, {"network_format": str(_FORMAT), "run": json.dumps(about), "classes": classes})


def read(path: Path, row: Any) -> tuple[Any, dict[str, Any], dict[str, Tensor]]:
    """The row as it was trained, the rest of the metadata, and the state."""
    with opened(path, "network", _FORMAT) as (state, metadata):
        about = json.loads(metadata["run"]) | {"classes": json.loads(metadata["classes"])}
        legacy.upgrade_network(about)
        changes = {part: replace(getattr(row, part), **_tuples(about[part])) for part in ("training", "benchmark")}
        changes |= {part: partial(getattr(row, part), **_tuples(about[part])) for part in ("model", "method")}
        return replace(row, weights=about["weights"], **changes), about, state


def fill(net: Any, state: dict[str, Tensor], path: Path) -> Any:
    try:
        net.load_state_dict({name: value for name, value in state.items() if not name.startswith("buffer:")})
        for name, buffer in net.named_buffers():
            buffer.data = state.get(f"buffer:{name}", buffer).to(buffer.device)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()[:100]
        raise InputError(f"{path} does not fit this row's network ({cause}). Give the row that trained it.") from None
    return net.eval()
