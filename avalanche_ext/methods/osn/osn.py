"""OSN: Hu et al., "Task-aware Orthogonal Sparse Network for Exploring Shared Knowledge in Continual Learning",
ICML 2024 (https://proceedings.mlr.press/v235/).

Each task uses a sparse subnetwork. Of the weights that earlier tasks use, only the most important ones go on taking
steps, in the null space of those tasks' inputs X̄. M is the union of the earlier tasks' masks, m marks the shared
weights in it, and P projects onto the null space.

The method is a list of parts, each of which overrides a few phases of a task. engine/part.py lists the phases in order.
The last one, `release`, also runs before the first task, so a part creates its attributes there.

Algorithm 1, for each task. Each step names Avalanche's hook, and then the file and the phase that run at that point.
The first task needs only steps 5 and 6 (line 5).

1. before_training_exp -> masks.py: begin -> partition.py: share, eq3_importance
   Mark the most important share k of M as shared (Eq. 3).
2. before_forward -> flat_minima.py: before_step
   Mix the batch (Eq. 9), and step uphill by ρ (Eq. 8). After the backward pass, `constrain_gradient` steps back down.
3. before_backward -> partition.py: before_backward, and flat_minima.py: shape_loss
   Set up P (Eq. 10 to 12, in null_space.py), and add the mixed batch's loss.
4. after_update -> masks.py: constrain_step -> partition.py: update, eq6_projected_step
   Free weights take the optimizer's step (Eq. 2 and 7), and the frozen weights' steps are dropped. The shared weights'
   steps are multiplied by P (Eq. 6), which makes them orthogonal to old inputs (Eq. 4) and spreads them over the layer.
5. after_update -> masks.py: constrain_step
   Renew the mask, which is the top share c of each layer (Eq. 1).
6. after_training_exp -> masks.py: encode, and null_space.py: after_storing
   Store the mask, Huffman-coded, and add the task's inputs to X̄.

The paper gives no c, k, ρ, γ or ε, so the defaults are ours. tests/reference/osn.py is the algorithm in plain PyTorch.
We depart from the paper, or fill its gaps, as follows:

- Lemma 3.1 (Eq. 5) does not hold under masks, so a finished task also keeps its outputs along its strongest input
  directions (kept_directions.py). `kept_directions=0` switches this addition off.
- Eq. 1 does not say how a mask is found. As in WSN, each weight has a score that learns by the straight-through
  gradient. Only weights inside the task's mask take steps, and the mask is fixed for the last fifth of a task.
- A task starts from the last task's mask. Scores span the same range in every layer, and the threshold for the top c is
  estimated from a sample of them until the mask is fixed.
- Eq. 3's warm-up takes the gradient on 512 samples, and trains nothing.
- Eq. 6 projects the step that the optimizer really took, and not the gradient, since Adam would leave the null space.
- Eq. 9's γ is drawn from a Beta distribution at each step, and the mixed batch's loss has a weight of its own. Token
  ids are not mixed. `ascent_every` is our shortcut for Eq. 8 and 9, and is off by default.
- We read X̄ in Eq. 11 and 12 as the matrix of inputs, and not as their covariance. Eq. 12 then compares norms, and
  `energy` compares their squares. To use an ε of the paper, pass `energy = 1 - (1 - ε)²`.
- Eq. 12 counts the energy about each task's mean and without outsized columns, and all tasks weigh alike in X̄.
  `centred=False` is as printed.
- Eq. 6 and Eq. 1 are applied every 8 steps, to the sum of those steps (fast_masks.py). That is quicker, and learns no
  less. No finished task reads the weights in between.
- A task's running statistics are fitted to its final weights.
- A stream without task labels gets our router, unless `infer_task=False`.
"""

from dataclasses import dataclass
from typing import Annotated

