import math
import os
import signal

import pytest
import torch
from hypothesis import settings

from continual_tables.data import weights
from continual_tables.storage import recording

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def pytest_configure(config):
    """The suite runs on the CPU, whose bits repeat. The tests marked `gpu` start processes that see the GPUs."""
    if "TEST_GPUS" not in os.environ:  # xdist's workers inherit it
        every = ",".join(map(str, range(torch.cuda.device_count())))
        os.environ["TEST_GPUS"] = every and os.environ.get("CUDA_VISIBLE_DEVICES", every)
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "true"}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C, which tests send.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not os.environ["TEST_GPUS"]:
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    weights.load.cache_clear()
    monkeypatch.setattr(recording, "SAVING_SHARE", math.inf)  # Tasks here take less time than saving them.
