import copy
import json
import math
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import torchvision
from helpers import pretrained, same, small_tree, start

import methods
import models
import trees
from common import Training, fit
from continual_tables.data import sources, weights
from continual_tables.messages import Diverged, InputError
from continual_tables.storage import checkpoints, store

SHAPE, ADAM = (3, 40, 40), Training(1e-3, 6, 2, weight_decay=1e-2, optimizer="adam")
start_tree = partial(start, training=ADAM, shape=SHAPE, flip=True, test_per_class=2)


def count(module):
    return sum(p.numel() for p in module.parameters())


def test_parameter_counts():
    tree = models.Tree((3, 64, 64), [])
    tree.grow(5)
    assert (count(tree.backbone), count(tree.nodes[0])) == (1_598_656, 9_568_256 + 513 * 5)
    assert tree.backbone(torch.rand(1, 3, 64, 64)).shape == (1, 256, 4, 4)


@pytest.mark.parametrize(
    "options", [{}, {"pretrained": None}, {"batch_norm": True}], ids=["paper", "from scratch", "tree+"]
)
def test_nothing_old_changes_by_a_bit(options):
    x, snapshots = torch.rand(4, *SHAPE), []

    class Watching(methods.GrowTree):
        def end(self):
            super().end()
            tree = self.run.net
            snapshots.append(
                (tree(x, self.run.t).detach(), copy.deepcopy(tree.nodes[-1]), copy.deepcopy(tree.backbone))
            )

    method = start_tree(partial(Watching, attach="sequence"), partial(small_tree, **options))
    first, tree = copy.deepcopy(method.run.net.backbone), method.run.net
    fit(method)
    assert tree.parents == [-1, 0, 1]
    for t, (logits, node, backbone) in enumerate(snapshots):
        assert torch.equal(tree(x, t).detach(), logits) and same(tree.nodes[t], node) and same(tree.backbone, backbone)
    assert same(first, tree.backbone) == ("pretrained" not in options)


def test_entropy_is_divided_by_the_log_of_the_class_count():
    two, four = torch.tensor([[0.8, 0.2]]).log(), torch.tensor([[0.5, 0.5, 0, 0]]).log()
    assert methods.entropy_ratio(two).item() == pytest.approx(0.5004 / math.log(2), abs=1e-4)
    assert methods.entropy_ratio(four.half()).item() == pytest.approx(0.5)  # the higher entropy, and the lower ratio


@pytest.mark.parametrize(
    ("ratios", "depths", "parent"),
    [
        ([0.72, 0.5], [1, 1], 1),
        ([0.7, 0.9], [1, 1], -1),
        ([0.6, 0.1, 0.4], [1, 3, 2], 2),
        ([0.8, 0.1], [2, 3], -1),
        ([], [], -1),
    ],
)
def test_the_parent_rule(ratios, depths, parent):
    assert methods.choose_parent(ratios, depths, threshold=0.7, max_depth=3) == parent


def test_choosing_a_parent_passes_through_each_shared_block_once():
    method, calls = start_tree(methods.GrowTree, small_tree), Counter()
    run, tree = method.run, method.run.net.eval()
    for node, parent in enumerate([-1, 0, 1, 0]):
        tree.grow(2 + node, parent)
        tree.nodes[node].shared.register_forward_hook(lambda *_, node=node: calls.update([node]))
    ratios = method.entropy_ratios()
    assert calls == {0: 1, 1: 1, 2: 1, 3: 1}
    x = next(run.feed.in_order(run.feed.examples([run.task]))).x
    plain = [
        torch.distributions.Categorical(logits=tree(x, n)).entropy().mean().item() / math.log(2 + n) for n in range(4)
    ]
    assert ratios == pytest.approx(plain, abs=1e-5)


