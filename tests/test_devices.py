"""What a GPU, a launcher and a cluster ask for, as far as a CPU can show it."""

import errno
import json
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import ENVIRONMENT, ROOT, ROWS, SGD, records, run, small_tree, start, table
from hypothesis import given
from hypothesis import strategies as st

import common
import models
import sweep
from continual_tables.device import hardware, launcher
from continual_tables.messages import InputError
from continual_tables.storage import store
from continual_tables.tables import costs, flags, locks, plan, workers


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], env=ENVIRONMENT, capture_output=True, text=True, **options)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the simulated device rests on PyTorch 2.14")
def test_every_method_runs_and_resumes_on_a_second_device_and_no_step_waits():
    done = python(str(ROOT / "tests/on_sim.py"))
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert len(found["methods"]) == 13 and found["predicted"] == [0] * 4 + [1] * 4
    for name, outcome in found["methods"].items():
        assert outcome == {"waits": [], "from the CPU": pytest.approx(0, abs=1e-4), "from the resumed run": 0}, name


def test_the_gpu_check_runs_small_on_the_cpu():
    done = python("-m", "benchmarks.gpu", "--cpu", cwd=ROOT)
    assert done.returncode == 0 and done.stdout.count("same bits") == 9 * 2, done.stdout + done.stderr


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([2, 4]))
def test_pooling_equals_ceil_mode(height, width, size):
    x = torch.randn(2, 3, height, width)
    torch.testing.assert_close(models._average_pool(x, size), F.avg_pool2d(x, size, ceil_mode=True))


def gradients_agree(model, side, backend):
    net = hardware.Hardware().place(model((3, side, side), [3]))
    for layer in net.modules():
        layer.p = 0.0  # dropout's
    if isinstance(net, models.Growing):
        net.grow(3), net.grow(3)
    x, found = torch.rand(4, 3, side, side).to(memory_format=torch.channels_last), []
    torch.compiler.reset()
    for compiler in (None, backend):
        with hardware.Hardware(compiler=compiler).compiling(models.changing_parts(net)):
            loss = F.cross_entropy(net(x, 1 if isinstance(net, models.Growing) else 0), torch.tensor([0, 1, 2, 0]))
        found.append(torch.autograd.grad(loss, [p for p in net.parameters() if p.requires_grad]))
    eager, compiled = (torch.cat([gradient.flatten() for gradient in each]) for each in found)
    assert (compiled - eager).norm() < 0.02 * eager.norm()
    assert (found[1][0] - found[0][0]).norm() < 0.02 * found[0][0].norm()


def test_compiled_gradients_of_a_pooled_shortcut_on_a_map_of_odd_size():
    def model(shape, heads):
        layers = [models.conv_layer(3, 4, pool="avg"), models.PooledShortcut(models.conv_layer(4, 4))]
        return models.classifier(torch.nn.Sequential(*layers, torch.nn.Flatten()), shape, heads)

    gradients_agree(model, 13, "inductor")


