from typing import Any

from avalanche_ext.plugins.subnetworks import Subnetworks
from avalanche_ext.strategies.masking import MaskingStrategy


class WSN(MaskingStrategy):
    """Winning Subnetworks (Kang et al., 2022): a learnt mask per task, and weights that freeze once used.

    :param density: c, the share of each layer that a task uses.
    :param score_lr: the learning rate of the scores that choose the mask.
    """

    def __init__(self, *, density: float = 0.5, score_lr: float = 1e-2, **kwargs: Any) -> None:
        super().__init__(method=[Subnetworks(density, score_lr)], **kwargs)
