"""Mistakes in a script, each found before any training and told in one line."""

import difflib
import inspect
import numbers
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from continual_tables.messages import InputError, choose
from continual_tables.storage.identity import is_own
from continual_tables.storage.syntax import is_shared, unbind

_COUNTS = ("batch_size", "classes", "classes_per_task", "first_task", "tasks", "train_per_class", "test_per_class")
_AMOUNTS = ("lr", "lr_decay", "momentum", "weight_decay", "clip")
_LARGEST_SIDE = 4096
_GENERATED_IMAGES = 1_000_000  # 3 GB


def _nearest(name: str, names: Collection[str]) -> str:
    return difflib.get_close_matches(name, list(names), n=1, cutoff=0)[0]


@contextmanager
def naming(row: Any) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f'Row "{row.name}": {error}') from None


def check_number(name: str, value: Any, whole: bool, least: float, most: float | None = None) -> None:
    kind: Any = numbers.Integral if whole else numbers.Real
    most = most or (2**62 if whole else 1e38)
    if not (isinstance(value, kind) and least <= value <= most):
        raise InputError(f"{name} is {value!r}. Make it {'a whole' if whole else 'a'} number from {least} to {most:g}.")


def _check_call(what: str, thing: Callable[..., Any], *arguments: object, **given: object) -> None:
    """Whether the loop can call it with so many arguments. Of our own code, the numbers are checked too."""
    function, bound, keywords = unbind(thing)
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    name, known = getattr(function, "__name__", what), list(signature.parameters)[len(arguments) + len(bound) :]
    try:
        signature.bind_partial(*bound, *arguments, **keywords | given)  # This names a misspelt keyword first.
        signature.bind(*bound, *arguments, **keywords | given)
    except TypeError as error:
        takes = f"Its keywords are {', '.join(known)}; give them with functools.partial." if known else ""
        remedy = takes or f"It is called with {', '.join(map(str, arguments))}."
        raise InputError(f"its {what} {name} cannot be called ({error}). {remedy}") from None
    for key, value in keywords.items():
        hint = signature.parameters[key].annotation if is_shared(function) and key in signature.parameters else None
        if hint in (int, float) or (hint == int | None and value is not None):
            check_number(f"{name}'s {key}", value, hint is not float, least=int(hint is not float))


def _check_form(row: Any) -> None:
    """The fields of a row in their places. It needs no flags."""
    order = "A row is Row(name, model, training, published, benchmark, method); give the later ones by keyword."
    with naming(row):
        if isinstance(row.model, nn.Module) or not callable(row.model):
            raise InputError(
                f"its model is a {type(row.model).__name__} that is already built. Give a function of (shape, heads) "
                "that builds one, as in lambda shape, heads: classifier(nn.Sequential(...), shape, heads)."
            )
        for name in ("training", "benchmark", "published"):
            kind = type(getattr(row, name))
            if name.title() not in (base.__name__ for base in kind.__mro__) and (name, kind) != ("published", NoneType):
                raise InputError(f"its {name} is a {kind.__name__}, not a {name.title()}. {order}")
        if not callable(row.method):
            raise InputError("its method cannot be called. Give the class itself, or a functools.partial of it.")
        if isinstance(row.benchmark.datasets, str):
            raise InputError(f'its datasets are one text. Write ("{row.benchmark.datasets}",), with the comma.')


def check_row(row: Any) -> None:
    """The row as it will be trained."""
    _check_form(row)
    with naming(row):
        settings = vars(row.training) | vars(row.benchmark)
        for name in (*_COUNTS, *_AMOUNTS, "epochs", "crop_padding"):
            if settings[name] is not None:
                check_number(name, settings[name], name not in _AMOUNTS, least=int(name in _COUNTS))
        check_number("lr_decay", row.training.lr_decay, whole=False, least=0, most=10)
        choose("optimizer", row.training.optimizer, dict.fromkeys(["sgd", "adam", "adamw"]))
        choose("scenario", row.benchmark.scenario, dict.fromkeys(["task", "domain", "class"]))
        choose("interpolation", row.benchmark.interpolation, dict.fromkeys(["bilinear", "bicubic"]))
        shape = tuple(row.benchmark.shape)
        if len(shape) != 3 or shape[0] not in (1, 3) or not 0 < min(shape) <= max(shape) <= _LARGEST_SIDE:
            raise InputError(f"its shape is {shape}. Give 1 or 3 channels, and two sides of up to {_LARGEST_SIDE}.")
        if not {len(row.benchmark.mean), len(row.benchmark.std)} <= {1, shape[0]} or min(row.benchmark.std) <= 0:
            raise InputError("its mean and std do not fit. Give one number or one a channel, and a std above 0.")
        drawn = row.benchmark.classes * max(settings["train_per_class"] or 1, settings["test_per_class"] or 1)
        if "generated" in row.benchmark.datasets and drawn > _GENERATED_IMAGES:
            raise InputError(f"{drawn:,} generated images are too many. Lower --train-per-class or --test-per-class.")
        _check_call("model", row.model, "shape", "heads", **({"pretrained": None} if row.weights else {}))
        _check_call("method", row.method, "run")
        _check_call("stream", row.benchmark.stream, "data", "benchmark", "rng")


def check_network(net: object) -> None:
    remedy = "Return classifier(body, shape, heads), or a module whose forward takes (x, head)."
    if not isinstance(net, nn.Module):
        raise InputError(f"its model gives a {type(net).__name__}. {remedy}")
    try:
        inspect.signature(net.forward).bind("x", "head")
    except TypeError:
        raise InputError(f"its model gives a {type(net).__name__}, which takes no head. {remedy}") from None


