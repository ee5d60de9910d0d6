"""Several runs in one process. Each has a thread, a stream and its own generators, and they take turns with Python."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from continual_tables.device import cuda


@dataclass
class _Company:
    present: int
    turn: threading.Lock = field(default_factory=threading.Lock)
    errors: list[BaseException] = field(default_factory=list)  # the first one stops every run


class _Member(threading.local):
    company: _Company | None = None
    use_generator: Callable[[], object]


_member = _Member()


def size() -> int:
    """How many runs share the device with this one, itself included."""
    return _member.company.present if _member.company else 1


def stop_if_asked() -> None:
    if _member.company and _member.company.errors:
        raise KeyboardInterrupt


@contextmanager
def away() -> Iterator[None]:
    """Let another run have Python and the global generators. The block must use neither those nor autograd."""
    company = _member.company
    if company is None:
        yield
        return
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    company.turn.release()
    try:
        time.sleep(0)  # A lock is not fair, and this thread would often take it straight back.
        yield
    finally:
        company.turn.acquire()
        _member.use_generator()
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
    stop_if_asked()


@contextmanager
def keeping_the_turn() -> Iterator[None]:
    company, _member.company = _member.company, None
    try:
        yield
    finally:
        _member.company = company


def wait(device: torch.device) -> None:
    """For this run's work on the device. Other runs go on meanwhile."""
    done = cuda.mark(device)
    with away():
        done()


def side_by_side(work: Callable[[], object], count: int, device: torch.device) -> None:
    """Call `work` in `count` threads. An error in one, or Ctrl-C, stops all and is raised here."""
    company, finished = _Company(count), threading.Semaphore(0)

    def member(use_generator: Callable[[], object]) -> None:
        with company.turn:
            _member.company, _member.use_generator = company, use_generator
            try:
                use_generator()
                with cuda.own_stream(device):
                    work()
            except BaseException as error:
                company.errors.append(error)
            company.present -= 1
        finished.release()

    for use_generator in [cuda.new_generator(device) for _ in range(count)]:
        threading.Thread(target=member, args=(use_generator,), daemon=True).start()
    while company.present:
        try:
            finished.acquire()
        except KeyboardInterrupt as error:
            if company.errors:
                raise
            company.errors.append(error)
    if company.errors:
        raise company.errors[0]
