"""SupSup: Wortsman et al., "Supermasks in Superposition", NeurIPS 2020 (RAIVNLab/supsup).

The weights stay random: each has the sign that it was built with, and the size √(2 / inputs). A task learns only which
of them it uses. We depart from the paper as follows:

- A task also learns a head of its own, as in the later papers that compare with SupSup. The paper masks a random one.
- Masks are renewed every 8 steps, and stay fixed for the last fifth of a task, as our WSN's do.
- Without task labels it gets our router, and not the paper's search for the mask with the surest output.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from avalanche_ext import ContinualStrategy
from avalanche_ext.errors import InputError
from avalanche_ext.parts import Amount, CurrentTask, FitStatistics, Part, Role, Share, Subnetworks
from avalanche_ext.plugins import Arguments, MethodPlugin


def signed_constant(task: CurrentTask, name: str) -> tuple[Tensor, float]:
    """The fixed weight, and the size of its entries. Where it was built as zero, its signs are drawn."""
    initial = task.initial[name]
    drawn = torch.randn(initial.shape, generator=torch.Generator().manual_seed(initial.numel())).to(initial)
    is_layer = task.role(name) == Role.LAYER
    size = math.sqrt(2 / initial[0].numel()) if is_layer or not initial.any() else float(initial.abs().mean())
    return size * initial.where(initial != 0, drawn).sign(), size


class Supermasks(Subnetworks):
    def start(self, task: CurrentTask, name: str) -> tuple[Tensor, Tensor | None, Tensor]:
        """A new task draws a new mask, unless the user has frozen the layer."""
        weight, _ = signed_constant(task, name)
        source = [task.label] if task.returning else task.earlier[-1:] if name in task.frozen else []
        return weight, task.mask(source[0], name) if source else None, torch.ones_like(weight, dtype=torch.bool)

    def begin(self, task: CurrentTask) -> None:
        if task.pretrained:
            raise InputError("SupSup would replace this model's trained weights with random ones. Use WSN.")
        super().begin(task)

    def constrain_step(self, task: CurrentTask) -> None:
        super().constrain_step(task)
        self._undo_other_learning(task)

    def finish(self, task: CurrentTask) -> None:
        super().finish(task)
        self._undo_other_learning(task)

    def encode(self, task: CurrentTask) -> None:
        super().encode(task)
        for name in self.weights:
            task.keep_on_grid(name, *signed_constant(task, name))

    def _undo_other_learning(self, task: CurrentTask) -> None:
        """Biases and norm layers stay as they were built."""
        names = [name for name in task.names(Role.NORM, Role.OTHER) if name in task.initial]
        task.tensors.assign({name: task.initial[name] for name in names})


@dataclass(kw_only=True, eq=False, repr=False)
class SupSupArguments(Arguments):
    density: Share = 0.5
    score_lr: Amount = 0.03


@dataclass(kw_only=True, eq=False)
class SupSupPlugin(SupSupArguments, MethodPlugin):
    """SupSup as a plugin for Avalanche's own strategies. `SupSup` describes the arguments."""

    search = {"density": "0.1..0.7", "score_lr": "0.003..0.3"}

    def parts(self) -> list[Part]:
        return [Supermasks(self.density, self.score_lr), FitStatistics()]


@dataclass(kw_only=True, eq=False, repr=False)
class SupSup(SupSupArguments, ContinualStrategy):
    """Supermasks in Superposition (Wortsman et al., 2020): fixed random weights, and a learnt mask for each task.

    :param density: The share of each layer's weights that a task uses (c of Eq. 1).
    :param score_lr: The learning rate of the scores that choose a task's weights.
    """

    plugin_type = SupSupPlugin
