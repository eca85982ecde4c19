"""Linear discriminant analysis from sums, which needs no sample twice and no order among the classes."""

from collections.abc import Iterable

import torch
from torch import Tensor

from avalanche_ext.core.devices import on_solving_device

SHRINKAGE = 0.01
_STRIPE = 512


def summarise(batches: Iterable[tuple[Tensor, Tensor]]) -> tuple[list[int], Tensor, Tensor, int]:
    """Of features and classes: the classes, their means, the scatter around those means, and the number of rows."""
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
    return labels, means + origin, gram.addmm_(means.T, totals, alpha=-1)[_upper(len(gram), gram)], sum(counts.values())


def solve(scatter: Tensor, rows: int, means: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and biases that give each class's log-density, but for a term that all classes share."""
    width, device = means.shape[1], means.device
    scatter, means = on_solving_device(scatter), on_solving_device(means)
    covariance = scatter.new_zeros(width, width).masked_scatter_(_upper(width, scatter), scatter / rows)
    # The second term serves classes whose samples are all alike.
    variance = covariance.diagonal().mean() + 1e-3 * means.square().mean() + 1e-12
    covariance.diagonal().add_(SHRINKAGE * variance)
    factor = torch.linalg.cholesky(covariance, upper=True)
    centre = means.mean(0)
    weights = torch.cholesky_solve((means - centre).T, factor, upper=True).T
    return weights.to(device), -(weights * (means + centre)).sum(1).to(device) / 2


def _upper(width: int, like: Tensor) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool, device=like.device).triu_()
