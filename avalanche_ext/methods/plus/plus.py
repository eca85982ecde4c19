"""STILPlus and OSNPlus. They are our extensions, and not the papers' methods.

What a task changes is stored with that task, and earlier tasks never read it. So later training changes no logit of a
finished task, on any model, and neither method needs a projection. For each task:

1. before_training_exp  Start from the earlier task that helps most.                    related.py, starts.py
                        On a pretrained model, start the head from the class means.     head_start.py
2. each step            STILPlus keeps what related tasks knew.                         related.py, backward_transfer.py
                        OSNPlus learns a mask, with OSN's Eq. 1, 8 and 9.               ../osn
3. the last steps       Train through the rounding of the change.                       rounded_changes.py
4. after_training_exp   Store the rounded change, Huffman-coded.                        rounded_changes.py
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from avalanche_ext.arguments import POSITIVE, Amount, Count, Flag, KeptSamples, Positive, Share, ShareOrZero, or_none
from avalanche_ext.engine.part import Part
from avalanche_ext.engine.task import CurrentTask
from avalanche_ext.errors import require
from avalanche_ext.hosts.plugin import Arguments, MethodPlugin
from avalanche_ext.hosts.strategy import ContinualStrategy
from avalanche_ext.methods.one import FreshStart
from avalanche_ext.methods.osn.flat_minima import FlatMinima
from avalanche_ext.methods.osn.masks import Subnetworks
from avalanche_ext.methods.osn.partition import Partition
from avalanche_ext.methods.plus.backward_transfer import (
    MIN_HELD_OUT,
    MOST_HELD_OUT,
    BackwardTransfer,
    InterpolateWithParent,
    Rehearsal,
)
from avalanche_ext.methods.plus.head_start import HeadFromMeans
from avalanche_ext.methods.plus.related import RelatedTasks
from avalanche_ext.methods.plus.rounded_changes import RoundedChanges
from avalanche_ext.methods.plus.starts import BestStart, DistilParent
from avalanche_ext.methods.statistics import FitStatistics
from avalanche_ext.methods.stil.early_stopping import HoldOut

TaskBytes = Annotated[int | None, or_none(POSITIVE._replace(cast=math.floor))]


@dataclass(kw_only=True, eq=False, repr=False)
class STILPlusArguments(Arguments):
    task_bytes: TaskBytes = None
    forward_transfer: Flag = True
    head_from_means: Flag = True
    backward_transfer: Flag = False
    kept_samples: KeptSamples = 300
    blend: Flag = True


@dataclass(kw_only=True, eq=False)
class STILPlusPlugin(STILPlusArguments, MethodPlugin):
    """STILPlus as a plugin for Avalanche's own strategies. `STILPlus` describes the arguments."""

    paper = "stil-paper"

    def parts(self) -> list[Part]:
        kept = self.kept_samples
        require(kept > 0 or not self.backward_transfer, "kept_samples", kept, "positive for backward_transfer")
        related = RelatedTasks()
        start = BestStart(related) if self.forward_transfer else FreshStart()
        parts: list[Part] = [related, start, *[HeadFromMeans()] * self.head_from_means]
        if self.backward_transfer:
            held_out, rehearsal = HoldOut(MOST_HELD_OUT, MIN_HELD_OUT), Rehearsal(related, kept, self.blend)
            parts += [held_out, rehearsal, BackwardTransfer(held_out, related, rehearsal)]
        if self.blend and isinstance(start, BestStart):
            parts.append(InterpolateWithParent(start, held_out) if self.backward_transfer else DistilParent(start))
        return [*parts, RoundedChanges(self.task_bytes), FitStatistics(rounded=True)]

    def similar_tasks(self, task: int | str) -> dict[str, list[Any]]:
        return self._parts.find(RelatedTasks).found_for(task, self._committed())


