"""Linear discriminant analysis from sums, which needs no sample twice and no order among the classes."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_ext.core.devices import on_solving_device

MIN_SHRINKAGE, PRIOR_SAMPLES_PER_FEATURE, FOR_UNEVEN = 0.01, 0.5, 100
AMPLE_SAMPLES_PER_FEATURE = 5  # With more than this, the shrinkage falls faster.
MIN_SIGNAL = 0.05
MAX_LEAD = 20  # Means of few samples lie far apart by chance alone, so scores with larger leads are scaled down.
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


def whitened(scatter: Tensor, rows: int, means: Tensor) -> Tensor:
    """The means in a space where a new sample lies at a distance of about one from its class's true mean."""
    degrees_of_freedom, device, means = rows - len(means), means.device, on_solving_device(means)
    factor, ridge = _factor(scatter, rows, means, _shrinkage(means.shape[1], degrees_of_freedom, [1]))
    white = torch.linalg.solve_triangular(factor, means - means.mean(0), upper=True, left=False)
    return (white / _whitened_spread(factor, ridge, degrees_of_freedom).sqrt()).to(device)


def _factor(scatter: Tensor, rows: int, means: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """The upper Cholesky factor of the shrunk covariance, and what was added to that covariance's diagonal."""
    width, scatter = means.shape[1], on_solving_device(scatter)
    covariance = scatter.new_zeros(width, width).masked_scatter_(_upper(width, scatter), scatter / rows)
    # The second term serves classes whose samples are all alike.
    ridge = shrinkage * (covariance.diagonal().mean() + 1e-3 * means.square().mean() + 1e-12)
    covariance.diagonal().add_(ridge)
    return torch.linalg.cholesky(covariance, upper=True), ridge


def solve(scatter: Tensor, rows: int, means: Tensor, counts: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Weights and biases that give each class's log-density, but for a term that all classes share."""
    device, means = means.device, on_solving_device(means)
    degrees_of_freedom = max(1, rows - len(counts))
    shrinkage = _shrinkage(means.shape[1], degrees_of_freedom, counts)
    factor, ridge = _factor(scatter, rows, means, shrinkage)
    centre = means.mean(0)
    weights = torch.cholesky_solve((means - centre).T, factor, upper=True).T
    distances = (weights * (means - centre)).sum(1)
    if rows > len(counts):
        noise = _whitened_spread(factor, ridge, degrees_of_freedom) / means.new_tensor(counts)
    else:  # One sample a class shows no spread.
        noise = (distances.mean() / 2).expand_as(distances)
    kept = _kept_shares(distances, noise)
    # The first factor gives back the average variance, which the shrinkage has raised.
    weights = (1 + shrinkage) * kept[:, None] * weights
    biases = -weights @ centre - (1 + shrinkage) * kept.square() * distances / 2
    scale = (MAX_LEAD / _usual_lead(torch.addmm(biases, means, weights.T)).clamp(min=MAX_LEAD)).to(device)
    return scale * weights.to(device), scale * biases.to(device)


def _usual_lead(scores: Tensor) -> Tensor:
    """From each class's scores at each class's mean: by how much the median class leads its nearest rival."""
    if len(scores) == 1:
        return scores.new_zeros(())
    leads = scores.diagonal() - scores.clone().fill_diagonal_(-torch.inf).amax(1)
    return leads.sort().values[len(leads) // 2]


def _shrinkage(width: int, degrees_of_freedom: int, counts: Sequence[float]) -> float:
    """How far the covariance is pulled towards a sphere, as a multiple of the average variance.

    A covariance of few samples is noise. One that mostly large classes have shaped does not fit the small ones.
    """
    unevenness = fmean(1 / count for count in counts) - sum(counts) / sum(count**2 for count in counts)
    per_feature = degrees_of_freedom / width
    for_few = PRIOR_SAMPLES_PER_FEATURE / per_feature * min(1, AMPLE_SAMPLES_PER_FEATURE / per_feature)
    return max(MIN_SHRINKAGE, for_few) + FOR_UNEVEN * max(0, unevenness)


def _kept_shares(distances: Tensor, noise: Tensor) -> Tensor:
    """How much of each class's offset from the centre to believe, from its squared length and the noise in that.

    The noisier a mean, the nearer to the centre the true one lies (as in Ioffe, 2006), and the less its length says.
    """
    tiny = torch.finfo(distances.dtype).tiny
    signal = torch.maximum((distances - noise).mean(), MIN_SIGNAL * distances.mean()).clamp(min=tiny)
    reliability = signal / (signal + noise)
    return reliability * ((signal + noise) / distances.clamp(min=1e-6 * signal)) ** ((1 - reliability) / 2)


def left_out_ranks(rows: Tensor, places: Tensor, means: Tensor, counts: Sequence[int]) -> Tensor:
    """Where each row ranks its own class, `means[places]`, by the cosine. That class's mean is taken without the row,
    so a row that is alone in its class has no rank. `counts` are those of the first means.
    """
    sizes, centre = rows.new_tensor(counts)[places, None], means.mean(0)
    own = (sizes * means[places] - rows) / (sizes - 1).clamp(min=1)
    rows, own, means = (F.normalize(part - centre, dim=1) for part in (rows, own, means))
    is_nearer = (rows @ means.T > (rows * own).sum(1, keepdim=True)).scatter_(1, places[:, None], False)
    return 1.0 + is_nearer.sum(1)[sizes[:, 0] > 1]


def _whitened_spread(factor: Tensor, ridge: Tensor, degrees_of_freedom: int) -> Tensor:
    """The squared whitened distance of a new sample from its class's true mean, by generalised cross-validation."""
    of_seen_samples = len(factor) - ridge * torch.cholesky_inverse(factor, upper=True).diagonal().sum()
    return of_seen_samples / (1 - of_seen_samples / degrees_of_freedom).clamp(min=0.01)


def _upper(width: int, like: Tensor) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool, device=like.device).triu_()