from avalanche_ext.arguments import SHARE, Amount, Count, CountOrZero, Flag, Positive, Share, ShareOrZero, or_none
from avalanche_ext.engine.part import Part
from avalanche_ext.hosts.plugin import Arguments, MethodPlugin
from avalanche_ext.hosts.strategy import ContinualStrategy
from avalanche_ext.methods.osn.flat_minima import FlatMinima
from avalanche_ext.methods.osn.kept_directions import KeptDirections
from avalanche_ext.methods.osn.masks import MASK_SEARCH, SharedSubnetworks, capacity
from avalanche_ext.methods.osn.null_space import OldInputs
from avalanche_ext.methods.osn.partition import Partition
from avalanche_ext.methods.statistics import FitStatistics


@dataclass(kw_only=True, eq=False, repr=False)
class OSNArguments(Arguments):
    density: Share = 0.5
    score_lr: Amount = 0.01
    shared_fraction: ShareOrZero = 0.8
    energy: Annotated[float | None, or_none(SHARE)] = 0.99
    centred: Flag = True
    basis_samples: Count = 1000
    kept_directions: CountOrZero = 16
    rho: Amount = 0.05
    mixup_weight: Amount = 0.1
    mixup_alpha: Positive = 20.0
    ascent_every: Count = 1


@dataclass(kw_only=True, eq=False)
class OSNPlugin(OSNArguments, MethodPlugin):
    """OSN as a plugin for Avalanche's own strategies. `OSN` describes the arguments."""

    search = MASK_SEARCH
    departures = {"rho": [0], "mixup_weight": [0], "shared_fraction": [0, 1], "energy": [None]}
    additions = {"centred": {"centred": False}, "kept directions": {"kept_directions": 0}}

    def parts(self) -> list[Part]:
        shares = self.shared_fraction > 0
        inputs = OldInputs(self.energy, self.basis_samples, self.centred) if shares and self.energy else None
        keeps_directions = shares and self.kept_directions > 0
        partition = Partition(self.shared_fraction, inputs, moves_finished_tasks=True) if shares else None
        masks = SharedSubnetworks(self.density, self.score_lr, partition, keeps_directions)
        parts: list[Part] = [part for part in (inputs, partition, masks) if part is not None]
        if self.rho or self.mixup_weight:
            parts.append(FlatMinima.of(self, masks, on_first_task=False))
        parts.append(FitStatistics())
        if keeps_directions:
            parts.append(KeptDirections(self.kept_directions, self.basis_samples, inputs))
        return parts

    def capacity(self) -> float:
        partition = self._parts.find(Partition) if self.shared_fraction else None
        return capacity(self._committed().store.masks, partition.fraction_of if partition else lambda _: 0)


@dataclass(kw_only=True, eq=False, repr=False)
class OSN(OSNArguments, ContinualStrategy):
    """Sparse subnetworks whose shared weights learn in the old tasks' null space (Hu et al., 2024).

    :param density: The share of each layer's weights that a task uses (c of Eq. 1).
    :param score_lr: The learning rate of the scores that choose a task's weights.
    :param shared_fraction: Of the weights that earlier tasks use, the share whose steps count (k of Eq. 3). The
        projection then spreads those steps over the whole layer.
    :param energy: The share of earlier tasks' input energy that shared weights must not disturb (Eq. 12). `None` lets
        them move freely.
    :param centred: Our rule: `energy` is a share of the inputs' variance, so that their mean cannot fill it, and all
        tasks count alike. `False` counts the energy about zero, as the paper does, and needs normalised inputs.
    :param basis_samples: How many of a task's samples its input directions are measured on.
    :param kept_directions: Our addition: at each layer, a finished task keeps its outputs along this many of its
        strongest input directions, where later tasks then cannot change it. 0 leaves it out, as the paper does.
    :param rho: How far uphill the gradient is taken, to find flat minima (ρ of Eq. 8). 0 saves a pass per step.
    :param mixup_weight: The weight of the loss on mixed pairs of samples (Eq. 9). 0 switches it off.
    :param mixup_alpha: Pairs are mixed in a proportion drawn from Beta(alpha, alpha).
    :param ascent_every: Our shortcut, not the paper's: go uphill and mix samples only at one step in this many.
    """

    plugin_type = OSNPlugin

    def capacity(self) -> float:
        """The paper's CAP: the frozen weights and the coded masks, as a share of all float32 weights."""
        return self.method.capacity()
