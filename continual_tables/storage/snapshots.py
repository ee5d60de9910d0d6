"""All that a method and its network hold, as plain values for a checkpoint, and back.

A method is ordinary Python, so its state is a graph of objects. Those that were there before training are known by
their path and filled in place. Those made since are rebuilt, from PyTorch's layers and optimisers and from the run's
own classes and functions, and no constructor is called. Anything else is refused by name, never left out.
"""

import random
import sys
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import Path
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from continual_tables.storage.identity import Walk, fingerprint, is_own, only_takes_output
from continual_tables.storage.syntax import is_shared, nested

_Parts = list[tuple[Any, Any]]
_SCALARS = (type(None), bool, int, float, str)
_MAPPINGS, _FILLED = (dict, OrderedDict, defaultdict, Counter), (list, deque, set)
_FIXED = (tuple, frozenset, torch.Size)
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
# What a type is made from, and how.
_VALUES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: (bytes.hex, bytes.fromhex),
    range: (lambda r: (r.start, r.stop, r.step), lambda ends: range(*ends)),
    slice: (lambda s: (s.start, s.stop, s.step), lambda ends: slice(*ends)),
    type(Path()): (str, Path),
    torch.device: (str, torch.device),
    torch.dtype: (str, lambda name: torch.empty(0, dtype=vars(torch)[name.removeprefix("torch.")]).dtype),
    weakref.ref: (lambda reference: reference(), lambda target: weakref.ref(Counter() if target is None else target)),
    partial: (lambda p: (p.func, p.args, p.keywords), lambda made: partial(made[0], *made[1], **made[2])),
    MethodType: (lambda m: (m.__func__, m.__self__), lambda made: MethodType(*made)),
}
_OTHERS = (int, float, Tensor, nn.Parameter, CellType, FunctionType, SimpleNamespace)
_KINDS = (*_MAPPINGS, *_FILLED, *_FIXED, *_GENERATORS, *_VALUES, *_OTHERS)
_BUILT_IN: dict[str, type] = {f"{kind.__module__}:{kind.__qualname__}": kind for kind in _KINDS}


class Unholdable(Exception):
    """Names what a checkpoint cannot hold, or cannot rebuild."""


@cache
def _is_plain(kind: type) -> bool:
    """Whether its objects are nothing but their attributes, and are of a kind that training uses."""
    module = str(kind.__module__)
    known = issubclass(kind, nn.Module | Optimizer | torch.optim.lr_scheduler.LRScheduler | RemovableHandle)
    if not (known or is_own(kind) or module.startswith(("torch.distributions", "torchvision.transforms"))):
        return kind is SimpleNamespace
    return kind.__new__ is object.__new__ and not any(vars(base).get("__slots__") for base in kind.__mro__)


