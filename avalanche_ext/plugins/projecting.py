"""The methods whose steps stay out of earlier tasks' input subspaces."""

from dataclasses import dataclass

from avalanche_ext.arguments import GPMArguments, STILArguments
from avalanche_ext.errors import require
from avalanche_ext.parts.bases import Bases
from avalanche_ext.parts.detector import SimilarTasks, StartFromSimilarTasks
from avalanche_ext.parts.fixed_tensors import FixedTensors
from avalanche_ext.parts.fresh_statistics import RefreshStatistics
from avalanche_ext.parts.held_out import EarlyStopping, HoldOut
from avalanche_ext.parts.orthogonal import OrthogonalSteps
from avalanche_ext.parts.own_parts import OwnParts
from avalanche_ext.parts.part import Part
from avalanche_ext.parts.similarity_loss import SimilarityLoss
from avalanche_ext.plugins.detecting import DetectingPlugin
from avalanche_ext.plugins.method import MethodPlugin


@dataclass(kw_only=True, eq=False)
class GPMPlugin(MethodPlugin, GPMArguments):
    """Gradient Projection Memory (Saha, Garg and Roy, 2021)."""

    works_without_labels = True

    def parts(self) -> list[Part]:
        bases = Bases(self.energy, self.energy_step, self.basis_samples)
        return [FixedTensors(), bases, OrthogonalSteps(bases)]


@dataclass(kw_only=True, eq=False)
class STILPlugin(DetectingPlugin, STILArguments):
    """Continual learning with orthogonal weights and knowledge transfer: the paper's Algorithms 1-3."""

    works_without_labels = True

    def parts(self) -> list[Part]:
        kept, refresh = self.kept_samples, self.refresh_statistics
        require(kept > 0 or not refresh, "kept_samples", kept, "above 0 with refresh_statistics=True")
        detector = SimilarTasks(kept, self.similarity_threshold, self.similarity_rule, self.layer_wise, self.top_k)
        bases = Bases(self.energy, self.energy_step, self.basis_samples, keep_subspaces=self.top_k > 0)
        steps = OrthogonalSteps(bases, detector, self.open_similar)
        start = StartFromSimilarTasks(detector, self.transfer_head)
        parts = [FixedTensors(), detector, start, bases, steps, OwnParts(steps)]
        if self.similarity_loss:
            parts.append(SimilarityLoss(steps, detector, self.similarity_loss))
        if self.patience:
            parts += [held_out := HoldOut(), EarlyStopping(held_out, self.patience)]
        if refresh or (refresh is None and self.top_k and kept):
            parts.append(RefreshStatistics(detector))
        return parts
