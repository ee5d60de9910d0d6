"""The numbers that sum up an accuracy matrix, in percent."""

from collections.abc import Sequence
from statistics import fmean


def average_accuracy(accuracy: Sequence[Sequence[float]]) -> float:
    """`accuracy[t][i]` is task i after learning task t."""
    return fmean(accuracy[-1])


def learning_accuracy(accuracy: Sequence[Sequence[float]]) -> float:
    return fmean(row[-1] for row in accuracy)


def forgetting(accuracy: Sequence[Sequence[float]]) -> float:
    """How far each task but the last ends below its best earlier accuracy. One task has nothing to forget."""
    drops = [max(row[i] for row in accuracy[i:-1]) - accuracy[-1][i] for i in range(len(accuracy) - 1)]
    return fmean(drops) if drops else 0.0


def backward_transfer(accuracy: Sequence[Sequence[float]]) -> float:
    """How far each task but the last ends above its accuracy when it was learned."""
    gains = [accuracy[-1][i] - accuracy[i][i] for i in range(len(accuracy) - 1)]
    return fmean(gains) if gains else 0.0


def final_accuracy(accuracy: Sequence[Sequence[float]], sizes: Sequence[int]) -> float:
    """Over all test images, of which task i has `sizes[i]`."""
    return fmean(accuracy[-1], sizes[: len(accuracy[-1])])


def incremental_accuracy(accuracy: Sequence[Sequence[float]], sizes: Sequence[int]) -> float:
    """The mean, over every task and the first too, of the accuracy on all test images seen by then."""
    return fmean(final_accuracy([row], sizes) for row in accuracy)
