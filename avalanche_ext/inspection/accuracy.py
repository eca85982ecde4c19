"""Accuracy, whatever form the targets have."""

from dataclasses import dataclass

from torch import Tensor, nn

from avalanche_ext.inspection.nests import Nest
from avalanche_ext.inspection.targets import Kind, Targets

_ON_PROBABILITIES = (nn.BCELoss, nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)


@dataclass
class Accuracy:
    """Over one experience. Rows of zeros and ones are one-hot if all of them are, and else several labels each."""

    correct: Tensor | int = 0
    seen: Tensor | int = 0
    labels_correct: Tensor | int = 0
    labels_seen: int = 0
    is_multi_label: bool = False
    is_defined: bool = True

    def add(self, outputs: Nest, y: Nest, targets: Targets) -> None:
        logits, y = targets.aligned(outputs, y)
        kind = targets.kind(y, logits)
        if kind in (Kind.SOFT_LABELS, Kind.BINARY_LABELS):
            logits = logits[:, None] if logits.dim() == 1 else logits
            y, threshold = y.reshape(logits.shape), 0.5 if isinstance(targets.criterion, _ON_PROBABILITIES) else 0
            self.is_multi_label |= kind == Kind.BINARY_LABELS
            self.labels_correct += ((logits > threshold) == (y > 0.5)).sum()
            self.labels_seen += y.numel()
            self._add_classes(logits.argmax(1), y.float().argmax(1), targets)
        elif kind in (Kind.CLASSES, Kind.TOKENS) and (axis := targets.class_axis(logits, y)) is not None:
            self._add_classes(logits.argmax(axis).reshape(y.shape), y, targets)
        else:
            self.is_defined = False

    def result(self) -> float | None:
        correct, seen = (self.labels_correct, self.labels_seen) if self.is_multi_label else (self.correct, self.seen)
        return int(correct) / int(seen) if self.is_defined and seen else None

    def _add_classes(self, predicted: Tensor, y: Tensor, targets: Targets) -> None:
        counted = targets.counted(y)
        self.correct += ((predicted == y) & counted).sum()
        self.seen += counted.sum()
