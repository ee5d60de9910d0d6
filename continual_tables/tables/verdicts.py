"""Whether our runs agree with a published row, and whether they bear out a claim. All values are in percent."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, stdev

import numpy as np

from common import Published

CLOSE = 2.0  # points within which a row matches
ONE_SEED_SPREADS, ONE_SEED_POINTS = 4, 3.0  # one seed decides only beyond both
PAPER_SEEDS = 5


@cache
def _student(freedom: int) -> float:
    """The two-sided 95% point of Student's t. With t = √freedom · tan θ, the density of θ is cos^(freedom − 1) θ."""
    angles = np.linspace(0, math.atan(13 / freedom**0.5), 20_001)  # the point is below 13 at any freedom
    density = np.cos(angles) ** (freedom - 1)
    area = np.concatenate([[0], np.cumsum((density[1:] + density[:-1]) / 2 * angles[1])])
    whole = math.sqrt(math.pi) / 2 * math.exp(math.lgamma(freedom / 2) - math.lgamma((freedom + 1) / 2))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * whole, area, angles))


def margin(values: Sequence[float]) -> float:
    """Half the width of the 95% interval of the mean."""
    return _student(len(values) - 1) * stdev(values) / math.sqrt(len(values))


def one_seed_margin(spread: float | None) -> float:
    return max(ONE_SEED_POINTS, ONE_SEED_SPREADS * (spread or 0))


def seed_spread(published: Published | None, metric: str) -> float | None:
    """The ± that Architecture Matters gives for learning accuracy is over tasks, so average accuracy's ± is used."""
    value = getattr(published, "average_accuracy" if metric == "learning_accuracy" else metric, None)
    return value[1] if value else None


def forced_forgetting(published: Published | None, tasks: int) -> float | None:
    """The least forgetting that a published row's accuracies allow, if its own is below that. All are rounded."""
    if not (published and published.learning_accuracy and published.forgetting) or tasks < 2:
        return None
    least = (published.learning_accuracy[0] - published.average_accuracy[0] - 0.1) * tasks / (tasks - 1)
    return least if published.forgetting[0] + 0.05 < least else None


def judge_value(values: Sequence[float], mean: float, spread: float | None) -> str:
    gap = abs(fmean(values) - mean)
    if len(values) == 1:
        return "differs" if gap > one_seed_margin(spread) else "undecided"
    if gap <= CLOSE:
        return "matches"
    theirs = 2 * stdev(values) if spread is None else _student(PAPER_SEEDS - 1) * spread / math.sqrt(PAPER_SEEDS)
    return "differs" if gap > math.hypot(margin(values), theirs) else "undecided"


def judge_row(ours: dict[str, Sequence[float]], published: Published) -> str:
    """A row differs if any number does, and matches if all do."""
    numbers = {metric: value for metric in ours if ours[metric] and (value := getattr(published, metric, None))}
    found = {judge_value(ours[metric], mean, seed_spread(published, metric)) for metric, (mean, _) in numbers.items()}
    return next(verdict for verdict in ("differs", "undecided", "matches") if verdict in found)


def judge_claim(
    differences: Sequence[float], spread: float | None, images: int, within: float | None = None, percent: bool = True
) -> str:
    """`differences` are the higher row less the lower, seed by seed, and `images` counts a run's test images.

    Of a number that is no `percent`, only the seeds tell how much it varies.
    """
    mean = fmean(differences)
    if percent:
        chance = 200 * math.sqrt(0.5 / images)  # two standard errors, at most, of a difference of two accuracies
        doubt = max(chance, margin(differences) if len(differences) > 1 else one_seed_margin(spread))
    else:
        doubt = margin(differences) if len(differences) > 1 else math.inf
    support = mean if within is None else within - abs(mean)
    return "holds" if support > doubt else "fails" if support < -doubt else "undecided"
