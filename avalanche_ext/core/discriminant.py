"""Linear discriminant analysis from sums, which needs no sample twice and no order among the classes."""

from collections.abc import Iterable, Sequence
from statistics import median_high

import torch
from torch import Tensor

from avalanche_ext.core.devices import on_solving_device

SHRINKAGE = 0.01
SHRINKAGE_FOR_FEW = 10
UNEVEN_FROM = 2  # A class counts as small if the median class is over this many times as large.
_STRIPE = 512


def summarise(batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[list[int], Tensor, Tensor, list[int]]:
    """Of features and classes: the classes, their means, the scatter around those means, and each class's size."""
    sums: dict[int, Tensor] = {}
    counts: dict[int, int] = {}
    gram = origin = None
    for features, classes in batches:
        if gram is None or origin is None:
            # Far from the origin, the scatter would be lost in rounding.
            gram, origin = features.new_zeros(features.shape[1], features.shape[1]), features.mean(0)
        features = features - origin
        for start in range(0, len(gram), _STRIPE):  # Only the upper half is read.
            gram[start : start + _STRIPE, start:].addmm_(features[:, start : start + _STRIPE].T, features[:, start:])
        for label in classes.unique().tolist():
            own = features[classes == label]
            sums[label], counts[label] = sums.get(label, 0) + own.sum(0), counts.get(label, 0) + len(own)
    assert gram is not None and origin is not None
    labels = sorted(sums)
    totals = torch.stack([sums[label] for label in labels])
    means = totals / totals.new_tensor([counts[label] for label in labels])[:, None]
    scatter = gram.addmm_(means.T, totals, alpha=-1)[_upper(len(gram), gram)]
    return labels, means + origin, scatter, [counts[label] for label in labels]


def solve(scatter: Tensor, rows: int, means: Tensor, counts: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Weights and biases that give each class's log-density, but for a term that all classes share.

    The mean of a few samples is noisy, and that noise moves it away from all of its class's future samples. So if a
    class is much smaller than the rest, we whiten less, and take the expected noise off each class's distance.
    """
    width, device = means.shape[1], means.device
    scatter, means = on_solving_device(scatter), on_solving_device(means)
    covariance = scatter.new_zeros(width, width).masked_scatter_(_upper(width, scatter), scatter / rows)
    # The second term serves classes whose samples are all alike.
    variance = covariance.diagonal().mean() + 1e-3 * means.square().mean() + 1e-12
    unevenness = max(0.0, 1 / min(counts) - UNEVEN_FROM / median_high(counts))
    ridge = (SHRINKAGE + SHRINKAGE_FOR_FEW * unevenness) * variance
    covariance.diagonal().add_(ridge)
    factor = torch.linalg.cholesky(covariance, upper=True)
    centre = means.mean(0)
    weights = torch.cholesky_solve((means - centre).T, factor, upper=True).T
    biases = -(weights * (means + centre)).sum(1) / 2
    if unevenness:
        biases += _whitened_spread(factor, ridge, rows - len(counts)) / (2 * means.new_tensor(counts))
    return weights.to(device), biases.to(device)


def _whitened_spread(factor: Tensor, ridge: Tensor, degrees_of_freedom: int) -> Tensor:
    """The squared whitened distance of a new sample from its class's true mean, by generalised cross-validation."""
    of_seen_samples = len(factor) - ridge * torch.cholesky_inverse(factor, upper=True).diagonal().sum()
    return of_seen_samples / (1 - of_seen_samples / max(1, degrees_of_freedom)).clamp(min=0.01)


def _upper(width: int, like: Tensor) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool, device=like.device).triu_()
