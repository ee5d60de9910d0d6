"""Backbones, their weights, trees on few photographs, and the names that trackers get."""

import math
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import SGD, pretrained, run, small_tree, start
from huggingface_hub import errors
from PIL import Image

import exp_tree
import methods
import models
import trees
from common import Table, backbone_row, fit
from continual_tables.data import weights
from continual_tables.messages import InputError
from continual_tables.tables import flags, plan, tracking

tree_plus = partial(small_tree, batch_norm=True, drop=0)


def test_a_node_is_frozen_with_the_statistics_of_its_tasks_images():
    fit(method := start(methods.GrowAnnealed, tree_plus, shape=(3, 64, 64), tasks=1))
    net, inputs = method.run.net.eval(), []
    layer = next(m for m in net.nodes[0].modules() if isinstance(m, torch.nn.BatchNorm2d))
    layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    net(next(method.run.feed.in_order(method.run.feed.examples(method.run.tasks))).x, 0)
    torch.testing.assert_close(layer.running_mean, inputs[0].mean((0, 2, 3)), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(layer.running_var, inputs[0].var((0, 2, 3)), atol=1e-4, rtol=1e-3)


def test_the_rate_of_tree_plus_falls_along_a_cosine_in_each_task():
    rates = []

    class Noting(methods.GrowAnnealed):
        def after_step(self, batch):
            rates.append(float(self.run.optimizer.param_groups[0]["lr"]))

    fit(start(Noting, tree_plus, replace(SGD, batch_size=6), shape=(3, 64, 64), tasks=2))
    cosine = [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
    assert rates == pytest.approx([peak * share for peak in (0.05, 0.04) for share in cosine])


@pytest.fixture
def new_tree(monkeypatch):
    monkeypatch.setattr(weights, "load", lambda name: pretrained())
    return partial(trees.new, inner=(4, 4))


def test_a_tables_tree_and_a_new_one_weigh_the_discriminant_alike(new_tree):
    for row in flags.select(exp_tree.ROWS, ["tree+*"]):
        assert row.model((3, 64, 64), []).lda_weight == new_tree().lda_weight == 1


def test_a_tree_grows_from_folders_and_names_the_classes_of_paths_and_pictures(new_tree, tmp_path):
    rng, paths, tree = np.random.default_rng(0), [], new_tree()
    for task, classes in enumerate([("red", "green"), ("blue", "white")]):
        for name in classes:
            (folder := tmp_path / str(task) / name).mkdir(parents=True)
            for number in range(6):
                pixels = np.asarray(Image.new("RGB", (50, 40), name)) * rng.uniform(0.9, 1, (40, 50, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
            paths.append(folder / "0.png")
        assert trees.grow(tree, tmp_path / str(task), training=replace(trees.TRAINING, epochs=10)) == task
    trees.save(tree, tmp_path / "tree")
    for images in (paths, [Image.open(path).copy() for path in paths]):
        tasks, names = trees.predict(trees.load(tmp_path / "tree"), images, names=True)
        assert (tasks.tolist(), names) == ([0, 0, 1, 1], ["red", "green", "blue", "white"])


def varied(backbone, *words):
    table = Table("exp_x.py", None, [backbone_row("r", backbone, SGD)])
    return plan.entries(table, flags.parse(table, list(words)))[0].row


def test_other_weights_bring_their_own_preparation():
    row = varied("timm/vit_small_patch16_224.augreg_in21k_ft_in1k")
    assert (row.benchmark.mean, row.benchmark.interpolation) == ((0.5, 0.5, 0.5), "bicubic")
    row = varied("timm/vit_small_patch16_224.augreg_in21k_ft_in1k", "--weights", "timm/vit_small_patch16_224.dino")
    assert row.benchmark.mean == (0.485, 0.456, 0.406)
    assert varied("torchvision/resnet50", "--weights", "IMAGENET1K_V1").weights == "torchvision/resnet50.IMAGENET1K_V1"


def test_images_are_resized_as_the_benchmark_says():
    pixels = torch.randint(64, 192, (1, 3, 4, 4), dtype=torch.uint8)
    for name, way in (("bicubic", Image.BICUBIC), ("bilinear", Image.BILINEAR)):
        expected = np.asarray(Image.fromarray(pixels[0].permute(1, 2, 0).numpy()).resize((8, 8), way))
        found = 255 * start(interpolation=name).run.feed.prepare(pixels)[0].permute(1, 2, 0)
        np.testing.assert_allclose(found, expected, atol=1.5)


@pytest.mark.parametrize("name", ["timm/vit_tiny_patch16_224", "torchvision/vit_b_32", "torchvision/mnasnet0_5"])
def test_a_backbone_takes_its_weights_at_another_size(name):
    library, architecture = name.split("/")
    state = (timm.create_model if library == "timm" else torchvision.models.get_model)(architecture).state_dict()
    net = models.backbone_net((3, 64, 64), [2], name=name, pretrained=dict(state))
    kernel = next(value for value in state.values() if value.dim() == 4)
    assert torch.equal(next(p for p in net.parameters() if p.dim() == 4), kernel)
    assert net(torch.rand(2, 3, 64, 64), 0).shape == (2, 2)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (errors.GatedRepoError("", response=Mock(headers={})), "is gated"),
        (errors.RepositoryNotFoundError("", response=Mock(headers={})), "does not know that name"),
        (errors.LocalEntryNotFoundError(""), "could not be reached"),
    ],
)
def test_the_hubs_errors_name_their_cause(error, cause, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", Mock(side_effect=error))
    with pytest.raises(InputError, match=cause):
        weights.load("someone/something")


def test_a_table_is_one_project_of_a_tracker_and_each_run_has_its_name(tmp_path, monkeypatch):
    opened = []

    class Tracker:
        log = finish = Mock()

        def __init__(self, project, name):
            opened.append((project, name))

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "wandb", Tracker)
    monkeypatch.setattr(tracking, "get_available_trackers", lambda: ["wandb"])
    run(tmp_path, "--log-with", "wandb")
    assert [project for project, _ in opened] == ["tiny", "tiny"]
    assert sorted("with-bn" in name for _, name in opened) == [False, True] and all(
        "seed" in name for _, name in opened
    )
