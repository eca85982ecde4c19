"""The methods in which each task keeps whole weights of its own."""

from dataclasses import dataclass

from avalanche_ext.arguments import ONEArguments, STILPlusArguments
from avalanche_ext.errors import require
from avalanche_ext.parts.backward_transfer import BackwardTransfer
from avalanche_ext.parts.blend import BlendWithParent
from avalanche_ext.parts.detector import SimilarTasks
from avalanche_ext.parts.held_out import HoldOut
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.rounded_changes import RoundedChanges
from avalanche_ext.parts.starts import BestStart, FreshStart, WarmStart
from avalanche_ext.plugins.detecting import DetectingPlugin
from avalanche_ext.plugins.method import MethodPlugin

# Every task pays for its held-out samples, also one that no later task will resemble.
MOST_HELD_OUT = 100


@dataclass(kw_only=True, eq=False)
class ONEPlugin(MethodPlugin, ONEArguments):
    """A separate network per task, each trained from the model's initial weights."""

    def parts(self) -> list[Part]:
        return [WarmStart() if self.warm_start else FreshStart()]


@dataclass(kw_only=True, eq=False)
class STILPlusPlugin(DetectingPlugin, STILPlusArguments):
    """Our extension of STIL, not the paper's method: a task starts from the earlier one that helps it most, and
    stores a rounded change of its own. Later training changes no logit of a finished task.
    """

    def parts(self) -> list[Part]:
        kept = self.kept_samples
        require(kept > 0 or not self.backward_transfer, "kept_samples", kept, "positive for backward_transfer")
        detector = SimilarTasks(kept, self.similarity_threshold)
        parts: list[Part] = [detector, BestStart(detector) if self.forward_transfer else FreshStart()]
        if self.backward_transfer:
            parts += [held_out := HoldOut(MOST_HELD_OUT), BackwardTransfer(held_out, detector)]
            parts += [BlendWithParent(held_out)] if self.blend else []
        return [*parts, RoundedChanges(self.task_bytes)]
