from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import SGD, TINY, same, small_tree, smooth_net, start
from hypothesis import given
from hypothesis import strategies as st

import common
import methods
import models
from common import Method, Training, average_accuracy, fit, forgetting, learning_accuracy
from continual_tables.data import sources
from continual_tables.device.hardware import Hardware
from continual_tables.messages import Diverged
from continual_tables.storage import checkpoints, recording


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        ([[70]], (70, None, 70)),
        ([[80], [60, 90], [50, 70, 100]], (220 / 3, 25, 90)),
        ([[50], [60, 70]], (65, -10, 60)),  # the first task ends better than it ever was
        ([[40], [80, 60], [50, 60, 20]], (130 / 3, 15, 40)),  # its peak comes a task after it was learned
    ],
)
def test_metrics_worked_by_hand(matrix, expected):
    assert (average_accuracy(matrix), forgetting(matrix), learning_accuracy(matrix)) == pytest.approx(expected)


@given(st.integers(2, 6).flatmap(lambda n: st.tuples(*(st.tuples(*[st.floats(0, 100)] * t) for t in range(1, n + 1)))))
def test_forgetting_is_at_least_what_the_other_two_force(matrix):
    least = (learning_accuracy(matrix) - average_accuracy(matrix)) * len(matrix) / (len(matrix) - 1)
    assert forgetting(matrix) >= least - 1e-9


@pytest.mark.parametrize("training", [SGD, replace(SGD, momentum=0, weight_decay=0), replace(SGD, optimizer="adam")])
def test_the_loop_equals_a_plain_one(training):
    options = {"model": smooth_net, "training": replace(training, batch_size=18), "shape": (3, 32, 32)}
    method, plain = start(**options), start(**options).run
    matrix = []
    for t, task in enumerate(plain.tasks):
        kind = (
            torch.optim.Adam if training.optimizer == "adam" else partial(torch.optim.SGD, momentum=training.momentum)
        )
        optimizer = kind(plain.net.parameters(), lr=0.05 * 0.8**t, weight_decay=training.weight_decay)
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(plain.net(task.train.images[task.train.index] / 255, t), task.train.labels).backward()
            optimizer.step()
        tests = [(i, old.test) for i, old in enumerate(plain.tasks[: t + 1])]
        right = [plain.net(test.images[test.index] / 255, i).argmax(1) == test.labels for i, test in tests]
        matrix.append([100 * hits.sum().item() / 40 for hits in right])
    assert fit(method) == matrix
    torch.testing.assert_close(method.run.net.state_dict(), plain.net.state_dict(), atol=2e-3, rtol=0)


def test_the_seed_decides_everything():
    first, again, other = start(), start(), start(seed=1)
    assert [task.names for task in first.run.tasks] == [task.names for task in start(model=smooth_net).run.tasks]
    assert [task.names for task in first.run.tasks] != [task.names for task in other.run.tasks]
    assert not same(first.run.net, other.run.net)
    log = fit(first)
    torch.rand(5)
    assert fit(again) == log and same(first.run.net, again.run.net)
    assert fit(start(tasks=2)) == log[:2]


def test_other_heads_do_not_move_under_momentum_and_weight_decay():
    method, heads = start(), []

    def note(_=None):
        heads.append([head.weight.clone() for head in method.run.net.heads])

    note()
    fit(method, save=note)
    note()
    for t in range(3):
        assert [not torch.equal(a, b) for a, b in zip(heads[t], heads[t + 1], strict=True)] == [
            h == t for h in range(3)
        ]


ADAM = Training(1e-3, 8, 2, optimizer="adam")
TREE = {"method": methods.GrowTree, "training": ADAM, "shape": (3, 40, 40), "flip": True}
TREE |= {"train_per_class": 5, "test_per_class": 2}
EVERY_METHOD = {
    "fine-tuning": {"flip": True},
    "joint": {"method": methods.Joint},
    "cumulative": {"method": methods.Cumulative},
    "EWC": {"method": partial(methods.EWC, strength=1, images=5)},
    "replay": {"method": partial(methods.Replay, budget=7), "flip": True},
    "A-GEM": {"method": partial(methods.AGEM, per_task=4)},
    "LwF": {"method": methods.LwF},
    "LwF, answers kept": {"method": methods.LwF, "training": replace(SGD, epochs=3), "flip": True},
    "PNN": {"method": methods.Grow, "model": partial(models.PNN, width=8)},
    "tree": TREE | {"model": small_tree},
    "tree, no pretraining": TREE | {"model": partial(small_tree, pretrained=None), "tasks": 2},
    "tree+, no task label": TREE | {"model": partial(small_tree, batch_norm=True), "scenario": "class", "tasks": 2},
}
EVERY_METHOD["tree+, no task label"]["method"] = methods.GrowAnnealed


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_a_run_resumed_from_any_checkpoint_equals_an_unbroken_one(name, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "SAVE_EVERY", -1)
    unbroken, folders = start(**EVERY_METHOD[name]), []

    def save(state):
        folders.append(tmp_path / str(len(folders)))
        checkpoints.save(folders[-1], state)

    log = fit(unbroken, save=save)
    assert len(folders) == unbroken.run.training.epochs * len(log) - 1  # after every epoch but the last
    for folder in folders:
        resumed = start(**EVERY_METHOD[name])
        assert fit(resumed, checkpoints.load(folder)) == log
        assert same(resumed.run.net, unbroken.run.net)


