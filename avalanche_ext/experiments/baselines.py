"""Avalanche's Naive, EWC, LwF and GEM on the loop that our strategies use, with what keeps them from running fixed."""

from typing import Any

import numpy as np
import torch
from avalanche import training
from avalanche.models import MultiTaskModule
from avalanche.training.plugins import EWCPlugin, GEMPlugin, LwFPlugin
from scipy.optimize import nnls
from torch import Tensor

from avalanche_ext.core.tree import stored_bytes
from avalanche_ext.errors import DivergedError
from avalanche_ext.training.loop import Loop

GEM_RIDGE = 1e-3  # as in Avalanche


class Naive(Loop, training.Naive):
    pass


class EWC(Loop, training.EWC):
    pass


class LwF(Loop, training.LwF):
    def _after_training_exp(self, **kwargs: Any) -> None:
        super()._after_training_exp(**kwargs)
        if not isinstance(self.model, MultiTaskModule):
            # With one head, Avalanche distils only the classes filed under task 0.
            seen = next(p for p in self.plugins if isinstance(p, LwFPlugin)).lwf.prev_classes_by_task
            seen[0] = set().union(*seen.values())


class GEM(Loop, training.GEM):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for index, plugin in enumerate(self.plugins):
            if type(plugin) is GEMPlugin:
                self.plugins[index] = LeastSquaresGEMPlugin(plugin.patterns_per_experience, plugin.memory_strength)


class LeastSquaresGEMPlugin(GEMPlugin):
    """Avalanche hard-codes the solver quadprog, which is GPL and not always installed."""

    def solve_quadprog(self, g: Tensor) -> Tensor:
        """Minimise ½vᵀPv + (Gg)ᵀv over v ≥ margin. With P = RᵀR that is a non-negative least squares in v - margin."""
        memories, gradient = self.G.double(), g.double()
        gram = (memories @ memories.T).cpu().numpy() + GEM_RIDGE * np.eye(len(memories))
        linear = (memories @ gradient).cpu().numpy() + self.memory_strength * gram.sum(1)
        if not np.isfinite(linear).all():
            raise DivergedError("Training diverged: GEM's gradients are not finite. Lower the learning rate.")
        values, vectors = np.linalg.eigh(gram)  # Cholesky fails where large gradients swamp the ridge.
        roots = np.sqrt(values.clip(min=GEM_RIDGE))
        excess, _ = nnls(roots[:, None] * vectors.T, -(vectors.T @ linear) / roots)
        return (torch.from_numpy(excess + self.memory_strength).to(memories) @ memories + gradient).float()


def stored_sizes(strategy: Any) -> tuple[int, int | None]:
    """Inference and training bytes of one of Avalanche's strategies. What another plugin keeps is unknown."""
    model = stored_bytes(dict(strategy.model.state_dict()))
    if not isinstance(strategy, Loop):
        return model, None
    kept: list[Any] = []
    for plugin in strategy.plugins:
        if isinstance(plugin, EWCPlugin):
            tasks = (*plugin.saved_params.values(), *plugin.importances.values())
            kept += [value.data for task in tasks for value in task.values()]
        elif isinstance(plugin, GEMPlugin):
            kept += [plugin.memory_x, plugin.memory_y]
    # Between tasks, LwF's teacher is the model itself.
    return model, model + stored_bytes(kept)
