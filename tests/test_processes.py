"""Real launchers and real processes, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import exp_processes
import pytest
import shared_runs
import torch
from helpers import CPU, ENVIRONMENT, ROOT, logged, records, results, run, same

SCRIPT = [str(ROOT / "tests/exp_processes.py"), "--seeds", "0", "1", "--threads", "1"]
LAUNCH = [sys.executable, "-m", "accelerate.commands.launch"]
TWO = [*LAUNCH, "--multi_gpu", "--num_processes", "2", "--main_process_port", "0"]


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch(*command, **variables):
        environment = (
            ENVIRONMENT | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)} | variables
        )
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **options))
        return started[-1]

    yield launch
    (tmp_path / "release").touch()
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)


def ends(process, well=True):
    output = process.communicate(timeout=300)[0]
    assert (process.returncode == 0) == well, output
    return output


def wait_until(condition, process):
    for _ in range(3000):
        if condition():
            return
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.1)
    pytest.fail("the processes never got there")


def repeats(folder):
    counts = Counter((folder / "started").read_text().split())
    assert len(counts) == 4 * 3
    return {name for name, count in counts.items() if count > 1}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run(out := tmp_path_factory.mktemp("alone"), "--seeds", 0, 1, of=exp_processes.TABLE)
    return results(out)


def test_two_processes_with_one_killed_give_the_records_of_one(launch, alone, tmp_path):
    first = launch(*TWO, *SCRIPT, "--log-with", "tensorboard", HOLD="1")
    wait_until(lambda: (tmp_path / "held").exists() and len(records(tmp_path / "runs")) == 3, first)
    os.kill(int((tmp_path / "held").read_text()), signal.SIGKILL)
    ends(first, well=False)
    output = ends(launch(*TWO, *SCRIPT, "--log-with", "tensorboard"))
    assert [len(log["loss"]) for log in logged(tmp_path / "runs")] == [6] * 4
    assert output.count("4 runs, 3 stored, 1 to train") == output.count("Wrote") == 1 and "threads: 2 × 1" in output
    assert results(tmp_path / "runs") == alone and repeats(tmp_path) == {"True-1-1"}


def test_an_independent_launch_takes_over_from_one_that_dies(launch, alone, tmp_path):
    first = launch(sys.executable, *SCRIPT, "--rows", "with BN", HOLD="1")
    wait_until((tmp_path / "held").exists, first)
    second = launch(sys.executable, *SCRIPT)
    wait_until(lambda: len(records(tmp_path / "runs")) == 3, second)
    first.kill()
    assert "going on at task 2" in ends(second)
    assert results(tmp_path / "runs") == alone and repeats(tmp_path) == {"True-1-1"}


def test_two_machines_finish_although_one_runs_out_of_work(launch, alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    cluster = ["--multi_gpu", "--num_machines", "2", "--num_processes", "2", "--main_process_ip", "127.0.0.1"]
    machines = [
        launch(*LAUNCH, *cluster, "--main_process_port", port, "--machine_rank", r, *SCRIPT, HOLD="1") for r in "01"
    ]
    wait_until(lambda: len(records(tmp_path / "runs")) == 3, machines[0])
    with pytest.raises(subprocess.TimeoutExpired):  # the idle one stays, so no launcher starts its wait of 300 s
        machines[1].wait(2)
    assert machines[0].poll() is None
    (tmp_path / "release").touch()
    assert ["Wrote" in ends(machine) for machine in machines] == [True, False]
    assert results(tmp_path / "runs") == alone and not repeats(tmp_path)


def test_a_shared_run_equals_a_single_processs_for_every_method(launch, tmp_path):
    ends(launch(*TWO, str(ROOT / "tests/shared_runs.py")))
    (processes, first), (_, second) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert processes == 2
    for name, (accuracy, parameters) in shared_runs.outcomes(CPU).items():
        assert first[name][0] == second[name][0] == accuracy, name
        assert same(first[name][1], second[name][1]), name
        torch.testing.assert_close(
            first[name][1], parameters, atol=2e-5, rtol=0, msg=lambda text, n=name: f"{n}: {text}"
        )


def test_data_parallel_from_the_launcher_with_its_precision(launch, tmp_path):
    output = ends(launch(*TWO, "--mixed_precision", "bf16", *SCRIPT, "--data-parallel"))
    assert [(r["processes"], r["precision"]) for r in records(tmp_path / "runs").values()] == [(2, "bf16")] * 4
    assert len(repeats(tmp_path)) == 12 and "Mixed precision: bf16" in output


def test_a_bare_launch_records_what_really_ran(launch, tmp_path):
    options = ["--cpu", "--mixed_precision", "fp16", "--dynamo_backend", "aot_eager", "--dynamo_use_dynamic"]
    output = ends(launch(*LAUNCH, *options, SCRIPT[0], "--seeds", "0", "--rows", "plain", OMP_NUM_THREADS="1"))
    [record] = records(tmp_path / "runs").values()
    assert (record["precision"], record["compiler"], record["tf32"]) == ("fp32", "aot_eager", [])
    assert record["compile_options"] == {"dynamic": True} and record["identity"]["reads"] == {}
    assert "no fp16 on this device" in output


def test_two_processes_with_two_runs_each_give_the_records_of_one(launch, alone, tmp_path):
    ends(launch(*TWO, *SCRIPT, "--runs-at-once", "2"))
    assert results(tmp_path / "runs") == alone and not repeats(tmp_path)
