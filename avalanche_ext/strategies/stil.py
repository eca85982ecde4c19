from collections.abc import Sequence
from typing import Any

from avalanche_ext.plugins.bases import Bases
from avalanche_ext.plugins.detector import Rule, SimilarTasks, StartFromSimilarTasks
from avalanche_ext.plugins.fresh_statistics import RefreshStatistics
from avalanche_ext.plugins.held_out import EarlyStopping, HoldOut
from avalanche_ext.plugins.orthogonal import OrthogonalSteps
from avalanche_ext.plugins.own_parts import OwnParts
from avalanche_ext.plugins.similarity_loss import SimilarityLoss
from avalanche_ext.strategies.detecting import DetectingStrategy
from avalanche_ext.strategies.gpm import GPM


class STIL(DetectingStrategy):
    """Continual learning with orthogonal weights and knowledge transfer: the paper's Algorithms 1-3.

    :param top_k: at each layer, a task also learns inside the subspaces of this many nearest earlier tasks, and
        keeps that part to itself. 0 closes every earlier task's subspace.
    :param energy: ε of Eq. 18 and 20. A list gives one per layer, and its last value serves the rest.
    :param energy_step: added to `energy` after each task, up to 1.
    :param basis_samples: n_s, how many samples a task's bases are computed from.
    :param kept_samples: how many inputs per task the detector keeps. 0 switches it off, and `top_k` takes the
        latest tasks.
    :param similarity_rule: "calibrated", or "printed" for line 14 of Algorithm 1.
    :param similarity_threshold: θ. None is the rule's own default.
    :param layer_wise: False makes one decision per pair of tasks, at the last hidden layer.
    :param similarity_loss: the weight of Eq. 9's second term.
    :param transfer_head: start a new task's head from a similar task's.
    :param open_similar: let the shared weights move in similar tasks' bases, which departs from the paper.
    :param patience: stop after this many epochs without a lower held-out loss.
    :param refresh_statistics: after each task, measure old tasks' running statistics again on their kept inputs.
        This is ours, not the paper's. By default it is on, unless `top_k` or `kept_samples` is 0.
    """

    policies = GPM.policies
    works_without_labels = True

    def __init__(
        self,
        *,
        top_k: int = 2,
        energy: float | Sequence[float] = 0.97,
        energy_step: float = 0,
        basis_samples: int = 1000,
        kept_samples: int = 300,
        similarity_rule: Rule = "calibrated",
        similarity_threshold: float | None = None,
        layer_wise: bool = True,
        similarity_loss: float = 1.0,
        transfer_head: bool = True,
        open_similar: bool = False,
        patience: int | None = None,
        refresh_statistics: bool | None = None,
        **kwargs: Any,
    ) -> None:
        detector = SimilarTasks(kept_samples, similarity_threshold, similarity_rule, layer_wise, top_k)
        bases = Bases(energy, energy_step, basis_samples, keep_subspaces=top_k > 0)
        steps = OrthogonalSteps(bases, open_similar)
        method = [
            HoldOut(enabled=patience is not None),
            detector,
            StartFromSimilarTasks(transfer_head),
            steps,
            SimilarityLoss(steps, similarity_loss),
            OwnParts(steps),
            bases,
            EarlyStopping(patience),
        ]
        refresh = top_k > 0 and kept_samples > 0 if refresh_statistics is None else refresh_statistics
        super().__init__(method=method, after_storing=[RefreshStatistics(refresh, detector)], **kwargs)