@pytest.mark.parametrize(
    "hardware",
    [Hardware(precision="bf16"), Hardware(precision="fp16"), Hardware(compiler="aot_eager")],
    ids=["bf16", "fp16", "compiled"],
)
@pytest.mark.parametrize("name", ["joint", "EWC", "replay", "A-GEM", "LwF", "PNN", "tree+, no task label"])
def test_mixed_precision_and_compiling_follow_fp32(name, hardware, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=256))  # so no step is skipped
    options = EVERY_METHOD[name] | {"training": Training(1e-3, 18, 2), "tasks": 2}
    if "model" not in options:
        options["model"] = smooth_net
    moves = []
    for method in (start(**options), start(**options, hardware=hardware)):
        before = {}

        def note(state, before=before, net=method.run.net):
            before.update({key: value.clone() for key, value in net.state_dict().items()})

        before.update({key: value.clone() for key, value in method.run.net.state_dict().items()})
        monkeypatch.setattr(recording, "SAVE_EVERY", -1)
        fit(method, save=note)
        last = {key: p for key, p in method.run.net.named_parameters() if p.requires_grad}
        moves.append(torch.cat([(p - before[key]).flatten() for key, p in last.items()]))
    assert moves[0].norm() > 0
    assert (moves[1] - moves[0]).norm() < (1e-3 if hardware.compiler else 0.3) * moves[0].norm()


@pytest.mark.parametrize("scenario", ["domain", "class"])
@pytest.mark.parametrize("name", ["joint", "EWC", "replay", "A-GEM", "LwF"])
def test_methods_learn_with_one_head(name, scenario):
    options = EVERY_METHOD[name] | {"training": replace(SGD, epochs=8), "scenario": scenario, "flip": False}
    method = start(**options)
    accuracy = fit(method)
    assert [head.out_features for head in method.run.net.heads] == [2 if scenario == "domain" else 6]
    assert average_accuracy(accuracy[:1]) > (100 / 6 if name == "joint" and scenario == "class" else 50)


def test_class_incremental_tests_see_no_task_label_and_only_the_classes_so_far():
    seen = set()

    class Watching(Method):
        def logits(self, x, head):
            logits = super().logits(x, head)
            seen.add((self.run.t, head, logits.shape[1]))
            return logits

    method = start(Watching, scenario="class")
    fit(method)
    assert seen == {(0, 0, 2), (1, 0, 4), (2, 0, 6)}
    assert [task.test.labels.unique().tolist() for task in method.run.tasks] == [[0, 1], [2, 3], [4, 5]]


@given(st.integers(2, 18), st.integers(2, 20))
def test_an_epoch_holds_every_image_once_and_no_batch_of_one(count, size):
    run = start(shape=(3, 32, 32)).run
    split = run.task.train[:count]
    batches = list(run.feed.batches(run.feed.examples([replace(run.task, train=split)]), size))
    assert min(len(batch.y) for batch in batches) > 1
    drawn = torch.cat([(batch.x * 255).round().sum((1, 2, 3)) for batch in batches])
    assert sorted(drawn.tolist()) == sorted(split.images[split.index].sum((1, 2, 3)).tolist())


@pytest.mark.parametrize("stream", [common.PERMUTED_MNIST, common.ROTATED_MNIST])
def test_a_tasks_training_and_test_images_are_changed_alike(stream):
    data = sources.generated(10, 2, 2)
    tasks = common.make_tasks(stream, [replace(data, test=data.train)], seed=0)
    feed = start().run.feed
    images = [[feed.examples([task], test).images for test in (False, True)] for task in tasks]
    assert all(torch.equal(*pair) for pair in images)
    assert torch.equal(images[0][0], data.train.images[data.train.index])
    assert len({pair[0].numpy().tobytes() for pair in images}) == 5
    if stream is common.ROTATED_MNIST:
        assert torch.equal(images[4][0], images[0][0].rot90(1, (2, 3)))  # four steps of 22.5°
    else:
        assert torch.equal(images[3][0].flatten(2).sort().values, images[0][0].flatten(2).sort().values)


def test_held_out_images_are_training_images_that_are_not_trained_on():
    data = sources.generated(6, 30, 5)
    for task in common.make_tasks(replace(TINY, holdout=True, train_per_class=None), [data], seed=0):
        assert task.test.images is data.train.images
        assert (task.train.labels.bincount().tolist(), task.test.labels.bincount().tolist()) == ([27, 27], [3, 3])
        assert not torch.isin(task.test.index, task.train.index).any()


def test_networks_learn_and_forget_on_generated_data():
    benchmark, data = replace(common.SPLIT_CIFAR100, shape=(3, 8, 8)), sources.generated(20, 100, 50)
    run = common.make_run(partial(models.mlp, width=16), benchmark, Training(0.05, 8, 5), [data], 0, Hardware())
    accuracy = fit(Method(run))
    assert learning_accuracy(accuracy) > 50 and forgetting(accuracy) > 10


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_divergence_is_noticed(precision):
    training = replace(SGD, lr=1e30, epochs=20)
    with pytest.raises(Diverged, match="task 1"):
        fit(start(model=partial(models.mlp, width=8), training=training, hardware=Hardware(precision=precision)))