def _is_record(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _parts(thing: Any) -> _Parts | None:
    """What an object holds, by label. None if it cannot be looked into."""
    kind: Any = type(thing)
    if kind in _MAPPINGS:
        return list(thing.items())
    if kind in _FILLED or kind in _FIXED or _is_record(kind):
        return list(enumerate(thing))
    if kind is partial:
        return list(enumerate([thing.func, thing.args, thing.keywords]))
    if kind is MethodType:
        return list(enumerate([thing.__func__, thing.__self__]))
    if kind in (Tensor, nn.Parameter):
        return [("grad", thing.grad if thing.is_leaf else None), *vars(thing).items()]
    if kind is CellType:
        return [] if thing == CellType() else [("cell_contents", thing.cell_contents)]
    if kind is FunctionType and is_own(thing):
        return [(name, getattr(thing, name)) for name in ("__closure__", "__defaults__", "__kwdefaults__", "__dict__")]
    if _is_plain(kind):  # a schedule wraps its optimiser's `step`, only to warn of a wrong order
        return [(n, v) for n, v in vars(thing).items() if n != "step" or not isinstance(thing, Optimizer)]
    return [] if kind in _GENERATORS or (kind is np.ndarray and not thing.dtype.hasobject) else None


def _fill(thing: Any, parts: _Parts) -> None:
    """The reverse of `_parts`, for what can change."""
    kind: Any = type(thing)
    if kind in _MAPPINGS:
        thing.clear()
        for key, value in parts:
            thing[key] = value
    elif kind in _FILLED:
        thing.clear()
        (thing.update if kind is set else thing.extend)(value for _, value in parts)
    elif kind in (Tensor, nn.Parameter):
        if thing.is_leaf:
            thing.grad = parts[0][1]
        vars(thing).clear()
        vars(thing).update(parts[1:])
    elif kind in (CellType, FunctionType):
        for name, value in parts:
            if name != "__closure__":
                setattr(thing, name, value)
    elif _is_plain(kind):
        step = vars(thing).get("step") if isinstance(thing, Optimizer) else None
        vars(thing).clear()
        if isinstance(thing, nn.Module):
            nn.Module.__init__(thing)  # with whatever a newer PyTorch has added
        vars(thing).update([*parts, ("step", step)] if step else parts)


def _whole(tensor: Tensor) -> Tensor:
    """All of a tensor's memory, which other tensors may share."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    dense = tensor.numel() == size and 0 not in tensor.stride()
    return tensor.data if dense else tensor.data.as_strided((size,), (1,), 0)


def _generator_state(thing: Any) -> Any:
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    return thing.getstate() if isinstance(thing, random.Random) else thing.get_state()


def _set_generator(thing: Any, state: Any) -> None:
    if isinstance(thing, np.random.Generator):
        thing.bit_generator.state = state
    elif isinstance(thing, random.Random):
        thing.setstate(state)
    else:
        thing.set_state(state.cpu() if isinstance(state, Tensor) else state)


@contextmanager
def same_draws(device: torch.device) -> Iterator[None]:
    """After the block, the global generators go on as if it had not run."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def held_by(method: Any) -> list[Any]:
    """The layers, optimizers and trainable tensors in a method's attributes, however deep, but not those of its run."""
    found, seen, waiting = [], {id(method.run)}, deque([method])
    while waiting:
        thing = waiting.popleft()
        if type(thing) in _SCALARS or id(thing) in seen:
            continue
        seen.add(id(thing))
        trainable = isinstance(thing, Tensor) and thing.requires_grad and thing.is_leaf
        if trainable or isinstance(thing, nn.Module | Optimizer):
            found.append(thing)
        elif not isinstance(thing, Tensor):
            waiting.extend(part for _, part in _parts(thing) or [])
    return found


@contextmanager
def testing(method: Any) -> Iterator[None]:
    """Evaluation mode for the network and the method's own layers, and then each layer's mode as it was."""
    run = method.run
    nets = [run.net, *(thing for thing in held_by(method) if isinstance(thing, nn.Module))]
    modes = {module: module.training for net in nets for module in net.modules()}
    eager = torch.compiler.set_stance("force_eager") if run.hardware.compiler else nullcontext()
    try:
        with eager, same_draws(run.hardware.device):
            for net in nets:
                net.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        torch.clear_autocast_cache()  # A step that is under way would take weights that were cast with no gradient.


class Objects:
    """The objects that `root` leads to, as they are before training.

    `constant` are large objects that training only reads. `left_out` has, by an object's id, the attributes that the
    loop makes again.
    """

    def __init__(self, root: Any, constant: Sequence[Any], left_out: dict[int, list[str]], device: torch.device):
        self.root, self.constant, self.left_out, self.device = root, {id(c) for c in constant}, left_out, device
        self.by_path = self.reach()
        self.paths = {id(thing): path for path, thing in self.by_path.items()}
        self.sealed = {id(thing): self.seal(thing) for thing in self.by_path.values()}

    def parts(self, thing: Any) -> _Parts | None:
        found = None if id(thing) in self.constant else _parts(thing)
        if found and id(thing) in self.left_out:
            return [(name, part) for name, part in found if name not in self.left_out[id(thing)]]
        return found

    def reach(self) -> dict[str, Any]:
        found, seen, waiting = {}, {id(self.root)}, deque([("self", self.root)])
        while waiting:
            path, thing = waiting.popleft()
            found[path] = thing
            for number, (label, part) in enumerate(self.parts(thing) or []):
                step = repr(label) if type(label) in _SCALARS else number
                for name, each in ((step, part), (f"key {number}", label)):
                    if type(each) not in _SCALARS and id(each) not in seen:
                        seen.add(id(each))
                        waiting.append((f"{path}/{name}", each))
        return found

    def seal(self, thing: Any) -> object:
        """What must stay as it is, since a checkpoint cannot hold it."""
        if isinstance(thing, Tensor):
            return [list(hooks or ()) for hooks in (thing._backward_hooks, thing._post_accumulate_grad_hooks)]
        inert = id(thing) in self.constant or only_takes_output(thing) or isinstance(thing, type | weakref.ref)
        return None if inert or _parts(thing) is not None else fingerprint(thing)

    @cached_property
    def own(self) -> dict[str, Any]:
        """By name, the classes and the code that the run's own code can reach. Code comes with its globals."""
        walk = Walk()
        walk.each({type(thing): 0 for thing in self.by_path.values() if is_own(type(thing))})
        walk.each(thing for thing in self.by_path.values() if type(thing) is FunctionType and not thing.__closure__)
        walk.describe(self.root.run.benchmark)
        classes = [thing for thing, _ in walk.seen.values() if isinstance(thing, type) and is_own(thing)]
        named = [(kind.__qualname__, kind) for kind in classes]
        codes = {code: function.__globals__ for function in walk.functions for code in nested(function.__code__)}
        found: dict[str, Any] = {}
        counts: Counter[str] = Counter()
        for name, thing in [*named, *((f"{code.co_qualname}()", (code, scope)) for code, scope in codes.items())]:
            counts[name] += 1
            found[f"{name} {counts[name]}"] = thing
        return found

    def name_of(self, kind: Any) -> str:
        """Of a class or of a function's code."""
        if not isinstance(kind, type) or is_own(kind):
            return next((n for n, own in self.own.items() if (own[0] if isinstance(own, tuple) else own) == kind), "")
        return f"{kind.__module__}:{kind.__qualname__}"

    def named(self, name: str) -> Any:
        module, _, attribute = name.partition(":")
        if name in _BUILT_IN:
            return _BUILT_IN[name]
        found = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        if isinstance(found, type) and _is_plain(found) and not is_own(found):
            return found
        if name not in self.own:
            raise Unholdable(f"it holds a {attribute or name.rpartition(' ')[0] or 'thing'}, which cannot be rebuilt")
        return self.own[name]

    def capture(self) -> dict[str, Any]:
        """Tensors are not copied. A part is a scalar, or a list with the number of its node."""
        nodes: list[Any] = []
        memories: dict[object, tuple[int, Tensor]] = {}
        numbers: dict[int, tuple[int, Any]] = {}  # with the object, so that its id is not used again

        def encode(thing: Any, path: str) -> Any:
            if type(thing) in _SCALARS:
                return thing
            if id(thing) not in numbers:
                numbers[id(thing)] = len(nodes), thing
                node: dict[str, Any] = {"path": self.paths.get(id(thing))}
                nodes.append(node)
                try:
                    node |= describe(thing, path)
                except Unholdable:
                    raise Unholdable(f"a checkpoint cannot hold {path}, a {type(thing).__name__}") from None
                if type(thing) not in _VALUES:
                    for label, part in self.parts(thing) or []:
                        named = f"{path}.{label}" if hasattr(thing, "__dict__") else f"{path}[{label!r:.20}]"
                        node.setdefault("parts", []).append([encode(label, path), encode(part, named)])
                if "value" in node:
                    node["value"] = encode(node["value"], path)
            return [numbers[id(thing)][0]]

        def describe(thing: Any, path: str) -> dict[str, Any]:
            kind, known = type(thing), id(thing) in self.paths
            changed = known and self.seal(thing) != self.sealed[id(thing)]
            if kind is torch.device and thing == self.device:
                return {"device": "the run's"}
            if kind in _VALUES:
                return {"kind": self.name_of(kind), "value": _VALUES[kind][0](thing)}
            if known and self.parts(thing) is None:
                if changed or (isinstance(thing, Iterator) and not only_takes_output(thing)):
                    raise Unholdable
                return {}
            if isinstance(thing, Enum):
                return {"member of": self.checked_name(kind), "name": thing.name}
            if isinstance(thing, type):
                return {"class": self.checked_name(thing)}
            if getattr(thing, "__name__", None) in vars(F) and getattr(F, thing.__name__) is thing and callable(thing):
                return {"functional": thing.__name__}
            if isinstance(thing, np.ndarray | np.generic) and not thing.dtype.hasobject:
                content = torch.from_numpy(np.frombuffer(thing.tobytes(), np.uint8).copy())
                scalar = kind is not np.ndarray
                return {"array": content, "dtype": thing.dtype.str, "shape": thing.shape, "scalar": scalar}
            if _parts(thing) is None:
                raise Unholdable
            node: dict[str, Any] = {"kind": None if known and is_own(kind) else self.checked_name(kind)}
            if isinstance(thing, Tensor):
                in_graph = not thing.is_leaf and not path.startswith("self.run.log")
                if in_graph or changed or thing.layout != torch.strided or (not known and any(self.seal(thing))):  # type: ignore[arg-type]
                    raise Unholdable
                memory = (thing.untyped_storage().data_ptr() or id(thing), thing.dtype, thing.device)
                place = memories.setdefault(memory, (len(memories), _whole(thing)))[0]
                node |= {"memory": place, "view": [list(thing.shape), list(thing.stride()), thing.storage_offset()]}
                node |= {"trains": thing.requires_grad and thing.is_leaf, "host": thing.device.type != self.device.type}
            elif kind is FunctionType and not known:
                node["code"] = self.checked_name(thing.__code__)
            elif kind in _GENERATORS:
                node["value"] = _generator_state(thing)
                node["host"] = kind is not torch.Generator or thing.device.type == "cpu"
                if kind is np.random.Generator and not known and type(thing.bit_generator) is not np.random.PCG64:
                    raise Unholdable
            elif kind in (defaultdict, deque):
                node["value"] = thing.default_factory if kind is defaultdict else thing.maxlen
            return node

        encode(self.root, "self")
        return {"nodes": nodes, "memories": [whole for _, whole in memories.values()], "hooks": RemovableHandle.next_id}

    def checked_name(self, kind: Any) -> str:
        self.named(name := self.name_of(kind))
        return name

    def revive(self, saved: dict[str, Any]) -> None:
        made: dict[int, Any] = {}
        memories: dict[tuple[int, torch.device], Tensor] = {}

        def decode(part: Any) -> Any:
            if type(part) in _SCALARS:
                return part
            if (number := part[0]) not in made:
                node = saved["nodes"][number]
                thing = shell(node)
                if number not in made:  # or making it has led back to it
                    made[number] = thing
                    if "kind" in node and type(thing) not in _VALUES:
                        self.fill(thing, [(decode(label), decode(part)) for label, part in node.get("parts", [])])
            return made[number]

        def shell(node: dict[str, Any]) -> Any:
            """The object, empty if it can be filled later."""
            first = self.by_path.get(node["path"])
            if "device" in node:
                return self.device
            if "array" in node:
                array = np.frombuffer(node["array"].cpu().numpy(), node["dtype"]).reshape(node["shape"]).copy()
                if isinstance(first, np.ndarray) and first.flags.writeable:
                    first[...] = array
                    return first
                return array[()] if node["scalar"] else array
            if "member of" in node:
                return self.named(node["member of"])[node["name"]]
            if "class" in node or "functional" in node:
                return self.named(node["class"]) if "class" in node else vars(F)[node["functional"]]
            if "kind" not in node:
                if first is None:
                    raise Unholdable(f"it holds {node['path']}, which the run no longer has")
                return first
            kind = self.named(node["kind"] or "") if first is None else type(first)
            if kind in _VALUES:
                return _VALUES[kind][1](decode(node["value"]))
            if kind in _FIXED or _is_record(kind):
                items = [decode(part) for _, part in node.get("parts", [])]
                return kind(items) if kind in _FIXED else tuple.__new__(kind, items)
            if kind in (Tensor, nn.Parameter):
                return tensor(node, kind, first)
            if kind in _GENERATORS:
                if first is None and kind is torch.Generator:
                    first = torch.Generator("cpu" if node["host"] else self.device)
                elif first is None:
                    first = np.random.default_rng() if kind is np.random.Generator else _BUILT_IN[node["kind"]]()
                try:
                    _set_generator(first, decode(node["value"]))
                except RuntimeError:
                    raise Unholdable("it holds a generator of another kind of device") from None
            if first is not None:
                return first
            if kind is FunctionType:
                code, scope = self.named(node["code"])
                return FunctionType(code, scope, closure=decode(node["parts"][0][1]))
            if kind in (defaultdict, deque):
                return defaultdict(decode(node["value"])) if kind is defaultdict else deque(maxlen=node["value"])
            return object.__new__(kind) if _is_plain(kind) and kind is not SimpleNamespace else kind()

        def tensor(node: dict[str, Any], kind: type, first: Tensor | None) -> Tensor:
            device = torch.device("cpu") if node["host"] else self.device if first is None else first.device
            if (place := (node["memory"], device)) not in memories:
                memories[place] = saved["memories"][node["memory"]].to(device, copy=True)
            data = memories[place].as_strided(*node["view"]).data
            if first is None or first.device != data.device:
                trains = node["trains"]
                return nn.Parameter(data, trains) if kind is nn.Parameter else data.requires_grad_(trains)
            first.data = data
            return first.requires_grad_(node["trains"])

        decode([0])
        RemovableHandle.next_id = max(RemovableHandle.next_id, saved["hooks"])
        for thing in made.values():
            if isinstance(thing, Optimizer):
                Optimizer.__setstate__(thing, {})  # which is what makes its class call step hooks

    def fill(self, thing: Any, parts: _Parts) -> None:
        """One of our own objects keeps an attribute that the checkpoint lacks, which a later version has added."""
        kept, kind = self.left_out.get(id(thing), ()), cast(type, type(thing))
        if is_shared(kind) and _is_plain(kind) and not isinstance(thing, nn.Module):
            kept = list(vars(thing))
        _fill(thing, [(name, vars(thing)[name]) for name in kept if name in vars(thing)] + parts)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """After the block, all is as it was before it."""
        things = [thing for thing in self.reach().values() if self.parts(thing) is not None]
        parts = [_parts(thing) or [] for thing in things]
        tensors = [(t, t.data, t.requires_grad) for t in things if isinstance(t, Tensor) and t.layout == torch.strided]
        wholes = {t.untyped_storage().data_ptr(): _whole(t) for t, _, _ in tensors}.values()
        copies = [(whole, whole.clone()) for whole in wholes]
        arrays = [(thing, thing.copy()) for thing in things if isinstance(thing, np.ndarray)]
        states = [(thing, _generator_state(thing)) for thing in things if isinstance(thing, _GENERATORS)]
        try:
            with same_draws(self.device):
                yield
        finally:
            for whole, copy in copies:
                whole.copy_(copy)
            for tensor, data, trains in tensors:
                if tensor.is_leaf:
                    tensor.requires_grad_(trains).data = data
            for array, content in arrays:
                with suppress(ValueError):  # it is read-only
                    array[...] = content
            for generator, state in states:
                _set_generator(generator, state)
            for thing, held in zip(things, parts, strict=True):
                _fill(thing, held)