@dataclass(kw_only=True, eq=False, repr=False)
class STILPlus(STILPlusArguments, ContinualStrategy):
    """Our extension of STIL: a task stores a rounded change from the earlier task that helps it most.

    :param task_bytes: The most that a task adds to `inference_bytes`. By default it is 4 bits per weight, plus the
        task's masks, biases and norm layers. A pretrained model's own weights come on top, once.
    :param forward_transfer: Start from the earlier task that helps most.
    :param head_from_means: On a pretrained model, start a new head from the means of the task's classes.
    :param backward_transfer: Let earlier tasks adopt a related later task's weights where they gain by it. This changes
        their logits, and keeps labelled samples.
    :param kept_samples: With backward transfer, how many samples of each task are kept to rehearse, fewer past 16 MiB.
    :param blend: Keep what related tasks knew while a task trains: by imitating its parent or, with backward transfer,
        by rehearsing their samples and moving part of the way back to its parent.
    """

    plugin_type = STILPlusPlugin

    def similar_tasks(self, task: int | str) -> dict[str, list[Any]]:
        """By layer, the earlier tasks that are related to `task`, or from which it inherited that layer."""
        return self.method.similar_tasks(task)


class InheritedSubnetworks(Subnetworks):
    """A task starts from its parent's mask and values, and keeps its own."""

    def start(self, task: CurrentTask, name: str) -> tuple[Tensor, Tensor | None, Tensor]:
        initial, parent, inherited = task.initial[name], task.parent(name), task.inherited(name)
        if parent is None or inherited is None:
            return initial, None, torch.zeros_like(initial, dtype=torch.bool)
        mask, dense = task.mask(parent, name), task.store.value(inherited)
        return torch.where(mask | (dense != 0), dense, initial), mask, mask & (not task.returning)


@dataclass(kw_only=True, eq=False, repr=False)
class OSNPlusArguments(Arguments):
    task_bytes: TaskBytes = None
    forward_transfer: Flag = True
    head_from_means: Flag = True
    density: Share = 0.8
    score_lr: Amount = 0.01
    shared_fraction: ShareOrZero = 1.0
    rho: Amount = 0.05
    mixup_weight: Amount = 0.1
    mixup_alpha: Positive = 20.0
    ascent_every: Count = 1


@dataclass(kw_only=True, eq=False)
class OSNPlusPlugin(OSNPlusArguments, MethodPlugin):
    """OSNPlus as a plugin for Avalanche's own strategies. `OSNPlus` describes the arguments."""

    def parts(self) -> list[Part]:
        partition = Partition(self.shared_fraction, old_inputs=None, moves_finished_tasks=False)
        masks = InheritedSubnetworks(self.density, self.score_lr, partition)
        start = BestStart() if self.forward_transfer else FreshStart()
        parts: list[Part] = [start, *[HeadFromMeans()] * self.head_from_means, partition, masks]
        if self.rho or self.mixup_weight:
            parts.append(FlatMinima.of(self, masks, on_first_task=True))
        return [*parts, RoundedChanges(self.task_bytes, masks), FitStatistics(rounded=True)]


@dataclass(kw_only=True, eq=False, repr=False)
class OSNPlus(OSNPlusArguments, ContinualStrategy):
    """Our extension of OSN: a task stores its mask, and its own rounded values of the weights that it shares.

    :param task_bytes: The most that a task adds to `inference_bytes`. By default it is 4 bits per weight, plus the
        task's masks, biases and norm layers. A pretrained model's own weights come on top, once.
    :param forward_transfer: Start from the earlier task that helps most.
    :param head_from_means: On a pretrained model, start a new head from the means of the task's classes.
    :param density: The share of each layer's weights that a task uses (c of Eq. 1).
    :param score_lr: The learning rate of the scores that choose a task's weights.
    :param shared_fraction: The share of the inherited weights that the task may change.
    :param rho: How far uphill the gradient is taken, to find flat minima (ρ of Eq. 8). 0 saves a pass per step.
    :param mixup_weight: The weight of the loss on mixed pairs of samples (Eq. 9). 0 switches it off.
    :param mixup_alpha: Pairs are mixed in a proportion drawn from Beta(alpha, alpha).
    :param ascent_every: Our shortcut, not the paper's: go uphill and mix samples only at one step in this many.
    """

    plugin_type = OSNPlusPlugin
