"""A device, "sim", that computes on the CPU and refuses mixed devices as CUDA does. Importing it registers it for good.

Its tensors are plain `torch.Tensor`s on PrivateUse1 whose storage points at host memory. Train on it with
`Hardware(SIM)`. `events` counts operators, waits for the host ("sync") and copies from it ("h2d") by the caller's line.
It rests on private parts of torch 2.14, which 2.6 lacks, so it needs a process of its own.
"""

import sys
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend


class Module(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)


_setup_privateuseone_for_python_backend("sim", Module())
torch.autograd.set_multithreading_enabled(False)
SIM, CPU, aten = torch.device("sim:0"), torch.device("cpu"), torch.ops.aten
CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
SYNCS = {"_local_scalar_dense", "nonzero", "_unique2", "masked_select", "bincount", "equal"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
events: Counter = Counter()  # (kind, operator, the caller's line)


def note(kind, name):
    frame = sys._getframe()
    while frame.f_back and any(part in frame.f_code.co_filename for part in ("site-packages", "simdevice", "/lib/")):
        frame = frame.f_back
    events[kind, name, f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"] += 1


def alias(tensor, device):
    """The same memory, said to be on `device`."""
    real = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(real.data_ptr(), device, real.nbytes())
    storage.owner = real
    new = torch._C._acc.create_empty_tensor([0], tensor.dtype) if device == SIM else torch.empty(0, dtype=tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, new, storage, *layout)


def check_devices(op, name, args, tensors):
    strays = [t for t in tensors if t.is_cpu]
    if name in INDEXING:
        for index in (index for index in args[1] if index is not None):
            if args[0].is_cpu and not index.is_cpu:
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            if index.is_cpu or index.dtype == torch.bool:
                note("h2d" if index.is_cpu else "sync", name)
        strays = [t for t in args[2:3] if isinstance(t, torch.Tensor) and t.device != args[0].device and t.dim()]
    elif torch.Tag.pointwise in op.tags or name.startswith(("fill", "masked_fill", "_foreach")):
        strays = [t for t in strays if t.dim() or (name.endswith("_") and t is args[0])]
    if strays:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found sim:0 and cpu")


def kernel(op):
    name = op._schema.name.removeprefix("aten::")

    def run(*args, **kwargs):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op.redispatch(CPU_KERNEL, *args, **kwargs)
        target = kwargs.get("device") or (args[0].device if name in ("copy_", "_to_copy") else SIM)
        source = args[name == "copy_"].device if name in ("copy_", "_to_copy") else target
        if source.type != target.type:
            note("h2d" if source == CPU else "sync", name)
        else:
            check_devices(op, name, args, tensors)
            note("sync" if name in SYNCS else "alloc" if "empty" in name else "op", name)
        host = {id(t): t if t.is_cpu else alias(t, CPU) for t in tensors}
        given = {id(host[id(t)]): t for t in tensors}
        args, kwargs = tree_map(lambda v: host.get(id(v), CPU if isinstance(v, torch.device) else v), (args, kwargs))

        def back(value):
            if not isinstance(value, torch.Tensor):
                return value
            return given[id(value)] if id(value) in given else value if target == CPU else alias(value, SIM)

        return tree_map(back, op(*args, **kwargs))

    return run


library, has = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
for full in torch._C._dispatch_get_all_op_names():
    packet, _, overload = full.removeprefix("aten::").partition(".")
    if not full.startswith("aten::") or has(full, "CompositeImplicitAutograd"):
        continue
    op = getattr(getattr(aten, packet), overload or "default")
    if has(full, "CPU") or not (op.is_view or torch.Tag.inplace_view in op.tags or packet.startswith(("sym_", "_fw"))):
        library.impl(op, kernel(op), "PrivateUse1")


def deserialize(storage, location):
    if location.startswith("sim"):
        return alias(torch.empty(0, dtype=torch.uint8).set_(storage), SIM).untyped_storage()


torch.serialization.register_package(0, lambda storage: None, deserialize)
clone_storage = torch.UntypedStorage.clone  # for deepcopy, since this device has no allocator
torch.UntypedStorage.clone = lambda storage: (
    aten.set_.source_Storage.redispatch(CPU_KERNEL, torch.empty(0, dtype=torch.uint8, device=SIM), storage)
    .clone()
    .untyped_storage()
    if storage.device == SIM
    else clone_storage(storage)
)

# Autocast, for the two operators that decide these networks' types.
autocast = torch.library.Library("_", "IMPL")
autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for op in (aten.conv2d.default, aten.linear.default, aten.cross_entropy_loss.default):

    def cast(*args, op=op):
        dtype = torch.float32 if op is aten.cross_entropy_loss.default else torch.get_autocast_dtype("sim")
        with torch.autocast("sim", enabled=False):
            return op(*(a.to(dtype) if isinstance(a, torch.Tensor) and a.is_floating_point() else a for a in args))

    library.impl(op, cast, "AutocastPrivateUse1")
