"""STIL: "Continual Learning with Orthogonal Weights and Knowledge Transfer" (https://github.com/STILalg/STIL).

Each task learns in the directions that no earlier task's inputs take, and similar tasks help each other. W is a
layer's weight, B the bases of all earlier tasks' inputs to that layer, and b_j the bases that task j added.

The method is a list of parts, each of which overrides a few phases of a task. engine/part.py lists the phases in order.
The last one, `release`, also runs before the first task, so a part creates its attributes there.

Algorithm 3, for each task. Each step names Avalanche's hook, and then the file and the phase that run at that point.

1. before_training_exp -> detector.py: choose_start
   Keep a sample of the task (line 2), and find the similar earlier tasks at each layer (Algorithm 1, line 7).
2. before_training_exp -> transfer.py: choose_start
   Start from a similar task's weights and head.
3. before_backward -> projection.py: before_backward, and transfer.py: constraint
   Set up the projection out of the part of B that this task may not move in. The rest is its own subspace (line 6).
4. before_backward -> transfer.py: shape_loss
   Where a task is similar, add Eq. 9's second term to the loss (lines 8 to 11).
5. after_backward -> projection.py and transfer.py: constrain_gradient
   Remove the gradient's component in the protected bases (Eq. 6). The optimizer then steps (Eq. 7).
6. after_training_exp -> projection.py: encode, and bases.py: after_storing
   Store the task's residual, and add its bases to B (line 15; Algorithm 2, Eq. 16 to 21).

Only the paper's appendix was available, and it cites Eq. 6, 7, 9, 10 and 11 without printing them. These five and the
transfer step are our reading, for which docs/stil.md gives the evidence. tests/reference/stil.py is the algorithm
in plain PyTorch. We depart from the appendix as follows:

- Line 6 would overwrite W, and so destroy every old task. The layer uses the frozen and the trained part together.
  Line 6 runs after line 7, since it depends on which tasks are chosen.
- A task also learns inside the subspaces of its `top_k` nearest tasks, and stores that residual for itself
  (transfer.py). With `top_k=0` all of B is protected, and then Eq. 9, whose gradient lies in B, moves nothing.
- Similarity is judged by our calibrated rule. `similarity_rule="printed"` is line 14 of Algorithm 1, on distances that
  are scaled to sum to 1. With a single earlier task that rule can therefore never fire.
- Past nine earlier tasks, a new one is compared with a shortlist of nine. `compared_tasks=None` compares it with all.
- Eq. 18 and 20 leave the inputs' mean and any outsized column out of the energy, which those could otherwise fill.
  `centred=False` is as printed.
- The distance that W has really travelled is projected too, because Adam and weight decay leave the null space. Where
  none of B is open, any optimizer but SGD sees the whole gradient, and only that distance is projected.
- For speed, a large dense layer projects its inputs in place of its gradient, which is the same (fast_projection.py).
  Eq. 9's gradient is computed every 32 steps, unless `open_similar` is set, and is added by hand.
- A task's running statistics are fitted to its final weights, and follow later changes of W (batch_norm.py).
- A stream without task labels gets our router, unless `infer_task=False`.
- A task's residual is rounded to 4 bits per weight, and distances are measured on at most 1,024 of a layer's inputs.
- Early stopping is off, unless `patience` is given.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from avalanche_ext.arguments import (
    COUNT,
    FLAG,
    Amount,
    Count,
    CountOrZero,
    Flag,
    KeptSamples,
    Rule,
    SharePerLayer,
    Threshold,
    or_none,
)
from avalanche_ext.engine.imitation import Imitation
from avalanche_ext.engine.part import Part
from avalanche_ext.hosts.plugin import Arguments, MethodPlugin
from avalanche_ext.hosts.strategy import ContinualStrategy
from avalanche_ext.methods.statistics import FitStatistics
from avalanche_ext.methods.stil.bases import CENTRED_ENERGY, Bases, EnergyStep
from avalanche_ext.methods.stil.batch_norm import FrozenNorms, RefreshStatistics
from avalanche_ext.methods.stil.detector import THRESHOLDS, SimilarTasks
from avalanche_ext.methods.stil.early_stopping import EarlyStopping, HoldOut
from avalanche_ext.methods.stil.transfer import SimilarityLoss, StartFromSimilarTasks, StepsNearSimilarTasks

SIMILARITY_RULE = Rule("'calibrated' or 'printed'", lambda value: value in list(THRESHOLDS))


@dataclass(kw_only=True, eq=False, repr=False)
class STILArguments(Arguments):
    energy: SharePerLayer = 0.99
    energy_step: EnergyStep = 0
    centred: Flag = True
    basis_samples: Count = 1000
    kept_samples: KeptSamples = 300
    similarity_threshold: Threshold = None
    top_k: CountOrZero = 2
    similarity_rule: Annotated[Literal["calibrated", "printed"], SIMILARITY_RULE] = "calibrated"
    layer_wise: Flag = True
    similarity_loss: Amount = 1.0
    transfer_head: Flag = True
    open_similar: Flag = False
    patience: Annotated[int | None, or_none(COUNT)] = None
    refresh_statistics: Annotated[bool | None, or_none(FLAG)] = None
    compared_tasks: Annotated[int | None, or_none(COUNT)] = 9
    imitation: Amount = 1.0


@dataclass(kw_only=True, eq=False)
class STILPlugin(STILArguments, MethodPlugin):
    """STIL as a plugin for Avalanche's own strategies. `STIL` describes the arguments."""

    paper, can_be_one_network = "stil-paper", True
    search = {"energy": [0.9, 0.95, 0.98, 0.99, 0.997]}
    departures = {"top_k": [0], "similarity_loss": [0], "layer_wise": [False], "transfer_head": [False]}
    departures |= {"open_similar": [True], "kept_samples": [0]}
    additions = CENTRED_ENERGY | {"calibrated": {"similarity_rule": "printed"}}

    def parts(self) -> list[Part]:
        judging = self.similarity_threshold, self.similarity_rule, self.layer_wise
        detector = SimilarTasks(self.kept_samples, *judging, self.top_k, self.compared_tasks)
        start = StartFromSimilarTasks(detector, self.transfer_head)
        bases = Bases(self, keep_subspaces=self.top_k > 0)
        steps = StepsNearSimilarTasks(bases, detector, self.open_similar)
        parts = [Imitation(self.imitation), FrozenNorms(), detector, start, bases, steps, FitStatistics(rounded=True)]
        if self.similarity_loss:
            parts.append(SimilarityLoss(steps, detector, self.similarity_loss))
        if self.patience:
            parts += [held_out := HoldOut(), EarlyStopping(held_out, self.patience)]
        if self.refresh_statistics is not False:
            parts.append(RefreshStatistics(detector))
        return parts

    def similar_tasks(self, task: int | str) -> dict[str, list[Any]]:
        return self._parts.find(SimilarTasks).found_for(task, self._committed())


