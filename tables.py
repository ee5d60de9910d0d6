"""What a script declares: its rows, the numbers that the paper gives for them, and the paper's claims."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from common import SPLIT_CIFAR100, Benchmark, Method, Training

Value = tuple[float, float | None]  # in percent: the mean, and its spread if there is one
Summary = dict[str, Any]  # what OUT/<name>.json holds


class Published(NamedTuple):
    params: float | None  # millions
    average_accuracy: Value
    forgetting: Value | None = None
    learning_accuracy: Value | None = None
    joint_accuracy: Value | None = None


@dataclass(frozen=True)
class Row:
    name: str
    model: Callable[..., nn.Module]
    training: Training
    published: Published | None = None
    benchmark: Benchmark = SPLIT_CIFAR100
    method: Callable[..., Method] = Method
    weights: str | None = None  # if set, the model is given them as `pretrained`, and --weights replaces them
    note: str = ""


class Claim(NamedTuple):
    """`metric` is lower in the row `lower` than in the row `higher`; or, given `within`, they are that close."""

    text: str
    metric: str
    lower: str
    higher: str
    within: float | None = None


@dataclass(frozen=True)
class Table:
    """`script` and `doc` are the script's `__file__` and `__doc__`, so a copy of it writes files of its own name."""

    script: str
    doc: str | None
    rows: Sequence[Row]
    claims: Sequence[Claim] = ()
    quick: dict[str, Any] = field(default_factory=dict)  # the flags that --preset quick stands for
    figures: Sequence[Callable[[Summary], dict[str, Any]]] = ()
    columns: Sequence[str] = ()  # any of "features", "joint_accuracy" and "bn_drift"
    grid: Mapping[str, Sequence[float]] | None = None  # for --search, in place of the grids of Architecture Matters
    search_tasks: int | None = None

    @property
    def name(self) -> str:
        return Path(self.script).stem.removeprefix("exp_")

    @property
    def title(self) -> str:
        return (self.doc or self.name).strip().partition("\n")[0]
