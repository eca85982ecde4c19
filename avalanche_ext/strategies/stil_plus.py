from typing import Any

from avalanche_ext.core.plan import Policy, Role
from avalanche_ext.errors import require
from avalanche_ext.plugins.backward_transfer import BackwardTransfer
from avalanche_ext.plugins.blend import BlendWithParent
from avalanche_ext.plugins.detector import SimilarTasks
from avalanche_ext.plugins.held_out import HoldOut
from avalanche_ext.plugins.rounded_changes import RoundedChanges
from avalanche_ext.plugins.starts import BestStart
from avalanche_ext.strategies.detecting import DetectingStrategy

# Every task pays for its held-out samples, also one that no later task will resemble.
MOST_HELD_OUT = 100


class STILPlus(DetectingStrategy):
    """Our extension of STIL, not the paper's method: a task starts from the earlier one that helps it most, and
    stores a rounded change of its own. Later training changes no logit of a finished task.

    :param task_bytes: the most that a task may add to `inference_bytes`. By default, 4 bits per weight.
    :param forward_transfer: False starts every task from the initial weights.
    :param backward_transfer: let old tasks adopt later weights where held-out samples show a gain. This changes
        their logits, and keeps those samples with their labels.
    :param blend: with backward transfer, keep only as much of a task's change as its held-out sample supports.
    :param kept_samples: how many inputs per task the detector keeps. 0 switches it off.
    :param similarity_threshold: the detector's threshold. None is its default.
    """

    policies = dict.fromkeys((Role.LAYER, Role.MATRIX, Role.HEAD), Policy.ROUNDED)

    def __init__(
        self,
        *,
        task_bytes: int | None = None,
        forward_transfer: bool = True,
        backward_transfer: bool = False,
        blend: bool = True,
        kept_samples: int = 300,
        similarity_threshold: float | None = None,
        **kwargs: Any,
    ) -> None:
        require(
            kept_samples > 0 or not backward_transfer, "kept_samples", kept_samples, "positive for backward_transfer"
        )
        method = [
            HoldOut(backward_transfer, MOST_HELD_OUT),
            SimilarTasks(kept_samples, similarity_threshold),
            BestStart(forward_transfer),
            BlendWithParent(blend),
            RoundedChanges(task_bytes),
        ]
        super().__init__(method=method, after_storing=[BackwardTransfer(backward_transfer)], **kwargs)
