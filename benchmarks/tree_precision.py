"""How far bf16 moves the first gradient of a tree's root, on 128 images of five CIFAR-100 classes.

python -m benchmarks.tree_precision [DATA_DIR]
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import normalize

from common import IMAGENET_MEAN, IMAGENET_STD
from continual_tables.data import weights
from continual_tables.data.readers import read_cifar
from models import Tree


def gradient(tree: Tree, x: Tensor, y: Tensor, bf16: bool = False) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = F.cross_entropy(tree.logits(x, 0), y)
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(tree.nodes.parameters()))])


def main() -> None:
    torch.set_num_threads(1)
    images, labels, _ = read_cifar("cifar100", Path(sys.argv[1] if sys.argv[1:] else "data"))[0]
    x, y = torch.from_numpy(images[labels < 5][:128]) / 255, torch.from_numpy(labels[labels < 5][:128]).long()
    x = normalize(F.interpolate(x, 64, mode="bilinear"), IMAGENET_MEAN, IMAGENET_STD)
    pretrained = weights.load("timm/resnet18.tv_in1k")
    print("The distance from fp32's gradient, over its length: in bf16; in fp32 with only the images rounded to bf16")
    for name, batch_norm in (("instance norm", False), ("BN", True)):
        torch.manual_seed(0)
        tree = Tree((3, 64, 64), [5], pretrained, batch_norm, drop=0)
        tree.grow(5)
        exact = gradient(tree, x, y)
        others = gradient(tree, x, y, bf16=True), gradient(tree, x.bfloat16().float(), y)
        print(f"{name}:", "; ".join(f"{(other - exact).norm() / exact.norm():.0%}" for other in others), flush=True)


if __name__ == "__main__":
    main()