def test_blocks_are_dropped_at_the_stated_rates_and_only_in_training():
    tree = small_tree(SHAPE, [], inner=(4, 4, 4))
    tree.grow(2)
    tree.grow(2, parent=0)
    rates = [[block.drop for block in node.modules() if isinstance(block, models.Block)] for node in tree.nodes]
    assert rates == [pytest.approx([4 / 12, 5 / 12, 6 / 12]), pytest.approx([7 / 18, 8 / 18, 9 / 18])]
    x = torch.rand(1, 256, 2, 2)

    def dropped(node):
        return np.mean([torch.equal(tree.nodes[node].shared(x), x) for _ in range(1000)])

    assert tree.train() and dropped(0) == 0 and dropped(1) == pytest.approx(7 / 18, abs=0.04)
    assert tree.eval() and dropped(1) == 0


def test_the_cache_runs_the_backbone_once_a_flip_and_changes_no_result():
    nets, images = [], []
    for cache in (True, False):
        grow = partial(methods.GrowTree, attach="sequence", cache=cache)
        method = start_tree(grow, small_tree, training=Training(0.01, 6, 3), tasks=2)
        seen = []
        method.run.net.backbone.register_forward_hook(lambda _, x, y, seen=seen: seen.append(len(y)))
        fit(method)
        nets.append(method.run.net.nodes.state_dict())
        images.append(sum(seen) - 3 * 4)  # less the test images
    assert images == [2 * 18 * 2, 2 * 18 * (3 + 1)]
    torch.testing.assert_close(*nets, atol=1e-3, rtol=0)


def test_a_checkpoint_does_not_write_frozen_nodes_again(tmp_path, monkeypatch):
    written, write = [], store.write
    monkeypatch.setattr(store, "write", lambda path, content: (written.append(len(content)), write(path, content)))
    tree, sizes = small_tree(SHAPE, [], inner=(128,)), []
    for _ in range(3):
        tree.grow(2)
        checkpoints.save(tmp_path, {"net": tree.state_dict()})
        sizes.append(sum(written) - sum(sizes))
    assert sizes[2] == pytest.approx(sizes[1], rel=0.05) and sizes[2] < 0.3 * sizes[0]


def test_tree_plus_starts_as_the_pretrained_network():
    tree, net = models.Tree(SHAPE, [], pretrained(), batch_norm=True), models.resnet18(pretrained(), True).eval()
    tree.grow(2)
    tree.nodes[0].own[-1] = torch.nn.Identity()
    x = torch.rand(2, *SHAPE)
    torch.testing.assert_close(tree.eval()(x, 0), net(x))


def test_pruning_keeps_the_channels_that_matter():
    full, small = (models.Block(4, inner, 4, torch.nn.BatchNorm2d, 0).eval() for inner in (4, 2))
    full.bn1.weight.data = torch.tensor([0.0, 1.0, 0.0, -2.0])
    small.start_from(full.state_dict())
    x = torch.randn(2, 4, 3, 3)
    torch.testing.assert_close(small(x), full(x))


def test_the_discriminant_learned_in_tasks_equals_a_plain_one():
    lda, maps, labels = models.LDA(8, shrinkage=0.1), torch.randn(60, 2, 2, 2), torch.arange(60) // 12
    for first, classes in ((0, 2), (2, 3)):
        own = (labels >= first) & (labels < first + classes)
        lda.grow(classes)
        lda.fit(zip(maps[own].split(7), (labels[own] - first).split(7), strict=True), classes)
    x = maps.flatten(1).double().numpy()
    means = x.reshape(5, 12, 8).mean(1)
    covariance = np.cov((x - means[labels]).T, bias=True)
    precision = np.linalg.inv(0.9 * covariance + 0.1 * np.trace(covariance) / 8 * np.eye(8))
    distances = np.einsum("ncd,de,nce->nc", x[:, None] - means, precision, x[:, None] - means)
    torch.testing.assert_close(lda(maps).log_softmax(1), F.log_softmax(torch.tensor(-distances / 2).float(), 1))


