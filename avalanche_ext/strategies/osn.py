from typing import Any

from avalanche_ext.plugins.flat_minima import FlatMinima
from avalanche_ext.plugins.subnetworks import Subnetworks
from avalanche_ext.strategies.masking import MaskingStrategy


class OSN(MaskingStrategy):
    """Task-aware Orthogonal Sparse Network (Hu et al., 2024): WSN, with shared weights that learn in a null space.

    :param density: c, the share of each layer that a task uses.
    :param score_lr: the learning rate of the scores that choose the mask.
    :param shared_fraction: k, the share of earlier tasks' weights that may move. 0 is pruning alone; 1 is no partition.
    :param energy: ε of Eq. 12. None lets shared weights move without projection.
    :param basis_samples: how many samples of a task its null space is computed from.
    :param rho: ρ of Eq. 8. 0 switches sharpness-aware training off.
    :param mixup_weight: the weight of the loss on Eq. 9's mixed batch. 0 switches it off.
    :param mixup_alpha: γ of Eq. 9 is drawn from Beta(alpha, alpha).
    """

    def __init__(
        self,
        *,
        density: float = 0.5,
        score_lr: float = 1e-2,
        shared_fraction: float = 0.1,
        energy: float | None = 0.99,
        basis_samples: int = 1000,
        rho: float = 0.05,
        mixup_weight: float = 0.1,
        mixup_alpha: float = 20.0,
        **kwargs: Any,
    ) -> None:
        subnetworks = Subnetworks(density, score_lr, shared_fraction, energy, basis_samples)
        super().__init__(method=[subnetworks, FlatMinima(subnetworks, rho, mixup_weight, mixup_alpha)], **kwargs)
