"""A linear classifier of CIFAR-10 on the tree's frozen backbone. It shares only the weights with the tables.

python -m benchmarks.tree_features FOLDER WEIGHTS    # FOLDER holds train/ and test/, with a folder for each class
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import datasets, models, transforms

from continual_tables.data import weights


def sample(folder: Path, count: int) -> tuple[Tensor, Tensor]:
    standardise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    images = datasets.ImageFolder(
        folder, transforms.Compose([transforms.Resize(64), transforms.ToTensor(), standardise])
    )
    x, y = next(iter(torch.utils.data.DataLoader(images, count, shuffle=True)))
    return x, y


@torch.no_grad()
def features(x: Tensor, norm: type[nn.Module], state: dict[str, Tensor] | None) -> Tensor:
    torch.manual_seed(0)
    net = models.resnet18(norm_layer=norm).eval()
    net.fc = nn.Identity()
    if state is not None:
        net.load_state_dict({key: state[key] for key in net.state_dict()})
    body = nn.Sequential(*list(net.children())[:6], net.layer3[0], nn.Flatten())
    return torch.cat([body(part) for part in x.split(100)])


def ridge_accuracy(train: Tensor, labels: Tensor, test: Tensor, answers: Tensor) -> float:
    mean, std = train.mean(0), train.std(0) + 1e-6
    train, test = (train - mean) / std, (test - mean) / std
    covariance = train.T @ train + len(train) * torch.eye(train.shape[1])
    head = torch.linalg.solve(covariance, train.T @ (nn.functional.one_hot(labels) - 0.1))
    return float(((test @ head).argmax(1) == answers).float().mean())


def main(folder: str, name: str) -> None:
    torch.manual_seed(0)
    (train, labels), (test, answers) = sample(Path(folder, "train"), 10_000), sample(Path(folder, "test"), 2_000)
    state = weights.load(name)
    for reading, norm, start in (
        ("pretrained, with BN", nn.BatchNorm2d, state),
        ("pretrained, with instance norm", nn.InstanceNorm2d, state),
        ("random, with instance norm", nn.InstanceNorm2d, None),
    ):
        found = [features(x, norm, start) for x in (train, test)]
        print(f"{reading}: {ridge_accuracy(found[0], labels, found[1], answers):.1%}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