def test_a_run_with_no_gradient_step_tells_its_progress_after_each_task():
    told, model = [], partial(models.Discriminant, pretrained=pretrained())
    fit(start(methods.FitDiscriminant, model, shape=SHAPE), progress=told.append)
    assert told == [1 / 3, 2 / 3, 1]


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("tree"), sources.generated(5, 8, 1)
    safetensors.torch.save_file(pretrained(), folder / "weights.safetensors")
    tree, images, labels = (
        trees.new(str(folder / "weights.safetensors"), inner=(8,)),
        data.train.images,
        torch.arange(40) // 8,
    )
    assert trees.grow(tree, images[:16], labels[:16], ADAM) == 0
    assert trees.grow(tree, images[16:].numpy(), (labels[16:] - 2).tolist(), ADAM) == 1
    trees.save(tree, folder / "tree.safetensors")
    return tree, images, folder / "tree.safetensors"


def test_a_saved_tree_predicts_and_grows_as_the_original(grown):
    original, images, path = grown
    tree, loaded = copy.deepcopy(original), trees.load(path)
    tasks, labels = trees.predict(loaded, images)
    assert (tasks * 2 + labels == torch.arange(40) // 8).float().mean() > 0.9
    for task in (None, 0, 1):
        assert all(map(torch.equal, trees.predict(loaded, images, task), trees.predict(tree, images, task)))
    for each in (tree, loaded):
        trees.grow(each, images[:12, :1], [0, 1] * 6, ADAM)
    assert loaded.classes == [2, 3, 2] and same(loaded, tree)


def test_a_failed_task_leaves_the_tree_as_it_was(grown):
    tree = copy.deepcopy(grown[0])
    with pytest.raises(Diverged):
        trees.grow(tree, grown[1][:12], [0, 1] * 6, replace(ADAM, lr=1e38))
    assert same(tree, grown[0])


def test_bad_input_to_a_tree(grown, tmp_path):
    tree, images, path = grown
    content = path.read_bytes()
    for name, damaged, message in [
        ("cut", content[:-100], "damaged"),
        ("altered", content[:-4] + b"\1\2\3\4", "damaged"),
        ("newer", content.replace(b'"tree_format":"2"', b'"tree_format":"3"'), "format 3.*Update"),
        ("other", safetensors.torch.save({"a": torch.zeros(1)}), "not a saved tree"),
    ]:
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            trees.load(tmp_path / name)
    for call, message in [
        (lambda: trees.predict(tree, images, task=2), "no task 2.*0 to 1"),
        (lambda: trees.predict(tree, images, task=-1), "no task -1"),
        (lambda: trees.predict(tree, images.permute(0, 2, 3, 1)), r"\(40, 32, 32, 3\)"),
        (lambda: trees.predict(tree, images / 255), "uint8"),
        (lambda: trees.grow(tree, images[:2], [0, 2]), "every number from 0"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


class RunsCode:
    def __reduce__(self):
        return json.loads, ("{}",)


def test_weights_from_files(tmp_path):
    torch.save({"state_dict": {f"module.{k}": v for k, v in pretrained().items()}}, tmp_path / "wrapped.pth")
    assert same(weights.load(str(tmp_path / "wrapped.pth")), pretrained())
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "resnet34.pth")
    torch.save(RunsCode(), tmp_path / "code.pth")
    for name, message in [
        ("resnet34.pth", "not a ResNet-18"),
        ("code.pth", "more than tensors"),
        ("none.pth", "no weights"),
    ]:
        with pytest.raises(InputError, match=f"{message}.*timm/resnet18.a1_in1k, a file, or none"):
            weights.load(str(tmp_path / name))


def test_the_papers_weights_have_two_names_and_the_hub_stands_in_for_torchvisions_host(tmp_path, monkeypatch, capsys):
    def unreachable(*_):
        raise InputError("Could not download")

    safetensors.torch.save_file(pretrained(), tmp_path / "model.safetensors")
    on_hub = {"timm/resnet18.tv_in1k": tmp_path}
    monkeypatch.setattr(weights, "download", unreachable)
    monkeypatch.setattr(weights.huggingface_hub, "hf_hub_download", lambda name, file: on_hub[name] / file)
    assert same(weights.load(weights.PAPER), pretrained())
    assert "the same weights come from timm/resnet18.tv_in1k" in capsys.readouterr().err
    assert weights.short_name("timm/resnet18.tv_in1k") == weights.short_name("default") == "IMAGENET1K_V1"
