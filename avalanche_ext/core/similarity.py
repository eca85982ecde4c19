"""STIL's detector of similar tasks (Algorithm 1) and its similarity loss (Eq. 9)."""

import math
from collections.abc import Sequence

import ot
import torch
from torch import Tensor

from avalanche_ext.arguments import MIN_KEPT_SAMPLES

# In few dimensions the halves of a sample lie so close that a ratio to their distance would be mostly noise.
MIN_WITHIN_SHARE = 0.3


def wasserstein(a: Tensor, b: Tensor) -> float:
    """The squared 2-Wasserstein distance between the rows of `a` and of `b`, each of equal mass."""
    if a.shape[1] != b.shape[1]:
        return math.inf
    centre = a.mean(0)  # Squares of uncentred features would cancel in float32.
    cost = torch.cdist(a - centre, b - centre).cpu().double().square().numpy()
    scale = float(cost.max())
    return scale * float(ot.emd2([], [], cost / scale)) if 0 < scale < math.inf else scale


def calibrated_distance(a: Tensor, b: Tensor) -> float:
    """How much further apart two samples are than two halves of one: about 0 for equal distributions, at any scale."""
    half = min(len(a), len(b)) // 2
    if 2 * half < MIN_KEPT_SAMPLES:
        return math.inf
    a1, a2, b1, b2 = a[:half], a[half : 2 * half], b[:half], b[half : 2 * half]
    between = wasserstein(a1, b1) + wasserstein(a2, b2)
    within = wasserstein(a1, a2) + wasserstein(b1, b2)
    unmatched = 2 * float(a.var(0).sum() + b.var(0).sum())  # what `within` would be if rows were paired at random
    unit = max(within, MIN_WITHIN_SHARE * unmatched)
    # Constant features, as after dead units, are no evidence of similarity.
    return (between - within) / unit if within > 0 else math.inf


def printed_rule(original: Sequence[float], learning: Sequence[float], threshold: float) -> list[bool]:
    """Algorithm 1, line 14, on each earlier task's distance in the original and in the learning model."""

    def shares(distances: Sequence[float]) -> list[float]:
        total = sum(filter(math.isfinite, distances)) or 1.0
        return [distance / total for distance in distances]

    return [0 < before - now < threshold for before, now in zip(shares(original), shares(learning), strict=True)]


def similarity_loss(weight: Tensor, basis: Tensor, subspaces: Sequence[Tensor]) -> Tensor:
    """The mean over chosen tasks j of -log((1 + cos) / 2), cos being the mean row-wise cosine of WBBᵀ and WS_jS_jᵀ.

    Each subspace S_j must lie in B, so that a row's cosine is ‖w S_j‖ / ‖w B‖.
    """
    rows = weight.reshape(len(basis), -1, basis.shape[1]).to(basis.dtype)
    whole = (rows @ basis).norm(dim=-1).clamp(min=1e-12)
    cosines = torch.stack([((rows @ part).norm(dim=-1) / whole).mean() for part in subspaces])
    return -((1 + cosines) / 2).log().mean()
