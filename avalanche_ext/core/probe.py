"""How well do features already predict a task's targets?"""

import torch
import torch.nn.functional as F
from torch import Tensor

from avalanche_ext.core.devices import precise

RIDGE = 0.5


def probe_error(features: Tensor, targets: Tensor) -> float:
    """Leave-one-out squared error of a ridge regression, as a share of the error of predicting the mean.

    It has a closed form, so it needs no training and no held-out samples.
    """
    if targets.dim() == 1 and not targets.is_floating_point():
        targets = F.one_hot(targets.unique(return_inverse=True)[1])
    y = precise(targets.reshape(len(targets), -1))
    y, x = y - y.mean(0), precise(features) - precise(features).mean(0)
    energy = x.square().sum()
    if not (0 < energy < torch.inf and y.any()):
        return 1.0
    x = x * (len(x) / energy).sqrt()
    if x.shape[1] < len(x):
        inner = x.T @ x
        inner.diagonal().add_(RIDGE)
        solved = torch.linalg.solve(inner, x.T)
        fitted, leverage = x @ (solved @ y), (x * solved.T).sum(1)
    else:
        outer = x @ x.T
        hat = torch.linalg.solve(outer + RIDGE * torch.eye(len(x), device=x.device), outer)
        fitted, leverage = hat @ y, hat.diagonal()
    left_out = (y - fitted) / (1 - leverage - 1 / len(x)).clamp(min=1e-6)[:, None]
    return float(left_out.square().sum() / y.square().sum())
