"""OSN: Hu et al., "Task-aware Orthogonal Sparse Network for Exploring Shared Knowledge in Continual Learning",
ICML 2024 (https://proceedings.mlr.press/v235/).

Each task uses a sparse subnetwork. The weights that earlier tasks use are frozen, except the most important ones, which
go on learning in the null space of those tasks' inputs. M is the union of the earlier tasks' masks, m marks the shared
weights in it, and P projects onto the null space.

Algorithm 1, for each task, with the hook of Avalanche that runs each step. The first task needs only 4 and 6 (line 5).

1. before_training_exp  Mark the most important share k of M as shared (Eq. 3).                     partition.py
2. before_forward       Mix the batch (Eq. 9), and step uphill by ρ (Eq. 8).                        flat_minima.py
3. before_backward      Set up P (Eq. 10 to 12), and add the mixed batch's loss.        partition.py, null_space.py
   after_backward       Step back down, keeping the gradient from uphill.                           flat_minima.py
4. after_update         Learn the mask: the top share c of each layer (Eq. 1).                      masks.py
5. after_update         Free weights take the optimizer's step (Eq. 2 and 7). Shared weights take its projection by P
                        (Eq. 6). The others stay.                                                   partition.py
6. after_training_exp   Store the mask, Huffman-coded, and add the task's inputs to X̄ (Eq. 10).
                                                                                        masks.py, null_space.py

The paper gives no c, k, ρ, γ or ε, so the defaults are ours. tests/reference/osn.py is the algorithm in plain PyTorch.
We depart from the paper as follows:

- Lemma 3.1 does not hold under masks, so a finished task also keeps its outputs along its strongest input directions
  (kept_directions.py). `kept_directions=0` is the paper as printed.
- Eq. 1 does not say how a mask is found. As in WSN, each weight has a score that learns by the straight-through
  gradient. The mask is fixed for the last fifth of a task.
- Eq. 6 projects the step that the optimizer really took, and not the gradient, since Adam would leave the null space.
- Eq. 12 compares norms, and `energy` compares their squares. So the paper's ε is `energy = 1 - (1 - ε)²`.
- The mixed batch's loss has a weight of its own, `mixup_weight`.
- For speed, Eq. 1 and 6 are applied every 8 steps, to the sum of those steps (fast_masks.py).
"""

from dataclasses import dataclass
from typing import Annotated, Unpack

from avalanche_ext.arguments import SHARE, Amount, Count, CountOrZero, Share, ShareOrZero, or_none
from avalanche_ext.engine.part import Part
from avalanche_ext.hosts.plugin import MethodPlugin
from avalanche_ext.hosts.strategy import CommonArguments, ContinualStrategy
from avalanche_ext.methods.osn.flat_minima import FlatMinima, MixupAlpha
from avalanche_ext.methods.osn.kept_directions import KeptDirections
from avalanche_ext.methods.osn.masks import SharedSubnetworks, capacity
from avalanche_ext.methods.osn.null_space import OldInputs
from avalanche_ext.methods.osn.partition import Partition


@dataclass(kw_only=True, eq=False)
class OSNPlugin(MethodPlugin):
    """OSN as a plugin for Avalanche's own strategies. `OSN` describes the arguments."""

    density: Share = 0.5
    score_lr: Amount = 0.01
    shared_fraction: ShareOrZero = 0.1
    energy: Annotated[float | None, or_none(SHARE)] = 0.99
    basis_samples: Count = 1000
    kept_directions: CountOrZero = 16
    rho: Amount = 0.05
    mixup_weight: Amount = 0.1
    mixup_alpha: MixupAlpha = 20.0
    ascent_every: Count = 1

    def parts(self) -> list[Part]:
        shares = self.shared_fraction > 0
        inputs = OldInputs(self.energy, self.basis_samples) if shares and self.energy else None
        keeps_directions = shares and self.kept_directions > 0
        masks = SharedSubnetworks(self.density, self.score_lr, inputs is not None, keeps_directions)
        parts: list[Part] = [masks] if inputs is None else [inputs, masks]
        if shares:
            parts.append(Partition(masks, self.shared_fraction, inputs, moves_finished_tasks=True))
        if self.rho or self.mixup_weight:
            parts.append(FlatMinima.of(self, masks, on_first_task=False))
        if keeps_directions:
            parts.append(KeptDirections(self.kept_directions, self.basis_samples, inputs))
        return parts

    def capacity(self) -> float:
        partition = self._parts.find(Partition) if self.shared_fraction else None
        return capacity(self._finished.store.masks, partition.fraction_of if partition else lambda _: 0)


class OSN(ContinualStrategy):
    """Sparse subnetworks whose shared weights learn in the old tasks' null space (Hu et al., 2024).

    :param density: The share of each layer's weights that a task uses (c of Eq. 1).
    :param score_lr: The learning rate of the scores that choose a task's weights.
    :param shared_fraction: Of the weights that earlier tasks use, the share whose steps count (k of Eq. 3). The
        projection then spreads those steps over the whole layer.
    :param energy: The share of earlier tasks' input energy that shared weights must not disturb (Eq. 12). `None` lets
        them move freely.
    :param basis_samples: How many of a task's samples its input directions are measured on.
    :param kept_directions: Our addition: at each layer, a finished task keeps its outputs along this many of its
        strongest input directions, where later tasks then cannot change it. 0 is the paper as printed.
    :param rho: How far uphill the gradient is taken, to find flat minima (ρ of Eq. 8). 0 saves a pass per step.
    :param mixup_weight: The weight of the loss on mixed pairs of samples (Eq. 9). 0 switches it off.
    :param mixup_alpha: Pairs are mixed in a proportion drawn from Beta(alpha, alpha).
    :param ascent_every: Our shortcut, not the paper's: go uphill and mix samples only at one step in this many.
    """

    plugin_type = OSNPlugin
    method: OSNPlugin

    def __init__(
        self,
        *,
        density: float = 0.5,
        score_lr: float = 0.01,
        shared_fraction: float = 0.1,
        energy: float | None = 0.99,
        basis_samples: int = 1000,
        kept_directions: int = 16,
        rho: float = 0.05,
        mixup_weight: float = 0.1,
        mixup_alpha: float = 20.0,
        ascent_every: int = 1,
        **common: Unpack[CommonArguments],
    ) -> None:
        super().__init__(method_arguments=locals(), **common)

    def capacity(self) -> float:
        """The paper's CAP: the frozen weights and the coded masks, as a share of all float32 weights."""
        return self.method.capacity()
