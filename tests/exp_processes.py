"""A tiny table for real processes. It notes each task that it starts, and with HOLD set it stalls one run midway."""

import math
import os
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from helpers import ROWS, watch_tasks

import sweep
from common import Table
from continual_tables.storage import recording
from continual_tables.tables import workers


def note_and_maybe_hold(run):
    name = f"{bool(list(run.net.buffers()))}-{run.seed}-{run.t}"
    with open("started", "a") as file:
        print(name, file=file)
    if name == "True-1-1" and "HOLD" in os.environ and not Path("held").exists():
        Path("pid").write_text(str(os.getpid()))
        Path("pid").rename("held")
        while not Path("release").exists():
            time.sleep(0.1)


TABLE = Table(__file__, __doc__, [replace(row, benchmark=replace(row.benchmark, flip=True)) for row in ROWS])

if __name__ == "__main__":
    always_saving = patch.object(recording, "SAVING_SHARE", math.inf)
    with patch.object(workers, "fit", watch_tasks(note_and_maybe_hold)), always_saving:
        sweep.main(TABLE)