FAMILIES = {
    "MLP": (partial(models.mlp, width=8, bn=True), 4),
    "CNN, all": (partial(models.cnn, width=1, deep=True, bn=True, pool="max", skip=True), 14),
    "CNN, averages": (partial(models.cnn, width=1, pool="avg", gap=True), 14),
    "ImageNet CNN": (partial(models.imagenet_cnn, width=1, skip=True), 56),
    "ResNet": (partial(models.resnet, depth=18), 16),
    "ImageNet ResNet": (partial(models.imagenet_resnet, depth=18, gap=False), 160),
    "WRN": (partial(models.wrn, depth=10, width=1), 14),
    "ViT": (partial(models.vit, width=16, hidden=16, depth=1), 8),
    "CNN+": (lambda shape, heads: models.Net(models.cnn_plus(shape, heads, dropout=0).body, shape, heads), 28),
    "instance norm": (models.baseline_resnet, 96),
    "PNN": (partial(models.PNN, width=8), 4),
    "tree": (partial(models.Tree, inner=(8, 8), drop=0), 96),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_compiled_gradients_of_every_family(name):
    gradients_agree(*FAMILIES[name], "inductor")


def test_a_row_that_lacks_memory_is_tried_once_and_the_next_launch_trains_it(tmp_path, monkeypatch):
    def starved(*_):
        tried.append(1)
        raise torch.OutOfMemoryError

    tried, rows = [], table([replace(ROWS[0], name=str(n), training=replace(SGD, epochs=n)) for n in range(1, 6)])
    with monkeypatch.context() as patch:
        patch.setattr(workers, "fit", starved)
        status, _ = run(tmp_path, "--seeds", 0, 1, of=replace(rows, claims=[]))
    assert (status, len(tried), [r["cause"][:13] for r in records(tmp_path).values()]) == (1, 5, ["out of memory"] * 10)
    assert run(tmp_path, "--seeds", 0, 1, of=replace(rows, claims=[]))[0] == 0


def test_a_run_that_is_too_large_here_stays_open_to_a_launch_that_is_under_way(tmp_path, monkeypatch):
    def too_large_with_bn(method, *more):
        if list(method.run.net.buffers()):
            raise torch.OutOfMemoryError
        return common.fit(method, *more)

    given = flags.parse(table(), ["--out", str(tmp_path), "--seeds", "0"])
    jobs = plan.jobs(table(), plan.entries(table(), given), given, hardware.Hardware())
    with monkeypatch.context() as patch:
        patch.setattr(workers, "fit", too_large_with_bn)
        assert run(tmp_path)[0] == 1
    workers.work(jobs, given, hardware.Hardware())
    assert [record["status"] for record in records(tmp_path).values()] == ["done"] * 2


def test_claiming_looks_at_each_run_a_few_times(tmp_path, monkeypatch):
    jobs, done, looks, place = [SimpleNamespace(id=n) for n in range(200)], set(), [], 0
    store.make_folders(tmp_path)
    monkeypatch.setattr(locks, "pending", lambda out, job: looks.append(job) or job.id not in done)
    while place != locks.NONE_LEFT:
        with ExitStack() as held:
            done.add(place := locks.lock_next(jobs, tmp_path, held, place))
    assert len(done) == 201 and len(looks) <= 4 * 200


def test_a_network_that_takes_no_step_costs_one_pass():
    row, tasks = replace(ROWS[0], training=replace(SGD, epochs=4)), start().run.tasks
    found = [costs.of_run(row, costs.Network(None, 1, trained, 0, 10**15, False), tasks) for trained in (0, 1)]
    assert [each / 10**15 for each in found] == pytest.approx([54, 4 * 54])


def test_a_tree_with_one_head_for_all_classes_is_costed_by_its_newest_node():
    by_task, by_class = (costs.inspect(small_tree, (3, 64, 64), heads, (2, 2, 2)) for heads in [(2, 2, 2), (6,)])
    assert by_class == by_task and by_class.trained > 0


def plugin(**options):
    usual = {"mode": "default", "fullgraph": False, "dynamic": None, "use_regional_compilation": False}
    return SimpleNamespace(**usual | options | {"backend": SimpleNamespace(value=options.get("backend", "NO"))})


def test_dynamo_options_reach_the_compiler(monkeypatch):
    asked = []
    monkeypatch.setattr(torch, "compile", lambda forward, **options: asked.append(options) or forward)
    compiler, options = launcher._compiler(plugin(backend="INDUCTOR", mode="max-autotune", dynamic=True))
    common.fit(start(hardware=hardware.Hardware(compiler=compiler, compile_options=options), tasks=1))
    assert asked[0] == {"backend": "inductor", "mode": "max-autotune", "dynamic": True}


@pytest.mark.parametrize(
    "options", [{"fullgraph": True}, {"backend": "EAGER", "mode": "max-autotune"}, {"use_regional_compilation": True}]
)
def test_dynamo_options_that_would_be_ignored_are_refused(options):
    with pytest.raises(InputError, match="--dynamo"):
        launcher._compiler(plugin(**options))


def test_no_backend_on_the_command_line_overrides_a_config_files_options(tmp_path):
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "NO", "use_cpu": True, "num_processes": 1}
    config["dynamo_config"] = {"dynamo_backend": "INDUCTOR", "dynamo_mode": "max-autotune"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = ["--config_file", "config.json", "--dynamo_backend", "no", str(ROOT / "tests/exp_processes.py")]
    done = python("-m", "accelerate.commands.launch", *options, "--seeds", "0", "--rows", "plain", cwd=tmp_path)
    assert [(r["compiler"], r["compile_options"]) for r in records(tmp_path / "runs").values()] == [(None, {})], done


def test_threads_stay_within_the_cores_that_are_allowed(monkeypatch):
    monkeypatch.setattr(launcher.os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")  # as --cpu sets it, to the machine's cores
    launcher.choose_hardware(sweep.Accelerator(), None)
    assert torch.get_num_threads() == 3


@pytest.mark.parametrize("name", ["USE_DEEPSPEED=true", "USE_FSDP=true", "GRADIENT_ACCUMULATION_STEPS=2"])
def test_what_the_loop_cannot_obey_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setenv(*f"ACCELERATE_{name}".split("="))
    with pytest.raises(InputError, match="The loop"):
        run(tmp_path)


def test_an_option_that_the_launcher_keeps_to_itself_is_refused(tmp_path):
    script = ["--quiet", "--gradient_accumulation_steps", "4", str(ROOT / "tests/exp_processes.py"), "--seeds", "0"]
    done = python("-m", "accelerate.commands.launch", *script, cwd=tmp_path)
    assert done.returncode and "Leave out gradient accumulation" in done.stderr


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="fp32_precision came with PyTorch 2.9")
def test_the_precision_that_a_script_sets_is_recorded():
    program = """
import torch
from continual_tables.device import launcher
torch.cuda.get_device_capability = lambda _: (9, 0)
torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = "tf32", "ieee"
print(*launcher._tf32(torch.device("cuda")))
"""
    assert python("-c", program).stdout == "products\n"


def test_tf32_is_named_for_the_gpus_that_have_it(monkeypatch):
    found = []
    for capability in ((7, 5), (9, 0)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, given=capability: given)
        found.append(launcher._tf32(torch.device("cuda")))
    assert found == [[], ["convolutions"]] and launcher._tf32(torch.device("cpu")) == []
    assert hardware.Hardware(torch.device("mps")).layout(torch.nn.Flatten()) == torch.contiguous_format


@pytest.mark.parametrize(
    ("loads", "threads"), [([3, 9, 0, 20], 4), ([100, 2, 0, 0], 3), ([50, 45, 99, 0], 2), ([100] * 4, 1)]
)
def test_busy_cores_are_left_alone(loads, threads, monkeypatch):
    monkeypatch.setattr(launcher.os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(launcher.psutil, "cpu_percent", lambda *_, **__: [*loads, 100])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as a bare launcher sets it
    launcher.choose_hardware(sweep.Accelerator(), None, False)
    assert torch.get_num_threads() == threads


def test_a_folder_without_flock_gets_one_line(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(store.fcntl, "flock", flock)
    with pytest.raises(InputError, match=r"does not support flock.*--out"):
        run(tmp_path)


def test_an_ascii_terminal_stops_nothing(tmp_path):
    command = [sys.executable, ROOT / "tests/exp_processes.py", "--seeds", "0", "--threads", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, env=ENVIRONMENT | {"PYTHONIOENCODING": "ascii"})
    assert (done.stderr, done.returncode) == (b"", 0)
    assert b"threads: 1 \\xd7 1" in done.stdout and len(records(tmp_path / "runs")) == 2
