"""Every call to CUDA that graphs and runs side by side need. On another device each does nothing."""

import gc
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # Before CUDA starts, or streams would share its 8 queues.
_thread = threading.local()  # its stream, its memory pool and its newest graph


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """A graph cannot be captured on the default stream."""
    if device.type != "cuda" or torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        yield
        return
    if not hasattr(_thread, "stream"):
        _thread.stream = torch.cuda.Stream(device)
    torch.cuda.default_stream(device).synchronize()  # The data came on that one.
    try:
        with torch.cuda.stream(_thread.stream):
            yield
    finally:
        _thread.stream.synchronize()


def new_generator(device: torch.device) -> Callable[[], object]:
    """A call that gives the device's generator a state of this run's own, which the run's graphs then draw from."""
    if device.type != "cuda":
        return lambda: None
    default = torch.cuda.default_generators[torch.cuda.default_stream(device).device_index]
    state = default.clone_state()
    return lambda: default.graphsafe_set_state(state)


def mark(device: torch.device) -> Callable[[], object]:
    """A call that waits for the work that this thread has queued so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)  # Otherwise each waiting thread would keep a core busy.
    event.record()
    return event.synchronize


@contextmanager
def noting_waits(device: torch.device, note: Callable[[], object]) -> Iterator[None]:
    """Calls `note` if the block made the host wait for the device."""
    if device.type != "cuda":
        yield
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        note()


def capture(function: Callable[[], None]) -> Any:
    """Not by `torch.cuda.graph`, which waits for the whole device, and so for every other run."""
    graph = torch.cuda.CUDAGraph()
    if not hasattr(_thread, "pool"):
        _thread.pool = torch.cuda.graph_pool_handle()
    _thread.newest, previous = graph, getattr(_thread, "newest", None)  # PyTorch refuses a pool that has no live graph.
    gc.disable()  # A collection could destroy an old graph in mid-capture.
    try:
        graph.capture_begin(_thread.pool, capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
    finally:
        gc.enable()
    del previous
    return graph
