"""ResNet-18's first 100 steps on five CIFAR-100 classes, in a plain loop that shares only the reader with the tables.

python -m benchmarks.resnet_start [DATA_DIR]
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision.models import resnet18

from continual_tables.data.readers import read_cifar


def start(x: Tensor, y: Tensor, gap: bool = False, lr: float = 0.05, zeros: bool = False) -> str:
    torch.manual_seed(0)
    body, head = resnet18(zero_init_residual=zeros), nn.Linear(512 if gap else 512 * 4 * 4, 5)
    body.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    body.maxpool = body.avgpool = body.fc = nn.Identity()
    net = nn.ModuleList([body, head])
    for weight in (p for p in net.parameters() if p.dim() > 1):
        scale = weight[0].numel() ** -0.5
        nn.init.trunc_normal_(weight, std=scale, a=-2 * scale, b=2 * scale)
    nn.init.zeros_(head.bias)
    if zeros:
        nn.init.zeros_(head.weight)
    optimizer = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.8, weight_decay=1e-4)
    losses, active = [], []
    for index in torch.randperm(len(y)).split(8)[:100]:
        maps = body(x[index]).view(8, 512, 4, 4)
        loss = nn.functional.cross_entropy(head(maps.mean((2, 3)) if gap else maps.flatten(1)), y[index])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        active.append((maps > 0).float().mean().item())
    return f"{max(losses):.0f}; {active[0]:.1%}; {active[-1]:.1%}"


def main() -> None:
    torch.set_num_threads(1)
    images, labels, _ = read_cifar("cifar100", Path(sys.argv[1] if sys.argv[1:] else "data"))[0]
    x, y = torch.from_numpy(images[labels < 5]) / 255, torch.from_numpy(labels[labels < 5]).long()
    print("The highest loss; the share of the last map that is above zero at the first step; and at the last")
    print("with GAP:", start(x, y, gap=True), flush=True)
    print("without GAP:", start(x, y), flush=True)
    print("without GAP, the head and each block's last BN scale from zero:", start(x, y, zeros=True), flush=True)
    for lr in (0.01, 0.001):
        print(f"without GAP, at rate {lr}:", start(x, y, lr=lr), flush=True)


if __name__ == "__main__":
    main()