@dataclass(kw_only=True, eq=False, repr=False)
class STIL(STILArguments, ContinualStrategy):
    """Each task owns an orthogonal weight subspace, and similar tasks help each other.

    :param energy: The share of a layer's input energy that is protected (ε of Eq. 18 and 20). More forgets less, and
        leaves later tasks less room. A list gives one per layer, and its last value serves the rest.
    :param energy_step: Added to `energy` after each task, up to 1.
    :param centred: Our rule: `energy` is a share of the inputs' variance, so that their mean cannot fill it. `False`
        counts the energy about zero, as the paper does, and needs normalised inputs.
    :param basis_samples: How many of a task's samples its input directions are measured on.
    :param kept_samples: How many inputs of each task are kept to find similar tasks by. Of large inputs it keeps
        fewer, such as 49 colour images of 84×84 pixels. With 0, the latest tasks count as the nearest.
    :param similarity_threshold: The distance under which two tasks are similar (θ). By default it is 0.1, or 0.75 for
        the printed rule.
    :param top_k: At each layer, a task also learns inside the subspaces of this many nearest earlier tasks, and keeps
        that residual to itself. 0 closes every earlier task's subspace.
    :param similarity_rule: How distances become a verdict: by our rule, or by `'printed'`, line 14 of Algorithm 1.
    :param layer_wise: Choose tasks at each layer. `False` chooses once, at the head's input.
    :param similarity_loss: The weight of the loss that turns a task's weights towards similar tasks' subspaces (Eq. 9).
    :param transfer_head: Start a new task's head from a similar task's.
    :param open_similar: Let the shared weights move in similar tasks' subspaces, which changes those tasks.
    :param patience: Stop after this many epochs without a lower held-out loss.
    :param refresh_statistics: After each task, earlier tasks' batch-norm statistics follow the weights that it moved.
        `False` switches this off.
    :param compared_tasks: Our shortcut: a new task is compared with at most this many earlier ones, which are the
        latest few and those whose features have the nearest mean. `None` compares it with all, as the paper does.
    :param imitation: After `protect`, the weight of the loss that holds the old outputs. More keeps the old better, and
        learns the new less well.
    """

    plugin_type = STILPlugin

    def similar_tasks(self, task: int | str) -> dict[str, list[Any]]:
        """By layer, the earlier tasks that were found similar when `task` began. Without labels, tasks count from 0."""
        return self.method.similar_tasks(task)