def check_pairing(method: Any, options: dict[str, Any], net: type, scenario: str) -> None:
    """Refuse a method and a network of ours that do not go together. A user's own are let through."""
    nets = {base.__name__ for base in net.__mro__ if is_shared(base)}
    methods = {base.__name__ for base in getattr(method, "__mro__", ()) if is_shared(base)}
    name, its_net, attach = getattr(method, "__name__", ""), net.__name__, options.get("attach", "entropy")
    if "Grow" in methods and not hasattr(net, "grow"):
        raise InputError(f"{name} needs a network that grows, such as PNN or Tree. Change the model or the method.")
    if "GrowTree" in methods and is_shared(method.begin):
        choose("way to attach by", attach, dict.fromkeys(["entropy", "sequence", "parallel"]))
    if not (is_shared(net) and is_shared(method)):
        return
    needed = "Tree" if "GrowTree" in methods else "Discriminant"
    if "Growing" in nets and "Grow" not in methods:
        raise InputError(f"{its_net} gains a part for each task. Give it the method Grow, or for a tree GrowTree.")
    if "FitDiscriminant" in methods and needed not in nets:
        raise InputError(f"{name} needs a {needed}, not a {its_net}. Change the model or the method.")
    if "FitDiscriminant" in methods and scenario == "domain":
        raise InputError(f'{name} gives each task classes of its own. Use the scenario "task" or "class".')
    if name == "FitDiscriminant" and "Tree" in nets and scenario == "class":
        raise InputError("With no task label, a Tree needs the method GrowTree or GrowAnnealed.")
    if name == "Grow" and its_net == "Discriminant":
        raise InputError("Grow would leave the discriminant unfitted. Give it the method FitDiscriminant.")
    if name == "Grow" and scenario != "task":
        raise InputError(f'{its_net} under Grow needs a task label to pick its part. Use the scenario "task".')


def check_task(task: Any, number: int, side: int) -> None:
    """A task as its stream gives it."""

    def generators() -> object:
        return torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()  # type: ignore[index]

    if not len(task.test) or not torch.isin(task.test.labels, task.train.labels.unique()).all():
        raise InputError(f"Task {number} needs test images, all of classes that it trains on. Add them.")
    if task.transform:
        images = task.train.images
        sample = images[:8] if isinstance(images, Tensor) else torch.arange(3 * side**2).view(1, 3, side, side).byte()
        before, first, second = generators(), task.transform(sample.clone()), task.transform(sample.clone())
        if generators() != before or not torch.equal(first, second):
            raise InputError(
                f"The transform of task {number} is random, but it is applied only once, and to the test images too. "
                "To augment each training batch, use the benchmark's flip, crop_padding or augment."
            )


def check_heads(scenario: str, heads: Sequence[int]) -> None:
    if scenario != "class" and min(heads) == 1:
        raise InputError('a head of one class is always right. Give a task more classes, or use the scenario "class".')


def check_table(table: Any, metrics: Collection[str], reserved: Collection[str]) -> list[str]:
    """Refuses what cannot run, and returns warnings. `reserved` are names that a measure or column cannot have."""
    if not table.rows:
        raise InputError(f"{table.script} has no rows. Give its Table at least one Row.")
    for row in table.rows:
        if not hasattr(row, "benchmark"):
            raise InputError(f"{table.script} has a {type(row).__name__} among its rows. Give each as a Row.")
        _check_form(row)
    own = [item.name for item in [*table.measures, *table.columns] if not isinstance(item, str)]
    for name in own:
        if name in reserved or own.count(name) > 1:
            raise InputError(f"The name {name!r} of a measure or column is taken. Choose another.")
    for measure in table.measures:
        if measure.every is not None:
            check_number(f"`every` of the measure {measure.name!r}", measure.every, whole=True, least=1)
    for column in table.columns:
        if isinstance(column, str) and column not in (*metrics, "features"):
            raise InputError(f"There is no column {column!r}. Use a Column, or one of features, {', '.join(metrics)}.")
    known = [*metrics, *(name for name in own if name not in (m.name for m in table.measures if not m.reduce))]
    names, warnings = [row.name for row in table.rows], []
    for claim in table.claims:
        if claim.metric not in known:
            raise InputError(f'The claim "{claim.text}" has no metric {claim.metric!r}. Use one of {", ".join(known)}.')
        if lacking := [name for name in (claim.lower, claim.higher) if name not in names]:
            warnings.append(
                f'the claim "{claim.text}" is left out, since the table has no row "{lacking[0]}". '
                f'Name a row such as "{_nearest(lacking[0], names)}", or delete the claim.'
            )
    return warnings


def never_called(row: Any, words: Collection[str], base: type) -> list[str]:
    """Warnings for the functions of a user's method that are no hooks, and that none of the row's code mentions."""
    kinds = [kind for kind in getattr(unbind(row.method)[0], "__mro__", ()) if is_own(kind)]
    hooks = [name for name, hook in vars(base).items() if callable(hook) and not name.startswith("_")]
    inherited = {name for kind in kinds if is_shared(kind) for name in vars(kind)}
    return [
        f'row "{row.name}": {kind.__name__}.{name} is never called. If it is meant as a hook, name it '
        f"{next((hook for hook in hooks if hook in name.split('_')), _nearest(name, hooks))}, or another of "
        f"{', '.join(hooks)}."
        for kind in kinds
        for name, member in vars(kind).items()
        if isinstance(member, FunctionType) and name not in (*inherited, *words) and not name.startswith("_")
    ]
