"""Which tasks' samples of a class come from one distribution? Their means differ by no more than chance explains."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from avalanche_ext.core.discriminant import whitened

# Squared distances between two means, as multiples of what chance would give.
MAX_FOR_A_CLASS = 5
MAX_FOR_A_TASK, SLACK = 1.2, 1.5  # for the median of its classes, which is less certain the fewer they are


class Pools(NamedTuple):
    means: Tensor
    counts: list[float]
    places: Tensor  # for each mean that was given, its pool
    shares: Tensor  # and its share of that pool's samples


def pooled(
    scatter: Tensor, rows: int, means: Tensor, counts: Sequence[float], keys: Sequence[tuple[int, int]]
) -> Pools:
    """`keys` has each mean's task and class, or is empty. A mean may join the nearest larger one of its class.

    One sample says little about where it came from, so a task's classes are also judged together.
    """
    sizes, by_class = means.new_tensor(counts), dict[int, list[int]]()
    for at in sorted(range(len(keys)), key=lambda at: -counts[at]):
        by_class.setdefault(keys[at][1], []).append(at)
    nearest: dict[int, tuple[float, int]] = {}
    by_task: dict[int, list[float]] = {}
    shared = [own for own in by_class.values() if len(own) > 1 and rows > len(means)]  # Single samples show no spread.
    white = whitened(scatter, rows, means) if shared else means
    for own in shared:
        centred, chance = white[own] - white[own[0]], 1 / sizes[own] + 1 / sizes[own, None]
        ratios = (torch.cdist(centred, centred).square() / chance).tolist()
        for rank, at in enumerate(own[1:], 1):
            nearest[at] = min(zip(ratios[rank][:rank], own, strict=False))
            by_task.setdefault(keys[at][0], []).append(nearest[at][0])
    alike = {task for task, own in by_task.items() if median(own) <= MAX_FOR_A_TASK + SLACK / len(own)}
    roots = list(range(len(means)))
    for at, (ratio, larger) in nearest.items():
        if ratio <= MAX_FOR_A_CLASS and keys[at][0] in alike:
            roots[at] = roots[larger]
    kept, places = torch.tensor(roots).unique(return_inverse=True)
    # On the CPU, since a GPU's index_add is not deterministic.
    totals = torch.zeros(len(kept)).index_add_(0, places, sizes.float().cpu())
    shares = sizes.float().cpu() / totals[places]
    joint = torch.zeros(len(kept), means.shape[1]).index_add_(0, places, shares[:, None] * means.float().cpu())
    return Pools(joint.to(means), totals.tolist(), places.to(means.device), shares.to(means))
