"""MLP-128 on Rotated MNIST in a plain loop that shares no code with the tables, under several readings of the paper.

python -m benchmarks.rotated_mnist [DATA_DIR]
"""

import sys

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.datasets import MNIST


def turned(split: MNIST, degrees: float, standardise: bool) -> tuple[Tensor, Tensor]:
    images = [Image.fromarray(image).rotate(degrees, Image.Resampling.BILINEAR) for image in split.data.numpy()]
    x = torch.from_numpy(np.stack([np.asarray(image) for image in images])).flatten(1) / 255
    return (x - 0.1307) / 0.3081 if standardise else x, split.targets


def learn(train: MNIST, test: MNIST, step: float = 22.5, epochs: int = 5, standardise: bool = True) -> str:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    tests, matrix = [turned(test, t * step, standardise) for t in range(5)], torch.zeros(5, 5)
    for t in range(5):
        x, y = turned(train, t * step, standardise)
        for index in (index for _ in range(epochs) for index in torch.randperm(len(y)).split(64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[index]), y[index]).backward()
            optimizer.step()
        for i, (x, y) in enumerate(tests[: t + 1]):
            matrix[t, i] = 100 * (net(x).argmax(1) == y).float().mean()
    forgetting = (matrix[:-1].amax(0) - matrix[-1])[:-1].mean()
    return f"{matrix[-1].mean():.1f} / {forgetting:.1f} / {matrix.diagonal().mean():.1f}"


def main() -> None:
    torch.set_num_threads(1)
    train, test = (MNIST(sys.argv[1] if sys.argv[1:] else "data", part, download=True) for part in (True, False))
    print("Average accuracy / forgetting / learning accuracy. Published: 70.8 / 31.5 / 96.0")
    print("our reading:", learn(train, test), flush=True)
    print("one epoch a task:", learn(train, test, epochs=1), flush=True)
    print("pixels in [0, 1]:", learn(train, test, standardise=False), flush=True)
    print("steps of 18°:", learn(train, test, step=18), flush=True)


if __name__ == "__main__":
    main()
