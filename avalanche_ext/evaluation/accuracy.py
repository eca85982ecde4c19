"""Accuracy, whatever form the targets have."""

from dataclasses import dataclass

from torch import Tensor, nn

from avalanche_ext.inspection.nests import Nest, logits_of

_ON_PROBABILITIES = (nn.BCELoss, nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)


def aligned(model: nn.Module, outputs: Nest, y: Nest) -> tuple[Nest, Nest]:
    """A Hugging Face model that generates text is given its inputs as labels, and predicts each next one."""
    if getattr(model, "can_generate", bool)() and not getattr(model.config, "is_encoder_decoder", False):
        return logits_of(outputs)[:, :-1].transpose(1, 2), y[:, 1:]
    return outputs, y


@dataclass
class Accuracy:
    """Over one experience. Rows of zeros and ones are one-hot if all of them are, and else several labels each."""

    criterion: object
    correct: Tensor | int = 0
    seen: Tensor | int = 0
    labels_correct: Tensor | int = 0
    labels_seen: int = 0
    is_multi_label: bool = False
    is_defined: bool = True

    def add(self, outputs: Nest, y: Nest) -> None:
        logits = logits_of(outputs)
        if not isinstance(y, Tensor):
            self.is_defined = False
        elif y.numel() == logits.numel():
            self._add_columns(logits.reshape(len(logits), 1) if logits.dim() == 1 else logits, y)
        elif y.is_floating_point() and not bool((y == y.round()).all()):
            self.is_defined = False
        else:
            self._add_classes(logits, y)

    def result(self) -> float | None:
        correct, seen = (self.labels_correct, self.labels_seen) if self.is_multi_label else (self.correct, self.seen)
        return int(correct) / int(seen) if self.is_defined and seen else None

    def _add_classes(self, logits: Tensor, y: Tensor) -> None:
        """One class per sample, pixel or token. Classes run along the second axis, or else along the last."""
        wanted = [size for size in y.shape[1:] if size > 1]
        others = {1: logits.shape[2:], -1: logits.shape[1:-1]}
        axes = [axis for axis, sizes in others.items() if [size for size in sizes if size > 1] == wanted]
        if logits.dim() < 2 or not axes:
            self.is_defined = False
            return
        counted = y != getattr(self.criterion, "ignore_index", -100)
        self.correct += ((logits.argmax(axes[0]).reshape(y.shape) == y) & counted).sum()
        self.seen += counted.sum()

    def _add_columns(self, logits: Tensor, y: Tensor) -> None:
        y = y.reshape(logits.shape)
        is_binary = bool(((y == 0) | (y == 1)).all())
        is_softmax = logits.shape[1] > 1 and isinstance(self.criterion, nn.CrossEntropyLoss | nn.KLDivLoss)
        self.is_defined &= is_binary or is_softmax or isinstance(self.criterion, nn.BCEWithLogitsLoss | nn.BCELoss)
        is_one_hot = logits.shape[1] > 1 and bool(((y.sum(1) - 1).abs() < 1e-3).all())
        self.is_multi_label |= not (is_one_hot or is_softmax)
        self._add_classes(logits, y.float().argmax(1))
        threshold = 0.5 if isinstance(self.criterion, _ON_PROBABILITIES) else 0
        self.labels_correct += ((logits > threshold) == (y > 0.5)).sum()
        self.labels_seen += y.numel()
