from typing import Any

from avalanche_ext.core.plan import Policy, Role
from avalanche_ext.plugins.flat_minima import FlatMinima
from avalanche_ext.plugins.rounded_changes import RoundedChanges
from avalanche_ext.plugins.starts import BestStart
from avalanche_ext.plugins.subnetworks import Subnetworks
from avalanche_ext.strategies.base import ContinualStrategy


class OSNPlus(ContinualStrategy):
    """Our extension of OSN, not the paper's method: a task keeps its own rounded values of the weights it shares,
    so it needs no null space. Later training changes no logit of a finished task.

    :param task_bytes: the most that a task may add to `inference_bytes`. By default, its mask and 4 bits per weight.
    :param forward_transfer: False starts every task from the initial weights.
    :param shared_fraction: k, the share of the inherited weights that the task may change.

    The other arguments are OSN's.
    """

    policies = {Role.LAYER: Policy.MASKED_ROUNDED, Role.MATRIX: Policy.MASKED_ROUNDED, Role.HEAD: Policy.ROUNDED}

    def __init__(
        self,
        *,
        task_bytes: int | None = None,
        forward_transfer: bool = True,
        density: float = 0.8,
        score_lr: float = 1e-2,
        shared_fraction: float = 1.0,
        rho: float = 0.05,
        mixup_weight: float = 0.1,
        mixup_alpha: float = 20.0,
        **kwargs: Any,
    ) -> None:
        subnetworks = Subnetworks(density, score_lr, shared_fraction)
        flat_minima = FlatMinima(subnetworks, rho, mixup_weight, mixup_alpha)
        method = [BestStart(forward_transfer), subnetworks, flat_minima, RoundedChanges(task_bytes)]
        super().__init__(method=method, **kwargs)
