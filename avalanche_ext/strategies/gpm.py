from collections.abc import Sequence
from typing import Any

from avalanche_ext.core.plan import Policy, Role
from avalanche_ext.plugins.bases import Bases
from avalanche_ext.plugins.orthogonal import OrthogonalSteps
from avalanche_ext.strategies.base import ContinualStrategy


class GPM(ContinualStrategy):
    """Gradient Projection Memory (Saha, Garg and Roy, 2021): steps stay out of earlier tasks' input subspaces.

    :param energy: the share of a layer's input energy that its basis protects. A list gives one per layer.
    :param energy_step: added to `energy` after each task, up to 1.
    :param basis_samples: how many samples a task's bases are computed from.
    """

    policies = {Role.LAYER: Policy.PROJECTED, Role.NORM: Policy.FIRST_TASK}
    works_without_labels = True

    def __init__(
        self,
        *,
        energy: float | Sequence[float] = 0.97,
        energy_step: float = 0,
        basis_samples: int = 1000,
        **kwargs: Any,
    ) -> None:
        bases = Bases(energy, energy_step, basis_samples)
        super().__init__(method=[OrthogonalSteps(bases), bases], **kwargs)
