"""The methods in which each task keeps whole weights of its own."""

import warnings
from dataclasses import dataclass

from avalanche_ext.arguments import ONEArguments, STILPlusArguments
from avalanche_ext.errors import require
from avalanche_ext.parts.backward_transfer import MIN_HELD_OUT, BackwardTransfer
from avalanche_ext.parts.distillation import DistilParent
from avalanche_ext.parts.held_out import HoldOut
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.rehearsal import Rehearsal
from avalanche_ext.parts.related import RelatedTasks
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
        if self.similarity_threshold is not None:
            warnings.warn("STILPlus measures no distances, so similarity_threshold has no effect.", stacklevel=2)
        related = RelatedTasks()
        start = BestStart(related) if self.forward_transfer else FreshStart()
        parts: list[Part] = [related, start]
        if self.backward_transfer:
            held_out, rehearsal = HoldOut(MOST_HELD_OUT, MIN_HELD_OUT), Rehearsal(related, kept, self.blend)
            parts += [held_out, rehearsal, BackwardTransfer(held_out, related, rehearsal)]
        elif self.blend and isinstance(start, BestStart):
            parts.append(DistilParent(start))
        return [*parts, RoundedChanges(self.task_bytes)]
